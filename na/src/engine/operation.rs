//! Operations as programs hold them: before they start, and until their result is taken.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::target::Anchor;
use super::{Node, Outcome, Parent, Payload, Target, Work};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::link::LinkId;
use crate::progress::context::DRIVING;
use crate::state::TicketId;

/// Turns what the engine yields into what the caller wants. It runs outside the lock.
#[expect(missing_debug_implementations, reason = "it holds only code")]
pub enum Finish<T, E> {
    /// A function, which needs no allocation.
    Plain(fn(Outcome) -> Result<T, E>),
    /// The decoder of a call's reply, and the name of the call.
    Reply(Decoder<T, E>, &'static str),
    /// A closure.
    Boxed(Box<dyn FnOnce(Outcome) -> Result<T, E> + Send + Sync>),
}

/// Turns a reply into its result. The outer error is for bytes that make no sense.
pub type Decoder<T, E> = fn(&[u8]) -> Result<Result<T, E>>;

/// Something for the engine to do: a call, a transfer, an atomic or a wait.
///
/// It begins with `.await`, [`wait`](Self::wait) or [`start`](Self::start), and ends once: with its
/// result, or with an error by its deadline. Made while a handler runs, it inherits the deadline
/// and the cancellation of that handler's call.
#[must_use = "an operation does nothing until .await, .wait() or .start()"]
pub struct Operation<T, E = Error> {
    node: Anchor,
    work: Work,
    timeout: Option<Duration>,
    parent: Option<Parent>,
    finish: Finish<T, E>,
}

/// An operation that has started. It is a future, which runs under any executor.
///
/// Dropping it cancels the operation, unless that is a one-way call. Memory that the operation was
/// given is then freed as soon as no peer or device can touch it.
#[must_use = "dropping a pending operation cancels it"]
pub struct Pending<T, E = Error> {
    node: Anchor,
    /// `None` once the result is taken, and in a forked child, which cannot post.
    running: Option<(TicketId, Finish<T, E>)>,
}

impl Node {
    /// The operation that does `work`, as part of the call that this thread is serving, if any.
    #[inline]
    pub fn operation<T, E>(self: Arc<Self>, work: Work, finish: Finish<T, E>) -> Operation<T, E> {
        Operation::new(Anchor::new(self), work, finish)
    }

    /// The same for a call that expects a reply, at less cost.
    #[inline(always)]
    pub fn call<T, E>(
        self: &Arc<Self>,
        target: &Target,
        name: &'static str,
        payload: Payload,
        decode: Decoder<T, E>,
    ) -> Operation<T, E> {
        let (anchor, target) = Anchor::with_target(self, target);
        let work = Work::Call { target, name, one_way: false, payload };
        Operation::new(anchor, work, Finish::Reply(decode, name))
    }

    /// Makes `operation` a part of `parent`.
    #[inline]
    pub fn adopt<T, E>(parent: Parent, operation: Operation<T, E>) -> Operation<T, E> {
        Operation { parent: Some(parent), ..operation }
    }
}

impl<T, E> Operation<T, E> {
    #[inline(always)]
    fn new(node: Anchor, work: Work, finish: Finish<T, E>) -> Self {
        Self { node, work, timeout: None, parent: Parent::current(), finish }
    }
}

impl<T, E: From<Error>> Operation<T, E> {
    /// Limits how long it may take, counted from its start. An inherited deadline still holds if
    /// that comes first. Without either, `Limits::timeout` applies.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Has it inherit nothing from the call that is being served, so that it can outlive that.
    pub fn detach(mut self) -> Self {
        self.parent = None;
        self
    }

    /// Starts it now, and returns its pending result.
    #[inline(always)]
    pub fn start(mut self) -> Pending<T, E> {
        let ticket = self.node.post(&mut self.work, self.timeout, &self.parent);
        Pending { node: self.node, running: ticket.map(|ticket| (ticket, self.finish)) }
    }

    /// Starts it, and blocks this thread until it ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and starts nothing.
    #[inline]
    pub fn wait(self) -> Result<T, E> {
        self.node.check_may_block()?;
        self.start().wait()
    }
}

impl<T, E: From<Error>> IntoFuture for Operation<T, E> {
    type Output = Result<T, E>;
    type IntoFuture = Pending<T, E>;

    #[inline]
    fn into_future(self) -> Pending<T, E> {
        self.start()
    }
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Blocks this thread until the operation ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and cancels the operation.
    #[inline]
    pub fn wait(mut self) -> Result<T, E> {
        let ticket = self.ticket()?;
        self.node.check_may_block().map_err(ErrorExt::mark_as_run)?;
        let mut outcome = self.node.drive_for(ticket);
        self.conclude(outcome.get_or_insert_with(|| self.node.block_on_ticket(ticket)))
    }

    /// Whether the result is there, so that waiting would not block. This makes no progress.
    pub fn is_finished(&self) -> bool {
        let (Some((ticket, _)), Ok(state)) = (&self.running, self.node.lock()) else {
            return true;
        };
        state.tickets.is_delivered(*ticket)
    }

    #[inline(always)]
    fn ticket(&self) -> Result<TicketId> {
        match self.running {
            Some((ticket, _)) => Ok(ticket),
            None => self.node.check_process().and(Err(taken())),
        }
    }

    /// A reply is decoded where it lies, which saves moving the outcome.
    #[inline(always)]
    fn conclude(&mut self, outcome: &mut Result<Outcome>) -> Result<T, E> {
        let (_, finish) = self.running.take().ok_or_else(taken)?;
        let take = |outcome| std::mem::replace(outcome, Ok(Outcome::Done));
        match (finish, outcome) {
            (Finish::Reply(decode, name), Ok(Outcome::Reply(reply, link))) => {
                decode(reply).map_err(|error| self.node.undecodable(name, *link, error))?
            }
            (Finish::Reply(..), outcome) => {
                take(outcome)?;
                Err(Error::other("a call ended without a reply").into())
            }
            (Finish::Plain(finish), outcome) => finish(take(outcome)?),
            (Finish::Boxed(finish), outcome) => finish(take(outcome)?),
        }
    }
}

#[cold]
fn taken() -> Error {
    Error::new(ErrorKind::InvalidInput, "the result of this operation was already taken")
}

impl Node {
    #[cold]
    fn undecodable(&self, name: &str, link: LinkId, cause: Error) -> Error {
        let peer = self.lock().map(|state| state.link_name(link)).unwrap_or_default();
        let what = format!("call \"{name}\" to {peer} failed: cannot decode the reply");
        cause.context(what).with_fate(true)
    }

    #[inline(never)]
    fn block_on_ticket(&self, ticket: TicketId) -> Result<Outcome> {
        let future = std::future::poll_fn(|context| self.poll_ticket(ticket, context.waker()));
        self.block_on(std::pin::pin!(future)).flatten()
    }

    #[inline(never)]
    fn abandon(&self, ticket: TicketId) {
        let _dropped_after_the_lock = self.lock().map(|mut state| {
            state.read_clock();
            state.abandon(ticket)
        });
    }

    #[inline]
    fn poll_ticket(&self, id: TicketId, waker: &Waker) -> Poll<Result<Outcome>> {
        // Declared first, to be dropped after the lock.
        let _replaced;
        let mut state = self.lock()?;
        if let Some(outcome) = state.tickets.take(id) {
            return Poll::Ready(outcome);
        }
        let ticket = state.tickets.table.get_mut(id).ok_or_else(taken)?;
        // A handler's first poll has the no-op waker, which is not worth storing.
        if !ticket.waker.as_ref().unwrap_or(Waker::noop()).will_wake(waker) {
            _replaced = ticket.waker.replace(waker.clone());
        }
        if DRIVING.get() != self.number() {
            state.duty.summon();
        }
        Poll::Pending
    }
}

impl<T, E> Unpin for Pending<T, E> {}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        let mut outcome = std::task::ready!(self.node.poll_ticket(self.ticket()?, context.waker()));
        self.node.relay.help();
        Poll::Ready(self.conclude(&mut outcome))
    }
}

impl<T, E> Drop for Pending<T, E> {
    #[inline]
    fn drop(&mut self) {
        if let Some((ticket, _)) = self.running {
            self.node.abandon(ticket);
        }
    }
}

impl<T, E> fmt::Debug for Operation<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
