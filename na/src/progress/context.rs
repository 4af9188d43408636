//! What the current thread is doing for an engine.

use std::cell::Cell;

use crate::link::ServedId;
use crate::time::Time;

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
        current().parent
    }

    /// Runs a step of this call's async handler, in which nothing may block.
    #[inline]
    pub fn enter_async<R>(self, step: impl FnOnce() -> R) -> R {
        scope(Context { parent: Some(self), must_not_block: true, ..current() }, step)
    }

    /// Runs this call's blocking handler. Its waits leave progress to whoever dispatched it.
    pub fn enter_blocking<R>(self, handler: impl FnOnce() -> R) -> R {
        scope(Context { parent: Some(self), worker_of: self.node, ..current() }, handler)
    }
}

/// Engines are numbered from 1, so 0 is none.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub parent: Option<Parent>,
    pub must_not_block: bool,
    /// The engine that this thread will drive if the future that it polls is pending.
    pub driving: u64,
    pub worker_of: u64,
}

impl Context {
    pub const NONE: Self = Self { parent: None, must_not_block: false, driving: 0, worker_of: 0 };
}

thread_local! {
    static CURRENT: Cell<Context> = const { Cell::new(Context::NONE) };
}

#[inline]
pub(crate) fn current() -> Context {
    CURRENT.get()
}

#[inline]
pub(crate) fn scope<R>(context: Context, run: impl FnOnce() -> R) -> R {
    struct Restore(Context);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }
    let _restore = Restore(CURRENT.replace(context));
    run()
}
