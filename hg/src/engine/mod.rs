//! The engine as programs use it: building it, its handlers, its peers and their calls.

mod answer;
mod builder;
mod call;
mod dispatch;
mod domain;
mod handle;
mod handlers;
mod insight;
mod lending;
mod locator;
mod offload;
mod peer;
mod registry;
mod reply;
mod retry;
mod run;
mod signals;
mod sim;
mod stats;
mod underway;

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;

use petasos_na::Result;

pub use self::answer::Responder;
pub use self::builder::{Builder, HandlerTask};
pub use self::call::Call;
pub use self::handle::EngineHandle;
pub(crate) use self::locator::Source;
pub use self::peer::{Peer, PeerEvent};
pub use self::sim::Sim;
pub use self::stats::{RpcStats, Stats};
use crate::reactor::state::Shutdown;
use crate::reactor::{Anchor, Background};

/// An engine makes calls, serves them, or both, on one core or on [several](Builder::cores).
///
/// Its methods are those of [`EngineHandle`]. Dropping it shuts it down with no grace period, unless
/// a [`shutdown`](EngineHandle::shutdown) has begun, and waits until it has closed. Replies and
/// one-way calls that are still on their way are sent first. Its threads have ended by then, but for
/// a worker whose handler has not returned within [`linger`](crate::Limits::linger).
///
/// After `fork`, the child may drop an inherited engine, and any other use of it is an error.
///
/// ```
/// use petasos::{Engine, Rpc};
///
/// const SQUARE: Rpc<u64, u64> = Rpc::new("example.square");
/// let server = Engine::builder().listen("tcp://").build()?;
/// server.register(SQUARE, async |_call, number| Ok(number * number))?;
///
/// let client = Engine::new()?;
/// assert_eq!(client.peer(server.addr())?.call(SQUARE, &7).wait()?, 49);
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping an engine shuts it down"]
pub struct Engine {
    handle: EngineHandle,
    background: Vec<Background>,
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

    /// Gives these cores their threads. If that fails, those without one are closed, as nothing else
    /// might drive them.
    fn start_threads(&mut self, cores: Range<usize>) -> Result<()> {
        let anchors = self.handle.0.anchors.get(cores).unwrap_or_default();
        for (started, anchor) in anchors.iter().enumerate() {
            let close =
                |anchor: &Arc<Anchor>| anchor.lock().map(|mut it| Shutdown(&mut it.state).close());
            let rest = || anchors[started..].iter().for_each(|anchor| _ = close(anchor));
            self.background.push(Background::start(anchor).inspect_err(|_| rest())?);
        }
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
        let (domain, background) = (&self.handle.0, std::mem::take(&mut self.background));
        if domain.anchor.check_process().is_err() {
            // Its locks may be held, and its threads do not exist here.
            return std::mem::forget((self.handle(), background));
        }
        if !domain.is_shutting_down() {
            retry::wait_for_unsent(self);
            self.shutdown(Duration::ZERO);
        }
        // Inside an async handler there is no waiting; whoever drives the engine then closes it.
        if self.closed().wait().is_ok() {
            background.into_iter().for_each(Background::join);
            domain.join_threads();
        }
    }
}
