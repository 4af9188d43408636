//! A call, as its handler sees it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::Result;

use super::peer::remote_memory;
use super::{EngineHandle, Peer};
use crate::memory::Route;
use crate::operation::{Operation, Work};
use crate::reactor::state::{Parent, Target};
use crate::session::PeerInfo;

/// The call that a handler is serving: who made it, and how long they will wait.
///
/// Transfers made through it, and any operation made while its handler runs, inherit its deadline
/// and its cancellation. A handler is never interrupted: it sees those operations fail, or asks.
#[derive(Clone)]
pub struct Call {
    caller: Arc<Caller>,
    parent: Parent,
}

/// What the calls of one peer have in common, so that each counts one reference.
#[repr(align(128))]
pub(super) struct Caller {
    pub engine: EngineHandle,
    pub info: Arc<PeerInfo>,
}

impl Caller {
    /// Makes `last` the caller that `info` describes, with no allocation if it is or is free to be.
    pub fn switch(last: &mut Arc<Self>, info: &Arc<PeerInfo>) {
        if !Arc::ptr_eq(&last.info, info) {
            match Arc::get_mut(last) {
                Some(free) => free.info = info.clone(),
                None => *last = Arc::new(Self { engine: last.engine.clone(), info: info.clone() }),
            }
        }
    }
}

impl Call {
    #[inline]
    pub(super) fn new(caller: Arc<Caller>, parent: Parent) -> Self {
        Self { caller, parent }
    }

    /// The engine that is serving it.
    #[inline]
    pub fn engine(&self) -> &EngineHandle {
        &self.caller.engine
    }

    /// Who made it.
    pub fn caller(&self) -> &PeerInfo {
        &self.caller.info
    }

    /// The caller, to call back over the same link. It need not listen.
    pub fn peer(&self) -> Peer {
        Peer::linked(self.engine().0.anchor.clone(), self.caller()).of(self.engine())
    }

    /// The time until its deadline.
    pub fn remaining(&self) -> Duration {
        self.parent.deadline - self.engine().0.anchor.now()
    }

    /// An error if the work is no longer wanted: the deadline has passed, the caller has cancelled
    /// or gone, or the engine's grace period is over.
    pub fn check(&self) -> Result<()> {
        self.engine().0.anchor.check(&self.parent)
    }

    /// Ends when [`check`](Self::check) would fail.
    pub fn cancelled(&self) -> Operation<()> {
        self.adopt(self.engine().wait_until(Work::UntilCancelled))
    }

    /// Has `operation` inherit from this call, where it is made outside the handler: on another
    /// thread, say.
    pub fn adopt<T, E>(&self, operation: Operation<T, E>) -> Operation<T, E> {
        operation.adopt(Some(self.parent))
    }

    #[inline]
    fn route(&self) -> Route {
        let Caller { engine, info } = &*self.caller;
        let (anchor, target) = (engine.0.anchor.clone(), Some(Target::Link(info.link)));
        Route {
            anchor,
            target,
            incarnation: Some(info.incarnation),
            parent: Some(self.parent),
            takes_carried: !info.sees_every_transfer,
        }
    }
}

remote_memory!(Call);

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("caller", self.caller()).finish_non_exhaustive()
    }
}
