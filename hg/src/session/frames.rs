//! The frames of a link, but for those of transfers. `docs/reference/protocol.md` describes their use.

use petasos_na::Error;
use petasos_na::frame::{Head, violation};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// `len` is the magic number; then [`Versions`], [`Hello`], the sender's address and its features.
pub const HELLO: u8 = 1;
/// Then 32 bytes that prove the shared secret.
pub const PROOF: u8 = 2;
/// `flag` is an error code; then its text.
pub const BYE: u8 = 3;
pub const PING: u8 = 4;
/// `flag` is 1 if the pull of a parcel has got further since the last one.
pub const PONG: u8 = 5;
/// A [`RequestHead`], and the first of `len` bytes.
pub const REQUEST: u8 = 6;
/// Then more of the request.
pub const REQUEST_MORE: u8 = 7;
/// Then the first of `len` bytes.
pub const REPLY: u8 = 8;
/// Then more of the reply.
pub const REPLY_MORE: u8 = 9;
/// In place of a reply. `flag` is an error code, `len` 1 if the call may have run; then text.
pub const FAILURE: u8 = 10;
pub const CANCEL: u8 = 11;
/// Then a key, and the first frame of a request or a reply, whose bytes are to be pulled with that.
pub const PARCEL: u8 = 23;
/// The last parcel is no longer needed. `flag` is 1 if it was a reply.
pub const TAKEN: u8 = 24;

/// The bits of a hello's features. One is used only if both sides have it.
pub mod features {
    /// Requests say how deeply they are nested, and each depth has a slot beyond the credits.
    pub const NESTING: u64 = 1;
    /// A fragment of a transfer may be a list of ranges.
    pub const RANGE_LISTS: u64 = 2;
    /// A request may bring grants for the handles in it, and a long message may be a parcel.
    pub const ADVANCES: u64 = 4;
    /// A request may have an envelope, which names its encoding and its trace.
    pub const ENVELOPES: u64 = 8;
    pub const ALL: u64 = NESTING | RANGE_LISTS | ADVANCES | ENVELOPES;
}

/// The depth of a call that is nested this deeply, or more. One that no handler made has depth 0.
pub const MAX_DEPTH: u8 = 127;

/// The oldest and newest versions that a side speaks. They follow the head in every version.
pub type Versions = [U16; 2];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Hello {
    pub incarnation: U64,
    pub nonce: [u8; 16],
    pub max_message: U32,
    pub credits: U16,
    pub addr_len: U16,
}

#[derive(Clone, Copy, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct RequestHead {
    /// The lowest bit of `flag` is 1 for one-way, and the others are the depth.
    pub head: Head,
    /// In nanoseconds.
    pub remaining: U64,
}

/// A message of up to this many bytes fits a frame of any transport, and may be queued as one.
pub const SHORT: usize = 1024;

/// Requests above this size also count against a link's bytes: together, one largest message.
const WEIGHTLESS: usize = 4096;

#[inline]
pub fn weight(len: usize) -> usize {
    if len > WEIGHTLESS { len } else { 0 }
}

/// The error for a frame of no kind that we know.
pub fn unknown(head: Head) -> Error {
    match head.kind {
        0 => violation("a frame of zeros arrived; on a fabric, run \"petasos doctor\""),
        _ => violation("a frame is of an unknown kind; is the peer Petasos?"),
    }
}
