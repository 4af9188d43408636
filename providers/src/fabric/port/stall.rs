//! Connections whose provider takes nothing: it may be full, or connecting, or its peer may be dead.
//!
//! An unconnected endpoint over kernel streams never says which. So after a moment we knock at the
//! peer's port ourselves, and a refusal ends the connection. Otherwise the engine's deadlines do.

use petasos_na::provider::{ConnId, Endpoint, Time};

use super::{Connection, Path, Port, State};
use crate::fabric::knock::{KNOCK_AFTER, Knock, MAX_BACKOFF};
use crate::fabric::ofi::Errno;
use crate::fabric::{explain, profile};
use crate::host;

pub(super) struct Stall {
    since: Time,
    knock: Knock,
}

impl Stall {
    pub fn new(since: Time) -> Self {
        Self { since, knock: Knock::default() }
    }

    fn is_refused_by(&mut self, peer: &Endpoint) -> bool {
        host::numeric(peer).is_ok_and(|address| self.knock.is_refused_at(address))
    }
}

impl Connection {
    #[inline]
    pub(super) fn has_unposted(&self) -> bool {
        !self.outbox.queue.is_empty() || !self.transfers.waiting.is_empty()
    }
}

impl Port {
    /// When to try a stalled connection again. It fails here if its peer turns out to be gone.
    #[inline]
    pub(super) fn next_retry(&mut self, conn: ConnId) -> Time {
        let connection = &mut self.connections[conn.0];
        if !connection.has_unposted() {
            connection.stalled = None;
        }
        let Some(stall) = &mut connection.stalled else { return Time::NEVER };
        let lasted = self.now - stall.since;
        if lasted >= KNOCK_AFTER
            && matches!(connection.path, Path::Shared(_))
            && profile::is_stream(&self.device.info)
            && stall.is_refused_by(&connection.remote)
        {
            let error = match connection.state {
                State::Connecting => explain::unreachable(Errno(libc::ECONNREFUSED)),
                _ => explain::peer_gone(),
            };
            self.fail(conn, error);
        }
        self.now + (lasted / 4).min(MAX_BACKOFF)
    }
}
