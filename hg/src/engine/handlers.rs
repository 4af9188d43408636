//! How each kind of handler is run.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use petasos_bulk::receiving_inline;
use petasos_na::{Error, Payload, Result, catch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::answer::{contain, encode, logged, panicked};
use super::registry::Handler;
use super::run::Run;
use super::{Call, Responder};
use crate::codec::Encoding;
use crate::reactor::state::{Detour, Fate, Parent, Request, Served, too_late};
use crate::reactor::{World, context};
use crate::rpc::Header;
use crate::trace::CallSpan;

/// Where the arguments of a request without an envelope begin.
const PLAIN: usize = size_of::<Header>();

pub(super) fn asynchronous<A, R, E, F, Fut>(handler: F) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: FnOnce(Call, A) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<R, E>> + Send + 'static,
{
    let mut slot = Box::pin(None);
    Box::new(move |run, requests| match run.engine().0.spawner {
        None => run.each(requests, |run, request| run_in_place(run, request, &handler, &mut slot)),
        Some(_) => run.each(requests, |run, request| {
            let task = Box::pin(task_for(run, request, handler.clone()));
            context::switch_to(None);
            // If this panics or drops the task, the task's answer goes out as an error.
            if let Some(spawn) = &run.engine().0.spawner {
                spawn(task);
            }
        }),
    })
}

pub(super) fn blocking<A, R, E, F>(handler: Arc<F>) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: Fn(Call, A) -> Result<R, E> + Send + Sync + 'static,
{
    let start = move |run: &Run<'_>, request: &mut Request| {
        let (handler, scope, call) = (handler.clone(), run.scope(), run.call(request));
        let (name, tally) = (run.entry.name, run.entry.tally.clone());
        let (served, arrived, mut payload) =
            (request.served, request.arrived, std::mem::take(&mut request.payload));
        let reactor = Arc::clone(&call.engine().0.anchor);
        let (dispatched, hold) = (reactor.now(), reactor.world.as_ref().map(World::hold));
        let (estimate, listed) = (tally.estimate(), run.list(request));
        let job = move || {
            let (_held, _entered, _context) =
                ((hold, listed), scope.enter(), context::enter_blocking(&served.call));
            let started = reactor.now();
            let verdict = contain(|| {
                call.check()?;
                // Less may have been known of the handler when this call began to wait.
                if started > served.last_start(arrived, tally.estimate()) {
                    return Err(too_late("a worker", "workers"));
                }
                let result = handler(call, arguments(&served, &mut payload)?);
                tally.learn(reactor.now() - started);
                encode(&result, &served, &mut payload)
            });
            tally.record(reactor.now() - dispatched, 1, verdict == Ok(true));
            (verdict.inspect_err(|error| logged(name, error)), payload)
        };
        request.divert(Detour::Job(Box::new(job), estimate));
    };
    Box::new(move |run, requests| run.each(requests, &start))
}

pub(super) fn deferred<A, R, E, F>(handler: Arc<F>) -> Handler
where
    A: DeserializeOwned + 'static,
    R: Serialize + 'static,
    E: Serialize + 'static,
    F: Fn(Call, A, Responder<R, E>) + Send + Sync + 'static,
{
    Box::new(move |run, requests| {
        run.each(requests, |run, request| {
            match contain(|| arguments(&request.served, &mut request.payload)) {
                // If it panics, the responder is dropped and answers.
                Ok(args) => {
                    _ = catch(|| {
                        handler(run.call(request), args, Responder::new(run.defer(request)))
                    })
                }
                Err(error) => request.fail(error),
            }
        })
    })
}

/// Decodes a request, and leaves it empty.
#[inline(never)]
fn arguments<A: DeserializeOwned>(served: &Served, request: &mut Payload) -> Result<A> {
    decode_from(served.arguments_at.into(), &served.call, request, |it| served.encoding.decode(it))
}

#[inline]
fn decode_from<A>(
    start: usize,
    call: &Parent,
    request: &mut Payload,
    decode: impl FnOnce(&[u8]) -> Result<A>,
) -> Result<A> {
    #[cold]
    fn undecodable(error: Error) -> Error {
        error.context("the peer cannot decode the arguments")
    }
    let bytes = request.get(start..).unwrap_or_default();
    let decoded = receiving_inline(call.task(), || decode(bytes));
    request.reset();
    decoded.map_err(undecodable)
}

/// Polls a handler's future as part of its call.
fn step<F: Future>(
    call: &Parent,
    scope: &CallSpan,
    future: Pin<&mut F>,
    context: &mut Context<'_>,
) -> Poll<Result<F::Output>> {
    let (_entered, _context) = (scope.enter(), context::enter_async(call));
    match contain(|| Ok(future.poll(context))) {
        Ok(poll) => poll.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    }
}

/// Polls a handler once, in a pinned slot that the next call reuses. Only a handler that has to
/// wait takes the slot with it, and becomes a task.
#[inline]
fn run_in_place<A, R, E, F, Fut>(
    run: &Run<'_>,
    request: &mut Request,
    handler: &F,
    slot: &mut Pin<Box<Option<Fut>>>,
) where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Clone,
    Fut: Future<Output = Result<R, E>> + Send + 'static,
{
    let caught = catch(|| {
        let Request { served, payload, .. } = request;
        let decoded = match served.arguments_at.into() {
            PLAIN => {
                decode_from(PLAIN, &served.call, payload, |it| Encoding::Positional.decode(it))
            }
            _ => arguments(served, payload),
        };
        match decoded {
            Ok(args) => slot.set(Some(handler.clone()(run.call(request), args))),
            Err(error) => return request.fail(error),
        }
        let poll = poll_slot(slot, &mut Context::from_waker(Waker::noop()));
        let Poll::Ready(result) = poll else { return go_on_as_task(run, request, slot) };
        slot.set(None);
        let verdict = encode(&result, &request.served, &mut request.payload);
        drop(result);
        request.answer(verdict);
    });
    if let Err(message) = caught {
        if request.fate == Fate::Unserved {
            request.fail(panicked(&message));
        }
        slot.set(None);
    }
}

#[inline(never)]
fn go_on_as_task<R: Serialize, E: Serialize>(
    run: &Run<'_>,
    request: &mut Request,
    slot: &mut Pin<Box<Option<impl Future<Output = Result<R, E>> + Send + 'static>>>,
) {
    let (mut answer, call, scope) = (run.defer(request), request.served.call, run.scope());
    let mut slot = std::mem::replace(slot, Box::pin(None));
    let mut future = poll_fn(move |context| poll_slot(&mut slot, context));
    let (seat, name) = (run.engine().0.clone(), run.entry.name);
    let task = poll_fn(move |context| {
        let began = seat.anchor.coarse_time();
        let poll = step(&call, &scope, Pin::new(&mut future), context);
        seat.check_blocked(name, began, seat.anchor.coarse_time());
        poll.map(|result| answer.send(result))
    });
    run.engine().0.anchor.spawn(task);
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
    run: &Run<'_>,
    request: &mut Request,
    handler: F,
) -> impl Future<Output = ()> + Send + use<A, R, E, F, Fut>
where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Send,
    Fut: Future<Output = Result<R, E>> + Send,
{
    let (scope, call, served) = (run.scope(), run.call(request), request.served);
    let (mut answer, mut payload) = (run.defer(request), std::mem::take(&mut request.payload));
    async move {
        let mut future = pin!(async move {
            call.check()?;
            let future = handler(call, arguments(&served, &mut payload)?);
            Ok(future.await)
        });
        poll_fn(|context| {
            step(&served.call, &scope, future.as_mut(), context)
                .map(|result| answer.send(result.flatten()))
        })
        .await;
    }
}
