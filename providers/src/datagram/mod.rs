//! Reliable, ordered connections over any carrier of unreliable datagrams.
//!
//! [`Reliable`] is the provider, and alone calls the [`carrier`]. The rest does no I/O and reads no
//! clock. `docs/reference/datagrams.md` specifies the protocol.

mod buffers;
pub(crate) mod carrier;
mod congestion;
mod connection;
mod cookie;
mod frames;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
pub(crate) mod lane;
mod packet;
mod provider;
mod receiver;
mod sender;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod testbed;
#[cfg(test)]
mod tests;

pub(crate) use provider::Reliable;
