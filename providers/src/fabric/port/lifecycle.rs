//! How connections fail and close, and the agenda of those that need attention.
//!
//! A connection keeps its slot until the fabric holds none of its operations, so no completion can
//! reach the slot's next occupant.

use std::time::Duration;

use petasos_na::Error;
use petasos_na::provider::{ConnId, Fence, Sink, Time};

use super::{Connection, DRAINED, Path, Port};
use crate::fabric::ofi::Errno;
use crate::fabric::ofi::abi::FI_MR_LOCAL;
use crate::fabric::wire::{Kind, Ticket};

/// How long a closed connection tries to get its last messages out.
const FAREWELL: Duration = Duration::from_millis(500);
/// How long a device gets to flush a queue pair. Destroying it sooner could lose the shared
/// receives that it had taken.
const FLUSH: Duration = Duration::from_millis(100);
/// How long to wait before trying again for what nothing announces: buffers, or a receive queue.
const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::fabric) enum State {
    /// We asked for it.
    Connecting,
    /// A peer asked for it, and the engine has yet to hear of it.
    Accepting,
    Open,
    /// It has failed, and delivers nothing more.
    Broken,
    /// The engine has heard so.
    Down,
    /// The engine has closed it, and its last messages are leaving.
    Closing {
        until: Time,
    },
    /// Its endpoint is shut down, and the device is flushing it.
    Flushing {
        until: Time,
    },
    /// It waits for its operations. From `drained` on, a closed endpoint will report no more.
    Closed {
        drained: u64,
    },
}

impl Port {
    /// Ends a connection, after the messages that have already arrived. The first cause counts.
    #[cold]
    pub fn fail(&mut self, conn: ConnId, error: Error) {
        let connection = &mut self.connections[conn.0];
        connection.outbox.discard(&mut self.device.pool);
        connection.failure.get_or_insert((error, self.drained + DRAINED));
        self.wake(conn);
    }

    /// Ends a connection, and delivers nothing more.
    #[cold]
    pub fn abort(&mut self, conn: ConnId, error: Error) {
        self.fail(conn, error);
        let state = &mut self.connections[conn.0].state;
        if let State::Connecting | State::Open = state {
            *state = State::Broken;
        }
    }

    pub fn close(&mut self, conn: ConnId) {
        let Some(connection) = self.connections.get_mut(conn.0) else { return };
        let was = connection.state;
        if let State::Closing { .. } | State::Flushing { .. } | State::Closed { .. } = was {
            return;
        }
        connection.state = State::Closing { until: self.now + FAREWELL };
        (connection.refused, connection.order, connection.frames) = Default::default();
        let is_own = matches!(connection.path, Path::Own(_));
        if connection.theirs == Ticket::default() || (is_own && was != State::Open) {
            connection.outbox.discard(&mut self.device.pool);
        } else if was == State::Open && connection.failure.is_none() {
            self.queue(conn, Kind::Close, &[]);
        } else {
            // Messages may be missing, and then one that waits for its turn would wait for ever.
            connection.failure = None;
            self.queue(conn, Kind::Reset, &[]);
        }
        self.cancel_transfers(conn);
        self.post_messages(conn, 0);
        if self.fence() == Some(Fence::Close) || (is_own && was != State::Open) {
            self.shut_down(conn);
        } else if self.is_verbs() && self.connections[conn.0].transfers.has_lent {
            self.parting.insert(conn);
        }
        self.wake(conn);
    }

    /// Cuts those farewells short, before the device can give one of their keys to other memory.
    pub(super) fn end_partings(&mut self) {
        while let Some(conn) = self.parting.pop_first() {
            self.shut_down(conn);
            self.wake(conn);
        }
    }

    fn fence(&self) -> Option<Fence> {
        self.profile.direct.map(|direct| direct.fence)
    }

    /// Gives up on what a closing connection has not posted, and tells an endpoint of its own so.
    fn shut_down(&mut self, conn: ConnId) {
        self.parting.remove(&conn);
        let connection = &mut self.connections[conn.0];
        connection.outbox.discard(&mut self.device.pool);
        if let Path::Own(endpoint) = &connection.path {
            endpoint.shut_down();
            if self.is_verbs() {
                self.connections[conn.0].state = State::Flushing { until: self.now + FLUSH };
                return;
            }
        }
        self.close_endpoint(conn);
    }

    fn close_endpoint(&mut self, conn: ConnId) {
        let connection = &mut self.connections[conn.0];
        if let Path::Own(endpoint) = &connection.path {
            self.by_endpoint.remove(&endpoint.id());
            connection.path = Path::Gone;
        }
        connection.state = State::Closed { drained: self.drained + DRAINED };
    }

    /// Serves the connections that are due, and returns whether the sink heard anything.
    #[inline]
    pub(super) fn attend(&mut self, sink: &mut dyn Sink) -> bool {
        let mut reported = false;
        while let Some(&(_, conn)) = self.timers.first().filter(|(due, _)| *due <= self.now) {
            self.wake(conn);
        }
        let mut index = 0;
        while let Some(&conn) = self.agenda.get(index) {
            index += 1;
            let due = self.serve(conn, sink, &mut reported);
            if let Some(connection) = self.connections.get_mut(conn.0) {
                connection.due = due;
            }
            if due != Time::ZERO {
                index -= 1;
                self.agenda.swap_remove(index);
                self.timers.extend((due != Time::NEVER).then_some((due, conn)));
            }
        }
        reported | self.report_transfers(sink)
    }

    /// Takes a connection's next step, and returns when it needs another.
    #[inline]
    fn serve(&mut self, conn: ConnId, sink: &mut dyn Sink, reported: &mut bool) -> Time {
        self.post_messages(conn, 0);
        self.post_transfers(conn);
        let retry = self.next_retry(conn);
        let (now, connection) = (self.now, &self.connections[conn.0]);
        let has_work = connection.has_unposted();
        let is_sound = connection.failure.is_none();
        match connection.state {
            State::Closing { until } => {
                if now < until && is_sound && (has_work || connection.outbox.awaited() > 0) {
                    return retry.min(until);
                }
                self.shut_down(conn);
            }
            State::Flushing { until } if now < until => return until,
            State::Flushing { .. } => self.close_endpoint(conn),
            State::Closed { drained } if self.drained < drained => {}
            State::Closed { .. } => {
                self.free(conn);
                return Time::NEVER;
            }
            State::Down => return Time::NEVER,
            State::Connecting if is_sound => return retry.min(self.repeat_open(conn)),
            _ if is_sound => return retry.min(self.offer_room(conn, sink, reported)),
            _ => *reported |= self.report_failure(conn, sink),
        }
        Time::ZERO
    }

    /// Tells the engine if a refused frame would fit now. Returns when to look again.
    #[inline]
    fn offer_room(&mut self, conn: ConnId, sink: &mut dyn Sink, reported: &mut bool) -> Time {
        let Some(len) = self.connections[conn.0].refused else { return Time::NEVER };
        let has_room = self.make_room(conn, len);
        let connection = &mut self.connections[conn.0];
        if has_room {
            connection.refused = None;
            sink.writable(conn);
            *reported = true;
        }
        // With no completion of its own to come, it waits for other connections' buffers.
        if has_room || connection.outbox.awaited() > 0 { Time::NEVER } else { self.now + RETRY }
    }

    /// Reports a failed connection down, once the completions before its failure are handled.
    fn report_failure(&mut self, conn: ConnId, sink: &mut dyn Sink) -> bool {
        let connection = &mut self.connections[conn.0];
        let settled = connection.failure.clone().filter(|(_, drained)| self.drained >= *drained);
        let Some((error, _)) = settled else { return false };
        if connection.state == State::Accepting {
            self.close(conn);
            return false;
        }
        connection.state = State::Down;
        self.report_transfers(sink);
        sink.down(conn, error);
        true
    }

    /// Frees a closed connection's slot, unless operations on the shared endpoint still hold it.
    fn free(&mut self, conn: ConnId) {
        if let (Path::Gone, 1..) = (&self.connections[conn.0].path, self.connections[conn.0].posted)
        {
            for operation in self.operations.abandon(|operation| operation.conn() == Some(conn)) {
                self.finish(operation, Err(Box::new(Errno(libc::ECANCELED).into())));
            }
        }
        if self.connections[conn.0].posted > 0 {
            return;
        }
        self.unposted.retain(|(owner, _)| *owner != Some(conn));
        self.set_theirs(conn, Ticket::default());
        let Connection { path, asked, .. } = self.connections.remove(conn.0);
        self.count_connections();
        if let (Path::Shared(peer), Some(addresses)) = (path, &mut self.device.addresses) {
            for peer in asked.into_iter().chain([peer]) {
                // SAFETY: every operation has completed, and injected messages hold no address.
                unsafe { addresses.release(peer) };
            }
        }
    }

    /// Tells the pool. A kernel stream's buffers are long, and cost no registration.
    pub(super) fn count_connections(&mut self) {
        if self.device.info.needs(FI_MR_LOCAL) {
            self.device.pool.connections = self.connections.len();
        }
    }

    /// When the agenda next needs a poll.
    pub(super) fn next_due(&self) -> Time {
        if !self.finished.is_empty() || !self.agenda.is_empty() {
            return Time::ZERO;
        }
        let receives = if self.unposted.is_empty() { Time::NEVER } else { self.now + RETRY };
        self.timers.first().map_or(receives, |(due, _)| receives.min(*due))
    }
}
