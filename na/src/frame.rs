//! The frames of the link protocol, version 1. `docs/protocol.md` describes their use.
//!
//! Every frame begins with a [`Head`]. Its kind says what follows, and what the other fields mean.

use std::fmt::Display;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::error::{Error, ErrorKind, Result, kind_from_code, kind_to_code, printable};
pub(crate) use crate::payload::Payload;
use crate::provider::Grant;

/// The most bytes of an error's text that are sent.
const MAX_TEXT: usize = 2048;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub(crate) enum Kind {
    /// `len` is the magic number; then [`Hello`], and the sender's address.
    Hello = 1,
    /// Then 32 bytes that prove the shared secret.
    Proof = 2,
    /// `flag` is an error code; then its text.
    Bye = 3,
    Ping = 4,
    Pong = 5,
    /// `flag` is 1 for one-way; then the nanoseconds that remain, and the first of `len` bytes.
    Request = 6,
    /// Then more of the request.
    RequestMore = 7,
    /// Then the first of `len` bytes.
    Reply = 8,
    /// Then more of the reply.
    ReplyMore = 9,
    /// In place of a reply. `flag` is an error code, `len` 1 if the call may have run; then text.
    Failure = 10,
    Cancel = 11,
    /// Begins a piece of `len` bytes. `flag` is [`OpenFlags`]; then [`Place`], and perhaps a grant.
    Open = 12,
    /// Then a grant.
    Grant = 13,
    /// The piece goes in messages after all. `flag` is the sender's [`Side`].
    Decline = 14,
    /// `flag` is the sender's [`Side`] and `len` the offset in the piece; then the bytes.
    Data = 15,
    /// The borrower is done with a grant. `flag` is 1 if it wants a `Done`.
    Release = 16,
    Abort = 17,
    /// `flag` is 0 and a 64-bit value follows, or an error code and its text.
    Done = 18,
    /// `flag` is the operation and `len` the word's size; then [`Place`], operand and comparand.
    Atomic = 19,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Head {
    pub kind: Kind,
    pub flag: u8,
    /// Which of the link's calls or pieces this is about, as numbered by the side that began it.
    pub slot: U16,
    pub len: U32,
}

impl Head {
    #[inline]
    pub fn new(kind: Kind, flag: u8, slot: u16, len: u32) -> Self {
        Self { kind, flag, slot: slot.into(), len: len.into() }
    }

    pub fn bare(kind: Kind, slot: u16) -> Self {
        Self::new(kind, 0, slot, 0)
    }

    #[inline]
    pub fn parse(frame: &[u8]) -> Result<(Self, &[u8])> {
        Self::try_read_from_prefix(frame).map_err(|_| match frame.first() {
            Some(0) => violation("a frame of zeros arrived; on a fabric, run \"petasos doctor\""),
            _ => violation("a frame is short or of an unknown kind; is the peer Petasos?"),
        })
    }

    /// The whole frame, with `parts` after the head.
    pub fn with(self, parts: &[&[u8]]) -> Payload {
        let mut frame = Payload::from_slice(self.as_bytes());
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        frame
    }

    /// The frame of this `kind` that carries `error`.
    pub fn error(kind: Kind, slot: u16, error: &Error) -> Payload {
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
pub(crate) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| violation("a frame is short"))?;
    *bytes = rest;
    Ok(value)
}

/// The error for a peer that broke the protocol.
#[cold]
pub(crate) fn violation(what: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("protocol error: {what}"))
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Hello {
    pub incarnation: U64,
    pub nonce: [u8; 16],
    pub max_message: U32,
    pub credits: U16,
    pub addr_len: U16,
}

/// The oldest and newest versions that a side speaks. They follow the head in every version.
pub(crate) type Versions = [U16; 2];

#[derive(Clone, Copy, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct RequestHead {
    pub head: Head,
    pub remaining: U64,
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

/// Where in the owner's memory a piece or an atomic applies.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Place {
    pub key: Key,
    pub offset: U64,
}

/// The bits of an `Open` frame's flag.
pub(crate) struct OpenFlags;

impl OpenFlags {
    /// The bytes go to the owner.
    pub const PUSH: u8 = 1;
    /// `Done` carries a checksum.
    pub const CHECKSUM: u8 = 2;
    /// The requester asks for a grant.
    pub const ASK: u8 = 4;
    /// The requester's own grant follows.
    pub const OFFER: u8 = 8;
}

/// Who sent a frame that either side of a piece may send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Side {
    Requester = 0,
    Owner = 1,
}

pub(crate) fn grant_to_wire(grant: Grant) -> [U64; 3] {
    [grant.address, grant.key, grant.extra].map(U64::new)
}

pub(crate) fn take_grant(bytes: &mut &[u8]) -> Result<Grant> {
    let [address, key, extra] = take::<[U64; 3]>(bytes)?.map(U64::get);
    Ok(Grant { address, key, extra })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other frames are pinned by playing a peer over tcp, which never lends memory.
    #[test]
    fn frames_of_a_loan_have_these_bytes_in_version_1() {
        let grant = Grant { address: 0x0201, key: 3, extra: 4 };
        let body = b"\x01\x02\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0";
        assert_eq!(grant_to_wire(grant).as_bytes(), body);
        assert_eq!(take_grant(&mut &body[..]), Ok(grant));
        assert_eq!(Head::bare(Kind::Grant, 5).as_bytes(), [13, 0, 5, 0, 0, 0, 0, 0]);
        assert_eq!(Head::bare(Kind::Release, 5).as_bytes(), [16, 0, 5, 0, 0, 0, 0, 0]);
    }
}
