//! The parts of a reactor that a poll can change, and how what one reports reaches the next: above all,
//! how operations end and how calls are answered.

use std::time::Duration;

use petasos_bulk::protocol::{Event as BulkEvent, StagingJob};
use petasos_bulk::{LinkId, OperationId, Stock, Summary};
use petasos_na::provider::ErrorExt;
use petasos_na::table::Id;
use petasos_na::{Error, ErrorKind, Result, log};

use super::admission::Admission;
use super::clock::Clock;
use super::copies::Copies;
use super::cores::{Core, core_of};
use super::endpoints::Endpoints;
use super::links::Links;
use super::operations::{KEPT_ROOM, Manner, Operations, Outcome, Reply, Stage};
use super::registering;
use super::requests::{Detour, Fate, Request};
use super::served::{Assignment, Parent, Served};
use crate::counters::Counters;
use crate::session::mercury::ARGUMENTS_AT;
use crate::session::{Context, Event, cancelled};

/// How far two engines' ideas of one deadline may differ.
const SKEW: Duration = Duration::from_millis(1);

pub(super) struct Parts {
    pub links: Links,
    pub operations: Operations,
    pub admission: Admission,
    pub copies: Copies,
    pub cx: Context,
    pub clock: Clock,
    pub core: Core,
    pub counters: Counters,
    /// What is dropped as soon as the lock is released, because its drop may run user code.
    pub garbage: Vec<Box<dyn Send>>,
    /// Whether a peer has connected over a transport that does not notice when one dies.
    pub crowd_grew: bool,
}

impl Parts {
    /// How many reports have yet to be acted on. It is only exact as to whether there are any.
    #[inline]
    pub fn reports(&self) -> usize {
        let Self { links, admission, cx, .. } = self;
        cx.events.len()
            | cx.bulk.events_due()
            | links.agenda.failed.len()
            | admission.refusals.len()
    }

    /// Acts on all that has been reported, but for links that have failed.
    pub fn take_events(&mut self, endpoints: &mut Endpoints) {
        loop {
            if let Some(event) = self.cx.events.pop_front() {
                self.on_session_event(event);
            } else if let Some(event) = self.cx.bulk.next_event(endpoints) {
                self.on_bulk_event(event);
            } else if !self.admission.refusals.is_empty() {
                for (served, error, job) in std::mem::take(&mut self.admission.refusals) {
                    self.garbage.extend(job.map(|job| Box::new(job) as _));
                    self.fail_call(&served, error);
                }
            } else {
                return self.cx.events.shrink_to(KEPT_ROOM);
            }
        }
    }

    fn on_session_event(&mut self, event: Event) {
        let Self { operations, admission, cx, .. } = self;
        match event {
            Event::Sent(id, sent) => {
                operations.running(id).into_iter().for_each(|call| call.slot = Some(sent))
            }
            Event::Left(id) => self.finish(id, Ok(Outcome::Done)),
            Event::Replied(id, bytes) => operations.on_reply(id, cx, |reply| Ok(*reply = bytes)),
            Event::Failed(id, cause, may_have_run) => self.fail(id, cause, may_have_run),
            Event::Dropped(cause) => self.count_lost_call(&cause),
            Event::Arrived(tenant, arrival) => {
                let (call, encoding, bytes) = *arrival;
                let like = Served { encoding, arguments_at: ARGUMENTS_AT as u8, ..Served::NONE };
                let (_, link) = self.links.table.occupant_mut(tenant).expect("events come first");
                admission.take_in_as(call, like, link, cx.now, |it| Ok(*it = bytes));
            }
            Event::Cancelled(tenant, serial) => {
                if admission.cancel((tenant, serial)) {
                    self.cancel_children(serial);
                }
            }
        }
    }

    /// Has the errands for other cores run as the lock is released. Returns whether there were any.
    pub fn send_errands(&mut self) -> bool {
        let any = !self.core.errands.is_empty();
        self.garbage.append(&mut self.core.errands);
        any
    }

    /// Whether `parent` is a call to another core of this engine, which is then asked to say when it
    /// is cancelled.
    #[cold]
    pub fn adopt(&mut self, parent: &Parent) -> bool {
        let (this, serial) = (self.core.index, parent.serial);
        let Some(home) = self.core.commons.core_with(parent.reactor) else { return false };
        self.core.send(home, move |state| {
            state.parts.core.adopters.insert(this);
            if state.parts.admission.is_cancelled(serial) {
                state.parts.cancel_children(serial);
            }
        });
        self.send_errands()
    }

    /// Ends the operations that are part of a cancelled call, on whichever core they are.
    fn cancel_children(&mut self, serial: u64) {
        while let Some(child) = self.operations.child_of(serial) {
            self.abort(child, caller_gone());
        }
        if core_of(serial) == self.core.index {
            for other in self.core.adopters.clone() {
                self.core.send(other, move |state| state.parts.cancel_children(serial));
            }
            self.send_errands();
        }
    }

    fn on_bulk_event(&mut self, event: BulkEvent) {
        match event {
            BulkEvent::Released(Some(id), memory) => self.finish(id, Ok(Outcome::Memory(memory))),
            BulkEvent::Released(None, memory) => self.garbage.push(memory),
            BulkEvent::Stranded(heir) => {
                let cause = "the link to a peer that was reading it ended, and this transport has no \
                             way to stop such a read; or the device could not deregister it";
                heir.into_iter().for_each(|id| self.abort(id, Error::other(cause)));
            }
            BulkEvent::Value(id, value) => self.finish(id, Ok(Outcome::Value(value))),
            BulkEvent::Failed(id, cause, may_have_run) => self.fail(id, cause, may_have_run),
            BulkEvent::Interrupt(id) => {
                let Self { links, cx, .. } = self;
                links.transfers(id.link, &mut cx.bulk, |transfers, bulk| {
                    transfers.interrupt(id, bulk)
                });
            }
            BulkEvent::Fetched(link, number, bytes) => self.on_fetched(link, number, bytes),
            BulkEvent::Register(job) => self.garbage.push(registering::defer(job, &mut self.core)),
            BulkEvent::Mirrored(core, lease) => {
                self.core.send(core, |state| state.bulk().0.retire_mirror(lease));
                self.send_errands();
            }
            BulkEvent::MirrorEnded(lease, view) => {
                self.garbage.push(Box::new(view));
                self.core.send(lease.home, |state| state.bulk().0.end_lease(lease));
                self.send_errands();
            }
        }
    }

    /// Takes in a long message that a link has pulled.
    fn on_fetched(&mut self, link: LinkId, number: u64, bytes: Result<Vec<u8>>) {
        let Self { links, admission, cx, .. } = self;
        let Some(link) = links.table.get_mut(link).filter(|it| it.failure.is_none()) else {
            return;
        };
        link.mark_dirty(&mut links.agenda);
        match link.session.on_fetched(number, bytes, cx) {
            Ok(Some((call, bytes))) => admission.take_in(call, link, cx.now, |it| Ok(*it = bytes)),
            Ok(None) => {}
            Err(cause) => link.fail(cause, &mut links.agenda),
        }
    }

    /// Ends an operation, unless it has ended.
    pub fn finish(&mut self, id: OperationId, result: Result<Outcome>) {
        let (stage, outcome) = self.operations.finish(id, result.unwrap_or_else(Outcome::Failed));
        if outcome.holds_memory() || matches!(stage, Stage::Buffer(..)) {
            self.garbage.push(Box::new((stage, outcome)));
        }
    }

    /// Ends a call, a transfer or an atomic that its session is done with, with an error that names it.
    fn fail(&mut self, id: OperationId, cause: Error, may_have_run: bool) {
        let (kind, now) = (cause.kind(), self.cx.now);
        let Some(operation) = self.operations.running(id) else { return };
        let early = operation.has_parent() && (now..now + SKEW).contains(&operation.deadline());
        let error = match (&operation.stage, &operation.outcome) {
            (&Stage::Call(manner), &Outcome::Reply(Reply { name, link, .. })) => {
                self.call_error(name, Some(link), manner != Manner::TwoWay, cause, may_have_run)
            }
            (&Stage::Access(summary, link, _), _) => {
                let error =
                    cause.context(format_args!("{summary} {} failed", self.links.name(link)));
                if let Summary::Atomic = summary { error.with_fate(may_have_run) } else { error }
            }
            _ => return,
        };
        match self.operations.running(id) {
            // Its handler must find that its own call has expired too, and not pass this on as its error.
            Some(it) if early && kind == ErrorKind::TimedOut && it.deadline() > now => {
                it.stage = Stage::Postponed(error)
            }
            _ => self.finish(id, Err(error)),
        }
    }

    pub fn call_error(
        &mut self,
        name: &str,
        link: Option<LinkId>,
        one_way: bool,
        cause: Error,
        ran: bool,
    ) -> Error {
        self.counters.calls_failed += 1;
        let to = link.map(|link| format!(" to {}", self.links.name(link))).unwrap_or_default();
        let error = cause.context(format_args!("call \"{name}\"{to} failed")).with_fate(ran);
        if one_way && !ran {
            self.count_lost_call(&error);
        }
        error
    }

    fn count_lost_call(&mut self, error: &Error) {
        self.counters.one_way_calls_lost += 1;
        let lost = self.counters.one_way_calls_lost;
        if lost.is_power_of_two() {
            log!(warn, lost, %error, "a one-way call was lost");
        }
    }

    /// Stops an operation, and ends it with `cause` put into an error that names it.
    pub fn abort(&mut self, id: OperationId, cause: Error) {
        let Self { links, operations, cx, .. } = self;
        let Some(operation) = operations.running(id) else { return };
        let result = match operation.stage {
            Stage::Call(manner)
                if let Outcome::Reply(Reply { name, link, .. }) = operation.outcome =>
            {
                let session = links.table.get_mut(link).map(|link| {
                    link.mark_dirty(&mut links.agenda);
                    &mut link.session
                });
                let may_have_run = session
                    .is_none_or(|session| session.abort_call(id, operation.slot, &mut cx.bulk));
                Err(self.call_error(
                    name,
                    Some(link),
                    manner != Manner::TwoWay,
                    cause,
                    may_have_run,
                ))
            }
            Stage::Access(summary, link, _) => {
                let begun = links
                    .transfers(link, &mut cx.bulk, |transfers, bulk| transfers.abort(id, bulk));
                let error = cause.context(format_args!("{summary} {} failed", links.name(link)));
                Err(if let Summary::Atomic = summary {
                    error.with_fate(begun != Some(false))
                } else {
                    error
                })
            }
            Stage::Reclaim(region) => {
                let len = cx.bulk.size_of(region);
                let what = format!(
                    "reclaim failed, and {len} bytes are quarantined until nothing can touch them"
                );
                Err(cause.with_kind(ErrorKind::Quarantined).context(what))
            }
            Stage::Buffer(ref stock, tenant) => {
                stock.withdraw(id, tenant);
                Err(cause.context(
                    "no buffer of the pool came free; make the pool larger, or hold fewer",
                ))
            }
            Stage::Step(position) => {
                let begun = !self.admission.withdraw_job(position);
                Err(cause.context("a step for a worker failed").with_fate(begun))
            }
            // Its own timeout, or a full table, says nothing about its call.
            Stage::Cancellation(end)
                if end <= cx.now
                    || !matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::Exhausted) =>
            {
                Ok(Outcome::Done)
            }
            Stage::Sleep(until) if until <= cx.now => Ok(Outcome::Done),
            Stage::Postponed(ref error) => Err(error.clone()),
            _ => Err(cause.context("a wait ended early")),
        };
        self.finish(id, result);
    }

    /// Gives threads the copies that may begin. Those of a link that has ended never do.
    pub fn start_copies(&mut self) {
        while let Some(job) = self.copies.next() {
            let link = job.fragment.link;
            if self.links.table.get(link).is_some() {
                self.admission.jobs.push(Assignment::Copy(job));
            } else {
                self.cx.bulk.discard(job);
                self.copies.done(link);
            }
        }
    }

    /// Goes on with the fragment of a copy that has run.
    pub fn on_copied(&mut self, job: StagingJob) {
        let (Self { links, cx, .. }, link, mut job) = (self, job.fragment.link, Some(job));
        links.transfers(link, &mut cx.bulk, |it, bulk| job.take().map(|job| it.staged(job, bulk)));
        job.into_iter().for_each(|job| cx.bulk.discard(job));
    }

    /// Hands a pool's free buffers to the operations that wait for them.
    pub fn serve_pool(&mut self, stock: &Stock) {
        let shallowest = self.core.shallowest(self.operations.shallowest_nested());
        while let Some((id, buffer)) = stock.serve(shallowest) {
            let (core, result) = (core_of(id.generation()), buffer.map(Outcome::Buffer));
            if core == self.core.index {
                self.finish(id, result);
            } else {
                self.core.send(core, move |state| state.parts.finish(id, result));
                self.send_errands();
            }
        }
    }

    /// The least depth of a nested call of the whole engine's, for the calls that wait here.
    pub fn shallowest_nested(&self) -> u8 {
        let own = self.operations.shallowest_nested();
        if self.admission.has_waiters() { self.core.shallowest(own) } else { own }
    }

    /// Gives back what this core can spare of the engine's budgets. Returns whether there are errands.
    pub fn give_up_spares(&mut self) -> bool {
        let Self { operations, admission, cx, core, .. } = self;
        core.publish_depth(operations.shallowest_nested());
        admission.give_up_spares(core);
        cx.room.rebalance(cx.buffered, 0, |other| core.wake(other));
        self.send_errands()
    }

    #[cold]
    fn fail_call(&mut self, served: &Served, error: Error) {
        let Self { links, admission, cx, .. } = self;
        admission.release_failed(served);
        cx.buffered -= u64::from(served.charge);
        cx.refused += u64::from(!error.may_have_run() && !served.is_step());
        if let Some((_, link)) = links.table.occupant_mut(served.call.tenant) {
            link.session.fail((served.slot, served.call.serial), &error);
            link.mark_dirty(&mut links.agenda);
        }
    }

    /// Answers requests, or sends them on their way, as their fates say.
    #[inline(never)]
    pub fn answer(&mut self, requests: &mut [Request], endpoints: &mut Endpoints) {
        for request in requests {
            let plain = request.fate == Fate::Succeeded && !self.admission.has_cancelled();
            if plain || !self.divert(request) {
                let (Request { served, payload, .. }, Self { links, admission, cx, .. }) =
                    (&mut *request, &mut *self);
                admission.release(served);
                cx.buffered -= u64::from(served.charge);
                if let Some((_, link)) = links.table.occupant_mut(served.call.tenant) {
                    let wire = &mut endpoints.outlet(link.connection, cx.now);
                    if !link.session.reply((served.slot, served.call.serial), payload, wire, cx) {
                        link.mark_dirty(&mut links.agenda);
                    }
                }
            }
            request.payload.reset();
        }
    }

    /// Deals with a request that has no reply to send, and returns whether it did.
    #[cold]
    fn divert(&mut self, request: &mut Request) -> bool {
        let served = request.served;
        match (request.fate, request.detour.take().map(|detour| *detour)) {
            (_, Some(Detour::Failure(error))) => self.fail_call(&served, error),
            (_, Some(Detour::Job(job, estimate))) => self.admission.assign(request, job, estimate),
            (Fate::Diverted, None) => {}
            (Fate::Unserved, None) => self.admission.take_back(request),
            // Whatever error its handler made of that, the caller sees a timeout.
            (Fate::Erred, None) if served.call.deadline <= self.cx.now => {
                self.fail_call(&served, timed_out().mark_as_run());
            }
            _ if self.admission.is_cancelled(served.call.serial) => {
                self.fail_call(&served, cancelled().mark_as_run())
            }
            _ => return false,
        }
        true
    }
}

#[cold]
pub(super) fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the deadline passed")
}

#[cold]
pub(super) fn caller_gone() -> Error {
    Error::new(ErrorKind::Cancelled, "its caller cancelled it or went away")
}
