//! Words that their owner and its peers change atomically.

use std::fmt::{self, Debug};
use std::ops::Deref;
use std::sync::Arc;

use petasos_bulk::memory::{AtomicOp, Memory, Word};
use petasos_bulk::protocol::Permission;
use petasos_bulk::{Access, RemoteAtomics, Typed};
use petasos_na::{Error, Result, check_room};

use super::Route;
use super::expose::Exposed;
use crate::operation::{Finish, Operation, Work, failure, nothing};
use crate::reactor::Anchor;
use crate::reactor::state::Outcome;

/// Words that peers may change. The owner reaches them through `Deref`, as standard atomics.
///
/// Peers' operations are applied when the owner's engine makes progress. So without a background
/// thread, wait for a peer's change by remote atomics on the engine's own address, which do that.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedAtomics<W: Word> {
    exposed: Exposed,
    words: Arc<[W::Atomic]>,
}

/// One of a peer's words. Each operation is sequentially consistent, and applied at most once.
#[derive(Clone, Debug)]
pub struct RemoteWord<W> {
    route: Route,
    atomics: RemoteAtomics<W>,
    offset: u64,
}

impl<W: Word> ExposedAtomics<W> {
    pub(crate) fn new(anchor: &Arc<Anchor>, initial: impl IntoIterator<Item = W>) -> Result<Self> {
        let initial = initial.into_iter();
        // An `Arc` cannot be made fallibly, so this first asks whether there is room for one, counts and all.
        check_room(initial.size_hint().0.saturating_add(4).saturating_mul(size_of::<W>()))?;
        let words: Arc<[_]> = initial.map(W::Atomic::from).collect();
        let exposed =
            Exposed::new(anchor, Memory::words(W::words(words.clone())), Permission::Atomic)?;
        Ok(Self { exposed, words })
    }

    /// A handle to all of them.
    pub fn handle(&self) -> RemoteAtomics<W> {
        RemoteAtomics::from_handle(self.exposed.handle.clone())
    }

    /// Shuts peers out, and returns the final values.
    pub fn reclaim(self) -> Operation<Vec<W>> {
        self.exposed.reclaim(|outcome, _| match &outcome {
            Outcome::Memory(memory) if let Some(words) = memory.as_words() => words.values(),
            _ => Err(failure(outcome)),
        })
    }
}

impl<W: Word> Deref for ExposedAtomics<W> {
    type Target = [W::Atomic];

    fn deref(&self) -> &[W::Atomic] {
        &self.words
    }
}

impl<W: Word> Debug for ExposedAtomics<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedAtomics").field(&self.exposed.handle).finish()
    }
}

impl<W: Word> RemoteWord<W> {
    pub(crate) fn new(route: Route, atomics: &RemoteAtomics<W>, index: u64) -> Self {
        Self {
            route,
            atomics: atomics.clone(),
            offset: index.saturating_mul(size_of::<W>() as u64),
        }
    }

    /// Reads it.
    pub fn load(&self) -> Operation<W> {
        self.fetch(AtomicOp::Load, W::default(), W::default())
    }

    /// Sets it.
    pub fn store(&self, value: W) -> Operation<()> {
        self.apply(AtomicOp::Swap, [value, W::default()], nothing)
    }

    /// Sets it, and yields what it was.
    pub fn swap(&self, value: W) -> Operation<W> {
        self.fetch(AtomicOp::Swap, value, W::default())
    }

    /// Adds to it, wrapping around, and yields what it was.
    pub fn fetch_add(&self, value: W) -> Operation<W> {
        self.fetch(AtomicOp::Add, value, W::default())
    }

    /// Ands it with `value`, and yields what it was.
    pub fn fetch_and(&self, value: W) -> Operation<W> {
        self.fetch(AtomicOp::And, value, W::default())
    }

    /// Ors it with `value`, and yields what it was.
    pub fn fetch_or(&self, value: W) -> Operation<W> {
        self.fetch(AtomicOp::Or, value, W::default())
    }

    /// Exclusive-ors it with `value`, and yields what it was.
    pub fn fetch_xor(&self, value: W) -> Operation<W> {
        self.fetch(AtomicOp::Xor, value, W::default())
    }

    /// Sets it to `new` if it is `current`. Yields what it was, which equals `current` on success.
    pub fn compare_and_swap(&self, current: W, new: W) -> Operation<W> {
        self.fetch(AtomicOp::CompareSwap, new, current)
    }

    fn fetch(&self, op: AtomicOp, operand: W, comparand: W) -> Operation<W> {
        self.apply(op, [operand, comparand], |outcome, _| match outcome {
            Outcome::Value(value) => Ok(W::truncate(value)),
            other => Err(failure(other)),
        })
    }

    fn apply<T>(&self, op: AtomicOp, operands: [W; 2], finish: Finish<T, Error>) -> Operation<T> {
        let (handle, width) = (self.atomics.as_handle(), size_of::<W>() as u32);
        let access = Access::atomic(handle, op, width, self.offset, operands.map(W::into));
        let (anchor, target) = match self.route.owner(handle) {
            Ok((anchor, target)) => (anchor, Ok(target)),
            Err(error) => (None, Err(error)),
        };
        let (anchor, work) = (
            anchor.as_ref().unwrap_or(&self.route.anchor),
            Work::Atomic(Box::new((target, access))),
        );
        Operation::new(anchor, work, finish).adopt(self.route.parent)
    }
}
