//! Who is at the other end of a link.

use std::fmt;

use petasos_bulk::LinkId;
use petasos_na::Addr;
use petasos_na::provider::{Credentials, Endpoint, is_mercury};
use petasos_na::table::Id;

/// Names one link of an engine. The engine never uses the same id for another, so a peer that
/// reconnects has a new one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(u64);

impl PeerId {
    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({})", self.0)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What is known of a peer that is, or was, connected. It displays as the link's far end.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    pub(crate) link: LinkId,
    pub(crate) incarnation: u64,
    pub(crate) addr: Addr,
    pub(crate) remote: Endpoint,
    pub(crate) credentials: Option<Credentials>,
    /// Whether its provider wants to see even the transfers whose bytes have come already.
    pub(crate) sees_every_transfer: bool,
}

impl PeerInfo {
    /// The id of the link.
    pub fn id(&self) -> PeerId {
        PeerId(self.link.generation())
    }

    /// Where the peer says that it listens. It is empty if the peer does not.
    pub fn addr(&self) -> &Addr {
        &self.addr
    }

    /// The scheme of the transport in use, such as `shm`; `self` for the engine's link to itself.
    pub fn transport(&self) -> &str {
        self.remote.scheme()
    }

    pub(crate) fn is_mercury(&self) -> bool {
        is_mercury(&self.remote)
    }

    /// The peer's effective user id, on transports where the kernel vouches for it.
    pub fn uid(&self) -> Option<u32> {
        self.credentials.map(|credentials| credentials.uid)
    }

    /// The peer's process id, on those transports, unless it is in another PID namespace.
    pub fn pid(&self) -> Option<u32> {
        self.credentials.map(|credentials| credentials.pid).filter(|pid| *pid != 0)
    }
}

impl fmt::Display for PeerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.remote.fmt(f)
    }
}
