//! What an operator would tune.

use std::path::PathBuf;
use std::time::Duration;

use petasos_bulk::BulkConfig;
use petasos_na::duration;
use petasos_providers::TransportConfig;
use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::status::Audience;

/// The settings of an engine, to be read from a file by serde or changed in code.
///
/// Every field has a default. Sizes are numbers or text such as `"64 MiB"`; durations are text such
/// as `"30s"`. An unknown key is an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Whether waiting never sleeps. That takes a whole core for the lowest latency. Off.
    pub spin: bool,
    /// Otherwise, how long a wait spins before it sleeps. Spins that keep failing are skipped. 100 µs.
    #[serde(with = "duration")]
    pub spin_time: Duration,
    /// How many reactors serve links and run async handlers, each on a thread of its own; at most
    /// 512. See [`Builder::cores`](crate::Builder::cores). 1.
    pub cores: usize,
    /// The CPUs that those threads are pinned to, one each in turn. They must be in the process's
    /// affinity mask. None.
    pub cpus: Vec<usize>,
    /// The threads that run blocking handlers and read address files. They start when first needed. 8.
    pub workers: usize,
    /// A file with a secret of 16 to 4096 bytes that every peer must prove that it knows. White
    /// space around it is ignored.
    pub secret_file: Option<PathBuf>,
    /// Who may see the other clients in the engine's [status](crate::status). Without one, its owner.
    pub status_audience: Option<Audience>,
    /// Timeouts and bounds.
    pub limits: Limits,
    /// Bulk transfer.
    pub bulk: BulkConfig,
    /// The settings of single transports.
    pub transports: TransportConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            spin: false,
            spin_time: Duration::from_micros(100),
            cores: 1,
            cpus: Vec::new(),
            workers: 8,
            secret_file: None,
            status_audience: None,
            limits: Limits::default(),
            bulk: BulkConfig::default(),
            transports: TransportConfig::default(),
        }
    }
}
