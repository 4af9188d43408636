//! Reading a peer's memory. Nobody ever writes to a peer, because that could not be taken back.
//!
//! Pool memory is mapped and copied; other memory is read with `process_vm_readv`. The lender keeps
//! each grant's key in a shared word, and clears it to end the grant. The reader checks that word
//! after reading, so it never reports bytes that were read too late. For exposed memory it checks
//! before it stores them, too: they wait in registers, or in a buffer if the kernel reads them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use petasos_na::provider::{
    Access, Arena, ConnId, Direct, Direction, Fence, Grant, Landing, OpId, Registration, Rma, Sink,
    Span,
};
use petasos_na::{Error, ErrorKind, Result, copy};

use super::conn::{Conn, MAX_POOLS};
use super::segment::{Half, MAX_GRANTS};
use super::{ConnKey, Shm, notice};

/// The longest copy. A poll starts no more once it has copied as much, so frames get their turn.
const COPY_TURN: usize = copy::LONG;
/// How much of a peer's heap is read at a time for exposed memory. It stays in the core's cache.
pub(super) const BOUNCE: usize = 128 << 10;
/// From this size on, one copy and a round trip beat two copies through the ring.
const THRESHOLD: usize = 16 << 10;

/// What remains of a read.
pub(super) struct Read {
    conn: Option<ConnKey>,
    local: Span,
    landing: Landing,
    /// `extra` is odd for a pool, as twice its id plus one, and `address` then an offset in it.
    /// Otherwise `extra` is where the lender has mapped the grant's word.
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
            let bounces = read.landing == Landing::Exposed && read.remote.extra & 1 == 0;
            // Not cut to the budget, which would leave few copies long.
            let (now, later) = read.local.split(if bounces { BOUNCE } else { COPY_TURN });
            budget -= now.len().max(4096).min(budget);
            let result = match read.conn.and_then(|key| key.find(&mut self.conns)) {
                Some(conn) if bounces => {
                    let bounce = &mut self.scratch[..now.len()];
                    let result = conn.read_grant(
                        Span::of_mut(bounce),
                        Landing::Private,
                        read.remote,
                        self.user,
                    );
                    // SAFETY: the caller of `start` keeps `local` valid and to ourselves.
                    result.map(|()| copy::fill(unsafe { now.as_mut_slice() }, bounce))
                }
                Some(conn) => conn.read_grant(now, read.landing, read.remote, self.user),
                None => Err(Error::new(ErrorKind::Disconnected, "the link has closed")),
            };
            read.local = later;
            read.remote.address = read.remote.address.wrapping_add(now.len() as u64);
            if result.is_err() || read.local.is_empty() {
                sink.completed(read.op, result);
                self.reads.pop_front();
            }
        }
    }
}

impl Conn {
    fn read_grant(
        &mut self,
        local: Span,
        landing: Landing,
        remote: Grant,
        user: u32,
    ) -> Result<()> {
        // What the lender has sent since it ended the grant may lie in `local` by now.
        self.check_grant(remote)?;
        let result = match remote.extra & 1 {
            1 => self.copy_from_pool(local, landing, remote),
            // Reading another user's process with our rights could reveal what it cannot read itself.
            _ if self.peer.uid == user && self.peer.pid != 0 => {
                read_process(self.peer.pid, local, remote)
            }
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        };
        // Pairs with the fence in `end_grant`: if the copy saw a later write, this sees the 0.
        fence(Acquire);
        let lasted = self.check_grant(remote);
        if landing == Landing::Private && (lasted.is_err() || result.is_err()) {
            // The buffer's next user must not find what was never lent.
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

    /// The lender's half of the segment, if this grant of its still lasts.
    fn check_grant(&self, Grant { key, .. }: Grant) -> Result<&Half> {
        let theirs = &self.rings.as_ref().ok_or_else(use_the_ring)?.reader.memory;
        if key == 0 || theirs.grant(key).load(Acquire) != key {
            return Err(Error::new(ErrorKind::Revoked, "the owner has reclaimed the memory"));
        }
        Ok(theirs)
    }

    fn copy_from_pool(&mut self, local: Span, landing: Landing, remote: Grant) -> io::Result<()> {
        let find = |pools: &[(u64, _)]| pools.iter().position(|(id, _)| *id == remote.extra >> 1);
        if find(&self.pools).is_none() {
            // The pool was sent before the grant. If the peer has gone, the poller says so again.
            let _ = self.read_notices(None);
        }
        let pool = find(&self.pools).map(|index| self.pools[index].1.span());
        let source = pool.and_then(|pool| pool.part(remote.address.try_into().ok()?, local.len()));
        let source = source.ok_or(io::ErrorKind::NotFound)?;
        let word =
            self.rings.as_ref().ok_or(io::ErrorKind::NotFound)?.reader.memory.grant(remote.key);
        let (from, to, len) = (source.as_ptr(), local.as_ptr(), local.len());
        // SAFETY: `source` lies in a mapping that cannot shrink, and the caller of `start` keeps
        // `local` valid. If the owner writes meanwhile, the grant has ended, and the copy stops or
        // is erased.
        unsafe {
            if landing == Landing::Private {
                copy::raw(from, to, len);
            } else if !copy::guarded(from, to, len, move || word.load(Relaxed) == remote.key) {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Gives the peer a pool if it lacks it. Returns whether it has it.
    fn share(&mut self, arena: &Arena, on_sent: impl FnOnce()) -> bool {
        let shared = self.shared_pools.contains(&arena.id());
        let sent = !shared
            && self.shared_pools.len() < MAX_POOLS
            && arena.file().is_some()
            && notice::send(&self.socket, notice::POOL, arena.id(), arena.file()).is_ok();
        self.shared_pools.extend(sent.then(on_sent).map(|()| arena.id()));
        shared || sent
    }

    pub(super) fn end_grant(&mut self, key: u64) {
        self.grants &= !(1 << (key as usize % MAX_GRANTS));
        self.rings.iter().for_each(|rings| rings.writer.memory.grant(key).store(0, Relaxed));
        // Whatever the memory's user writes next comes after the 0.
        fence(SeqCst);
    }
}

/// Reads the grant's word in the same call as the bytes. If the lender has died and its process id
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
// read that outlasts its grant fails.
unsafe impl Rma for Shm {
    fn direct(&self) -> Direct {
        let (fence, max_len) = (Fence::Revoke, usize::MAX);
        Direct {
            fence,
            put: false,
            threshold: THRESHOLD,
            max_len,
            max_advance: max_len,
            get_alignment: 1,
        }
    }

    unsafe fn register(&mut self, _span: Span, _access: Access) -> Result<Registration> {
        Ok(Registration(0))
    }

    unsafe fn deregister(&mut self, _registration: Registration) {}

    unsafe fn lend(
        &mut self,
        ConnId(id): ConnId,
        _: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        let conn = self.conns.get_mut(id).filter(|conn| conn.grants != u128::MAX)?;
        let pool =
            arena.filter(|arena| conn.share(arena, || _ = self.sharers.insert((arena.id(), id))));
        let index = conn.grants.trailing_ones();
        self.next_key = self.next_key.wrapping_add(MAX_GRANTS as u64);
        let key = self.next_key | 1 << 63 | u64::from(index);
        let ours = &conn.rings.as_ref()?.writer.memory;
        let (address, extra) = match pool {
            Some(arena) => (arena.span().offset_of(span)? as u64, arena.id() << 1 | 1),
            None if self.spinning || ours.heap_denied().load(Relaxed) != 0 => return None,
            None => (span.as_ptr() as u64, ours.grant(key).as_ptr() as u64),
        };
        conn.grants |= 1 << index;
        ours.grant(key).store(key, Release);
        Some(Grant { address, key, extra })
    }

    fn recall(&mut self, conn: ConnId, grant: Grant) {
        self.conns.get_mut(conn.0).into_iter().for_each(|conn| conn.end_grant(grant.key));
    }

    fn forget(&mut self, arena: &Arena) {
        let pool = arena.id();
        for (_, id) in self.sharers.extract_if((pool, 0)..=(pool, usize::MAX), |_| true) {
            let conn = &mut self.conns[id];
            // If this cannot be sent, the peer keeps its mapping until the link ends.
            if notice::send(&conn.socket, notice::POOL_GONE, pool, None).is_ok() {
                conn.shared_pools.retain(|other| *other != pool);
            }
        }
    }

    unsafe fn start(
        &mut self,
        conn: ConnId,
        direction: Direction,
        _: Registration,
        local: Span,
        landing: Landing,
        remote: Grant,
        op: OpId,
    ) {
        // `direct` rules a push out. Without a connection, one would only fail.
        let found = self.conns.get(conn.0).filter(|_| direction == Direction::Pull);
        let conn = found.map(|found| ConnKey(conn.0, found.serial));
        self.reads.push_back(Read { conn, local, landing, remote, op });
    }
}
