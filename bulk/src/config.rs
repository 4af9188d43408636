//! The settings of bulk transfer.

use petasos_na::size;
use serde::{Deserialize, Serialize};

use crate::plan::Method;

/// How an engine moves bulk data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct BulkConfig {
    /// Whether to connect to the address in a handle that a third engine owns. This lets a caller
    /// choose where the engine connects. Off.
    pub follow_handles: bool,
    /// Whether transfers compare a CRC-32 of both ends, unless they say otherwise. Off.
    pub checksum: bool,
    /// Read-only memory up to this size is carried inside the request that has its handle. 8 KiB.
    #[serde(with = "size")]
    pub inline_limit: u64,
    /// The method of every pull that does not name one. By default the planner picks.
    pub pull_method: Option<Method>,
    /// The same for pushes.
    pub push_method: Option<Method>,
}

impl Default for BulkConfig {
    fn default() -> Self {
        Self {
            follow_handles: false,
            checksum: false,
            inline_limit: 8 << 10,
            pull_method: None,
            push_method: None,
        }
    }
}
