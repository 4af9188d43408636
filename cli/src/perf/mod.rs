//! `petasos perf`: its options, and one measurement for each size.

mod calls;
mod measure;
mod memory;
mod report;
mod transfers;

use std::thread;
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
use crate::service::MAX_WORK;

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
    /// Open N connections to the server, from N cores of one engine
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=512), default_value = "1")]
    links: u16,
    /// Post from N threads, which take turns at the links, each with its own --inflight [default:
    /// one for each link]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
    /// Have the server's async handler compute for this long in each call, such as 200us
    #[arg(long, value_name = "T", value_parser = work)]
    work: Option<Duration>,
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
    pub links: usize,
    pub threads: usize,
    pub work: Option<Duration>,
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
        let (links, threads, work, memory) = (1, 1, None, Memory::Pool);
        Self {
            test,
            size,
            inflight,
            links,
            threads,
            work,
            length,
            offset: 0,
            memory,
            verify: false,
        }
    }

    /// Carries it out. A failure ends it, and comes with the figures up to there.
    pub fn run(&self, client: &Client) -> (Report, Result<()>) {
        let mut parts: Vec<_> = (0..self.threads).map(|_| Measurement::new()).collect();
        let result = match &mut parts[..] {
            [only] => self.measure(client, only),
            parts => thread::scope(|scope| {
                let threads = parts.iter_mut().zip(0..).map(|(part, index)| {
                    let work = move || self.share(index).measure(client, part);
                    thread::Builder::new().spawn_scoped(scope, work)
                });
                threads.collect::<Vec<_>>().into_iter().try_for_each(|thread| {
                    thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
            }),
        };
        let mut whole = Measurement::new();
        parts.iter().for_each(|part| whole.merge(part));
        (Report::new(self, client, &whole, result.as_ref().err()), result)
    }

    /// The part of it that falls to one thread.
    fn share(&self, thread: u64) -> Self {
        let (Length::Operations(count), threads) = (self.length, self.threads as u64) else {
            return *self;
        };
        let share = count / threads + u64::from(thread < count % threads);
        Self { length: Length::Operations(share), ..*self }
    }

    fn measure(&self, client: &Client, into: &mut Measurement) -> Result<()> {
        match self.test {
            Test::Latency | Test::Rate => measure(Echo::new(client, self)?, client, self, into),
            Test::Atomic => measure(Add::new(client, self)?, client, self, into),
            Test::Pull | Test::Push => transfers::run(client, self, into),
        }
    }
}

pub fn run(args: Args) -> Outcome {
    let Args { test, offset, memory, verify, .. } = args;
    let default = Plan::new(test);
    let sweep = args.size.unwrap_or(Sweep { first: default.size, last: default.size });
    if test == Test::Atomic && sweep.sizes().any(|size| size != default.size) {
        return Err(usage("an atomic's word has 8 bytes; leave out --size").into());
    }
    let (links, work) = (usize::from(args.links), args.work);
    let threads = args.threads.map_or(links, usize::from);
    if threads < links || test == Test::Atomic && threads > links {
        return Err(
            usage("each link needs a thread, and for atomic only one; change --threads").into()
        );
    }
    if work.is_some() && !matches!(test, Test::Latency | Test::Rate) {
        return Err(usage("--work is for latency and rate only").into());
    }
    if !matches!(test, Test::Pull | Test::Push) && (offset != 0 || memory != default.memory) {
        return Err(usage("--offset and --memory are for pull and push only").into());
    }
    let fitting =
        (DEFAULT_FOOTPRINT / threads as u64 / sweep.last.max(1)).clamp(1, default.inflight as u64);
    let inflight = args.inflight.map_or(fitting, u64::from);
    let inflight = inflight.min(args.count.unwrap_or(inflight)) as usize;
    let length = args.count.map_or(default.length, Length::Operations);
    let client = args.client.client_with(&args.target, links)?;
    for size in sweep.sizes() {
        let plan =
            Plan { test, size, inflight, links, threads, work, length, offset, memory, verify };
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

fn work(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(time) if time <= MAX_WORK => Ok(time),
        Ok(_) => Err(format!("it must be at most {MAX_WORK:?}")),
        Err(error) => Err(error.to_string()),
    }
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
