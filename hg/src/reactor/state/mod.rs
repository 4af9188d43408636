//! What a reactor's lock guards, and a round of progress as far as it runs under that lock.
//!
//! Each part has its own file, and knows only the parts beneath it. [`State`] passes what one part
//! reports on to the next. No user code runs here, and nothing here knows of threads.

mod admission;
mod batch;
mod clock;
mod copies;
mod cores;
mod counted;
mod dials;
mod endpoints;
mod gate;
mod life;
mod link;
mod links;
mod operations;
mod parts;
mod patrol;
mod placement;
mod post;
mod receiver;
mod registering;
mod requests;
mod rpc_limits;
mod served;
mod shutdown;
mod tasks;
mod timers;

use std::num::NonZeroU32;
use std::sync::Arc;

use petasos_bulk::memory::Memory;
use petasos_bulk::protocol::{Permission, RegionId, Resources, StagingJob};
use petasos_bulk::{Key, LinkId, OperationId, Stock};
use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Payload, Result};

use self::admission::Admission;
pub(crate) use self::admission::too_late;
pub(crate) use self::batch::{Batch, Service};
pub(crate) use self::clock::Clock;
pub(crate) use self::cores::{Commons, Core, MAX_CORES};
pub(crate) use self::dials::{Candidate, DialId};
pub(crate) use self::endpoints::{Endpoint, Endpoints};
pub(crate) use self::life::{Life, closed};
use self::links::Links;
pub(crate) use self::links::{PeerChange, Target};
use self::operations::{Manner, Operations, Stage};
pub(crate) use self::operations::{Outcome, Reply};
use self::parts::{Parts, caller_gone, timed_out};
use self::patrol::Patrol;
pub(crate) use self::post::{Outgoing, Post, Started, Terms, call_at_once, claim};
pub(crate) use self::requests::{Detour, Fate, Request};
pub(crate) use self::served::{Assignment, Parent, Served, Step, Verdict};
pub(crate) use self::shutdown::Shutdown;
pub(crate) use self::tasks::{Runnable, Tasks};
use crate::budget::Allowance;
use crate::counters::Counters;
use crate::limits::Limits;
use crate::rpc::Header;
use crate::session::mercury::Names;
use crate::session::{Context, PeerInfo, shutting_down};
use crate::status::Queues;

/// Reading the clock is half of an empty round, and delays what arrives meanwhile.
const SPINS_PER_CLOCK: u64 = 16;
/// While another is busy, an idle provider is polled once in this many rounds.
const IDLE_POLL_ROUNDS: u64 = 64;
/// While handlers are slow, a round polls up to this often. A call that waits in a provider cannot
/// take turns with others, nor be seen to run out of time.
const POLLS_WHEN_BEHIND: usize = 32;
/// The most operations that expire in one round.
const EXPIRIES_PER_ROUND: usize = 1024;

pub(crate) struct State {
    /// Tells the reactor from the others of this process.
    number: NonZeroU32,
    pub life: Life,
    /// Whether a round is under way, which will flush at its end.
    pub in_round: bool,
    rounds: u64,
    /// Dropped first, as providers must let go of memory before the regions free it.
    pub endpoints: Endpoints,
    parts: Parts,
    patrol: Patrol,
    pub tasks: Tasks,
    /// `None` while a batch has it.
    pub service: Option<Box<dyn Service>>,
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
        let mut cx = Context::new(limits, bulk);
        (cx.room, cx.serial) = (room, core.floor());
        cx.secrets = Some(blake3::Hasher::new_keyed(&seed).update(b"parcels").finalize_xof());
        let parts = Parts {
            links: Links::new(&core, &cx.limits, secret, seed),
            operations: Operations::new(core.floor()),
            admission: Admission::new(number, calls, workers),
            copies: Default::default(),
            cx,
            clock,
            core,
            counters: Counters::default(),
            garbage: Vec::new(),
            crowd_grew: false,
        };
        let (endpoints, tasks, service) = Default::default();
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
        }
    }

    /// Has long requests and replies go in frames, for an engine whose pulls must not be one-sided.
    pub fn keep_to_messages(&mut self) {
        self.parts.cx.secrets = None;
    }

    /// Has requests that do not show whether their headers have checksums taken to have them.
    pub fn expect_mercury_checksums(&mut self) {
        self.parts.cx.mercury_checksums = true;
    }

    /// The RPCs that Mercury's peers can call.
    pub fn names(&mut self) -> &mut Names {
        &mut self.parts.cx.names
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
        let Parts { links, operations, admission, cx, .. } = &self.parts;
        let traffic = cx.bulk.traffic();
        Counters {
            calls_refused: cx.refused,
            bytes_received: traffic.bytes_received,
            bytes_sent: traffic.bytes_sent,
            bytes_direct: traffic.bytes_direct,
            fallbacks: traffic.fallbacks,
            registrations: traffic.registrations,
            stale_completions: traffic.stale_completions,
            links: links.table.len() as u64,
            pending: operations.len() as u64,
            serving: admission.serving() as u64,
            regions: traffic.regions,
            pieces: traffic.fragments,
            buffered_bytes: cx.buffered,
            quarantined_bytes: traffic.quarantined_bytes,
            ..self.parts.counters.clone()
        }
    }

    /// Adds this core's part.
    pub fn add_queues(&self, queues: &mut Queues) {
        self.parts.admission.add_queues(queues);
    }

    /// Each peer, with how many of its calls wait or run.
    pub fn peers(&self) -> Vec<(Arc<PeerInfo>, usize)> {
        let links = self.parts.links.table.iter();
        links.filter_map(|(_, link)| Some((link.peer.clone()?, link.session.serving()))).collect()
    }

    pub fn expose(
        &mut self,
        memory: Box<Memory>,
        permission: Permission,
    ) -> Result<(RegionId, Key)> {
        if !self.life.is_working() {
            self.parts.garbage.push(memory);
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
            let thorough = thorough || self.rounds.is_multiple_of(IDLE_POLL_ROUNDS);
            if !receiver::poll(&mut self.endpoints, &mut self.parts, thorough) {
                break;
            }
            (moved, self.endpoints.unflushed) = (true, true);
            if self.parts.crowd_grew {
                self.parts.crowd_grew = false;
                self.parts.links.probe_if_crowded(&self.endpoints, &self.parts.cx);
            }
            if !self.parts.admission.is_behind() {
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

    /// Gives back what this core can spare, and looks for stalled peers while other cores' calls wait.
    /// Returns whether there are errands.
    #[cold]
    fn help_other_cores(&mut self) -> bool {
        if self.parts.core.is_pressed() && !self.parts.links.agenda.awaited.is_empty() {
            self.patrol.summon(None, self.now());
        }
        self.parts.give_up_spares()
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
            self.parts.abort(id, timed_out());
        }
        if now >= self.parts.links.next_tick() {
            self.parts.links.tick(&mut self.parts.cx);
        }
        if now >= self.patrol.due {
            let pools = self.patrol.run(&mut self.parts);
            pools.iter().for_each(|pool| self.serve_pool(pool));
            self.parts.garbage.push(Box::new(pools));
        }
        self.settle();
        Shutdown(self).advance();
        let shallowest = self.parts.shallowest_nested();
        let Parts { links, admission, core, .. } = &mut self.parts;
        admission.admit_jobs(shallowest, now, core);
        admission.admit_requests(shallowest, now, core);
        if admission.has_waiters() && !links.agenda.awaited.is_empty() {
            self.patrol.summon(None, now);
        }
        self.parts.send_errands();
        self.settle();
    }

    /// Acts on what came of a request that another core has dispatched, and sends its answer.
    pub fn absorb_lent(&mut self, request: &mut Request) {
        if request.fate == Fate::Unserved {
            request.fail(shutting_down());
        }
        self.read_clock();
        self.parts.answer(std::slice::from_mut(request), &mut self.endpoints);
        self.flush();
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
        if self.has_unflushed() {
            self.time_and_flush();
        }
    }

    #[inline]
    pub fn has_unflushed(&self) -> bool {
        self.endpoints.unflushed || !self.parts.links.agenda.dirty.is_empty()
    }

    #[inline(never)]
    fn time_and_flush(&mut self) {
        if self.endpoints.time_their_sends {
            self.read_clock();
        }
        self.flush();
    }

    /// Arms the providers, and returns when the next round is due if no descriptor wakes us.
    pub fn arm(&mut self) -> Time {
        if self.has_unflushed() || Batch::is_due(self) || self.parts.operations.has_completions() {
            return Time::ZERO;
        }
        let (now, ending) = (self.now(), Shutdown(self).next_stage());
        if self.parts.core.count() > 1 && self.help_other_cores() {
            return Time::ZERO;
        }
        let waiters = self.parts.admission.due(self.parts.shallowest_nested());
        self.next_timer().min(waiters).min(ending).min(self.endpoints.arm(now))
    }

    /// Acts on what the parts have reported. This comes before anything more is sent, and before the
    /// lock is released.
    #[inline]
    pub fn settle(&mut self) {
        if self.parts.reports() != 0 {
            self.settle_all();
        }
    }

    #[inline(never)]
    fn settle_all(&mut self) {
        self.parts.take_events(&mut self.endpoints);
        while let Some(id) = self.parts.links.agenda.failed.pop_front() {
            let Parts { links, cx, .. } = &mut self.parts;
            if let Some(cause) = links.hang_up(id, !self.life.is_closed(), &mut self.endpoints, cx)
            {
                // The errors that come of this name the link.
                self.parts.take_events(&mut self.endpoints);
                self.parts.links.remove(id, cause);
            }
        }
    }

    /// Ends an operation, unless it has ended.
    pub fn finish(&mut self, id: OperationId, result: Result<Outcome>) {
        self.parts.finish(id, result);
    }

    /// Gives an RPC this core's part of a limit on its calls, or takes its limit away.
    pub fn limit_rpc(&mut self, header: Header, allowance: Option<Allowance>) {
        self.parts.admission.limits.set(header, allowance, &self.parts.core);
    }

    /// Gives up an operation whose result is not wanted. Only a one-way call goes on.
    pub fn abandon(&mut self, id: OperationId) {
        let dropped = self.parts.operations.abandon(id);
        if let Some(dropped) =
            dropped.filter(|(outcome, waker)| outcome.holds_memory() || waker.is_some())
        {
            self.parts.garbage.push(Box::new(dropped));
        }
        let Some(operation) = self.parts.operations.running(id) else { return };
        let is_call = match operation.stage {
            Stage::Call(Manner::OneWay | Manner::Patient) => return,
            ref stage => matches!(stage, Stage::Call(_)),
        };
        self.read_clock();
        self.parts.abort(id, Error::new(ErrorKind::Cancelled, "it was dropped"));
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
    #[inline(never)]
    fn await_peer(&mut self, link: LinkId) {
        let Parts { links, operations, admission, cx, core, .. } = &mut self.parts;
        core.publish_depth(operations.shallowest_nested());
        if links.agenda.awaited.insert(link) && self.patrol.has_waiters(admission.has_waiters()) {
            self.patrol.summon(None, cx.now);
        }
    }

    /// Hands a pool's free buffers to the operations that wait for them.
    pub fn serve_pool(&mut self, stock: &Stock) {
        self.parts.serve_pool(stock);
    }

    /// What is dropped as soon as the lock is released.
    pub fn garbage(&mut self) -> &mut Vec<Box<dyn Send>> {
        &mut self.parts.garbage
    }

    /// Answers a call after its dispatch, and passes its worker on if it had one.
    pub fn answer(&mut self, served: &Served, verdict: Verdict, payload: Payload) {
        if !self.in_round || verdict != Ok(true) {
            self.read_clock();
        }
        let mut request = Request::new(*served, payload);
        request.answer(verdict);
        self.parts.answer(std::slice::from_mut(&mut request), &mut self.endpoints);
        if self.parts.admission.has_waiters() {
            let (shallowest, now) = (self.parts.shallowest_nested(), self.now());
            self.parts.admission.admit_jobs(shallowest, now, &mut self.parts.core);
            self.parts.send_errands();
        }
        if self.parts.core.is_pressed() {
            self.parts.give_up_spares();
        }
        let link =
            self.parts.links.table.occupant_mut(served.call.tenant).filter(|_| !self.in_round);
        if link.is_some_and(|(_, link)| link.is_first_post(self.rounds)) {
            self.flush_now();
        }
    }

    /// Goes on with a copy that a thread has made, and gives out the next.
    pub fn copied(&mut self, job: StagingJob) {
        self.read_clock();
        self.parts.copies.done(job.fragment.link);
        self.parts.on_copied(job);
        self.parts.start_copies();
        if !self.in_round {
            self.flush_now();
        }
    }

    /// Whether anything is to be done as the lock is released.
    #[inline]
    pub fn has_leftovers(&self) -> bool {
        self.parts.reports() | self.parts.garbage.len() | self.parts.admission.jobs.len() != 0
            || self.life.is_closed()
    }

    /// What the workers' threads are to start.
    pub fn take_jobs(&mut self) -> Vec<Assignment> {
        std::mem::take(&mut self.parts.admission.jobs)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        Shutdown(self).close();
    }
}
