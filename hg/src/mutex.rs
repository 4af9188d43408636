//! Locking a mutex whatever a panic has done.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing that these mutexes guard is left half-changed by a panic.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
