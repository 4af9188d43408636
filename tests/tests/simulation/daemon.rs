//! The daemon that seeded runs are made of, and the ledger in which it records what it saw.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use petasos::{
    Bytes, Call, Engine, Method, Pool, RemoteAtomics, RemoteRead, RemoteWrite, Result, Rpc, Sim,
};
use petasos_tests::data;
use serde::{Deserialize, Serialize};

pub const WORK: Rpc<Job, Bytes> = Rpc::new("simulation.work");
pub const MAX_LEN: usize = 200_000;
/// What a buffer is filled with as soon as the engine has given it back.
static FREED: [u8; MAX_LEN] = [0xdd; MAX_LEN];

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    /// How long the handler sleeps first.
    pub pause: Duration,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    Echo(Bytes),
    Pull(RemoteRead, Via),
    Push(RemoteWrite, Via),
    Add(RemoteAtomics<u64>),
    /// Passes a job on to that host, or else back to the caller.
    Relay(Option<usize>, Box<Job>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Via {
    Planner,
    Forced(Method),
    Chunks,
}

/// The bytes that the job with this id moves.
pub fn pattern(id: u64, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| data::pattern(0, MAX_LEN + 251));
    &BYTES[id as usize % 251..][..len]
}

/// What handlers and buffers record. They cannot assert, because the engine contains their panics.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Records>>);

#[derive(Default)]
pub struct Records {
    pub ran: BTreeSet<u64>,
    pub complaints: Vec<String>,
    pub live_buffers: usize,
    freed: Vec<Vec<u8>>,
}

impl Ledger {
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().unwrap()
    }

    pub fn buffer(&self, bytes: Vec<u8>) -> Watched {
        self.records().live_buffers += 1;
        Watched { bytes, ledger: self.clone() }
    }

    pub fn freed_buffers_are_untouched(&self) -> bool {
        self.records().freed.iter().all(|bytes| *bytes == FREED[..bytes.len()])
    }

    fn expect(&self, holds: bool, id: u64, complaint: &str) {
        if !holds {
            self.records().complaints.push(format!("job {id} {complaint}"));
        }
    }
}

/// A buffer whose memory outlives its drop, so that a late write or read of it shows.
pub struct Watched {
    bytes: Vec<u8>,
    ledger: Ledger,
}

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut bytes = std::mem::take(&mut self.bytes);
        let freed = &FREED[..bytes.len()];
        bytes.copy_from_slice(freed);
        let mut records = self.ledger.records();
        records.live_buffers -= 1;
        records.freed.push(bytes);
    }
}

pub fn addr_of(host: usize) -> String {
    format!("sim://host-{host}")
}

pub struct Daemon {
    pub engine: Engine,
    pub pool: Pool,
}

impl Daemon {
    /// Its limits are tight, so that a short run meets them.
    pub fn start(
        sim: &Sim,
        host: usize,
        (checksum, cores): (bool, usize),
        ledger: &Ledger,
    ) -> Result<Self> {
        let builder = sim.engine().listen(addr_of(host)).cores(cores).configure(|config| {
            config.limits.timeout = Duration::from_secs(4);
            config.limits.connect_timeout = Duration::from_secs(1);
            config.limits.peer_timeout = Duration::from_secs(1);
            config.limits.max_calls_per_peer = 4;
            config.limits.max_calls = 8;
            config.limits.bulk_window = 64 << 10;
            config.bulk.follow_handles = true;
            config.bulk.inline_limit = 256;
            config.bulk.checksum = checksum;
        });
        let engine = builder.build()?;
        let pool = engine.pool(3, 24_000)?;
        let (buffers, ledger) = (pool.clone(), ledger.clone());
        engine.register(WORK, async move |call, job| work(call, job, buffers, ledger).await)?;
        Ok(Self { engine, pool })
    }
}

async fn work(
    call: Call,
    Job { id, pause, task }: Job,
    pool: Pool,
    ledger: Ledger,
) -> Result<Bytes> {
    let first = ledger.records().ran.insert(id);
    ledger.expect(first, id, "ran twice");
    if !pause.is_zero() {
        call.engine().sleep(pause).await?;
    }
    match task {
        Task::Echo(bytes) => return Ok(bytes),
        Task::Relay(Some(host), job) => {
            return Ok(call.engine().peer(addr_of(host))?.call(WORK, &job).await?);
        }
        Task::Relay(None, job) => return Ok(call.peer().call(WORK, &job).await?),
        Task::Add(words) => _ = call.word(&words, 0).fetch_add(1).await?,
        Task::Pull(from, Via::Chunks) => {
            let (mut chunks, whole) =
                (call.pull_chunks(&from, &pool), pattern(id, from.len() as _));
            while let Some(chunk) = chunks.next().await? {
                let exact = whole[chunk.offset() as usize..].starts_with(&chunk);
                ledger.expect(exact, id, "pulled a wrong chunk");
            }
        }
        Task::Push(into, Via::Chunks) => {
            let (mut chunks, whole) =
                (call.push_chunks(&into, &pool), pattern(id, into.len() as _));
            while let Some(chunk) = chunks.next().await? {
                let part = &whole[chunk.offset() as usize..][..chunk.len()];
                chunk.copy_from_slice(part);
            }
        }
        Task::Pull(from, via) => {
            let len = from.len() as usize;
            let pull = call.pull(&from, ledger.buffer(vec![0; len]));
            let got =
                if let Via::Forced(method) = via { pull.method(method) } else { pull }.await?;
            ledger.expect(got.as_ref() == pattern(id, len), id, "pulled wrong bytes");
        }
        Task::Push(into, via) => {
            let push = call.push(ledger.buffer(pattern(id, into.len() as usize).to_vec()), &into);
            if let Via::Forced(method) = via { push.method(method) } else { push }.await?;
        }
    }
    Ok(Bytes::default())
}
