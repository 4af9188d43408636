//! Bulk transfer for Petasos: exposed memory and its handles, pools,
//! atomics, and planning a transfer.
//!
//! Programs use the `petasos` crate. What that re-exports from here is stable; the rest of this
//! crate's interface may change in any release.

mod atomics;
mod buffer;
mod chunks;
mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod expose;
mod handle;
mod held;
mod inline;
mod plan;
mod pool;
mod route;
mod scope;
mod storage;
mod transfer;

use std::sync::Arc;

use petasos_na::engine::Node;

pub use crate::atomics::{ExposedAtomics, RemoteAtomics, RemoteWord, Word};
pub use crate::buffer::{Readable, Segments, Writable};
pub use crate::chunks::{Chunk, NextChunk, PullChunks, PushChunks};
pub use crate::config::BulkConfig;
#[cfg(feature = "cuda")]
pub use crate::cuda::CudaMemory;
pub use crate::expose::{ExposedRead, ExposedWrite};
pub use crate::handle::{RemoteRead, RemoteWrite};
pub use crate::inline::carrying_inline;
pub use crate::plan::Method;
pub use crate::pool::{Pool, PoolBuf};
pub use crate::route::Route;
pub use crate::storage::{Device, DeviceMemory, FileRange};
pub use crate::transfer::Transfer;

/// An engine as this layer uses it.
#[derive(Debug)]
pub struct Bulk {
    node: Arc<Node>,
    config: BulkConfig,
    /// The engine's address, as handles carry it.
    addr: Option<Arc<str>>,
}

impl Bulk {
    /// The bulk layer of `node`.
    pub fn new(node: Arc<Node>, config: BulkConfig) -> Arc<Self> {
        let addr = (!node.addr().is_empty()).then(|| node.addr().to_string().into());
        Arc::new(Self { node, config, addr })
    }
}
