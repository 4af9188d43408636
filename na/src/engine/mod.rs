//! The engine as the bulk and RPC layers use it.

mod exposure;
mod locked;
mod mutex;
mod node;
pub(crate) mod operation;
mod post;
mod target;

use std::sync::Arc;

pub use self::exposure::Exposure;
pub(crate) use self::locked::Locked;
pub use self::node::{Node, Options};
pub use self::operation::{Decoder, Finish};
pub use self::post::{Remote, Signal, Work};
pub use self::target::Target;
pub use crate::access::{Action, Extent, Permission, Planner, Way};
pub use crate::frame::Key;
use crate::link::{PeerInfo, ServedId};
pub use crate::memory::{AtomicOp, Backing, Memory, Words};
pub use crate::payload::Payload;
pub use crate::progress::context::Parent;
pub use crate::progress::{Hold, World};
pub use crate::state::{Outcome, closed};
use crate::time::Time;
pub use crate::units::{Size, duration, size};

/// What an engine hands its peers' calls to. It is called in the progress loop, outside the lock.
pub trait Service: Send {
    /// Takes every request out of `requests`. Each needs one reply: in `replies`, or through
    /// [`Node::answer`].
    fn serve(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>);

    /// A link came up or ended.
    fn peer_changed(&mut self, change: PeerChange);
}

/// A call from a peer.
#[derive(Debug)]
pub struct Request {
    pub(crate) id: ServedId,
    /// Who sent it.
    pub peer: Arc<PeerInfo>,
    pub(crate) deadline: Time,
    /// Whether the sender ignores the answer.
    pub one_way: bool,
    /// What it sent.
    pub payload: Payload,
}

/// The answer to a call.
#[derive(Debug)]
pub struct Reply {
    pub(crate) id: ServedId,
    pub(crate) result: crate::Result<Payload>,
}

impl Reply {
    /// Answers `call` with these bytes, or fails it.
    #[inline]
    pub fn new(call: Parent, result: crate::Result<Payload>) -> Self {
        Self { id: call.served, result }
    }
}

/// A link that came up, or that ended with `error`.
#[derive(Clone, Debug)]
pub struct PeerChange {
    /// The other end.
    pub peer: Arc<PeerInfo>,
    /// Why it ended.
    pub error: Option<crate::Error>,
}
