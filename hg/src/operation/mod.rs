//! Operations as programs hold them: before they start, and until their result is taken.

mod pending;

use std::fmt;
use std::future::IntoFuture;
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::protocol::RegionId;
use petasos_bulk::{Access, Need, OperationId, PoolBuf, Stock};
use petasos_na::provider::Time;
use petasos_na::{Error, Exclusive, Result};

pub use self::pending::Pending;
pub(crate) use self::pending::Progress;
use crate::reactor::state::{
    Outcome, Outgoing, Parent, Post, Started, State, Step, Target, Terms, call_at_once, claim,
};
use crate::reactor::{Anchor, Reactor, context, wait};
use crate::session::MAX_DEPTH;
pub(crate) use crate::task::Finish;
use crate::task::{Running, Scope};

/// The depths through which a chain of calls goes round, if none of them waits for the next.
const LOOSE_DEPTHS: u8 = 64;

/// What an operation does once it is started.
pub(crate) enum Work<T = (), E = Error> {
    Call(Outgoing),
    /// Several steps, which this starts.
    Task(Box<dyn FnOnce(Scope) -> Box<dyn Running<T, E>> + Send + Sync>),
    Atomic(Box<(Result<Target>, Access)>),
    Reclaim(Exposure),
    /// With what makes the result of a buffer that is at hand. Only starting it takes the wish.
    Buffer(Option<Wish>, fn(PoolBuf) -> Exclusive<T>),
    Step(Exclusive<Step>),
    Sleep(Duration),
    NestedWait,
    UntilCancelled,
    UntilClosed,
    /// Only ends with this error.
    Failed(Error),
}

/// A wish for a buffer of a pool.
pub(crate) struct Wish {
    pub stock: Stock,
    pub need: Need,
    /// Who will hold it, if that is no call.
    pub holder: Option<u64>,
}

impl Wish {
    #[inline]
    fn post(&self, anchor: &Anchor, terms: &Terms) -> Result<Started<PoolBuf>> {
        let eager = context::may_be_eager();
        if eager
            && anchor.has_just_begun(terms)
            && let Some(buffer) = self.stock.try_take(claim(terms.parent, self.need, None), 0)
        {
            return Ok(Started::Ready(buffer));
        }
        self.post_under_the_lock(anchor, terms, eager)
    }

    #[inline(never)]
    fn post_under_the_lock(
        &self,
        anchor: &Anchor,
        terms: &Terms,
        eager: bool,
    ) -> Result<Started<PoolBuf>> {
        anchor.with_state(|state| {
            Post::new(state, terms).buffer(&self.stock, self.need, self.holder, eager)
        })
    }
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
///
/// ```
/// # use std::time::Duration;
/// # let engine = petasos::Engine::new()?;
/// # let peer = engine.local_peer()?;
/// let first = peer.ping().timeout(Duration::from_secs(5)).start();
/// peer.ping().wait()?; // Both are under way.
/// first.wait()?;
/// # Ok::<(), petasos::Error>(())
/// ```
#[must_use = "an operation does nothing until .await, .wait() or .start()"]
pub struct Operation<T, E = Error> {
    anchor: Arc<Anchor>,
    work: Work<T, E>,
    terms: Terms,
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

    /// For a call or a step of the library's own, which waits for no other and which any handler may be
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
        let progress = match &mut self.work {
            Work::Call(call) => {
                post_call(&self.anchor, &self.terms, call).map_or(Progress::Over, Progress::Posted)
            }
            work => post(&self.anchor, &self.terms, work),
        };
        // Either way it has been left empty.
        std::mem::forget(self.work);
        Pending::new(self.anchor, progress, self.finish)
    }

    /// Starts it, and blocks this thread until it ends, driving the engine meanwhile.
    ///
    /// In an async handler this fails with [`WrongContext`](crate::ErrorKind::WrongContext), and starts nothing.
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
fn post<T, E>(anchor: &Arc<Anchor>, terms: &Terms, work: &mut Work<T, E>) -> Progress<T, E> {
    if let Work::Buffer(wish, wrap) = work
        && let Some(wish) = wish.take()
    {
        return match wish.post(anchor, terms) {
            Ok(Started::Ready(buffer)) => Progress::Ready(wrap(buffer)),
            Ok(Started::Posted(id)) => Progress::Posted(id),
            Err(_) => Progress::Over,
        };
    }
    post_other(anchor, *terms, replace(work, Work::UntilClosed))
}

#[inline(never)]
fn post_other<T, E>(anchor: &Arc<Anchor>, terms: Terms, work: Work<T, E>) -> Progress<T, E> {
    let posted = match work {
        Work::Task(start) if anchor.check_process().is_ok() => {
            return Progress::Running(start(Scope::new(anchor.clone(), terms)));
        }
        Work::Step(step) => {
            anchor.with_state(|state| Post::new(state, &terms).step(step.into_inner()))
        }
        // What must be dropped outside the lock stays in `work`.
        ref work => anchor.with_state(|state| match work {
            Work::Reclaim(exposure) => Post::new(state, &detached(terms)).reclaim(exposure.region),
            Work::Sleep(duration) => Post::new(state, &terms).sleep(*duration),
            Work::NestedWait => Post::new(state, &terms).nested_wait(),
            Work::UntilCancelled => Post::new(state, &terms).until_cancelled(),
            Work::UntilClosed => Post::new(state, &terms).until_closed(),
            Work::Atomic(it) => Post::new(state, &terms).access(it.0.clone(), it.1.clone(), None),
            Work::Failed(error) => Post::new(state, &terms).finished(Err(error.clone())),
            Work::Call(_) | Work::Buffer(..) | Work::Step(_) | Work::Task(_) => {
                unreachable!("these are posted apart")
            }
        }),
    };
    posted.map_or(Progress::Over, Progress::Posted)
}

impl<T, E: From<Error>> IntoFuture for Operation<T, E> {
    type Output = Result<T, E>;
    type IntoFuture = Pending<T, E>;

    #[inline]
    fn into_future(self) -> Pending<T, E> {
        self.start()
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
