//! The cursor that reads arguments and replies.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;
use std::sync::Arc;

use petasos::{Error, ErrorKind, Result, Undecoded};
use serde::de::DeserializeOwned;

use crate::boundary::{again, enter, free_unless_lent, invalid, make, need, room};
use crate::handle::{Access, Handle};
use crate::seeds::{Located, Place, Presence};
use crate::status::{Failed, PETASOS_OK, Status};

/// Arguments or a reply, to be read in the order in which they were written. The strings, bytes and
/// handles that it yields are lent until it gets another message or is freed.
///
/// Once a read has failed, so does every later one, and petasos_reader_finish. So it is enough to
/// check that before the values are used.
pub struct Reader {
    message: Option<Undecoded>,
    rare: Option<Box<Rare>>,
    is_lent: bool,
}

/// What most messages lack: what has been lent, in places that do not move, and the first error.
#[derive(Default)]
struct Rare {
    strings: Vec<CString>,
    bytes: Vec<Vec<u8>>,
    handles: Vec<Arc<Handle>>,
    flaw: Option<Error>,
}

impl Reader {
    /// A handler's arguments.
    #[inline]
    pub(crate) fn lent(message: Undecoded) -> Self {
        Self { message: Some(message), rare: None, is_lent: true }
    }

    #[inline]
    pub(crate) fn load(&mut self, message: Undecoded) {
        self.message = Some(message);
    }

    #[inline]
    pub(crate) fn unload(&mut self) {
        self.message = None;
        if self.rare.is_some() {
            std::hint::cold_path();
            self.rare = None;
        }
    }

    /// The error of the first read that failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.rare.as_ref().and_then(|it| it.flaw.as_ref()).map_or(Ok(()), again)
    }

    #[inline]
    fn message(&mut self) -> Result<&mut Undecoded> {
        self.message
            .as_mut()
            .ok_or_else(|| invalid("the reader has no message; did its call fail?"))
    }

    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    #[cold]
    fn spoil(&mut self, flaw: &Error) {
        self.rare().flaw = Some(flaw.clone());
    }

    fn read_string(&mut self) -> Result<*const c_char> {
        let text = "a string has a zero byte in it; read it with petasos_read_bytes";
        let string = CString::new(self.message()?.read::<String>()?);
        let strings = &mut self.rare().strings;
        Ok(strings.push_mut(string.map_err(|_| Error::new(ErrorKind::Encoding, text))?).as_ptr())
    }

    #[inline]
    fn read_bytes(&mut self) -> Result<*const [u8]> {
        match self.message()?.read_with(Located)? {
            Place::InMessage(bytes) => Ok(bytes),
            Place::Copied(bytes) => Ok(self.rare().bytes.push_mut(bytes).as_slice()),
        }
    }

    /// Serde has no bytes without a length. Little-endian words are the same on the wire, and fewer.
    fn read_raw(&mut self, room: &mut [MaybeUninit<u8>]) -> Result<()> {
        let (message, (blocks, rest)) = (self.message()?, room.as_chunks_mut::<128>());
        for block in blocks {
            let words = message.read::<[u64; 16]>()?.map(u64::to_le_bytes);
            block.write_copy_of_slice(words.as_flattened());
        }
        rest.iter_mut().try_for_each(|byte| message.read().map(|it| _ = byte.write(it)))
    }

    fn read_len(&mut self) -> Result<usize> {
        let message = self.message()?;
        let (len, unread) = (message.read::<u64>()?, message.unread());
        usize::try_from(len).ok().filter(|len| *len <= unread).ok_or_else(|| {
            let text = format_args!("a list claims {len} elements, and {unread} bytes are left");
            Error::new(ErrorKind::Encoding, text)
        })
    }

    fn read_handle(&mut self, access: Access) -> Result<*const Handle> {
        let handle = Arc::new(Handle::read(self.message()?, access)?);
        Ok(Arc::as_ptr(self.rare().handles.push_mut(handle)))
    }
}

#[inline]
fn read(reader: Option<&mut Reader>, step: impl FnOnce(&mut Reader) -> Result<()>) -> Status {
    enter(|| {
        let reader = need(reader, "reader")?;
        reader.check()?;
        Ok(step(reader).inspect_err(|flaw| reader.spoil(flaw))?)
    })
}

/// Reads one value, which is `nothing` if that fails.
#[inline]
fn read_to<T>(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<T>>,
    nothing: T,
    step: impl FnOnce(&mut Reader) -> Result<T>,
) -> Status {
    let value = value.map(|value| value.write(nothing));
    read(reader, |it| {
        let value = need(value, "the place for the value")?;
        Ok(*value = step(it)?)
    })
}

#[inline]
fn read_plain<T: DeserializeOwned + Default>(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<T>>,
) -> Status {
    read_to(reader, value, T::default(), |it| it.message()?.read())
}

/// Makes a reader, for calls to put their replies in.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_reader_new(reader: Option<&mut MaybeUninit<*mut Reader>>) -> Status {
    make(reader, || Ok(Reader { message: None, rare: None, is_lent: false }))
}

/// Fails if any read has, or if bytes are left over: the two sides then disagree on the RPC's types.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_reader_finish(reader: Option<&mut Reader>) -> Status {
    read(reader, |it| it.message()?.finish())
}

/// Frees a reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_reader_free(reader: *mut Reader) -> Status {
    // SAFETY: the header's rule for objects.
    unsafe { free_unless_lent(reader, |it| it.is_lent) }
}

/// Reads a `bool`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_bool(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<bool>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads a `u8`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_u8(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<u8>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads a `u16`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_u16(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<u16>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads a `u32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_u32(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<u32>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads a `u64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_u64(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `i8`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_i8(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<i8>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `i16`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_i16(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<i16>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `i32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_i32(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<i32>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `i64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_i64(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<i64>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `f32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_f32(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<f32>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads an `f64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_f64(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<f64>>,
) -> Status {
    read_plain(reader, value)
}

/// Reads a `String`, which is "" on failure. One with a zero byte in it is an error: read such
/// strings as bytes.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_string(
    reader: Option<&mut Reader>,
    value: Option<&mut MaybeUninit<*const c_char>>,
) -> Status {
    read_to(reader, value, c"".as_ptr(), Reader::read_string)
}

/// Reads bytes with their length. They have no alignment.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_bytes(
    reader: Option<&mut Reader>,
    bytes: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    let len = len.map(|len| len.write(0));
    read_to(reader, bytes, null(), |it| {
        let (len, bytes) = (need(len, "len")?, it.read_bytes()?);
        *len = bytes.len();
        Ok(bytes.cast())
    })
}

/// Copies `len` bytes that were written without a length to `buffer`. On failure it may hold any of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_read_raw(
    reader: Option<&mut Reader>,
    buffer: *mut c_void,
    len: usize,
) -> Status {
    // SAFETY: the program says how large its buffer is.
    read(reader, |it| it.read_raw(unsafe { room(buffer, len) }?))
}

/// Reads the length of a list or a map. One above the number of bytes that are left is an error, so a
/// peer cannot make you allocate far more than it sent.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_len(
    reader: Option<&mut Reader>,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    read_to(reader, len, 0, Reader::read_len)
}

/// Reads whether an `Option` is `Some`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_option(
    reader: Option<&mut Reader>,
    is_some: Option<&mut MaybeUninit<bool>>,
) -> Status {
    read_to(reader, is_some, false, |it| it.message()?.read_with(Presence))
}

/// Reads which variant an enum has.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_variant(
    reader: Option<&mut Reader>,
    index: Option<&mut MaybeUninit<u32>>,
) -> Status {
    read_plain(reader, index)
}

/// Reads a handle, which must have exactly this access.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_handle(
    reader: Option<&mut Reader>,
    access: Access,
    handle: Option<&mut MaybeUninit<*const Handle>>,
) -> Status {
    read_to(reader, handle, null(), |it| it.read_handle(access))
}

/// Reads a `petasos::Error`. It becomes this thread's last error, and `status` gets its status.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_read_error(
    reader: Option<&mut Reader>,
    status: Option<&mut MaybeUninit<Status>>,
) -> Status {
    read_to(reader, status, PETASOS_OK, |it| Ok(Failed::from_handler(it.message()?.read()?).0))
}
