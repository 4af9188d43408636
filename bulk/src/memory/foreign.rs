//! Memory that belongs to another language or allocator.

use std::fmt;
use std::sync::Arc;

use petasos_na::{Exclusive, Result};

use super::buffer::{Layout, sealed};
use super::shape::Shape;
use super::strided::Strided;

/// Memory that Rust does not own, as one side of a transfer.
///
/// ```
/// # use petasos_bulk::memory as petasos;
/// use petasos::{Foreign, Shape};
///
/// let (mut theirs, (released, is_released)) = ([0u8; 4], std::sync::mpsc::channel());
/// let (all, release) = (Shape::strided(0, [(4, 1)]), move || _ = released.send(()));
/// // SAFETY: `theirs` is left alone until it has been released.
/// let memory = unsafe { Foreign::new(theirs.as_mut_ptr(), &all, release) };
/// drop(memory); // or expose it, pull into it or push it
/// is_released.recv().unwrap();
/// ```
pub struct Foreign {
    bytes: Result<Arc<Strided>>,
    release: Exclusive<Option<Box<dyn FnOnce() + Send>>>,
}

impl Foreign {
    /// The bytes that `shape` picks, counted from `origin`. Its unit is the byte, so the last axis of
    /// a view of `f64` is `(8, 1)`, and `len` contiguous bytes are `Shape::strided(0, [(len, 1)])`.
    /// Negative strides may reach below `origin`.
    ///
    /// **The memory is the caller's again when `release` is called, and not before.** That happens
    /// once, when this value is dropped:
    ///
    /// - A `reclaim` or a transfer that succeeds yields this value, and the caller drops it.
    /// - After an error, a timeout, a cancellation or a dropped exposure, the engine drops it as soon
    ///   as no peer or device can touch the memory. That may be later than the error, on any thread
    ///   that drives the engine, or as the engine closes. So `release` must not block.
    /// - Until the engine has that proof the memory is *quarantined*. If the proof never comes,
    ///   `release` is never called, even once the engine is gone, and the memory must never be freed
    ///   or reused. The same holds if this value, or what holds it, is forgotten.
    ///
    /// # Safety
    ///
    /// The bytes lie in one allocation or mapping. Until `release` is called they stay valid and
    /// initialised, and nothing else writes them. If this value is exposed for writing or pulled
    /// into, they are valid for writing, and nothing else reads them either. The bytes between them
    /// are never touched, and stay the caller's.
    pub unsafe fn new(
        origin: *mut u8,
        shape: &Shape,
        release: impl FnOnce() + Send + 'static,
    ) -> Self {
        // SAFETY: the caller's promise.
        let bytes = shape.pattern(1).map(|pattern| unsafe { Strided::new(origin, pattern, shape) });
        Self { bytes, release: Exclusive::new(Some(Box::new(release))) }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        self.release.get_mut().take().into_iter().for_each(|release| release());
    }
}

impl sealed::Readable for Foreign {
    fn layout(&self) -> Layout<Self> {
        Layout::Strided(self.bytes.clone(), 1)
    }
}

impl sealed::Writable for Foreign {
    fn layout_mut(&mut self) -> Layout<Self> {
        sealed::Readable::layout(self)
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Foreign").finish_non_exhaustive()
    }
}
