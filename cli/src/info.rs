//! `petasos info`: the transports, and whether each can listen on this host.

use petasos::{Engine, Result, fabric_report};

use crate::output::{self, Outcome};

pub const TRANSPORTS: [(&str, &str); 9] = [
    ("shm", "shared memory"),
    ("tcp", "kernel TCP"),
    ("udp", "reliable datagrams over kernel UDP"),
    ("gni+shm", "shared memory under Cray Aries' alignment rule"),
    ("gni+tcp", "TCP under Cray Aries' alignment rule"),
    ("ofi+shm", "libfabric's shm provider"),
    ("ofi+tcp", "libfabric's tcp provider"),
    ("verbs+rc", "InfiniBand or RoCE reliable connections"),
    ("verbs+ud", "reliable datagrams over InfiniBand or RoCE"),
];

/// Finds out by listening, for a moment, where the bare scheme does.
pub fn available(scheme: &str) -> Result<()> {
    Engine::builder().background(false).listen(format!("{scheme}://")).build().map(drop)
}

pub fn run() -> Outcome {
    output::line(format!("petasos {}", env!("CARGO_PKG_VERSION")))?;
    for (scheme, description) in TRANSPORTS {
        output::line(match available(scheme) {
            Ok(()) => format!("{scheme:<9} available    {description}"),
            Err(error) => format!("{scheme:<9} unavailable  {error}"),
        })?;
    }
    let Ok(fabric) = fabric_report() else { return Ok(()) };
    let schemes: Vec<_> = fabric.providers.iter().map(|provider| &*provider.scheme).collect();
    output::line(format!("libfabric {} offers: {}", fabric.version, schemes.join(", ")))
}
