//! The RPCs that every child serves.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{Bytes, EngineHandle, Error, Pool, RemoteRead, RemoteWrite, Result, Rpc};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::data::{assert_same, pattern, pattern_at};

/// Returns its argument.
pub const ECHO: Rpc<Bytes, Bytes> = Rpc::new("child.echo");
/// Returns this many bytes.
pub const MAKE: Rpc<usize, Bytes> = Rpc::new("child.make");
/// Waits for [`Order::Release`](super::orders::Order::Release).
pub const WAIT: Rpc<Bytes, ()> = Rpc::new("child.wait");
/// Pulls through the pool. The child ends if the bytes are not the pattern of this seed.
pub const CHECK: Rpc<(RemoteRead, u64), ()> = Rpc::new("child.check");
/// Pushes the pattern of this seed through the pool.
pub const FILL: Rpc<(RemoteWrite, u64), ()> = Rpc::new("child.fill");
/// Pushes whether or not the caller still waits; if told to, only after stopping its own process.
pub const INSIST: Rpc<(RemoteWrite, bool), ()> = Rpc::new("child.insist");
/// Begins to shut down, with this grace period.
pub const SHUT_DOWN: Rpc<Duration, ()> = Rpc::new("child.shut_down");
/// Returns the caller's user and process ids.
pub const WHO: Rpc<(), (Option<u32>, Option<u32>)> = Rpc::new("child.who");
/// Takes an argument of any depth.
pub const NEST: Rpc<Nested, ()> = Rpc::new("child.nest");

/// A list of lists.
#[derive(Debug, Serialize, Deserialize)]
pub struct Nested(pub Vec<Nested>);

/// What the handlers share.
pub(super) struct Service {
    pub pool: Pool,
    pub released: Semaphore,
    pub made: AtomicU64,
    pub insisted: Mutex<Vec<Result<()>>>,
    pub last_goodbye: Mutex<Option<String>>,
}

pub(super) fn serve(engine: &EngineHandle) -> Result<Arc<Service>> {
    let service = Arc::new(Service {
        pool: engine.pool(8, 256 << 10)?,
        released: Semaphore::new(0),
        made: AtomicU64::new(0),
        insisted: Mutex::default(),
        last_goodbye: Mutex::default(),
    });
    engine.register(ECHO, async |_, bytes| Ok(bytes))?;
    engine.register(NEST, async |_, _| Ok(()))?;
    engine.register(WHO, async |call, ()| Ok((call.caller().uid(), call.caller().pid())))?;
    engine.register(SHUT_DOWN, async |call, grace| Ok(call.engine().shutdown(grace)))?;
    let shared = service.clone();
    engine.register(MAKE, async move |_, len| {
        shared.made.fetch_add(1, SeqCst);
        Ok(pattern(0, len).into())
    })?;
    let shared = service.clone();
    engine.register(WAIT, async move |_, _| {
        shared.released.acquire().await.map(|permit| permit.forget()).map_err(Error::other)
    })?;
    let pool = service.pool.clone();
    engine.register(CHECK, async move |call, (from, seed)| {
        let mut chunks = call.pull_chunks(&from, &pool);
        while let Some(chunk) = chunks.next().await? {
            assert_same(&chunk, &pattern_at(seed, chunk.offset(), chunk.len()), "a pull");
        }
        Ok(())
    })?;
    let pool = service.pool.clone();
    engine.register(FILL, async move |call, (into, seed)| {
        for offset in (0..into.len()).step_by(pool.buffer_size()) {
            let mut buffer = pool.get().await?;
            buffer.set_len((into.len() - offset) as usize);
            let bytes = pattern_at(seed, offset, buffer.len());
            buffer.copy_from_slice(&bytes);
            call.push(buffer, &into.slice(offset..)?).await?;
        }
        Ok(())
    })?;
    let shared = service.clone();
    engine.register(INSIST, async move |call, (into, stop_first)| {
        if stop_first {
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        }
        let result = call.push(pattern(1, into.len() as usize), &into).detach().await.map(drop);
        shared.insisted.lock().unwrap().push(result.clone());
        result
    })?;
    let shared = service.clone();
    engine.on_peer_event(move |event| {
        if let petasos::PeerEvent::Disconnected { cause, .. } = event {
            *shared.last_goodbye.lock().unwrap() = Some(cause.to_string());
        }
    })?;
    Ok(service)
}
