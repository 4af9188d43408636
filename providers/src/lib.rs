//! The transports of Petasos, and the table from address scheme to provider.

mod datagram;
mod host;
mod poller;
