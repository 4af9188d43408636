//! Small read-only data, carried inside the message that has its handle.
//!
//! A copy must never stand in for memory that has since been reclaimed. So it is attached only while
//! the memory is exposed, and serves only the task that it arrived for.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::thread::LocalKey;

use crate::memory::Memory;

/// The most that one message carries, however many handles it has.
const MESSAGE_BUDGET: u64 = 64 << 10;

/// Names the work that a message began. No two in a process are equal, and none is 0.
pub type Task = u128;

thread_local! {
    /// What the message that is being encoded may still carry.
    static BUDGET: Cell<u64> = const { Cell::new(0) };
    /// The task of the message that is being decoded.
    static RECEIVER: Cell<Task> = const { Cell::new(0) };
}

#[inline]
fn with<T: Copy, R>(key: &'static LocalKey<Cell<T>>, value: T, work: impl FnOnce() -> R) -> R {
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

/// The bytes that go with a handle.
#[derive(Clone, Debug, Default)]
pub struct Inline(Bytes);

#[derive(Clone, Debug, Default)]
enum Bytes {
    #[default]
    None,
    /// At the owner: a copy of the whole exposure, which lives as long as that does.
    Offered(Weak<[u8]>),
    /// At a peer: the bytes from this offset of the exposure, and the task that they came for.
    Carried(Arc<[u8]>, u64, [u64; 2]),
}

fn halves(task: Task) -> [u64; 2] {
    [task as u64, (task >> 64) as u64]
}

impl Inline {
    /// Offers read-only `memory` if it has at most `limit` bytes, for as long as the copy is kept.
    pub fn offer(memory: &Memory, limit: u64) -> (Self, Option<Arc<[u8]>>) {
        let small = !memory.is_writable() && memory.size() <= limit.min(16 * MESSAGE_BUDGET);
        let copy = small.then(|| memory.copy()).flatten();
        (Self(copy.as_ref().map_or(Bytes::None, |it| Bytes::Offered(Arc::downgrade(it)))), copy)
    }

    /// Adds these bytes of the exposure to an encoded handle, if they are to be carried.
    pub(crate) fn attach(&self, offset: u64, len: u64, mut add: impl FnMut(&[u8])) {
        if let Bytes::Offered(copy) = &self.0
            && let Some(budget) = BUDGET.get().checked_sub(len)
            && let Some(copy) = copy.upgrade()
        {
            BUDGET.set(budget);
            copy.get(offset as usize..(offset + len) as usize).into_iter().for_each(&mut add);
        }
    }

    /// For `bytes` that came after a handle.
    pub(crate) fn received(bytes: &[u8], offset: u64) -> Self {
        let task = RECEIVER.get();
        let kept = task != 0 && (1..=MESSAGE_BUDGET).contains(&(bytes.len() as u64));
        Self(if kept { Bytes::Carried(bytes.into(), offset, halves(task)) } else { Bytes::None })
    }

    /// The carried bytes and their offset, if they came for `task`.
    #[inline]
    pub(crate) fn carried(&self, task: Task) -> Option<(&[u8], u64)> {
        match &self.0 {
            Bytes::Carried(bytes, offset, owner) if *owner == halves(task) => {
                Some((bytes, *offset))
            }
            _ => None,
        }
    }
}
