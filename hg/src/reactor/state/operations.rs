//! The table of a reactor's operations, and its completion queue.
//!
//! Every operation ends once. A reply, which only comes in a round, is visible at once. Any other
//! result waits for the next round, so that a loop over failing operations lets the rounds go on.

use std::any::Any;
use std::mem::replace;
use std::task::Waker;

use petasos_bulk::memory::Memory;
use petasos_bulk::protocol::RegionId;
use petasos_bulk::shares::{Position, Tenant};
use petasos_bulk::{LinkId, OperationId, PoolBuf, Stock, Summary};
use petasos_na::provider::Time;
use petasos_na::table::Table;
use petasos_na::{Error, Payload, Result};

use super::timers::{Filing, Timers};
use crate::session::{Context, Event, MAX_DEPTH};

/// A list that a burst made longer than this gives its room back.
pub(super) const KEPT_ROOM: usize = 4096;

/// How an operation ended.
#[derive(Debug)]
pub(crate) enum Outcome {
    Done,
    Reply(Reply),
    /// The word that an atomic found.
    Value(u64),
    /// Memory that no peer or device touches any more.
    Memory(Box<Memory>),
    Buffer(PoolBuf),
    /// What a worker's step returned.
    Output(Box<dyn Any + Send>),
    Failed(Error),
}

impl Outcome {
    /// Whether dropping it may run the program's code.
    pub(super) fn holds_memory(&self) -> bool {
        matches!(self, Self::Memory(_) | Self::Buffer(_) | Self::Output(_))
    }
}

/// A call's reply, and what to say of the call if that makes no sense.
#[derive(Debug)]
pub(crate) struct Reply {
    pub bytes: Payload,
    pub name: &'static str,
    pub link: LinkId,
}

/// What an operation is doing.
pub(super) enum Stage {
    /// Its outcome is a reply, which is empty until it comes.
    Call(Manner),
    /// With the peer whose call it is part of.
    Access(Summary, LinkId, Option<Tenant>),
    Reclaim(RegionId),
    Buffer(Stock, Tenant),
    /// With its place among those that wait for a worker.
    Step(Position),
    Sleep(Time),
    /// Waits for the end of its call, whose deadline this is.
    Cancellation(Time),
    Close,
    /// Has failed, and keeps that to itself until its deadline.
    Postponed(Error),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    TwoWay,
    OneWay,
    /// One-way with no timeout of its own. If nobody waits for it, it waits as long as its link lasts.
    Patient,
}

pub(super) struct Operation {
    pub stage: Stage,
    pub outcome: Outcome,
    /// For a call, its session's slot, once its request has begun to leave.
    pub slot: Option<u16>,
    filing: Filing,
    waker: Option<Waker>,
    /// For a call that has not ended, how deeply it is nested.
    depth: u8,
    /// Whether nobody will take the result.
    abandoned: bool,
    /// Whether its result can be taken.
    delivered: bool,
}

impl Operation {
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.delivered || matches!(self.stage, Stage::Ended)
    }

    pub fn deadline(&self) -> Time {
        self.filing.deadline
    }

    pub fn has_parent(&self) -> bool {
        self.filing.parent != 0
    }
}

pub(crate) struct Operations {
    table: Table<OperationId, Operation>,
    index: Index,
    completions: Vec<OperationId>,
    pub(super) wakers: Vec<Waker>,
}

/// What is known of the operations that have not ended.
struct Index {
    timers: Timers,
    /// How many calls there are of each depth, and one bit for each depth that has any.
    depths: Box<[u32; MAX_DEPTH as usize + 1]>,
    occupied: u128,
}

impl Index {
    #[inline]
    fn remove(&mut self, id: OperationId, operation: &mut Operation) {
        if operation.filing.filed || operation.depth > 0 {
            self.unfile(id, operation);
        }
    }

    #[cold]
    fn unfile(&mut self, id: OperationId, operation: &mut Operation) {
        self.timers.remove(id, &mut operation.filing);
        if operation.depth > 0 {
            let depth = std::mem::take(&mut operation.depth);
            self.depths[usize::from(depth)] -= 1;
            self.occupied &= !(u128::from(self.depths[usize::from(depth)] == 0) << depth);
        }
    }
}

impl Operations {
    pub(super) fn new(floor: u64) -> Self {
        let index = Index { timers: Timers::new(), depths: Box::new([0; _]), occupied: 0 };
        Self { table: Table::above(floor), index, completions: Vec::new(), wakers: Vec::new() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// The least depth of a nested call that has not ended, or more than any if there is none.
    pub(super) fn shallowest_nested(&self) -> u8 {
        self.index.occupied.trailing_zeros() as u8
    }

    /// Adds an operation. `parent` is the serial number of its call, or 0.
    #[inline]
    pub(super) fn add(
        &mut self,
        deadline: Time,
        parent: u64,
        depth: u8,
        stage: impl FnOnce() -> (Stage, Outcome),
    ) -> (OperationId, &mut Operation) {
        let filing = Filing { deadline, parent, filed: false };
        let (id, operation) = self.table.insert_with(|_| {
            let (stage, outcome) = stage();
            Operation {
                stage,
                outcome,
                slot: None,
                filing,
                waker: None,
                depth,
                abandoned: false,
                delivered: false,
            }
        });
        if depth > 0 {
            self.index.depths[usize::from(depth)] += 1;
            self.index.occupied |= 1 << depth;
        }
        self.index.timers.add(id, &mut operation.filing);
        (id, operation)
    }

    fn file_all(&mut self) {
        while let Some(slot) = self.index.timers.next_noted() {
            if let Some((id, operation)) =
                self.table.occupant_mut(slot).filter(|(_, it)| !it.has_ended())
            {
                self.index.timers.file(id, &mut operation.filing);
            }
        }
    }

    /// No operation expires before this.
    #[inline]
    pub(super) fn due(&self) -> Time {
        self.index.timers.due
    }

    /// An operation whose deadline has passed. It must be ended before this is asked again.
    pub(super) fn expired(&mut self, now: Time) -> Option<OperationId> {
        self.file_all();
        self.index.timers.expired(now)
    }

    /// An operation that belongs to the call with this serial number, likewise.
    pub(super) fn child_of(&mut self, parent: u64) -> Option<OperationId> {
        self.file_all();
        self.index.timers.child_of(parent)
    }

    /// The operation, unless it has ended.
    pub(super) fn running(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.table.get_mut(id).filter(|operation| !operation.has_ended())
    }

    pub(super) fn ids(&self) -> Vec<OperationId> {
        self.table.ids()
    }

    /// Ends a call with the reply that `fill` provides, unless it has been given up.
    #[inline]
    pub(super) fn on_reply(
        &mut self,
        id: OperationId,
        cx: &mut Context,
        fill: impl FnOnce(&mut Payload) -> Result<()>,
    ) {
        let Some(operation) = self.table.get_mut(id) else { return };
        let (Stage::Call(Manner::TwoWay), Outcome::Reply(reply)) =
            (&operation.stage, &mut operation.outcome)
        else {
            return;
        };
        if let Err(error) = fill(&mut reply.bytes) {
            return cx.events.push_back(Event::Failed(id, error, true));
        }
        self.index.remove(id, operation);
        operation.delivered = true;
        if let Some(waker) = operation.waker.take() {
            self.wakers.push(waker);
        }
    }

    /// The one way in which any other operation ends. It returns what that displaces, to be dropped
    /// outside the lock: whatever comes after the first result, say.
    pub(super) fn finish(&mut self, id: OperationId, outcome: Outcome) -> (Stage, Outcome) {
        let Some(operation) = self.table.get_mut(id).filter(|it| !it.has_ended()) else {
            return (Stage::Ended, outcome);
        };
        self.index.remove(id, operation);
        let stage = replace(&mut operation.stage, Stage::Ended);
        if operation.abandoned {
            self.table.remove(id);
            return (stage, outcome);
        }
        self.completions.push(id);
        (stage, replace(&mut operation.outcome, outcome))
    }

    #[inline]
    pub(super) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Makes the queued results visible, and collects their wakers.
    pub(super) fn deliver(&mut self) {
        for id in self.completions.drain(..) {
            if let Some(operation) = self.table.get_mut(id) {
                operation.delivered = true;
                self.wakers.extend(operation.waker.take());
            }
        }
        self.completions.shrink_to(KEPT_ROOM);
    }

    #[inline]
    pub fn is_delivered(&self, id: OperationId) -> bool {
        self.table.get(id).is_some_and(|operation| operation.delivered)
    }

    /// Takes a result that is delivered. That is the end of the operation.
    #[inline]
    pub fn take(&mut self, id: OperationId) -> Outcome {
        // Its waker has been taken, and its stage holds nothing.
        self.table.salvage(id, |it| replace(&mut it.outcome, Outcome::Done))
    }

    /// Has `waker` woken when the result is there. It returns the one that this replaces.
    pub fn set_waker(&mut self, id: OperationId, waker: &Waker) -> Option<Waker> {
        let stored = &mut self.table.get_mut(id)?.waker;
        // A handler's first poll has the no-op waker, which is not worth storing.
        let same = stored.as_ref().unwrap_or(Waker::noop()).will_wake(waker);
        if same { None } else { stored.replace(waker.clone()) }
    }

    /// Notes that nobody wants the result. It returns what to drop outside the lock.
    pub(super) fn abandon(&mut self, id: OperationId) -> Option<(Outcome, Option<Waker>)> {
        let operation = self.table.get_mut(id)?;
        let waker = operation.waker.take();
        if operation.has_ended() {
            return Some((self.table.remove(id)?.outcome, waker));
        }
        operation.abandoned = true;
        if let Stage::Call(Manner::Patient) = operation.stage {
            self.index.timers.remove(id, &mut operation.filing);
            operation.filing.deadline = Time::NEVER;
        }
        Some((Outcome::Done, waker))
    }
}
