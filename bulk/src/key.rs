//! Keys: the right to reach a window of exposed memory.

use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// What peers may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Pull from it.
    Read,
    /// Push into it.
    Write,
    /// Do both.
    ReadWrite,
    /// Apply atomics to its words.
    Atomic,
}

impl Permission {
    pub(crate) fn allows(self, wanted: Self) -> bool {
        self == wanted || self == Self::ReadWrite && wanted != Self::Atomic
    }
}

/// The right to reach a window of exposed memory.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Key {
    pub(crate) region: U32,
    pub(crate) start: U64,
    pub(crate) len: U64,
    pub(crate) secret: [u8; 16],
}

impl Key {
    /// From the key to a whole region, the key to a part of it, from which the whole cannot be had.
    pub(crate) fn narrow(self, start: u64, len: u64) -> Self {
        let mut key = Self { start: start.into(), len: len.into(), ..self };
        if key != self {
            let hash = blake3::hash(key.as_bytes());
            key.secret.copy_from_slice(&hash.as_bytes()[..16]);
        }
        key
    }

    /// Whether it is `whole`, or was narrowed from that. The secrets are compared as two numbers, so
    /// the time says nothing of where they differ.
    pub(crate) fn comes_from(&self, whole: Self) -> bool {
        let expected = whole.narrow(self.start.get(), self.len.get());
        u128::from_ne_bytes(self.secret) == u128::from_ne_bytes(expected.secret)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("region", &self.region.get()).finish_non_exhaustive()
    }
}
