//! Words that their owner and its peers change atomically.

use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use petasos_na::engine::{Action, AtomicOp, Finish, Memory, Outcome, Permission, Words, Work};
use petasos_na::{Error, Operation, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Bulk;
use crate::expose::Exposed;
use crate::handle::{Handle, Purpose};
use crate::plan::MemoryKind;
use crate::route::Route;

/// The type of a remote atomic: `u32` or `u64`.
pub trait Word:
    Copy + Default + Into<u64> + Debug + Send + Sync + 'static + sealed::Word<Self::Atomic>
{
    /// The standard atomic of the same size.
    type Atomic: From<Self> + Debug + Send + Sync;
}

mod sealed {
    pub trait Word<A> {
        fn words(words: std::sync::Arc<[A]>) -> petasos_na::engine::Words;
        fn load(word: &A) -> Self;
        fn truncate(value: u64) -> Self;
    }
}

macro_rules! word {
    ($word:ty, $atomic:ty, $variant:path) => {
        impl Word for $word {
            type Atomic = $atomic;
        }

        impl sealed::Word<$atomic> for $word {
            fn words(words: Arc<[$atomic]>) -> Words {
                $variant(words)
            }
            fn load(word: &$atomic) -> Self {
                word.load(Ordering::SeqCst)
            }
            fn truncate(value: u64) -> Self {
                value as Self
            }
        }
    };
}

word!(u32, AtomicU32, Words::Narrow);
word!(u64, AtomicU64, Words::Wide);

fn purpose<W>() -> Purpose {
    if size_of::<W>() == 4 { Purpose::Atomics32 } else { Purpose::Atomics64 }
}

/// Words that peers may change. The owner reaches them through `Deref`, as standard atomics.
///
/// Peers' operations are applied when the owner's engine makes progress. So without a background
/// thread, wait for a peer's change by remote atomics on the engine's own address, which do that.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedAtomics<W: Word> {
    exposed: Exposed,
    words: Arc<[W::Atomic]>,
}

/// A handle to a peer's [`ExposedAtomics`]. Put it into a call's arguments or reply.
#[derive(Clone, Debug)]
pub struct RemoteAtomics<W>(Handle, PhantomData<fn() -> W>);

/// One of a peer's words. Each operation is sequentially consistent, and applied at most once.
#[derive(Clone, Debug)]
pub struct RemoteWord<W> {
    route: Route,
    atomics: RemoteAtomics<W>,
    offset: u64,
}

impl Bulk {
    /// Exposes words with these initial values.
    pub fn expose_atomics<W: Word>(
        &self,
        initial: impl IntoIterator<Item = W>,
    ) -> Result<ExposedAtomics<W>> {
        let words: Arc<[_]> = initial.into_iter().map(W::Atomic::from).collect();
        let memory = Memory::words(W::words(words.clone()));
        Ok(ExposedAtomics {
            exposed: Exposed::new(self, memory, MemoryKind::Host, Permission::Atomic)?,
            words,
        })
    }
}

impl<W: Word> ExposedAtomics<W> {
    /// A handle to all of them.
    pub fn handle(&self) -> RemoteAtomics<W> {
        RemoteAtomics(self.exposed.handle.clone(), PhantomData)
    }

    /// Shuts peers out, and returns the final values.
    pub fn reclaim(self) -> Operation<Vec<W>> {
        let words = self.words;
        self.exposed
            .reclaim(Finish::Boxed(Box::new(move |_| Ok(words.iter().map(W::load).collect()))))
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

impl<W: Word> RemoteAtomics<W> {
    /// The number of words.
    pub fn len(&self) -> u64 {
        self.0.len / size_of::<W>() as u64
    }

    /// Whether there are no words.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<W: Word> Serialize for RemoteAtomics<W> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(purpose::<W>(), serializer)
    }
}

impl<'de, W: Word> Deserialize<'de> for RemoteAtomics<W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Handle::deserialize(purpose::<W>(), deserializer)?, PhantomData))
    }
}

impl Route {
    /// The word at this index of `atomics`.
    pub fn word<W: Word>(self, atomics: &RemoteAtomics<W>, index: u64) -> RemoteWord<W> {
        let offset = index.saturating_mul(size_of::<W>() as u64);
        RemoteWord { route: self, atomics: atomics.clone(), offset }
    }
}

impl<W: Word> RemoteWord<W> {
    /// Reads it.
    pub fn load(&self) -> Operation<W> {
        self.fetch(AtomicOp::Load, W::default(), W::default())
    }

    /// Sets it.
    pub fn store(&self, value: W) -> Operation<()> {
        let work = self.work(AtomicOp::Swap, value, W::default());
        self.route.operation(work, Finish::Plain(|_| Ok(())))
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
        let finish = |outcome| match outcome {
            Outcome::Value(value) => Ok(W::truncate(value)),
            _ => Err(Error::other("an atomic ended without a value")),
        };
        self.route.operation(self.work(op, operand, comparand), Finish::Plain(finish))
    }

    /// The owner checks the offset, as it must anyway.
    fn work(&self, op: AtomicOp, operand: W, comparand: W) -> Work {
        let (width, operands) = (size_of::<W>() as u32, [operand.into(), comparand.into()]);
        self.route.access(
            &self.atomics.0,
            Action::Atomic { op, width, offset: self.offset, operands },
            None,
        )
    }
}
