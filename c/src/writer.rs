//! The cursor that writes arguments and replies.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use petasos::{Error, ErrorKind, Result};
use serde::ser::{Error as _, Serialize, SerializeTuple, Serializer};

use crate::boundary::{again, array, enter, free_unless_lent, invalid, make, need, text};
use crate::handle::Handle;
use crate::status::{Moment, PETASOS_OK, Status};

/// Arguments or a reply, value after value, in the order of the Rust type's fields. It keeps copies.
///
/// Once a write has failed, so does every later one, and any call or reply that takes the writer.
/// So it is enough to check that.
pub struct Writer {
    /// They keep their types until they are sent. Only then is the peer's encoding known, and only then
    /// can a handle bring its data or its grant.
    values: Vec<Value>,
    /// The contents of those that have a length, end to end.
    bytes: Vec<u8>,
    rare: Option<Box<Rare>>,
    is_lent: bool,
}

/// What most messages lack.
#[derive(Clone, Default)]
struct Rare {
    handles: Vec<Handle>,
    errors: Vec<Error>,
    flaw: Option<Error>,
}

#[derive(Clone, Copy)]
enum Value {
    Bool(bool),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    F32(f32),
    F64(f64),
    /// Whether it is `Some`.
    Option(bool),
    /// These three have a length.
    Text(usize),
    Bytes(usize),
    Raw(usize),
    /// These two have an index in `Rare`.
    Handle(usize),
    Error(usize),
}

static NOTHING_RARE: Rare = Rare { handles: Vec::new(), errors: Vec::new(), flaw: None };

impl Value {
    /// In Mercury's layout an `Option` is a pointer, with no tag. So it is encoded together with these.
    fn may_be_null(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Bytes(_) | Self::Handle(_))
    }
}

impl Writer {
    pub(crate) const fn new() -> Self {
        Self { values: Vec::new(), bytes: Vec::new(), rare: None, is_lent: false }
    }

    pub(crate) fn lent() -> Self {
        Self { is_lent: true, ..Self::new() }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.values.clear();
        self.bytes.clear();
        if self.rare.is_some() {
            std::hint::cold_path();
            self.rare = None;
        }
    }

    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.values.clone_from(&other.values);
        self.bytes.clone_from(&other.bytes);
        self.rare.clone_from(&other.rare);
    }

    /// The bytes of room that it keeps.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.values.capacity() * size_of::<Value>() + self.bytes.capacity()
    }

    /// The error of the first write that failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.rare.as_ref().and_then(|it| it.flaw.as_ref()).map_or(Ok(()), again)
    }

    #[inline]
    fn push(&mut self, value: Value) -> Result<()> {
        reserve(&mut self.values, 1)?;
        Ok(self.values.push(value))
    }

    #[inline]
    fn push_bytes(&mut self, kind: fn(usize) -> Value, bytes: &[u8]) -> Result<()> {
        reserve(&mut self.bytes, bytes.len())?;
        self.bytes.extend_from_slice(bytes);
        self.push(kind(bytes.len()))
    }

    fn push_rare<T>(
        &mut self,
        kind: fn(usize) -> Value,
        list: fn(&mut Rare) -> &mut Vec<T>,
        value: T,
    ) -> Result<()> {
        let list = list(self.rare.get_or_insert_default());
        let index = list.len();
        list.push(value);
        self.push(kind(index))
    }

    #[cold]
    fn spoil(&mut self, flaw: &Error) {
        self.rare.get_or_insert_default().flaw = Some(flaw.clone());
    }
}

#[inline]
fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let text = "cannot make the message longer; the process or the host is out of memory";
    list.try_reserve(more).map_err(|_| Error::new(ErrorKind::Exhausted, text))
}

impl Serialize for Writer {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut all, mut bytes) =
            (serializer.serialize_tuple(self.values.len())?, &self.bytes[..]);
        let mut take = |len| bytes.split_off(..len).unwrap_or_default();
        let (rare, mut is_optional) = (self.rare.as_deref().unwrap_or(&NOTHING_RARE), false);
        for (index, value) in self.values.iter().enumerate() {
            let is_some = std::mem::take(&mut is_optional);
            match *value {
                Value::Bool(it) => all.serialize_element(&it),
                Value::U8(it) => all.serialize_element(&it),
                Value::U16(it) => all.serialize_element(&it),
                Value::U32(it) => all.serialize_element(&it),
                Value::U64(it) => all.serialize_element(&it),
                Value::I8(it) => all.serialize_element(&it),
                Value::I16(it) => all.serialize_element(&it),
                Value::I32(it) => all.serialize_element(&it),
                Value::I64(it) => all.serialize_element(&it),
                Value::F32(it) => all.serialize_element(&it),
                Value::F64(it) => all.serialize_element(&it),
                Value::Option(true)
                    if self.values.get(index + 1).is_some_and(Value::may_be_null) =>
                {
                    is_optional = true;
                    all.serialize_element(&())
                }
                Value::Option(it) => all.serialize_element(&it.then_some(())),
                Value::Text(len) => {
                    let text = str::from_utf8(take(len)).map_err(S::Error::custom)?;
                    add(&mut all, is_some, text)
                }
                Value::Bytes(len) => add(&mut all, is_some, &Counted(take(len))),
                Value::Raw(len) => all.serialize_element(&Raw(take(len))),
                Value::Handle(index) => add(&mut all, is_some, &rare.handles[index]),
                Value::Error(index) => all.serialize_element(&rare.errors[index]),
            }?;
        }
        all.end()
    }
}

#[inline]
fn add<S: SerializeTuple>(
    all: &mut S,
    is_some: bool,
    value: &(impl Serialize + ?Sized),
) -> Result<(), S::Error> {
    if is_some { all.serialize_element(&Some(value)) } else { all.serialize_element(value) }
}

struct Counted<'a>(&'a [u8]);

impl Serialize for Counted<'_> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// Serde has no bytes without a length. Little-endian words are the same on the wire, and fewer.
struct Raw<'a>(&'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (words, rest) = self.0.as_chunks();
        let mut all = serializer.serialize_tuple(words.len() + rest.len())?;
        words.iter().try_for_each(|word| all.serialize_element(&u64::from_le_bytes(*word)))?;
        rest.iter().try_for_each(|byte| all.serialize_element(byte))?;
        all.end()
    }
}

#[inline]
fn write(writer: Option<&mut Writer>, step: impl FnOnce(&mut Writer) -> Result<()>) -> Status {
    enter(|| {
        let writer = need(writer, "writer")?;
        writer.check()?;
        Ok(step(writer).inspect_err(|flaw| writer.spoil(flaw))?)
    })
}

/// Makes an empty writer.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_writer_new(writer: Option<&mut MaybeUninit<*mut Writer>>) -> Status {
    make(writer, || Ok(Writer::new()))
}

/// Empties a writer, and forgets its error. It keeps its room for the next message.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_writer_clear(writer: Option<&mut Writer>) -> Status {
    enter(|| Ok(need(writer, "writer")?.clear()))
}

/// Frees a writer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_writer_free(writer: *mut Writer) -> Status {
    // SAFETY: the header's rule for objects.
    unsafe { free_unless_lent(writer, |it| it.is_lent) }
}

/// Appends a `bool`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_bool(writer: Option<&mut Writer>, value: bool) -> Status {
    write(writer, |it| it.push(Value::Bool(value)))
}

/// Appends a `u8`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_u8(writer: Option<&mut Writer>, value: u8) -> Status {
    write(writer, |it| it.push(Value::U8(value)))
}

/// Appends a `u16`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_u16(writer: Option<&mut Writer>, value: u16) -> Status {
    write(writer, |it| it.push(Value::U16(value)))
}

/// Appends a `u32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_u32(writer: Option<&mut Writer>, value: u32) -> Status {
    write(writer, |it| it.push(Value::U32(value)))
}

/// Appends a `u64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_u64(writer: Option<&mut Writer>, value: u64) -> Status {
    write(writer, |it| it.push(Value::U64(value)))
}

/// Appends an `i8`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_i8(writer: Option<&mut Writer>, value: i8) -> Status {
    write(writer, |it| it.push(Value::I8(value)))
}

/// Appends an `i16`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_i16(writer: Option<&mut Writer>, value: i16) -> Status {
    write(writer, |it| it.push(Value::I16(value)))
}

/// Appends an `i32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_i32(writer: Option<&mut Writer>, value: i32) -> Status {
    write(writer, |it| it.push(Value::I32(value)))
}

/// Appends an `i64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_i64(writer: Option<&mut Writer>, value: i64) -> Status {
    write(writer, |it| it.push(Value::I64(value)))
}

/// Appends an `f32`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_f32(writer: Option<&mut Writer>, value: f32) -> Status {
    write(writer, |it| it.push(Value::F32(value)))
}

/// Appends an `f64`.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_f64(writer: Option<&mut Writer>, value: f64) -> Status {
    write(writer, |it| it.push(Value::F64(value)))
}

/// Appends a `String`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_write_string(
    writer: Option<&mut Writer>,
    value: *const c_char,
) -> Status {
    // SAFETY: the header's rule for text.
    write(writer, |it| it.push_bytes(Value::Text, unsafe { text(value, "the string") }?.as_bytes()))
}

/// Appends bytes with their length: a `Bytes` or a `Vec<u8>`. If there are none, `bytes` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_write_bytes(
    writer: Option<&mut Writer>,
    bytes: *const c_void,
    len: usize,
) -> Status {
    // SAFETY: the program says how many there are.
    write(writer, |it| it.push_bytes(Value::Bytes, unsafe { array(bytes.cast(), len, "bytes") }?))
}

/// Appends bytes without their length: a `[u8; len]`, or on a little-endian host an array of numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_write_raw(
    writer: Option<&mut Writer>,
    bytes: *const c_void,
    len: usize,
) -> Status {
    // SAFETY: the program says how many there are.
    write(writer, |it| it.push_bytes(Value::Raw, unsafe { array(bytes.cast(), len, "bytes") }?))
}

/// Begins a list or a map. Its `len` elements, or keys and values in turn, are to follow.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_len(writer: Option<&mut Writer>, len: usize) -> Status {
    write(writer, |it| it.push(Value::U64(len as u64)))
}

/// Begins an `Option`. If it is `Some`, its value is to follow.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_option(writer: Option<&mut Writer>, is_some: bool) -> Status {
    write(writer, |it| it.push(Value::Option(is_some)))
}

/// Begins an enum, whose variants count from 0. That variant's fields are to follow.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_variant(writer: Option<&mut Writer>, index: u32) -> Status {
    write(writer, |it| it.push(Value::U32(index)))
}

/// Appends a `RemoteRead`, a `RemoteWrite` or a `RemoteReadWrite`, as the handle's access says.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_handle(
    writer: Option<&mut Writer>,
    handle: Option<&Handle>,
) -> Status {
    write(writer, |it| {
        it.push_rare(Value::Handle, |it| &mut it.handles, need(handle, "handle")?.clone())
    })
}

/// Appends a `petasos::Error` with this status. It has the text of this thread's last error, if that
/// has the same status.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_write_error(writer: Option<&mut Writer>, status: Status) -> Status {
    write(writer, |it| match status {
        PETASOS_OK => Err(invalid("PETASOS_OK is not an error")),
        _ => it.push_rare(Value::Error, |it| &mut it.errors, Moment::START.error_for(status)),
    })
}
