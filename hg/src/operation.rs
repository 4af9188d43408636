//! Operations as programs hold them: before they start, and until their result is taken.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use petasos_bulk::protocol::RegionId;
use petasos_bulk::{Access, Need, Stock};
use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result};

use crate::reactor::state::{Outcome, Parent, Post, Started, Target, Terms};
use crate::reactor::{Anchor, Reactor, context, wait};

/// The depths through which a chain of calls goes round, if none of them waits for the next.
const LOOSE_DEPTHS: u8 = 64;

/// Turns what the reactor yields into what the caller wants. It runs outside the lock.
pub(crate) type Finish<T, E> = fn(Outcome, &Reactor) -> Result<T, E>;

/// What an operation does once it is started.
pub(crate) enum Work {
    Call {
        target: Target,
        name: &'static str,
        one_way: bool,
        payload: Payload,
    },
    Atomic(Box<(Result<Target>, Access)>),
    Reclaim(Exposure),
    /// With who will hold the buffer, if that is no call.
    Buffer(Stock, Need, Option<u64>),
    Sleep(Duration),
    UntilCancelled,
    UntilClosed,
    /// Only ends with this error.
    Failed(Error),
}

/// Exposed memory. Dropping it shuts peers out, and frees the memory once nothing touches it.
pub(crate) struct Exposure {
    pub anchor: Arc<Anchor>,
    pub region: RegionId,
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if let Ok(mut locked) = self.anchor.lock() {
            locked.state.bulk().0.retire(self.region, None);
        }
    }
}

/// Something for the engine to do: a call, a transfer, an atomic or a wait.
///
/// It begins with `.await`, [`wait`](Self::wait) or [`start`](Self::start), and ends once: with its
/// result, or with an error by its deadline. Made while a handler runs, it inherits the deadline
/// and the cancellation of that handler's call, unless it is a one-way call or a reclaim.
#[must_use = "an operation does nothing until .await, .wait() or .start()"]
pub struct Operation<T, E = Error> {
    anchor: Arc<Anchor>,
    work: Work,
    terms: Terms,
    finish: Finish<T, E>,
}

/// An operation that has started. It is a future, which runs under any executor.
///
/// Dropping it cancels the operation, unless that is a one-way call. Memory that the operation was
/// given is then freed as soon as no peer or device can touch it.
#[must_use = "dropping a pending operation cancels it"]
pub struct Pending<T, E = Error> {
    anchor: Arc<Anchor>,
    /// `None` once the result is taken, and in a forked child, which cannot post.
    started: Option<Started>,
    finish: Finish<T, E>,
}

/// The terms of an operation that inherits nothing. It is still nested, as a handler may wait for it.
pub(crate) fn detached(terms: Terms) -> Terms {
    let depth = terms.depth.checked_sub(1).map_or(0, |above| above % LOOSE_DEPTHS + 1);
    Terms { parent: None, depth, ..terms }
}

impl<T, E> Operation<T, E> {
    /// The operation that does `work`, as part of the call that this thread is serving, if any.
    #[inline]
    pub(crate) fn new(anchor: &Arc<Anchor>, work: Work, finish: Finish<T, E>) -> Self {
        Self { anchor: anchor.clone(), work, terms: context::terms(context::parent()), finish }
    }

    /// Makes it a part of `parent`, or of no call.
    pub(crate) fn adopt(self, parent: Option<Parent>) -> Self {
        Self { terms: Terms { timeout: self.terms.timeout, ..context::terms(parent) }, ..self }
    }
}

impl<T, E: From<Error>> Operation<T, E> {
    /// Limits how long it may take, counted from its start. An inherited deadline still holds if
    /// that comes first. Without either, `Limits::timeout` applies.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.timeout = Some(timeout);
        self
    }

    /// Has it inherit nothing from the call that is being served, so that it can outlive that.
    pub fn detach(self) -> Self {
        Self { terms: detached(self.terms), ..self }
    }

    /// Starts it now, and returns its pending result.
    #[inline]
    pub fn start(mut self) -> Pending<T, E> {
        let started = match &mut self.work {
            Work::Call { target, name, one_way: false, payload } => {
                post_call(&self.anchor, &self.terms, *target, name, false, payload)
            }
            work => post(&self.anchor, &self.terms, work),
        };
        Pending::new(self.anchor, started, self.finish)
    }

    /// Starts it, and blocks this thread until it ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and starts nothing.
    #[inline]
    pub fn wait(self) -> Result<T, E> {
        wait::check_may_block()?;
        self.start().wait()
    }
}

/// The arguments come by reference, since copying what was just written stalls the processor.
#[inline(never)]
fn post_call(
    reactor: &Reactor,
    terms: &Terms,
    target: Target,
    name: &'static str,
    one_way: bool,
    payload: &mut Payload,
) -> Option<Started> {
    let mut locked = reactor.lock().ok()?;
    Some(Started::Posted(Post::new(&mut locked.state, terms).call(target, name, one_way, payload)))
}

/// What must be dropped outside the lock stays in `work`.
#[inline(never)]
fn post(reactor: &Reactor, terms: &Terms, work: &mut Work) -> Option<Started> {
    let terms = match work {
        Work::Call { target, name, one_way, payload } => {
            return post_call(reactor, &detached(*terms), *target, name, *one_way, payload);
        }
        Work::Reclaim(_) => &detached(*terms),
        _ => terms,
    };
    let mut locked = reactor.lock().ok()?;
    let post = Post::new(&mut locked.state, terms);
    Some(Started::Posted(match work {
        Work::Buffer(stock, need, holder) => {
            return Some(post.buffer(stock, *need, *holder, context::may_be_eager()));
        }
        Work::Reclaim(exposure) => post.reclaim(exposure.region),
        Work::Sleep(duration) => post.sleep(*duration),
        Work::UntilCancelled => post.until_cancelled(),
        Work::UntilClosed => post.until_closed(),
        Work::Atomic(atomic) => post.access(atomic.0.clone(), atomic.1.clone(), None),
        Work::Failed(error) => post.finished(Err(error.clone())),
        Work::Call { .. } => unreachable!("a call has been posted above"),
    }))
}

impl<T, E: From<Error>> IntoFuture for Operation<T, E> {
    type Output = Result<T, E>;
    type IntoFuture = Pending<T, E>;

    #[inline]
    fn into_future(self) -> Pending<T, E> {
        self.start()
    }
}

impl<T, E> Pending<T, E> {
    #[inline]
    pub(crate) fn new(anchor: Arc<Anchor>, started: Option<Started>, finish: Finish<T, E>) -> Self {
        Self { anchor, started, finish }
    }

    #[cold]
    fn taken(&self) -> Error {
        let taken =
            Error::new(ErrorKind::InvalidInput, "the result of this operation was already taken");
        self.anchor.check_process().err().unwrap_or(taken)
    }
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Blocks this thread until the operation ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and cancels the operation.
    #[inline]
    pub fn wait(mut self) -> Result<T, E> {
        wait::check_may_block().map_err(ErrorExt::mark_as_run)?;
        let outcome = match self.started.take() {
            Some(Started::Posted(id)) => wait::for_result(&self.anchor, id)?,
            Some(Started::Ready(outcome)) => outcome,
            None => return Err(self.taken().into()),
        };
        (self.finish)(outcome, &self.anchor)
    }

    /// Whether the result is there, so that waiting would not block. This makes no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        let Some(Started::Posted(id)) = self.started else { return true };
        self.anchor.peek().ok().is_none_or(|mut guard| guard.state.operations().is_delivered(id))
    }
}

impl<T, E> Unpin for Pending<T, E> {}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        if let Some(Started::Posted(id)) = self.started {
            let result = std::task::ready!(wait::poll_result(&self.anchor, id, context.waker()));
            self.started = None;
            self.anchor.relay.help();
            return Poll::Ready((self.finish)(result?, &self.anchor));
        }
        let Some(Started::Ready(outcome)) = self.started.take() else {
            return Poll::Ready(Err(self.taken().into()));
        };
        Poll::Ready((self.finish)(outcome, &self.anchor))
    }
}

impl<T, E> Drop for Pending<T, E> {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn abandon(reactor: &Reactor, id: petasos_bulk::OperationId) {
            reactor.lock().into_iter().for_each(|mut locked| locked.state.abandon(id));
        }
        if let Some(Started::Posted(id)) = self.started {
            abandon(&self.anchor, id);
        }
    }
}

/// For an operation that yields nothing.
pub(crate) fn nothing<E>(_: Outcome, _: &Reactor) -> Result<(), E> {
    Ok(())
}

/// The error for a result of the wrong kind, which the reactor never yields.
#[cold]
pub(crate) fn unexpected(outcome: Outcome) -> Error {
    debug_assert!(false, "an operation yielded {outcome:?}");
    Error::other("an operation ended with the result of another")
}

impl<T, E> fmt::Debug for Operation<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("timeout", &self.terms.timeout).finish_non_exhaustive()
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
