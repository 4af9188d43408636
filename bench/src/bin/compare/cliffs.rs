//! The situations in which speed could collapse. Petasos is compared with itself in each.

use std::env::current_exe;
use std::time::Instant;

use clap::Subcommand;
use petasos::Engine;
use petasos_bench::Result;
use petasos_bench::process::{Cores, Server, numbers};
use petasos_bench::service::{self, NOTHING, PULL, connect, latency, time_calls};
use petasos_bench::summary::{Misses, Samples, heading};

use crate::Options;
use crate::contender::{BUSY_PROCESSES, Contender, Petasos, Placement, Waiting};
use crate::rounds::{ROUNDS, Row, print_table};
use crate::work::{MIB, Work, time};

const TRANSFER_MIB: u64 = 1024;
const TRANSFER_BYTES: usize = (TRANSFER_MIB * MIB) as usize;
/// How much of the transfer may pass while a call waits: twice the default `bulk_window`.
const MOST_MIB_AHEAD: f64 = 4.0;
/// What spinning in vain may leave of the speed that an engine has which never spins.
const LEAST_KEPT: f64 = 0.8;

pub fn run(options: &Options, misses: &mut Misses) -> Result<()> {
    let mut rows = Vec::new();
    for scheme in ["shm", "tcp"] {
        let crowded = format!("{BUSY_PROCESSES} busy processes");
        for (place, placement) in [("one core", Placement::OneCore), (&crowded, Placement::Crowded)]
        {
            let [default, sleeping] = [Waiting::Default, Waiting::Sleeping]
                .map(|it| Contender::Petasos(Petasos { placement, ..Petasos::new(scheme, it) }));
            for (name, work) in [("round trip", Work::ROUND_TRIP), ("64 in flight", Work::RATE)] {
                let row = Row::new(format!("{scheme}, {name}, default, {place}"), work, default);
                rows.push(row.at_least(LEAST_KEPT, sleeping));
            }
        }
    }
    let threads = Work { inflight: 4, ..Work::RATE };
    let row = Row::new("tcp, 4 threads on one engine", threads, Contender::Threads(4));
    rows.push(row.at_least(1.0, Contender::Threads(1)));
    for scheme in ["gni+shm", "gni+tcp"] {
        let aligned = Petasos::new(scheme, Waiting::Spinning);
        let unaligned = Contender::Petasos(Petasos { offset: 1, ..aligned });
        let row = Row::new(format!("{scheme}, unaligned pull 16 x 1 MiB"), Work::PULL, unaligned);
        rows.push(row.at_least(0.9, Contender::Petasos(aligned)));
    }
    print_table(options, rows, misses);
    beside_transfers(options, misses)
}

fn beside_transfers(options: &Options, misses: &mut Misses) -> Result<()> {
    let name = |scheme| format!("{scheme}, a call beside a pull of 1 GiB");
    let mut schemes = vec!["shm", "tcp"];
    schemes.retain(|scheme| name(*scheme).contains(&options.only));
    if !schemes.is_empty() {
        let times = "alone, µs | p50, µs | p99, µs | longest, µs";
        let titles =
            format!("work | {times} | pull, MiB/s | MiB that pass in p99 | at most | holds");
        heading(&titles.split(" | ").collect::<Vec<_>>());
    }
    for scheme in schemes {
        let (server, rounds) = (server(&options.cores, scheme)?, options.rounds.unwrap_or(ROUNDS));
        let role = ["cliff", "beside", &server.addr, &rounds.to_string()];
        let printed = numbers(options.cores.client(current_exe()?).args(role))?;
        let [alone, p50, p99, longest, speed, ahead] = std::array::from_fn(|column| {
            printed.as_chunks::<6>().0.iter().map(|round| round[column]).collect::<Samples>()
        });
        let name = name(scheme);
        let what = format_args!("{name}: it waits for {:.1} MiB", ahead.median());
        let holds = misses.judge(ahead.median() <= MOST_MIB_AHEAD, what);
        println!(
            "| {name} | {alone} | {p50} | {p99} | {longest} | {speed} | {ahead} | {MOST_MIB_AHEAD} | {holds} |"
        );
    }
    Ok(())
}

pub fn server(cores: &Cores, scheme: &str) -> Result<Server> {
    Server::start(cores.server(current_exe()?).args(["cliff", "serve", &format!("{scheme}://")]))
}

#[derive(Subcommand)]
pub enum Role {
    Serve { addr: String },
    Beside { addr: String, rounds: u32 },
    Threads { addr: String, threads: u64, count: u64 },
}

impl Role {
    pub fn play(self) -> Result<()> {
        match self {
            Self::Serve { addr } => service::serve(&addr, 1, TRANSFER_BYTES),
            Self::Beside { addr, rounds } => call_beside_transfers(&addr, rounds),
            Self::Threads { addr, threads, count } => call_from_threads(&addr, threads, count),
        }
    }
}

/// Prints the six figures of each round.
fn call_beside_transfers(addr: &str, rounds: u32) -> Result<()> {
    let (engine, server) = connect(addr)?;
    let data = engine.expose_read(vec![1_u8; TRANSFER_BYTES])?;
    // The first one faults the server's buffer in.
    server.call(PULL, &data.handle()).wait()?;
    for _ in 0..rounds {
        let alone = latency(&server)?;
        let (start, transfer) = (Instant::now(), server.call(PULL, &data.handle()).start());
        let times = time_calls(&server, || transfer.is_finished())?;
        let speed = TRANSFER_MIB as f64 / start.elapsed().as_secs_f64();
        transfer.wait()?;
        let [p50, p99, longest] = [0.5, 0.99, 1.0].map(|share| times.quantile(share));
        println!("{alone} {p50} {p99} {longest} {speed} {}", speed * p99 / 1e6);
    }
    Ok(())
}

/// Each thread makes its share of the calls, one at a time.
fn call_from_threads(addr: &str, threads: u64, count: u64) -> Result<()> {
    let engine = Engine::new()?;
    let server = engine.peer(addr)?;
    time(count, |count| {
        let calls =
            || (0..count.div_ceil(threads)).try_for_each(|_| server.call(NOTHING, &()).wait());
        std::thread::scope(|scope| {
            let all: Vec<_> = (0..threads).map(|_| scope.spawn(calls)).collect();
            all.into_iter().try_for_each(|it| Ok(it.join().map_err(|_| "a caller panicked")??))
        })
    })
}
