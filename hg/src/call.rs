//! A call, as its handler sees it.

use std::cell::RefCell;
use std::fmt;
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
#[derive(Clone)]
pub struct Call {
    facts: Recycled,
}

/// Facts that become their engine's [`Spare`] when dropped. `None` only then.
#[derive(Clone)]
struct Recycled(Option<Box<Facts>>);

#[derive(Clone)]
struct Facts {
    engine: EngineHandle,
    caller: Arc<PeerInfo>,
    parent: Parent,
}

/// The facts of an engine's call that has ended. They serve for its next, which so costs neither an
/// allocation nor the counting of references.
pub(crate) struct Spare {
    /// That engine's address in memory. Nothing is kept for any other.
    engine: usize,
    facts: Option<Box<Facts>>,
}

thread_local! {
    /// The spare of the engine whose calls this thread is starting.
    static SPARE: RefCell<Spare> = const { RefCell::new(Spare { engine: 0, facts: None }) };
}

impl Spare {
    pub fn new(engine: &EngineHandle) -> Self {
        Self { engine: Arc::as_ptr(&engine.0).addr(), facts: None }
    }

    /// Has this thread's calls use it, until the result is dropped.
    #[inline]
    pub fn lend(&mut self) -> impl Drop {
        struct Lent<'a>(&'a mut Spare);
        impl Drop for Lent<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.swap();
            }
        }
        self.swap();
        Lent(self)
    }

    #[inline]
    fn swap(&mut self) {
        let _ = SPARE.try_with(|spare| std::mem::swap(self, &mut spare.borrow_mut()));
    }
}

impl Drop for Recycled {
    #[inline]
    fn drop(&mut self) {
        let engine = self.0.as_ref().map(|facts| Arc::as_ptr(&facts.engine.0).addr());
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if Some(spare.engine) == engine {
                std::mem::swap(&mut spare.facts, &mut self.0);
            }
        });
    }
}

impl Call {
    /// For a call that is being started, while its engine's [`Spare`] is lent.
    #[inline(always)]
    pub(crate) fn new(engine: &EngineHandle, caller: &Arc<PeerInfo>, parent: &Parent) -> Self {
        let Ok(Some(mut facts)) = SPARE.try_with(|spare| spare.borrow_mut().facts.take()) else {
            return Self::allocate(engine, caller, *parent);
        };
        debug_assert!(Arc::ptr_eq(&facts.engine.0, &engine.0));
        if !Arc::ptr_eq(&facts.caller, caller) {
            facts.caller = caller.clone();
        }
        facts.parent = *parent;
        Self { facts: Recycled(Some(facts)) }
    }

    #[cold]
    fn allocate(engine: &EngineHandle, caller: &Arc<PeerInfo>, parent: Parent) -> Self {
        let facts = Facts { engine: engine.clone(), caller: caller.clone(), parent };
        Self { facts: Recycled(Some(Box::new(facts))) }
    }

    #[inline]
    fn facts(&self) -> &Facts {
        self.facts.0.as_deref().expect("only the drop takes them")
    }

    /// The engine that is serving it.
    #[inline]
    pub fn engine(&self) -> &EngineHandle {
        &self.facts().engine
    }

    /// Who made it.
    pub fn caller(&self) -> &PeerInfo {
        &self.facts().caller
    }

    /// The caller, to call back over the same link. It need not listen.
    pub fn peer(&self) -> Peer {
        Peer::new(self.engine().clone(), Target::link(self.caller()))
    }

    /// The time until its deadline.
    pub fn remaining(&self) -> Duration {
        self.facts().parent.deadline() - self.engine().0.node.now()
    }

    /// An error if the work is no longer wanted: the deadline has passed, the caller has cancelled
    /// or gone, or the engine's grace period is over.
    pub fn check(&self) -> Result<()> {
        self.engine().0.node.check(self.facts().parent)
    }

    /// Ends when [`check`](Self::check) would fail.
    pub fn cancelled(&self) -> Operation<()> {
        self.adopt(self.engine().wait_until(Work::UntilCancelled))
    }

    /// Has `operation` inherit from this call, where it is made outside the handler: on another
    /// thread, say.
    pub fn adopt<T, E>(&self, operation: Operation<T, E>) -> Operation<T, E> {
        Node::adopt(self.facts().parent, operation)
    }

    fn route(&self) -> Route {
        let Facts { engine, caller, parent } = self.facts();
        Route::to_caller(engine.0.bulk.clone(), caller, *parent)
    }
}

remote_memory!(Call);

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("caller", self.caller()).finish_non_exhaustive()
    }
}
