//! When a silent or stuck peer is given up.
//!
//! Times here are sums of ticks, not clock readings: a stop of our own process blames no peer.

use std::time::Duration;

use petasos_na::{Error, ErrorKind, Result};

use crate::limits::Limits;

/// The ticks in the shorter of the two timeouts.
const TICKS: u32 = 4;

/// How often a session with work outstanding is looked at.
pub(crate) fn tick_length(limits: &Limits) -> Duration {
    limits.peer_timeout.min(limits.connect_timeout) / TICKS
}

#[derive(Default)]
pub(super) struct Liveness {
    /// Whether anything arrived since the last tick.
    heard: bool,
    /// Whether the provider holds the beginning of a frame.
    in_frame: bool,
    /// Whether the peer owes a sign of life although there is no work.
    probed: bool,
    greeting: Duration,
    silent: Duration,
    stuck: Duration,
    idle: Duration,
}

/// How a session stands at a tick.
pub(super) struct Signs {
    pub ready: bool,
    pub busy: bool,
    /// Whether a message, in or out, has made no progress since the last tick.
    pub stuck: bool,
    /// Whether nobody has a use for the link.
    pub unused: bool,
    /// How long the peer has kept borrowed memory that is wanted back.
    pub overdue: Duration,
}

/// What a session needs after a tick that it has survived.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// No more ticks, until it has work again.
    Nothing,
    Tick,
    PingAndTick,
}

impl Liveness {
    #[inline]
    pub fn on_frame(&mut self, whole: bool) {
        (self.heard, self.in_frame) = (true, !whole);
    }

    pub fn probe(&mut self) {
        self.probed = true;
    }

    /// An error ends the link.
    pub fn tick(&mut self, signs: Signs, limits: &Limits) -> Result<Need> {
        let (tick, timeout) = (tick_length(limits), limits.peer_timeout);
        let (heard, busy) = (std::mem::take(&mut self.heard), signs.busy || self.in_frame);
        self.probed &= !heard || self.silent.is_zero();
        let count = |time: Duration, holds: bool| if holds { time + tick } else { Duration::ZERO };
        self.greeting = count(self.greeting, !signs.ready);
        self.silent = count(self.silent, signs.ready && !heard && (busy || self.probed));
        self.stuck = count(self.stuck, signs.stuck);
        self.idle = count(self.idle, !busy && !heard);
        let text = if self.greeting > limits.connect_timeout {
            let text = format!("no handshake within {:?}", limits.connect_timeout);
            return Err(Error::new(ErrorKind::Unreachable, text));
        } else if !signs.ready {
            return Ok(Need::Tick);
        } else if self.silent >= timeout {
            let cure = "its process or the network may be down, or limits.peer_timeout too short";
            format!("nothing was heard for {timeout:?}; {cure}")
        } else if self.stuck >= timeout {
            format!("a message made no progress for {timeout:?}")
        } else if signs.overdue >= timeout {
            format!("a read did not let go of borrowed memory for {timeout:?}")
        } else if signs.unused && self.idle >= timeout {
            "the link is no longer used".into()
        } else if !self.silent.is_zero() {
            return Ok(Need::PingAndTick);
        } else if busy || signs.unused || self.probed {
            return Ok(Need::Tick);
        } else {
            // The next spell of work starts with a clean record.
            *self = Self { heard: true, ..Self::default() };
            return Ok(Need::Nothing);
        };
        Err(Error::new(ErrorKind::Disconnected, text))
    }
}
