//! The built-in RPCs, and their handlers.

mod buffers;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use petasos::{
    Bytes, Call, EngineHandle, ExposedAtomics, PeerEvent, PeerId, RemoteAtomics, RemoteRead,
    RemoteWrite, Result, Rpc,
};
use rustix::time::{ClockId, clock_gettime};

use self::buffers::Buffers;
use crate::pattern::Pattern;

pub const ECHO: Rpc<Bytes, Bytes> = Rpc::new("petasos.echo");
/// The same, after the async handler has computed for this long, or for [`MAX_WORK`].
pub const WORK: Rpc<(Duration, Bytes), Bytes> = Rpc::new("petasos.work");
pub const MAX_WORK: Duration = Duration::from_millis(50);
/// The server reads the memory, and checks it against the pattern if there is one.
pub const PULL: Rpc<(RemoteRead, Option<Pattern>), ()> = Rpc::new("petasos.pull");
/// The server writes the memory: with the pattern, or else with whatever its buffers hold.
pub const PUSH: Rpc<(RemoteWrite, Option<Pattern>), ()> = Rpc::new("petasos.push");
/// The server pulls the first handle, and pushes its bytes into the second.
pub const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("petasos.copy");
/// A word that is 0. It is the caller's alone, until it asks again or its link ends.
pub const COUNTER: Rpc<(), RemoteAtomics<u64>> = Rpc::new("petasos.counter");
/// The server's [`cpu_time`].
pub const CPU_TIME: Rpc<(), Duration> = Rpc::new("petasos.cpu-time");

/// The time that this process has run for, on all its threads, in the kernel too.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Keeps a CPU busy. Time that this thread spends waiting for one does not count.
fn compute(time: Duration) {
    let used =
        || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or(Duration::MAX);
    let end = used().saturating_add(time);
    while used() < end {}
}

pub fn register(engine: &EngineHandle) -> Result<()> {
    engine.register(ECHO, async |_, bytes| Ok(bytes))?;
    engine.register(WORK, async |_, (time, bytes)| {
        compute(time.min(MAX_WORK));
        Ok(bytes)
    })?;
    engine.register(CPU_TIME, async |_, ()| Ok(cpu_time()))?;
    register_transfers(engine)?;
    register_counter(engine)
}

fn register_transfers(engine: &EngineHandle) -> Result<()> {
    let shared = Arc::new(Buffers::default());
    let buffers = shared.clone();
    engine.register(PULL, async move |call, (from, pattern)| {
        pull(&call, &buffers, &from, pattern).await
    })?;
    let buffers = shared.clone();
    engine.register(COPY, async move |call, (from, into)| {
        copy(&call, &buffers, &from, &into).await
    })?;
    let buffers = shared;
    engine.register(PUSH, async move |call, (into, pattern)| {
        push(&call, &buffers, &into, pattern).await
    })
}

async fn pull(
    call: &Call,
    buffers: &Buffers,
    from: &RemoteRead,
    pattern: Option<Pattern>,
) -> Result<()> {
    let check = |position, bytes: &[u8]| pattern.map_or(Ok(()), |it| it.check(position, bytes));
    if let Some(buffer) = buffers.whole(call.engine(), from.len()).await? {
        return check(0, &call.pull(from, buffer).await?);
    }
    let mut chunks = call.pull_chunks(from, buffers.for_streams(call.engine())?);
    while let Some(chunk) = chunks.next().await? {
        check(chunk.offset(), &chunk)?;
    }
    Ok(())
}

async fn push(
    call: &Call,
    buffers: &Buffers,
    into: &RemoteWrite,
    pattern: Option<Pattern>,
) -> Result<()> {
    let fill = |position, bytes: &mut [u8]| pattern.map_or((), |it| it.fill(position, bytes));
    if let Some(mut buffer) = buffers.whole(call.engine(), into.len()).await? {
        fill(0, &mut buffer);
        return call.push(buffer, into).await.map(drop);
    }
    let mut chunks = call.push_chunks(into, buffers.for_streams(call.engine())?);
    while let Some(chunk) = chunks.next().await? {
        fill(chunk.offset(), chunk);
    }
    Ok(())
}

async fn copy(call: &Call, buffers: &Buffers, from: &RemoteRead, into: &RemoteWrite) -> Result<()> {
    let mut chunks = call.pull_chunks(from, buffers.for_streams(call.engine())?);
    while let Some(chunk) = chunks.next().await? {
        let place = into.slice(chunk.offset()..)?;
        call.push(chunk, &place).await?;
    }
    Ok(())
}

fn register_counter(engine: &EngineHandle) -> Result<()> {
    let shared = Arc::new(Mutex::new(HashMap::<PeerId, ExposedAtomics<u64>>::new()));
    let counters = shared.clone();
    // Each `_old` counter is dropped after the lock: dropping it calls into the engine.
    engine.on_peer_event(move |event| {
        if let PeerEvent::Disconnected { info, .. } = event {
            let _old = counters.lock().unwrap_or_else(PoisonError::into_inner).remove(&info.id());
        }
    })?;
    engine.register(COUNTER, async move |call, ()| {
        // A caller that has already gone would never have its counter removed.
        call.check()?;
        let counter = call.engine().expose_atomics([0])?;
        let (handle, caller) = (counter.handle(), call.caller().id());
        let _old = shared.lock().unwrap_or_else(PoisonError::into_inner).insert(caller, counter);
        Ok(handle)
    })
}
