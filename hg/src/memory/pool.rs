//! Pools, and waiting for their buffers.

use std::fmt;

use petasos_bulk::{Host, Need, PoolBuf, Stock, WeakStock};
use petasos_na::provider::Arena;
use petasos_na::{Exclusive, Result};

use crate::operation::{Operation, Wish, Work, failure};
use crate::reactor::state::{Outcome, Parent, claim};
use crate::reactor::{Anchors, context};

/// A fixed number of equal buffers, which are the fastest memory for transfers. Clones share them.
///
/// A fabric registers the pool once. Over `shm://` a peer maps it and copies from it, and can then
/// read all of it: use a pool for each group of peers that must not see each other's data.
///
/// When it is empty, the peers whose calls wait take turns. It lends stand-ins from the heap for the
/// buffers of a peer that has stalled, when every call that has a buffer waits for another, and to a
/// nested call that those may be waiting for.
///
/// ```
/// # let engine = petasos::Engine::new()?;
/// let pool = engine.pool(4, 1 << 20)?;
/// let buffer = pool.get().wait()?;
/// assert_eq!((buffer.len(), pool.available()), (1 << 20, 3));
/// drop(buffer); // It goes back to the pool.
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    anchors: Anchors,
    stock: Stock,
}

struct Engine(Anchors);

impl Host for Engine {
    fn buffer_freed(&self, stock: &Stock) {
        self.0.local().lock().into_iter().for_each(|mut locked| locked.state.serve_pool(stock));
    }

    fn pool_dropped(&self, arena: &Arena) {
        for mut locked in self.0.iter().filter_map(|anchor| anchor.lock().ok()) {
            let (bulk, endpoints) = locked.state.bulk();
            bulk.remove_arena(arena, endpoints);
        }
    }
}

impl Pool {
    pub(crate) fn new(anchors: &Anchors, count: usize, size: usize) -> Result<Self> {
        let spare = anchors[0].settings.config.limits.max_buffered / 4;
        let stock = Stock::new(count, size, spare, Box::new(Engine(anchors.clone())))?;
        for anchor in anchors.iter() {
            anchor.lock()?.state.bulk().0.add_arena(stock.arena().clone());
        }
        Ok(Self { anchors: anchors.clone(), stock })
    }

    pub(crate) fn downgrade(&self) -> WeakStock {
        self.stock.downgrade()
    }

    /// Takes a buffer, waiting in turn if there is none.
    #[inline]
    pub fn get(&self) -> Operation<PoolBuf> {
        self.wait_for(Need::Single, None)
    }

    #[inline]
    pub(super) fn wait_for(&self, need: Need, holder: Option<u64>) -> Operation<PoolBuf> {
        Operation::new(
            self.anchors.local(),
            Work::Buffer(Some(Wish { stock: self.stock.clone(), need, holder }), Exclusive::new),
            |outcome, _| match outcome {
                Outcome::Buffer(buffer) => Ok(buffer),
                other => Err(failure(other)),
            },
        )
    }

    /// Takes a buffer if there is one.
    pub fn try_get(&self) -> Option<PoolBuf> {
        self.try_take(context::parent(), None, 0)
    }

    /// The same for `parent`, or else for `holder`, if more than `reserve` are free.
    pub(super) fn try_take(
        &self,
        parent: Option<Parent>,
        holder: Option<u64>,
        reserve: usize,
    ) -> Option<PoolBuf> {
        let parent =
            parent.filter(|parent| self.anchors[0].commons.core_with(parent.reactor).is_some());
        self.stock.try_take(claim(parent, Need::Single, holder), reserve)
    }

    /// The size of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.stock.shape().1
    }

    /// The number of buffers.
    pub fn count(&self) -> usize {
        self.stock.shape().0
    }

    /// How many of them are free now.
    pub fn available(&self) -> usize {
        self.stock.available()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stock.fmt(f)
    }
}
