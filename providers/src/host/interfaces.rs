//! This host's addresses, ranked by who can reach them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use super::needs_scope;

/// How container and virtual machine managers name the bridges that they keep behind NAT. These
/// have the same address on every host.
const PRIVATE_BRIDGES: [&str; 6] = ["docker", "podman", "cni", "virbr", "lxcbr", "lxdbr"];

/// Who can reach an address, from most to fewest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Network,
    /// The neighbours on its link.
    Link,
    /// Other hosts, once its link comes up.
    NoCarrier,
    /// This host's containers and virtual machines.
    Guests,
    Loopback,
}

/// One address of an interface.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub ip: IpAddr,
    pub has_carrier: bool,
    pub has_default_route: bool,
}

impl Interface {
    pub fn scope(&self) -> Scope {
        // Docker names the bridge of a user's network by twelve hexadecimal digits.
        let id = self.name.strip_prefix("br-").filter(|id| id.len() == 12);
        let is_private = id.is_some_and(|id| u64::from_str_radix(id, 16).is_ok())
            || PRIVATE_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix));
        match self.ip {
            ip if ip.is_loopback() => Scope::Loopback,
            _ if is_private && !self.has_default_route => Scope::Guests,
            _ if !self.has_carrier => Scope::NoCarrier,
            IpAddr::V4(ip) if ip.is_link_local() => Scope::Link,
            ip if needs_scope(ip) => Scope::Link,
            _ => Scope::Network,
        }
    }

    /// Lower is better.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.scope(), !self.has_default_route)
    }

    /// `ip` and `port`, on this interface if `ip` needs one.
    pub fn scoped(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if needs_scope(ip) => SocketAddrV6::new(v6, port, 0, self.index).into(),
            _ => (ip, port).into(),
        }
    }
}

/// Each address of each interface, best first.
pub(crate) fn interfaces() -> io::Result<Vec<Interface>> {
    let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let tables = ["route", "ipv6_route"].map(|name| table(name).unwrap_or_default()).concat();
    let defaults: Vec<_> = tables.lines().filter_map(default_route).collect();
    let describe = |it: if_addrs::Interface| Interface {
        index: it.index.unwrap_or(0),
        ip: it.ip(),
        has_carrier: it.is_oper_up(),
        has_default_route: defaults.contains(&&*it.name),
        name: it.name,
    };
    let mut all: Vec<_> = if_addrs::get_if_addrs()?.into_iter().map(describe).collect();
    all.sort_by_key(Interface::rank);
    Ok(all)
}

/// The interface in a line of the kernel's IPv4 or IPv6 routes, if that is a default route.
pub(super) fn default_route(line: &str) -> Option<&str> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, _, _, _, _, _, _, "00000000", _, _, _] | [_, "00", _, _, _, _, _, _, _, name] => {
            // IPv6 keeps a route there that rejects everything.
            (name != "lo").then_some(name)
        }
        _ => None,
    }
}

/// The addresses of the interface that `ip address` shows as `name`, `name@parent` or `altname`.
pub(super) fn named<'a>(all: &'a [Interface], name: &str) -> Vec<&'a Interface> {
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    let mut found: Vec<_> = all.iter().filter(|it| it.name.eq_ignore_ascii_case(name)).collect();
    // The kernel would overlook the end of a label.
    if found.is_empty() && !name.contains(':') {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let index = socket.and_then(|socket| netdevice::name_to_index(socket, name));
        found.extend(all.iter().filter(|it| Ok(it.index) == index));
    }
    found
}
