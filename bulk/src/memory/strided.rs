//! Host memory that has a shape: finding its bytes, and packing and unpacking them.

use std::sync::Arc;

use petasos_na::provider::Span;
use petasos_na::{Error, ErrorKind, Result};

use super::shape::{Pattern, Shape};

/// The runs that a shape picks. Nothing here touches the bytes between them.
#[derive(Debug)]
pub struct Strided {
    /// From the lowest byte of any run to the highest.
    span: Span,
    pattern: Pattern,
    pub(super) shape: Shape,
}

impl Strided {
    /// What `shape` picks of the elements of this size in `array`.
    pub(super) fn within(array: Span, element: usize, shape: &Shape) -> Result<Arc<Self>> {
        let pattern = shape.pattern_in(array.len() / element.max(1), element)?;
        // SAFETY: the pattern was checked to lie in the array.
        Ok(unsafe { Self::new(array.as_ptr(), pattern, shape) })
    }

    /// # Safety
    ///
    /// Counted from `origin`, the bounds of `pattern` lie in one allocation.
    pub(super) unsafe fn new(origin: *mut u8, pattern: Pattern, shape: &Shape) -> Arc<Self> {
        let lowest = origin.wrapping_offset(pattern.bounds.start);
        // SAFETY: the caller's promise.
        let span = unsafe { Span::new(lowest, pattern.bounds.len()) };
        Arc::new(Self { span, pattern, shape: shape.clone() })
    }

    /// Two writes to the same bytes would race.
    pub(super) fn check_writable(&self) -> Result<()> {
        if self.pattern.is_nested() {
            return Ok(());
        }
        let text = format!("{} may overlap itself, so it can only be read", self.shape);
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    /// The number of bytes when they are packed.
    pub(super) fn len(&self) -> usize {
        self.pattern.len
    }

    /// How much memory they take up, at most.
    pub(super) fn footprint(&self) -> usize {
        self.len().min(self.span.len())
    }

    pub(super) fn run_len(&self) -> usize {
        self.pattern.run
    }

    /// The run that holds the packed byte at `offset`, and where in it that is.
    pub(super) fn locate(&self, offset: usize) -> Option<(Span, usize)> {
        let Pattern { run, len, ref bounds, .. } = self.pattern;
        let start = (offset < len).then(|| self.pattern.position(offset / run) - bounds.start)?;
        Some((self.span.part(start as usize, run)?, offset % run))
    }

    /// Copies the packed bytes from `offset` on into `packed` if `PACK`, and else out of it, until
    /// either ends.
    ///
    /// # Safety
    ///
    /// The source is valid for reading and the target for writing, and they do not overlap.
    pub(super) unsafe fn copy<const PACK: bool>(&self, mut offset: usize, mut packed: Span) {
        let (run, (count, stride)) = (self.pattern.run, self.pattern.axes[0]);
        while !packed.is_empty()
            && let Some((first, skip)) = self.locate(offset)
        {
            // The whole runs that are left along the fastest axis, or else a part of one.
            let (len, runs) = match packed.len() / run {
                room @ 1.. if skip == 0 => (run, room.min(count - offset / run % count)),
                _ => (packed.len().min(run - skip), 1),
            };
            let (ours, theirs) = (first.as_ptr().wrapping_add(skip), packed.as_ptr());
            // SAFETY: these are runs of the pattern, `packed` has room for them, and the caller's
            // promise. With a constant length, a copy is a few instructions and no call.
            unsafe {
                match len {
                    1 => copy_runs::<PACK>(ours, stride, theirs, runs, 1),
                    2 => copy_runs::<PACK>(ours, stride, theirs, runs, 2),
                    4 => copy_runs::<PACK>(ours, stride, theirs, runs, 4),
                    8 => copy_runs::<PACK>(ours, stride, theirs, runs, 8),
                    16 => copy_runs::<PACK>(ours, stride, theirs, runs, 16),
                    24 => copy_runs::<PACK>(ours, stride, theirs, runs, 24),
                    32 => copy_runs::<PACK>(ours, stride, theirs, runs, 32),
                    64 => copy_runs::<PACK>(ours, stride, theirs, runs, 64),
                    _ => copy_runs::<PACK>(ours, stride, theirs, runs, len),
                }
            }
            (offset, packed) = (offset + len * runs, packed.split(len * runs).1);
        }
    }
}

/// # Safety
///
/// As for [`Strided::copy`], of `runs` runs of `len` bytes.
#[inline(always)]
unsafe fn copy_runs<const PACK: bool>(
    mut strided: *mut u8,
    stride: isize,
    mut packed: *mut u8,
    runs: usize,
    len: usize,
) {
    for _ in 0..runs {
        let (from, to) = if PACK { (strided, packed) } else { (packed, strided) };
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, len) };
        (strided, packed) = (strided.wrapping_offset(stride), packed.wrapping_add(len));
    }
}
