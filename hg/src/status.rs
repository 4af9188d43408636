//! What a running engine is doing: ask with [`Peer::status`](crate::Peer::status), or
//! [`EngineHandle::status`](crate::EngineHandle::status) for your own.
//!
//! ```
//! let server = petasos::Engine::builder().listen("shm://").build()?;
//! let _pool = server.pool(8, 4096)?;
//! let status = petasos::Engine::new()?.peer(server.addr())?.status().wait()?;
//! assert_eq!(status.pools[0].available, 8);
//! # Ok::<(), petasos::Error>(())
//! ```
//!
//! All text in a peer's status is that peer's, and may hold any character.

use serde::{Deserialize, Serialize};

use crate::counters::Counters;
use crate::rpc::Rpc;

/// Every engine answers these two.
pub(crate) const PING: Rpc<(), ()> = Rpc::new("petasos.engine.ping");
pub(crate) const STATUS: Rpc<(), Status> = Rpc::new("petasos.engine.status").named();

/// The most peers and calls that are listed.
pub(crate) const MAX_LISTED: usize = 100;

/// Who may see what a status says of an engine's other clients. With a secret, all who hold it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Audience {
    /// The engine's own user, over `shm://`, where the kernel vouches for that.
    Owner,
    /// Anyone over `shm://` too, or from a loopback address over `tcp://` or `udp://`.
    Loopback,
    /// Every peer.
    Everyone,
}

/// A snapshot of an engine. What a later or an earlier release leaves out is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Its release of Petasos.
    pub version: String,
    /// The time since it was built.
    pub uptime_seconds: f64,
    /// How many cores it has.
    pub cores: u64,
    /// Its totals, and what it holds now.
    pub counters: Counters,
    /// What runs, and what waits to.
    pub queues: Queues,
    /// Each of its handlers, by name.
    pub rpcs: Vec<RpcStatus>,
    /// Its pools.
    pub pools: Vec<PoolStatus>,
    /// Its 100 busiest peers, unless the asker is not in its [`Audience`].
    pub peers: Option<Vec<PeerStatus>>,
    /// Its 100 oldest calls whose handlers wait for something, or for a worker, on the same terms.
    pub calls: Option<Vec<CallStatus>>,
}

/// The calls that hold an engine's places and workers, and those that wait for one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Queues {
    /// Places in use.
    pub places_used: u64,
    /// How many there are: `limits.max_calls`.
    pub places: u64,
    /// Calls that wait for a place, or under their RPC's own limit.
    pub waiting_for_place: u64,
    /// Workers in use.
    pub workers_used: u64,
    /// How many there are.
    pub workers: u64,
    /// Calls that wait for a worker.
    pub waiting_for_worker: u64,
}

/// What a handler has done, as [`RpcStats`](crate::RpcStats) describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RpcStatus {
    /// The RPC's name.
    pub name: String,
    /// Its service id.
    pub service: u16,
    /// Its version.
    pub version: u16,
    /// The calls that it has answered.
    pub calls: u64,
    /// Those of them that it answered with an error.
    pub errors: u64,
    /// Their mean time.
    pub mean_seconds: f64,
    /// Their median time.
    pub p50_seconds: f64,
    /// The time that 99 in 100 stayed within.
    pub p99_seconds: f64,
}

/// A pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The size of each buffer.
    pub buffer_size: u64,
    /// The number of buffers.
    pub count: u64,
    /// How many of them are free.
    pub available: u64,
    /// How many operations wait for one.
    pub waiting: u64,
}

/// A link to another engine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The number of its [`PeerId`](crate::PeerId).
    pub id: u64,
    /// The link's far end.
    pub remote: String,
    /// The peer's user id, where the kernel vouches for it.
    pub uid: Option<u32>,
    /// How many of its calls wait or run.
    pub serving: u64,
}

/// A call in progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CallStatus {
    /// The RPC's name.
    pub rpc: String,
    /// The far end of its caller's link, which may have ended.
    pub remote: String,
    /// The time since it arrived.
    pub age_seconds: f64,
    /// The time until its deadline.
    pub remaining_seconds: f64,
}
