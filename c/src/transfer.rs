//! Pulls and pushes.

use std::mem::MaybeUninit;

use petasos::{Foreign, Result, Transfer};

use crate::boundary::{duration, enter, make, need};
use crate::handle::{Handle, range};
use crate::loan::Claim;
use crate::memory::Memory;
use crate::peer::Peer;
use crate::pending::Pending;
use crate::status::Status;

#[derive(Clone, Copy)]
enum Direction {
    Pull,
    Push,
}

fn prepare(
    direction: Direction,
    peer: Option<&Peer>,
    (handle, remote_offset): (Option<&Handle>, u64),
    (memory, local_offset): (Option<&mut Memory>, u64),
    len: u64,
    timeout_ms: i64,
) -> Result<(Transfer<Foreign>, Claim)> {
    let (peer, handle, memory) =
        (need(peer, "peer")?, need(handle, "handle")?, need(memory, "memory")?);
    let remote = range(remote_offset, len)?;
    let is_whole =
        [remote_offset, local_offset] == [0; 2] && [handle.len(), memory.len()] == [len; 2];
    let (bytes, claim) = memory.lend_to_transfer(peer.engine())?;
    let mut transfer = match (direction, peer) {
        (Direction::Pull, Peer::Own(peer, _)) => peer.pull(&handle.reader()?, bytes),
        (Direction::Pull, Peer::Caller(call)) => call.pull(&handle.reader()?, bytes),
        (Direction::Push, Peer::Own(peer, _)) => peer.push(bytes, &handle.writer()?),
        (Direction::Push, Peer::Caller(call)) => call.push(bytes, &handle.writer()?),
    };
    if !is_whole {
        transfer = transfer.ranges([(remote, local_offset)]);
    }
    if let Some(timeout) = duration(timeout_ms) {
        transfer = transfer.timeout(timeout);
    }
    Ok((transfer, claim))
}

fn wait(prepare: impl FnOnce() -> Result<(Transfer<Foreign>, Claim)>) -> Status {
    enter(|| Ok(prepare().and_then(|(transfer, _claim)| transfer.wait().map(drop))?))
}

fn start((transfer, claim): (Transfer<Foreign>, Claim)) -> Pending {
    Pending::transfer(transfer.start(), claim)
}

/// Copies `len` bytes from a handle that came from `peer` into local memory, and blocks until they are
/// there. If it fails, that memory is in use until petasos_memory_reclaim succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_pull(
    peer: Option<&Peer>,
    from: Option<&Handle>,
    from_offset: u64,
    into: Option<&mut Memory>,
    into_offset: u64,
    len: u64,
    timeout_ms: i64,
) -> Status {
    wait(|| {
        prepare(Direction::Pull, peer, (from, from_offset), (into, into_offset), len, timeout_ms)
    })
}

/// Starts such a pull.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_pull_start(
    peer: Option<&Peer>,
    from: Option<&Handle>,
    from_offset: u64,
    into: Option<&mut Memory>,
    into_offset: u64,
    len: u64,
    timeout_ms: i64,
    pending: Option<&mut MaybeUninit<*mut Pending>>,
) -> Status {
    let (remote, local) = ((from, from_offset), (into, into_offset));
    make(pending, || prepare(Direction::Pull, peer, remote, local, len, timeout_ms).map(start))
}

/// Copies `len` bytes from local memory into a handle that came from `peer`, and blocks until they are
/// there. If it fails, that memory is in use until petasos_memory_reclaim succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_push(
    peer: Option<&Peer>,
    from: Option<&mut Memory>,
    from_offset: u64,
    into: Option<&Handle>,
    into_offset: u64,
    len: u64,
    timeout_ms: i64,
) -> Status {
    wait(|| {
        prepare(Direction::Push, peer, (into, into_offset), (from, from_offset), len, timeout_ms)
    })
}

/// Starts such a push.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_peer_push_start(
    peer: Option<&Peer>,
    from: Option<&mut Memory>,
    from_offset: u64,
    into: Option<&Handle>,
    into_offset: u64,
    len: u64,
    timeout_ms: i64,
    pending: Option<&mut MaybeUninit<*mut Pending>>,
) -> Status {
    let (remote, local) = ((into, into_offset), (from, from_offset));
    make(pending, || prepare(Direction::Push, peer, remote, local, len, timeout_ms).map(start))
}
