//! The memory of a pool: its own buffers, and stand-ins from the heap once those are all lent.

use std::sync::Arc;

use petasos_na::provider::{Arena, Span};
use petasos_na::{Result, out_of_memory};

/// Buffers start on cache lines of their own.
pub(super) const ALIGNMENT: usize = 64;

pub(super) struct Shelf {
    arena: Arc<Arena>,
    count: usize,
    size: usize,
    #[expect(clippy::vec_box, reason = "each is lent again as it is")]
    free: Vec<Box<Lease>>,
    /// How many buffers have ever been lent. The others are in no list.
    touched: usize,
    /// How many more stand-ins there may be.
    spare: usize,
}

/// A buffer that is off the shelf. Whoever has it keeps the arena.
pub(super) struct Lease {
    bytes: Bytes,
    pub len: usize,
    pub holder: Option<u64>,
}

enum Bytes {
    Own(Span),
    StandIn(Box<[u8]>),
}

impl Shelf {
    pub fn new(arena: Arc<Arena>, count: usize, size: usize, spare: usize) -> Self {
        Self { arena, count, size, free: Vec::new(), touched: 0, spare }
    }

    /// How many of its own buffers it has.
    pub fn available(&self) -> usize {
        self.count - self.touched + self.free.len()
    }

    /// Whether it has neither one of those nor a stand-in.
    pub fn is_bare(&self) -> bool {
        self.available() + self.spare == 0
    }

    #[inline]
    pub fn take(&mut self, holder: Option<u64>) -> Result<Box<Lease>> {
        let mut lease = self.free.pop().map_or_else(|| self.take_new(), Ok)?;
        (lease.len, lease.holder) = (self.size, holder);
        Ok(lease)
    }

    /// A buffer that has never been lent, or else a stand-in.
    #[cold]
    fn take_new(&mut self) -> Result<Box<Lease>> {
        let own =
            self.arena.span().part(self.touched * self.size.next_multiple_of(ALIGNMENT), self.size);
        let bytes = if let Some(span) = own.filter(|_| self.touched < self.count) {
            self.touched += 1;
            Bytes::Own(span)
        } else {
            let mut bytes = Vec::new();
            let room = self.spare > 0 && bytes.try_reserve_exact(self.size).is_ok();
            room.then(|| bytes.resize(self.size, 0)).ok_or_else(|| out_of_memory(self.size))?;
            self.spare -= 1;
            Bytes::StandIn(bytes.into())
        };
        Ok(Box::new(Lease { bytes, len: self.size, holder: None }))
    }

    #[inline]
    pub fn put_back(&mut self, lease: Box<Lease>) {
        match lease.bytes {
            Bytes::Own(_) => self.free.push(lease),
            Bytes::StandIn(_) => self.spare += 1,
        }
    }
}

impl Lease {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.bytes {
            // SAFETY: the span is this lease's alone, and its holder keeps it mapped. Peers only read.
            Bytes::Own(span) => unsafe { &span.as_slice()[..self.len] },
            Bytes::StandIn(bytes) => &bytes[..self.len],
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.bytes {
            // SAFETY: as in `bytes`.
            Bytes::Own(span) => unsafe { &mut span.as_mut_slice()[..self.len] },
            Bytes::StandIn(bytes) => &mut bytes[..self.len],
        }
    }
}
