//! The network abstraction under Petasos: addresses, links, the
//! operation table, memory regions and progress. It knows no transport and no RPC.
//!
//! Programs use the `petasos` crate, which re-exports all that is stable here. The
//! `unstable-provider` feature adds `provider`, for transports, `engine`, for the layers above, and
//! `copy`, `fork`, `log` and `signal`, for both. They may change in any release.
// Without the feature nothing can build an engine, so most of the crate goes unused.
#![cfg_attr(
    not(feature = "unstable-provider"),
    allow(dead_code, unused_imports, unfulfilled_lint_expectations)
)]

#[cfg(feature = "unstable-provider")]
#[macro_use]
pub mod log;
#[cfg(not(feature = "unstable-provider"))]
#[macro_use]
mod log;

mod access;
mod addr;
#[cfg(feature = "unstable-provider")]
pub mod copy;
#[cfg(not(feature = "unstable-provider"))]
mod copy;
#[cfg(feature = "unstable-provider")]
pub mod engine;
#[cfg(not(feature = "unstable-provider"))]
mod engine;
mod error;
#[cfg(feature = "unstable-provider")]
pub mod fork;
#[cfg(not(feature = "unstable-provider"))]
mod fork;
mod frame;
mod limits;
mod link;
mod memory;
mod payload;
mod progress;
#[cfg(feature = "unstable-provider")]
pub mod provider;
#[cfg(not(feature = "unstable-provider"))]
mod provider;
#[cfg(feature = "unstable-provider")]
pub mod signal;
#[cfg(not(feature = "unstable-provider"))]
mod signal;
mod state;
mod table;
mod time;
mod units;
mod unwind;

pub use addr::{Addr, ToAddr};
pub use engine::operation::{Operation, Pending};
pub use error::{Error, ErrorKind, Result};
pub use limits::Limits;
pub use link::{PeerId, PeerInfo};
pub use state::Counters;
pub use units::parse_size;
