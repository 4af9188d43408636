//! Heartbeats and timeouts, for the links that have work outstanding. An idle link has no timer.

use std::time::Duration;

use super::{Link, LinkId};
use crate::error::{Error, ErrorKind};
use crate::frame::{Head, Kind, Payload};
use crate::state::State;
use crate::time::Time;

/// The ticks in the shorter of the two timeouts.
const TICKS: u32 = 4;
/// The fewest links at which idle ones are probed.
const MIN_CROWD: usize = 64;

pub(crate) struct Watch {
    links: Vec<LinkId>,
    pub next_tick: Time,
    /// The number of links at which idle ones are next probed.
    crowd: usize,
}

impl Default for Watch {
    fn default() -> Self {
        Self { links: Vec::new(), next_tick: Time::NEVER, crowd: MIN_CROWD }
    }
}

/// Times here are sums of ticks, not clock readings: a stop of our own process blames no peer.
#[derive(Default)]
pub(super) struct Vitals {
    pub watched: bool,
    /// Since the last tick: whether anything arrived; whether it was part of a long message.
    pub heard: bool,
    pub assembled: bool,
    /// Whether the provider holds the beginning of a frame.
    pub in_frame: bool,
    /// Whether the peer owes a sign of life although there is no work.
    probed: bool,
    greeting: Duration,
    silent: Duration,
    stalled: Duration,
    idle: Duration,
}

impl State {
    fn tick(&self) -> Duration {
        self.limits.peer_timeout.min(self.limits.connect_timeout) / TICKS
    }

    /// Makes sure that a link with work is watched.
    pub fn watch_link(&mut self, id: LinkId) {
        let due = self.now + self.tick();
        if let Some(link) = self.links.get_mut(id).filter(|link| !link.vitals.watched) {
            link.vitals = Vitals { watched: true, heard: true, ..Vitals::default() };
            self.watch.links.push(id);
            self.watch.next_tick = self.watch.next_tick.min(due);
        }
    }

    /// Starts the time that a link has to connect and finish its handshake.
    pub(super) fn expect_handshake(&mut self, id: LinkId) {
        self.watch_link(id);
        if let Some(link) = self.links.get_mut(id) {
            link.vitals.greeting = Duration::ZERO;
        }
    }

    /// Where a transport does not notice dead peers, finds them each time the links have doubled.
    pub(super) fn probe_if_crowded(&mut self) {
        let count = self.links.len();
        let full = count >= self.limits.max_peers && self.watch.links.len() < count / 2;
        self.watch.crowd = self.watch.crowd.min(MIN_CROWD.max(2 * count));
        if count < self.watch.crowd && !full {
            return;
        }
        self.watch.crowd = 2 * count;
        for id in self.links.ids() {
            if self.links.get(id).is_some_and(|link| !self.ports[link.port].caps.reports_death) {
                self.watch_link(id);
                self.links.get_mut(id).into_iter().for_each(|link| link.vitals.probed = true);
            }
        }
    }

    pub fn check_links(&mut self) {
        let mut links = std::mem::take(&mut self.watch.links);
        links.retain(|id| self.check_link(*id));
        self.watch.links.append(&mut links);
        let idle = self.watch.links.is_empty();
        if idle {
            Payload::release_kept();
        }
        self.watch.next_tick = if idle { Time::NEVER } else { self.now + self.tick() };
    }

    /// Returns whether to go on watching.
    fn check_link(&mut self, id: LinkId) -> bool {
        let (tick, timeout) = (self.tick(), self.limits.peer_timeout);
        self.expire_incoming(id);
        let overdue = self.age_overdue_loans(id, tick);
        let Some(link) = self.links.get_mut(id) else { return false };
        let tickets = &mut self.tickets;
        let mut is_live = |ticket: &_| tickets.job(*ticket).is_some_and(|job| !job.has_ended());
        link.calls.queue.retain(&mut is_live);
        link.lanes.transfers.retain(&mut is_live);

        let unused = link.dialed.as_ref().is_some_and(|it| self.dials.is_unused(it.dial));
        let busy = link.is_busy();
        link.count_tick(tick, busy);
        let Vitals { greeting, silent, stalled, idle, probed, .. } = link.vitals;
        let (kind, text) = if greeting > self.limits.connect_timeout {
            (
                ErrorKind::Unreachable,
                format!("no handshake within {:?}", self.limits.connect_timeout),
            )
        } else if link.peer().is_none() {
            return true;
        } else if silent >= timeout {
            let cure = "its process or the network may be down, or limits.peer_timeout too short";
            (ErrorKind::Disconnected, format!("nothing was heard for {timeout:?}; {cure}"))
        } else if stalled >= timeout {
            (ErrorKind::Disconnected, format!("a message made no progress for {timeout:?}"))
        } else if overdue >= timeout {
            (
                ErrorKind::Disconnected,
                format!("a read did not let go of borrowed memory for {timeout:?}"),
            )
        } else if unused && idle >= timeout {
            (ErrorKind::Disconnected, "the link is no longer used".into())
        } else {
            link.vitals.watched = busy || unused || probed;
            let watched = link.vitals.watched;
            if !silent.is_zero() {
                self.send_control(id, Head::bare(Kind::Ping, 0).with(&[]));
            }
            return watched;
        };
        self.fail_link(id, Error::new(kind, text));
        true
    }
}

impl Link {
    fn is_busy(&self) -> bool {
        self.calls.is_busy()
            || self.serving.is_busy()
            || self.lanes.is_busy()
            || self.outbox.full
            || self.vitals.in_frame
    }

    fn count_tick(&mut self, tick: Duration, busy: bool) {
        let ready = self.peer().is_some();
        let assembling = self.calls.incoming.is_some() || self.serving.incoming.is_some();
        let vitals = &mut self.vitals;
        let heard = std::mem::take(&mut vitals.heard);
        let blocked = !std::mem::take(&mut self.outbox.moved) && self.outbox.full;
        let starved = !std::mem::take(&mut vitals.assembled) && assembling;
        vitals.probed &= !heard || vitals.silent.is_zero();
        let count = |time: Duration, holds: bool| if holds { time + tick } else { Duration::ZERO };
        vitals.greeting = count(vitals.greeting, !ready);
        vitals.silent = count(vitals.silent, ready && !heard && (busy || vitals.probed));
        vitals.stalled = count(vitals.stalled, blocked || starved);
        vitals.idle = count(vitals.idle, !busy && !heard);
    }
}
