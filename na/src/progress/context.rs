//! What the current thread is doing for an engine.

use std::cell::Cell;
use std::thread::LocalKey;

use crate::link::ServedId;
use crate::time::Time;

// Engines are numbered from 1, so 0 is none.
thread_local! {
    static PARENT: Cell<Option<Parent>> = const { Cell::new(None) };
    pub(crate) static MUST_NOT_BLOCK: Cell<bool> = const { Cell::new(false) };
    /// The engine that this thread will drive if the future that it polls is pending.
    pub(crate) static DRIVING: Cell<u64> = const { Cell::new(0) };
    /// The engine whose blocking handler this thread is running.
    pub(crate) static WORKER_OF: Cell<u64> = const { Cell::new(0) };
}

/// A call that is being served, as the operations that it starts inherit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parent {
    pub(crate) node: u64,
    pub(crate) served: ServedId,
    pub(crate) deadline: Time,
}

impl Parent {
    /// When the caller stops waiting.
    pub fn deadline(self) -> Time {
        self.deadline
    }

    /// The call whose handler is running on this thread.
    #[inline]
    pub fn current() -> Option<Self> {
        PARENT.get()
    }

    /// Runs a step of this call's async handler, in which nothing may block.
    #[inline(always)]
    pub fn enter_async<R>(self, step: impl FnOnce() -> R) -> R {
        let _restore = (set(&PARENT, Some(self)), set(&MUST_NOT_BLOCK, true));
        step()
    }

    /// Runs this call's blocking handler. Its waits leave progress to whoever dispatched it.
    pub fn enter_blocking<R>(self, handler: impl FnOnce() -> R) -> R {
        let _restore = (set(&PARENT, Some(self)), set(&WORKER_OF, self.node));
        handler()
    }
}

/// Runs the progress loop of the engine numbered `node`, as part of no call.
#[inline]
pub(crate) fn enter_loop<R>(node: u64, rounds: impl FnOnce() -> R) -> R {
    let _restore =
        (set(&PARENT, None), set(&MUST_NOT_BLOCK, true), set(&DRIVING, node), set(&WORKER_OF, 0));
    rounds()
}

/// Gives `key` a value until the result is dropped.
#[inline(always)]
pub(crate) fn set<T: Copy>(key: &'static LocalKey<Cell<T>>, value: T) -> Restore<T> {
    Restore(key, key.replace(value))
}

pub(crate) struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);

impl<T: Copy> Drop for Restore<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.replace(self.1);
    }
}
