//! Handles: what a peer needs to reach exposed memory, and their encoding.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::ser::Serializer;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::inline::Inline;
use crate::key::{Key, Permission};
use crate::memory::{MemoryKind, Word};
use crate::offers::{Offer, Offers};

const VERSION: u8 = 1;

/// What a handle is for. It is checked on decoding, to catch a mix-up early; the owner checks too.
#[derive(Clone, Copy, Debug)]
enum Purpose {
    Read = 1,
    Write = 2,
    Atomics32 = 3,
    Atomics64 = 4,
}

/// What a peer needs to reach exposed memory, whatever for.
#[derive(Clone)]
pub struct Handle {
    pub(crate) owner: u64,
    /// Where the owner listens. It is parsed only if it is followed.
    addr: Option<Arc<str>>,
    pub(crate) key: Key,
    /// Whether the key is already that of a part, and cannot be narrowed again.
    narrowed: bool,
    /// Where this handle's bytes begin in the exposure. With `len`, it does not overflow.
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) kind: MemoryKind,
    pub(crate) inline: Inline,
    /// Whether a request that carries it is to bring a grant. That is so only at its owner.
    offered: bool,
}

/// A handle is one string of bytes: this, the address, and then any inline data.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Encoded {
    version: u8,
    purpose: u8,
    kind: u8,
    narrowed: u8,
    owner: U64,
    key: Key,
    offset: U64,
    len: U64,
    addr_len: U16,
}

impl Handle {
    /// The handle to all that `key` opens, at the engine with this incarnation and address.
    pub fn new(
        owner: u64,
        addr: Option<Arc<str>>,
        key: Key,
        kind: MemoryKind,
        inline: Inline,
    ) -> Self {
        let len = key.len.get();
        Self { owner, addr, key, narrowed: false, offset: 0, len, kind, inline, offered: false }
    }

    /// Sets whether a request that carries it, or a slice of it, is to bring a grant.
    #[must_use]
    pub fn offered(self, offered: bool) -> Self {
        Self { offered: offered && self.kind == MemoryKind::Host, ..self }
    }

    /// The incarnation of its owner.
    #[inline]
    pub fn owner(&self) -> u64 {
        self.owner
    }

    /// Where its owner listens, if it does.
    #[inline]
    pub fn addr(&self) -> Option<&str> {
        self.addr.as_deref()
    }

    /// The offset in the exposure and the length of `range`, if it lies inside this handle.
    #[inline]
    pub(crate) fn locate(&self, range: impl RangeBounds<u64>) -> Result<(u64, u64)> {
        let start = match range.start_bound() {
            Bound::Included(start) => Some(*start),
            Bound::Excluded(start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.checked_add(1),
            Bound::Excluded(end) => Some(*end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                Ok((self.offset + start, end - start))
            }
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(u64::MAX));
                let text =
                    format!("{start}..{end} is not a range of a handle of {} bytes", self.len);
                Err(Error::new(ErrorKind::OutOfRange, text))
            }
        }
    }

    fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let (offset, len) = self.locate(range)?;
        let key = if self.narrowed { self.key } else { self.key.narrow(offset, len) };
        Ok(Self { key, narrowed: self.narrowed || key != self.key, offset, len, ..self.clone() })
    }

    fn serialize<S: Serializer>(&self, purpose: Purpose, to: S) -> Result<S::Ok, S::Error> {
        let addr = self.addr.as_deref().unwrap_or_default();
        let encoded = Encoded {
            version: VERSION,
            purpose: purpose as u8,
            kind: self.kind as u8,
            narrowed: self.narrowed.into(),
            owner: self.owner.into(),
            key: self.key,
            offset: self.offset.into(),
            len: self.len.into(),
            addr_len: (addr.len() as u16).into(),
        };
        let mut bytes = Payload::default();
        let buffer = bytes.as_vec();
        buffer.extend_from_slice(encoded.as_bytes());
        buffer.extend_from_slice(addr.as_bytes());
        let bare = buffer.len();
        self.inline.attach(self.offset, self.len, |data| buffer.extend_from_slice(data));
        if self.offered && buffer.len() == bare && self.len > 0 {
            let (key, offset, len) = (self.key, self.offset, self.len);
            let offer = |permission| Offers::note(Offer { key, offset, len, permission });
            match purpose {
                Purpose::Read => offer(Permission::Read),
                Purpose::Write => offer(Permission::Write),
                Purpose::Atomics32 | Purpose::Atomics64 => {}
            }
        }
        to.serialize_bytes(&bytes)
    }

    fn deserialize<'de, D: Deserializer<'de>>(purpose: Purpose, from: D) -> Result<Self, D::Error> {
        from.deserialize_bytes(purpose)
    }

    fn decode(purpose: Purpose, bytes: &[u8]) -> Result<Self, String> {
        if let Some(version) = bytes.first().filter(|version| **version != VERSION) {
            return Err(format!(
                "the handle has version {version}, and this side knows version {VERSION}"
            ));
        }
        let damaged = || "the handle is damaged".to_owned();
        let (encoded, rest) = Encoded::read_from_prefix(bytes).map_err(|_| damaged())?;
        if encoded.purpose != purpose as u8 {
            return Err(format!("the handle is not one for {purpose:?}"));
        }
        let (addr, inline) =
            rest.split_at_checked(encoded.addr_len.get().into()).ok_or_else(damaged)?;
        let addr = str::from_utf8(addr).map_err(|_| damaged())?;
        let (offset, len) = (encoded.offset.get(), encoded.len.get());
        if offset.checked_add(len).is_none() || !inline.is_empty() && inline.len() as u64 != len {
            return Err(damaged());
        }
        Ok(Self {
            owner: encoded.owner.get(),
            addr: (!addr.is_empty()).then(|| addr.into()),
            key: encoded.key,
            narrowed: encoded.narrowed != 0,
            offset,
            len,
            kind: MemoryKind::from_code(encoded.kind),
            inline: Inline::received(inline, offset),
            offered: false,
        })
    }
}

impl<'de> Visitor<'de> for Purpose {
    type Value = Handle;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a handle to exposed memory")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Handle, E> {
        Handle::decode(self, bytes).map_err(E::custom)
    }

    // Formats such as JSON write bytes as a list.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Handle, A::Error> {
        let bytes = std::iter::from_fn(|| list.next_element().transpose());
        self.visit_bytes(&bytes.collect::<Result<Vec<u8>, _>>()?)
    }
}

// It leaves out the key, so that logs do not grant access.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("len", &self.len)
            .field("owner", &self.addr)
            .finish_non_exhaustive()
    }
}

/// A handle whose type says what it is for.
pub trait Typed {
    /// Gives `handle` this type.
    fn from_handle(handle: Handle) -> Self;
    /// The handle without its type.
    fn as_handle(&self) -> &Handle;
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident, $purpose:expr) => {
        $(#[$doc])*
        ///
        /// Put it into a call's arguments or reply. Whoever holds it has that access, until the
        /// owner reclaims the memory; from then on every use is an error.
        #[derive(Clone, Debug)]
        pub struct $name(Handle);

        impl Typed for $name {
            fn from_handle(handle: Handle) -> Self {
                Self(handle)
            }

            fn as_handle(&self) -> &Handle {
                &self.0
            }
        }

        impl $name {
            /// The number of bytes.
            pub fn len(&self) -> u64 {
                self.0.len
            }

            /// Whether there are no bytes.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// A handle to a part of these bytes.
            ///
            /// A slice of the owner's whole handle has a key of its own, for which the owner serves
            /// nothing else. A slice of a slice keeps the key of the first. On a fabric, a peer that
            /// goes round Petasos can reach all of each segment that the slice touches.
            pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
                self.0.slice(range).map(Self)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.0.serialize($purpose, serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Handle::deserialize($purpose, deserializer).map(Self)
            }
        }
    };
}

handle! {
    /// A handle to memory that a peer has exposed for reading: the source of a pull.
    RemoteRead, Purpose::Read
}

handle! {
    /// A handle to memory that a peer has exposed for writing: the destination of a push.
    RemoteWrite, Purpose::Write
}

/// A handle to a peer's `ExposedAtomics`. Put it into a call's arguments or reply.
#[derive(Clone, Debug)]
pub struct RemoteAtomics<W>(Handle, PhantomData<fn() -> W>);

impl<W: Word> RemoteAtomics<W> {
    const PURPOSE: Purpose =
        if size_of::<W>() == 4 { Purpose::Atomics32 } else { Purpose::Atomics64 };

    /// The number of words.
    pub fn len(&self) -> u64 {
        self.0.len / size_of::<W>() as u64
    }

    /// Whether there are no words.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<W> Typed for RemoteAtomics<W> {
    fn from_handle(handle: Handle) -> Self {
        Self(handle, PhantomData)
    }

    fn as_handle(&self) -> &Handle {
        &self.0
    }
}

impl<W: Word> serde::Serialize for RemoteAtomics<W> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Self::PURPOSE, serializer)
    }
}

impl<'de, W: Word> serde::Deserialize<'de> for RemoteAtomics<W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Handle::deserialize(Self::PURPOSE, deserializer).map(Self::from_handle)
    }
}
