//! How an engine gets from an address to a provider.

use super::{Endpoint, Provider};
use crate::error::Result;

/// What an endpoint is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// To accept connections there.
    Listen,
    /// To connect to it.
    Connect,
    /// To connect to it, where a peer supplied it: no name may be looked up.
    Follow,
}

/// How far a transport reaches. A client tries the nearest first, because it is the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// This process.
    Process,
    /// This host.
    Host,
    /// An RDMA fabric.
    Fabric,
    /// Any host, through the kernel's streams.
    Stream,
    /// Any host, through datagrams.
    Datagram,
}

/// An endpoint in the form that its provider takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The endpoint, with its canonical scheme and with names looked up.
    pub endpoint: Endpoint,
    /// Routes with the same instance share a provider: the scheme, and the device if that matters.
    pub instance: String,
    /// How far it reaches.
    pub reach: Reach,
}

/// The table of transports. The engine calls it outside its lock, so it may block.
pub trait Transports: Send + Sync {
    /// The routes for `endpoint`, best first. There is at least one. A listener uses them all.
    fn resolve(&self, endpoint: &Endpoint, role: Role) -> Result<Vec<Route>>;

    /// What to tell peers, best first, of a listener that was `asked` for and is now `bound`.
    fn advertise(&self, _asked: &Endpoint, bound: Endpoint) -> Result<Vec<Endpoint>> {
        Ok(vec![bound])
    }

    /// Opens the provider for the instance of `route`.
    fn open(&self, route: &Route) -> Result<Box<dyn Provider>>;

    /// Opens another core's provider, beside the one that listens on `route`.
    fn open_beside(&self, route: &Route) -> Result<Box<dyn Provider>> {
        self.open(route)
    }

    /// The route by which an engine reaches itself.
    fn loopback(&self) -> Route;
}
