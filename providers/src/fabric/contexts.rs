//! The operations that the fabric holds, each with the pinned context that it was posted with.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;

use super::ofi::abi::fi_context2;
use super::ofi::{Context, Errno};

/// How many other contexts are freed before one is used again, so that a repeated or late
/// completion finds its slot empty.
const REST: usize = 256;

pub(super) struct Contexts<T> {
    /// Providers may write here. We never read it.
    pinned: Vec<UnsafeCell<MaybeUninit<fi_context2>>>,
    operations: Vec<Option<T>>,
    free: VecDeque<usize>,
}

impl<T> Contexts<T> {
    pub fn new(capacity: usize) -> Self {
        let pinned = (0..capacity).map(|_| UnsafeCell::new(MaybeUninit::uninit())).collect();
        Self { pinned, operations: Vec::new(), free: VecDeque::new() }
    }

    /// Whether half are taken. The rest are for connections that hold none.
    pub fn are_scarce(&self) -> bool {
        self.operations.len() - self.free.len() >= self.pinned.len() / 2
    }

    /// Keeps the operation that `post` returns until its context comes back. With no context to
    /// give, it fails as a full queue does.
    #[inline]
    pub fn post(&mut self, post: impl FnOnce(Context) -> Result<T, Errno>) -> Result<(), Errno> {
        if self.free.len() <= REST && self.operations.len() < self.pinned.len() {
            self.free.push_front(self.operations.len());
            self.operations.push(None);
        }
        let slot = *self.free.front().ok_or(Errno::AGAIN)?;
        self.operations[slot] = Some(post(Context(self.pinned[slot].get().cast()))?);
        self.free.pop_front();
        Ok(())
    }

    /// The operation that was posted with `context`, which may be any pointer at all.
    #[inline]
    pub fn take(&mut self, context: Context) -> Option<T> {
        let offset = context.0.addr().checked_sub(self.pinned.as_ptr().addr())?;
        let (slot, 0) = (offset / size_of::<fi_context2>(), offset % size_of::<fi_context2>())
        else {
            return None;
        };
        let operation = self.operations.get_mut(slot)?.take()?;
        self.free.push_back(slot);
        Some(operation)
    }

    /// Takes back the operations of an endpoint that has closed.
    pub fn abandon(&mut self, is_abandoned: impl Fn(&T) -> bool) -> Vec<T> {
        let slots = self.operations.iter_mut().enumerate();
        let taken = slots.filter_map(|(slot, operation)| {
            operation.take_if(|operation| is_abandoned(operation)).inspect(|_| {
                self.free.push_back(slot);
            })
        });
        taken.collect()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.operations.iter_mut().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(contexts: &mut Contexts<u32>, value: u32) -> Result<Context, Errno> {
        let mut given = Context(std::ptr::null_mut());
        let note = |context| {
            given = context;
            Ok(value)
        };
        contexts.post(note).map(|()| given)
    }

    #[test]
    fn foreign_misaligned_and_repeated_contexts_find_nothing() {
        let mut contexts = Contexts::new(1024);
        let context = post(&mut contexts, 7).unwrap();
        for offset in [-64, 1, 64, 64 * 1024, isize::MAX] {
            assert_eq!(contexts.take(Context(context.0.wrapping_byte_offset(offset))), None);
        }
        assert_eq!(contexts.take(Context(std::ptr::null_mut())), None);
        assert_eq!(contexts.take(context), Some(7));
        for value in 0..REST as u32 {
            let later = post(&mut contexts, value).unwrap();
            assert_eq!(contexts.take(context), None);
            assert_eq!(contexts.take(later), Some(value));
        }
    }

    #[test]
    fn full_table_pushes_back_until_operations_are_abandoned() {
        let mut contexts = Contexts::new(4);
        assert_eq!(contexts.post(|_| Err(Errno::OTHER)), Err(Errno::OTHER));
        assert!((0..4).all(|value| post(&mut contexts, value).is_ok()));
        assert_eq!(post(&mut contexts, 4), Err(Errno::AGAIN));
        assert_eq!(contexts.abandon(|&value| value == 1), [1]);
        assert!(post(&mut contexts, 4).is_ok());
    }
}
