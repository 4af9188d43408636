//! Operations of several steps: a future that the progress loop runs on behalf of a `Pending`.

mod scope;
mod sync;

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind};

pub(crate) use self::scope::Scope;
pub(crate) use self::sync::{Turn, Turns, Watch};
use crate::reactor::state::{Outcome, closed};
use crate::reactor::{Anchor, Reactor, context};

/// Turns what the reactor yields into what the caller wants. It runs outside the lock.
pub(crate) type Finish<T, E> = fn(Outcome, &Reactor) -> Result<T, E>;

/// What a task yields. It becomes the operation's result on the thread that takes that.
pub(crate) trait Ending<T, E>: Send + 'static {
    fn end(self, finish: Finish<T, E>, reactor: &Reactor) -> Result<T, E>;
}

impl<T, E> Ending<T, E> for Outcome {
    fn end(self, finish: Finish<T, E>, reactor: &Reactor) -> Result<T, E> {
        finish(self, reactor)
    }
}

impl<T, E, F: FnOnce() -> Result<T, E> + Send + 'static> Ending<T, E> for F {
    fn end(self, _: Finish<T, E>, _: &Reactor) -> Result<T, E> {
        self()
    }
}

/// A task, as its `Pending` holds it. Dropping this cancels it.
pub(crate) trait Running<T, E>: Send + Sync {
    fn is_finished(&self) -> bool;
    fn poll(&self, waker: &Waker, finish: Finish<T, E>, reactor: &Reactor) -> Poll<Result<T, E>>;
}

struct Slot<O> {
    ending: Option<O>,
    /// Whether the future is gone, with an ending or without.
    over: bool,
    abandoned: bool,
}

/// One side's hold on a slot. Dropping it tells the other.
struct Hold<O>(Arc<Watch<Slot<O>>>, fn(&mut Slot<O>));

impl<O> Drop for Hold<O> {
    fn drop(&mut self) {
        self.0.update(self.1);
    }
}

/// Takes the first step of `future` here, so that what it posts keeps its order, and leaves the rest
/// to the progress loop. With `persistent` it goes on although nobody wants its result.
pub(crate) fn start<T, E, O: Ending<T, E>>(
    anchor: &Anchor,
    persistent: bool,
    future: impl Future<Output = O> + Send + 'static,
) -> Box<dyn Running<T, E>> {
    let slot = Arc::new(Watch::new(Slot { ending: None, over: false, abandoned: false }));
    let hold = Hold(slot.clone(), |slot| slot.over = true);
    let mut task = Box::pin(async move {
        let abandoned = hold.0.when(|slot| (slot.abandoned && !persistent).then_some(None));
        let ending = race(abandoned, async { Some(future.await) }).await;
        hold.0.peek(|slot| slot.ending = ending);
        hold
    });
    match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Pending => anchor.spawn(poll_fn(move |it| task.as_mut().poll(it).map(drop))),
        Poll::Ready(_) if context::may_be_eager() => {}
        // A loop over tasks that end at once must let the rounds go on.
        Poll::Ready(hold) => anchor.spawn(Box::pin(async { drop(hold) })),
    }
    Box::new(Hold(slot, |slot| slot.abandoned = true))
}

impl<T, E, O: Ending<T, E>> Running<T, E> for Hold<O> {
    fn is_finished(&self) -> bool {
        self.0.peek(|slot| slot.over)
    }

    fn poll(&self, waker: &Waker, finish: Finish<T, E>, reactor: &Reactor) -> Poll<Result<T, E>> {
        let ending = self.0.poll(&mut Some(0), waker, |slot| slot.over.then(|| slot.ending.take()));
        ending.map(|ending| match ending {
            Some(ending) => ending.end(finish, reactor),
            None => finish(Outcome::Failed(cut_short(reactor).mark_as_run()), reactor),
        })
    }
}

/// Why a task was dropped before its end.
fn cut_short(reactor: &Reactor) -> Error {
    match reactor.peek().map(|guard| guard.state.life.is_closed()) {
        Ok(false) => Error::new(ErrorKind::HandlerFailed, "the operation panicked"),
        _ => closed(),
    }
}

/// The output of whichever ends first. `first` wins a tie.
pub(crate) async fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
    let (mut first, mut second) = (pin!(first), pin!(second));
    poll_fn(|context| match first.as_mut().poll(context) {
        Poll::Pending => second.as_mut().poll(context),
        ready => ready,
    })
    .await
}

pub(crate) type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The outputs of a few futures, which run side by side.
pub(crate) async fn join<T>(futures: Vec<Boxed<'_, T>>) -> Vec<T> {
    let mut all: Vec<_> = futures.into_iter().map(|future| (future, None)).collect();
    poll_fn(|context| {
        for (future, output) in all.iter_mut().filter(|(_, output)| output.is_none()) {
            if let Poll::Ready(ready) = future.as_mut().poll(context) {
                *output = Some(ready);
            }
        }
        if all.iter().all(|(_, output)| output.is_some()) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    all.into_iter().filter_map(|(_, output)| output).collect()
}
