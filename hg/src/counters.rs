//! What an engine counts.

use serde::{Deserialize, Serialize};

macro_rules! counters {
    ($($group:ident { $($(#[doc = $doc:literal])* $field:ident,)* })*) => {
        /// An engine's totals since it was built, and what it holds now.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Counters {
            $($($(#[doc = $doc])* pub $field: u64,)*)*
        }

        impl Counters {
            /// The counts of two cores together.
            pub(crate) fn plus(self, other: Self) -> Self {
                Self { $($($field: self.$field + other.$field,)*)* }
            }

            $(
                /// Each one's name, description and value.
                #[cfg(feature = "metrics")]
                pub(crate) fn $group(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
                    [$((stringify!($field), concat!($($doc),*), self.$field)),*].into_iter()
                }
            )*
        }
    };
}

counters! {
    totals {
        /// Calls that this engine started.
        calls_started,
        /// Those of them that failed, other than with an application error.
        calls_failed,
        /// One-way calls that this engine started and that are known not to have run: they never left,
        /// or the peer refused them.
        one_way_calls_lost,
        /// Calls from peers that no handler saw: expired, cancelled, over a limit, or during shutdown.
        calls_refused,
        /// Times that a handler kept its core from all other work for 100 ms or more.
        handlers_blocked,
        /// Bytes that transfers brought into this engine's memory, whichever side started them.
        bytes_received,
        /// Bytes that transfers took from this engine's memory.
        bytes_sent,
        /// How many of those bytes, in both directions, moved one-sidedly and not in messages.
        bytes_direct,
        /// Fragments of transfers that were planned as one-sided and went in messages instead.
        fallbacks,
        /// Completions with a stale, repeated or unknown id, which were dropped.
        stale_completions,
    }
    levels {
        /// Links now open or opening. The link of an engine to itself counts twice.
        links,
        /// Operations of this engine whose result has not been taken or dropped.
        pending,
        /// Calls from peers that now wait or run.
        serving,
        /// Buffers now held: exposed, in a transfer, or quarantined.
        regions,
        /// Fragments of transfers now in flight, for this engine or its peers.
        pieces,
        /// Bytes of requests and unsent replies now held.
        buffered_bytes,
        /// Host memory that its user has given up or asked for, which a peer or device may still touch.
        quarantined_bytes,
    }
}
