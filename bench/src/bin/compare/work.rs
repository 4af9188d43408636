//! What is measured, and what a measurement yields.

use std::time::Instant;

use petasos_bench::Result;
use serde::{Deserialize, Serialize};

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Call,
    /// The server reads the client's memory.
    Pull,
    Push,
}

/// Post `inflight` operations of `size` bytes, wait for all, and repeat.
#[derive(Clone, Copy)]
pub struct Work {
    pub kind: Kind,
    pub size: u64,
    pub inflight: u64,
}

impl Work {
    pub const ROUND_TRIP: Self = Self { kind: Kind::Call, size: 8, inflight: 1 };
    pub const RATE: Self = Self { inflight: 64, ..Self::ROUND_TRIP };
    pub const PULL: Self = Self { kind: Kind::Pull, size: MIB, inflight: 16 };
    pub const PUSH: Self = Self { kind: Kind::Push, ..Self::PULL };

    pub fn is_round_trip(self) -> bool {
        self.kind == Kind::Call && self.inflight == 1
    }

    /// A rate of operations, in the [`unit`](Self::unit) that is usual for this work.
    pub fn figure(self, ops_per_s: f64) -> f64 {
        match self.kind {
            Kind::Call if self.is_round_trip() => 1e6 / ops_per_s,
            Kind::Call => ops_per_s / 1e6,
            Kind::Pull | Kind::Push => ops_per_s * self.size as f64 / MIB as f64,
        }
    }

    pub fn unit(self) -> &'static str {
        match self.kind {
            Kind::Call if self.is_round_trip() => "µs",
            Kind::Call => "M/s",
            Kind::Pull | Kind::Push => "MiB/s",
        }
    }
}

/// A part of what `petasos perf --json` prints. The other clients here print it too.
#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    pub ops_per_s: f64,
    pub p99_us: Option<f64>,
    pub cpu_us_per_op: Option<f64>,
    pub server_cpu_us_per_op: Option<f64>,
}

impl Figures {
    pub fn rate(ops_per_s: f64) -> Self {
        Self { ops_per_s, ..Self::default() }
    }
}

/// Has `perform` do a tenth of `count` operations to warm up, then `count`, and prints the figures.
pub fn time(count: u64, mut perform: impl FnMut(u64) -> Result<()>) -> Result<()> {
    perform(count.div_ceil(10))?;
    let start = Instant::now();
    perform(count)?;
    let figures = Figures::rate(count as f64 / start.elapsed().as_secs_f64());
    println!("{}", serde_json::to_string(&figures)?);
    Ok(())
}
