//! The API for memory: exposing it, pools, transfers, streams and atomics.
//!
//! `petasos_bulk` does the work. This makes operations of it.

mod atomics;
mod chunks;
mod expose;
mod pool;
mod route;
mod transfer;

pub use self::atomics::{ExposedAtomics, RemoteWord};
pub use self::chunks::{Chunk, NextChunk, PullChunks, PushChunks};
pub(crate) use self::expose::with_exposed;
pub use self::expose::{ExposedRead, ExposedWrite};
pub use self::pool::Pool;
pub(crate) use self::route::Route;
pub use self::transfer::Transfer;
