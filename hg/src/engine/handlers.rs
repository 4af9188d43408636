//! How each kind of handler is run.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use petasos_bulk::receiving_inline;
use petasos_na::{Payload, Result, catch};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Span;

use super::answer::{Serving, contain, encode, logged};
use super::registry::Handler;
use super::{Call, Responder};
use crate::codec;
use crate::reactor::state::{Fate, Parent, too_late};
use crate::reactor::{World, context};
use crate::rpc::Header;

pub(super) fn asynchronous<A, R, E, F, Fut>(handler: F) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: FnOnce(Call, A) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<R, E>> + Send + 'static,
{
    let mut slot = None;
    Box::new(move |serving| match &serving.caller.engine.0.spawner {
        None => run_in_place(serving, &handler, &mut slot),
        Some(spawn) => {
            let task = Box::pin(task_for(serving, handler.clone()));
            context::switch_to(None);
            // If this panics or drops the task, the task's answer goes out as an error.
            spawn(task);
        }
    })
}

pub(super) fn blocking<A, R, E, F>(handler: Arc<F>) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: Fn(Call, A) -> Result<R, E> + Send + Sync + 'static,
{
    Box::new(move |serving| {
        let (handler, span, call) = (handler.clone(), serving.span(), serving.call());
        let (name, tally, request) =
            (serving.entry.name, serving.entry.tally.clone(), &mut *serving.request);
        let (served, arrived, mut payload) =
            (request.served, request.arrived, std::mem::take(&mut request.payload));
        let reactor = Arc::clone(&call.engine().0.anchor);
        let (dispatched, hold) = (reactor.now(), reactor.world.as_ref().map(World::hold));
        let estimate = tally.estimate();
        let job = move || {
            let (_hold, _entered, _context) =
                (hold, span.enter(), context::enter_blocking(&served.call));
            let started = reactor.now();
            let verdict = contain(|| {
                call.check()?;
                // Less may have been known of the handler when this call began to wait.
                if started > served.last_start(arrived, tally.estimate()) {
                    return Err(too_late("a worker", "workers"));
                }
                let result = handler(call, arguments(&served.call, &mut payload)?);
                tally.learn(reactor.now() - started);
                encode(&result, served.one_way, &mut payload)
            });
            tally.record(reactor.now() - dispatched, 1, verdict == Ok(true));
            (verdict.map_err(|error| logged(name, error)), payload)
        };
        request.fate = Fate::Blocking(Box::new((Box::new(job), estimate)));
    })
}

pub(super) fn deferred<A, R, E, F>(handler: Arc<F>) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: Fn(Call, A, Responder<R, E>) + Send + Sync + 'static,
{
    Box::new(move |serving| {
        let (span, call, request) = (serving.span(), serving.call(), &mut *serving.request);
        let _entered = span.enter();
        match contain(|| arguments(&request.served.call, &mut request.payload)) {
            // If it panics, the responder is dropped and answers.
            Ok(args) => _ = catch(|| handler(call, args, Responder::new(serving.defer()))),
            Err(error) => serving.answer(Err(error)),
        }
    })
}

/// Decodes a request, and leaves its buffer empty.
#[inline]
fn arguments<A: DeserializeOwned>(call: &Parent, request: &mut Payload) -> Result<A> {
    let bytes = request.get(size_of::<Header>()..).unwrap_or_default();
    let decoded = receiving_inline(call.task(), || codec::decode(bytes));
    request.reset();
    decoded.map_err(|error| error.context("the peer cannot decode the arguments"))
}

/// Polls a handler's future as part of its call.
fn step<F: Future>(
    call: &Parent,
    span: &Span,
    future: Pin<&mut F>,
    context: &mut Context<'_>,
) -> Poll<Result<F::Output>> {
    let (_entered, _context) = (span.enter(), context::enter_async(call));
    match contain(|| Ok(future.poll(context))) {
        Ok(poll) => poll.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    }
}

/// Polls a handler once, in a pinned slot that the next call reuses. Only a handler that has to
/// wait takes the slot with it, and becomes a task.
#[inline]
fn run_in_place<A, R, E, F, Fut>(
    serving: &mut Serving<'_>,
    handler: &F,
    idle_slot: &mut Option<Pin<Box<Option<Fut>>>>,
) where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Clone,
    Fut: Future<Output = Result<R, E>> + Send + 'static,
{
    let (span, mut slot) = (serving.span(), idle_slot.take().unwrap_or_else(|| Box::pin(None)));
    let first = span.in_scope(|| {
        contain(|| {
            let args = arguments(&serving.request.served.call, &mut serving.request.payload)?;
            slot.set(Some(handler.clone()(serving.call(), args)));
            let poll = poll_slot(&mut slot, &mut Context::from_waker(Waker::noop()));
            let Poll::Ready(result) = &poll else { return Ok(None) };
            slot.set(None);
            encode(result, serving.request.served.one_way, &mut serving.request.payload).map(Some)
        })
    });
    match first {
        Ok(Some(succeeded)) => {
            serving.answer(Ok(succeeded));
            *idle_slot = Some(slot);
        }
        Ok(None) => {
            let (mut answer, call) = (serving.defer(), serving.request.served.call);
            let mut future = poll_fn(move |context| poll_slot(&mut slot, context));
            let (seat, name) = (serving.caller.engine.0.clone(), serving.entry.name);
            let task = poll_fn(move |context| {
                let began = seat.anchor.coarse_time();
                let poll = step(&call, &span, Pin::new(&mut future), context);
                seat.check_blocked(name, seat.anchor.coarse_time() - began);
                poll.map(|result| answer.send(result))
            });
            serving.caller.engine.0.anchor.spawn(task);
        }
        Err(error) => serving.answer(Err(error)),
    }
}

#[inline]
fn poll_slot<F: Future>(
    slot: &mut Pin<Box<Option<F>>>,
    context: &mut Context<'_>,
) -> Poll<F::Output> {
    slot.as_mut().as_pin_mut().map_or(Poll::Pending, |future| future.poll(context))
}

/// The whole of a call, for another executor.
fn task_for<A, R, E, F, Fut>(
    serving: &mut Serving<'_>,
    handler: F,
) -> impl Future<Output = ()> + Send + use<A, R, E, F, Fut>
where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Send,
    Fut: Future<Output = Result<R, E>> + Send,
{
    let (span, call, parent) = (serving.span(), serving.call(), serving.request.served.call);
    let (mut answer, mut payload) = (serving.defer(), std::mem::take(&mut serving.request.payload));
    async move {
        let mut future = pin!(async move {
            call.check()?;
            let future = handler(call, arguments(&parent, &mut payload)?);
            Ok(future.await)
        });
        poll_fn(|context| {
            step(&parent, &span, future.as_mut(), context)
                .map(|result| answer.send(result.flatten()))
        })
        .await;
    }
}
