//! Buffers of one size, allocated and registered once.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use petasos_na::engine::{Finish, Node, Outcome, Signal, Size, Work};
use petasos_na::provider::{Arena, Span};
use petasos_na::{Error, ErrorKind, Operation, Result};

use crate::Bulk;

/// Buffers start on cache lines of their own.
const ALIGNMENT: usize = 64;
/// The fewest waiters at which those who gave up are looked for.
const MIN_CROWD: usize = 16;

/// A fixed number of equal buffers, which are the fastest memory for transfers. Clones share them.
///
/// A fabric registers the pool once. Over `shm://` a peer maps it and copies from it, and can then
/// read all of it: use a pool for each group of peers that must not see each other's data.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    node: Arc<Node>,
    arena: Arc<Arena>,
    count: usize,
    size: usize,
    stock: Mutex<Stock>,
}

/// There are never both free buffers and waiters.
struct Stock {
    free: Vec<Span>,
    waiters: VecDeque<Signal>,
    /// The number of waiters at which those who gave up are next forgotten.
    crowd: usize,
}

/// A buffer of a [`Pool`], which it returns to when dropped. It holds whatever its last user left.
pub struct PoolBuf {
    /// `None` once the span is back in the pool.
    pool: Option<Arc<Shared>>,
    span: Span,
    len: usize,
}

impl Bulk {
    /// Makes a pool of `count` buffers of `size` bytes.
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        let what = || format!("cannot make a pool of {count} buffers of {}", Size(size as u64));
        let stride = size.checked_next_multiple_of(ALIGNMENT);
        let total = stride.and_then(|stride| stride.checked_mul(count)).filter(|total| *total > 0);
        let invalid = || {
            Error::new(ErrorKind::InvalidInput, "it would be empty, or too large").context(what())
        };
        let total = total.ok_or_else(invalid)?;
        let arena =
            Arc::new(Arena::new(total).map_err(|error| Error::from(error).context(what()))?);
        let spans =
            (0..count).rev().filter_map(|index| arena.span().part(index * (total / count), size));
        let stock =
            Mutex::new(Stock { free: spans.collect(), waiters: VecDeque::new(), crowd: MIN_CROWD });
        self.node.add_arena(arena.clone())?;
        Ok(Pool(Arc::new(Shared { node: self.node.clone(), arena, count, size, stock })))
    }
}

impl Shared {
    /// `None` in a forked child, where another thread may have held the lock.
    fn stock(&self) -> Option<MutexGuard<'_, Stock>> {
        (!self.node.is_forked()).then(|| self.stock.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.node.remove_arena(&self.arena);
    }
}

impl Pool {
    /// Takes a buffer, waiting in turn if there is none.
    pub fn get(&self) -> Operation<PoolBuf> {
        const WHAT: &str = "no buffer of the pool came free; make the pool larger, or hold fewer";
        let pool = self.clone();
        let work = Work::Signalled(WHAT, Box::new(move |signal| pool.serve(signal)));
        let finish = |outcome| match outcome {
            Outcome::Item(item) => {
                item.downcast().map(|buffer| *buffer).map_err(|_| Error::other(WHAT))
            }
            _ => Err(Error::other(WHAT)),
        };
        self.0.node.clone().operation(work, Finish::Plain(finish))
    }

    /// Takes a buffer if there is one.
    pub fn try_get(&self) -> Option<PoolBuf> {
        let span = self.0.stock()?.free.pop()?;
        Some(PoolBuf::new(&self.0, span))
    }

    /// The size of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.size
    }

    /// The number of buffers.
    pub fn count(&self) -> usize {
        self.0.count
    }

    /// How many of them are free now.
    pub fn available(&self) -> usize {
        self.0.stock().map_or(0, |stock| stock.free.len())
    }

    fn serve(&self, signal: Signal) {
        let Some(mut stock) = self.0.stock() else { return };
        let Some(span) = stock.free.pop() else {
            stock.waiters.push_back(signal);
            if stock.waiters.len() >= stock.crowd {
                self.forget_the_gone(stock);
            }
            return;
        };
        drop(stock);
        drop(signal.complete(PoolBuf::new(&self.0, span)));
    }

    /// Those who gave up must not pile up while the pool stays empty.
    fn forget_the_gone(&self, stock: MutexGuard<'_, Stock>) {
        let waiters = stock.waiters.clone();
        // The engine's lock is never taken under the pool's: releasing it may drop a buffer.
        drop(stock);
        let gone = waiters.iter().filter(|signal| !signal.is_awaited());
        let gone: HashSet<_> = gone.map(Signal::number).collect();
        if let Some(mut stock) = self.0.stock() {
            stock.waiters.retain(|signal| !gone.contains(&signal.number()));
            stock.crowd = MIN_CROWD.max(2 * stock.waiters.len());
        }
    }
}

impl PoolBuf {
    fn new(pool: &Arc<Shared>, span: Span) -> Self {
        Self { pool: Some(pool.clone()), span, len: span.len() }
    }

    /// Makes it `len` bytes long, or as long as the pool's buffers if that is less.
    pub fn set_len(&mut self, len: usize) {
        self.len = len.min(self.span.len());
    }
}

impl Drop for PoolBuf {
    fn drop(&mut self) {
        let Some(pool) = self.pool.take() else { return };
        while let Some(mut stock) = pool.stock() {
            let Some(waiter) = stock.waiters.pop_front() else { return stock.free.push(self.span) };
            drop(stock);
            match waiter.complete(Self::new(&pool, self.span)) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.pool = None,
            }
        }
    }
}

impl Deref for PoolBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the span is this buffer's alone, and `pool` keeps it mapped. Peers only read.
        unsafe { &self.span.as_slice()[..self.len] }
    }
}

impl DerefMut for PoolBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { &mut self.span.as_mut_slice()[..self.len] }
    }
}

impl AsRef<[u8]> for PoolBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for PoolBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("count", &self.0.count)
            .field("buffer_size", &self.0.size)
            .field("queued", &self.0.stock().map_or(0, |stock| stock.waiters.len()))
            .finish()
    }
}

impl fmt::Debug for PoolBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuf").field("len", &self.len).finish_non_exhaustive()
    }
}
