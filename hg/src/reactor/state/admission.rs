//! Which of the peers' calls start, and when: under their RPC's own limit, under `limits.max_calls`,
//! and on the workers.
//!
//! A call that waits here holds no place. It is refused as soon as it is cancelled or could no longer
//! end in time, so that under overload the work that is done is still wanted.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::shares::{Position, Stalled};
use petasos_na::provider::Time;
use petasos_na::table::Id;
use petasos_na::{Error, ErrorKind, Payload, Result};
use zerocopy::IntoBytes;

use super::cores::Core;
use super::counted::Counted;
use super::gate::Gate;
use super::link::Link;
use super::requests::{Request, Requests};
use super::rpc_limits::RpcLimits;
use super::served::{Assignment, Job, Parent, Place, Served};
use crate::budget::Allowance;
use crate::session::{Inbound, PeerInfo, cancelled, too_deep};
use crate::status::{Queues, STATUS};

/// The most requests that one round starts.
pub(super) const BATCH: usize = 256;
/// The most stand-ins for the places of stalled peers, in times `limits.max_calls`.
const MAX_STAND_INS: usize = 16;

const RPC_LIMIT: &str = "max_calls for this RPC";

/// A request that waits: when it arrived, its bytes and its sender.
type Waiting = (Time, Payload, Arc<PeerInfo>);

pub(crate) struct Admission {
    reactor: NonZeroU32,
    /// With whether each waiter is from this engine itself.
    pub(super) limits: RpcLimits<(Waiting, bool)>,
    calls: Gate<Waiting>,
    workers: Counted<Job>,
    /// What this round starts, and how many that may be. It is fewer while handlers are slow.
    pub(super) requests: Requests,
    quota: usize,
    /// How many of the last batch were taken back.
    taken_back: usize,
    /// What the workers are to start.
    pub(super) jobs: Vec<Assignment>,
    /// The calls that are to be answered with an error, with what to drop outside the lock.
    pub(super) refusals: Vec<(Served, Error, Option<Job>)>,
    /// The serial numbers of the running calls that nobody waits for.
    cancelled: BTreeSet<u64>,
    serving: usize,
}

impl Admission {
    pub(super) fn new(reactor: NonZeroU32, max_calls: Allowance, workers: Allowance) -> Self {
        let (requests, jobs, refusals, cancelled) = Default::default();
        let (calls, workers) = (Gate::new(max_calls), Counted::new(workers));
        Self {
            reactor,
            limits: RpcLimits::new(),
            calls,
            workers,
            requests,
            quota: BATCH,
            taken_back: 0,
            jobs,
            refusals,
            cancelled,
            serving: 0,
        }
    }

    /// How many calls wait or run.
    pub(super) fn serving(&self) -> usize {
        self.serving
    }

    pub(super) fn add_queues(&self, queues: &mut Queues) {
        let ([places, for_place], [workers, for_worker]) = (self.calls.load(), self.workers.load());
        queues.places_used += places;
        queues.waiting_for_place +=
            for_place + self.limits.crowded().map(|it| it.load()[1]).sum::<u64>();
        queues.workers_used += workers;
        queues.waiting_for_worker += for_worker;
    }

    #[inline]
    pub(super) fn has_requests(&self) -> bool {
        self.requests.len() > 0
    }

    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.calls.has_waiters() | self.workers.has_waiters() | self.limits.have_waiters()
    }

    /// Whether handlers are too slow for a round to start all that has come.
    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.quota < BATCH
    }

    #[inline]
    pub(super) fn has_cancelled(&self) -> bool {
        !self.cancelled.is_empty()
    }

    #[inline]
    pub(super) fn is_cancelled(&self, serial: u64) -> bool {
        self.has_cancelled() && self.look_up(serial)
    }

    #[cold]
    fn look_up(&self, serial: u64) -> bool {
        self.cancelled.contains(&serial)
    }

    /// Takes in a call, whose bytes `fill` provides. One from the engine itself needs no place, as a
    /// handler may be waiting for it.
    #[inline]
    pub(super) fn take_in(
        &mut self,
        call: Inbound,
        link: &Link,
        now: Time,
        fill: impl FnOnce(&mut Payload) -> Result<()>,
    ) {
        self.take_in_as(call, Served::NONE, link, now, fill)
    }

    /// The same for a call that is encoded as `like` says.
    #[inline]
    pub(super) fn take_in_as(
        &mut self,
        call: Inbound,
        like: Served,
        link: &Link,
        now: Time,
        fill: impl FnOnce(&mut Payload) -> Result<()>,
    ) {
        let Inbound { serial, remaining, slot, depth, one_way, charge } = call;
        let (deadline, sender) = (
            now.plus_nanos(remaining),
            link.peer.as_ref().expect("a session is established with its peer"),
        );
        let call =
            Parent { deadline, serial, reactor: self.reactor, tenant: link.id.slot(), depth };
        let served = Served { call, one_way, slot, charge, ..like };
        let in_quota = self.requests.len() < self.quota;
        self.serving += 1;
        let request = self.requests.push(served, now, sender);
        match fill(&mut request.payload) {
            Err(error) => request.fail(error),
            Ok(())
                if self.limits.are_set()
                    && !self.limits.try_pass(&mut request.served, &request.payload) =>
            {
                self.limit_last(now, sender, link.session.is_own())
            }
            Ok(()) if link.session.is_own() => {}
            Ok(()) if in_quota && self.calls.try_enter() => request.served.place = Place::Ordinary,
            Ok(()) => self.hold_back_last(now, sender, link),
        }
    }

    #[cold]
    fn limit_last(&mut self, now: Time, sender: &Arc<PeerInfo>, own: bool) {
        if let Some((served, payload)) = self.requests.pop()
            && !self.limits.wait(
                served,
                served.patience(now),
                ((now, payload, sender.clone()), own),
            )
        {
            self.refusals.push((served, too_deep(RPC_LIMIT), None));
        }
    }

    /// A status is needed most when no place comes free, so a peer's only call needs none for that.
    #[cold]
    fn hold_back_last(&mut self, now: Time, sender: &Arc<PeerInfo>, link: &Link) {
        let asks_status =
            |it: &Request| it.payload.starts_with(STATUS.header().flipped().as_bytes());
        if link.session.serving() == 1
            && self.requests.as_mut_slice().last().is_some_and(asks_status)
        {
            return;
        }
        if let Some((served, payload)) = self.requests.pop() {
            self.hold_back(served, (now, payload, sender.clone()));
        }
    }

    fn hold_back(&mut self, served: Served, waiting: Waiting) {
        if self.calls.is_too_deep(&served.call) {
            return self.refusals.push((served, too_deep("limits.max_calls"), None));
        }
        self.calls.wait(served, served.patience(waiting.0), waiting);
    }

    /// Takes back a request that the dispatch had no time for.
    pub(super) fn take_back(&mut self, request: &mut Request) {
        let Request { mut served, arrived, ref mut payload, ref sender, .. } = *request;
        self.taken_back += 1;
        self.calls.leave(std::mem::replace(&mut served.place, Place::None), &served.call);
        match sender.clone().filter(|_| !self.is_cancelled(served.call.serial)) {
            Some(sender) => self.hold_back(served, (arrived, std::mem::take(payload), sender)),
            None => self.refusals.push((served, cancelled(), None)),
        }
    }

    /// Sets the size of the next batch, by how much of the last one's `len` there was time for.
    #[inline]
    pub(super) fn pace(&mut self, len: usize) {
        if self.taken_back > 0 {
            self.quota = (len - std::mem::take(&mut self.taken_back)).max(1);
        } else if self.is_behind() {
            self.quota = BATCH.min(2 * self.quota);
        }
    }

    /// Gives a blocking handler's run to a worker, or has it wait for one.
    pub(super) fn assign(&mut self, request: &Request, job: Job, estimate: Duration) {
        let mut served = request.served;
        if self.is_cancelled(served.call.serial) {
            self.refusals.push((served, cancelled(), Some(job)));
        } else if self.workers.try_enter(&served.call) {
            self.jobs.push(Assignment::Job(Served { worker: Place::Ordinary, ..served }, job));
        } else if self.workers.is_too_deep(&served.call) {
            self.refusals.push((served, too_deep("workers"), Some(job)));
        } else {
            self.calls.leave(std::mem::replace(&mut served.place, Place::None), &served.call);
            self.workers.wait(served, served.last_start(request.arrived, estimate), job);
        }
    }

    /// Whether a step with this place among the calls could wait for ever.
    pub(super) fn check_step(&self, step: &Parent) -> Result<()> {
        if self.workers.is_too_deep(step) { Err(too_deep("workers")) } else { Ok(()) }
    }

    /// Gives a step to a worker, or has it wait until it is withdrawn. It is answered as a call is,
    /// but to no link.
    pub(super) fn assign_step(&mut self, step: Parent, job: Job) {
        let served = Served { call: step, ..Served::NONE };
        self.serving += 1;
        match self.workers.try_enter(&step) {
            true => {
                self.jobs.push(Assignment::Job(Served { worker: Place::Ordinary, ..served }, job))
            }
            false => self.workers.wait(served, Time::NEVER, job),
        }
    }

    /// Keeps a job that waits for a worker from running. Returns whether there was one.
    pub(super) fn withdraw_job(&mut self, position: Position) -> bool {
        let waiter = self.workers.withdraw(position);
        waiter.map(|(served, job)| self.refusals.push((served, cancelled(), Some(job)))).is_some()
    }

    /// When a waiter next needs a round. `shallowest` is as for [`Gate::admit`].
    pub(super) fn due(&self, shallowest: u8) -> Time {
        let limits = self.limits.crowded().map(|gate| gate.due(shallowest));
        limits.fold(self.calls.due(shallowest).min(self.workers.due(shallowest)), Time::min)
    }

    /// Gives other cores the places and the workers that no call here waits for.
    pub(super) fn give_up_spares(&mut self, core: &mut Core) {
        self.calls.give_up_spares(core);
        self.workers.give_up_spares(core);
        self.limits.give_up_spares(core);
    }

    /// Gives free workers to the jobs that wait, and refuses those that are too late for one.
    pub(super) fn admit_jobs(&mut self, shallowest: u8, now: Time, core: &mut Core) {
        while let Some((served, job)) = self.workers.overdue(now) {
            self.refusals.push((served, too_late("a worker", "workers"), Some(job)));
        }
        if self.workers.has_waiters() {
            self.workers.rebalance(usize::MAX, core);
        }
        while let Some((worker, (served, job))) = self.workers.admit(shallowest) {
            self.jobs.push(Assignment::Job(Served { worker, ..served }, job));
        }
    }

    /// Likewise fills this round's batch, with one request from each peer in turn.
    pub(super) fn admit_requests(&mut self, shallowest: u8, now: Time, core: &mut Core) {
        while let Some((served, _)) = self.limits.overdue(now) {
            self.refusals.push((served, too_late("its turn", RPC_LIMIT), None));
        }
        self.limits.ask_for_turns(core);
        while let Some((served, ((arrived, payload, sender), own))) = self.limits.admit(shallowest)
        {
            match own {
                true => self.requests.push(served, arrived, &sender).payload = payload,
                false => self.hold_back(served, (arrived, payload, sender)),
            }
        }
        while let Some((served, _)) = self.calls.overdue(now) {
            self.refusals.push((served, too_late("its turn", "limits.max_calls"), None));
        }
        if self.calls.has_waiters() {
            self.calls.rebalance(self.quota.saturating_sub(self.requests.len()), core);
        }
        while self.requests.len() < self.quota
            && let Some((place, (served, (arrived, payload, sender)))) =
                self.calls.admit(shallowest)
        {
            self.requests.push(Served { place, ..served }, arrived, &sender).payload = payload;
        }
    }

    /// Notes that nobody waits for a call. One that has not begun never does; returns whether it had.
    pub(super) fn cancel(&mut self, position: Position) -> bool {
        // Until the end of a round, its batch has only requests that have just come, in that order.
        let batch = self.requests.as_mut_slice();
        if let Ok(index) = batch.binary_search_by_key(&position.1, |it| it.served.call.serial) {
            batch[index].fail(cancelled());
        } else if let Some((served, _)) = self.calls.withdraw(position) {
            self.refusals.push((served, cancelled(), None));
        } else if let Some((served, _)) = self.limits.withdraw(position) {
            self.refusals.push((served, cancelled(), None));
        } else if !self.withdraw_job(position) {
            self.cancelled.insert(position.1);
            return true;
        }
        false
    }

    /// Refuses every call that has not begun.
    pub(super) fn refuse_all(&mut self, error: &Error) {
        let requests =
            std::iter::from_fn(|| self.calls.overdue(Time::NEVER)).map(|(served, _)| served);
        let requests =
            std::iter::from_fn(|| self.requests.pop()).map(|(served, _)| served).chain(requests);
        let limited =
            std::iter::from_fn(|| self.limits.overdue(Time::NEVER)).map(|(served, _)| served);
        self.refusals.extend(requests.chain(limited).map(|served| (served, error.clone(), None)));
        for assignment in std::mem::take(&mut self.jobs) {
            match assignment {
                Assignment::Job(served, job) => {
                    self.refusals.push((served, error.clone(), Some(job)))
                }
                copy => self.jobs.push(copy),
            }
        }
        let jobs = std::iter::from_fn(|| self.workers.overdue(Time::NEVER));
        self.refusals.extend(jobs.map(|(served, job)| (served, error.clone(), Some(job))));
    }

    /// Takes back all that an answered call held.
    #[inline]
    pub(super) fn release(&mut self, served: &Served) {
        self.serving -= 1;
        self.calls.leave(served.place, &served.call);
        if served.worker != Place::None {
            self.workers.leave(served.worker, &served.call);
        }
        if served.turn != Place::None {
            self.limits.leave(served);
        }
    }

    /// The same for one that failed, as every call does that was cancelled.
    pub(super) fn release_failed(&mut self, served: &Served) {
        self.release(served);
        self.cancelled.remove(&served.call.serial);
    }

    /// Says which peers have stalled, and how many calls they have here in all.
    pub(super) fn set_stalled(&mut self, stalled: &Stalled, calls: usize, max_calls: usize) {
        let limited = self.limits.crowded().map(|gate| gate.waiters_of(stalled));
        let waiting = self.calls.waiters_of(stalled)
            + self.workers.waiters_of(stalled)
            + limited.sum::<usize>();
        let running = calls.saturating_sub(waiting);
        self.calls.set_stalled(stalled, running.min(max_calls.saturating_mul(MAX_STAND_INS)));
        self.workers.set_stalled(stalled);
        self.limits.set_stalled(stalled);
    }
}

/// The error for a call that has waited for `what` until it could no longer end by its deadline.
pub(crate) fn too_late(what: &str, limit: &str) -> Error {
    let text = format!(
        "it waited for {what} until too little time was left before its deadline; the peer is \
         overloaded, so call less, allow more time, or raise its {limit}"
    );
    Error::new(ErrorKind::TimedOut, text)
}
