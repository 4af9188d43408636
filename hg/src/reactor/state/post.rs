//! Starting an operation: its deadline, whether it may start at all, and its first step.

use std::time::Duration;

use petasos_bulk::memory::Memory;
use petasos_bulk::protocol::RegionId;
use petasos_bulk::shares::Tenant;
use petasos_bulk::{Access, Claim, Handle, Need, OperationId, Stock, Summary};
use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Payload, Result};

use super::State;
use super::cores::{core_of, pool_tenant};
use super::life::closed;
use super::links::Target;
use super::operations::{Manner, Outcome, Reply, Stage};
use super::receiver::Recipients;
use super::served::Parent;
use crate::session::Outbound;

/// A time limit this long may be counted from the last tick of the clock.
const LONG: Duration = Duration::from_secs(10);
/// Whom work is for that belongs to none of this engine's calls.
const NO_PEER: Tenant = Tenant::MAX - 1;

/// What an operation is allowed, whatever it does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub timeout: Option<Duration>,
    /// The call whose deadline and cancellation it inherits.
    pub parent: Option<Parent>,
    /// How many calls it is nested in.
    pub depth: u8,
}

pub(crate) enum Started {
    Posted(OperationId),
    /// Its result was at hand.
    Ready(Outcome),
}

/// An operation that is being started.
pub(crate) struct Post<'a> {
    state: &'a mut State,
    terms: &'a Terms,
    deadline: Time,
    /// The serial number of the call that can cancel it, which only one of this engine can; or 0.
    parent: u64,
}

impl<'a> Post<'a> {
    #[inline]
    pub fn new(state: &'a mut State, terms: &'a Terms) -> Self {
        let Recipients { cx, clock, .. } = &mut state.parts;
        let deadline = match (terms.timeout, &terms.parent) {
            (None, None) if cx.limits.timeout >= LONG => {
                cx.now = cx.now.max(clock.coarse());
                cx.now + cx.limits.timeout
            }
            (None, Some(parent)) if parent.deadline >= cx.now + LONG => {
                cx.now = cx.now.max(clock.coarse());
                parent.deadline
            }
            (timeout, parent) => {
                cx.now = clock.now();
                let own = timeout.or(parent.is_none().then_some(cx.limits.timeout));
                own.map_or(Time::NEVER, |it| cx.now + it)
                    .min(parent.map_or(Time::NEVER, |it| it.deadline))
            }
        };
        let parent =
            terms.parent.filter(|parent| parent.reactor == state.number || state.adopt(parent));
        Self { state, terms, deadline, parent: parent.map_or(0, |parent| parent.serial) }
    }

    /// Why it must not start, if there is a reason.
    #[inline]
    fn check(&self) -> Result<()> {
        let Recipients { operations, cx, .. } = &self.state.parts;
        if !self.state.life.is_working() {
            return Err(closed());
        }
        if operations.len() >= cx.limits.max_pending {
            return Err(too_many("too many operations are pending"));
        }
        self.state.check(self.deadline, self.parent)
    }

    /// Adds it to the table, and ends it there if it may not start.
    fn wait(self, stage: Stage) -> OperationId {
        let refusal = self.check().err();
        let id = self.state.parts.operations.add(self.deadline, self.parent, 0, |_| stage);
        refusal.into_iter().for_each(|cause| self.state.abort(id, cause));
        id
    }

    /// Has it end in the next round, with this result.
    pub fn finished(self, result: Result<Outcome>) -> OperationId {
        let id = self.state.parts.operations.add(Time::NEVER, 0, 0, |_| Stage::Close);
        self.state.finish(id, result);
        id
    }

    /// Sends a request. It yields the reply; or nothing, once a one-way request has left.
    #[inline]
    pub fn call(
        self,
        target: Target,
        name: &'static str,
        one_way: bool,
        payload: &mut Payload,
    ) -> OperationId {
        self.state.counters.calls_started += 1;
        if let Err(cause) = self.check() {
            return self.refuse_call(name, one_way, cause);
        }
        let State { parts: Recipients { links, operations, cx, .. }, endpoints, .. } = self.state;
        let link_id = links.resolve(target, endpoints, cx.now);
        let Some(link) = links.table.get_mut(link_id) else {
            return self.refuse_call(name, one_way, link_ended());
        };
        let depth = self.terms.depth;
        // The handlers of one peer's calls must not use up what all operations share.
        if depth > 0 && link.session.queued_calls() + operations.len() >= cx.limits.max_pending {
            return self.refuse_call(name, one_way, too_many("too many calls wait for this peer"));
        }
        let manner = match (one_way, self.terms.timeout) {
            (false, _) => Manner::TwoWay,
            (true, Some(_)) => Manner::OneWay,
            (true, None) => Manner::Patient,
        };
        let deadline = (manner != Manner::Patient).then_some(self.deadline);
        let id = operations.add(self.deadline, self.parent, depth, |id| {
            let wire = &mut endpoints.outlet(link.connection, cx.now);
            let slot =
                link.session.call(&Outbound { id, deadline, one_way, depth }, payload, wire, cx);
            Stage::Call {
                reply: Reply { bytes: std::mem::take(payload), name, link: link_id },
                slot,
                manner,
            }
        });
        if link.session.has_unsent_calls() {
            link.mark_dirty(&mut links.agenda);
        }
        link.watch(&mut links.agenda, cx.now);
        let first = !self.state.in_round && link.is_first_post(self.state.rounds);
        if depth > 0 {
            self.state.await_peer(link_id);
        }
        if first {
            self.state.flush_now();
        }
        id
    }

    #[cold]
    fn refuse_call(self, name: &str, one_way: bool, cause: Error) -> OperationId {
        let error = self.state.call_error(name, None, one_way, cause, false);
        self.finished(Err(error))
    }

    /// Moves bytes between `handle` and `local`, and yields that. A pull whose bytes came with the call
    /// is done here, and ends at once if `eager` allows.
    #[inline]
    pub fn transfer(
        self,
        target: Target,
        access: Access,
        handle: &Handle,
        mut local: Box<Memory>,
        eager: fn() -> bool,
    ) -> Started {
        let direct = || self.state.parts.links.direct_access(target, &self.state.endpoints);
        if let Some(parent) = self.terms.parent
            && self.check().is_ok()
            && access.pull_inline(handle, parent.task(), direct, &mut local)
        {
            return self.ready(Outcome::Memory(local), eager());
        }
        Started::Posted(self.access(Ok(target), access, Some(local)))
    }

    #[inline]
    fn ready(self, outcome: Outcome, eager: bool) -> Started {
        if eager { Started::Ready(outcome) } else { Started::Posted(self.finished(Ok(outcome))) }
    }

    /// Reaches into a peer's memory. It yields the `local` memory, or an atomic's value.
    pub fn access(
        self,
        target: Result<Target>,
        access: Access,
        local: Option<Box<Memory>>,
    ) -> OperationId {
        let (summary, target) = (access.summary(), self.check().and(target));
        let State { parts: Recipients { links, operations, cx, .. }, endpoints, .. } = self.state;
        let link = target.map(|target| links.resolve(target, endpoints, cx.now));
        let link = match link.and_then(|id| links.table.get_mut(id).ok_or_else(link_ended)) {
            Ok(link) => link,
            Err(cause) => {
                self.state.garbage.push(Box::new(local));
                let error = cause.context(format_args!("{summary} its owner failed"));
                return self.finished(Err(if let Summary::Atomic = summary {
                    error.with_fate(false)
                } else {
                    error
                }));
            }
        };
        let (link_id, rounds) = (link.id, self.state.rounds);
        let id = operations.add(self.deadline, self.parent, 0, |_| Stage::Access(summary, link_id));
        link.session.transfers(|transfers| transfers.add(id, access, local, &mut cx.bulk));
        link.mark_dirty(&mut links.agenda);
        let first = !self.state.in_round && link.is_first_post(rounds);
        if self.terms.depth > 0 {
            self.state.await_peer(link_id);
        }
        if first {
            self.state.flush_now();
        }
        id
    }

    /// Shuts peers out of exposed memory, and yields it. It must inherit nothing from a call.
    pub fn reclaim(self, region: RegionId) -> OperationId {
        let Recipients { operations, cx, .. } = &mut self.state.parts;
        let id = operations.add(self.deadline, 0, 0, |_| Stage::Reclaim(region));
        cx.bulk.retire(region, Some(id));
        id
    }

    /// Yields a buffer of `stock`: at once if one is free and this is `eager`. Outside a call, `holder`
    /// says who will hold it.
    #[inline]
    pub fn buffer(self, stock: &Stock, need: Need, holder: Option<u64>, eager: bool) -> Started {
        let claim = claim(self.terms.parent.filter(|_| self.parent != 0), need, holder);
        let Ok(()) = self.check() else {
            return Started::Posted(self.wait(Stage::Buffer(stock.clone(), claim.tenant)));
        };
        if let Some(buffer) = stock.try_take(claim, 0) {
            return self.ready(Outcome::Buffer(buffer), eager);
        }
        let stage = Stage::Buffer(stock.clone(), claim.tenant);
        let id = self.state.parts.operations.add(self.deadline, self.parent, 0, |_| stage);
        stock.wait(id, claim);
        self.state.patrol.summon(Some(stock), self.state.parts.cx.now);
        self.state.serve_pool(stock);
        Started::Posted(id)
    }

    /// A wait has no default timeout.
    fn open_ended(self) -> Self {
        let limited = self.terms.timeout.is_some() || self.terms.parent.is_some();
        Self { deadline: if limited { self.deadline } else { Time::NEVER }, ..self }
    }

    pub fn sleep(self, duration: Duration) -> OperationId {
        let (until, post) = (self.state.read_clock() + duration, self.open_ended());
        Self { deadline: post.deadline.min(until), ..post }.wait(Stage::Sleep(until))
    }

    /// Ends when the call that it belongs to is cancelled or runs out of time.
    pub fn until_cancelled(self) -> OperationId {
        let end = self.terms.parent.map_or(Time::NEVER, |parent| parent.deadline);
        self.open_ended().wait(Stage::Cancellation(end))
    }

    pub fn until_closed(self) -> OperationId {
        if self.state.life.is_closed() {
            return self.finished(Ok(Outcome::Done));
        }
        let post = self.open_ended();
        post.state.parts.operations.add(post.deadline, 0, 0, |_| Stage::Close)
    }
}

/// Who wants a buffer: `parent`, which must be a call to the pool's engine, or else `holder`.
#[inline]
pub(crate) fn claim(parent: Option<Parent>, need: Need, holder: Option<u64>) -> Claim {
    match parent {
        Some(Parent { serial, tenant, .. }) => {
            Claim { tenant: pool_tenant(core_of(serial), tenant), holder: Some(serial), need }
        }
        None => Claim { tenant: NO_PEER, holder, need },
    }
}

#[cold]
fn too_many(what: &str) -> Error {
    Error::new(ErrorKind::Exhausted, format!("{what}; wait for some, or raise limits.max_pending"))
}

#[cold]
fn link_ended() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer's link has ended")
}
