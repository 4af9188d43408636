//! The engine: its life, its peers and its progress.

use std::fmt;
use std::future::IntoFuture;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use petasos_bulk::Bulk;
use petasos_na::engine::{Finish, Node, Work};
use petasos_na::provider::Role;

use crate::builder::Spawner;
use crate::dispatch::Dispatcher;
use crate::registry::Registry;
use crate::workers::Workers;
use crate::{Addr, Builder, BulkConfig, Operation, Peer, PeerEvent, Result, Stats, ToAddr, lock};

/// One unit of progress: it makes calls, serves them, or both. For more cores, run one on each.
///
/// Its methods are those of [`EngineHandle`]. Dropping it shuts it down with no grace period, unless
/// a [`shutdown`](EngineHandle::shutdown) has begun, and waits until it has closed. Replies and
/// one-way calls that are still on their way are sent first.
///
/// After `fork`, the child may drop an inherited engine, and any other use of it is an error.
#[derive(Debug)]
#[must_use = "dropping an engine shuts it down"]
pub struct Engine {
    handle: EngineHandle,
    background: Option<JoinHandle<()>>,
}

/// A reference to an [`Engine`] that does not keep it running. Clone it into handlers and threads.
#[derive(Clone)]
pub struct EngineHandle(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub node: Arc<Node>,
    pub bulk: Arc<Bulk>,
    pub spawner: Option<Spawner>,
    /// `None` once the engine has closed: handlers may hold handles to it, and must be let go.
    pub attached: Mutex<Option<Attached>>,
    shutting_down: AtomicBool,
}

/// What the program has attached to the engine.
pub(crate) struct Attached {
    pub registry: Registry,
    pub workers: Workers,
    pub observers: Vec<Arc<dyn Fn(PeerEvent) + Send + Sync>>,
    pub signals: Vec<crate::signals::Watcher>,
}

impl Engine {
    /// An engine with the default settings that does not listen: a client.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Begins to build an engine.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// A reference to it for handlers and threads.
    pub fn handle(&self) -> EngineHandle {
        self.handle.clone()
    }

    pub(crate) fn assemble(
        node: Arc<Node>,
        bulk: BulkConfig,
        workers: usize,
        spawner: Option<Spawner>,
    ) -> Result<Self> {
        let attached = Attached {
            registry: Registry::default(),
            workers: Workers::new(workers),
            observers: Vec::new(),
            signals: Vec::new(),
        };
        let shared = Shared {
            bulk: Bulk::new(node.clone(), bulk),
            node: node.clone(),
            spawner,
            attached: Mutex::new(Some(attached)),
            shutting_down: AtomicBool::new(false),
        };
        let engine = Self { handle: EngineHandle(Arc::new(shared)), background: None };
        node.set_service(Box::new(Dispatcher::new(engine.handle())))?;
        Ok(engine)
    }

    pub(crate) fn start_background(&mut self) -> Result<()> {
        self.background = Some(self.handle.0.node.start_background()?);
        Ok(())
    }
}

impl Deref for Engine {
    type Target = EngineHandle;

    fn deref(&self) -> &EngineHandle {
        &self.handle
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let background = self.background.take();
        if self.handle.0.node.is_forked() {
            // The sockets and rings are the parent's, and the thread does not exist here.
            return std::mem::forget((self.handle(), background));
        }
        if !self.handle.0.shutting_down.load(Ordering::Relaxed) {
            self.shutdown(Duration::ZERO);
        }
        // Inside a handler there is no waiting; whoever drives the engine then closes it.
        if self.closed().wait().is_ok()
            && let Some(background) =
                background.filter(|it| it.thread().id() != thread::current().id())
        {
            let _ = background.join();
        }
    }
}

impl EngineHandle {
    /// Where it listens: give this to clients. It is empty if it does not listen.
    pub fn addr(&self) -> &Addr {
        self.0.node.addr()
    }

    /// The peer at `addr`, which is connected on first use and again after its link has ended.
    ///
    /// This may block to look up a host name or to open a fabric. The engine's own address is
    /// reached without the network.
    pub fn peer(&self, addr: impl ToAddr) -> Result<Peer> {
        Ok(Peer::new(self.clone(), self.0.node.dial(&addr.to_addr()?, Role::Connect)?))
    }

    /// This engine as its own peer, whether or not it listens.
    pub fn local_peer(&self) -> Result<Peer> {
        Ok(Peer::new(self.clone(), self.0.node.dial_self()?))
    }

    /// Has `observer` told of each link that comes up or ends from now on. It runs in the progress
    /// loop, and must not block.
    pub fn on_peer_event(
        &self,
        observer: impl Fn(PeerEvent) + Send + Sync + 'static,
    ) -> Result<()> {
        let observer = Arc::new(observer);
        self.attached(|attached| {
            attached.observers.push(observer.clone());
            Ok(())
        })
    }

    /// Runs a future to its end on this thread, and drives the engine while it waits.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        self.0.node.block_on(std::pin::pin!(future.into_future()))
    }

    /// Drives the engine until something has happened or `timeout` has passed, and returns which.
    /// With a zero timeout it runs one round. Once the engine has closed it fails with `ShutDown`.
    pub fn progress(&self, timeout: Duration) -> Result<bool> {
        self.0.node.progress(timeout)
    }

    /// A descriptor for your own event loop, of an engine without a background thread. Whenever it
    /// is readable, call [`progress`](Self::progress) with a zero timeout until that returns false.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.0.node.descriptor()
    }

    /// Sends what has been started. Of several operations started in a row, only the first leaves
    /// at once; the rest leave together, at the next wait or within about a millisecond.
    pub fn flush(&self) {
        self.0.node.flush();
    }

    /// Lets `duration` pass on the engine's clock.
    pub fn sleep(&self, duration: Duration) -> Operation<()> {
        self.wait_until(Work::Sleep(duration))
    }

    /// Begins to shut down, and returns at once, so a handler may call it too.
    ///
    /// New calls are refused. Those already accepted have `grace` to finish; then they are
    /// cancelled, and the engine closes. Calling this again can only shorten the grace period.
    pub fn shutdown(&self, grace: Duration) {
        self.0.shutting_down.store(true, Ordering::Relaxed);
        self.0.node.shut_down(grace);
    }

    /// Ends when the engine has closed, and has no timeout unless given one. A daemon's main
    /// thread waits for this.
    pub fn closed(&self) -> Operation<()> {
        self.wait_until(Work::UntilClosed).detach()
    }

    /// A snapshot of its statistics.
    pub fn stats(&self) -> Stats {
        let rpcs = self.attached(|attached| Ok(attached.registry.stats())).unwrap_or_default();
        Stats { counters: self.0.node.counters(), rpcs }
    }

    pub(crate) fn wait_until(&self, work: Work) -> Operation<()> {
        self.0.node.clone().operation(work, Finish::Plain(|_| Ok(())))
    }

    /// Runs `change` under a lock. It must neither run nor drop the program's code.
    #[inline]
    pub(crate) fn attached<R>(&self, change: impl FnOnce(&mut Attached) -> Result<R>) -> Result<R> {
        self.0.node.check_process()?;
        lock(&self.0.attached).as_mut().map_or_else(|| Err(petasos_na::engine::closed()), change)
    }
}

impl fmt::Debug for EngineHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineHandle").field("addr", self.addr()).finish_non_exhaustive()
    }
}
