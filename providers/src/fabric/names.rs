//! The names of endpoints, between libfabric's bytes and the text of an address.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();

/// The bytes of a `sockaddr_in` or a `sockaddr_in6`.
pub(super) fn from_socket(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address {
        SocketAddr::V4(address) => (libc::AF_INET, [&address.ip().octets()[..], &[0; 8]].concat()),
        SocketAddr::V6(address) => {
            let scope = address.scope_id().to_ne_bytes();
            (libc::AF_INET6, [&[0; 4][..], &address.ip().octets(), &scope].concat())
        }
    };
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat()
}

pub(super) fn to_socket(name: &[u8]) -> Option<SocketAddr> {
    let (&[family @ .., high, low], rest) = name.split_first_chunk::<4>()?;
    let port = u16::from_be_bytes([high, low]);
    match (i32::from(u16::from_ne_bytes(family)), name.len()) {
        (libc::AF_INET, IPV4_LEN) => Some((IpAddr::from(*rest.first_chunk::<4>()?), port).into()),
        (libc::AF_INET6, IPV6_LEN) => {
            let (ip, scope) = (*rest[4..].first_chunk::<16>()?, *rest.last_chunk()?);
            Some(SocketAddrV6::new(ip.into(), port, 0, u32::from_ne_bytes(scope)).into())
        }
        _ => None,
    }
}

/// The host of `address` as `getaddrinfo` reads it.
pub(super) fn node(address: SocketAddr) -> String {
    match address {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
        _ => address.ip().to_string(),
    }
}

/// A peer's `name`, with the scope of our `own` if it has one: its number means nothing here.
pub(super) fn localize(name: &[u8], own: &[u8]) -> Vec<u8> {
    match (to_socket(name), to_socket(own)) {
        (Some(SocketAddr::V6(mut peer)), Some(SocketAddr::V6(own)))
            if peer.scope_id() != 0 && own.scope_id() != 0 =>
        {
            peer.set_scope_id(own.scope_id());
            from_socket(peer.into())
        }
        _ => name.to_vec(),
    }
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |character: u8| char::from(character).to_digit(16);
    let (pairs, []) = text.as_bytes().as_chunks() else { return None };
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_addresses_survive_and_cut_ones_are_refused() {
        for text in ["10.0.0.7:4100", "[::1]:7", "[fe80::1%3]:65535"] {
            let name = from_socket(text.parse().unwrap());
            assert_eq!(to_socket(&name).unwrap().to_string(), text);
            assert!((0..name.len()).all(|len| to_socket(&name[..len]).is_none()));
        }
    }

    #[test]
    fn hex_survives_and_other_text_is_refused() {
        assert_eq!(from_hex(&to_hex(&[0, 0x1f, 0xff])).unwrap(), [0, 0x1f, 0xff]);
        assert!(["f", "+f", "0g", "é"].iter().all(|text| from_hex(text).is_none()));
    }
}
