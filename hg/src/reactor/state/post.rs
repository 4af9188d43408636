//! Starting an operation: its deadline, whether it may start at all, and its first step.

use std::mem::take;
use std::time::Duration;

use petasos_bulk::memory::Memory;
use petasos_bulk::protocol::RegionId;
use petasos_bulk::shares::Tenant;
use petasos_bulk::{
    Access, Claim, Handle, LinkId, Need, Offers, OperationId, PoolBuf, Stock, Summary,
};
use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Payload, Result};

use super::State;
use super::clock::Clock;
use super::cores::{core_of, pool_tenant};
use super::life::closed;
use super::links::Target;
use super::operations::{Manner, Outcome, Reply, Stage};
use super::parts::Parts;
use super::served::{Parent, Step};
use crate::session::{Context, Event, MAX_DEPTH, Outbound, Wire};

/// A time limit of this many nanoseconds may be counted from the last tick of the clock.
const LONG: u64 = 10_000_000_000;
/// Whom work is for that belongs to none of this engine's calls. Further cores count down from it.
const NO_PEER: Tenant = Tenant::MAX - 1;

/// What an operation is allowed, whatever it does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// In nanoseconds.
    pub timeout: Option<u64>,
    /// The call whose deadline and cancellation it inherits.
    pub parent: Option<Parent>,
    /// Without a parent, how many calls it is nested in all the same.
    pub loose_depth: u8,
}

impl Terms {
    /// How many calls it is nested in.
    #[inline]
    pub fn depth(&self) -> u8 {
        self.parent.map_or(self.loose_depth, |parent| (parent.depth + 1).min(MAX_DEPTH))
    }
}

/// Reads the clock as exactly as work with `time` left needs, in nanoseconds.
#[inline]
fn read_clock(time: u64, cx: &mut Context, clock: &Clock) -> Time {
    cx.now = cx.now.max(if time < LONG { clock.now() } else { clock.coarse() });
    cx.now
}

/// A request that has been encoded.
pub(crate) struct Outgoing {
    pub target: Target,
    pub name: &'static str,
    pub one_way: bool,
    /// Whether its payload has an envelope.
    pub enveloped: bool,
    pub payload: Payload,
    pub offers: Offers,
}

impl Outgoing {
    /// Frees all that it holds.
    #[inline]
    pub fn reset(&mut self) {
        self.payload.reset();
        self.offers = Offers::default();
    }
}

pub(crate) enum Started<T> {
    Posted(OperationId),
    /// Its result was at hand.
    Ready(T),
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
        let Parts { cx, clock, .. } = &mut state.parts;
        let (limit, default) =
            terms.parent.map_or((Time::NEVER, cx.timeout), |it| (it.deadline, u64::MAX));
        let timeout = terms.timeout.unwrap_or(default);
        let now = read_clock(timeout.min(limit.nanos_since(cx.now)), cx, clock);
        let deadline = now.plus_nanos(timeout).min(limit);
        let parent = terms
            .parent
            .filter(|parent| parent.reactor == state.number || state.parts.adopt(parent));
        Self { state, terms, deadline, parent: parent.map_or(0, |parent| parent.serial) }
    }

    #[inline]
    fn may_start(&self) -> bool {
        let Parts { operations, admission, cx, .. } = &self.state.parts;
        self.state.life.is_working()
            && operations.len() < cx.limits.max_pending
            && self.deadline > cx.now
            && !admission.is_cancelled(self.parent)
    }

    /// Why it must not start, if there is a reason.
    fn check(&self) -> Result<()> {
        match self.state.life.is_working() {
            _ if self.may_start() => Ok(()),
            true => self
                .state
                .check(self.deadline, self.parent)
                .and(Err(too_many("too many operations are pending"))),
            false => Err(closed()),
        }
    }

    /// Adds it to the table, and ends it there if it may not start.
    fn wait(self, stage: Stage) -> OperationId {
        self.wait_at(0, stage)
    }

    fn wait_at(self, depth: u8, stage: Stage) -> OperationId {
        let refusal = self.check().err();
        let Parts { operations, core, .. } = &mut self.state.parts;
        let (id, _) = operations.add(self.deadline, self.parent, depth, || (stage, Outcome::Done));
        core.publish_depth(operations.shallowest_nested());
        refusal.into_iter().for_each(|cause| self.state.parts.abort(id, cause));
        id
    }

    /// Has it end in the next round, with this result.
    #[inline(never)]
    pub fn finished(self, result: Result<Outcome>) -> OperationId {
        let (id, _) =
            self.state.parts.operations.add(Time::NEVER, 0, 0, || (Stage::Close, Outcome::Done));
        self.state.parts.finish(id, result);
        id
    }

    /// Sends a request. It yields the reply; or nothing, once a one-way request has left.
    #[inline(never)]
    pub fn call(self, call: &mut Outgoing) -> OperationId {
        let Outgoing { target, name, one_way, enveloped, ref mut payload, ref mut offers } = *call;
        self.state.parts.counters.calls_started += 1;
        if !self.may_start() {
            return self.refuse_call(name, one_way, too_many_for_peer);
        }
        let State { parts: Parts { links, operations, cx, .. }, endpoints, .. } = self.state;
        let (link_id, depth) = (links.resolve(target, endpoints, cx.now), self.terms.depth());
        let Some(link) = links.table.get_mut(link_id) else {
            return self.refuse_call(name, one_way, link_ended);
        };
        // The handlers of one peer's calls must not use up what all operations share.
        if depth > 0 && link.session.queued_calls() + operations.len() >= cx.limits.max_pending {
            return self.refuse_call(name, one_way, too_many_for_peer);
        }
        let manner = match (one_way, self.terms.timeout) {
            (false, _) => Manner::TwoWay,
            (true, Some(_)) => Manner::OneWay,
            (true, None) => Manner::Patient,
        };
        let (id, operation) =
            operations.add(self.deadline, self.parent, depth, || calling(manner, name, link_id));
        let call = Outbound {
            id,
            deadline: (manner != Manner::Patient).then_some(self.deadline),
            one_way,
            enveloped,
            depth,
        };
        match link.session.petasos().filter(|it| it.can_call_at_once(payload.len(), enveloped)) {
            None => {
                link.session.call(call, take(payload), take(offers));
                link.mark_dirty(&mut links.agenda);
            }
            Some(session) if !offers.is_empty() && session.may_lend() => {
                let wire = &mut endpoints.outlet(link.connection, cx.now);
                if !session.call_with_grants((call, take(payload), take(offers)), wire, cx) {
                    link.mark_dirty(&mut links.agenda);
                }
            }
            Some(session) => {
                let wire: &mut dyn Wire = &mut endpoints.outlet(link.connection, cx.now);
                operation.slot = Some(session.call_at_once(&call, payload, wire, cx));
                cx.events.extend(one_way.then_some(Event::Left(id)));
            }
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

    /// Ends a call that may not start, or else for this `cause`.
    #[cold]
    fn refuse_call(self, name: &str, one_way: bool, cause: fn() -> Error) -> OperationId {
        let cause = self.check().err().unwrap_or_else(cause);
        let error = self.state.parts.call_error(name, None, one_way, cause, false);
        self.finished(Err(error))
    }

    /// Moves bytes between `handle` and `local`, and yields that. A pull whose bytes came with the call
    /// is done here, and ends at once if `eager` allows.
    pub fn transfer(
        self,
        target: Target,
        access: Access,
        handle: &Handle,
        mut local: Box<Memory>,
        eager: fn() -> bool,
    ) -> Started<Box<Memory>> {
        let direct = || self.state.parts.links.direct_access(target, &self.state.endpoints);
        if let Some(parent) = self.terms.parent
            && self.may_start()
            && access.pull_inline(handle, parent.task(), direct, &mut local)
        {
            return match eager() {
                true => Started::Ready(local),
                false => Started::Posted(self.finished(Ok(Outcome::Memory(local)))),
            };
        }
        Started::Posted(self.access(Ok(target), access, Some(local)))
    }

    /// Ends an operation that cannot start.
    #[cold]
    pub fn refuse(self, error: Error, local: impl Send + 'static) -> OperationId {
        self.state.parts.garbage.push(Box::new(local));
        self.finished(Err(error))
    }

    /// Reaches into a peer's memory. It yields the `local` memory, or an atomic's value.
    #[inline(never)]
    pub fn access(
        self,
        target: Result<Target>,
        access: Access,
        local: Option<Box<Memory>>,
    ) -> OperationId {
        let (summary, target) = (access.summary(), self.check().and(target));
        let State { parts: Parts { links, operations, cx, .. }, endpoints, .. } = self.state;
        let link = target.map(|target| links.resolve(target, endpoints, cx.now));
        let link = match link.and_then(|id| links.table.get_mut(id).ok_or_else(link_ended)) {
            Ok(link) => link,
            Err(cause) => {
                let error = cause.context(format_args!("{summary} its owner failed"));
                let is_atomic = matches!(summary, Summary::Atomic);
                return self.refuse(if is_atomic { error.with_fate(false) } else { error }, local);
            }
        };
        let (link_id, rounds) = (link.id, self.state.rounds);
        let tenant =
            self.terms.parent.filter(|it| it.reactor == self.state.number).map(|it| it.tenant);
        let (id, _) = operations.add(self.deadline, self.parent, 0, || {
            (Stage::Access(summary, link_id, tenant), Outcome::Done)
        });
        link.session.transfers(|transfers| transfers.add(id, access, local, &mut cx.bulk));
        link.mark_dirty(&mut links.agenda);
        let first = !self.state.in_round && link.is_first_post(rounds);
        if self.terms.depth() > 0 {
            self.state.await_peer(link_id);
        }
        if first {
            self.state.flush_now();
        }
        id
    }

    /// Shuts peers out of exposed memory, and yields it. It must inherit nothing from a call.
    pub fn reclaim(self, region: RegionId) -> OperationId {
        let Parts { operations, cx, .. } = &mut self.state.parts;
        let (id, _) =
            operations.add(self.deadline, 0, 0, || (Stage::Reclaim(region), Outcome::Done));
        cx.bulk.retire(region, Some(id));
        id
    }

    /// Yields a buffer of `stock`: at once if one is free and this is `eager`. Outside a call, `holder`
    /// says who will hold it.
    #[inline]
    pub fn buffer(
        self,
        stock: &Stock,
        need: Need,
        holder: Option<u64>,
        eager: bool,
    ) -> Started<PoolBuf> {
        let claim = claim(self.terms.parent.filter(|_| self.parent != 0), need, holder);
        if eager
            && self.may_start()
            && let Some(buffer) = stock.try_take(claim, 0)
        {
            return Started::Ready(buffer);
        }
        Started::Posted(self.wait_for_buffer(stock, claim))
    }

    #[inline(never)]
    fn wait_for_buffer(self, stock: &Stock, mut claim: Claim) -> OperationId {
        if claim.tenant == NO_PEER {
            // Only one core's operations can be put in order of age, so the cores take turns.
            claim.tenant -= self.state.parts.core.index as Tenant;
        }
        let stage = Stage::Buffer(stock.clone(), claim.tenant);
        if !self.may_start() {
            return self.wait(stage);
        }
        if let Some(buffer) = stock.try_take(claim, 0) {
            return self.finished(Ok(Outcome::Buffer(buffer)));
        }
        let (id, _) = self
            .state
            .parts
            .operations
            .add(self.deadline, self.parent, 0, || (stage, Outcome::Done));
        stock.wait(id, claim);
        self.state.patrol.summon(Some(stock), self.state.parts.cx.now);
        self.state.serve_pool(stock);
        id
    }

    /// Has a worker run `step`, in turn with the blocking handlers of the peer that it is for. If a
    /// worker may be waiting for it, it is nested as a call would be, and so has a reserve.
    pub fn step(self, step: Step) -> OperationId {
        let (terms, reactor, deadline) = (self.terms, self.state.number, self.deadline);
        let nested = if step.from_worker || terms.parent.is_none() { terms.depth() } else { 0 };
        let depth = nested.max(terms.parent.map_or(0, |parent| parent.depth));
        let tenant =
            terms.parent.filter(|it| it.reactor == reactor).map_or(NO_PEER, |it| it.tenant);
        self.state.parts.cx.serial += 1;
        let own = Parent { deadline, serial: self.state.parts.cx.serial, reactor, tenant, depth };
        if let Err(cause) = self.check().and_then(|()| self.state.parts.admission.check_step(&own))
        {
            return self.refuse(cause.context("a step for a worker failed").with_fate(false), step);
        }
        let Parts { operations, admission, core, .. } = &mut self.state.parts;
        let stage = || (Stage::Step((tenant, own.serial)), Outcome::Done);
        let (id, _) = operations.add(deadline, self.parent, nested, stage);
        core.publish_depth(operations.shallowest_nested());
        let call = terms.parent.map_or(own, |parent| Parent { deadline, depth, ..parent });
        let job = move || {
            (step.run)(id, call);
            (Ok(true), Payload::default())
        };
        admission.assign_step(own, Box::new(job));
        id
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

    /// Only fails. Until then it is nested as a call would be, so that the reserves are open to the
    /// calls of peers that a handler is waiting for.
    pub fn nested_wait(self) -> OperationId {
        let depth = self.terms.depth();
        self.wait_at(depth, Stage::Sleep(Time::NEVER))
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
        post.state.parts.operations.add(post.deadline, 0, 0, || (Stage::Close, Outcome::Done)).0
    }
}

#[inline]
fn calling(manner: Manner, name: &'static str, link: LinkId) -> (Stage, Outcome) {
    (Stage::Call(manner), Outcome::Reply(Reply { bytes: Payload::default(), name, link }))
}

/// Does what [`Post::call`] would for the commonest call, or else nothing: one that is two-way, short,
/// no handler's, and has a link that can take it now.
#[inline]
pub(crate) fn call_at_once(
    state: &mut State,
    terms: &Terms,
    call: &Outgoing,
) -> Option<OperationId> {
    let Outgoing { target, name, one_way, enveloped, payload: ref bytes, ref offers } = *call;
    let State { parts: Parts { links, operations, cx, clock, counters, .. }, endpoints, .. } =
        state;
    if let Terms { timeout, parent: None, loose_depth: 0 } = *terms
        && !one_way
        && offers.is_empty()
        && let timeout @ 1.. = timeout.unwrap_or(cx.timeout)
        && let deadline = read_clock(timeout, cx, clock).plus_nanos(timeout)
        && state.life.is_working()
        && operations.len() < cx.limits.max_pending
        && let Some(link) = links.current(target).and_then(|id| links.table.get_mut(id))
        && let Some(session) = link.session.petasos()
        && session.can_call_at_once(bytes.len(), enveloped)
    {
        counters.calls_started += 1;
        let (id, operation) =
            operations.add(deadline, 0, 0, || calling(Manner::TwoWay, name, link.id));
        let call = Outbound { id, deadline: Some(deadline), one_way: false, enveloped, depth: 0 };
        operation.slot = Some(session.call_at_once(
            &call,
            bytes,
            &mut endpoints.outlet(link.connection, cx.now),
            cx,
        ));
        link.watch(&mut links.agenda, cx.now);
        if !state.in_round && link.is_first_post(state.rounds) {
            state.flush_now();
        }
        return Some(id);
    }
    std::hint::cold_path();
    None
}

/// Who wants a buffer: `parent`, which must be a call to the pool's engine, or else `holder`.
#[inline]
pub(crate) fn claim(parent: Option<Parent>, need: Need, holder: Option<u64>) -> Claim {
    match parent {
        Some(Parent { tenant, serial, depth, .. }) => Claim {
            tenant: pool_tenant(core_of(serial), tenant),
            holder: Some(serial),
            depth,
            need,
        },
        None => Claim { tenant: NO_PEER, holder, depth: 0, need },
    }
}

#[cold]
fn too_many(what: &str) -> Error {
    Error::new(ErrorKind::Exhausted, format!("{what}; wait for some, or raise limits.max_pending"))
}

fn too_many_for_peer() -> Error {
    too_many("too many calls wait for this peer")
}

#[cold]
fn link_ended() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer's link has ended")
}
