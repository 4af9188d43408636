//! Asking for a connection over an unconnected endpoint, until the peer answers.
//!
//! The provider may still have a stream to the last process at that address. What it puts there
//! fails, or vanishes without a word, so `Open` is repeated. The peer ignores one that it has seen.

use std::time::Duration;

use petasos_na::provider::{ConnId, Time};
use petasos_na::{Error, ErrorKind};

use super::{Path, Port, State};
use crate::fabric::addresses::Peer;
use crate::fabric::wire::Kind;
use crate::fabric::{explain, profile};

/// The pause before the first repeat, and the longest that doubling makes of it.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// How long a peer that has just accepted our stream may take to answer.
const ANSWER: Duration = Duration::from_secs(3);

pub(super) struct Opening {
    next: Time,
    pause: Duration,
    has_failed: bool,
    /// Whether the provider has been making a stream since we last looked.
    was_stalled: bool,
    answer_due: Time,
}

impl Port {
    /// Sends the first `Open` of a connection that is [`State::Connecting`].
    pub fn ask_to_open(&mut self, conn: ConnId) {
        let opening = Opening {
            next: Time::ZERO,
            pause: PAUSES.0,
            has_failed: false,
            was_stalled: false,
            answer_due: Time::NEVER,
        };
        self.connections[conn.0].opening = Some(opening);
        self.unanswered += 1;
        self.repeat_open(conn);
    }

    /// Sends `Open` if it is time to. Returns when to look again.
    #[inline]
    pub(super) fn repeat_open(&mut self, conn: ConnId) -> Time {
        let connection = &mut self.connections[conn.0];
        let (State::Connecting, Some(opening)) = (connection.state, &mut connection.opening) else {
            return Time::NEVER;
        };
        opening.was_stalled |= connection.stalled.is_some();
        // The completion of an earlier one puts the connection on the agenda again.
        if !connection.outbox.queue.is_empty() || connection.outbox.awaited() > 0 {
            return Time::NEVER;
        }
        // A new stream shows that the peer runs. It answers on another, to the name that we gave.
        if std::mem::take(&mut opening.was_stalled) && profile::is_stream(&self.device.info) {
            opening.answer_due = self.now + ANSWER;
        }
        if self.now >= opening.answer_due {
            self.fail(conn, explain::no_way_back(&self.scheme));
            return Time::ZERO;
        }
        if self.now < opening.next {
            return opening.next.min(opening.answer_due);
        }
        opening.next = self.now + opening.pause;
        opening.pause = PAUSES.1.min(2 * opening.pause);
        self.queue(conn, Kind::Open, &self.hello(conn).for_any_core());
        Time::ZERO
    }

    /// Has a connection go on with the core that answered.
    pub fn redirect(&mut self, conn: ConnId, to: Peer) {
        let connection = &mut self.connections[conn.0];
        if let Path::Shared(peer) = &mut connection.path {
            connection.asked = Some(std::mem::replace(peer, to));
        }
    }

    /// A send that failed ends its connection, unless it is the first `Open` to find a stream gone.
    #[cold]
    pub(super) fn send_failed(&mut self, conn: ConnId, error: Error) {
        let connection = &mut self.connections[conn.0];
        match (connection.state, &mut connection.opening, error.kind()) {
            (State::Connecting, Some(opening), ErrorKind::Disconnected) if !opening.has_failed => {
                opening.has_failed = true;
            }
            _ => self.fail(conn, error),
        }
    }
}
