//! The C interface of Petasos. `include/petasos.h` is its reference, and `docs/c.md` its manual.
//!
//! cbindgen makes that header from the comments and signatures here. A pointer to an object is an
//! `Option` of a reference or a box, which has the same ABI. So the header's rules on ownership and
//! threads are Rust's own, and only text, buffers and callbacks need `unsafe`.

// The header follows this order, which the blank lines keep.
mod status;

mod builder;
mod engine;
mod stats;

mod writer;

mod reader;
mod rpc;

mod peer;
mod pending;

mod handler;

mod call;
mod responder;

mod memory;
mod pool;

mod handle;
mod transfer;

mod mercury;

mod boundary;
mod loan;
mod reply;
mod seeds;
mod spare;
#[cfg(test)]
mod tests;
