//! What a round collects under the lock, to run once that is released: all of it is user code.

use std::task::Waker;

use petasos_bulk::protocol::StagingJob;
use petasos_na::catch;
use petasos_na::provider::Time;

use super::links::PeerChange;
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
    pub(super) now: Time,
    pub(super) service: Option<Box<dyn Service>>,
    pub(super) requests: Requests,
    /// Whether any of the lists below is in use, as they are not for a plain call.
    pub(super) has_more: bool,
    pub(super) changes: Vec<PeerChange>,
    pub(super) tasks: Vec<Runnable>,
    pub(super) polled: Vec<TaskId>,
    pub(super) copies: Vec<StagingJob>,
}

impl Batch {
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
