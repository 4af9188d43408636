//! The end of a stream that receives.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Streaming;
use super::flow::{Flow, StreamId, TAKEN};
use super::table::{Greeted, Shared, Table, heartbeat};
use crate::engine::{EngineHandle, Peer};
use crate::error::CallError;
use crate::message;
use crate::mutex::lock;
use crate::operation::{Operation, Pending};
use crate::reactor::Anchor;
use crate::reactor::state::closed;
use crate::rpc::Rpc;
use crate::steps::{self, bounded};
use crate::task::{Watch, race};

/// The items of a [stream](Streaming), in order. Dropping it ends the stream.
///
/// It is also a `Stream` of the `futures` crates, which ends after its first error. Its own
/// [`next`](Self::next) hides that of `StreamExt`, and can have a timeout.
///
/// ```
/// use petasos::{Engine, ErrorKind, Rpc, Streaming};
///
/// const QUIET: Rpc<(), Streaming<u32>> = Rpc::new("example.quiet");
///
/// let engine = Engine::new()?;
/// engine.register_stream(QUIET, async |sender, ()| sender.closed().await)?;
/// let mut items = engine.local_peer()?.subscribe(QUIET, &()).wait()?;
/// let late = items.next().timeout(std::time::Duration::from_millis(1)).wait();
/// assert_eq!(late.unwrap_err().kind(), Some(ErrorKind::TimedOut)); // the stream goes on
/// # Ok::<(), petasos::Error>(())
/// ```
#[must_use = "dropping a subscription ends its stream"]
pub struct Subscription<T, E = Error> {
    rpc: Rpc<(), T, E>,
    inlet: Inlet,
    anchor: Arc<Anchor>,
    /// What `poll_next` waits for, and whether that has yielded an error.
    next: Option<Pending<Option<T>, CallError<E>>>,
    has_failed: bool,
}

/// A subscription's entry in its engine's table.
struct Inlet {
    engine: EngineHandle,
    table: Arc<Table>,
    id: StreamId,
    flow: Shared,
    greeted: Greeted,
}

/// Its streams.
impl Peer {
    /// Opens a stream of `rpc`. The operation ends once the handler has begun, and its timeout is only
    /// for that: the stream lasts until either side ends it, or its link is lost.
    pub fn subscribe<A, T, E>(
        &self,
        rpc: Rpc<A, Streaming<T>, E>,
        args: &A,
    ) -> Operation<Subscription<T, E>>
    where
        A: Serialize,
        T: 'static,
        E: 'static,
    {
        let engine = self.engine.as_ref().expect("each peer that a program gets has its engine");
        let (items, name) = (rpc.cast(), rpc.name());
        let opening: Rpc<(StreamId, bool, &A), Result<()>> = rpc.cast().carrying(name, false);
        let prepared =
            Inlet::new(engine).map(|it| (self.call(opening, &(it.id, rpc.is_named(), args)), it));
        steps::operation(engine.anchor(), async move |scope| {
            let open = async {
                let (call, inlet) = prepared?;
                let what = format!("subscribing to \"{name}\" failed");
                call.within(&scope).await?.map_err(|it| it.context(what).with_fate(false))?;
                let text = format!("\"{name}\" does not reply with a stream; use Peer::call");
                let no_stream = || Error::new(ErrorKind::Protocol, text).with_fate(true);
                let (_, server, anchor) = inlet.greeted.get().ok_or_else(no_stream)?.clone();
                let report =
                    report(inlet.engine.clone(), server, inlet.id, Ends(inlet.flow.clone()));
                scope.anchor.spawn(Box::pin(report));
                Ok(Subscription { rpc: items, inlet, anchor, next: None, has_failed: false })
            };
            let result = open.await;
            || result
        })
    }
}

impl Inlet {
    fn new(engine: &EngineHandle) -> Result<Self> {
        let (table, id) =
            (Table::of(engine)?, engine.anchor().peek()?.state.links().random_bytes());
        let (flow, greeted) = (Arc::new(Watch::new(Flow::default())), Greeted::default());
        lock(&table.opening).insert(id, (flow.clone(), greeted.clone()));
        Ok(Self { engine: engine.clone(), table, id, flow, greeted })
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        if self.engine.anchor().check_process().is_err() {
            return;
        }
        lock(&self.table.opening).remove(&self.id);
        let Some((link, server, _)) = self.greeted.get() else { return };
        lock(&self.table.incoming).remove(&(*link, self.id));
        let dropped = Error::new(ErrorKind::Cancelled, "the subscription was dropped");
        if self.flow.update(|flow| flow.end.replace(Err(dropped))).is_none() {
            drop(server.notify(TAKEN, &(self.id, None)).urgent().start());
        }
    }
}

/// Ends a stream whose task is dropped with its engine.
struct Ends(Shared);

impl Drop for Ends {
    fn drop(&mut self) {
        self.0.update(|flow| flow.fail(closed()));
    }
}

/// Tells the server what has been taken, until the stream ends.
async fn report(engine: EngineHandle, server: Peer, id: StreamId, ends: Ends) {
    let (server, flow, mut reported) = (server.retrying(), &ends.0, 0);
    let report = async {
        loop {
            let news = flow.when(|flow| flow.is_worth_reporting(reported).then_some(Ok(())));
            race(news, async { engine.sleep(heartbeat(&engine)).detach().await }).await?;
            reported = flow.peek(|flow| flow.taken);
            if !server.call(TAKEN, &(id, Some(reported))).urgent().await? {
                return Err(Error::new(ErrorKind::Disconnected, "the server has given it up"));
            }
        }
    };
    let end = race(flow.when(|flow| flow.end.as_ref().map(|_| Ok(()))), report).await;
    flow.update(|flow| flow.finish(end));
}

impl<T: DeserializeOwned + 'static, E: DeserializeOwned + 'static> Subscription<T, E> {
    /// The next item, or `None` at the end. It has no timeout unless it is given or inherits one. If
    /// it times out or is dropped, no item is lost and the stream goes on.
    ///
    /// The items that have arrived come before any error. A stream that has failed keeps its error.
    #[expect(clippy::should_implement_trait, reason = "it yields an operation, and not an item")]
    pub fn next(&mut self) -> Operation<Option<T>, CallError<E>> {
        let (rpc, flow) = (self.rpc, self.inlet.flow.clone());
        let operation = steps::operation(&self.anchor, async move |scope| {
            let ready = flow.when(|it| (!it.items.is_empty() || it.end.is_some()).then_some(()));
            let waited = bounded(&scope, ready).await;
            // The item is taken only with the result.
            move || {
                let next = waited.and_then(|()| flow.update(take)).map_err(|error| {
                    error.context(format_args!("stream \"{}\"", rpc.name())).mark_as_run()
                })?;
                next.map(|item| message::decode(rpc, &item)).transpose()
            }
        });
        operation.open_ended()
    }
}

fn take(flow: &mut Flow) -> Result<Option<crate::Bytes>> {
    match (flow.items.front(), &flow.end) {
        (Some(item), _) if message::is_error(item) => Ok(Some(item.clone())),
        (Some(_), _) => Ok(flow.take()),
        (None, Some(end)) => end.clone().map(|()| None),
        (None, None) => Err(Error::new(ErrorKind::InvalidInput, "wait for one item at a time")),
    }
}

impl<T: DeserializeOwned + 'static, E: DeserializeOwned + 'static> futures_core::Stream
    for Subscription<T, E>
{
    type Item = Result<T, CallError<E>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let mut next = self.next.take().unwrap_or_else(|| self.next().start());
        let poll = Pin::new(&mut next).poll(context);
        self.next = poll.is_pending().then_some(next);
        self.has_failed = matches!(poll, Poll::Ready(Err(_)));
        poll.map(Result::transpose)
    }
}

impl<T, E> fmt::Debug for Subscription<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("rpc", &self.rpc.name()).finish_non_exhaustive()
    }
}
