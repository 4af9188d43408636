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
//! | use numbers, strided blocks or borrowed memory | [`Array`], [`Shape`], [`EngineHandle::scope`] |
//! | move a peer's memory | [`Call::pull`], [`Call::push`], [`Call::pull_chunks`], [`Pool`] |
//! | outlast a server's restart | [`EngineHandle::peer_from_file`], [`Peer::retrying`] |
//! | use several servers | [`Group`], [`Broadcast`] |
//! | reply with a stream | [`EngineHandle::register_stream`], [`Peer::subscribe`] |
//! | see what a server does | [`status`], [`EngineHandle::stats`], [`TraceContext`] |
//! | talk to Mercury, Margo or Thallium | [`mercury`] |
//! | test with faults | [`Sim`] |
//!
//! # Stability
//!
//! What this crate shows follows semantic versioning, wherever it is defined; the crates beneath it
//! promise nothing more. The texts of errors and logs may change. So may `CudaMemory`, which the
//! `cuda` feature adds: it converts to and from a type of `cudarc`.
#![deny(unsafe_code)]

pub mod addr_file;
mod budget;
mod bytes;
mod codec;
mod config;
mod counters;
mod dialect;
mod engine;
mod envelope;
mod error;
mod group;
mod limits;
mod memory;
pub mod mercury;
mod message;
#[cfg(feature = "metrics")]
pub mod metrics;
mod mutex;
mod operation;
mod reactor;
mod rpc;
mod session;
pub mod status;
mod steps;
mod stream;
mod task;
mod trace;

#[cfg(feature = "cuda")]
pub use petasos_bulk::memory::CudaMemory;
pub use petasos_bulk::memory::{
    Array, Device, DeviceMemory, Elements, ElementsMut, FileRange, Foreign, Readable, Segments,
    Shape, Word, Writable,
};
pub use petasos_bulk::{
    BulkConfig, Method, PoolBuf, RemoteAtomics, RemoteRead, RemoteReadWrite, RemoteWrite,
};
pub use petasos_na::{Addr, Error, ErrorKind, Result, ToAddr, parse_size};
pub use petasos_providers::sim::{SimFabric, SimFaults};
pub use petasos_providers::{
    FabricConfig, FabricProvider, FabricReport, GniConfig, ShmConfig, TransportConfig,
    fabric_report,
};

pub use crate::bytes::Bytes;
pub use crate::codec::Undecoded;
pub use crate::config::Config;
pub use crate::counters::Counters;
pub use crate::engine::{
    Builder, Call, Engine, EngineHandle, HandlerTask, Peer, PeerEvent, Responder, RpcStats, Sim,
    Stats,
};
pub use crate::error::CallError;
pub use crate::group::{Broadcast, Group, Reduced};
pub use crate::limits::Limits;
pub use crate::memory::{
    Chunk, ExposedAtomics, ExposedRead, ExposedReadWrite, ExposedWrite, NextChunk, Pool,
    PullChunks, PushChunks, RemoteWord, Scope, Transfer,
};
pub use crate::operation::{Operation, Pending};
pub use crate::rpc::Rpc;
#[cfg(feature = "fuzzing")]
pub use crate::session::mercury::rig::fuzz_mercury;
pub use crate::session::{PeerId, PeerInfo};
pub use crate::stream::{StreamSender, Streaming, Subscription};
pub use crate::trace::TraceContext;
