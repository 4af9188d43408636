//! The ways to write a HOST, and which of this host's addresses each one picks.

use std::net::{IpAddr, SocketAddr};

use super::interfaces::{Interface, named};
use super::needs_scope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Host<'a> {
    Unnamed,
    /// An interface, or else a host's name.
    Name(&'a str),
    /// An address, and the interface after its `%`.
    Ip(IpAddr, Option<&'a str>),
    /// The same, and the length of its prefix.
    Network(IpAddr, Option<&'a str>, u32),
}

/// The host and the port of `location`. No port is port 0.
pub(super) fn parse(location: &str) -> Result<(Host<'_>, u16), &'static str> {
    let (host, port) = match location.rsplit_once(':') {
        Some((host, port)) if !port.contains([']', '/']) => (host, port),
        _ => (location, "0"),
    };
    let (address, prefix) = host.split_once('/').map_or((host, None), |(a, b)| (a, Some(b)));
    let is_enclosed = host.starts_with('[') || prefix.is_some();
    if !is_enclosed && (location.contains("::") || location.matches(':').count() > 2) {
        return Err("an IPv6 address needs brackets, as in [::1]:4100");
    }
    if host.matches('[').count() != host.matches(']').count() {
        return Err("its brackets do not match");
    }
    let port = port.parse().map_err(|_| "its port must be a number up to 65535")?;
    let address = address.trim_matches(['[', ']']);
    let (ip, scope) = address.split_once('%').map_or((address, None), |(a, b)| (a, Some(b)));
    let host = match (ip.parse::<IpAddr>(), prefix) {
        (Ok(IpAddr::V4(_)), _) if scope.is_some() => return Err("only IPv6 takes a %INTERFACE"),
        (Ok(ip), None) => Host::Ip(ip, scope),
        (Ok(ip), Some(prefix)) => match prefix.trim_end_matches(']').parse() {
            Ok(len) if len <= if ip.is_ipv4() { 32 } else { 128 } => Host::Network(ip, scope, len),
            _ => return Err("a network needs a prefix length, as in 10.1.0.0/16 or fd00::/64"),
        },
        _ if is_enclosed => return Err("its host is not an IP address"),
        _ if host.is_empty() => Host::Unnamed,
        _ => Host::Name(host),
    };
    Ok((host, port))
}

impl Host<'_> {
    /// The addresses that this stands for on a host that has `all`, best first.
    pub fn among(self, all: &[Interface], port: u16, is_listener: bool) -> Vec<SocketAddr> {
        let on =
            |scope: Option<&str>| scope.map_or_else(|| all.iter().collect(), |it| named(all, it));
        match self {
            Self::Unnamed => Vec::new(),
            Self::Name(name) => {
                // The number in a label such as `eth0:1` was taken for a port.
                let label =
                    all.iter().filter(|it| it.name == format!("{name}:{port}")).collect::<Vec<_>>();
                let is_label = is_listener && port != 0 && !label.is_empty();
                let (mut found, port) =
                    if is_label { (label, 0) } else { (named(all, name), port) };
                found.sort_by_key(|it| (needs_scope(it.ip), it.ip.is_ipv6()));
                found.iter().map(|it| it.scoped(it.ip, port)).collect()
            }
            Self::Network(ip, scope, len) => {
                let mut found = on(scope);
                found.retain(|it| shared_bits(it.ip, ip).is_some_and(|shared| shared >= len));
                found.sort_by_key(|it| it.ip != ip);
                found.iter().map(|it| it.scoped(it.ip, port)).collect()
            }
            // With no interface named, a peer may be on any link.
            Self::Ip(ip, scope) => {
                let mut found = on(scope);
                found.retain(|it| {
                    if is_listener { it.ip == ip } else { scope.is_some() || needs_scope(it.ip) }
                });
                found.sort_by_key(|it| it.ip != ip);
                found.iter().map(|it| it.scoped(ip, port)).collect()
            }
        }
    }

    /// Whether whoever wrote this must expect loopback.
    pub fn means_loopback(self) -> bool {
        match self {
            Self::Unnamed => true,
            Self::Name(name) => {
                let name = name.to_ascii_lowercase();
                name == "lo" || name.contains("localhost") || name.contains("loopback")
            }
            Self::Ip(ip, _) | Self::Network(ip, ..) => ip.is_loopback(),
        }
    }
}

/// How many leading bits two addresses of one family have in common.
fn shared_bits(one: IpAddr, other: IpAddr) -> Option<u32> {
    match (one, other) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}
