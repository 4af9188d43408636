//! A value that only its owner can reach.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// It lets a type that holds a `T` be sent and shared whatever `T` is, since it is only ever made of
/// one that can be sent, and a shared reference to it shows nothing.
pub struct Exclusive<T>(T);

// SAFETY: `new` is the only way to make one, and asks for that.
unsafe impl<T> Send for Exclusive<T> {}
// SAFETY: no method takes `&self`.
unsafe impl<T> Sync for Exclusive<T> {}
impl<T> Unpin for Exclusive<T> {}
impl<T> UnwindSafe for Exclusive<T> {}
impl<T> RefUnwindSafe for Exclusive<T> {}

impl<T> Exclusive<T> {
    /// Wraps `value`.
    #[inline]
    pub fn new(value: T) -> Self
    where
        T: Send,
    {
        Self(value)
    }

    /// The value.
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.0
    }

    /// Unwraps it.
    #[inline]
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> fmt::Debug for Exclusive<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exclusive")
    }
}
