//! The engine as the bulk and RPC layers use it.

mod exposure;
mod locked;
mod mutex;
mod node;
pub(crate) mod operation;
mod post;
mod service;
mod target;

pub use self::exposure::Exposure;
pub(crate) use self::locked::Locked;
pub use self::node::{Node, Options};
pub use self::operation::{Decoder, Finish};
pub use self::post::{Remote, Signal, Work};
pub use self::service::{PeerChange, Reply, Request, Requests, Service};
pub use self::target::Target;
pub use crate::access::{Action, Extent, Permission, Planner, Way};
pub use crate::frame::Key;
pub use crate::memory::{AtomicOp, Backing, Memory, Words};
pub use crate::payload::Payload;
pub use crate::progress::context::Parent;
pub use crate::progress::{Hold, World};
pub use crate::state::{Outcome, closed};
pub use crate::units::{Size, duration, size};
pub use crate::unwind::catch;
