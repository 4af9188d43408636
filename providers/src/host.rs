//! `HOST:PORT` locations, for every transport that has IP addresses.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use petasos_na::provider::{Endpoint, Role};
use petasos_na::{Error, ErrorKind, Result};

/// The socket addresses that `endpoint` stands for, IPv4 first. There is at least one.
///
/// HOST is an address, an interface or a name. To listen, it defaults to loopback and PORT to 0.
pub(crate) fn resolve(endpoint: &Endpoint, role: Role) -> Result<Vec<SocketAddr>> {
    let invalid = |reason: &str| {
        Error::new(ErrorKind::InvalidInput, format!("\"{endpoint}\" is not an address: {reason}"))
    };
    let (host, port) = split(endpoint.location()).map_err(invalid)?;
    if role != Role::Listen && (host.is_empty() || port == 0) {
        return Err(invalid("to connect, it needs a host and a port, as the server printed them"));
    }
    if let Ok(numeric) = format!("{host}:{port}").parse() {
        return Ok(vec![numeric]);
    }
    if host.is_empty() {
        return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]);
    }
    if role == Role::Follow || host.starts_with('[') {
        return Err(invalid("its host is not an IP address"));
    }
    let of_interface =
        interfaces()?.into_iter().filter(|(name, _)| name.eq_ignore_ascii_case(host));
    let mut found: Vec<SocketAddr> = of_interface.map(|(_, ip)| (ip, port).into()).collect();
    if found.is_empty() {
        found.extend((host, port).to_socket_addrs().into_iter().flatten());
    }
    if found.is_empty() {
        let text = format!("\"{host}\" in {endpoint} is neither a known host nor an interface");
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    Ok(found)
}

fn split(location: &str) -> Result<(&str, u16), &'static str> {
    let (host, port) = match location.rsplit_once(':') {
        Some((host, port)) if !location.ends_with(']') => (host, port),
        _ => (location, "0"),
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err("an IPv6 address needs brackets, as in [::1]:4100");
    }
    Ok((host, port.parse().map_err(|_| "its port must be a number up to 65535")?))
}

/// The socket address in an endpoint that [`resolve`] has already made numeric.
pub(crate) fn numeric(endpoint: &Endpoint) -> Result<SocketAddr> {
    endpoint.location().parse().map_err(|_| {
        Error::new(ErrorKind::InvalidInput, format!("{endpoint} has no IP address and port"))
    })
}

/// What to tell peers about a socket bound to `bound`: for a wildcard, the first outward address.
pub(crate) fn advertised(bound: SocketAddr) -> Result<SocketAddr> {
    if !bound.ip().is_unspecified() {
        return Ok(bound);
    }
    let same_family = interfaces()?.into_iter().filter(|(_, ip)| ip.is_ipv4() == bound.is_ipv4());
    let best = same_family.map(|(_, ip)| ip).min_by_key(IpAddr::is_loopback);
    Ok((best.unwrap_or(bound.ip()), bound.port()).into())
}

/// The address of this host that packets to `target` would come from. It sends nothing.
pub(crate) fn facing(target: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}

/// Each address of each interface that is up, except IPv6 link-local ones.
pub(crate) fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    let mut next = list;
    // SAFETY: the entries, their names and their addresses are valid until `freeifaddrs`, and each
    // address has the type that its family names.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let address = entry.ifa_addr;
            let ip = match address.as_ref().map(|address| i32::from(address.sa_family)) {
                _ if entry.ifa_flags & libc::IFF_UP as u32 == 0 => continue,
                Some(libc::AF_INET) => {
                    let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::from(address.sin_addr.s_addr.to_ne_bytes())
                }
                Some(libc::AF_INET6) => {
                    let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                    IpAddr::from(address.sin6_addr.s6_addr)
                }
                _ => continue,
            };
            if !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
                found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), ip));
            }
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(location: &str, role: Role) -> Result<String> {
        Ok(resolve(&Endpoint::new("tcp", location), role)?[0].to_string())
    }

    #[test]
    fn hosts_are_addresses_interfaces_or_names() {
        for (location, expected) in [
            ("", "127.0.0.1:0"),
            (":7", "127.0.0.1:7"),
            ("[::1]", "[::1]:0"),
            ("[::1]:7", "[::1]:7"),
            ("LO:7", "127.0.0.1:7"),
            ("LocalHost:7", "127.0.0.1:7"),
        ] {
            assert_eq!(first(location, Role::Listen).unwrap(), expected);
        }
    }

    #[test]
    fn bad_locations_name_the_cause() {
        for (location, role, cause) in [
            ("::1:7", Role::Listen, "brackets"),
            ("localhost:70000", Role::Listen, "up to 65535"),
            ("127.0.0.1", Role::Connect, "a host and a port"),
            ("localhost:7", Role::Follow, "not an IP address"),
        ] {
            let error = first(location, role).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
