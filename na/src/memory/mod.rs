//! Memory that transfers touch: segments of the heap, storage that must be staged, and words.

mod arena;
mod span;
mod words;

use std::sync::Arc;
use std::{fmt, io};

use smallvec::SmallVec;

pub use self::arena::{Arena, Mapping};
pub use self::span::Span;
pub use self::words::{AtomicOp, Words};

/// Storage that the CPU cannot address, such as a file. It is called outside the engine's lock.
pub trait Backing: Send + Sync {
    /// Fills `into` from `offset`.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Stores `from` at `offset`.
    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()>;
}

/// Memory in the engine's care. Dropping it lets go of whatever owns the bytes.
pub struct Memory {
    storage: Storage,
    len: u64,
    writable: bool,
}

enum Storage {
    Host {
        /// Each with its offset in the whole. None is empty.
        segments: SmallVec<[(u64, Span); 1]>,
        /// `None` for borrowed memory.
        owner: Option<Arc<dyn Send + Sync>>,
    },
    Staged(Arc<dyn Backing>),
    Words(Words),
}

impl Memory {
    /// The concatenation of `spans`, kept alive by `owner`, or borrowed if there is none.
    ///
    /// # Safety
    ///
    /// Until the result is dropped, the spans stay valid and nothing else writes them. If
    /// `writable`, they are valid for writing and nothing else reads them either.
    pub unsafe fn host(
        spans: impl IntoIterator<Item = Span>,
        writable: bool,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        let (mut segments, mut len) = (SmallVec::new(), 0);
        for span in spans.into_iter().filter(|span| !span.is_empty()) {
            segments.push((len, span));
            len += span.len() as u64;
        }
        Self { storage: Storage::Host { segments, owner }, len, writable }
    }

    /// The first `len` bytes of `backing`.
    pub fn staged(backing: Arc<dyn Backing>, len: u64, writable: bool) -> Self {
        Self { storage: Storage::Staged(backing), len, writable }
    }

    /// Words that only atomics can reach.
    pub fn words(words: Words) -> Self {
        Self { len: words.size(), storage: Storage::Words(words), writable: true }
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The storage, if its bytes must be staged.
    pub fn backing(&self) -> Option<&Arc<dyn Backing>> {
        match &self.storage {
            Storage::Staged(backing) => Some(backing),
            _ => None,
        }
    }

    /// Copies `bytes` to `offset` of writable host memory. What does not fit is left out.
    pub fn write(&mut self, mut offset: u64, mut bytes: &[u8]) {
        while let Some(target) = self.run_mut(offset, bytes.len()).filter(|run| !run.is_empty()) {
            let (now, later) = bytes.split_at(target.len());
            crate::copy::fill(target, now);
            (offset, bytes) = (offset + now.len() as u64, later);
        }
    }

    /// A copy of the bytes, if they are in host memory.
    pub fn copy(&self) -> Option<Arc<[u8]>> {
        let Storage::Host { segments, .. } = &self.storage else { return None };
        let runs = segments.iter().filter_map(|(offset, span)| self.run(*offset, span.len()));
        Some(match runs.collect::<SmallVec<[_; 1]>>()[..] {
            [only] => only.into(),
            ref several => several.concat().into(),
        })
    }

    /// Keeps the owner of the bytes alive for ever.
    pub(crate) fn leak(&self) {
        if let Storage::Host { owner, .. } = &self.storage {
            std::mem::forget(owner.clone());
        }
    }

    /// The host memory that it takes up. Staged storage takes none, and may be of any length.
    pub(crate) fn host_len(&self) -> u64 {
        if self.backing().is_some() { 0 } else { self.len }
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.storage, Storage::Host { owner: None, .. })
    }

    pub(crate) fn as_words(&self) -> Option<&Words> {
        match &self.storage {
            Storage::Words(words) => Some(words),
            _ => None,
        }
    }

    /// The segment that holds `offset`, and its part from there on, of at most `limit` bytes.
    pub(crate) fn locate(&self, offset: u64, limit: usize) -> Option<(Span, Span)> {
        let Storage::Host { segments, .. } = &self.storage else { return None };
        let index = segments.partition_point(|(start, _)| *start <= offset).checked_sub(1)?;
        let (start, segment) = segments[index];
        let skip = usize::try_from(offset - start).ok().filter(|skip| *skip < segment.len())?;
        Some((segment, segment.part(skip, limit.min(segment.len() - skip))?))
    }

    /// The contiguous bytes at `offset`, up to `limit`.
    pub(crate) fn run(&self, offset: u64, limit: usize) -> Option<&[u8]> {
        // SAFETY: the promise made to `host` holds while `self` is borrowed.
        self.locate(offset, limit).map(|(_, span)| unsafe { span.as_slice() })
    }

    /// The same, to write.
    pub(crate) fn run_mut(&mut self, offset: u64, limit: usize) -> Option<&mut [u8]> {
        let (_, span) = self.locate(offset, limit).filter(|_| self.writable)?;
        // SAFETY: the promise made to `host` for writable memory holds while `self` is borrowed.
        Some(unsafe { span.as_mut_slice() })
    }

    /// The CRC-32 of a range of host memory.
    pub(crate) fn checksum(&self, mut offset: u64, mut len: usize) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        while let Some(run) = self.run(offset, len).filter(|run| !run.is_empty()) {
            hasher.update(run);
            (offset, len) = (offset + run.len() as u64, len - run.len());
        }
        hasher.finalize()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}
