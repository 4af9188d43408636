//! The API for memory: exposing it, pools, transfers, streams and atomics.
//!
//! `petasos_bulk` does the work. This makes operations of it.

mod atomics;
mod chunks;
mod expose;
mod pool;
mod route;
mod scope;
mod transfer;

pub use self::atomics::{ExposedAtomics, RemoteWord};
pub use self::chunks::{Chunk, NextChunk, PullChunks, PushChunks};
pub use self::expose::{ExposedRead, ExposedReadWrite, ExposedWrite};
pub use self::pool::Pool;
pub(crate) use self::route::Route;
pub use self::scope::Scope;
pub use self::transfer::Transfer;
