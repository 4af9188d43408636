//! The transports of Petasos, and the table from address scheme to provider.

mod datagram;
mod fabric;
mod gni;
mod host;
mod poller;
pub mod sim;
mod udp;

pub use fabric::{FabricConfig, FabricProvider, FabricReport, fabric_report};

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use datagram::fuzz::fuzz_datagrams;
