//! A range of host memory, with no claim on it.

use std::ptr::NonNull;

/// A pointer and a length. Whoever hands one out says how long it is valid, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: a span gives no access by itself; every use of the pointer is unsafe.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// The `len` bytes at `start`.
    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The bytes of `slice`, for reading only.
    pub fn of(slice: &[u8]) -> Self {
        Self::new(slice.as_ptr().cast_mut(), slice.len())
    }

    /// The bytes of `slice`, for reading and writing.
    pub fn of_mut(slice: &mut [u8]) -> Self {
        Self::new(slice.as_mut_ptr(), slice.len())
    }

    /// No bytes.
    pub fn empty() -> Self {
        Self::new(NonNull::dangling().as_ptr(), 0)
    }

    /// The first byte.
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, if they lie inside.
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len)
            .then(|| Self::new(self.start.wrapping_add(offset), len))
    }

    /// Where `inner` starts in this span, if all of it lies inside.
    pub fn offset_of(self, inner: Self) -> Option<usize> {
        let offset = inner.start.addr().checked_sub(self.start.addr())?;
        self.part(offset, inner.len).map(|_| offset)
    }

    /// The bytes, to read.
    ///
    /// # Safety
    ///
    /// They are valid, and nothing writes them, throughout `'a`.
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// The bytes, to write.
    ///
    /// # Safety
    ///
    /// They are valid for writing, and nothing else touches them, throughout `'a`.
    pub unsafe fn as_mut_slice<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
