//! The memory that messages are built in and received into.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use petasos_na::copy;
use petasos_na::provider::Span;

use super::ofi::{Local, Region};

/// Room for one message. It is no `Vec`, since the fabric uses it while the value moves.
pub(super) struct Buffer {
    /// Where the provider needs local memory registered.
    pub region: Option<Region>,
    start: NonNull<u8>,
    layout: Layout,
    len: usize,
}

// SAFETY: it owns its memory.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Its pages are committed as they are first used, unless it is registered.
    pub fn new(capacity: usize) -> Option<Self> {
        let layout = Layout::from_size_align(capacity.max(1), 4096).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        Some(Self { region: None, start, layout, len: 0 })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends what fits of `bytes` below `limit`, and returns the rest.
    #[inline]
    pub fn append<'a>(&mut self, bytes: &'a [u8], limit: usize) -> &'a [u8] {
        let room = limit.min(self.layout.size()).saturating_sub(self.len);
        let (fits, rest) = bytes.split_at(bytes.len().min(room));
        // SAFETY: that much room follows `len`, and `bytes` cannot borrow from it.
        unsafe { copy::raw(fits.as_ptr(), self.start.add(self.len).as_ptr(), fits.len()) };
        self.len += fits.len();
        rest
    }

    /// # Safety
    ///
    /// The fabric has written `len` bytes, if that many fit, and is done with the buffer.
    #[inline]
    pub unsafe fn set_received(&mut self, len: usize) {
        self.len = if len <= self.layout.size() { len } else { 0 };
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: these bytes were written. While the fabric holds the buffer, `Contexts` does too.
        unsafe { self.filled().span.as_mut_slice() }
    }

    /// What has been appended, to send.
    #[inline]
    pub fn filled(&self) -> Local<'_> {
        Local { span: self.whole().span.split(self.len).0, ..self.whole() }
    }

    /// All of it, to register or to receive into.
    #[inline]
    pub fn whole(&self) -> Local<'_> {
        // SAFETY: that is its allocation.
        let span = unsafe { Span::new(self.start.as_ptr(), self.layout.size()) };
        Local { span, region: self.region.as_ref() }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// The send buffers of all connections.
///
/// A connection that holds none may always have what one frame needs, newly made if need be, so
/// stalled peers cannot starve it. It gets more only while few are out.
pub(super) struct Pool {
    pub spare: Vec<Buffer>,
    lent: usize,
    /// How many may be out before connections get no more than they need.
    plenty: usize,
    /// How many connections there are. A buffer is kept for each, since a new one may have to be
    /// registered.
    pub connections: usize,
}

impl Pool {
    pub fn new(plenty: usize) -> Self {
        Self { spare: Vec::new(), lent: 0, plenty, connections: 0 }
    }

    #[inline]
    pub fn is_scarce(&self) -> bool {
        self.lent >= self.plenty
    }

    pub fn is_idle(&self) -> bool {
        self.lent == 0
    }

    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.spare.pop().inspect(|_| self.lent += 1)
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Buffer) {
        self.lent -= 1;
        // What a crowd of connections needed beyond this is unlocked and freed again.
        if self.lent + self.spare.len() < 3 * self.plenty + self.connections {
            buffer.clear();
            self.spare.push(buffer);
        }
    }
}
