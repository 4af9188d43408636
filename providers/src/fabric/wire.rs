//! What a fabric message looks like.
//!
//! It is a [`Header`], the sender's name if the endpoint is unconnected, and a payload. The payloads
//! of a connection's `Data` messages join into a stream of frames, cut as on `tcp://`.
//! Completions on a shared queue do not say who sent a message, so the header does.

use petasos_na::provider::ConnId;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// The least that a side may state as its longest message.
pub(super) const MIN_MESSAGE: usize = 512;

const SLOT_BITS: u32 = 20;
pub(super) const MAX_CONNECTIONS: usize = 1 << SLOT_BITS;
/// Its last byte is the version of this format.
const MAGIC: [u8; 8] = *b"petasos\x01";

/// One side's name for a connection: its slot, and random bits that no other use of the slot has.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub(super) struct Ticket(U64);

impl Ticket {
    pub fn new(conn: ConnId) -> Self {
        Self(((super::random() | 1) << SLOT_BITS | conn.0 as u64).into())
    }

    #[inline]
    pub fn conn(self) -> ConnId {
        ConnId(self.0.get() as usize % MAX_CONNECTIONS)
    }
}

/// No kind is zero, so a message of zeros is none.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub(super) enum Kind {
    Data = 1,
    /// Asks for a connection, with a [`Hello`]. Connected endpoints need no such message.
    Open = 2,
    /// Grants it, with a [`Hello`].
    Accept = 3,
    /// The sender's last message.
    Close = 4,
    /// Answers a message for a connection that is unknown.
    Reset = 5,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    pub kind: Kind,
    /// Counts a side's messages, except `Open` and `Reset`.
    pub sequence: U32,
    pub to: Ticket,
    pub from: Ticket,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    /// The header, the sender's name and the payload of `message`.
    #[inline]
    pub fn split(message: &[u8], name_len: usize) -> Option<(Self, &[u8], &[u8])> {
        let (header, rest) = Self::try_read_from_prefix(message).ok()?;
        let (name, payload) = rest.split_at_checked(name_len)?;
        Some((header, name, payload))
    }
}

/// After the [`Hello`] of an `Open`, it lets another of the server's cores answer. After that of an
/// `Accept`, it says that one has, and that the connection goes on with the sender.
pub(super) const ANY_CORE: u8 = 1;

/// What each side tells the other as they connect.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Hello {
    magic: [u8; 8],
    pub ticket: Ticket,
    /// The longest message that it can receive.
    pub message: U32,
    /// Its port's MTU where that limits a connection, or else 0.
    pub mtu: U32,
}

impl Hello {
    pub fn new(ticket: Ticket, message: usize, mtu: usize) -> Self {
        Self { magic: MAGIC, ticket, message: (message as u32).into(), mtu: (mtu as u32).into() }
    }

    /// Its bytes, followed by [`ANY_CORE`].
    pub fn for_any_core(&self) -> Vec<u8> {
        [self.as_bytes(), &[ANY_CORE]].concat()
    }

    /// Whether that follows the one in `bytes`.
    pub fn is_for_any_core(bytes: &[u8]) -> bool {
        bytes.get(size_of::<Self>()).is_some_and(|features| features & ANY_CORE != 0)
    }

    /// Providers may pad connection data, so more bytes may follow.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (hello, _) = Self::read_from_prefix(bytes).ok()?;
        (hello.magic == MAGIC && hello.message.get() as usize >= MIN_MESSAGE).then_some(hello)
    }
}
