//! The types that can be one side of a transfer.

use std::sync::Arc;

use petasos_na::Result;
use petasos_na::provider::Span;
use smallvec::{SmallVec, smallvec};

use super::strided::Strided;
use super::{Backing, Device, DeviceMemory, FileRange, MemoryKind};

/// Memory that can be exposed for reading, or pushed.
///
/// That is anything that owns bytes, such as `Vec<u8>`, `Arc<[u8]>`, `&'static [u8]` or a
/// [`PoolBuf`](crate::PoolBuf); [`Segments`] of those; an [`Array`](super::Array) of numbers; a
/// [`FileRange`]; a [`Device`]; or [`Foreign`](super::Foreign) memory.
pub trait Readable: Send + Sync + Sized + 'static + sealed::Readable {}

/// Memory that can be exposed for writing, or pulled into.
///
/// That is anything that owns bytes and can change them, such as `Vec<u8>` or a
/// [`PoolBuf`](crate::PoolBuf); [`Segments`] of those; an [`Array`](super::Array) of numbers; a
/// [`FileRange`]; a [`Device`]; or [`Foreign`](super::Foreign) memory.
pub trait Writable: Send + Sized + 'static + sealed::Writable {}

impl<B: Send + Sync + 'static + sealed::Readable> Readable for B {}
impl<B: Send + 'static + sealed::Writable> Writable for B {}

/// Copies `bytes` to the start of `buffer`, if that is one piece and long enough. Returns whether it did.
#[inline]
pub fn fill<B: Writable>(buffer: &mut B, bytes: &[u8]) -> bool {
    let start = buffer.as_one_piece().and_then(|piece| piece.get_mut(..bytes.len()));
    start.map(|start| start.copy_from_slice(bytes)).is_some()
}

/// Several buffers that act as one, end to end. Some may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segments<B>(Vec<B>);

impl<B> Segments<B> {
    /// The concatenation of `buffers`.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> Self {
        Self(buffers.into_iter().collect())
    }

    /// The buffers.
    pub fn as_slice(&self) -> &[B] {
        &self.0
    }

    /// Gives the buffers back.
    pub fn into_inner(self) -> Vec<B> {
        self.0
    }
}

impl<B> FromIterator<B> for Segments<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        Self::new(buffers)
    }
}

impl<B> IntoIterator for Segments<B> {
    type Item = B;
    type IntoIter = std::vec::IntoIter<B>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// Where a buffer's bytes are.
#[expect(missing_debug_implementations, reason = "only the sealed traits name it")]
pub enum Layout<B> {
    /// Valid for as long as the borrow that they came from could have lasted. The number is
    /// the size of an element.
    Host(SmallVec<[Span; 1]>, usize),
    /// The same with a shape, unless that does not fit.
    Strided(Result<Arc<Strided>>, usize),
    /// Only types that are `Sync` have this layout.
    Staged { kind: MemoryKind, len: u64, backing: fn(&B) -> &dyn Backing },
}

pub(crate) mod sealed {
    pub trait Readable: Sized {
        fn layout(&self) -> super::Layout<Self>;
    }

    pub trait Writable: Sized {
        fn layout_mut(&mut self) -> super::Layout<Self>;

        /// Its bytes, if they lie in one piece.
        fn as_one_piece(&mut self) -> Option<&mut [u8]> {
            None
        }
    }
}

impl<B: AsRef<[u8]>> sealed::Readable for B {
    fn layout(&self) -> Layout<Self> {
        Layout::Host(smallvec![Span::of(self.as_ref())], 1)
    }
}

impl<B: AsMut<[u8]>> sealed::Writable for B {
    fn layout_mut(&mut self) -> Layout<Self> {
        Layout::Host(smallvec![Span::of_mut(self.as_mut())], 1)
    }

    #[inline]
    fn as_one_piece(&mut self) -> Option<&mut [u8]> {
        Some(self.as_mut())
    }
}

impl<B: AsRef<[u8]>> sealed::Readable for Segments<B> {
    fn layout(&self) -> Layout<Self> {
        Layout::Host(self.0.iter().map(|buffer| Span::of(buffer.as_ref())).collect(), 1)
    }
}

impl<B: AsMut<[u8]>> sealed::Writable for Segments<B> {
    fn layout_mut(&mut self) -> Layout<Self> {
        Layout::Host(self.0.iter_mut().map(|buffer| Span::of_mut(buffer.as_mut())).collect(), 1)
    }
}

impl sealed::Readable for FileRange {
    fn layout(&self) -> Layout<Self> {
        Layout::Staged { kind: MemoryKind::File, len: self.len(), backing: |file| &file.0 }
    }
}

impl sealed::Writable for FileRange {
    fn layout_mut(&mut self) -> Layout<Self> {
        sealed::Readable::layout(self)
    }
}

impl<D: DeviceMemory> sealed::Readable for Device<D> {
    fn layout(&self) -> Layout<Self> {
        let len = self.get_ref().size();
        Layout::Staged { kind: MemoryKind::Device, len, backing: |device| &device.0 }
    }
}

impl<D: DeviceMemory> sealed::Writable for Device<D> {
    fn layout_mut(&mut self) -> Layout<Self> {
        sealed::Readable::layout(self)
    }
}
