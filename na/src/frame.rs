//! The head that begins every frame, and reading what follows it.
//!
//! The layers above give the kinds their meaning. `docs/reference/protocol.md` lists them.

use std::fmt::Display;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::error::{Error, ErrorKind, Result, kind_from_code, kind_to_code, printable};
use crate::payload::Payload;

/// The most bytes of an error's text that are sent.
const MAX_TEXT: usize = 2048;

/// The first eight bytes of a frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Head {
    /// What follows, and what the other fields mean.
    pub kind: u8,
    /// Options, or an error code.
    pub flag: u8,
    /// What the frame is about, as numbered by the side that began it.
    pub slot: U16,
    /// A length or an offset.
    pub len: U32,
}

impl Head {
    /// The head with these fields.
    #[inline]
    pub fn new(kind: u8, flag: u8, slot: u16, len: u32) -> Self {
        Self { kind, flag, slot: slot.into(), len: len.into() }
    }

    /// The head with no flag and no length.
    pub fn bare(kind: u8, slot: u16) -> Self {
        Self::new(kind, 0, slot, 0)
    }

    /// The whole frame, with `parts` after the head. It is for frames of a few kilobytes at most.
    pub fn with(self, parts: &[&[u8]]) -> Payload {
        let mut frame = Payload::from_slice(self.as_bytes());
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        frame
    }

    /// The frame of this `kind` that carries `error`.
    pub fn error(kind: u8, slot: u16, error: &Error) -> Payload {
        let text = error.to_string();
        let head = Self::new(kind, kind_to_code(error.kind()), slot, error.may_have_run().into());
        head.with(&[&text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)]])
    }

    /// The error in a frame made by [`error`](Self::error).
    pub fn read_error(self, text: &[u8]) -> Error {
        Error::new(kind_from_code(self.flag), printable(text))
    }
}

/// Takes a `T` off the front of `bytes`.
#[inline]
pub fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| violation("a frame is short"))?;
    *bytes = rest;
    Ok(value)
}

/// The error for a peer that broke the protocol.
#[cold]
pub fn violation(what: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("protocol error: {what}"))
}
