//! The settings of Mercury's protocol.

use petasos_na::{Error, ErrorKind, Result, size};
use serde::{Deserialize, Serialize};

/// Settings for the addresses at which Mercury's protocol is spoken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MercuryConfig {
    /// The longest message, from 512 bytes to 1 MiB. It must be what the peers have as their
    /// `max_unexpected_size` and `max_expected_size`. 4 KiB.
    #[serde(with = "size")]
    pub eager_size: u64,
    /// Whether clients were built with checksums, where their requests do not show it. That is so
    /// only before Mercury 2.4.1, and without Margo. Off.
    pub checksums: bool,
    /// Whether `margo_shutdown_remote_instance` shuts this engine down. Off.
    pub remote_shutdown: bool,
    /// Whether an engine that has a secret may speak this protocol all the same, to anyone. Off.
    pub without_secret: bool,
}

impl Default for MercuryConfig {
    fn default() -> Self {
        Self { eager_size: 4096, checksums: false, remote_shutdown: false, without_secret: false }
    }
}

impl MercuryConfig {
    /// Whether an engine with these settings may speak the protocol.
    pub(crate) fn check(&self, has_secret: bool) -> Result<()> {
        if !(512..=1 << 20).contains(&self.eager_size) {
            let text = "transports.mercury.eager_size must be from 512 bytes to 1 MiB";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if has_secret && !self.without_secret {
            let text = "Mercury's protocol has no secret, so its peers would pass by this engine's; \
                        if that is meant, set transports.mercury.without_secret";
            return Err(Error::new(ErrorKind::PermissionDenied, text));
        }
        Ok(())
    }
}
