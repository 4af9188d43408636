//! The end of a stream that sends.

use std::collections::VecDeque;
use std::fmt;
use std::future::{Future, poll_fn};
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Result, catch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Streaming;
use super::flow::{Batch, Flow, ITEMS, StreamId, WINDOW};
use super::share::Share;
use super::table::{Shared, Table, heartbeat, subscriber_left};
use crate::bytes::Bytes;
use crate::engine::{Call, EngineHandle, Peer};
use crate::message;
use crate::mutex::lock;
use crate::operation::Operation;
use crate::reactor::Anchor;
use crate::reactor::state::closed;
use crate::rpc::Rpc;
use crate::session::{PeerId, PeerInfo};
use crate::steps::{self, bounded};
use crate::task::{Turns, Watch, race};
use crate::trace::CallSpan;

/// Sends the items of one stream, from any thread. Its clones send to the same stream.
///
/// The stream ends once its handler has returned and the last clone is dropped.
///
/// ```
/// use petasos::{Engine, Error, Rpc, Streaming};
///
/// const EVENTS: Rpc<(), Streaming<u32>> = Rpc::new("example.events");
///
/// let (engine, (keep, kept)) = (Engine::new()?, std::sync::mpsc::channel());
/// engine.register_stream(EVENTS, async move |sender, ()| keep.send(sender).map_err(Error::other))?;
/// let mut events = engine.local_peer()?.subscribe(EVENTS, &()).wait()?;
/// kept.recv().unwrap().send(&7).wait()?; // the sender outlives its handler
/// assert_eq!(events.next().wait()?, Some(7));
/// # Ok::<(), petasos::Error>(())
/// ```
pub struct StreamSender<T, E = Error> {
    rpc: Rpc<(), T, E>,
    outlet: Arc<Outlet>,
}

struct Outlet {
    flow: Shared,
    /// Sends that wait for room keep their order.
    turns: Turns,
    opening: Call,
    /// The core of its link, on which it waits.
    anchor: Arc<Anchor>,
    table: Arc<Table>,
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.end(Ok(None));
    }
}

/// Its streams.
impl EngineHandle {
    /// Serves `rpc` with an async handler that replies with a [stream](Streaming).
    ///
    /// The handler runs where [others](Self::register) do, but has no deadline and holds no place under
    /// `max_calls`. The subscriber's call ends when the handler first waits, or returns. Its error ends
    /// the stream, after the items that it has sent. An `rpc` with [`max_calls`](Rpc::max_calls) is
    /// refused.
    pub fn register_stream<A, T, E, F, Fut>(
        &self,
        rpc: Rpc<A, Streaming<T>, E>,
        handler: F,
    ) -> Result<()>
    where
        A: DeserializeOwned + Send + 'static,
        T: Serialize + 'static,
        E: Serialize + 'static,
        F: FnOnce(StreamSender<T, E>, A) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send + 'static,
    {
        if rpc.limit().is_some() {
            let name = rpc.name();
            let text =
                format!("the stream \"{name}\" cannot have max_calls; use limits.max_streams");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let (table, items) = (Table::of(self)?, rpc.cast::<(), T, E>());
        // A refusal is no handler's error, which would count as having run.
        let opening: Rpc<(StreamId, bool, A), Result<()>> = rpc.cast();
        self.register(opening, async move |call: Call, (id, named, args)| {
            let (outlet, place) = match open(table, &call, id).await {
                Ok(opened) => opened,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let (sender, started) =
                (StreamSender { rpc: items.named_if(named), outlet }, Arc::new(Watch::new(false)));
            let run = Run {
                sender: sender.clone(),
                started: started.clone(),
                is_over: false,
                _place: place,
            };
            let task = run.handler(CallSpan::current(), async move { handler(sender, args).await });
            call.engine().spawn_handler(Box::pin(task));
            Ok(started.when(|started| started.then_some(Ok(()))).await)
        })
    }
}

/// Greets the subscriber, which so learns the link, and starts to pass items on.
async fn open(table: Arc<Table>, call: &Call, id: StreamId) -> Result<(Arc<Outlet>, Arc<Share>)> {
    let (engine, key) = (call.engine().clone(), (call.caller().id(), id));
    let limit = engine.anchor().settings.config.limits.max_streams as u64;
    let place = Arc::new(table.places.take(key.0, 1, limit).ok_or_else(|| {
        let text = "the peer has too many streams; end some, or raise its limits.max_streams";
        Error::new(ErrorKind::Exhausted, text)
    })?);
    let flow = Arc::new(Watch::new(Flow::default()));
    if !Arc::ptr_eq(lock(&table.outgoing).entry(key).or_insert_with(|| flow.clone()), &flow) {
        return Err(Error::new(ErrorKind::Protocol, "protocol error: the stream is already open"));
    }
    let pump = Pump { table: table.clone(), key, flow: flow.clone(), _place: place.clone() };
    let greeting = call.peer().call(ITEMS, &Batch { id, items: [].into(), end: None });
    match greeting.urgent().timeout(call.remaining()).await.map_err(Error::from) {
        Ok(true) => engine.anchor().spawn(Box::pin(pump.run(engine.clone(), call.peer()))),
        Err(error) if error.kind() != ErrorKind::UnknownRpc => {
            return Err(Error::new(error.kind(), error));
        }
        _ => {
            let text = "it replies with a stream; call it with Peer::subscribe";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
    }
    let anchor = engine.anchor().clone();
    Ok((
        Arc::new(Outlet { anchor, flow, turns: Turns::default(), opening: call.clone(), table }),
        place,
    ))
}

/// A run of a handler.
struct Run<T, E> {
    sender: StreamSender<T, E>,
    started: Arc<Watch<bool>>,
    is_over: bool,
    _place: Arc<Share>,
}

impl<T, E> Drop for Run<T, E> {
    /// A spawner that drops it must not make the stream look complete.
    fn drop(&mut self) {
        if !self.is_over {
            let error = Error::new(ErrorKind::HandlerFailed, "the handler was dropped");
            self.sender.outlet.flow.update(|flow| flow.fail(error));
            self.started.update(|started| *started = true);
        }
    }
}

impl<T: Serialize, E: Serialize> Run<T, E> {
    async fn handler(mut self, traced: CallSpan, future: impl Future<Output = Result<(), E>>) {
        let mut future = pin!(future);
        let result = poll_fn(|context| {
            let poll = catch(|| {
                let _entered = traced.enter();
                let end = |error| self.sender.end(Err(error));
                future.as_mut().poll(context).map(|result| result.unwrap_or_else(end))
            });
            self.started.update(|started| *started = true);
            poll.map_or_else(|message| Poll::Ready(Err(message)), |poll| poll.map(Ok))
        });
        if let Err(message) = result.await {
            let error =
                Error::new(ErrorKind::HandlerFailed, format!("the handler panicked: {message}"));
            self.sender.outlet.flow.update(|flow| flow.fail(error));
        }
        self.is_over = true;
    }
}

/// The task that takes a stream's items to its subscriber, one batch at a time.
struct Pump {
    table: Arc<Table>,
    key: (PeerId, StreamId),
    flow: Shared,
    _place: Arc<Share>,
}

impl Pump {
    async fn run(self, engine: EngineHandle, subscriber: Peer) {
        let (id, subscriber) = (self.key.1, subscriber.retrying());
        let pump = async {
            loop {
                let news = self
                    .flow
                    .when(|it| (!it.items.is_empty() || it.end.is_some()).then_some(Ok(())));
                race(news, async { engine.sleep(heartbeat(&engine)).detach().await }).await?;
                let (items, _held, end) =
                    self.flow.peek(|it| (take(&mut it.items), take(&mut it.held), it.end.clone()));
                let is_last = end.is_some();
                deliver(&subscriber, id, items, end).await?;
                if is_last {
                    return Ok::<_, Error>(());
                }
            }
        };
        if let Err(error) = pump.await {
            self.flow.update(|flow| flow.fail(error.clone()));
            // The link may be well, as after an item that is too large.
            let _ = deliver(&subscriber, id, [].into(), Some(Err(error))).await;
        }
    }
}

/// Sends `items` and `end` in one call, or in several if that is too large for the link.
async fn deliver(
    subscriber: &Peer,
    id: StreamId,
    mut items: VecDeque<Bytes>,
    end: Option<Result<()>>,
) -> Result<()> {
    let mut most = items.len();
    loop {
        let first = items.drain(..most.min(items.len())).collect();
        let batch = Batch { id, items: first, end: end.clone().filter(|_| items.is_empty()) };
        match subscriber.call(ITEMS, &batch).urgent().await.map_err(Error::from) {
            Ok(true) if items.is_empty() => return Ok(()),
            Ok(true) => {}
            Ok(false) => return Err(subscriber_left()),
            Err(error) if error.kind() == ErrorKind::TooLarge && batch.items.len() > 1 => {
                most = batch.items.len() / 2;
                items = batch.items.into_iter().chain(items).collect();
            }
            Err(error) => return Err(error),
        }
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        lock(&self.table.outgoing).remove(&self.key);
        self.flow.update(|flow| {
            (flow.items, flow.held) = Default::default();
            flow.fail(closed());
        });
    }
}

impl Outlet {
    /// The window bounds what small items hold. A large one needs a share of the memory for such.
    fn charge(&self, item: Bytes) -> Result<(Bytes, Option<Share>)> {
        let limit = self.anchor.settings.config.limits.max_buffered;
        let (peer, len) = (self.opening.caller().id(), item.len() as u64);
        let share = || {
            let text = "too many large items wait for this peer; send them by bulk transfer, or \
                        raise limits.max_buffered";
            let share = self.table.memory.take(peer, len, limit);
            share.ok_or_else(|| Error::new(ErrorKind::Exhausted, text))
        };
        Ok((item, (len > WINDOW).then(share).transpose()?))
    }

    /// Adds `item` if there is room, and otherwise leaves it.
    fn offer(&self, (item, share): &mut (Bytes, Option<Share>)) -> Result<bool> {
        self.flow.update(|flow| match &flow.end {
            Some(Err(error)) => Err(error.clone()),
            Some(Ok(())) => Err(Error::new(ErrorKind::InvalidInput, "the stream has been ended")),
            None if flow.has_room() => {
                flow.add(take(item));
                flow.held.extend(share.take());
                Ok(true)
            }
            None => Ok(false),
        })
    }

    /// Ends the stream, perhaps after a `last` item. A forked child must wake none of its parent's tasks.
    fn end(&self, last: Result<Option<Bytes>>) {
        if self.anchor.check_process().is_ok() {
            self.flow.update(|flow| {
                if flow.end.is_none() {
                    let end = last.map(|last| last.into_iter().for_each(|last| flow.add(last)));
                    flow.finish(end);
                }
            });
        }
    }

    fn failed(&self, name: &str, error: Error) -> Error {
        let to = self.opening.caller();
        error.context(format_args!("cannot send to the stream \"{name}\" of {to}")).mark_as_run()
    }
}

impl<T: Serialize, E: Serialize> StreamSender<T, E> {
    /// Sends `item`, which is encoded now. It waits while the subscriber is 64 KiB behind, with no
    /// timeout unless it has or inherits one, and fails once the stream has ended.
    ///
    /// An item over 64 KiB fails with [`ErrorKind::Exhausted`], and the stream goes on without it,
    /// while such items for this peer fill its share of [`max_buffered`](crate::Limits::max_buffered).
    pub fn send(&self, item: &T) -> Operation<()> {
        let (outlet, name, item) =
            (self.outlet.clone(), self.rpc.name(), message::reply(self.rpc, item));
        let operation = steps::operation(&self.outlet.anchor, async move |scope| {
            let send = async {
                let (mut item, _turn) = (outlet.charge(item?)?, outlet.turns.take().await);
                while !outlet.offer(&mut item)? {
                    outlet.flow.when(|it| (it.has_room() || it.end.is_some()).then_some(())).await;
                }
                Ok(())
            };
            let result = bounded(&scope, send).await.flatten();
            let result = result.map_err(|error| outlet.failed(name, error));
            || result
        });
        operation.open_ended()
    }

    /// Sends `item` if that needs no wait. Otherwise it fails with [`ErrorKind::Exhausted`], and the
    /// stream goes on without it.
    pub fn try_send(&self, item: &T) -> Result<()> {
        let send = || {
            self.outlet.anchor.check_process()?;
            let mut item = self.outlet.charge(message::reply(self.rpc, item)?)?;
            let text = "the subscriber is too far behind";
            let sent = self.outlet.turns.is_idle() && self.outlet.offer(&mut item)?;
            if sent { Ok(()) } else { Err(Error::new(ErrorKind::Exhausted, text)) }
        };
        send().map_err(|error| self.outlet.failed(self.rpc.name(), error))
    }

    /// Ends the stream after the items that have been sent, unless it has ended.
    pub fn end(&self, result: Result<(), E>) {
        self.outlet.end(result.err().map(|error| message::error(self.rpc, &error)).transpose());
    }
}

impl<T, E> StreamSender<T, E> {
    /// Ends when the stream has: as when its subscriber leaves, or its link is lost.
    pub fn closed(&self) -> Operation<()> {
        let flow = self.outlet.flow.clone();
        let operation = steps::operation(&self.outlet.anchor, async move |scope| {
            let result = bounded(&scope, flow.when(|flow| flow.end.as_ref().map(drop))).await;
            || result
        });
        operation.open_ended()
    }

    /// The engine that is serving it.
    pub fn engine(&self) -> &EngineHandle {
        self.outlet.opening.engine()
    }

    /// Who has subscribed.
    pub fn caller(&self) -> &PeerInfo {
        self.outlet.opening.caller()
    }

    /// The subscriber, to call back, or to reach the memory behind its handles.
    pub fn peer(&self) -> Peer {
        self.outlet.opening.peer()
    }
}

impl<T, E> Clone for StreamSender<T, E> {
    fn clone(&self) -> Self {
        Self { rpc: self.rpc, outlet: self.outlet.clone() }
    }
}

impl<T, E> fmt::Debug for StreamSender<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSender").field("rpc", &self.rpc.name()).finish_non_exhaustive()
    }
}
