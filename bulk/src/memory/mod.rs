//! Memory that transfers touch: segments of the heap, storage that must be staged, and words.

mod array;
mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
mod foreign;
mod held;
mod scope;
mod shape;
mod storage;
mod strided;
mod words;

use std::any::Any;
use std::sync::Arc;
use std::{fmt, io};

use petasos_na::provider::Span;
use petasos_na::{Error, ErrorKind, Result};
use smallvec::SmallVec;

pub use self::array::{Array, Elements, ElementsMut};
use self::buffer::Layout;
pub use self::buffer::{Readable, Segments, Writable, fill};
#[cfg(feature = "cuda")]
pub use self::cuda::CudaMemory;
pub use self::foreign::Foreign;
pub use self::held::{Frozen, for_reading, for_writing, take_back};
pub use self::scope::{Loans, scope};
pub use self::shape::Shape;
pub use self::storage::{Device, DeviceMemory, FileRange};
use self::strided::Strided;
pub use self::words::{AtomicOp, Word, Words};
use crate::handle::Handle;

/// Heap and pool memory are both `Host`: only the provider tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The CPU can address it.
    Host = 0,
    /// A range of a file.
    File = 1,
    /// Memory that only a driver can copy.
    Device = 2,
}

impl MemoryKind {
    /// A kind from a later release is at worst one that its owner has to stage.
    pub(crate) fn from_code(code: u8) -> Self {
        [Self::Host, Self::File].get(usize::from(code)).copied().unwrap_or(Self::Device)
    }
}

/// Storage that the CPU cannot address, such as a file. It is called outside the engine's lock.
pub trait Backing: Send + Sync {
    /// Fills `into` from `offset`.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Stores `from` at `offset`.
    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()>;
}

type Owner = Arc<dyn Any + Send + Sync>;

/// Memory in the engine's care. Dropping it lets go of whatever owns the bytes.
pub struct Memory {
    storage: Storage,
    len: u64,
    /// The size of what it is an array of.
    element: u64,
    writable: bool,
    /// What keeps the bytes alive; or, if they are borrowed, what keeps their scope from ending.
    owner: Option<Owner>,
    borrowed: bool,
    /// Whether it is a long message, whose bytes do not count as a transfer's.
    pub(crate) is_parcel: bool,
}

#[derive(Clone)]
enum Storage {
    /// Each segment with its offset in the whole. None is empty.
    Host(SmallVec<[(u64, Span); 1]>),
    Strided(Arc<Strided>),
    /// It has no bytes, and any use of it fails in this way.
    Flawed(Error),
    Staged(Arc<dyn Backing>, MemoryKind),
    Words(Words),
}

impl Memory {
    /// The host memory of `layout`.
    ///
    /// # Safety
    ///
    /// While `owner` is shared, those bytes stay valid and nothing else writes them. If `writable`,
    /// they are valid for writing and nothing else reads them either.
    #[inline]
    unsafe fn host<B>(layout: Layout<B>, writable: bool, owner: Owner) -> Box<Self> {
        let (storage, len, element) = match layout {
            Layout::Host(spans, element) => {
                let (mut segments, mut len) = (SmallVec::new(), 0);
                for span in spans.iter().filter(|span| !span.is_empty()) {
                    segments.push((len, *span));
                    len += span.len() as u64;
                }
                (Storage::Host(segments), len, element)
            }
            Layout::Strided(strided, element) => {
                match strided
                    .and_then(|it| if writable { it.check_writable().map(|()| it) } else { Ok(it) })
                {
                    Ok(strided) => {
                        (Storage::Strided(strided.clone()), strided.len() as u64, element)
                    }
                    Err(flaw) => (Storage::Flawed(flaw), 0, element),
                }
            }
            Layout::Staged { .. } => unreachable!("staged storage is not host memory"),
        };
        let mut memory = Self::new(storage, len, writable, Some(owner));
        memory.element = element as u64;
        memory
    }

    #[inline]
    fn new(storage: Storage, len: u64, writable: bool, owner: Option<Owner>) -> Box<Self> {
        let (element, borrowed, is_parcel) = (1, false, false);
        Box::new(Self { storage, len, element, writable, owner, borrowed, is_parcel })
    }

    /// An error if it was given a shape that it cannot have.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Storage::Flawed(flaw) = &self.storage { Err(flaw.clone()) } else { Ok(()) }
    }

    /// An error if it has a shape, and a pull of all of `handle` would not fill that exactly.
    #[inline]
    pub fn check_filled_by(&self, handle: &Handle) -> Result<()> {
        let (len, size) = (handle.size(), self.len);
        match &self.storage {
            Storage::Strided(it) if len != size => {
                let text = format!("the handle has {len} bytes, but {} has {size}", it.shape);
                Err(Error::new(ErrorKind::InvalidInput, text).context("pull failed"))
            }
            _ => Ok(()),
        }
    }

    /// The size of what it is an array of, or 1.
    #[inline]
    pub(crate) fn element(&self) -> u64 {
        self.element.max(1)
    }

    /// Words that only atomics can reach.
    pub fn words(words: Words) -> Box<Self> {
        let len = words.size();
        Self::new(Storage::Words(words), len, true, None)
    }

    /// The number of bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.len
    }

    /// What it is made of.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        if let Storage::Staged(_, kind) = self.storage { kind } else { MemoryKind::Host }
    }

    /// The storage, if its bytes must be staged.
    pub(crate) fn backing(&self) -> Option<&Arc<dyn Backing>> {
        match &self.storage {
            Storage::Staged(backing, _) => Some(backing),
            _ => None,
        }
    }

    /// Copies `bytes` to `offset` of writable host memory. What does not fit is left out.
    pub(crate) fn write(&mut self, mut offset: u64, mut bytes: &[u8]) {
        if let (Storage::Strided(strided), true) = (&self.storage, self.writable) {
            // SAFETY: the promise made to `host` for writable memory holds while `self` is borrowed.
            return unsafe { strided.copy::<false>(offset as usize, Span::of(bytes)) };
        }
        while let Some(target) = self.run_mut(offset, bytes.len()).filter(|run| !run.is_empty()) {
            let (now, later) = bytes.split_at(target.len());
            petasos_na::copy::fill(target, now);
            (offset, bytes) = (offset + now.len() as u64, later);
        }
    }

    /// Fills `into` from `offset` of host memory, as far as that reaches.
    pub(crate) fn read(&self, offset: u64, mut into: &mut [u8]) {
        if let Storage::Strided(strided) = &self.storage {
            // SAFETY: the promise made to `host` holds while `self` is borrowed.
            return unsafe { strided.copy::<true>(offset as usize, Span::of_mut(into)) };
        }
        for run in self.runs(offset, into.len()) {
            into.split_off_mut(..run.len()).into_iter().for_each(|it| it.copy_from_slice(run));
        }
    }

    /// A copy of the bytes, if they are in host memory.
    pub(crate) fn copy(&self) -> Option<Vec<u8>> {
        let first = self.run(0, usize::MAX)?;
        if first.len() as u64 == self.len {
            return Some(first.to_vec());
        }
        let mut bytes = vec![0; self.len as usize];
        self.read(0, &mut bytes);
        Some(bytes)
    }

    /// A second view of exposed memory, for another core.
    ///
    /// # Safety
    ///
    /// Only peers' fragments and atomics go through the views. They copy bytes and never act on
    /// them, so those that overlap a push leave or see a mix, as they do beside a one-sided write.
    pub(crate) unsafe fn mirror(&self) -> Box<Self> {
        Box::new(Self { storage: self.storage.clone(), owner: self.owner.clone(), ..*self })
    }

    /// Keeps the owner of the bytes alive for ever.
    pub(crate) fn leak(&self) {
        std::mem::forget(self.owner.clone());
    }

    /// The host memory that it takes up. Staged storage takes none, and may be of any length.
    pub(crate) fn host_len(&self) -> u64 {
        match &self.storage {
            Storage::Staged(..) => 0,
            Storage::Strided(strided) => strided.footprint() as u64,
            _ => self.len,
        }
    }

    /// How many pieces of host memory it has.
    pub(crate) fn segments(&self) -> usize {
        match &self.storage {
            Storage::Host(segments) => segments.len(),
            Storage::Strided(strided) => strided.len() / strided.run_len(),
            _ => 0,
        }
    }

    /// Whether it has a shape of several runs, each shorter than `len`.
    pub(crate) fn has_runs_under(&self, len: usize) -> bool {
        matches!(&self.storage, Storage::Strided(it) if it.run_len() < len.min(it.len()))
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    /// The words, if that is what it holds.
    pub fn as_words(&self) -> Option<&Words> {
        match &self.storage {
            Storage::Words(words) => Some(words),
            _ => None,
        }
    }

    /// The segment that holds `offset`, and its part from there on, of at most `limit` bytes.
    pub(crate) fn locate(&self, offset: u64, limit: usize) -> Option<(Span, Span)> {
        let (segment, skip) = match &self.storage {
            Storage::Host(segments) => {
                let index = segments.partition_point(|it| it.0 <= offset).checked_sub(1)?;
                let (start, segment) = segments[index];
                (segment, usize::try_from(offset - start).ok().filter(|it| *it < segment.len())?)
            }
            Storage::Strided(strided) => strided.locate(usize::try_from(offset).ok()?)?,
            _ => return None,
        };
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

    /// Shows `look` a range of host memory, part by part. Short runs are packed first, as finding each
    /// by itself would take far longer than copying it.
    pub(crate) fn visit(&self, offset: u64, len: usize, mut look: impl FnMut(&[u8])) {
        const PART: usize = 4096;
        if !matches!(&self.storage, Storage::Strided(it) if it.run_len() < PART) {
            return self.runs(offset, len).for_each(look);
        }
        let mut packed = [0; PART];
        for at in (0..len).step_by(PART) {
            let part = &mut packed[..PART.min(len - at)];
            self.read(offset + at as u64, part);
            look(part);
        }
    }

    /// The contiguous runs that make up a range of host memory.
    fn runs(&self, mut offset: u64, mut len: usize) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let run = self.run(offset, len).filter(|run| !run.is_empty())?;
            (offset, len) = (offset + run.len() as u64, len - run.len());
            Some(run)
        })
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}
