//! The bounds on every wait and queue of an engine.

use std::time::Duration;

use petasos_na::{Error, ErrorKind, Result, Size, duration, size};
use serde::{Deserialize, Serialize};

/// The most calls in flight that the protocol allows on one link, each way.
pub(crate) const MAX_CREDITS: usize = 4096;

/// What a message may take beyond `max_message_size`, so that headers do not count against it.
const FRAMING: u64 = 4096;

/// The timeouts and size limits of an engine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The timeout of an operation that neither sets nor inherits one. 30 s.
    #[serde(with = "duration")]
    pub timeout: Duration,
    /// How long connecting to one endpoint may take, handshake included. 10 s.
    #[serde(with = "duration")]
    pub connect_timeout: Duration,
    /// How long a peer with work outstanding may stay silent, or not read, before its link is
    /// closed. 30 s.
    #[serde(with = "duration")]
    pub peer_timeout: Duration,
    /// How long a closing engine waits for a peer that takes none of what is left to send. 1 s.
    #[serde(with = "duration")]
    pub linger: Duration,
    /// The latest deadline that a caller can give a handler. 24 h.
    #[serde(with = "duration")]
    pub max_call_time: Duration,
    /// The largest encoded arguments or reply that this engine accepts; at most 2 GiB. 64 MiB.
    #[serde(with = "size")]
    pub max_message_size: u64,
    /// How many calls one peer may have here at once; at most 4096. More wait on its side. 256.
    pub max_calls_per_peer: usize,
    /// How many handlers may run at once. More calls wait, and peers take turns. 1024.
    pub max_calls: usize,
    /// How many bytes of requests and unsent replies may be held. Past it, calls are refused. The
    /// large items of streams may hold as much again. 1 GiB.
    #[serde(with = "size")]
    pub max_buffered: u64,
    /// How many of this engine's own operations may be pending. 1,048,576.
    pub max_pending: usize,
    /// How many links there may be before new peers are refused. 65,536.
    pub max_peers: usize,
    /// How many streams this engine may send at once. A peer may have only as many as it leaves
    /// free. 16,384.
    pub max_streams: usize,
    /// How many bytes of transfers may be in messages on one link at once, and so ahead of a call on
    /// it. A `tcp` link gets as much again for each 250 µs of its round trip; on others, raise it for
    /// a long, fast network. Over libfabric's TCP providers one-sided reads get as much again. 2 MiB.
    #[serde(with = "size")]
    pub bulk_window: u64,
    /// How much memory may be quarantined before one-sided access is suspended. 1 GiB.
    #[serde(with = "size")]
    pub max_quarantine: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(30),
            linger: Duration::from_secs(1),
            max_call_time: Duration::from_secs(24 * 3600),
            max_message_size: 64 << 20,
            max_calls_per_peer: 256,
            max_calls: 1024,
            max_buffered: 1 << 30,
            max_pending: 1 << 20,
            max_peers: 1 << 16,
            max_streams: 1 << 14,
            bulk_window: 2 << 20,
            max_quarantine: 1 << 30,
        }
    }
}

impl Limits {
    pub(crate) fn validate(&self) -> Result<()> {
        let millisecond = Duration::from_millis(1);
        let rules = [
            (self.timeout >= millisecond, "timeout must be at least 1ms"),
            (self.connect_timeout >= millisecond, "connect_timeout must be at least 1ms"),
            (self.peer_timeout >= millisecond, "peer_timeout must be at least 1ms"),
            (self.max_call_time >= millisecond, "max_call_time must be at least 1ms"),
            (self.max_message_size <= 2 << 30, "max_message_size must be at most 2 GiB"),
            (
                (1..=MAX_CREDITS).contains(&self.max_calls_per_peer),
                "max_calls_per_peer must be from 1 to 4096",
            ),
            (self.max_calls > 0, "max_calls must be at least 1"),
            (self.max_pending > 0, "max_pending must be at least 1"),
            (self.max_streams > 0, "max_streams must be at least 1"),
            (self.max_peers > 0, "max_peers must be at least 1"),
            (
                self.max_buffered / 2 >= self.max_message_size.max(FRAMING),
                "max_buffered must be at least twice max_message_size",
            ),
        ];
        match rules.into_iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(Error::new(ErrorKind::InvalidInput, format!("limits.{rule}"))),
            None => Ok(()),
        }
    }

    /// The longest message on the wire.
    #[inline]
    pub(crate) fn max_message(&self) -> usize {
        (self.max_message_size + FRAMING) as usize
    }
}

/// The error for a message over the `max_message` of the side that `whose` names.
pub(crate) fn too_large(len: usize, max_message: usize, whose: &str) -> Error {
    let limit = Size((max_message as u64).saturating_sub(FRAMING));
    let text = format!(
        "{len} bytes is over the {whose}'s limit of {limit}; raise its limits.max_message_size, \
         or move the data by bulk transfer"
    );
    Error::new(ErrorKind::TooLarge, text)
}
