//! Words that their owner and its peers change atomically.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use petasos_na::{Error, ErrorKind, Result, out_of_memory};

/// The type of a remote atomic: `u32` or `u64`.
pub trait Word:
    Copy + Default + Into<u64> + Debug + Send + Sync + 'static + sealed::Word<Self::Atomic>
{
    /// The standard atomic of the same size.
    type Atomic: From<Self> + Debug + Send + Sync;
}

mod sealed {
    pub trait Word<A> {
        fn words(words: std::sync::Arc<[A]>) -> super::Words;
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
            fn truncate(value: u64) -> Self {
                value as Self
            }
        }
    };
}

word!(u32, AtomicU32, Words::Narrow);
word!(u64, AtomicU64, Words::Wide);

/// An array of words. The engine applies peers' operations with the CPU's own atomics.
#[derive(Clone, Debug)]
pub enum Words {
    /// Of 32 bits.
    Narrow(Arc<[AtomicU32]>),
    /// Of 64 bits.
    Wide(Arc<[AtomicU64]>),
}

/// What an atomic does to a word. Each yields the value that was there before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum AtomicOp {
    /// Leaves it.
    Load = 1,
    /// Replaces it with the operand.
    Swap = 2,
    /// Adds the operand, wrapping around.
    Add = 3,
    /// Bitwise and.
    And = 4,
    /// Bitwise or.
    Or = 5,
    /// Bitwise exclusive or.
    Xor = 6,
    /// Replaces it with the operand if it equals the comparand.
    CompareSwap = 7,
}

impl Words {
    /// What they are now.
    pub fn values<W: Word>(&self) -> Result<Vec<W>> {
        let (mut values, size) = (Vec::new(), self.size() as usize);
        values.try_reserve_exact(size / size_of::<W>()).map_err(|_| out_of_memory(size))?;
        match self {
            Self::Narrow(words) => {
                values.extend(words.iter().map(|it| W::truncate(it.load(SeqCst).into())))
            }
            Self::Wide(words) => values.extend(words.iter().map(|it| W::truncate(it.load(SeqCst)))),
        }
        Ok(values)
    }

    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Narrow(words) => size_of_val(&**words) as u64,
            Self::Wide(words) => size_of_val(&**words) as u64,
        }
    }

    /// Applies `op` to the word of `width` bytes at byte `offset`.
    pub(crate) fn apply(
        &self,
        op: AtomicOp,
        width: u32,
        offset: u64,
        [operand, comparand]: [u64; 2],
    ) -> Result<u64> {
        macro_rules! apply {
            ($words:expr, $word:ty) => {{
                let word = word_at($words, width, offset)?;
                let (operand, comparand) = (operand as $word, comparand as $word);
                u64::from(match op {
                    AtomicOp::Load => word.load(SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(comparand, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                })
            }};
        }
        Ok(match self {
            Self::Narrow(words) => apply!(words, u32),
            Self::Wide(words) => apply!(words, u64),
        })
    }
}

fn word_at<W>(words: &[W], width: u32, offset: u64) -> Result<&W> {
    let size = size_of::<W>() as u64;
    let aligned = u64::from(width) == size && offset.is_multiple_of(size);
    let word = usize::try_from(offset / size).ok().and_then(|index| words.get(index));
    word.filter(|_| aligned).ok_or_else(|| {
        let text = format!("{width} bytes at offset {offset} are not one of its {size}-byte words");
        Error::new(ErrorKind::OutOfRange, text)
    })
}
