//! Handles in Mercury's messages.
//!
//! One of a peer's holds the fabric's own keys, which a [`Descriptor`] keeps. One of ours has none
//! until a session lends its memory, so it is encoded as a [`Wanted`], which that session replaces.

mod descriptor;

use std::cell::Cell;

use petasos_na::provider::Direction;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use self::descriptor::Descriptor;
pub(crate) use self::descriptor::{Run, write};
use crate::inline::with;
use crate::key::{Key, Permission};

/// The name of the newtype as which a [`Wanted`] is serialized.
pub const WANTED: &str = "petasos::Wanted";

/// What a descriptor allows.
pub(crate) const READ: u8 = 1;
pub(crate) const WRITE: u8 = 2;

thread_local! {
    static IN_MESSAGE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `convert`, which encodes or decodes one of Mercury's messages.
pub fn in_message<R>(convert: impl FnOnce() -> R) -> R {
    with(&IN_MESSAGE, true, convert)
}

#[inline]
pub(crate) fn is_in_message() -> bool {
    IN_MESSAGE.get()
}

/// A part of our memory that a message is to describe.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Wanted {
    pub(crate) key: Key,
    pub(crate) offset: U64,
    pub(crate) len: U64,
    pub(crate) access: u8,
}

impl Wanted {
    pub(crate) fn permission(&self) -> Permission {
        match self.access {
            READ => Permission::Read,
            WRITE => Permission::Write,
            _ => Permission::ReadWrite,
        }
    }
}

pub(crate) fn needed_for(direction: Direction) -> u8 {
    if direction == Direction::Pull { READ } else { WRITE }
}
