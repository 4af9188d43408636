//! Which elements of an array a transfer touches, and in what order.

use std::fmt;
use std::ops::Range;

use petasos_na::{Error, ErrorKind, Result};
use smallvec::SmallVec;

/// How many steps an axis has, and how far each goes.
pub(super) type Axes = SmallVec<[(usize, isize); 3]>;

/// A regular choice of an array's elements: a column, a face, a block, or any strided view.
///
/// They travel end to end with the last axis varying fastest, as in C. For Fortran's order, list the
/// axes in reverse.
///
/// ```
/// # use petasos_bulk::memory as petasos;
/// use petasos::Shape;
///
/// let interior = Shape::block([10, 12], [1..9, 1..11])?;
/// let column = Shape::strided(3, [(10, 12)]);
/// assert_eq!((interior.len(), column.len()), (80, 10));
/// # Ok::<(), petasos_na::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    start: usize,
    axes: Axes,
    /// The dimensions of the array that it is a block of, if it knows them.
    whole: SmallVec<[usize; 3]>,
}

/// A shape in bytes, as runs of equal length.
#[derive(Debug)]
pub(super) struct Pattern {
    /// Where the first run begins, and the bytes between which they all lie.
    pub first: isize,
    pub bounds: Range<isize>,
    /// The length of a run, which is not zero, and of all of them.
    pub run: usize,
    pub len: usize,
    /// The fastest first. There is at least one, and none is empty.
    pub axes: Axes,
}

impl Shape {
    /// From the element at `start`, a count and a stride for each axis. A stride is in elements, and
    /// may be negative or zero.
    pub fn strided(start: usize, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        Self { start, axes: axes.into_iter().collect(), whole: SmallVec::new() }
    }

    /// These ranges of an array that has these dimensions.
    pub fn block<const N: usize>(
        dimensions: [usize; N],
        ranges: [Range<usize>; N],
    ) -> Result<Self> {
        let (mut shape, mut stride) = (Self::strided(0, []), 1isize);
        for (&size, range) in dimensions.iter().zip(&ranges).rev() {
            let next = isize::try_from(size).ok().and_then(|size| size.checked_mul(stride));
            let Some(next) = next.filter(|_| range.start <= range.end && range.end <= size) else {
                let text = format!("{ranges:?} is not a block of an array of {dimensions:?}");
                return Err(Error::new(ErrorKind::OutOfRange, text));
            };
            shape.start = shape.start.saturating_add(range.start * stride as usize);
            shape.axes.insert(0, (range.len(), stride));
            stride = next;
        }
        Ok(Self { whole: dimensions.into_iter().collect(), ..shape })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.axes.iter().fold(1, |len, axis| len.saturating_mul(axis.0))
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What `Transfer::ranges` takes to move these elements of a handle to an array of `T`, to or
    /// from one piece of local memory. There is a range for each contiguous run, so where those are
    /// short it is far faster for the owner to expose the shape.
    pub fn ranges<T>(&self) -> Result<impl Iterator<Item = (Range<u64>, u64)> + use<T>> {
        let pattern = self.pattern(size_of::<T>())?;
        if pattern.bounds.start < 0 {
            let text = format!("{self} begins before the start of its array");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        Ok((0..pattern.len / pattern.run).map(move |index| {
            let (start, run) = (pattern.position(index) as u64, pattern.run as u64);
            (start..start + run, index as u64 * run)
        }))
    }

    /// Its pattern, if it suits an array of `count` elements of this size.
    pub(super) fn pattern_in(&self, count: usize, element: usize) -> Result<Pattern> {
        let pattern = self.pattern(element)?;
        let whole = self.whole.iter().fold(1usize, |all, size| all.saturating_mul(*size));
        let Range { start, end } = pattern.bounds;
        if start < 0 || end as usize > count * element || !self.whole.is_empty() && whole != count {
            let text = format!("{self} does not fit a buffer of {count} elements");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        Ok(pattern)
    }

    /// Its pattern for elements of this size, with the axes merged that can be.
    pub(super) fn pattern(&self, element: usize) -> Result<Pattern> {
        let (run, axes) = (element.max(1), Axes::new());
        let mut pattern = Pattern { first: 0, bounds: 0..0, run, len: 0, axes };
        if !self.is_empty() && element > 0 {
            self.trace(element as isize, &mut pattern).ok_or_else(|| {
                Error::new(ErrorKind::OutOfRange, format!("{self} is larger than any memory"))
            })?;
        }
        if pattern.axes.is_empty() {
            pattern.axes.push((1, 0));
        }
        Ok(pattern)
    }

    /// Fills in the pattern of a shape that has elements, unless a number overflows.
    fn trace(&self, element: isize, pattern: &mut Pattern) -> Option<()> {
        let bytes = |elements: usize| isize::try_from(elements).ok()?.checked_mul(element);
        (pattern.first, pattern.len) = (bytes(self.start)?, bytes(self.len())? as usize);
        let (mut low, mut high) = (pattern.first, pattern.first.checked_add(element)?);
        for &(count, stride) in self.axes.iter().rev().filter(|axis| axis.0 > 1) {
            let stride = stride.checked_mul(element)?;
            let reach = stride.checked_mul(count as isize - 1)?;
            (low, high) = (low.checked_add(reach.min(0))?, high.checked_add(reach.max(0))?);
            match pattern.axes.last_mut() {
                None if stride == pattern.run as isize => pattern.run *= count,
                Some(last) if last.1.checked_mul(last.0 as isize) == Some(stride) => {
                    last.0 *= count
                }
                _ => pattern.axes.push((count, stride)),
            }
        }
        high.checked_sub(low).map(|_| pattern.bounds = low..high)
    }
}

impl Pattern {
    /// Where the run with this index begins.
    pub fn position(&self, mut index: usize) -> isize {
        self.axes.iter().fold(self.first, |position, &(count, stride)| {
            let step = index % count;
            index /= count;
            position + step as isize * stride
        })
    }

    /// Whether each axis steps over all that the shorter ones reach, so that no byte comes twice.
    pub fn is_nested(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_unstable_by_key(|axis| axis.1.unsigned_abs());
        let mut reach = self.run;
        axes.iter().filter(|axis| axis.0 > 1).all(|&(count, stride)| {
            let clears = stride.unsigned_abs() >= reach;
            reach += stride.unsigned_abs() * (count - 1);
            clears
        })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (counts, strides): (Vec<_>, Vec<_>) = self.axes.iter().copied().unzip();
        match &self.whole[..] {
            [] => write!(f, "the shape {counts:?} with strides {strides:?} from {}", self.start),
            whole => write!(f, "a block of {counts:?} in an array of {whole:?}"),
        }
    }
}
