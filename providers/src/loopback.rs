//! The connection of an engine to itself: two queues, and no system call.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use petasos_na::provider::{
    Caps, ConnId, ConnInfo, Credentials, Endpoint, Full, Provider, Reach, Route, Sink, Time,
};
use petasos_na::{Error, ErrorKind, Result, copy};

use crate::room::reserve;

pub(crate) const SCHEME: &str = "self";
const MAX_FRAME: usize = 64 << 10;
/// The bytes that one direction holds before it is full.
const CAPACITY: usize = 256 << 10;

pub(crate) fn route() -> Route {
    Route { endpoint: Endpoint::new(SCHEME, ""), instance: SCHEME.into(), reach: Reach::Process }
}

/// An engine dials itself once at a time, so connection 0 is the dialer's end and 1 the other.
#[derive(Default)]
pub(crate) struct Loopback {
    ends: [End; 2],
}

#[derive(Default)]
struct End {
    state: State,
    /// The frames for this end, back to back, and their lengths.
    bytes: Vec<u8>,
    lengths: VecDeque<usize>,
    /// Whether the other end found this one full.
    refused: bool,
    /// Why the connection broke, if it did.
    cause: Option<Error>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Closed,
    Opening,
    Open,
    /// The other end has closed or failed, and this one has not been told.
    Orphaned,
}

// SAFETY: it has no one-sided access, and reports no completion.
unsafe impl Provider for Loopback {
    fn caps(&self) -> Caps {
        Caps { reports_death: true }
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        Err(Error::new(ErrorKind::InvalidInput, format!("nothing can listen on {at}")))
    }

    fn connect(&mut self, _to: &Endpoint, _now: Time) -> Result<ConnId> {
        self.ends[0].state = State::Opening;
        Ok(ConnId(0))
    }

    fn close(&mut self, conn: ConnId) {
        self.ends[conn.0] = End::default();
        if self.ends[1 - conn.0].state == State::Open {
            self.ends[1 - conn.0].state = State::Orphaned;
        }
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let other = &mut self.ends[1 - conn.0];
        if other.bytes.len() >= CAPACITY {
            other.refused = true;
            return Err(Full);
        }
        if other.state == State::Open {
            if let Err(error) = reserve(&mut other.bytes, head.len() + body.len()) {
                (other.state, other.cause) = (State::Orphaned, Some(error));
                self.ends[conn.0].cause = self.ends[1 - conn.0].cause.clone();
                return Ok(());
            }
            other.bytes.extend_from_slice(head);
            copy::append(&mut other.bytes, body);
            other.lengths.push_back(head.len() + body.len());
        }
        Ok(())
    }

    fn flush(&mut self, _now: Time) {}

    fn is_drained(&mut self, _conn: ConnId) -> bool {
        true
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        let moved = self.arm(now) == Time::ZERO;
        if self.ends.each_ref().map(|end| end.state) == [State::Opening, State::Closed] {
            let (uid, pid) = (rustix::process::geteuid().as_raw(), std::process::id());
            for (index, end) in self.ends.iter_mut().enumerate() {
                let (remote, credentials) =
                    (Endpoint::new(SCHEME, ""), Some(Credentials { uid, pid }));
                end.state = State::Open;
                sink.up(
                    ConnId(index),
                    ConnInfo { credentials, ..ConnInfo::new(MAX_FRAME, remote) },
                );
            }
        }
        for (index, end) in self.ends.iter_mut().enumerate() {
            let mut start = 0;
            for len in end.lengths.drain(..) {
                sink.frame(ConnId(index), &end.bytes[start..start + len]);
                start += len;
            }
            end.bytes.clear();
            if std::mem::take(&mut end.refused) {
                sink.writable(ConnId(1 - index));
            }
            if end.state == State::Orphaned {
                let closed = || Error::new(ErrorKind::Disconnected, "the other end closed");
                sink.down(ConnId(index), end.cause.clone().unwrap_or_else(closed));
            }
        }
        moved
    }

    fn arm(&mut self, _now: Time) -> Time {
        let has_work = |end: &End| {
            !end.lengths.is_empty() || matches!(end.state, State::Opening | State::Orphaned)
        };
        if self.ends.iter().any(has_work) { Time::ZERO } else { Time::NEVER }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
