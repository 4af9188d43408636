//! What an engine counts.

use serde::Serialize;

/// An engine's totals since it was built, and what it holds now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Calls that this engine started.
    pub calls_started: u64,
    /// Those of them that failed, other than with an application error.
    pub calls_failed: u64,
    /// One-way calls that this engine started and that are known not to have run: they never left,
    /// or the peer refused them.
    pub one_way_calls_lost: u64,
    /// Calls from peers that no handler saw: expired, cancelled, over a limit, or during shutdown.
    pub calls_refused: u64,
    /// Times that a handler kept its core from all other work for 100 ms or more.
    pub handlers_blocked: u64,
    /// Bytes that transfers brought into this engine's memory, whichever side started them.
    pub bytes_received: u64,
    /// Bytes that transfers took from this engine's memory.
    pub bytes_sent: u64,
    /// How many of those bytes, in both directions, moved one-sidedly and not in messages.
    pub bytes_direct: u64,
    /// Fragments of transfers that were planned as one-sided and went in messages instead.
    pub fallbacks: u64,
    /// Times that memory was registered with a transport for one-sided access. On `shm://` that
    /// costs nothing.
    pub registrations: u64,
    /// Completions with a stale, repeated or unknown id, which were dropped.
    pub stale_completions: u64,
    /// Links now open or opening. The link of an engine to itself counts twice.
    pub links: u64,
    /// Operations of this engine whose result has not been taken or dropped.
    pub pending: u64,
    /// Calls from peers that now wait or run.
    pub serving: u64,
    /// Buffers now held: exposed, in a transfer, or quarantined.
    pub regions: u64,
    /// Fragments of transfers now in flight, for this engine or its peers.
    pub pieces: u64,
    /// Bytes of requests and unsent replies now held.
    pub buffered_bytes: u64,
    /// Host memory that its user has given up or asked for, which a peer or device may still touch.
    pub quarantined_bytes: u64,
}

impl Counters {
    /// The counts of two cores together.
    pub(crate) fn plus(self, other: Self) -> Self {
        macro_rules! sum {
            ($($field:ident)*) => { Self { $($field: self.$field.saturating_add(other.$field)),* } };
        }
        sum! {
            calls_started calls_failed one_way_calls_lost calls_refused handlers_blocked
            bytes_received bytes_sent bytes_direct fallbacks registrations stale_completions
            links pending serving regions pieces buffered_bytes quarantined_bytes
        }
    }
}
