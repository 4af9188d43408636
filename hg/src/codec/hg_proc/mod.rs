//! The layout of Mercury's `hg_proc`, and of Thallium's archives, which differ only in their strings.
//!
//! A handle to our own memory has no bytes until a session has lent that. So what is encoded here is
//! a [`Draft`]: the other bytes, then a list of [`Hole`]s, then their number.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt::{self, Display};

use petasos_bulk::mercury::{Wanted, in_message};
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::de::DeserializeSeed;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::reader::Reader;
use self::writer::Writer;
use super::guard::{Budget, Guarded, NO_MEMORY};
use super::{mismatch, no_memory};
use crate::bytes::Bytes;

/// What serde calls the two types below.
const RAW: &str = "petasos::RawBytes";
const BOUND: &str = "petasos::Bound";

/// Bytes that Mercury's peers write with `hg_proc_memcpy` and no length. They must be the last field,
/// and are all that is left of the message. For other peers they are [`Bytes`].
///
/// ```
/// # use petasos::mercury::RawBytes;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Packet {
///     len: u32,
///     data: RawBytes,
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "petasos::RawBytes")]
pub struct RawBytes(pub Bytes);

/// A handle that names this engine as its owner, as after `HG_Bulk_bind`. Mercury's peers must use it
/// with `HG_Bulk_bind_transfer`, and can pass it on. For other peers it is the handle itself.
///
/// A handler needs no such type to receive one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename = "petasos::Bound")]
pub struct Bound<H>(pub H);

/// Where a handle belongs.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Hole {
    pub at: U64,
    pub is_bound: u8,
    pub wanted: Wanted,
}

/// A message that lacks its handles.
pub(crate) struct Draft<'a> {
    pub bytes: &'a [u8],
    /// In order, and each within the bytes.
    pub holes: &'a [Hole],
}

impl<'a> Draft<'a> {
    pub fn read(encoded: &'a [u8]) -> Option<Self> {
        let (rest, count) = U64::read_from_suffix(encoded).ok()?;
        let (bytes, holes) =
            <[Hole]>::ref_from_suffix_with_elems(rest, count.get() as usize).ok()?;
        Some(Self { bytes, holes })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strings {
    /// `hg_string_t`.
    C,
    /// `std::string`.
    Cpp,
}

#[derive(Debug)]
enum Fault {
    /// What has no layout, and the type that has that once it is known.
    NoLayout(&'static str, Option<&'static str>),
    Other(String),
}

impl Fault {
    fn within<T: ?Sized>(self) -> Self {
        match self {
            Self::NoLayout(what, None) => Self::NoLayout(what, Some(std::any::type_name::<T>())),
            known => known,
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLayout(what, name) => {
                write!(
                    f,
                    "{} has no layout in Mercury's messages: it {what}",
                    name.unwrap_or("a type")
                )
            }
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl std::error::Error for Fault {}

impl serde::ser::Error for Fault {
    fn custom<T: Display>(text: T) -> Self {
        Self::Other(text.to_string())
    }
}

impl serde::de::Error for Fault {
    fn custom<T: Display>(text: T) -> Self {
        Self::Other(text.to_string())
    }
}

const NOT_A_POINTER: &str = "is an Option, which only a string or a handle may be";
const HAS_DATA: &str = "is an enum with data";

#[inline(never)]
pub(super) fn encode<T: Serialize>(value: &T, strings: Strings, to: &mut Payload) -> Result<()> {
    let mut writer = Writer::new(to, strings);
    in_message(|| writer.write(value)).and_then(|()| writer.finish()).map_err(|fault| match fault {
        Fault::Other(text) if text == NO_MEMORY => no_memory(),
        fault => Error::new(ErrorKind::Encoding, fault),
    })
}

#[inline(never)]
pub(super) fn decode<'de, S: DeserializeSeed<'de>>(
    seed: S,
    strings: Strings,
    bytes: &'de [u8],
) -> Result<(S::Value, usize)> {
    let (budget, mut reader) = (Budget::new(bytes.len()), Reader::new(bytes, strings));
    match in_message(|| Guarded::new(seed, &budget).deserialize(&mut reader)) {
        Ok(value) => Ok((value, bytes.len() - reader.left())),
        Err(Fault::Other(text)) => Err(mismatch(&text)),
        Err(fault) => Err(Error::new(ErrorKind::Encoding, fault)),
    }
}
