//! What a round collects under the lock, to run once that is released: all of it is user code.

use std::mem::swap;
use std::task::Waker;

use petasos_bulk::protocol::StagingJob;
use petasos_na::catch;
use petasos_na::provider::Time;

use super::State;
use super::admission::BATCH;
use super::clock::Clock;
use super::links::PeerChange;
use super::operations::KEPT_ROOM;
use super::parts::Parts;
use super::requests::{Request, Requests};
use super::tasks::{self, Runnable, TaskId};

/// What a reactor hands its peers' calls to.
pub(crate) trait Service: Send {
    /// Sets the fate of each request that has none. It may leave some of the last unserved, if they
    /// can wait.
    fn serve(&mut self, requests: &mut [Request], now: Time);

    /// A link came up or ended.
    fn peer_changed(&mut self, change: PeerChange);
}

#[derive(Default)]
pub(crate) struct Batch {
    pub wakers: Vec<Waker>,
    now: Time,
    service: Option<Box<dyn Service>>,
    requests: Requests,
    /// Whether any of the lists below is in use, as they are not for a plain call.
    has_more: bool,
    changes: Vec<PeerChange>,
    tasks: Vec<Runnable>,
    polled: Vec<TaskId>,
    copies: Vec<StagingJob>,
}

#[inline]
fn other_work(state: &mut State) -> usize {
    state.tasks.due.len() | state.parts.links.changes.len() | state.parts.cx.bulk.jobs().len()
}

impl Batch {
    /// Whether there is user code to run.
    #[inline]
    pub fn is_due(state: &mut State) -> bool {
        state.parts.admission.requests.len()
            | state.parts.operations.wakers.len()
            | other_work(state)
            != 0
    }

    /// Moves that into this batch, which is empty.
    #[inline]
    pub fn fill(&mut self, state: &mut State) {
        (self.now, self.has_more) = (state.now(), other_work(state) != 0);
        swap(&mut self.service, &mut state.service);
        let Parts { operations, admission, .. } = &mut state.parts;
        if admission.has_requests() {
            swap(&mut self.requests, &mut admission.requests);
        }
        if !operations.wakers.is_empty() {
            self.wakers.shrink_to(KEPT_ROOM);
            swap(&mut self.wakers, &mut operations.wakers);
        }
        if self.has_more {
            self.fill_the_rest(state);
        }
    }

    #[inline(never)]
    fn fill_the_rest(&mut self, state: &mut State) {
        let Parts { links, cx, copies, clock, .. } = &mut state.parts;
        swap(&mut self.changes, &mut links.changes);
        swap(&mut self.tasks, &mut state.tasks.due);
        swap(&mut self.copies, cx.bulk.jobs());
        // A simulation makes every copy here, so that a seed still fixes the run.
        if let Clock::Real = clock {
            self.copies.extract_if(.., |job| job.may_block()).for_each(|job| copies.add(job));
            state.parts.start_copies();
        }
    }

    /// Acts on what came of its run, and empties it.
    #[inline]
    pub fn empty(&mut self, state: &mut State) {
        swap(&mut self.service, &mut state.service);
        state.parts.answer(self.requests.as_mut_slice(), &mut state.endpoints);
        state.parts.admission.pace(self.requests.len());
        self.requests.clear(BATCH);
        if self.has_more {
            self.empty_the_rest(state);
        }
        state.settle();
    }

    #[inline(never)]
    fn empty_the_rest(&mut self, state: &mut State) {
        self.polled.drain(..).for_each(|id| state.tasks.reap(id));
        self.copies.drain(..).for_each(|job| state.parts.on_copied(job));
        self.tasks.shrink_to(KEPT_ROOM);
        self.polled.shrink_to(KEPT_ROOM);
    }

    /// Runs all but the wakers. A panic in user code must not end the loop or lose the rest.
    #[inline]
    pub fn run(&mut self) {
        if self.has_more {
            // A peer comes before its calls, and leaves after them.
            self.report(|change| change.error.is_none());
        }
        if let Some(service) = self.service.as_mut().filter(|_| self.requests.len() > 0) {
            let _ = catch(|| service.serve(self.requests.as_mut_slice(), self.now));
        }
        if self.has_more {
            self.run_the_rest();
        }
    }

    #[inline(never)]
    fn run_the_rest(&mut self) {
        self.report(|_| true);
        self.polled.extend(self.tasks.drain(..).map(tasks::run));
        self.copies.iter_mut().for_each(StagingJob::run);
    }

    #[inline(never)]
    fn report(&mut self, which: impl Fn(&PeerChange) -> bool) {
        for change in self.changes.extract_if(.., |change| which(change)) {
            let _ = catch(|| self.service.as_mut().map(|service| service.peer_changed(change)));
        }
    }
}
