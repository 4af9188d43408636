//! Reliable, ordered connections over any carrier of unreliable datagrams.
//!
//! `Reliable::new(carrier)` is the provider.

pub(crate) mod carrier;
