//! Small read-only data, carried inside the message that has its handle.
//!
//! A copy must never stand in for memory that has since been reclaimed. So it is attached only while
//! the memory is exposed, and serves only the task that it arrived for.

use std::cell::Cell;
use std::thread::LocalKey;

use crate::memory::Memory;

/// The most that one message carries, however many handles it has.
const MESSAGE_BUDGET: u64 = 64 << 10;

/// Names the work that a message began. No two in a process are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task(pub [u64; 2]);

impl Task {
    pub(crate) const NONE: Self = Self([0; 2]);
}

thread_local! {
    /// What the message that is being encoded may still carry.
    static BUDGET: Cell<u64> = const { Cell::new(0) };
    /// The task of the message that is being decoded.
    static RECEIVER: Cell<Task> = const { Cell::new(Task::NONE) };
}

#[inline]
pub(crate) fn with<T: Copy, R>(
    key: &'static LocalKey<Cell<T>>,
    value: T,
    work: impl FnOnce() -> R,
) -> R {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);
    impl<T: Copy> Drop for Restore<T> {
        #[inline]
        fn drop(&mut self) {
            self.0.replace(self.1);
        }
    }
    let _restore = Restore(key, key.replace(value));
    work()
}

/// Runs `encode`, whose handles may carry their bytes.
#[inline]
pub fn carrying_inline<R>(encode: impl FnOnce() -> R) -> R {
    with(&BUDGET, MESSAGE_BUDGET, encode)
}

/// Runs `decode`, whose handles keep the bytes that they carry for `task`.
#[inline]
pub fn receiving_inline<R>(task: Task, decode: impl FnOnce() -> R) -> R {
    with(&RECEIVER, task, decode)
}

/// The task of the message that is being decoded.
pub fn receiver() -> Task {
    RECEIVER.get()
}

/// A copy of read-only `memory` for its handles to carry, if it has at most `limit` bytes.
pub fn inline_copy(memory: &Memory, limit: u64) -> Option<Vec<u8>> {
    let small = !memory.is_writable() && memory.size() <= limit.min(16 * MESSAGE_BUDGET);
    small.then(|| memory.copy()).flatten()
}

/// Whether the message that is being encoded takes `len` more bytes of data.
#[inline]
pub(crate) fn may_carry(len: u64) -> bool {
    BUDGET.get().checked_sub(len).inspect(|left| BUDGET.set(*left)).is_some()
}

/// The task for which `len` bytes that are being decoded are kept, if any.
#[inline]
pub(crate) fn receiver_of(len: usize) -> Task {
    if len as u64 <= MESSAGE_BUDGET { RECEIVER.get() } else { Task::NONE }
}
