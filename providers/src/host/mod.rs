//! `HOST:PORT` locations, for every transport that has IP addresses.

mod advertise;
mod interfaces;
mod location;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs, UdpSocket};

use petasos_na::provider::{Endpoint, Role};
use petasos_na::{Error, ErrorKind, Result};

pub(crate) use self::advertise::advertise;
use self::interfaces::Interface;
pub(crate) use self::interfaces::interfaces;
use self::location::Host;

/// The socket addresses that `endpoint` stands for, best first. There is at least one.
///
/// To listen, HOST defaults to loopback and PORT to 0.
pub(crate) fn resolve(endpoint: &Endpoint, role: Role) -> Result<Vec<SocketAddr>> {
    resolve_among(endpoint, role, interfaces)
}

/// A plain address needs no `interfaces`, which a sandbox may refuse to list.
fn resolve_among(
    endpoint: &Endpoint,
    role: Role,
    interfaces: impl FnOnce() -> io::Result<Vec<Interface>>,
) -> Result<Vec<SocketAddr>> {
    let invalid = |reason: &str| {
        Error::new(ErrorKind::InvalidInput, format!("\"{endpoint}\" is not an address: {reason}"))
    };
    let (host, port) = location::parse(endpoint.location()).map_err(invalid)?;
    let is_listener = role == Role::Listen;
    match host {
        _ if !is_listener && (port == 0 || matches!(host, Host::Unnamed | Host::Network(..))) => {
            return Err(invalid(
                "to connect, it needs a host and a port, as the server printed them",
            ));
        }
        Host::Name(_) if role == Role::Follow => {
            return Err(invalid("its host is not an IP address"));
        }
        Host::Unnamed => return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]),
        Host::Ip(ip, None) if !needs_scope(ip) => return Ok(vec![(ip, port).into()]),
        Host::Ip(IpAddr::V6(ip), Some(scope)) if let Ok(index) = scope.parse() => {
            return Ok(vec![SocketAddrV6::new(ip, port, 0, index).into()]);
        }
        _ => {}
    }
    let all = interfaces()?;
    let mut found = host.among(&all, port, is_listener);
    if let (Host::Name(name), []) = (host, &found[..]) {
        found.extend((name, port).to_socket_addrs().into_iter().flatten());
        found.sort_by_key(SocketAddr::is_ipv6);
    }
    found.dedup();
    if found.is_empty() {
        let own: Vec<_> =
            all.iter().take(8).map(|it| format!("{} on {}", it.ip, it.name)).collect();
        let text = match host {
            Host::Name(name) => {
                format!("\"{name}\" in {endpoint} is neither a known host nor an interface")
            }
            _ => format!(
                "no interface is on the network of {endpoint}; this host has {}",
                own.join(", ")
            ),
        };
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    Ok(found)
}

/// The socket address in an endpoint that [`resolve`] has already made numeric.
pub(crate) fn numeric(endpoint: &Endpoint) -> Result<SocketAddr> {
    endpoint.location().parse().map_err(|_| {
        Error::new(ErrorKind::InvalidInput, format!("{endpoint} has no IP address and port"))
    })
}

/// Whether `ip` means something only together with an interface.
pub(crate) fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// `address` at another port. It keeps its scope.
pub(crate) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// The address of this host that packets to `target` would come from, at port 0. It sends nothing.
pub(crate) fn facing(target: SocketAddr) -> io::Result<SocketAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(with_port(socket.local_addr()?, 0))
}
