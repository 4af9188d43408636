//! What each function does on its way in and out: null pointers, text, buffers, timeouts and panics.

use std::any::Any;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use petasos::{Error, ErrorKind, Operation, Result};

use crate::status::{Failed, PETASOS_OK, Status};

/// The timeout that a function has unless it is given one.
pub const PETASOS_DEFAULT_TIMEOUT: i64 = -1;

/// Runs the body of a function, and turns its error or its panic into a status.
#[inline(always)]
pub(crate) fn enter(body: impl FnOnce() -> Result<(), Failed>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => PETASOS_OK,
        Ok(Err(Failed(status))) => status,
        Err(panic) => panicked(&*panic),
    }
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let text = format_args!("a bug in Petasos: {}", text.unwrap_or("it panicked"));
    Failed::from(Error::other(text)).0
}

/// The same for a function with one result, which is `nothing` if it fails.
#[inline]
pub(crate) fn yield_to<T>(
    result: Option<&mut MaybeUninit<T>>,
    nothing: T,
    body: impl FnOnce() -> Result<T>,
) -> Status {
    enter(|| {
        let result = need(result, "the place for the result")?.write(nothing);
        Ok(*result = body()?)
    })
}

/// The same for a function that makes an object.
#[inline]
pub(crate) fn make<T>(
    result: Option<&mut MaybeUninit<*mut T>>,
    body: impl FnOnce() -> Result<T>,
) -> Status {
    yield_to(result, null_mut(), || Ok(Box::into_raw(Box::new(body()?))))
}

/// The same for one that frees it.
pub(crate) fn free<T>(object: Option<Box<T>>) -> Status {
    enter(|| Ok(drop(object)))
}

/// The same for a type whose objects may be lent, and are then not boxed.
///
/// # Safety
///
/// `object` is null, lent, or from [`make`].
pub(crate) unsafe fn free_unless_lent<T>(object: *mut T, is_lent: fn(&T) -> bool) -> Status {
    // SAFETY: the caller's promise.
    if unsafe { object.as_ref() }.is_some_and(is_lent) {
        return Failed::from(invalid("this object is only lent, and must not be freed")).0;
    }
    // SAFETY: the caller's promise, and it is not lent.
    free((!object.is_null()).then(|| unsafe { Box::from_raw(object) }))
}

#[cold]
pub(crate) fn invalid(text: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}

/// Fails as a cursor has before.
#[cold]
pub(crate) fn again(flaw: &Error) -> Result<()> {
    Err(flaw.clone())
}

#[inline]
pub(crate) fn need<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

#[cold]
fn null(name: &str) -> Error {
    invalid(format_args!("{name} is a null pointer"))
}

/// # Safety
///
/// `start` is null, or the start of bytes that end with a zero and stay as they are for `'a`.
unsafe fn terminated<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's promise.
    need((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), name)
}

/// # Safety
///
/// As for [`terminated`].
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { terminated(start, name) }?.to_str();
    text.map_err(|_| invalid(format_args!("{name} is not UTF-8")))
}

/// # Safety
///
/// As for [`terminated`].
pub(crate) unsafe fn file_name<'a>(start: *const c_char) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    Ok(OsStr::from_bytes(unsafe { terminated(start, "path") }?.to_bytes()).as_ref())
}

/// Where an array begins. An empty one may be null.
#[inline]
pub(crate) fn array_start<T>(start: *const T, len: usize, name: &str) -> Result<*const T> {
    match len {
        0 => Ok(std::ptr::dangling()),
        _ if start.is_null() => Err(null(name)),
        _ if len > isize::MAX as usize / size_of::<T>() => {
            Err(invalid(format_args!("{name} cannot have a length of {len}")))
        }
        _ => Ok(start),
    }
}

/// # Safety
///
/// `start` is null, or the first of `len` values that stay as they are for `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    array_start(start, len, name).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
}

/// # Safety
///
/// `start` is null, or the first of `len` bytes that nothing else uses for `'a`.
pub(crate) unsafe fn room<'a>(start: *mut c_void, len: usize) -> Result<&'a mut [MaybeUninit<u8>]> {
    let start = array_start(start.cast::<MaybeUninit<u8>>(), len, "buffer")?.cast_mut();
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
}

/// Copies `text` and a zero to `room`, and says how many bytes that takes. Too little room is left empty.
pub(crate) fn copy_text(
    text: &str,
    room: &mut [MaybeUninit<u8>],
    needed: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    let (len, size) = (text.len() + 1, room.len());
    needed.map(|needed| needed.write(len));
    let fitting = if len <= size { text } else { "" };
    room.iter_mut().zip(fitting.bytes().chain([0])).for_each(|(to, byte)| _ = to.write(byte));
    if len > size {
        let text = format_args!("the buffer has {size} bytes, and the text needs {len}");
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(())
}

/// A timeout, unless it is the default.
#[inline]
pub(crate) fn duration(timeout_ms: i64) -> Option<Duration> {
    (timeout_ms > PETASOS_DEFAULT_TIMEOUT).then(|| Duration::from_millis(timeout_ms as u64))
}

#[inline]
pub(crate) fn limited<T, E: From<Error>>(
    operation: Operation<T, E>,
    timeout_ms: i64,
) -> Operation<T, E> {
    match duration(timeout_ms) {
        Some(timeout) => operation.timeout(timeout),
        None => operation,
    }
}
