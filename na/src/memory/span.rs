//! A range of host memory, with no claim on it.

/// A pointer and a length. Whoever hands one out says how long it is valid, and for what.
///
/// A span may outlive its memory, so every function that reads, writes or lends one is `unsafe`.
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
    ///
    /// # Safety
    ///
    /// They lie in one allocation or mapping, or in the pages that it touches.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// The bytes of `slice`, for reading only.
    pub fn of(slice: &[u8]) -> Self {
        Self { start: slice.as_ptr().cast_mut(), len: slice.len() }
    }

    /// The bytes of `slice`, for reading and writing.
    pub fn of_mut(slice: &mut [u8]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len() }
    }

    /// No bytes.
    pub fn empty() -> Self {
        Self::of_mut(&mut [])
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
            .then(|| Self { start: self.start.wrapping_add(offset), len })
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    pub fn split(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len);
        (Self { len, ..self }, Self { start: self.start.wrapping_add(len), len: self.len - len })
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
