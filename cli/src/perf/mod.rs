//! `petasos perf`: its options, and one measurement for each size.

mod calls;
mod measure;
mod memory;
mod report;
mod transfers;

use std::time::Duration;

use clap::{ValueEnum, value_parser};
use petasos::{Result, parse_size};
use serde::Serialize;

use self::calls::{Add, Echo};
pub use self::measure::Length;
use self::measure::{Measurement, measure};
pub use self::memory::{Buffer, Memory};
pub use self::report::Report;
use crate::options::{Client, ClientOptions};
use crate::output::{self, Outcome, usage};

/// Unless the user sets `--inflight`, no more bytes than this are in flight.
const DEFAULT_FOOTPRINT: u64 = 512 << 20;

#[derive(clap::Args)]
pub struct Args {
    test: Test,
    /// The server's address, or @FILE for the address in a file
    target: String,
    /// Bytes in each operation; a range such as 4KiB..16MiB sweeps, doubling [default: 8; 1MiB for
    /// pull and push]
    #[arg(long, value_parser = sweep)]
    size: Option<Sweep>,
    /// Post N operations, wait for all, and repeat [default: 64 for rate, 16 for pull and push,
    /// else 1; fewer where they would take over 512MiB]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    inflight: Option<u32>,
    /// Operations in all, for each size [default: as many as take a second]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Begin each pull or push this far into the client's buffer
    #[arg(long, value_name = "N", value_parser = parse_size, default_value = "0")]
    offset: u64,
    /// What the client's buffers are, for pull and push
    #[arg(long, default_value = "pool")]
    memory: Memory,
    /// Check every byte, and every value that an atomic fetches; the figures include that work
    #[arg(long)]
    verify: bool,
    /// Print one JSON object for each size
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    /// Echo calls, one at a time
    Latency,
    /// Echo calls, many in flight
    Rate,
    /// The server reads the client's memory
    Pull,
    /// The server writes the client's memory
    Push,
    /// Fetch-and-add on a 64-bit word of the server's
    Atomic,
}

/// One measurement to make.
#[derive(Clone, Copy)]
pub struct Plan {
    pub test: Test,
    pub size: u64,
    pub inflight: usize,
    pub length: Length,
    pub offset: u64,
    pub memory: Memory,
    pub verify: bool,
}

impl Plan {
    /// The defaults for `test`.
    pub fn new(test: Test) -> Self {
        let (size, inflight) = match test {
            Test::Latency | Test::Atomic => (8, 1),
            Test::Rate => (8, 64),
            Test::Pull | Test::Push => (1 << 20, 16),
        };
        let length = Length::Time(Duration::from_secs(1));
        Self { test, size, inflight, length, offset: 0, memory: Memory::Pool, verify: false }
    }

    /// Carries it out. A failure ends it, and comes with the figures up to there.
    pub fn run(&self, client: &Client) -> (Report, Result<()>) {
        let mut measurement = Measurement::new();
        let result =
            match self.test {
                Test::Latency | Test::Rate => Echo::new(client, self)
                    .and_then(|it| measure(it, client, self, &mut measurement)),
                Test::Atomic => Add::new(client, self)
                    .and_then(|it| measure(it, client, self, &mut measurement)),
                Test::Pull | Test::Push => transfers::run(client, self, &mut measurement),
            };
        (Report::new(self, client, &measurement, result.as_ref().err()), result)
    }
}

pub fn run(args: Args) -> Outcome {
    let Args { test, offset, memory, verify, .. } = args;
    let default = Plan::new(test);
    let sweep = args.size.unwrap_or(Sweep { first: default.size, last: default.size });
    if test == Test::Atomic && sweep.sizes().any(|size| size != default.size) {
        return Err(usage("an atomic's word has 8 bytes; leave out --size").into());
    }
    if !matches!(test, Test::Pull | Test::Push) && (offset != 0 || memory != default.memory) {
        return Err(usage("--offset and --memory are for pull and push only").into());
    }
    let fitting = (DEFAULT_FOOTPRINT / sweep.last.max(1)).clamp(1, default.inflight as u64);
    let inflight = args.inflight.map_or(fitting, u64::from);
    let inflight = inflight.min(args.count.unwrap_or(inflight)) as usize;
    let length = args.count.map_or(default.length, Length::Operations);
    let client = args.client.client(&args.target)?;
    for size in sweep.sizes() {
        let plan = Plan { test, size, inflight, length, offset, memory, verify };
        let (report, result) = plan.run(&client);
        let printed = match (args.json, &result) {
            (true, _) => output::json(&report),
            (false, Ok(())) => report.print(size == sweep.first),
            (false, Err(_)) => Ok(()),
        };
        result?;
        printed?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Sweep {
    first: u64,
    last: u64,
}

impl Sweep {
    fn sizes(self) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(self.first), move |size| {
            (*size < self.last).then(|| size.saturating_mul(2).clamp(1, self.last))
        })
    }
}

fn sweep(text: &str) -> Result<Sweep> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (parse_size(first)?, parse_size(last.trim_start_matches('='))?);
    if first > last {
        return Err(usage("put the smaller size first"));
    }
    Ok(Sweep { first, last })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweep_doubles_and_includes_both_ends() {
        let sizes = |text| sweep(text).unwrap().sizes().collect::<Vec<_>>();
        assert_eq!(sizes("4k"), [4096]);
        assert_eq!(sizes("0..5"), [0, 1, 2, 4, 5]);
        assert_eq!(sizes("1 KiB ..= 4KiB"), [1024, 2048, 4096]);
    }
}
