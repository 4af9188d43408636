//! Operations as programs hold them: before they start, and until their result is taken.

use std::fmt;
use std::future::{Future, IntoFuture, poll_fn};
use std::mem::ManuallyDrop;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use petasos_bulk::protocol::RegionId;
use petasos_bulk::{Access, Need, OperationId, Stock};
use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Result};

use crate::reactor::state::{
    Outcome, Outgoing, Parent, Post, Started, State, Target, Terms, call_at_once,
};
use crate::reactor::{Anchor, Reactor, context, wait};
use crate::session::MAX_DEPTH;
pub(crate) use crate::task::Finish;
use crate::task::{Running, Scope};

/// The depths through which a chain of calls goes round, if none of them waits for the next.
const LOOSE_DEPTHS: u8 = 64;

type Task<T, E> = Box<dyn Running<T, E>>;

/// What an operation does once it is started.
pub(crate) enum Work<T = (), E = Error> {
    Call(Outgoing),
    /// Several steps, which this starts.
    Task(Box<dyn FnOnce(Scope) -> Task<T, E> + Send + Sync>),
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
    work: Work<T, E>,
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
    /// This type's own drop takes it, which is less code wherever a result has been taken.
    started: ManuallyDrop<Started>,
    /// What stands for `started`, if there are several steps.
    task: Option<Task<T, E>>,
    finish: Finish<T, E>,
}

/// The terms of an operation that inherits nothing. It is still nested, as a handler may wait for it.
pub(crate) fn detached(terms: Terms) -> Terms {
    let loose_depth = terms.depth().checked_sub(1).map_or(0, |above| above % LOOSE_DEPTHS + 1);
    Terms { parent: None, loose_depth, ..terms }
}

impl<T, E> Operation<T, E> {
    /// The operation that does `work`, as part of the call that this thread is serving, if any.
    #[inline]
    pub(crate) fn new(anchor: &Arc<Anchor>, work: Work<T, E>, finish: Finish<T, E>) -> Self {
        Self { anchor: anchor.clone(), work, terms: context::terms(context::parent()), finish }
    }

    /// Makes it a part of `parent`, or of no call.
    pub(crate) fn adopt(self, parent: Option<Parent>) -> Self {
        Self { terms: Terms { timeout: self.terms.timeout, ..context::terms(parent) }, ..self }
    }

    /// Makes it a step of the task that has `scope`.
    pub(crate) fn within(self, scope: &Scope) -> Self {
        Self { terms: scope.terms(), ..self }
    }

    /// Has it last as long as it takes, unless it inherits a deadline or is given one.
    pub(crate) fn open_ended(self) -> Self {
        Self { terms: Terms { timeout: Some(u64::MAX), ..self.terms }, ..self }
    }

    /// For a call of the library's own, whose handler waits for no other and which any handler may be
    /// waiting for. It is part of no call, and so deep that it always has a reserve.
    pub(crate) fn urgent(self) -> Self {
        let terms = Terms { timeout: Some(u64::MAX), parent: None, loose_depth: MAX_DEPTH - 1 };
        Self { terms, ..self }
    }
}

impl<T, E: From<Error>> Operation<T, E> {
    /// Limits how long it may take, counted from its start. An inherited deadline still holds if
    /// that comes first. Without either, `Limits::timeout` applies.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.terms.timeout = Some(Time::nanos_in(timeout));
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
            Work::Call(call) => {
                let id = post_call(&self.anchor, &self.terms, call);
                // That has left it empty.
                std::mem::forget(self.work);
                id.map_or(Started::Over, Started::Posted)
            }
            Work::Task(_) => return self.start_task(),
            _ => post(&self.anchor, &self.terms, self.work),
        };
        Pending::new(self.anchor, started, self.finish)
    }

    #[inline(never)]
    fn start_task(self) -> Pending<T, E> {
        let mut pending = Pending::new(self.anchor.clone(), Started::Over, self.finish);
        if let (Work::Task(start), Ok(())) = (self.work, self.anchor.check_process()) {
            pending.task = Some(start(Scope::new(self.anchor, self.terms)));
        }
        pending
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
fn post_call(reactor: &Reactor, terms: &Terms, call: &mut Outgoing) -> Option<OperationId> {
    let id = reactor.with_state(|state| {
        call_at_once(state, terms, call).unwrap_or_else(|| post_any_call(state, terms, call))
    });
    call.reset();
    id.ok()
}

#[inline(never)]
fn post_any_call(state: &mut State, terms: &Terms, call: &mut Outgoing) -> OperationId {
    let terms = if call.one_way { &detached(*terms) } else { terms };
    Post::new(state, terms).call(call)
}

#[inline(never)]
fn post<T, E>(reactor: &Reactor, terms: &Terms, work: Work<T, E>) -> Started {
    let started = match work {
        Work::Buffer(stock, need, holder) => {
            let eager = context::may_be_eager();
            reactor.with_state(|state| Post::new(state, terms).buffer(&stock, need, holder, eager))
        }
        other => post_other(reactor, terms, other).map(Started::Posted),
    };
    started.unwrap_or(Started::Over)
}

/// What must be dropped outside the lock stays in `work`.
#[inline(never)]
fn post_other<T, E>(reactor: &Reactor, terms: &Terms, work: Work<T, E>) -> Result<OperationId> {
    let terms = if let Work::Reclaim(_) = work { &detached(*terms) } else { terms };
    reactor.with_state(|state| {
        let post = Post::new(state, terms);
        match &work {
            Work::Reclaim(exposure) => post.reclaim(exposure.region),
            Work::Sleep(duration) => post.sleep(*duration),
            Work::UntilCancelled => post.until_cancelled(),
            Work::UntilClosed => post.until_closed(),
            Work::Atomic(atomic) => post.access(atomic.0.clone(), atomic.1.clone(), None),
            Work::Failed(error) => post.finished(Err(error.clone())),
            Work::Call(_) | Work::Buffer(..) | Work::Task(_) => {
                unreachable!("these are posted apart")
            }
        }
    })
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
    pub(crate) fn new(anchor: Arc<Anchor>, started: Started, finish: Finish<T, E>) -> Self {
        Self { anchor, started: ManuallyDrop::new(started), task: None, finish }
    }

    #[inline(never)]
    fn poll_task(&mut self, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        let Self { anchor, started, task, finish } = self;
        let poll = match task.as_ref().filter(|_| anchor.check_process().is_ok()) {
            Some(task) => task.poll(context.waker(), *finish, anchor),
            None => Poll::Ready(finish(take_ready(started, anchor), anchor)),
        };
        if poll.is_ready() {
            *task = None;
        } else if context::role().driving != Some(anchor.number) {
            let _ = anchor.lock().map(|mut locked| locked.driver.summon());
        }
        poll
    }

    #[inline(never)]
    fn wait_for_task(mut self) -> Result<T, E> {
        let (anchor, finish) = (self.anchor.clone(), self.finish);
        wait::block_on(anchor.driven(), pin!(poll_fn(|context| self.poll_task(context))))
            .unwrap_or_else(|error| finish(Outcome::Failed(error.mark_as_run()), &anchor))
    }
}

/// The result of an operation that has none to wait for.
#[inline]
fn take_ready(started: &mut Started, reactor: &Reactor) -> Outcome {
    #[cold]
    fn taken(reactor: &Reactor) -> Error {
        let text = "the result of this operation was already taken";
        reactor.check_process().err().unwrap_or_else(|| Error::new(ErrorKind::InvalidInput, text))
    }
    match std::mem::replace(started, Started::Over) {
        Started::Pulled(memory) => Outcome::Memory(memory),
        Started::Lent(buffer) => Outcome::Buffer(buffer),
        Started::Posted(_) | Started::Over => Outcome::Failed(taken(reactor)),
    }
}

#[inline(never)]
fn wait_otherwise(started: &mut Started, reactor: &Reactor) -> Outcome {
    match wait::check_may_block() {
        Ok(()) => take_ready(started, reactor),
        Err(error) => Outcome::Failed(error.mark_as_run()),
    }
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Blocks this thread until the operation ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`ErrorKind::WrongContext`], and cancels the operation.
    #[inline]
    pub fn wait(mut self) -> Result<T, E> {
        let outcome = match *self.started {
            Started::Posted(id) if !context::role().must_not_block => {
                self.started = ManuallyDrop::new(Started::Over);
                wait::for_result(&self.anchor, id)
            }
            _ if self.task.is_some() => return self.wait_for_task(),
            _ => wait_otherwise(&mut self.started, &self.anchor),
        };
        (self.finish)(outcome, &self.anchor)
    }

    /// Whether the result is there, so that waiting would not block. This makes no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        let Started::Posted(id) = *self.started else {
            let task = self.task.as_ref().filter(|_| self.anchor.check_process().is_ok());
            return task.is_none_or(|task| task.is_finished());
        };
        self.anchor.peek().ok().is_none_or(|mut guard| guard.state.operations().is_delivered(id))
    }
}

impl<T, E> Unpin for Pending<T, E> {}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, E>> {
        let Self { anchor, started, task, finish } = &mut *self;
        let Started::Posted(id) = **started else {
            if task.is_some() {
                return self.poll_task(context);
            }
            return Poll::Ready(finish(take_ready(started, anchor), anchor));
        };
        wait::poll_result(&self.anchor, id, context.waker()).map(|outcome| {
            self.started = ManuallyDrop::new(Started::Over);
            self.anchor.relay.help();
            (self.finish)(outcome, &self.anchor)
        })
    }
}

impl<T, E> Drop for Pending<T, E> {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn abandon(reactor: &Reactor, started: &mut Started) {
            if let Started::Posted(id) = std::mem::replace(started, Started::Over) {
                let _ = reactor.with_state(|state| state.abandon(id));
            }
        }
        if !matches!(*self.started, Started::Over) {
            abandon(&self.anchor, &mut self.started);
        }
    }
}

/// For an operation that yields nothing.
pub(crate) fn nothing(outcome: Outcome, _: &Reactor) -> Result<()> {
    if let Outcome::Failed(error) = outcome { Err(error) } else { Ok(()) }
}

/// The error of an operation that did not yield what it is for.
#[cold]
pub(crate) fn failure(outcome: Outcome) -> Error {
    let Outcome::Failed(error) = outcome else {
        debug_assert!(false, "an operation yielded {outcome:?}");
        return Error::other("an operation ended with the result of another");
    };
    error
}

impl<T, E> fmt::Debug for Operation<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("timeout", &self.terms.timeout.map(Duration::from_nanos))
            .finish_non_exhaustive()
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
