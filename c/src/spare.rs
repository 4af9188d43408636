//! Boxes that a thread uses again, so that a small call allocates nothing.

use std::cell::Cell;
use std::thread::LocalKey;

/// A thread's spare boxes of one type.
pub(crate) struct Spare<T>(Cell<Vec<Box<T>>>);

/// As many as a link has calls in flight by default.
const MOST: usize = 256;

impl<T> Spare<T> {
    pub const fn new() -> Self {
        Self(Cell::new(Vec::new()))
    }

    #[inline]
    fn with<R>(
        key: &'static LocalKey<Self>,
        work: impl FnOnce(&mut Vec<Box<T>>) -> R,
    ) -> Option<R> {
        // SAFETY: it is this thread's, and neither caller's `work` runs code that could reach it.
        key.try_with(|spare| work(unsafe { &mut *spare.0.as_ptr() })).ok()
    }

    #[inline]
    pub fn take(key: &'static LocalKey<Self>) -> Option<Box<T>> {
        Self::with(key, Vec::pop)?
    }

    #[inline]
    pub fn put(key: &'static LocalKey<Self>, spare: Box<T>) {
        drop(Self::with(key, |all| {
            if all.len() < MOST {
                all.push(spare);
                None
            } else {
                Some(spare)
            }
        }));
    }
}
