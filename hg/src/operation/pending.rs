//! An operation that has started, and taking its result.

use std::fmt;
use std::future::Future;
use std::mem::{ManuallyDrop, replace};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use petasos_bulk::OperationId;
use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Exclusive, Result};

use crate::reactor::state::Outcome;
use crate::reactor::{Anchor, context, wait};
use crate::task::{Finish, Running};

/// An operation that has started. It is a future, which runs under any executor.
///
/// Dropping it cancels the operation, unless that is a one-way call. Memory that the operation was
/// given is then freed as soon as no peer or device can touch it.
#[must_use = "dropping a pending operation cancels it"]
pub struct Pending<T, E = Error> {
    anchor: Arc<Anchor>,
    /// This type's own drop takes it, which is less code wherever a result has been taken.
    progress: ManuallyDrop<Progress<T, E>>,
    finish: Finish<T, E>,
}

pub(crate) enum Progress<T, E> {
    /// Its result has been taken; or this is a forked child, which cannot post.
    Over,
    Posted(OperationId),
    /// Its result was at hand.
    Ready(Exclusive<T>),
    /// It has several steps.
    Running(Box<dyn Running<T, E>>),
}

impl<T, E> Pending<T, E> {
    #[inline]
    pub(crate) fn new(anchor: Arc<Anchor>, progress: Progress<T, E>, finish: Finish<T, E>) -> Self {
        Self { anchor, progress: ManuallyDrop::new(progress), finish }
    }

    /// The table has given up its result, so there is nothing to abandon or to drop.
    #[inline]
    fn forget_id(&mut self) {
        self.progress = ManuallyDrop::new(Progress::Over);
    }

    #[cold]
    fn fail(&self, error: Error) -> Result<T, E> {
        (self.finish)(Outcome::Failed(error), &self.anchor)
    }

    #[inline(never)]
    fn poll_otherwise(&mut self, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        let Self { anchor, progress, finish } = self;
        let poll = match (&**progress, anchor.check_process()) {
            (&Progress::Posted(id), _) => wait::poll_result(anchor, id, context.waker()),
            (Progress::Running(task), Ok(())) => {
                let poll = task.poll(context.waker(), *finish, anchor);
                if poll.is_ready() {
                    **progress = Progress::Over;
                } else if context::role().driving != Some(anchor.number) {
                    let _ = anchor.lock().map(|mut locked| locked.driver.summon());
                }
                return poll;
            }
            (_, process) => {
                let text = "the result of this operation was already taken";
                let error =
                    process.err().unwrap_or_else(|| Error::new(ErrorKind::InvalidInput, text));
                return Poll::Ready(self.fail(error));
            }
        };
        poll.map(|outcome| {
            self.forget_id();
            self.anchor.relay.help();
            (self.finish)(outcome, &self.anchor)
        })
    }
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Blocks this thread until the operation ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and cancels the operation.
    #[inline]
    pub fn wait(mut self) -> Result<T, E> {
        match *self.progress {
            Progress::Posted(id) if !context::role().must_not_block => {
                self.forget_id();
                (self.finish)(wait::for_result(&self.anchor, id), &self.anchor)
            }
            _ => self.wait_otherwise(),
        }
    }

    #[inline(never)]
    fn wait_otherwise(&mut self) -> Result<T, E> {
        let anchor = self.anchor.clone();
        let ended = wait::block_on(anchor.driven(), Pin::new(&mut *self));
        ended.unwrap_or_else(|error| self.fail(error.mark_as_run()))
    }

    /// Whether the result is there, so that waiting would not block. This makes no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        match &*self.progress {
            Progress::Posted(id) => {
                self.anchor.peek().ok().is_none_or(|mut it| it.state.operations().is_delivered(*id))
            }
            Progress::Running(task) => self.anchor.check_process().is_err() || task.is_finished(),
            Progress::Ready(_) | Progress::Over => true,
        }
    }
}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        if let Progress::Ready(_) = *self.progress
            && let Progress::Ready(result) = replace(&mut *self.progress, Progress::Over)
        {
            return Poll::Ready(Ok(result.into_inner()));
        }
        self.poll_otherwise(context)
    }
}

impl<T, E> Drop for Pending<T, E> {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn abandon<T, E>(anchor: &Anchor, progress: &mut Progress<T, E>) {
            match replace(progress, Progress::Over) {
                Progress::Posted(id) => _ = anchor.with_state(|state| state.abandon(id)),
                // A forked child must wake none of its parent's tasks.
                Progress::Running(task) if anchor.check_process().is_err() => {
                    std::mem::forget(task)
                }
                _ => {}
            }
        }
        if !matches!(*self.progress, Progress::Over) {
            abandon(&self.anchor, &mut self.progress);
        }
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
