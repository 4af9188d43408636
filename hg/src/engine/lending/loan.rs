//! The queue by which a link's requests get to the core that has borrowed it.

use std::collections::VecDeque;
use std::sync::PoisonError;

use super::sync::{Mutex, MutexGuard};

/// It is over once the borrower has found it empty, and so has dispatched all that it was given.
pub(super) struct Loan<T>(Mutex<Option<VecDeque<T>>>);

impl<T> Loan<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Some(VecDeque::new())))
    }

    fn lock(&self) -> MutexGuard<'_, Option<VecDeque<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds what `lend` gives, unless the loan is over.
    pub fn feed(&self, lend: impl FnOnce() -> T) {
        if let Some(queue) = &mut *self.lock() {
            queue.push_back(lend());
        }
    }

    pub fn is_over(&self) -> bool {
        self.lock().is_none()
    }

    /// Ask for each only once the last has been dispatched, so that the loan cannot end before that.
    pub fn next(&self) -> Option<T> {
        let mut queue = self.lock();
        let next = queue.as_mut()?.pop_front();
        queue.take_if(|_| next.is_none());
        next
    }
}
