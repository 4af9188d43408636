//! The transports of Petasos, and the table from address scheme to provider.
//!
//! Programs use the `petasos` crate. What that re-exports from here is
//! stable; the rest of this crate's interface may change in any release.

mod acceptor;
mod datagram;
mod fabric;
mod gni;
mod host;
mod loopback;
mod poller;
mod random;
mod room;
mod shm;
pub mod sim;
mod table;
mod tcp;
#[cfg(test)]
mod testing;
mod udp;

pub use fabric::{
    FabricConfig, FabricProvider, FabricReport, MercuryConfig, fabric_report, read_mercury_name,
};
pub use gni::GniConfig;
pub use shm::ShmConfig;
pub use table::{Table, TransportConfig, return_endpoint};

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use {
    datagram::fuzz::fuzz_datagrams, fabric::fuzz::fuzz_fabric, gni::fuzz::fuzz_gni,
    shm::fuzz::fuzz_ring, tcp::fuzz::fuzz_stream,
};
