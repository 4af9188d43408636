//! One round of progress, as far as it runs under the lock.

use std::task::Waker;

use async_task::Runnable;

use super::State;
use crate::access::StagingJob;
use crate::engine::{PeerChange, Request};
use crate::time::Time;

/// What a round has collected, to run once the lock is released.
#[derive(Default)]
pub(crate) struct Batch {
    pub wakers: Vec<Waker>,
    pub changes: Vec<PeerChange>,
    pub requests: Vec<Request>,
    pub tasks: Vec<Runnable>,
    pub copies: Vec<StagingJob>,
}

impl Batch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
            && self.requests.is_empty()
            && self.tasks.is_empty()
            && self.changes.is_empty()
            && self.copies.is_empty()
    }
}

impl State {
    /// Sends, receives, fires timers and fills the batch. Returns whether anything moved.
    ///
    /// `thorough` polls even the providers that have been idle.
    pub fn round(&mut self, thorough: bool) -> bool {
        let now = self.read_clock();
        self.rounds += 1;
        let mut moved = self.flush();
        moved |= self.poll_ports(thorough);
        self.do_chores();
        if now >= self.tickets.next_sweep {
            self.sweep_tickets();
        }
        if now >= self.watch.next_tick {
            self.check_links();
        }
        self.admit_requests();
        self.advance_shutdown();
        self.do_chores();
        moved |= self.tickets.deliver(&mut self.batch.wakers);
        moved || !self.batch.is_empty()
    }

    /// Hands queued frames to the providers, and has them sent. Returns whether there were any.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let queued = !self.dirty.is_empty();
        if queued {
            self.pump_links();
        }
        if std::mem::take(&mut self.unflushed) {
            let now = self.now;
            self.providers().for_each(|provider| provider.flush(now));
        }
        queued
    }

    /// Arms the providers, and returns when the next round is due if no descriptor wakes us.
    pub fn arm(&mut self) -> Time {
        let work = self.unflushed || !self.dirty.is_empty() || !self.batch.is_empty();
        if work || self.tickets.has_completions() || self.can_admit() {
            return Time::ZERO;
        }
        let now = self.now;
        let timers = self.tickets.next_sweep.min(self.watch.next_tick).min(self.shutdown_due());
        self.providers().map(|provider| provider.arm(now)).fold(timers, Time::min)
    }
}
