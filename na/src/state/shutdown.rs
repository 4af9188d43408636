//! The end of an engine: refuse, drain, cancel, send what is left, close.

use std::time::Duration;

use super::{Awaited, Job, Outcome, State};
use crate::error::{Error, ErrorKind};
use crate::time::Time;

/// Providers do not report being drained, so a lingering engine asks this often.
const LINGER_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Running,
    /// New calls are refused; the others may finish.
    Draining {
        until: Time,
    },
    /// Everything is cancelled. Replies and one-way calls are on their way out, and `until` moves
    /// on for as long as they do.
    Lingering {
        until: Time,
    },
    Closed,
}

impl Life {
    /// Whether the engine still starts operations of its own.
    #[inline]
    pub fn is_working(self) -> bool {
        matches!(self, Self::Running | Self::Draining { .. })
    }
}

/// The error for any use of an engine that has shut down.
pub fn closed() -> Error {
    Error::new(ErrorKind::ShutDown, "this engine was shut down or dropped")
}

impl State {
    /// Begins to shut down. A second request can shorten the grace period, but not extend it.
    pub fn begin_shutdown(&mut self, grace: Duration) {
        let until = self.now + grace;
        match self.life {
            Life::Running => self.life = Life::Draining { until },
            Life::Draining { until: set } => self.life = Life::Draining { until: until.min(set) },
            Life::Lingering { .. } | Life::Closed => {}
        }
    }

    #[inline]
    pub(super) fn advance_shutdown(&mut self) {
        match self.life {
            Life::Running | Life::Closed => {}
            Life::Draining { .. } if self.now >= self.shutdown_due() => self.cancel_everything(),
            Life::Draining { .. } => {}
            Life::Lingering { until } => {
                if self.now >= until || self.links_are_drained() {
                    self.close();
                }
            }
        }
    }

    pub(super) fn shutdown_due(&self) -> Time {
        match self.life {
            Life::Running | Life::Closed => Time::NEVER,
            Life::Draining { .. } if self.counters.buffered_bytes == 0 => Time::ZERO,
            Life::Draining { until } => until,
            Life::Lingering { .. } => self.now + LINGER_POLL,
        }
    }

    /// Notes that a message got further on its way out.
    #[inline]
    pub fn extend_linger(&mut self) {
        if let Life::Lingering { until } = &mut self.life {
            *until = self.now + self.limits.linger;
        }
    }

    fn cancel_everything(&mut self) {
        self.life = Life::Lingering { until: self.now + self.limits.linger };
        self.cancel_served_calls();
        for id in self.tickets.table.ids() {
            match self.tickets.job(id) {
                Some(Job::Call(call)) if call.one_way => {}
                Some(Job::Reclaim(_) | Job::Wait(Awaited::Close)) => {}
                _ => self.abort(id, closed()),
            }
        }
    }

    pub fn close(&mut self) {
        self.life = Life::Closed;
        for link in self.links.ids() {
            self.fail_link(link, Error::new(ErrorKind::ShutDown, "the engine was shut down"));
        }
        self.do_chores();
        // With the providers gone, nothing touches the memory of the pieces that remain.
        self.ports.clear();
        self.batch.copies.clear();
        for piece in self.pieces.ids() {
            self.remove_piece(piece);
        }
        self.do_chores();
        for id in self.tickets.table.ids() {
            match self.tickets.job(id) {
                Some(Job::Wait(Awaited::Close)) => self.finish(id, Ok(Outcome::Done)),
                _ => self.abort(id, closed()),
            }
        }
        self.do_chores();
        self.leak_stranded_regions();
        self.dirty.clear();
        self.garbage.push(Box::new((self.tasks.take_all(), self.service.take())));
    }
}
