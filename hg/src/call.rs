//! A call, as its handler sees it.

use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::Route;
use petasos_na::engine::{Node, Parent, Target, Work};

use crate::peer::remote_memory;
use crate::{EngineHandle, Operation, Peer, PeerInfo, Result};

/// The call that a handler is serving: who made it, and how long they will wait.
///
/// Transfers made through it, and any operation made while its handler runs, inherit its deadline
/// and its cancellation. A handler is never interrupted: it sees those operations fail, or asks.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) engine: EngineHandle,
    pub(crate) caller: Arc<PeerInfo>,
    pub(crate) parent: Parent,
}

impl Call {
    /// The engine that is serving it.
    pub fn engine(&self) -> &EngineHandle {
        &self.engine
    }

    /// Who made it.
    pub fn caller(&self) -> &PeerInfo {
        &self.caller
    }

    /// The caller, to call back over the same link. It need not listen.
    pub fn peer(&self) -> Peer {
        Peer::new(self.engine.clone(), Target::link(&self.caller))
    }

    /// The time until its deadline.
    pub fn remaining(&self) -> Duration {
        self.parent.deadline() - self.engine.0.node.now()
    }

    /// An error if the work is no longer wanted: the deadline has passed, the caller has cancelled
    /// or gone, or the engine's grace period is over.
    pub fn check(&self) -> Result<()> {
        self.engine.0.node.check(self.parent)
    }

    /// Ends when [`check`](Self::check) would fail.
    pub fn cancelled(&self) -> Operation<()> {
        self.adopt(self.engine.wait_until(Work::UntilCancelled))
    }

    /// Has `operation` inherit from this call, where it is made outside the handler: on another
    /// thread, say.
    pub fn adopt<T, E>(&self, operation: Operation<T, E>) -> Operation<T, E> {
        Node::adopt(self.parent, operation)
    }

    fn route(&self) -> Route {
        Route::to_caller(self.engine.0.bulk.clone(), self.caller.clone(), self.parent)
    }
}

remote_memory!(Call);
