//! RPC and bulk transfer for HPC data services, over shared memory, TCP and RDMA fabrics.
//!
//! A client sends a small request that carries a handle to its memory; the server moves the data
//! when it has room for it. Start with [`Engine`] and [`Rpc`].
//!
//! ```
//! use petasos::{Engine, RemoteRead, Rpc};
//!
//! const SUM: Rpc<RemoteRead, u64> = Rpc::new("example.sum");
//!
//! let server = Engine::builder().listen("shm://").listen("tcp://").build()?;
//! let pool = server.pool(8, 1 << 20)?;
//! server.register(SUM, async move |call, data| {
//!     let (mut chunks, mut sum) = (call.pull_chunks(&data, &pool), 0);
//!     while let Some(chunk) = chunks.next().await? {
//!         sum += chunk.iter().map(|byte| u64::from(*byte)).sum::<u64>();
//!     }
//!     Ok(sum)
//! })?;
//!
//! let client = Engine::new()?;
//! let data = client.expose_read(vec![1; 3_000_000])?;
//! assert_eq!(client.peer(server.addr())?.call(SUM, &data.handle()).wait()?, 3_000_000);
//! # Ok::<(), petasos::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | build an engine | [`Builder`], [`Config`], [`Addr`], [`addr_file`] |
//! | serve | [`EngineHandle::register`], [`Call`], [`EngineHandle::shutdown_on_signals`] |
//! | call | [`EngineHandle::peer`], [`Peer::call`], [`Operation`], [`CallError`] |
//! | offer memory | [`EngineHandle::expose_read`], [`EngineHandle::expose_write`] |
//! | move a peer's memory | [`Call::pull`], [`Call::push`], [`Call::pull_chunks`], [`Pool`] |
//! | test with faults | [`Sim`] |
//!
//! # Stability
//!
//! What this crate shows follows semantic versioning, wherever it is defined; the crates beneath it
//! promise nothing more. The texts of errors and logs may change. So may `CudaMemory`, which the
//! `cuda` feature adds: it converts to and from a type of `cudarc`.
#![forbid(unsafe_code)]

pub mod addr_file;
mod answer;
mod builder;
mod bytes;
mod call;
mod codec;
mod config;
mod dispatch;
mod engine;
mod error;
mod handlers;
mod memory;
mod peer;
mod registry;
mod rpc;
mod signals;
mod sim;
mod stats;
mod workers;

#[cfg(feature = "cuda")]
pub use petasos_bulk::CudaMemory;
pub use petasos_bulk::{
    BulkConfig, Chunk, Device, DeviceMemory, ExposedAtomics, ExposedRead, ExposedWrite, FileRange,
    Method, NextChunk, Pool, PoolBuf, PullChunks, PushChunks, Readable, RemoteAtomics, RemoteRead,
    RemoteWord, RemoteWrite, Segments, Transfer, Word, Writable,
};
pub use petasos_na::{
    Addr, Counters, Error, ErrorKind, Limits, Operation, PeerId, PeerInfo, Pending, Result, ToAddr,
    parse_size,
};
pub use petasos_providers::sim::{SimFabric, SimFaults};
pub use petasos_providers::{
    FabricConfig, FabricProvider, FabricReport, GniConfig, ShmConfig, TransportConfig,
    fabric_report,
};

pub use crate::answer::Responder;
pub use crate::builder::{Builder, HandlerTask};
pub use crate::bytes::Bytes;
pub use crate::call::Call;
pub use crate::config::Config;
pub use crate::engine::{Engine, EngineHandle};
pub use crate::error::CallError;
pub use crate::peer::{Peer, PeerEvent};
pub use crate::rpc::Rpc;
pub use crate::sim::Sim;
pub use crate::stats::{RpcStats, Stats};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing that these mutexes guard is left half-changed by a panic.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
