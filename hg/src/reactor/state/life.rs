//! The stages at the end of an engine: refuse, drain, cancel, send what is left, close.

use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind};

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

    #[inline]
    pub fn is_closed(self) -> bool {
        matches!(self, Self::Closed)
    }

    /// When the next stage may come, given whether any call is unanswered or any reply unsent.
    pub(super) fn due(self, busy: bool, now: Time) -> Time {
        match self {
            Self::Running | Self::Closed => Time::NEVER,
            Self::Draining { until } if busy => until,
            Self::Draining { .. } => Time::ZERO,
            Self::Lingering { .. } => now + LINGER_POLL,
        }
    }
}

/// The error for any use of an engine that has shut down.
pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::ShutDown, "this engine was shut down or dropped")
}
