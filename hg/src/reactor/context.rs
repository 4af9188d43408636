//! What the current thread is doing for an engine.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::state::{Parent, Terms};
use crate::trace::Untraced;

/// How many operations in a row may end without a round. A loop over them must let the rounds go on.
const EAGER: u8 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub must_not_block: bool,
    /// The reactor that this thread drives, or will if the future that it polls is pending.
    pub driving: Option<NonZeroU32>,
    /// The reactor whose blocking handler it is running.
    pub worker_of: Option<NonZeroU32>,
}

thread_local! {
    static PARENT: Cell<Option<Parent>> = const { Cell::new(None) };
    static ROLE: Cell<Role> =
        const { Cell::new(Role { must_not_block: false, driving: None, worker_of: None }) };
    /// What is left of [`EAGER`].
    static EAGERNESS: Cell<u8> = const { Cell::new(EAGER) };
    /// Whether [`PARENT`] is in the step with which its dispatch began it.
    static DISPATCHING: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(crate) fn role() -> Role {
    ROLE.get()
}

/// The call whose handler is running on this thread.
#[inline]
pub(crate) fn parent() -> Option<Parent> {
    PARENT.get()
}

/// Whether this thread is in the first step of the handler of `call`.
#[inline]
pub(super) fn is_dispatching(call: &Parent) -> bool {
    DISPATCHING.get() && parent().is_some_and(|it| it.task() == call.task())
}

/// A number for this thread. Threads get them one after another, as they first ask.
#[inline]
pub(super) fn ordinal() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static ORDINAL: usize = COUNT.fetch_add(1, Ordering::Relaxed));
    ORDINAL.with(|ordinal| *ordinal)
}

/// The terms of an operation that is part of `parent`.
#[inline]
pub(crate) fn terms(parent: Option<Parent>) -> Terms {
    Terms { timeout: None, parent, loose_depth: 0 }
}

/// Whether an operation whose result is at hand may end at once.
#[inline]
pub(crate) fn may_be_eager() -> bool {
    let left = EAGERNESS.get().checked_sub(1);
    EAGERNESS.set(left.unwrap_or(EAGER));
    left.is_some()
}

/// Puts back what the thread was doing.
pub(crate) struct Restore(Option<Parent>, Role);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        PARENT.set(self.0);
        ROLE.set(self.1);
    }
}

#[inline]
fn enter(parent: Option<Parent>, role: Role) -> Restore {
    EAGERNESS.set(EAGER);
    DISPATCHING.set(false);
    Restore(PARENT.replace(parent), ROLE.replace(role))
}

/// Enters a step of a call's async handler, in which nothing may block.
#[inline]
pub(crate) fn enter_async(call: &Parent) -> Restore {
    enter(Some(*call), Role { must_not_block: true, ..role() })
}

/// The same at less cost, in a reactor's loop, until the next call or the end of its batch.
#[inline]
pub(crate) fn switch_to(call: Option<&Parent>) {
    PARENT.set(call.copied());
    DISPATCHING.set(call.is_some());
    EAGERNESS.set(EAGER);
}

/// Enters a call's blocking handler. Its waits leave progress to whoever dispatched it.
pub(crate) fn enter_blocking(call: &Parent) -> Restore {
    enter(Some(*call), Role { worker_of: Some(call.reactor), ..role() })
}

/// Enters the user code that a reactor's loop runs, as part of no call and no trace.
#[inline]
pub(super) fn enter_loop(reactor: NonZeroU32) -> (Restore, Untraced) {
    (
        enter(None, Role { must_not_block: true, driving: Some(reactor), worker_of: None }),
        Untraced::enter(),
    )
}

/// Enters a poll of a future, after which this thread will drive `reactor`.
pub(super) fn enter_poll(reactor: NonZeroU32) -> Restore {
    enter(parent(), Role { driving: Some(reactor), ..role() })
}
