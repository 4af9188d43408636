//! What a reactor's lock guards, and a round of progress as far as it runs under that lock.
//!
//! Each part has its own file, and knows only the parts beneath it. [`State`] passes what one part
//! reports on to the next. No user code runs here, and nothing here knows of threads.

mod admission;
mod batch;
mod clock;
mod cores;
mod dials;
mod endpoints;
mod gate;
mod life;
mod link;
mod links;
mod operations;
mod patrol;
mod post;
mod receiver;
mod served;
mod tasks;
mod timers;

use std::mem::swap;
use std::num::NonZeroU32;
use std::task::Waker;
use std::time::Duration;

use petasos_bulk::memory::Memory;
use petasos_bulk::protocol::{Event as BulkEvent, Permission, RegionId, Resources};
use petasos_bulk::{Key, LinkId, OperationId, Stock, Summary};
use petasos_na::provider::{ErrorExt, Time};
use petasos_na::table::Id;
use petasos_na::{Error, ErrorKind, Payload, Result, log};

use self::admission::Admission;
pub(crate) use self::admission::too_late;
pub(crate) use self::batch::{Batch, Service};
pub(crate) use self::clock::Clock;
use self::cores::core_of;
pub(crate) use self::cores::{Commons, Core, MAX_CORES};
pub(crate) use self::dials::{Candidate, DialId};
pub(crate) use self::endpoints::{Endpoint, Endpoints};
pub(crate) use self::life::{Life, closed};
use self::links::Links;
pub(crate) use self::links::{PeerChange, Target};
use self::operations::{KEPT_ROOM, Manner, Operations, Stage};
pub(crate) use self::operations::{Outcome, Reply};
use self::patrol::Patrol;
pub(crate) use self::post::{Post, Started, Terms, claim};
use self::receiver::{Receiver, Recipients};
pub(crate) use self::served::{Fate, Job, Parent, Request, Requests, Served, Verdict};
pub(crate) use self::tasks::{Runnable, Tasks};
use crate::counters::Counters;
use crate::limits::Limits;
use crate::session::{Context, Event, Intake, cancelled, shutting_down};

/// Reading the clock is half of an empty round, and delays what arrives meanwhile.
const SPINS_PER_CLOCK: u64 = 16;
/// While another is busy, an idle provider is polled once in this many rounds.
const IDLE_POLL_ROUNDS: u64 = 64;
/// While handlers are slow, a round polls up to this often. A call that waits in a provider cannot
/// take turns with others, nor be seen to run out of time.
const POLLS_WHEN_BEHIND: usize = 32;
/// The most operations that expire in one round.
const EXPIRIES_PER_ROUND: usize = 1024;
/// How far two engines' ideas of one deadline may differ.
const SKEW: Duration = Duration::from_millis(1);

pub(crate) struct State {
    /// Tells the reactor from the others of this process.
    number: NonZeroU32,
    pub life: Life,
    /// Whether a round is under way, which will flush at its end.
    pub in_round: bool,
    rounds: u64,
    /// Dropped first, as providers must let go of memory before the regions free it.
    pub endpoints: Endpoints,
    parts: Recipients,
    patrol: Patrol,
    pub tasks: Tasks,
    /// `None` while a batch has it.
    pub service: Option<Box<dyn Service>>,
    /// What is dropped as soon as the lock is released, because its drop may run user code.
    pub garbage: Vec<Box<dyn Send>>,
    counters: Counters,
}

impl State {
    pub fn new(
        mut core: Core,
        mut limits: Limits,
        secret: Option<&[u8]>,
        seed: [u8; 32],
        clock: Clock,
    ) -> Self {
        let (number, [calls, workers, room]) = (core.number(), core.allowances());
        limits.max_pending = (limits.max_pending / core.count()).max(1);
        limits.max_quarantine /= core.count() as u64;
        // SAFETY: endpoints are only added until `close` drops them all, ahead of `Resources::close`.
        // `Links` makes each path from its own connection, and closes that before the session. Only
        // `Receiver` reports completions. A pool's buffers keep it, and so its arena.
        #[expect(unsafe_code)]
        let mut bulk = unsafe { Resources::new(limits.bulk_window, limits.max_quarantine) };
        core.directory.take().into_iter().for_each(|directory| bulk.join(directory));
        let parts = Recipients {
            links: Links::new(&core, &limits, secret, seed),
            operations: Operations::new(core.floor()),
            admission: Admission::new(number, calls, workers),
            cx: Context { room, serial: core.floor(), ..Context::new(limits, bulk) },
            clock,
            core,
            crowd_grew: false,
        };
        let (endpoints, tasks, service, garbage, counters) = Default::default();
        Self {
            number,
            life: Life::Running,
            in_round: false,
            rounds: 1,
            endpoints,
            parts,
            patrol: Patrol::new(),
            tasks,
            service,
            garbage,
            counters,
        }
    }

    pub fn links(&mut self) -> &mut Links {
        &mut self.parts.links
    }

    #[inline]
    pub fn operations(&mut self) -> &mut Operations {
        &mut self.parts.operations
    }

    /// The regions, and the providers that have them registered.
    pub fn bulk(&mut self) -> (&mut Resources, &mut Endpoints) {
        (&mut self.parts.cx.bulk, &mut self.endpoints)
    }

    /// The clock, as it was last read.
    #[inline]
    pub fn now(&self) -> Time {
        self.parts.cx.now
    }

    #[inline]
    pub fn read_clock(&mut self) -> Time {
        self.parts.cx.now = self.parts.clock.now();
        self.parts.cx.now
    }

    pub fn counters(&self) -> Counters {
        let Recipients { links, operations, admission, cx, .. } = &self.parts;
        let traffic = cx.bulk.traffic();
        Counters {
            calls_refused: cx.refused,
            bytes_received: traffic.bytes_received,
            bytes_sent: traffic.bytes_sent,
            bytes_direct: traffic.bytes_direct,
            fallbacks: traffic.fallbacks,
            stale_completions: traffic.stale_completions,
            links: links.table.len() as u64,
            pending: operations.len() as u64,
            serving: admission.serving() as u64,
            regions: traffic.regions,
            pieces: traffic.fragments,
            buffered_bytes: cx.buffered,
            quarantined_bytes: traffic.quarantined_bytes,
            ..self.counters.clone()
        }
    }

    pub fn expose(
        &mut self,
        memory: Box<Memory>,
        permission: Permission,
    ) -> Result<(RegionId, Key)> {
        if !self.life.is_working() {
            self.garbage.push(memory);
            return Err(closed());
        }
        Ok(self.parts.cx.bulk.expose(memory, permission, self.parts.links.random_bytes()))
    }

    /// Sends, receives, fires timers and admits calls. Returns whether anything moved.
    ///
    /// `thorough` polls even the providers that have been idle. `spinning` says that the last round
    /// has only just ended, and found nothing.
    #[inline]
    pub fn round(&mut self, thorough: bool, spinning: bool) -> bool {
        self.rounds += 1;
        if !spinning || self.rounds.is_multiple_of(SPINS_PER_CLOCK) {
            self.read_clock();
        }
        if self.parts.core.is_pressed() {
            self.help_other_cores();
        }
        let mut moved = self.flush();
        for _ in 0..POLLS_WHEN_BEHIND {
            let polled = self.poll(thorough);
            moved |= polled;
            if !polled || !self.parts.admission.is_behind() {
                break;
            }
        }
        self.settle();
        if self.now() >= self.next_timer()
            || self.life != Life::Running
            || self.parts.admission.has_waiters()
        {
            self.run_timers_and_queues();
        }
        if self.parts.operations.has_completions() {
            self.parts.operations.deliver();
            moved = true;
        }
        moved
    }

    /// Gives each provider its share. Returns whether anything moved.
    #[inline]
    fn poll(&mut self, thorough: bool) -> bool {
        let (now, list) = (self.parts.cx.now, &mut self.endpoints.list);
        let skip_idle = list.len() > 1
            && !thorough
            && !self.rounds.is_multiple_of(IDLE_POLL_ROUNDS)
            && list.iter().any(|endpoint| endpoint.facts.is_active(now));
        let mut moved = false;
        for (endpoint, Endpoint { provider, facts }) in list.iter_mut().enumerate() {
            if (!skip_idle || facts.is_active(now))
                && provider.poll(now, &mut Receiver { to: &mut self.parts, endpoint, facts })
            {
                (facts.last_active, moved) = (now, true);
            }
        }
        self.endpoints.unflushed |= moved;
        if self.parts.crowd_grew {
            self.parts.crowd_grew = false;
            self.parts.links.probe_if_crowded(&self.endpoints, &self.parts.cx);
            self.send_errands();
        }
        moved
    }

    /// Has the errands for other cores run as the lock is released. Returns whether there were any.
    fn send_errands(&mut self) -> bool {
        let any = !self.parts.core.errands.is_empty();
        self.garbage.append(&mut self.parts.core.errands);
        any
    }

    /// Gives back what this core can spare of the engine's budgets, and looks for stalled peers while
    /// others wait. Returns whether that left errands.
    #[cold]
    fn help_other_cores(&mut self) -> bool {
        let Recipients { links, operations, admission, cx, core, .. } = &mut self.parts;
        core.publish_depth(operations.shallowest_nested());
        admission.give_up_spares(core);
        cx.room.rebalance(cx.buffered, 0, |other| core.wake(other));
        if core.is_pressed() && !links.agenda.awaited.is_empty() {
            self.patrol.summon(None, cx.now);
        }
        self.send_errands()
    }

    /// Whether `parent` is a call to another core of this engine, which is then asked to say when it
    /// is cancelled.
    #[cold]
    fn adopt(&mut self, parent: &Parent) -> bool {
        let (core, serial) = (&mut self.parts.core, parent.serial);
        let (this, Some(home)) = (core.index, core.commons.core_with(parent.reactor)) else {
            return false;
        };
        core.send(home, move |state| {
            state.parts.core.adopters.insert(this);
            if state.parts.admission.is_cancelled(serial) {
                state.cancel_children(serial);
            }
        });
        self.send_errands()
    }

    /// Ends the operations that are part of a cancelled call, on whichever core they are.
    fn cancel_children(&mut self, serial: u64) {
        while let Some(child) = self.parts.operations.child_of(serial) {
            self.abort(child, caller_gone());
        }
        let core = &mut self.parts.core;
        if core_of(serial) == core.index {
            for other in core.adopters.clone() {
                core.send(other, move |state| state.cancel_children(serial));
            }
            self.send_errands();
        }
    }

    #[inline]
    fn next_timer(&self) -> Time {
        self.parts.operations.due().min(self.parts.links.next_tick()).min(self.patrol.due)
    }

    #[inline(never)]
    fn run_timers_and_queues(&mut self) {
        let now = self.now();
        for _ in 0..EXPIRIES_PER_ROUND {
            let due = now >= self.parts.operations.due();
            let Some(id) = due.then(|| self.parts.operations.expired(now)).flatten() else { break };
            self.abort(id, timed_out());
        }
        if now >= self.parts.links.next_tick() {
            self.parts.links.tick(&mut self.parts.cx);
        }
        if now >= self.patrol.due {
            let pools = self.patrol.run(&mut self.parts);
            pools.iter().for_each(|pool| self.serve_pool(pool));
            self.garbage.push(Box::new(pools));
        }
        self.settle();
        self.advance_shutdown();
        let Recipients { links, operations, admission, core, .. } = &mut self.parts;
        let shallowest = core.shallowest(operations.shallowest_nested());
        admission.admit_jobs(shallowest, now, core);
        admission.admit_requests(shallowest, now, core);
        if admission.has_waiters() && !links.agenda.awaited.is_empty() {
            self.patrol.summon(None, now);
        }
        self.send_errands();
        self.settle();
    }

    #[inline]
    fn has_other_work(&mut self) -> bool {
        !self.tasks.due.is_empty()
            || !self.parts.links.changes.is_empty()
            || !self.parts.cx.bulk.jobs().is_empty()
    }

    /// Whether there is user code to run.
    #[inline]
    pub fn has_batch(&mut self) -> bool {
        self.parts.admission.has_requests()
            || !self.parts.operations.wakers.is_empty()
            || self.has_other_work()
    }

    /// Moves that into an empty `batch`.
    #[inline]
    pub fn fill(&mut self, batch: &mut Batch) {
        (batch.now, batch.service, batch.has_more) =
            (self.now(), self.service.take(), self.has_other_work());
        if self.parts.admission.has_requests() {
            swap(&mut batch.requests, &mut self.parts.admission.requests);
        }
        if !self.parts.operations.wakers.is_empty() {
            batch.wakers.shrink_to(KEPT_ROOM);
            swap(&mut batch.wakers, &mut self.parts.operations.wakers);
        }
        if batch.has_more {
            swap(&mut batch.changes, &mut self.parts.links.changes);
            swap(&mut batch.tasks, &mut self.tasks.due);
            swap(&mut batch.copies, self.parts.cx.bulk.jobs());
        }
    }

    /// Acts on what came of a batch that has run, and empties it.
    #[inline]
    pub fn absorb(&mut self, batch: &mut Batch) {
        self.service = batch.service.take();
        let (mut served, mut behind) = (0, false);
        for (sender, request) in batch.requests.iter_mut() {
            served += usize::from(!behind);
            match std::mem::replace(&mut request.fate, Fate::Deferred) {
                Fate::Answered(verdict) => {
                    self.answer(&request.served, verdict, &mut request.payload)
                }
                Fate::Deferred => {}
                Fate::Blocking(job) => self.parts.admission.assign(request, job.0, job.1),
                Fate::Unserved => {
                    behind = true;
                    self.parts.admission.take_back(request, sender);
                }
            }
        }
        batch.requests.clear();
        if behind || self.parts.admission.is_behind() {
            self.parts.admission.pace(behind.then(|| served - 1));
        }
        if batch.has_more {
            self.absorb_the_rest(batch);
        }
        self.settle();
    }

    /// Acts on what came of requests that another core has dispatched, and sends their answers.
    pub fn absorb_lent(&mut self, requests: &mut Requests) {
        self.read_clock();
        for (_, request) in requests.iter_mut() {
            match std::mem::replace(&mut request.fate, Fate::Deferred) {
                Fate::Answered(verdict) => {
                    self.answer(&request.served, verdict, &mut request.payload)
                }
                Fate::Deferred => {}
                Fate::Blocking(job) => self.parts.admission.assign(request, job.0, job.1),
                Fate::Unserved => self.fail_call(&request.served, shutting_down()),
            }
        }
        self.flush();
    }

    #[inline(never)]
    fn absorb_the_rest(&mut self, batch: &mut Batch) {
        let Recipients { links, cx, .. } = &mut self.parts;
        batch.polled.drain(..).for_each(|id| self.tasks.reap(id));
        for job in batch.copies.drain(..) {
            let (link, mut job) = (job.fragment.link, Some(job));
            links.transfers(link, &mut cx.bulk, |it, bulk| {
                job.take().map(|job| it.staged(job, bulk))
            });
            job.into_iter().for_each(|job| cx.bulk.discard(job));
        }
        batch.tasks.shrink_to(KEPT_ROOM);
        batch.polled.shrink_to(KEPT_ROOM);
    }

    /// Gives the links that have something to send a turn each, and has the providers send that.
    /// Returns whether there were any.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let dirty = !self.parts.links.agenda.dirty.is_empty();
        if dirty {
            self.send_queued();
        }
        self.endpoints.flush(self.parts.cx.now);
        dirty
    }

    #[inline(never)]
    fn send_queued(&mut self) {
        for _ in 0..self.parts.links.agenda.dirty.len() {
            self.settle();
            let sent_messages = self.parts.links.send_next(&mut self.endpoints, &mut self.parts.cx);
            if let (true, Life::Lingering { until }) = (sent_messages, &mut self.life) {
                *until = self.parts.cx.now + self.parts.cx.limits.linger;
            }
        }
        self.settle();
    }

    /// The same outside a round. A link's first post since the last round leaves this way, and later
    /// ones wait for company.
    #[inline]
    pub fn flush_now(&mut self) {
        if self.endpoints.unflushed || !self.parts.links.agenda.dirty.is_empty() {
            self.time_and_flush();
        }
    }

    #[inline(never)]
    fn time_and_flush(&mut self) {
        if self.endpoints.time_their_sends() {
            self.read_clock();
        }
        self.flush();
    }

    /// Arms the providers, and returns when the next round is due if no descriptor wakes us.
    pub fn arm(&mut self) -> Time {
        let sending = self.endpoints.unflushed || !self.parts.links.agenda.dirty.is_empty();
        if sending || self.has_batch() || self.parts.operations.has_completions() {
            return Time::ZERO;
        }
        let (now, ending) = (self.now(), self.next_stage());
        if self.parts.core.count() > 1 && self.help_other_cores() {
            return Time::ZERO;
        }
        let Recipients { operations, admission, core, .. } = &self.parts;
        let own = operations.shallowest_nested();
        let waiters =
            admission.due(if admission.has_waiters() { core.shallowest(own) } else { own });
        self.next_timer().min(waiters).min(ending).min(self.endpoints.arm(now))
    }

    /// When the next stage of a shutdown may come.
    fn next_stage(&mut self) -> Time {
        let Recipients { cx, core, .. } = &mut self.parts;
        let busy = self.life != Life::Running && core.has_calls_left(cx.buffered > 0);
        self.life.due(busy, cx.now)
    }

    /// Whether the parts have reported anything that has yet to be acted on.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        let Recipients { links, admission, cx, .. } = &self.parts;
        !cx.events.is_empty()
            | cx.bulk.has_events()
            | !links.agenda.failed.is_empty()
            | !admission.refusals.is_empty()
    }

    /// Acts on it. This comes before anything more is sent, and before the lock is released.
    #[inline]
    pub fn settle(&mut self) {
        if self.is_unsettled() {
            self.settle_all();
        }
    }

    #[inline(never)]
    fn settle_all(&mut self) {
        self.take_events();
        while let Some(id) = self.parts.links.agenda.failed.pop_front() {
            let Recipients { links, cx, .. } = &mut self.parts;
            if let Some(cause) = links.hang_up(id, !self.life.is_closed(), &mut self.endpoints, cx)
            {
                // The errors that come of this name the link.
                self.take_events();
                self.parts.links.remove(id, cause);
            }
        }
    }

    fn take_events(&mut self) {
        loop {
            if let Some(event) = self.parts.cx.events.pop_front() {
                self.on_session_event(event);
            } else if let Some(event) = self.parts.cx.bulk.next_event(&mut self.endpoints) {
                self.on_bulk_event(event);
            } else if !self.parts.admission.refusals.is_empty() {
                for (served, error, job) in std::mem::take(&mut self.parts.admission.refusals) {
                    self.garbage.extend(job.map(|job| Box::new(job) as _));
                    self.fail_call(&served, error);
                }
            } else {
                return self.parts.cx.events.shrink_to(KEPT_ROOM);
            }
        }
    }

    fn on_session_event(&mut self, event: Event) {
        let Recipients { operations, admission, cx, .. } = &mut self.parts;
        match event {
            Event::Sent(id, sent) => {
                if let Some(Stage::Call { slot, .. }) =
                    operations.running(id).map(|it| &mut it.stage)
                {
                    *slot = Some(sent);
                }
            }
            Event::Left(id) => self.finish(id, Ok(Outcome::Done)),
            Event::Replied(id, bytes) => {
                if let Some(Stage::Call { reply, .. }) =
                    operations.running(id).map(|it| &mut it.stage)
                {
                    reply.bytes = bytes;
                    operations.on_reply(id, &[], cx);
                }
            }
            Event::Failed(id, cause, may_have_run) => self.fail(id, cause, may_have_run),
            Event::Dropped(cause) => self.count_lost_call(&cause),
            Event::Cancelled(tenant, serial) => {
                if admission.cancel((tenant, serial)) {
                    self.cancel_children(serial);
                }
            }
        }
    }

    fn on_bulk_event(&mut self, event: BulkEvent) {
        match event {
            BulkEvent::Released(Some(id), memory) => self.finish(id, Ok(Outcome::Memory(memory))),
            BulkEvent::Released(None, memory) => self.garbage.push(memory),
            BulkEvent::Stranded(heir) => {
                let cause = "the link to a peer that was reading it ended, and this transport has no \
                             way to stop such a read";
                heir.into_iter().for_each(|id| self.abort(id, Error::other(cause)));
            }
            BulkEvent::Value(id, value) => self.finish(id, Ok(Outcome::Value(value))),
            BulkEvent::Failed(id, cause, may_have_run) => self.fail(id, cause, may_have_run),
            BulkEvent::Interrupt(id) => {
                let Recipients { links, cx, .. } = &mut self.parts;
                links.transfers(id.link, &mut cx.bulk, |transfers, bulk| {
                    transfers.interrupt(id, bulk)
                });
            }
            BulkEvent::Mirrored(core, lease) => {
                self.parts.core.send(core, |state| state.bulk().0.retire_mirror(lease));
                self.send_errands();
            }
            BulkEvent::MirrorEnded(lease, view) => {
                self.garbage.push(Box::new(view));
                self.parts.core.send(lease.home, |state| state.bulk().0.end_lease(lease));
                self.send_errands();
            }
        }
    }

    /// Ends an operation, unless it has ended.
    fn finish(&mut self, id: OperationId, result: Result<Outcome>) {
        for stage in self.parts.operations.finish(id, result).into_iter().flatten() {
            if let Stage::Buffer(..) | Stage::Ended(Ok(Outcome::Memory(_) | Outcome::Buffer(_))) =
                stage
            {
                self.garbage.push(Box::new(stage));
            }
        }
    }

    /// Ends a call, a transfer or an atomic that its session is done with, with an error that names it.
    fn fail(&mut self, id: OperationId, cause: Error, may_have_run: bool) {
        let (kind, now) = (cause.kind(), self.now());
        let Some(operation) = self.parts.operations.running(id) else { return };
        let early = operation.has_parent() && (now..now + SKEW).contains(&operation.deadline());
        let error = match operation.stage {
            Stage::Call { reply: Reply { name, link, .. }, manner, .. } => {
                self.call_error(name, Some(link), manner != Manner::TwoWay, cause, may_have_run)
            }
            Stage::Access(summary, link) => {
                let error =
                    cause.context(format_args!("{summary} {} failed", self.parts.links.name(link)));
                if let Summary::Atomic = summary { error.with_fate(may_have_run) } else { error }
            }
            _ => return,
        };
        match self.parts.operations.running(id) {
            // Its handler must find that its own call has expired too, and not pass this on as its error.
            Some(it) if early && kind == ErrorKind::TimedOut && it.deadline() > now => {
                it.stage = Stage::Postponed(error)
            }
            _ => self.finish(id, Err(error)),
        }
    }

    fn call_error(
        &mut self,
        name: &str,
        link: Option<LinkId>,
        one_way: bool,
        cause: Error,
        ran: bool,
    ) -> Error {
        self.counters.calls_failed += 1;
        let to =
            link.map(|link| format!(" to {}", self.parts.links.name(link))).unwrap_or_default();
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
    fn abort(&mut self, id: OperationId, cause: Error) {
        let Recipients { links, operations, cx, .. } = &mut self.parts;
        let Some(operation) = operations.running(id) else { return };
        let result = match operation.stage {
            Stage::Call { reply: Reply { name, link, .. }, slot, manner } => {
                let session = links.table.get_mut(link).map(|link| {
                    link.mark_dirty(&mut links.agenda);
                    &mut link.session
                });
                let may_have_run = session.is_none_or(|session| session.abort_call(id, slot));
                Err(self.call_error(
                    name,
                    Some(link),
                    manner != Manner::TwoWay,
                    cause,
                    may_have_run,
                ))
            }
            Stage::Access(summary, link) => {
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

    /// Gives up an operation whose result is not wanted. Only a one-way call goes on.
    pub fn abandon(&mut self, id: OperationId) {
        let dropped = self.parts.operations.abandon(id);
        if !matches!(
            dropped,
            None | Some((None | Some(Stage::Call { .. } | Stage::Ended(Ok(Outcome::Done))), None))
        ) {
            self.garbage.push(Box::new(dropped));
        }
        let Some(operation) = self.parts.operations.running(id) else { return };
        let is_call = match operation.stage {
            Stage::Call { manner: Manner::OneWay | Manner::Patient, .. } => return,
            ref stage => matches!(stage, Stage::Call { .. }),
        };
        self.read_clock();
        self.abort(id, Error::new(ErrorKind::Cancelled, "it was dropped"));
        if is_call && !self.in_round {
            self.flush();
        }
    }

    /// Why work with this deadline, for the call with this serial number, must not go on.
    #[inline]
    pub fn check(&self, deadline: Time, serial: u64) -> Result<()> {
        match self.life.is_working() {
            _ if deadline <= self.now() => Err(timed_out()),
            true if self.parts.admission.is_cancelled(serial) => Err(caller_gone()),
            true => Ok(()),
            false => Err(closed()),
        }
    }

    /// Notes that a handler waits for the peer of a link.
    fn await_peer(&mut self, link: LinkId) {
        let Recipients { links, operations, admission, cx, core, .. } = &mut self.parts;
        core.publish_depth(operations.shallowest_nested());
        if links.agenda.awaited.insert(link) && self.patrol.has_waiters(admission.has_waiters()) {
            self.patrol.summon(None, cx.now);
        }
    }

    /// Hands a pool's free buffers to the operations that wait for them.
    pub fn serve_pool(&mut self, stock: &Stock) {
        while let Some((id, buffer)) = stock.serve() {
            let (core, result) = (core_of(id.generation()), buffer.map(Outcome::Buffer));
            if core == self.parts.core.index {
                self.finish(id, result);
            } else {
                self.parts.core.send(core, move |state| state.finish(id, result));
                self.send_errands();
            }
        }
    }

    /// Answers a call. If its handler ran to its end, `payload` has the reply.
    #[inline]
    pub fn answer(&mut self, served: &Served, verdict: Verdict, payload: &mut Payload) {
        let Recipients { links, admission, cx, .. } = &mut self.parts;
        match verdict {
            Err(error) => return self.fail_call(served, error),
            // Whatever error its handler made of that, the caller sees a timeout.
            Ok(false) if served.call.deadline <= cx.now => {
                return self.fail_call(served, timed_out().mark_as_run());
            }
            Ok(_) if admission.is_cancelled(served.call.serial) => {
                return self.fail_call(served, cancelled().mark_as_run());
            }
            Ok(_) => {}
        }
        admission.release(served);
        cx.buffered -= u64::from(served.charge);
        if let Some((_, link)) = links.table.occupant_mut(served.call.tenant) {
            let wire = &mut self.endpoints.outlet(link.connection, cx.now);
            if !link.session.reply((served.slot, served.call.serial), payload, wire, cx) {
                link.mark_dirty(&mut links.agenda);
            }
        }
    }

    #[cold]
    fn fail_call(&mut self, served: &Served, error: Error) {
        let Recipients { links, admission, cx, .. } = &mut self.parts;
        admission.release(served);
        cx.buffered -= u64::from(served.charge);
        cx.refused += u64::from(!error.may_have_run());
        if let Some((_, link)) = links.table.occupant_mut(served.call.tenant) {
            link.session.fail((served.slot, served.call.serial), &error);
            link.mark_dirty(&mut links.agenda);
        }
    }

    /// Answers a call after its dispatch, and passes its worker on if it had one.
    pub fn answer_later(&mut self, served: &Served, verdict: Verdict, payload: &mut Payload) {
        if !self.in_round || verdict != Ok(true) {
            self.read_clock();
        }
        self.answer(served, verdict, payload);
        let Recipients { operations, admission, cx, core, .. } = &mut self.parts;
        if admission.has_waiters() {
            admission.admit_jobs(core.shallowest(operations.shallowest_nested()), cx.now, core);
            self.send_errands();
        }
        let link =
            self.parts.links.table.occupant_mut(served.call.tenant).filter(|_| !self.in_round);
        if link.is_some_and(|(_, link)| link.is_first_post(self.rounds)) {
            self.flush_now();
        }
    }

    /// Whether anything is to be done as the lock is released.
    #[inline]
    pub fn has_leftovers(&self) -> bool {
        self.is_unsettled()
            | !self.garbage.is_empty()
            | !self.parts.admission.jobs.is_empty()
            | self.life.is_closed()
    }

    /// The runs of blocking handlers that have been given a worker.
    pub fn take_jobs(&mut self) -> Vec<(Served, Job)> {
        std::mem::take(&mut self.parts.admission.jobs)
    }

    /// Begins to shut down. A second request can shorten the grace period, but not extend it.
    pub fn shut_down(&mut self, grace: Duration) {
        let until = self.read_clock() + grace;
        match self.life {
            Life::Running => {
                (self.life, self.parts.cx.intake) = (Life::Draining { until }, Intake::Own)
            }
            Life::Draining { until: set } => self.life = Life::Draining { until: until.min(set) },
            Life::Lingering { .. } | Life::Closed => {}
        }
    }

    fn advance_shutdown(&mut self) {
        let due = self.next_stage();
        let Recipients { links, cx, core, .. } = &self.parts;
        match self.life {
            Life::Draining { .. } if cx.now >= due => {
                self.life = Life::Lingering { until: cx.now + cx.limits.linger };
                self.cancel_everything();
            }
            Life::Lingering { until }
                if (cx.now >= until || links.are_drained(&mut self.endpoints))
                    && core.may_close() =>
            {
                self.close()
            }
            _ => {}
        }
    }

    /// Fails every call from a peer, and every operation but those that outlast the grace period.
    fn cancel_everything(&mut self) {
        self.parts.cx.intake = Intake::None;
        self.parts.admission.refuse_all(&shutting_down());
        self.settle();
        self.parts.links.fail_calls(&shutting_down().mark_as_run());
        for id in self.parts.operations.ids() {
            match self.parts.operations.running(id).map(|operation| &operation.stage) {
                Some(Stage::Call { manner: Manner::OneWay | Manner::Patient, .. }) => {}
                Some(Stage::Reclaim(_) | Stage::Close) => {}
                _ => self.abort(id, closed()),
            }
        }
    }

    pub fn close(&mut self) {
        let before = std::mem::replace(&mut self.life, Life::Closed);
        if before.is_working() {
            self.parts.core.broadcast(|state| state.shut_down(Duration::ZERO));
        }
        for link in self.parts.links.table.ids() {
            self.parts
                .links
                .fail(link, Error::new(ErrorKind::ShutDown, "the engine was shut down"));
        }
        self.parts.admission.refuse_all(&shutting_down());
        self.settle();
        // With the providers gone, nothing touches the memory that they had.
        self.endpoints = Endpoints::default();
        self.parts.cx.bulk.close();
        self.settle();
        for id in self.parts.operations.ids() {
            match self.parts.operations.running(id).map(|operation| &operation.stage) {
                Some(Stage::Close) => self.finish(id, Ok(Outcome::Done)),
                _ => self.abort(id, closed()),
            }
        }
        self.parts.links.agenda.dirty.clear();
        self.garbage.push(Box::new((std::mem::take(&mut self.tasks), self.patrol.close())));
        if !before.is_closed() {
            self.parts.core.on_closed();
        }
        self.send_errands();
    }

    /// A closed engine has no more rounds, so this delivers its results, and lets go of its service.
    pub fn last_wakers(&mut self) -> Vec<Waker> {
        self.parts.admission.refuse_all(&shutting_down());
        self.settle();
        self.garbage.extend(self.service.take().map(|service| service as Box<dyn Send>));
        self.parts.operations.deliver();
        std::mem::take(&mut self.parts.operations.wakers)
    }
}

#[cold]
fn timed_out() -> Error {
    Error::new(ErrorKind::TimedOut, "the deadline passed")
}

#[cold]
fn caller_gone() -> Error {
    Error::new(ErrorKind::Cancelled, "its caller cancelled it or went away")
}

impl Drop for State {
    fn drop(&mut self) {
        self.close();
    }
}
