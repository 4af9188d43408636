//! Bulk transfer for Petasos: regions and their keys, handles, pools, the planner, and the transfer
//! protocol. It knows nothing of calls, sockets or threads.
//!
//! Programs use the `petasos` crate. What that re-exports from here is stable; the rest of this
//! crate's interface may change in any release.

mod access;
mod config;
mod handle;
mod ids;
mod inline;
mod key;
pub mod memory;
pub mod mercury;
mod offers;
mod plan;
mod pool;
pub mod protocol;
pub mod shares;

pub use crate::access::{Access, Selection, Summary};
pub use crate::config::BulkConfig;
pub use crate::handle::{Handle, RemoteAtomics, RemoteRead, RemoteReadWrite, RemoteWrite, Typed};
pub use crate::ids::{LinkId, OperationId};
pub use crate::inline::{Task, carrying_inline, inline_copy, receiver, receiving_inline};
pub use crate::key::Key;
pub use crate::offers::Offers;
pub use crate::plan::Method;
pub use crate::pool::{Claim, Host, Need, PoolBuf, Stock, WeakStock};
