//! One round of progress, as far as it runs under the lock.

use std::task::Waker;

use super::{Life, State};
use crate::access::StagingJob;
use crate::engine::{PeerChange, Reply, Requests, Service};
use crate::progress::Runnable;
use crate::time::Time;

/// Reading the clock is half of an empty round, and delays what arrives meanwhile.
const SPINS_PER_CLOCK: u64 = 16;

/// What a round has collected, to run once the lock is released.
#[derive(Default)]
pub(crate) struct Batch {
    pub wakers: Vec<Waker>,
    pub changes: Vec<PeerChange>,
    pub requests: Requests,
    /// What the handlers answered at once. It is sent when the lock is held again.
    pub replies: Vec<Reply>,
    pub tasks: Vec<Runnable>,
    /// The keys of those that have been polled.
    pub polled: Vec<usize>,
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
    /// `thorough` polls even the providers that have been idle. `spinning` says that the last round
    /// has only just ended, and found nothing.
    pub fn round(&mut self, thorough: bool, spinning: bool) -> bool {
        self.rounds += 1;
        if !spinning || self.rounds.is_multiple_of(SPINS_PER_CLOCK) {
            self.read_clock();
        }
        let now = self.now;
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

    /// Takes the service back from a batch. A closed engine drops it.
    #[inline]
    pub fn return_service(&mut self, service: Option<Box<dyn Service>>) {
        if self.life == Life::Closed {
            self.garbage.extend(service.map(|service| service as Box<dyn Send>));
        } else if service.is_some() {
            self.service = service;
        }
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
