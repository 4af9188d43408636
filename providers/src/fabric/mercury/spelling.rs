//! How Mercury names providers and endpoints.

use std::net::{Ipv6Addr, SocketAddr};

use petasos_na::{Error, ErrorKind, Result};

use crate::fabric::names;
use crate::fabric::ofi::Version;
use crate::fabric::ofi::abi::*;

/// libfabric's name for the provider that Mercury, on this version of it, takes `name` to mean.
pub(in crate::fabric) fn provider(name: &str, libfabric: Version) -> Result<&'static str> {
    Ok(match name {
        "tcp" if libfabric < Version(1, 18) => "tcp;ofi_rxm",
        "tcp" | "tcp_exp" => "tcp",
        "tcp;ofi_rxm" | "tcp_rxm" => "tcp;ofi_rxm",
        "verbs" | "verbs;ofi_rxm" => "verbs;ofi_rxm",
        _ => {
            let text = format!(
                "Mercury's protocol is spoken over ofi+tcp, ofi+tcp;ofi_rxm and ofi+verbs, and not \
                 over ofi+{name}"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    })
}

/// The protocol that Mercury asks of such a provider. Over tcp, rxm has a second one.
pub(in crate::fabric) fn protocol(provider: &str) -> u32 {
    if provider == "tcp" { FI_PROTO_XNET } else { FI_PROTO_RXM }
}

/// The name that a request from `address` begins with.
pub(super) fn write_name(address: SocketAddr) -> Vec<u8> {
    match address {
        SocketAddr::V4(_) => names::from_socket(address),
        SocketAddr::V6(v6) => [&v6.ip().octets()[..], &v6.port().to_be_bytes()].concat(),
    }
}

/// The address in such a name.
pub fn read_name(name: &[u8]) -> Option<SocketAddr> {
    match name.split_first_chunk::<16>()? {
        (&ip, &[high, low]) => Some((Ipv6Addr::from(ip), u16::from_be_bytes([high, low])).into()),
        (_, []) => names::to_socket(name),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_means_rxm_only_on_an_old_libfabric() {
        assert_eq!(provider("tcp", Version(1, 17)), Ok("tcp;ofi_rxm"));
        assert_eq!(provider("tcp", Version(1, 18)), Ok("tcp"));
        assert_eq!(provider("verbs", Version(2, 6)), Ok("verbs;ofi_rxm"));
        assert_eq!(provider("cxi", Version(2, 6)).unwrap_err().kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn names_survive_and_cut_ones_are_refused() {
        let name = write_name("127.0.0.1:4660".parse().unwrap());
        assert_eq!(name, b"\x02\0\x12\x34\x7f\0\0\x01\0\0\0\0\0\0\0\0");
        assert_eq!(read_name(&name).unwrap().to_string(), "127.0.0.1:4660");
        assert!((0..16).all(|len| read_name(&name[..len]).is_none()));
        let name = write_name("[fd00::7]:9".parse().unwrap());
        assert_eq!(read_name(&name).unwrap().to_string(), "[fd00::7]:9");
    }
}
