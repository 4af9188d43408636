//! The methods of an engine.

use std::any::Any;
use std::fmt;
use std::future::{Future, IntoFuture};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::memory::{Readable, Word, Writable};
use petasos_bulk::{RemoteRead, RemoteWrite};
use petasos_na::{Addr, Error, ErrorKind, Result, ToAddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::domain::Seat;
use super::offload::{offload, offload_own};
use super::registry::{Entry, Handler, Registry};
use super::{
    Call, HandlerTask, Peer, PeerEvent, Responder, Source, Stats, handlers, insight, signals,
};
use crate::memory::{ExposedAtomics, ExposedRead, ExposedReadWrite, ExposedWrite, Pool, Scope};
use crate::operation::{Operation, Work, nothing};
use crate::reactor::{Anchor, wait};
use crate::rpc::Rpc;
use crate::status::Status;
use crate::{addr_file, steps};

/// A reference to an [`Engine`](crate::Engine) that does not keep it running. Clone it into handlers
/// and threads.
#[derive(Clone)]
pub struct EngineHandle(pub(super) Arc<Seat>);

/// Its peers, its progress and its end.
impl EngineHandle {
    /// Where it listens: give this to clients. It is empty if it does not listen.
    pub fn addr(&self) -> &Addr {
        &self.0.anchor.settings.addr
    }

    /// The peer at `addr`, which is connected on first use and again after its link has ended.
    ///
    /// This may block to look up a host name or to open a fabric. The engine's own address is
    /// reached without the network.
    pub fn peer(&self, addr: impl ToAddr) -> Result<Peer> {
        Ok(Peer::dial(&self.0.anchors, Some(addr.to_addr()?))?.of(self))
    }

    /// The peer whose address is in the [file](crate::addr_file) at `path`, which need not exist yet.
    ///
    /// A call reads the file whenever no link is up, so it finds a server that has restarted at another
    /// address. A worker does the reading, and nothing here blocks.
    pub fn peer_from_file(&self, path: impl AsRef<Path>) -> Result<Peer> {
        Peer::locating(self, Source::file(path.as_ref())?)
    }

    /// Waits for the file at `path` to hold an address, as [`addr_file::read`] does, but on the
    /// engine's clock and without blocking.
    pub fn read_addr_file(&self, path: impl AsRef<Path>) -> Operation<Addr> {
        let path = path.as_ref().to_owned();
        steps::operation(self.anchor(), async move |scope| {
            let (timeout, mut pause) = (scope.remaining(), Duration::from_millis(1));
            let mut missing = "it is not read";
            let read = async {
                loop {
                    let path = path.clone();
                    match offload_own(&scope, move || addr_file::look(&path)).await?? {
                        Ok(addr) => return Ok(addr),
                        Err(reason) => missing = reason,
                    }
                    steps::sleep(&scope, pause).await?;
                    pause = (2 * pause).min(addr_file::LONGEST_PAUSE);
                }
            };
            let result = read.await.map_err(|error: Error| match error.kind() {
                ErrorKind::TimedOut => addr_file::overdue(&path, missing, timeout),
                _ => error,
            });
            || result
        })
    }

    /// This engine as its own peer, whether or not it listens.
    pub fn local_peer(&self) -> Result<Peer> {
        Ok(Peer::dial(&self.0.anchors, None)?.of(self))
    }

    /// Has `observer` told of each link that comes up or ends from now on. It runs in the progress
    /// loop, and must not block.
    pub fn on_peer_event(
        &self,
        observer: impl Fn(PeerEvent) + Send + Sync + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        let observer = Arc::new(move |event| match event {
            PeerEvent::Connected { peer, info } => {
                observer(PeerEvent::Connected { peer: peer.of(&engine), info })
            }
            other => observer(other),
        });
        self.0.attached(|attached| {
            attached.observers.push(observer.clone());
            Ok(())
        })
    }

    /// Runs a future to its end on this thread, and drives the engine while it waits.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        wait::block_on(self.0.anchors.local(), std::pin::pin!(future.into_future()))
    }

    /// Drives the engine until something has happened or `timeout` has passed, and returns which.
    /// With a zero timeout it runs one round. Once the engine has closed it fails with `ShutDown`.
    /// Of several [cores](crate::Builder::cores) it drives the first.
    pub fn progress(&self, timeout: Duration) -> Result<bool> {
        wait::progress(&self.0.anchors[0], timeout)
    }

    /// A descriptor for your own event loop, of an engine without a background thread. Whenever it
    /// is readable, call [`progress`](Self::progress) with a zero timeout until that returns false.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.0.anchors[0].descriptor()
    }

    /// Sends what has been started. Of several operations started in a row, only the first leaves
    /// at once; the rest leave together, at the next wait or within about a millisecond.
    /// Of several [cores](crate::Builder::cores) it hurries only this thread's.
    pub fn flush(&self) {
        self.0.anchors.local().flush();
    }

    /// Lets `duration` pass on the engine's clock.
    pub fn sleep(&self, duration: Duration) -> Operation<()> {
        Operation::new(self.0.anchors.local(), Work::Sleep(duration), nothing)
    }

    /// Runs `step` on one of the engine's [`workers`](crate::Config::workers), where it may block or
    /// compute for long, and yields what it returns.
    ///
    /// ```
    /// const SIZE: petasos::Rpc<String, u64> = petasos::Rpc::new("file.size");
    /// # let engine = petasos::Engine::new()?;
    /// engine.register(SIZE, async |call, path| {
    ///     let metadata = call.engine().offload(|| std::fs::metadata(path)).await?;
    ///     Ok(metadata?.len())
    /// })?;
    /// # Ok::<(), petasos::Error>(())
    /// ```
    ///
    /// A step whose operation ends before a worker is free never runs. One that has begun is not
    /// interrupted, and what it returns too late is dropped. A panic fails the operation alone.
    pub fn offload<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> T + Send + 'static,
    ) -> Operation<T> {
        offload(self.0.anchors.local(), step)
    }

    /// Begins to shut down, and returns at once, so a handler may call it too.
    ///
    /// New calls are refused. Those already accepted have `grace` to finish; then they are
    /// cancelled, and the engine closes. Calling this again can only shorten the grace period.
    pub fn shutdown(&self, grace: Duration) {
        self.0.shut_down(grace);
    }

    /// Ends when the engine has closed, and has no timeout unless given one. A daemon's main
    /// thread waits for this.
    pub fn closed(&self) -> Operation<()> {
        Operation::new(&self.0.anchors[0], Work::UntilClosed, nothing).detach()
    }

    /// A snapshot of its statistics.
    pub fn stats(&self) -> Stats {
        let tallies = self.0.registries(|_, registry| Ok(registry.tallies())).unwrap_or_default();
        Stats { counters: self.0.counters(), rpcs: Registry::stats(&tallies) }
    }

    /// A snapshot of what it is doing, with all that it would show a peer.
    pub fn status(&self) -> Status {
        insight::status(self, true)
    }

    /// The same without its clients.
    #[cfg(feature = "metrics")]
    pub(crate) fn status_of_itself(&self) -> Status {
        insight::status(self, false)
    }

    /// Has SIGINT or SIGTERM begin a [`shutdown`](Self::shutdown) with this grace period, and a
    /// second one end the grace period. Once the engine has closed, they end the process again.
    pub fn shutdown_on_signals(&self, grace: Duration) -> Result<()> {
        signals::watch(&self.0.domain, grace)
    }

    /// The core for what this thread starts.
    pub(crate) fn anchor(&self) -> &Arc<Anchor> {
        self.0.anchors.local()
    }

    /// Runs the program's `task` where its async handlers run.
    pub(crate) fn spawn_handler(&self, task: HandlerTask) {
        match &self.0.spawner {
            Some(spawn) => spawn(task),
            None => self.anchor().spawn(task),
        }
    }

    /// The engine's table of streams, whose type only they know.
    pub(crate) fn streams<T: Any + Default + Send + Sync>(&self) -> Result<Arc<T>> {
        self.0.anchor.check_process()?;
        let table = self.0.streams.get_or_init(|| Arc::new(T::default()));
        Ok(table.clone().downcast().expect("there is one type of table"))
    }

    pub(super) fn wait_until(&self, work: Work) -> Operation<()> {
        Operation::new(&self.0.anchor, work, nothing)
    }
}

/// Its handlers.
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
        self.add(rpc, handler, handlers::asynchronous)
    }

    /// Serves `rpc` with a handler that may block. It runs on one of the engine's
    /// [`workers`](crate::Config::workers); a call that waits for one until it could no
    /// longer end in time never starts.
    pub fn register_blocking<A, R, E, F>(&self, rpc: Rpc<A, R, E>, handler: F) -> Result<()>
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        E: Serialize + 'static,
        F: Fn(Call, A) -> Result<R, E> + Send + Sync + 'static,
    {
        self.0.attached(|_| self.0.anchor.workers.start())?;
        self.add(rpc, Arc::new(handler), handlers::blocking)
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
        self.add(rpc, Arc::new(handler), handlers::deferred)
    }

    /// Stops serving `rpc`. Calls that the engine has already taken up still run.
    pub fn unregister<A, R, E>(&self, rpc: Rpc<A, R, E>) -> Result<()> {
        let entries = self.0.remove_handler(rpc.name(), rpc.header())?;
        entries.iter().for_each(|entry| entry.retire());
        Ok(())
    }

    fn add<A, R, E, F: Clone>(
        &self,
        rpc: Rpc<A, R, E>,
        code: F,
        kind: fn(F) -> Handler,
    ) -> Result<()> {
        let handlers = std::iter::repeat_n(code, self.0.anchors.len()).map(kind);
        let entries: Vec<_> = handlers.map(|it| Entry::new(rpc, it)).collect();
        self.0.add_handler(&entries, rpc.limit())
    }
}

/// Its own memory.
impl EngineHandle {
    /// Makes a pool of `count` buffers of `size` bytes.
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        let pool = Pool::new(&self.0.anchors, count, size)?;
        // An engine that has closed has no status to list it in.
        let _ = self.0.attached(|attached| Ok(attached.add_pool(pool.downgrade())));
        Ok(pool)
    }

    /// Lets whoever gets a handle pull from `buffer`, until it is reclaimed or dropped.
    pub fn expose_read<B: Readable>(&self, buffer: B) -> Result<ExposedRead<B>> {
        ExposedRead::new(self.0.anchors.local(), buffer)
    }

    /// Lets whoever gets a handle push into `buffer`, until it is reclaimed or dropped.
    pub fn expose_write<B: Writable>(&self, buffer: B) -> Result<ExposedWrite<B>> {
        ExposedWrite::new(self.0.anchors.local(), buffer)
    }

    /// Lets whoever gets a handle pull from `buffer` and push into it, until it is reclaimed or dropped.
    pub fn expose_read_write<B: Writable>(&self, buffer: B) -> Result<ExposedReadWrite<B>> {
        ExposedReadWrite::new(self.0.anchors.local(), buffer)
    }

    /// Lets whoever gets a handle apply atomics to words with these initial values.
    pub fn expose_atomics<W: Word>(
        &self,
        initial: impl IntoIterator<Item = W>,
    ) -> Result<ExposedAtomics<W>> {
        ExposedAtomics::new(self.0.anchors.local(), initial)
    }

    /// Runs `body` with a [`Scope`], by which it can expose any number of borrowed buffers.
    ///
    /// However `body` ends, a panic included, this blocks until no peer can touch them. So it cannot
    /// be used in an async handler.
    pub fn scope<'env, R>(&self, body: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
        Scope::run(self.0.anchors.local(), body)
    }

    /// Exposes borrowed bytes for reading while `body` runs.
    ///
    /// However `body` ends, a panic included, this blocks until no peer can touch the bytes. So it
    /// cannot be used in an async handler.
    pub fn with_exposed<R>(&self, bytes: &[u8], body: impl FnOnce(RemoteRead) -> R) -> Result<R> {
        self.scope(|scope| scope.expose_read(bytes).map(body))
    }

    /// Exposes borrowed bytes for writing while `body` runs, as [`with_exposed`](Self::with_exposed)
    /// does for reading.
    pub fn with_exposed_mut<R>(
        &self,
        bytes: &mut [u8],
        body: impl FnOnce(RemoteWrite) -> R,
    ) -> Result<R> {
        self.scope(|scope| scope.expose_write(bytes).map(body))
    }
}

impl fmt::Debug for EngineHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineHandle").field("addr", self.addr()).finish_non_exhaustive()
    }
}
