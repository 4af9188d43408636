//! Handles to exposed memory.

use std::mem::MaybeUninit;
use std::ops::Range;

use petasos::{Error, ErrorKind, RemoteRead, RemoteReadWrite, RemoteWrite, Result, Undecoded};
use serde::Serialize;

use crate::boundary::{free, invalid, make, need, yield_to};
use crate::status::Status;

/// What a handle lets its holder do.
pub type Access = i32;

/// It may pull: Rust's `RemoteRead`.
pub const PETASOS_READ: Access = 1;
/// It may push: Rust's `RemoteWrite`.
pub const PETASOS_WRITE: Access = 2;
/// It may do both: Rust's `RemoteReadWrite`.
pub const PETASOS_READ_WRITE: Access = 3;

/// A handle to exposed memory, for a call's arguments or reply. Once the owner has reclaimed the memory,
/// every use fails with PETASOS_REVOKED.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Handle {
    Read(RemoteRead),
    Write(RemoteWrite),
    ReadWrite(RemoteReadWrite),
}

impl Handle {
    pub(crate) fn read(message: &mut Undecoded, access: Access) -> Result<Self> {
        match access {
            PETASOS_READ => message.read().map(Self::Read),
            PETASOS_WRITE => message.read().map(Self::Write),
            PETASOS_READ_WRITE => message.read().map(Self::ReadWrite),
            _ => Err(no_access(access)),
        }
    }

    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Read(it) => it.len(),
            Self::Write(it) => it.len(),
            Self::ReadWrite(it) => it.len(),
        }
    }

    pub(crate) fn reader(&self) -> Result<RemoteRead> {
        match self {
            Self::Read(it) => Ok(it.clone()),
            Self::ReadWrite(it) => Ok(it.reader()),
            Self::Write(_) => Err(denied("pull failed: the handle is only for writing")),
        }
    }

    pub(crate) fn writer(&self) -> Result<RemoteWrite> {
        match self {
            Self::Write(it) => Ok(it.clone()),
            Self::ReadWrite(it) => Ok(it.writer()),
            Self::Read(_) => Err(denied("push failed: the handle is only for reading")),
        }
    }
}

fn denied(text: &str) -> Error {
    Error::new(ErrorKind::PermissionDenied, text)
}

pub(crate) fn no_access(access: Access) -> Error {
    invalid(format_args!("{access} is not PETASOS_READ, PETASOS_WRITE or PETASOS_READ_WRITE"))
}

pub(crate) fn range(offset: u64, len: u64) -> Result<Range<u64>> {
    offset.checked_add(len).map(|end| offset..end).ok_or_else(|| {
        let text = format_args!("{len} bytes at offset {offset} lie outside any memory");
        Error::new(ErrorKind::OutOfRange, text)
    })
}

/// Its number of bytes. That of a peer's handle is the peer's claim: do not allocate by it unchecked.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_handle_len(
    handle: Option<&Handle>,
    len: Option<&mut MaybeUninit<u64>>,
) -> Status {
    yield_to(len, 0, || Ok(need(handle, "handle")?.len()))
}

/// Makes a handle to a part, or to all, of those bytes. It is yours, so this also keeps a lent handle.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_handle_slice(
    handle: Option<&Handle>,
    offset: u64,
    len: u64,
    slice: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    make(slice, || match (need(handle, "handle")?, range(offset, len)?) {
        (Handle::Read(it), range) => it.slice(range).map(Handle::Read),
        (Handle::Write(it), range) => it.slice(range).map(Handle::Write),
        (Handle::ReadWrite(it), range) => it.slice(range).map(Handle::ReadWrite),
    })
}

/// Frees a handle that petasos_handle_slice made. The memory stays exposed.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_handle_free(handle: Option<Box<Handle>>) -> Status {
    free(handle)
}
