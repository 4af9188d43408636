//! Registering handlers, and how each kind is run.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use petasos_na::engine::{Parent, Payload, World, catch};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Span;

use crate::answer::{Serving, contain, encode};
use crate::registry::{Entry, Handler};
use crate::rpc::Header;
use crate::{Call, EngineHandle, Responder, Result, Rpc, codec};

impl EngineHandle {
    /// Serves `rpc` with an async handler, which is cloned for each call.
    ///
    /// It runs in the progress loop, unless the engine has a [spawner](crate::Builder::spawner), so
    /// it must not block or compute for long. A panic fails that call alone.
    ///
    /// ```
    /// # use std::sync::{Arc, atomic::{AtomicU64, Ordering}};
    /// const ADD: petasos::Rpc<u64, u64> = petasos::Rpc::new("counter.add");
    /// # let engine = petasos::Engine::new()?;
    /// let total = Arc::new(AtomicU64::new(0));
    /// engine.register(ADD, async move |_call, amount| Ok(total.fetch_add(amount, Ordering::Relaxed)))?;
    /// # Ok::<(), petasos::Error>(())
    /// ```
    pub fn register<A, R, E, F, Fut>(&self, rpc: Rpc<A, R, E>, handler: F) -> Result<()>
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        E: Serialize + 'static,
        F: FnOnce(Call, A) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<R, E>> + Send + 'static,
    {
        let mut slot = None;
        self.add(
            rpc,
            Box::new(move |serving, payload| match &serving.engine.0.spawner {
                None => run_inline(serving, payload, &handler, &mut slot),
                Some(spawn) => match contain(|| Ok(task_for(serving, payload, handler.clone()))) {
                    // If this panics or drops the task, the task's answer goes out as an error.
                    Ok(task) => _ = catch(|| spawn(Box::pin(task))),
                    Err(error) => serving.fail(error),
                },
            }),
        )
    }

    /// Serves `rpc` with a handler that may block. It runs on one of the engine's
    /// [`workers`](crate::Config::workers); a call that expires while it waits for one never starts.
    pub fn register_blocking<A, R, E, F>(&self, rpc: Rpc<A, R, E>, handler: F) -> Result<()>
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        E: Serialize + 'static,
        F: Fn(Call, A) -> Result<R, E> + Send + Sync + 'static,
    {
        let (workers, handler) =
            (self.attached(|attached| attached.workers.start())?, Arc::new(handler));
        self.add(
            rpc,
            Box::new(move |serving, mut payload| {
                let (mut answer, handler) = (serving.defer(), handler.clone());
                let (span, call, parent) = (serving.span(), serving.call(), *serving.parent);
                let hold = serving.engine.0.node.world().map(World::hold);
                // A job that no worker takes is dropped, which answers it.
                let _ = workers.send(Box::new(move || {
                    let (_hold, _entered) = (hold, span.enter());
                    let run = || {
                        call.check()?;
                        Ok(handler(call, arguments(&mut payload)?))
                    };
                    answer.send(parent.enter_blocking(|| contain(run)));
                }));
            }),
        )
    }

    /// Serves `rpc` with a handler that hands the reply to a [`Responder`], now or later. It runs in
    /// the progress loop, and must not block.
    pub fn register_deferred<A, R, E, F>(&self, rpc: Rpc<A, R, E>, handler: F) -> Result<()>
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        E: Serialize + 'static,
        F: Fn(Call, A, Responder<R, E>) + Send + Sync + 'static,
    {
        self.add(
            rpc,
            Box::new(move |serving, mut payload| {
                let (span, call) = (serving.span(), serving.call());
                let _entered = span.enter();
                serving.parent.enter_async(|| match contain(|| arguments(&mut payload)) {
                    // If it panics, the responder is dropped and answers.
                    Ok(args) => {
                        let responder = Responder::new(serving.defer());
                        let _ = catch(|| handler(call, args, responder));
                    }
                    Err(error) => serving.fail(error),
                });
            }),
        )
    }

    /// Stops serving `rpc`. Calls that the engine has already taken up still run.
    pub fn unregister<A, R, E>(&self, rpc: Rpc<A, R, E>) -> Result<()> {
        self.attached(|attached| attached.registry.remove(rpc.name(), rpc.header()))?.retire();
        Ok(())
    }

    fn add<A, R, E>(&self, rpc: Rpc<A, R, E>, handler: Handler) -> Result<()> {
        let entry = Entry::new(rpc.name(), rpc.header(), handler);
        self.attached(|attached| attached.registry.insert(&entry))
    }
}

/// Decodes a request, and leaves its buffer empty.
#[inline(always)]
fn arguments<A: DeserializeOwned>(request: &mut Payload) -> Result<A> {
    let decoded = codec::decode(request.get(size_of::<Header>()..).unwrap_or_default());
    request.reset();
    decoded.map_err(|error| error.context("the peer cannot decode the arguments"))
}

/// Polls a handler's future as part of its call.
#[inline]
fn step<F: Future>(
    parent: Parent,
    span: &Span,
    future: Pin<&mut F>,
    context: &mut Context<'_>,
) -> Poll<Result<F::Output>> {
    let _entered = span.enter();
    match parent.enter_async(|| contain(|| Ok(future.poll(context)))) {
        Ok(poll) => poll.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    }
}

/// Polls a handler once, in a pinned slot that the next call reuses. Only a handler that has to
/// wait takes the slot with it, and becomes a task.
#[inline]
fn run_inline<A, R, E, F, Fut>(
    serving: &mut Serving<'_>,
    mut payload: Payload,
    handler: &F,
    idle_slot: &mut Option<Pin<Box<Option<Fut>>>>,
) where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Clone,
    Fut: Future<Output = Result<R, E>> + Send + 'static,
{
    let (parent, span) = (serving.parent, serving.span());
    let mut slot = idle_slot.take().unwrap_or_else(|| Box::pin(None));
    let first = {
        let _entered = span.enter();
        parent.enter_async(|| {
            contain(|| {
                slot.set(Some(handler.clone()(serving.call(), arguments(&mut payload)?)));
                let poll = poll_slot(&mut slot, &mut Context::from_waker(Waker::noop()));
                let Poll::Ready(result) = &poll else { return Ok(Poll::Pending) };
                slot.set(None);
                encode(result, serving.one_way, &mut payload).map(Poll::Ready)
            })
        })
    };
    match first {
        Ok(Poll::Ready(succeeded)) => {
            serving.answer(Ok(succeeded), payload);
            *idle_slot = Some(slot);
        }
        Ok(Poll::Pending) => {
            let (mut answer, parent) = (serving.defer(), *parent);
            let mut future = poll_fn(move |context| poll_slot(&mut slot, context));
            let task = poll_fn(move |context| {
                step(parent, &span, Pin::new(&mut future), context)
                    .map(|result| answer.send(result))
            });
            serving.engine.0.node.spawn(task);
        }
        Err(error) => serving.fail(error),
    }
}

#[inline(always)]
fn poll_slot<F: Future>(
    slot: &mut Pin<Box<Option<F>>>,
    context: &mut Context<'_>,
) -> Poll<F::Output> {
    match slot.as_mut().as_pin_mut() {
        Some(future) => future.poll(context),
        None => Poll::Pending,
    }
}

/// The whole of a call, for another executor.
fn task_for<A, R, E, F, Fut>(
    serving: &Serving<'_>,
    mut payload: Payload,
    handler: F,
) -> impl Future<Output = ()> + Send + use<A, R, E, F, Fut>
where
    A: DeserializeOwned,
    R: Serialize,
    E: Serialize,
    F: FnOnce(Call, A) -> Fut + Send,
    Fut: Future<Output = Result<R, E>> + Send,
{
    let (mut answer, parent) = (serving.defer(), *serving.parent);
    let (span, call) = (serving.span(), serving.call());
    async move {
        let mut future = pin!(async move {
            call.check()?;
            let future = handler(call, arguments(&mut payload)?);
            Ok(future.await)
        });
        poll_fn(|context| {
            step(parent, &span, future.as_mut(), context)
                .map(|result| answer.send(result.flatten()))
        })
        .await;
    }
}
