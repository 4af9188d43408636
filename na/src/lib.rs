//! The contract between Petasos and its transports: addresses, errors, time, spans of memory, and the
//! `Provider` trait. It knows nothing of calls, handles or threads.
//!
//! Programs use the `petasos` crate, which re-exports all that is stable here. The
//! `unstable-provider` feature adds the modules, which may change in any release.
// Some of what the stable types can do is there only for those modules.
#![cfg_attr(not(feature = "unstable-provider"), allow(dead_code))]

#[cfg(feature = "unstable-provider")]
#[macro_use]
pub mod log;

mod addr;
#[cfg(feature = "unstable-provider")]
pub mod copy;
mod error;
#[cfg(feature = "unstable-provider")]
mod exclusive;
#[cfg(feature = "unstable-provider")]
pub mod fork;
#[cfg(feature = "unstable-provider")]
pub mod frame;
#[cfg(feature = "unstable-provider")]
mod memory;
#[cfg(feature = "unstable-provider")]
mod payload;
#[cfg(feature = "unstable-provider")]
pub mod provider;
#[cfg(feature = "unstable-provider")]
pub mod signal;
#[cfg(feature = "unstable-provider")]
pub mod table;
#[cfg(feature = "unstable-provider")]
mod time;
mod units;
#[cfg(feature = "unstable-provider")]
mod unwind;

pub use addr::{Addr, ToAddr};
pub use error::{Error, ErrorKind, Result};
pub use units::parse_size;
#[cfg(feature = "unstable-provider")]
pub use {
    error::{as_handler_error, check_room, out_of_memory},
    exclusive::Exclusive,
    payload::Payload,
    units::{Size, duration, size},
    unwind::catch,
};
