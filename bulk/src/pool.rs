//! Buffers of one size, allocated and registered once, and who gets the next one.
//!
//! Waiters are served by [`Shares`]. Beyond its own buffers a pool lends stand-ins from the heap, in
//! three cases: for the buffers of a stalled tenant, when every holder waits for one more, and to a
//! nested call that the holders may be waiting for.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use petasos_na::fork::Birthplace;
use petasos_na::provider::{Arena, Span};
use petasos_na::table::Id;
use petasos_na::{Error, ErrorKind, Result, Size, out_of_memory};

use crate::ids::OperationId;
use crate::shares::{Shares, Stalled, Tenant};

/// Buffers start on cache lines of their own.
const ALIGNMENT: usize = 64;
/// The most stand-ins that end a deadlock among holders that ask for single buffers.
const OVERDRAFT: usize = 4;

/// The engine of a pool. It is never called under the pool's lock.
pub trait Host: Send + Sync {
    /// A buffer has come back while some wait. The host should [`serve`](Stock::serve) them.
    fn buffer_freed(&self, stock: &Stock);
    /// The pool and all its buffers are gone.
    fn pool_dropped(&self, arena: &Arena);
}

/// Who wants a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// Whom it works for.
    pub tenant: Tenant,
    /// The work that will hold it, if that is known. Older work has lower numbers.
    pub holder: Option<u64>,
    /// How many calls that work is nested in.
    pub depth: u8,
    /// What it is for.
    pub need: Need,
}

/// What a holder does with a buffer, which decides whether a deadlock earns it a stand-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Anything. A lone holder may be using the pool to pace itself, so it has to wait.
    Single,
    /// The only chunk of a stream, which cannot move without it.
    FirstChunk,
    /// Another chunk of a stream. Whoever has the others can give one back.
    FurtherChunk,
}

/// The buffers of a pool. Clones share them.
#[derive(Clone)]
pub struct Stock(Arc<Shared>);

struct Shared {
    arena: Arc<Arena>,
    count: usize,
    size: usize,
    max_stand_ins: usize,
    birthplace: Birthplace,
    host: Box<dyn Host>,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    shares: Shares<(OperationId, Claim)>,
    #[expect(clippy::vec_box, reason = "each goes back into a `PoolBuf`")]
    free: Vec<Box<Lease>>,
    /// How many buffers have ever been lent. The others are in no list.
    touched: usize,
    stand_ins: usize,
    accounts: BTreeMap<u64, Account>,
    /// The holder of the last buffer that was lent, if that is in no account yet. It mostly comes back
    /// before anything needs to know.
    unbooked: Option<(u64, Tenant)>,
    /// How many holders wait for more, and how many buffers they have.
    blocked: (usize, usize),
    /// The waiters that a deadlock may earn a stand-in, by holder and then by age.
    hopeful: BTreeMap<(u64, u64), Claim>,
    /// The nested holders that wait, by depth and tenant; and who has the reserve of each such pair.
    nested: BTreeSet<(u8, Tenant, u64)>,
    reserved: BTreeMap<(u8, Tenant), u64>,
}

#[derive(Clone, Copy, Default)]
struct Account {
    tenant: Tenant,
    depth: u8,
    held: usize,
    waits: usize,
}

/// A buffer of a pool, which it returns to when dropped. It holds whatever its last user left.
pub struct PoolBuf {
    stock: Stock,
    /// Boxed, as a buffer is moved about far more often than it is lent. Only its drop takes this.
    lease: Option<Box<Lease>>,
}

struct Lease {
    bytes: Bytes,
    len: usize,
    holder: Option<u64>,
}

enum Bytes {
    Own(Span),
    StandIn(Box<[u8]>),
}

impl Ledger {
    /// Brings the accounts up to date.
    #[inline]
    fn book(&mut self) {
        if let Some((holder, tenant)) = self.unbooked.take() {
            self.account(Some(holder), |it| (it.tenant, it.held) = (tenant, it.held + 1));
        }
    }

    #[inline(never)]
    fn account(&mut self, holder: Option<u64>, change: impl FnOnce(&mut Account)) {
        let Some(holder) = holder else { return };
        let blocked = |it: &Account| if it.waits > 0 { (it.held.min(1), it.held) } else { (0, 0) };
        let mut entry = match self.accounts.entry(holder) {
            std::collections::btree_map::Entry::Occupied(entry) => entry,
            vacant => vacant.insert_entry(Account::default()),
        };
        let before = blocked(entry.get());
        change(entry.get_mut());
        let after = blocked(entry.get());
        self.blocked = (self.blocked.0 + after.0 - before.0, self.blocked.1 + after.1 - before.1);
        let Account { tenant, depth, held, waits } = *entry.get();
        if depth > 0 && waits > 0 {
            self.nested.insert((depth, tenant, holder));
        } else if depth > 0 {
            self.nested.remove(&(depth, tenant, holder));
            if held == 0 && self.reserved.get(&(depth, tenant)) == Some(&holder) {
                self.reserved.remove(&(depth, tenant));
            }
        }
        if held + waits == 0 {
            entry.remove();
        }
    }

    fn end_wait(&mut self, operation: OperationId, claim: Claim) {
        self.account(claim.holder, |account| account.waits -= 1);
        self.hopeful.remove(&(claim.holder.unwrap_or(0), operation.generation()));
    }

    /// If no buffer can come back, takes a share beyond `count` for the oldest holder that waits.
    fn break_deadlock(&mut self, count: usize) -> Option<(OperationId, Claim)> {
        self.book();
        let in_use = self.shares.in_use();
        if self.blocked.1 == 0 || self.blocked.1 < in_use {
            return None;
        }
        let singles = self.blocked.0 > 1 && in_use < count + OVERDRAFT;
        let (&(_, age), claim) = self.hopeful.iter().find(|((holder, _), claim)| {
            (singles || claim.need == Need::FirstChunk)
                && (self.blocked.1 >= self.shares.taken() || !self.shares.is_stalled(claim.tenant))
                && self.accounts.get(holder).is_some_and(|account| account.held > 0)
        })?;
        self.shares.withdraw((claim.tenant, age)).inspect(|_| self.shares.overdraw())
    }

    /// Takes a share beyond the pool's by the reserve of some tenant and some depth from
    /// `shallowest` on. A holder keeps that until it has given everything back.
    fn use_reserve(&mut self, shallowest: u8) -> Option<(OperationId, Claim)> {
        let from = |depth: u8, tenant: Tenant| self.nested.range((depth, tenant, 0)..).next();
        let heads = std::iter::successors(from(shallowest, 0), |it| from(it.0, it.1 + 1));
        let (&(holder, age), claim) = heads
            .map(|&(depth, tenant, oldest)| *self.reserved.get(&(depth, tenant)).unwrap_or(&oldest))
            .filter(|holder| self.accounts[holder].held < OVERDRAFT)
            .find_map(|holder| self.hopeful.range((holder, 0)..=(holder, u64::MAX)).next())?;
        self.reserved.insert((claim.depth, claim.tenant), holder);
        self.shares.withdraw((claim.tenant, age)).inspect(|_| self.shares.overdraw())
    }
}

impl Stock {
    /// Makes `count` buffers of `size` bytes. Stand-ins take at most `spare` bytes more, or one buffer.
    pub fn new(count: usize, size: usize, spare: u64, host: Box<dyn Host>) -> Result<Self> {
        let what = || format!("cannot make a pool of {count} buffers of {}", Size(size as u64));
        let stride = size.checked_next_multiple_of(ALIGNMENT);
        let total = stride.and_then(|stride| stride.checked_mul(count)).filter(|total| *total > 0);
        let invalid = || Error::new(ErrorKind::InvalidInput, "it would be empty, or too large");
        let arena = total.ok_or_else(invalid).and_then(|total| Ok(Arena::new(total)?));
        let arena = Arc::new(arena.map_err(|error| error.context(what()))?);
        let ledger = Mutex::new(Ledger {
            shares: Shares::new(count),
            free: Vec::new(),
            touched: 0,
            stand_ins: 0,
            accounts: BTreeMap::new(),
            unbooked: None,
            blocked: (0, 0),
            hopeful: BTreeMap::new(),
            nested: BTreeSet::new(),
            reserved: BTreeMap::new(),
        });
        let (max_stand_ins, birthplace) = ((spare as usize / size).max(1), Birthplace::here());
        Ok(Self(Arc::new(Shared { arena, count, size, max_stand_ins, birthplace, host, ledger })))
    }

    /// `None` in a forked child, where another thread may have held the lock.
    #[inline]
    fn ledger(&self) -> Option<MutexGuard<'_, Ledger>> {
        let lock = || self.0.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.birthplace.is_here().then(lock)
    }

    /// Its memory.
    pub fn arena(&self) -> &Arc<Arena> {
        &self.0.arena
    }

    /// The number of buffers, and the size of each.
    pub fn shape(&self) -> (usize, usize) {
        (self.0.count, self.0.size)
    }

    /// How many of its own buffers are free.
    pub fn available(&self) -> usize {
        self.ledger().map_or(0, |ledger| self.0.count - ledger.touched + ledger.free.len())
    }

    /// How many wait for one.
    pub fn waiters(&self) -> usize {
        self.ledger().map_or(0, |ledger| ledger.shares.waiting().len())
    }

    /// Takes a buffer, if nobody waits and more than `reserve` are free.
    #[inline]
    pub fn try_take(&self, claim: Claim, reserve: usize) -> Option<PoolBuf> {
        let mut ledger = self.ledger()?;
        let free = ledger.shares.in_use() + reserve < self.0.count && ledger.shares.try_take();
        free.then(|| self.lend(&mut ledger, claim).ok())?
    }

    /// Has `operation` wait for a buffer.
    pub fn wait(&self, operation: OperationId, claim: Claim) {
        let Some(mut ledger) = self.ledger() else { return };
        ledger.shares.wait((claim.tenant, operation.generation()), (operation, claim));
        ledger.account(claim.holder, |it| {
            (it.tenant, it.depth, it.waits) = (claim.tenant, claim.depth, it.waits + 1)
        });
        if let Some(holder) = claim.holder.filter(|_| claim.need != Need::FurtherChunk) {
            ledger.hopeful.insert((holder, operation.generation()), claim);
        }
    }

    /// Ends such a wait, if it has not been served.
    pub fn withdraw(&self, operation: OperationId, tenant: Tenant) {
        if let Some(mut ledger) = self.ledger()
            && let Some((_, claim)) = ledger.shares.withdraw((tenant, operation.generation()))
        {
            ledger.end_wait(operation, claim);
        }
    }

    /// The next waiter that can have a buffer, with that buffer. Holders may be waiting for work that is
    /// at least as deep as `shallowest`.
    pub fn serve(&self, shallowest: u8) -> Option<(OperationId, Result<PoolBuf>)> {
        let mut ledger = self.ledger()?;
        let exhausted = ledger.free.is_empty() && ledger.touched == self.0.count;
        if exhausted && ledger.stand_ins >= self.0.max_stand_ins {
            return None;
        }
        let next = ledger.shares.serve().or_else(|| ledger.break_deadlock(self.0.count));
        let (operation, claim) = next.or_else(|| ledger.use_reserve(shallowest))?;
        // Booked first, so that its account, and with that its reserve, does not lapse in between.
        let buffer = self.lend(&mut ledger, claim);
        ledger.book();
        ledger.end_wait(operation, claim);
        Some((operation, buffer))
    }

    /// Says which tenants have stalled.
    pub fn set_stalled(&self, stalled: &Stalled) {
        let Some(mut ledger) = self.ledger() else { return };
        ledger.book();
        let accounts = ledger.accounts.values().take_while(|_| !stalled.is_empty());
        let stuck = accounts.filter(|it| stalled.contains(&it.tenant)).map(|it| it.held).sum();
        ledger.shares.set_stalled(stalled, stuck);
    }

    /// The buffer for a share that has just been taken.
    #[inline]
    fn lend(&self, ledger: &mut Ledger, claim: Claim) -> Result<PoolBuf> {
        let mut lease = ledger.free.pop().map_or_else(|| self.new_lease(ledger), Ok)?;
        (lease.len, lease.holder) = (self.0.size, claim.holder);
        ledger.book();
        ledger.unbooked = claim.holder.map(|holder| (holder, claim.tenant));
        Ok(PoolBuf { stock: self.clone(), lease: Some(lease) })
    }

    /// For a buffer that has never been lent, or else for a stand-in.
    #[cold]
    fn new_lease(&self, ledger: &mut Ledger) -> Result<Box<Lease>> {
        let Shared { ref arena, count, size, .. } = *self.0;
        let own = arena.span().part(ledger.touched * size.next_multiple_of(ALIGNMENT), size);
        let bytes = if let Some(span) = own.filter(|_| ledger.touched < count) {
            ledger.touched += 1;
            Bytes::Own(span)
        } else {
            let mut bytes = Vec::new();
            if bytes.try_reserve_exact(size).is_err() {
                ledger.shares.give_back();
                return Err(out_of_memory(size));
            }
            bytes.resize(size, 0);
            ledger.stand_ins += 1;
            Bytes::StandIn(bytes.into())
        };
        Ok(Box::new(Lease { bytes, len: size, holder: None }))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.host.pool_dropped(&self.arena);
    }
}

impl PoolBuf {
    /// Makes it `len` bytes long, or as long as the pool's buffers if that is less.
    pub fn set_len(&mut self, len: usize) {
        let len = len.min(self.stock.0.size);
        self.lease.iter_mut().for_each(|lease| lease.len = len);
    }
}

impl Drop for PoolBuf {
    fn drop(&mut self) {
        let (Some(lease), Some(mut ledger)) = (self.lease.take(), self.stock.ledger()) else {
            return;
        };
        if ledger.unbooked.take_if(|(holder, _)| Some(*holder) == lease.holder).is_none() {
            ledger.account(lease.holder, |account| account.held -= 1);
        }
        match lease.bytes {
            Bytes::Own(_) => ledger.free.push(lease),
            Bytes::StandIn(_) => ledger.stand_ins -= 1,
        }
        ledger.shares.give_back();
        if !ledger.shares.waiting().is_empty() {
            drop(ledger);
            self.stock.0.host.buffer_freed(&self.stock);
        }
    }
}

impl Deref for PoolBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self.lease.as_deref() {
            // SAFETY: the span is this buffer's alone, and `stock` keeps it mapped. Peers only read.
            Some(Lease { bytes: Bytes::Own(span), len, .. }) => unsafe { &span.as_slice()[..*len] },
            Some(Lease { bytes: Bytes::StandIn(bytes), len, .. }) => &bytes[..*len],
            None => &[],
        }
    }
}

impl DerefMut for PoolBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.lease.as_deref_mut() {
            // SAFETY: as in `deref`.
            Some(Lease { bytes: Bytes::Own(span), len, .. }) => unsafe {
                &mut span.as_mut_slice()[..*len]
            },
            Some(Lease { bytes: Bytes::StandIn(bytes), len, .. }) => &mut bytes[..*len],
            None => &mut [],
        }
    }
}

impl AsRef<[u8]> for PoolBuf {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for PoolBuf {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Stock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("count", &self.0.count)
            .field("buffer_size", &self.0.size)
            .field("queued", &self.waiters())
            .finish()
    }
}

impl fmt::Debug for PoolBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuf").field("len", &self.len()).finish_non_exhaustive()
    }
}
