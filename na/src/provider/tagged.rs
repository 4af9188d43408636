//! The frames of a provider that carries Mercury's messages, under an address that begins with
//! [`MERCURY`]. Each is a [`Label`], and then one message with the headers that Mercury's RPC layer
//! gives it.
//!
//! Such a provider has no connections on the wire. It makes one for each peer that it hears from, and
//! tells a peer nothing when that closes. Its frames may overtake each other, and its
//! [`max_frame`](super::ConnInfo::max_frame) may be under [`MIN_FRAME`](super::MIN_FRAME).

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Endpoint;

/// What comes before Mercury's own scheme in an address.
pub const MERCURY: &str = "mercury+";

/// Whether Mercury's protocol is spoken there.
pub fn is_mercury(endpoint: &Endpoint) -> bool {
    endpoint.scheme().starts_with(MERCURY)
}

/// What a frame begins with.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Label {
    /// One of the constants.
    pub kind: U32,
    /// What pairs a request with its answer.
    pub tag: U32,
}

impl Label {
    /// A message that its receiver does not wait for: a request.
    pub const UNEXPECTED: u32 = 1;
    /// One that it waits for: a reply, or an acknowledgement.
    pub const EXPECTED: u32 = 2;
    /// From the provider, first of all: the name of its own endpoint, as Mercury writes it.
    pub const NAME: u32 = 3;
    /// To the provider: find out whether the peer's process has ended, if that can be done.
    pub const KNOCK: u32 = 4;
    /// From the provider, before it reports the connection down: that process has ended.
    pub const GONE: u32 = 5;

    /// The label of this kind.
    pub fn new(kind: u32, tag: u32) -> Self {
        Self { kind: kind.into(), tag: tag.into() }
    }
}
