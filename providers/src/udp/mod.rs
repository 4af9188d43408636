//! `udp://`: kernel UDP as the carrier of reliable datagrams.

mod control;
mod group;
mod socket;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use petasos_na::provider::{Endpoint, Newcomer, Provider, Time};
use petasos_na::{Error, Result};

pub(crate) use self::group::{Guard, share};
pub(crate) use self::socket::{Inbox, Path, Socket};
use crate::datagram::carrier::{Arrival, Carrier, Datagram, MIN_MTU};
use crate::datagram::{Reliable, lane};
use crate::host;
use crate::poller::{Interest, Poller};

const SCHEME: &str = "udp";

/// The packet size where the route's cannot be had: one that fits every IPv6 link.
const FALLBACK_MTU: usize = 1232;

pub(crate) fn open() -> Result<Box<dyn Provider>> {
    Ok(Box::new(Reliable::new(Udp::new()?)))
}

/// A socket for each endpoint listened at, and one for each address family to connect from.
struct Udp {
    ports: Vec<Port>,
    guards: Vec<Guard>,
    poller: Poller,
    inbox: Inbox,
}

struct Port {
    socket: Socket,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Listen,
    ConnectV4,
    ConnectV6,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Address {
    /// An index into [`Udp::ports`].
    port: usize,
    path: Path,
}

impl Udp {
    fn new() -> Result<Self> {
        Ok(Self {
            ports: Vec::new(),
            guards: Vec::new(),
            poller: Poller::new()?,
            inbox: Inbox::new(),
        })
    }

    fn bind(&mut self, at: SocketAddr, purpose: Purpose) -> Result<usize> {
        self.add(Socket::bind(at)?, purpose)
    }

    fn add(&mut self, socket: Socket, purpose: Purpose) -> Result<usize> {
        self.poller.add(&socket, 0, Interest::IN)?;
        self.ports.push(Port { socket, purpose });
        Ok(self.ports.len() - 1)
    }
}

impl Carrier for Udp {
    type Address = Address;
    const HAS_LANES: bool = true;

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        let port = self.bind(host::numeric(at)?, Purpose::Listen)?;
        Ok(Endpoint::new(SCHEME, self.ports[port].socket.bound()?))
    }

    /// Nothing has connected yet, so each listener gets the same index on every core.
    fn split(&mut self, cores: usize) -> Result<Vec<Newcomer>> {
        let mut parts: Vec<Vec<Socket>> = (1..cores).map(|_| Vec::new()).collect();
        for Port { socket, .. } in &self.ports {
            let (others, guards) = share(socket, cores, Some(&lane::program(cores)))?;
            parts.iter_mut().zip(others).for_each(|(part, socket)| part.push(socket));
            self.guards.extend(guards);
        }
        Ok(parts.into_iter().map(|part| Box::new(part) as _).collect())
    }

    fn join(&mut self, part: Newcomer) -> Result<()> {
        let mut sockets = part.downcast::<Vec<Socket>>().into_iter().flat_map(|sockets| *sockets);
        sockets.try_for_each(|socket| self.add(socket, Purpose::Listen).map(drop))
    }

    fn resolve(&mut self, to: &Endpoint) -> Result<Address> {
        let remote = host::numeric(to)?;
        // This fails at once where there is no route, which sending would not report.
        host::facing(remote).map_err(Error::from)?;
        let (purpose, any): (_, IpAddr) = match remote {
            SocketAddr::V4(_) => (Purpose::ConnectV4, Ipv4Addr::UNSPECIFIED.into()),
            SocketAddr::V6(_) => (Purpose::ConnectV6, Ipv6Addr::UNSPECIFIED.into()),
        };
        let port = match self.ports.iter().position(|port| port.purpose == purpose) {
            Some(port) => port,
            None => self.bind((any, 0).into(), purpose)?,
        };
        Ok(Address { port, path: Path { remote, local: None } })
    }

    fn accepts(&self, address: &Address) -> bool {
        self.ports[address.port].purpose == Purpose::Listen
    }

    fn describe(&self, address: &Address) -> Endpoint {
        Endpoint::new(SCHEME, address.path.remote)
    }

    fn mtu(&mut self, address: &Address) -> usize {
        socket::route_mtu(address.path.remote).unwrap_or(FALLBACK_MTU).max(MIN_MTU)
    }

    fn send(&mut self, to: &Address, datagrams: &[Datagram<'_>]) -> usize {
        self.ports[to.port].socket.send(&to.path, datagrams)
    }

    fn receive(&mut self, report: &mut dyn FnMut(&Address, Arrival<'_>)) -> bool {
        // There are so few sockets that asking each is cheaper than asking the poller first.
        let mut moved = false;
        for (port, Port { socket, .. }) in self.ports.iter_mut().enumerate() {
            moved |= socket
                .receive(&mut self.inbox, |path, arrival| report(&Address { port, path }, arrival));
        }
        moved
    }

    fn arm(&mut self, _now: Time) -> Time {
        Time::NEVER
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.descriptor())
    }
}
