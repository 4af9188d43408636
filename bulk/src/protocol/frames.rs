//! The frames of transfers and atomics. `docs/reference/protocol.md` describes their use.

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::Grant;
use petasos_na::{Payload, Result};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::key::Key;

/// Begins a fragment of `len` bytes. Then a [`Place`], and what the [`flags`] say.
pub const OPEN: u8 = 12;
/// Then a grant.
pub const GRANT: u8 = 13;
/// The fragment goes in messages after all. `flag` is the sender's [`Side`].
pub const DECLINE: u8 = 14;
/// `flag` is the sender's [`Side`] and `len` the offset in the fragment; then the bytes.
pub const DATA: u8 = 15;
/// The requester is done with a grant. `flag` is 1 if it wants a [`DONE`].
pub const RELEASE: u8 = 16;
pub const ABORT: u8 = 17;
/// `flag` is 0 and a 64-bit value follows, or an error code and its text.
pub const DONE: u8 = 18;
/// `flag` is the operation and `len` the word's size; then a [`Place`], operand and comparand.
pub const ATOMIC: u8 = 19;
/// Then `len` of `Advance`, and the first frame of the request that they go with.
pub const LEND: u8 = 20;
/// The borrower is done with the advance grant in `slot`. Then the bytes that it moved with that.
pub const RETURN: u8 = 21;
/// The owner has ended the advance grant in `slot`, and wants it returned.
pub const RECALL: u8 = 22;

/// The bits of an [`OPEN`] frame's flag.
pub mod flags {
    /// The bytes go to the owner.
    pub const PUSH: u8 = 1;
    /// `DONE` carries a checksum.
    pub const CHECKSUM: u8 = 2;
    /// The requester asks for a grant.
    pub const ASK: u8 = 4;
    /// The requester's own grant follows.
    pub const OFFER: u8 = 8;
    /// The fragment is the `ListedRange`s that follow, end to end.
    pub const LIST: u8 = 16;
}

/// The most fragments that one side of a link may have open.
pub const MAX_FRAGMENTS: usize = 64;
/// The most advance grants that one side of a link may have out.
pub const MAX_ADVANCES: usize = 64;
/// The longest fragment that is planned for messages, and the longest that is ever staged.
pub const MAX_IN_MESSAGES: usize = 512 << 10;
/// The longest fragment of all.
pub const MAX_DIRECT: usize = 4 << 20;
/// The most ranges in a list, which so fits any transport's frame, and the most bytes in them.
pub const MAX_LISTED: (usize, usize) = (320, 64 << 10);

/// Where in the owner's memory a fragment or an atomic applies.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Place {
    pub key: Key,
    pub offset: U64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct ListedRange {
    pub offset: U64,
    pub len: U32,
}

/// An advance grant: `len` bytes at `offset` of the region, for whoever has `key` or a slice of it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Advance {
    pub number: U16,
    /// 1 to write them, 0 to read them.
    pub writes: u8,
    pub key: Key,
    pub offset: U64,
    pub len: U64,
    pub grant: [U64; 3],
}

/// The two ends of a fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Requester = 0,
    Owner = 1,
    /// No fragment, but an advance grant that pins memory as one does. It is never sent.
    Lender,
}

impl Side {
    /// Our side of the fragment that a [`DATA`] or [`DECLINE`] frame is about.
    pub fn receiving(head: Head) -> Result<Self> {
        match head.flag {
            0 => Ok(Self::Owner),
            1 => Ok(Self::Requester),
            _ => Err(violation("a frame is from neither side of its fragment")),
        }
    }
}

pub fn done(slot: u16, result: Result<u64>) -> Payload {
    match result {
        Ok(value) => Head::bare(DONE, slot).with(&[U64::new(value).as_bytes()]),
        Err(error) => Head::error(DONE, slot, &error),
    }
}

pub fn grant_to_wire(grant: Grant) -> [U64; 3] {
    [grant.address, grant.key, grant.extra].map(U64::new)
}

pub fn grant_from_wire(grant: [U64; 3]) -> Grant {
    let [address, key, extra] = grant.map(U64::get);
    Grant { address, key, extra }
}

pub fn take_grant(bytes: &mut &[u8]) -> Result<Grant> {
    take(bytes).map(grant_from_wire)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other frames are pinned by playing a peer over tcp, which never lends memory.
    #[test]
    fn frames_of_a_grant_have_these_bytes_in_version_1() {
        let grant = Grant { address: 0x0201, key: 3, extra: 4 };
        let body = b"\x01\x02\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0";
        assert_eq!(grant_to_wire(grant).as_bytes(), body);
        assert_eq!(take_grant(&mut &body[..]), Ok(grant));
        assert_eq!(Head::bare(GRANT, 5).as_bytes(), [13, 0, 5, 0, 0, 0, 0, 0]);
        assert_eq!(Head::bare(RELEASE, 5).as_bytes(), [16, 0, 5, 0, 0, 0, 0, 0]);
    }
}
