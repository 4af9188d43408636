//! Handles: what a peer needs to reach exposed memory, and their encoding.

mod typed;

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Weak};

use petasos_na::{Error, ErrorKind, Result};
use serde::de::{self, SeqAccess, Visitor};
use serde::ser::{self, Serialize, Serializer};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use self::typed::{RemoteAtomics, RemoteRead, RemoteReadWrite, RemoteWrite, Typed};
use crate::inline::{self, Task};
use crate::key::{Key, Permission};
use crate::memory::MemoryKind;
use crate::mercury::{self, Descriptor, Wanted};
use crate::offers::{Offer, Offers};

const VERSION: u8 = 1;

/// What a handle is for. It is checked on decoding, to catch a mix-up early; the owner checks too.
#[derive(Clone, Copy, Debug)]
enum Purpose {
    Read = 1,
    Write = 2,
    Atomics32 = 3,
    Atomics64 = 4,
    ReadWrite = 5,
}

/// What a peer needs to reach exposed memory, whatever for.
#[derive(Clone)]
pub struct Handle {
    /// As it travels: a [`Head`], the owner's address, and then any data that came with it.
    bytes: Arc<[u8]>,
    /// The task that such data came for.
    carried_for: Task,
    /// At its owner: the whole exposure's handle with its data, which lives as long as the exposure does.
    with_data: Option<Weak<[u8]>>,
    /// Whether a request that carries it without data is to bring a grant. That is so only there too.
    offered: bool,
    /// Where its memory lies, if it is a handle of Mercury's. Its head then has only a range.
    descriptor: Option<Arc<Descriptor>>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    version: u8,
    purpose: u8,
    kind: u8,
    /// Whether the key is already that of a part, and cannot be narrowed again.
    narrowed: u8,
    owner: U64,
    key: Key,
    /// Where the handle's bytes begin in the exposure. With `len`, it does not overflow.
    offset: U64,
    len: U64,
    addr_len: U16,
}

impl Head {
    /// The length of a handle without its data.
    #[inline]
    fn bare_len(&self) -> usize {
        size_of::<Self>() + usize::from(self.addr_len.get())
    }
}

impl Handle {
    /// The handle to all that `key` opens, at the engine with this incarnation and address, which may
    /// be empty.
    pub fn new(owner: u64, addr: &str, key: Key, kind: MemoryKind, permission: Permission) -> Self {
        let purpose = if permission == Permission::Read { Purpose::Read } else { Purpose::Write };
        let head = Head {
            version: VERSION,
            purpose: purpose as u8,
            kind: kind as u8,
            narrowed: 0,
            owner: owner.into(),
            key,
            offset: U64::ZERO,
            len: key.len,
            addr_len: (addr.len() as u16).into(),
        };
        let bytes = [head.as_bytes(), addr.as_bytes()].concat().into();
        Self::of_bytes(bytes, Task::NONE)
    }

    #[inline]
    fn of_bytes(bytes: Arc<[u8]>, carried_for: Task) -> Self {
        Self { bytes, carried_for, with_data: None, offered: false, descriptor: None }
    }

    /// The handle that an `hg_bulk_t` stands for. What it allows is checked when it is used.
    pub fn from_mercury(bytes: &[u8]) -> Result<Self, &'static str> {
        let descriptor = Descriptor::read(bytes)?;
        let (kind, len) = (MemoryKind::Host as u8, descriptor.size().into());
        let (head, task) = (
            Head { kind, len, ..Head::new_zeroed() },
            inline::receiver_of(descriptor.data().len()),
        );
        let data = if task == Task::NONE { &[] } else { descriptor.data() };
        let handle = Self::of_bytes([head.as_bytes(), data].concat().into(), task);
        Ok(Self { descriptor: Some(Arc::new(descriptor)), ..handle })
    }

    /// Where its memory lies, if it is a handle of Mercury's.
    #[inline]
    pub fn descriptor(&self) -> Option<&Arc<Descriptor>> {
        self.descriptor.as_ref()
    }

    /// Says what goes with a request that carries it, or a slice of it: a grant if it is `offered`, or
    /// else its part of `data`, for as long as the copy that this returns is kept.
    pub fn accompany(&mut self, offered: bool, data: Option<&[u8]>) -> Option<Arc<[u8]>> {
        let copy = data.map(|data| Arc::from([&self.bytes, data].concat()));
        self.offered = offered && self.kind() == MemoryKind::Host;
        self.with_data = copy.as_ref().map(Arc::downgrade);
        copy
    }

    #[inline]
    fn head(&self) -> &Head {
        Head::ref_from_prefix(&self.bytes).expect("a handle has a head").0
    }

    /// The incarnation of its owner.
    #[inline]
    pub fn owner(&self) -> u64 {
        self.head().owner.get()
    }

    /// Where its owner listens, if it does.
    pub fn addr(&self) -> Option<&str> {
        str::from_utf8(self.addr_bytes()).ok().filter(|addr| !addr.is_empty())
    }

    fn addr_bytes(&self) -> &[u8] {
        &self.bytes[size_of::<Head>()..self.head().bare_len()]
    }

    #[inline]
    pub(crate) fn key(&self) -> Key {
        self.head().key
    }

    /// The number of its bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.head().len.get()
    }

    #[inline]
    pub(crate) fn kind(&self) -> MemoryKind {
        MemoryKind::from_code(self.head().kind)
    }

    /// All of its data, if that came with it for `task`.
    #[inline]
    pub fn carried(&self, task: Task) -> Option<&[u8]> {
        let is_ours = self.carried_for == task;
        self.bytes.get(self.head().bare_len()..).filter(|data| is_ours && !data.is_empty())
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
            Bound::Unbounded => Some(self.size()),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.size() => {
                Ok((self.head().offset.get() + start, end - start))
            }
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(u64::MAX));
                let text =
                    format!("{start}..{end} is not a range of a handle of {} bytes", self.size());
                Err(Error::new(ErrorKind::OutOfRange, text))
            }
        }
    }

    fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let ((offset, len), whole) = (self.locate(range)?, self.head());
        let key = if whole.narrowed != 0 { whole.key } else { whole.key.narrow(offset, len) };
        let narrowed = whole.narrowed | u8::from(key != whole.key);
        let head = Head { key, narrowed, offset: offset.into(), len: len.into(), ..*whole };
        let data = part(&self.bytes[whole.bare_len()..], offset - whole.offset.get(), len);
        let bytes = [head.as_bytes(), self.addr_bytes(), data].concat().into();
        Ok(Self { bytes, ..self.clone() })
    }

    #[inline]
    fn serialize<S: Serializer>(&self, purpose: Purpose, to: S) -> Result<S::Ok, S::Error> {
        if mercury::is_in_message() | self.descriptor.is_some() {
            return self.serialize_for_mercury(purpose, to);
        }
        let (head, whole) = (self.head(), self.what_goes_with_it(purpose));
        let bare = head.bare_len();
        match whole.as_deref() {
            None if head.purpose == purpose as u8 => to.serialize_bytes(&self.bytes[..bare]),
            Some(whole) if head.narrowed == 0 => to.serialize_bytes(whole),
            _ => {
                let data =
                    whole.as_deref().map(|it| part(&it[bare..], head.offset.get(), self.size()));
                let head = Head { purpose: purpose as u8, ..*head };
                to.serialize_bytes(
                    &[head.as_bytes(), self.addr_bytes(), data.unwrap_or_default()].concat(),
                )
            }
        }
    }

    #[cold]
    fn serialize_for_mercury<S: Serializer>(
        &self,
        purpose: Purpose,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let Head { key, offset, len, .. } = *self.head();
        let access = match (&self.descriptor, purpose) {
            _ if !mercury::is_in_message() => {
                Err("a handle of Mercury's can be passed on only at a mercury+ address")
            }
            (Some(whole), _) if whole.size() == len.get() => {
                return to.serialize_bytes(whole.as_bytes());
            }
            (Some(_), _) => Err("a handle of Mercury's can be passed on only whole"),
            (None, Purpose::Read) => Ok(mercury::READ),
            (None, Purpose::Write) => Ok(mercury::WRITE),
            (None, Purpose::ReadWrite) => Ok(mercury::READ | mercury::WRITE),
            (None, _) => Err("RemoteAtomics has no layout in Mercury's messages"),
        };
        let wanted = Wanted { key, offset, len, access: access.map_err(ser::Error::custom)? };
        to.serialize_newtype_struct(mercury::WANTED, &AsBytes(wanted.as_bytes()))
    }

    /// The whole exposure's handle with its data, if the message that is being encoded takes this one's
    /// part of that. Otherwise this notes it for a grant, if it is to have one.
    #[inline]
    fn what_goes_with_it(&self, purpose: Purpose) -> Option<Arc<[u8]>> {
        let (Head { key, offset, len, .. }, Self { with_data, offered, .. }) = (self.head(), self);
        let whole =
            with_data.as_ref().and_then(Weak::upgrade).filter(|_| inline::may_carry(len.get()));
        let note = |permission| {
            Offers::note(Offer { key: *key, offset: offset.get(), len: len.get(), permission })
        };
        match purpose {
            _ if whole.is_some() || !offered || *len == 0 => return whole,
            Purpose::Read => note(Permission::Read),
            Purpose::Write => note(Permission::Write),
            Purpose::ReadWrite => [Permission::Read, Permission::Write].into_iter().for_each(note),
            Purpose::Atomics32 | Purpose::Atomics64 => {}
        }
        None
    }

    fn decode(purpose: Purpose, bytes: &[u8]) -> Result<Self, String> {
        if mercury::is_in_message() {
            return Self::from_mercury(bytes).map_err(String::from);
        }
        if let Some(version) = bytes.first().filter(|version| **version != VERSION) {
            return Err(format!(
                "the handle has version {version}, and this side knows version {VERSION}"
            ));
        }
        let damaged = || "the handle is damaged".to_owned();
        let (head, rest) = Head::ref_from_prefix(bytes).map_err(|_| damaged())?;
        if head.purpose != purpose as u8 {
            return Err(format!("the handle is not one for {purpose:?}"));
        }
        let (addr, data) = rest.split_at_checked(head.addr_len.get().into()).ok_or_else(damaged)?;
        let (offset, len) = (head.offset.get(), head.len.get());
        if !addr.is_ascii() && str::from_utf8(addr).is_err()
            || offset.checked_add(len).is_none()
            || !data.is_empty() && data.len() as u64 != len
        {
            return Err(damaged());
        }
        let task = inline::receiver_of(data.len());
        let kept = if task == Task::NONE { &bytes[..head.bare_len()] } else { bytes };
        Ok(Self::of_bytes(kept.into(), task))
    }
}

struct AsBytes<'a>(&'a [u8]);

impl Serialize for AsBytes<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(self.0)
    }
}

/// These bytes of `data`, which is empty if there is none.
fn part(data: &[u8], offset: u64, len: u64) -> &[u8] {
    data.get(offset as usize..(offset + len) as usize).unwrap_or_default()
}

impl<'de> Visitor<'de> for Purpose {
    type Value = Handle;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a handle to exposed memory")
    }

    #[inline]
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
            .field("len", &self.size())
            .field("owner", &self.addr())
            .finish_non_exhaustive()
    }
}
