//! Golden bytes: version 1 of all that leaves a process, as in `docs/reference/protocol.md`.
//!
//! Released programs depend on these bytes. A change that fails here needs a new version.

mod envelopes;
mod features;
mod formats;
mod link;
mod memory;
mod wire;
