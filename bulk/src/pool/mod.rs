//! Buffers of one size, allocated and registered once.

mod ledger;
mod shelf;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use petasos_na::fork::Birthplace;
use petasos_na::provider::Arena;
use petasos_na::{Error, ErrorKind, Result, Size};

use self::ledger::Ledger;
pub use self::ledger::{Claim, Need};
use self::shelf::{ALIGNMENT, Lease, Shelf};
use crate::ids::OperationId;
use crate::shares::{Stalled, Tenant};

/// The engine of a pool. It is never called under the pool's lock.
pub trait Host: Send + Sync {
    /// A buffer has come back while some wait. The host should [`serve`](Stock::serve) them.
    fn buffer_freed(&self, stock: &Stock);
    /// The pool and all its buffers are gone.
    fn pool_dropped(&self, arena: &Arena);
}

/// The buffers of a pool. Clones share them.
#[derive(Clone)]
pub struct Stock(Arc<Shared>);

/// A reference to a [`Stock`] that does not keep it.
#[derive(Clone, Debug)]
pub struct WeakStock(Weak<Shared>);

impl WeakStock {
    /// The stock, unless it is gone.
    pub fn upgrade(&self) -> Option<Stock> {
        self.0.upgrade().map(Stock)
    }

    /// Whether it is still there.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

struct Shared {
    arena: Arc<Arena>,
    count: usize,
    size: usize,
    birthplace: Birthplace,
    host: Box<dyn Host>,
    contents: Mutex<Contents>,
}

struct Contents {
    ledger: Ledger,
    shelf: Shelf,
}

/// A buffer of a pool, which it returns to when dropped. It holds whatever its last user left.
pub struct PoolBuf {
    stock: Stock,
    /// Boxed, as a buffer is moved about far more often than it is lent. Only its drop takes this.
    lease: Option<Box<Lease>>,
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
        let shelf = Shelf::new(arena.clone(), count, size, (spare as usize / size).max(1));
        let contents = Mutex::new(Contents { ledger: Ledger::new(count), shelf });
        Ok(Self(Arc::new(Shared {
            arena,
            count,
            size,
            birthplace: Birthplace::here(),
            host,
            contents,
        })))
    }

    /// `None` in a forked child, where another thread may have held the lock.
    #[inline]
    fn lock(&self) -> Option<MutexGuard<'_, Contents>> {
        let lock = || self.0.contents.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.birthplace.is_here().then(lock)
    }

    /// A reference that does not keep it.
    pub fn downgrade(&self) -> WeakStock {
        WeakStock(Arc::downgrade(&self.0))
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
        self.lock().map_or(0, |contents| contents.shelf.available())
    }

    /// How many wait for one.
    pub fn waiters(&self) -> usize {
        self.lock().map_or(0, |contents| contents.ledger.waiters())
    }

    /// Takes a buffer, if nobody waits and more than `reserve` are free.
    #[inline]
    pub fn try_take(&self, claim: Claim, reserve: usize) -> Option<PoolBuf> {
        let mut contents = self.lock()?;
        contents.ledger.try_take(claim, reserve).then(|| self.lend(&mut contents, claim).ok())?
    }

    /// Has `operation` wait for a buffer.
    pub fn wait(&self, operation: OperationId, claim: Claim) {
        self.lock().into_iter().for_each(|mut it| it.ledger.wait(operation, claim));
    }

    /// Ends such a wait, if it has not been served.
    pub fn withdraw(&self, operation: OperationId, tenant: Tenant) {
        self.lock().into_iter().for_each(|mut it| it.ledger.withdraw(operation, tenant));
    }

    /// The next waiter that can have a buffer, with that buffer. Holders may be waiting for work that is
    /// at least as deep as `shallowest`.
    pub fn serve(&self, shallowest: u8) -> Option<(OperationId, Result<PoolBuf>)> {
        let mut contents = self.lock().filter(|contents| !contents.shelf.is_bare())?;
        let (operation, claim) = contents.ledger.serve(shallowest)?;
        Some((operation, self.lend(&mut contents, claim)))
    }

    /// Says which tenants have stalled.
    pub fn set_stalled(&self, stalled: &Stalled) {
        self.lock().into_iter().for_each(|mut it| it.ledger.set_stalled(stalled));
    }

    /// The buffer for a share that has just been taken.
    #[inline]
    fn lend(&self, Contents { ledger, shelf }: &mut Contents, claim: Claim) -> Result<PoolBuf> {
        let lease = shelf.take(claim.holder).inspect_err(|_| ledger.give_back(claim.holder))?;
        Ok(PoolBuf { stock: self.clone(), lease: Some(lease) })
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
        let (Some(lease), Some(mut contents)) = (self.lease.take(), self.stock.lock()) else {
            return;
        };
        contents.ledger.give_back(lease.holder);
        contents.shelf.put_back(lease);
        if contents.ledger.waiters() > 0 {
            drop(contents);
            self.stock.0.host.buffer_freed(&self.stock);
        }
    }
}

impl Deref for PoolBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.lease.as_deref().map_or(&[], Lease::bytes)
    }
}

impl DerefMut for PoolBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.lease.as_deref_mut().map_or(&mut [], Lease::bytes_mut)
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
