//! Reading a peer's memory. Nobody ever writes to a peer, because that could not be taken back.
//!
//! Pool memory is mapped and copied; other memory is read with `process_vm_readv`. The lender keeps
//! each loan's key in a shared word, and clears it to end the loan. The reader checks that word
//! before and after copying, so it never reports bytes that were read too late.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use petasos_na::provider::{
    Access, Arena, ConnId, Direction, Grant, OpId, Registration, Rma, Sink, Span,
};
use petasos_na::{Error, ErrorKind, Result, copy};

use super::conn::{Conn, MAX_POOLS};
use super::segment::{Half, MAX_LOANS};
use super::{Shm, notice};

/// The longest copy. A poll starts no more once it has copied as much, so frames get their turn.
const COPY_TURN: usize = copy::LONG;

/// What remains of a read.
pub(super) struct Read {
    /// `None` once the connection has closed.
    pub conn: Option<usize>,
    local: Span,
    /// `extra` is odd for a pool, as twice its id plus one, and `address` then an offset in it.
    /// Otherwise `extra` is where the lender has mapped the loan's word.
    remote: Grant,
    op: OpId,
}

fn use_the_ring() -> Error {
    Error::new(ErrorKind::Unsupported, "the peer's memory cannot be read directly")
}

impl Shm {
    /// Copies this poll's share.
    pub(super) fn copy(&mut self, sink: &mut dyn Sink) {
        let mut budget = COPY_TURN;
        while let Some(read) = self.reads.front_mut().filter(|_| budget > 0) {
            // Not cut to the budget, which would leave few copies long.
            let len = read.local.len().min(COPY_TURN);
            budget -= len.max(4096).min(budget);
            let result = match read.conn.and_then(|conn| self.conns.get_mut(conn)) {
                Some(conn) => {
                    conn.read_loan(Span::new(read.local.as_ptr(), len), read.remote, self.user)
                }
                None => Err(Error::new(ErrorKind::Disconnected, "the link has closed")),
            };
            read.local = Span::new(read.local.as_ptr().wrapping_add(len), read.local.len() - len);
            read.remote.address = read.remote.address.wrapping_add(len as u64);
            if result.is_err() || read.local.is_empty() {
                sink.completed(read.op, result);
                self.reads.pop_front();
            }
        }
    }
}

impl Conn {
    fn read_loan(&mut self, local: Span, remote: Grant, user: u32) -> Result<()> {
        // What the lender has sent since it ended the loan may lie in `local` by now.
        self.check_loan(remote)?;
        let result = match remote.extra & 1 {
            1 => self.copy_from_pool(local, remote),
            // Reading another user's process with our rights could reveal what it cannot read itself.
            _ if self.peer.uid == user && self.peer.pid != 0 => {
                read_process(self.peer.pid, local, remote)
            }
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        };
        // Pairs with the fence in `end_loan`: if the copy saw a later write, this sees the 0.
        fence(Acquire);
        let lasted = self.check_loan(remote);
        if lasted.is_err() || result.is_err() {
            // SAFETY: the caller of `start` keeps `local` valid and to ourselves.
            unsafe { local.as_mut_slice() }.fill(0);
        }
        let theirs = lasted?;
        result.map_err(|error| {
            if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported) {
                petasos_na::log!(debug, %error, "the peer's heap cannot be read, and comes through the ring");
                theirs.heap_denied().store(1, Relaxed);
            }
            use_the_ring()
        })
    }

    /// The lender's half of the segment, if this loan of its still lasts.
    fn check_loan(&self, Grant { key, .. }: Grant) -> Result<&Half> {
        let theirs = &self.rings.as_ref().ok_or_else(use_the_ring)?.reader.memory;
        if key == 0 || theirs.loan(key).load(Acquire) != key {
            return Err(Error::new(ErrorKind::Revoked, "the owner has reclaimed the memory"));
        }
        Ok(theirs)
    }

    fn copy_from_pool(&mut self, local: Span, remote: Grant) -> io::Result<()> {
        let find = |pools: &[(u64, _)]| pools.iter().position(|(id, _)| *id == remote.extra >> 1);
        if find(&self.pools).is_none() {
            // The pool was sent before the grant. If the peer has gone, the poller says so again.
            let _ = self.read_notices(None);
        }
        let pool = find(&self.pools).map(|index| self.pools[index].1.span());
        let source = pool.and_then(|pool| pool.part(remote.address.try_into().ok()?, local.len()));
        let source = source.ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: `source` lies in a mapping that cannot shrink, and the caller of `start` keeps
        // `local` valid. If the owner writes meanwhile, the loan has ended and the copy is erased.
        unsafe { copy::raw(source.as_ptr(), local.as_ptr(), local.len()) };
        Ok(())
    }

    /// Gives the peer a pool if it lacks it. Returns whether it has it.
    fn share(&mut self, arena: &Arena) -> bool {
        let shared = self.shared_pools.contains(&arena.id());
        let sent = !shared
            && self.shared_pools.len() < MAX_POOLS
            && notice::send(&self.socket, notice::POOL, arena.id(), Some(arena.file())).is_ok();
        self.shared_pools.extend(sent.then(|| arena.id()));
        shared || sent
    }

    pub(super) fn end_loan(&mut self, key: u64) {
        self.loans &= !(1 << (key as usize % MAX_LOANS));
        self.rings.iter().for_each(|rings| rings.writer.memory.loan(key).store(0, Relaxed));
        // Whatever the memory's user writes next comes after the 0.
        fence(SeqCst);
    }
}

/// Reads the loan's word in the same call as the bytes. If the lender has died and its process id
/// is another's now, that word gives it away.
fn read_process(pid: u32, local: Span, remote: Grant) -> io::Result<()> {
    let mut key = 0u64;
    let part = |start: usize, iov_len| libc::iovec { iov_base: start as *mut _, iov_len };
    let here = [part(local.as_ptr() as usize, local.len()), part(&raw mut key as usize, 8)];
    let there = [part(remote.address as usize, local.len()), part(remote.extra as usize, 8)];
    // SAFETY: the kernel writes only `local`, which the caller of `start` keeps valid, and `key`.
    let count = unsafe { libc::process_vm_readv(pid as _, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
    match usize::try_from(count) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(count) if count == local.len() + 8 && key == remote.key => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

// SAFETY: local memory is written only by `copy`, before the completion. Peers only read, and a
// read that outlasts its loan fails.
unsafe impl Rma for Shm {
    unsafe fn register(&mut self, _span: Span, _access: Access) -> Result<Registration> {
        Ok(Registration(0))
    }

    fn deregister(&mut self, _registration: Registration) {}

    fn lend(
        &mut self,
        conn: ConnId,
        _: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        let conn = self.conns.get_mut(conn.0).filter(|conn| conn.loans != u128::MAX)?;
        let pool = arena.filter(|arena| conn.share(arena));
        let index = conn.loans.trailing_ones();
        self.next_key = self.next_key.wrapping_add(MAX_LOANS as u64);
        let key = self.next_key | 1 << 63 | u64::from(index);
        let ours = &conn.rings.as_ref()?.writer.memory;
        let (address, extra) = match pool {
            Some(arena) => (arena.span().offset_of(span)? as u64, arena.id() << 1 | 1),
            None if self.spinning || ours.heap_denied().load(Relaxed) != 0 => return None,
            None => (span.as_ptr() as u64, ours.loan(key).as_ptr() as u64),
        };
        conn.loans |= 1 << index;
        ours.loan(key).store(key, Release);
        Some(Grant { address, key, extra })
    }

    fn recall(&mut self, conn: ConnId, grant: Grant) {
        self.conns.get_mut(conn.0).into_iter().for_each(|conn| conn.end_loan(grant.key));
    }

    fn forget(&mut self, arena: &Arena) {
        for (_, conn) in
            self.conns.iter_mut().filter(|(_, it)| it.shared_pools.contains(&arena.id()))
        {
            // If this cannot be sent, the peer keeps its mapping until the link ends.
            if notice::send(&conn.socket, notice::POOL_GONE, arena.id(), None).is_ok() {
                conn.shared_pools.retain(|id| *id != arena.id());
            }
        }
    }

    unsafe fn start(
        &mut self,
        conn: ConnId,
        direction: Direction,
        _: Registration,
        local: Span,
        remote: Grant,
        op: OpId,
    ) {
        // The capabilities rule a push out. Without a connection, one would only fail.
        let conn = (direction == Direction::Pull).then_some(conn.0);
        self.reads.push_back(Read { conn, local, remote, op });
    }
}

#[cfg(test)]
mod tests {
    use petasos_na::provider::{Endpoint, Role, Time};

    use super::*;
    use crate::shm::{ShmConfig, name};
    use crate::testing::{Side, pair, run};

    #[test]
    fn frames_are_served_before_the_next_copy_but_do_not_stop_the_copying() {
        const TURNS: usize = 4;
        let (mut lent, mut copy) = (vec![7; TURNS * COPY_TURN], vec![0; TURNS * COPY_TURN]);
        let at = Endpoint::new("shm", name(&Endpoint::new("shm", ""), Role::Listen).unwrap());
        let (mut sides, _) =
            pair(|| Side::new(Box::new(Shm::new(&ShmConfig::default()).unwrap())), &at);
        sides[0].send(&[0]).unwrap();
        run(&mut sides, |sides| sides[1].log.frames.pop().is_some());
        let [owner, reader] = &mut sides;
        let (_, grant) = owner.lend(&mut lent, Access::RemoteRead);
        let op = reader.start(Direction::Pull, &mut copy, grant);
        for polls in 1..=2 * TURNS {
            assert!(reader.log.completed.is_empty());
            owner.send(&[0]).unwrap();
            reader.poll(Time::NEVER);
            assert_eq!(reader.log.frames.len(), polls);
        }
        assert!(reader.log.completed[&op].is_ok() && copy == lent);
    }
}
