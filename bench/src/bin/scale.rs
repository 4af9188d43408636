//! Measures what idle clients cost a server, and prints Markdown. It exits with status 1 if a target
//! is missed.
//!
//! Each client is an engine of its own, with default settings, that has made calls over loopback:
//! enough of them, and long enough, to touch all of a shared ring.
//!
//! - **Memory** is the growth of the server, divided by the clients. *Resident* is the pages that it
//!   has touched, shared ones too, and its page tables. The target applies to it. *Mapped* counts
//!   shared mappings at their full size instead, which a client takes only while it is busy.
//!   Neither counts the kernel's sockets, their buffers and their epoll entries.
//! - **Latency** is the median call of one more client, which alternates between that server and
//!   one that has no others. The ratio is the median of the rounds' ratios.
//! - **CPU** is the server's, over two seconds in which nobody calls.

use std::env::current_exe;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use petasos::Engine;
use petasos_bench::Result;
use petasos_bench::cpu::cpu_time;
use petasos_bench::process::{Cores, Server, numbers, pinned, status_bytes};
use petasos_bench::service::{self, ECHO, LINKS, connect, latency, until_input_closes};
use petasos_bench::summary::{Misses, Samples, heading, rounded};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each transport, its numbers of clients, and the KiB that one must stay under.
const CASES: [(&str, &[u64], f64); 3] = [
    ("tcp", &[100, 1_000, 10_000], 16.0),
    ("udp", &[100, 1_000, 10_000], 16.0),
    ("shm", &[100, 1_000], 64.0),
];
/// How many calls each client makes, and their bytes.
const ECHOES: (usize, usize) = (300, 400);
const MOST_SLOWDOWN: f64 = 1.5;
/// A thousandth of a core.
const MOST_IDLE_MICROS_A_SECOND: f64 = 1000.0;
/// A link is watched for up to three heartbeats after its last work, or after the crowd has doubled.
const SETTLE: Duration = Duration::from_secs(8);
const IDLE_PERIOD: Duration = Duration::from_secs(2);
/// An engine takes several descriptors, and a process has only so many.
const CLIENTS_IN_A_PROCESS: u64 = 500;

/// Measures what idle clients cost a server.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Option<Role>,
    /// How often latency is measured
    #[arg(long, value_name = "N", default_value = "5", value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure only the rows whose name, such as "tcp, 1000 clients", contains this
    #[arg(long, value_name = "SUBSTRING", default_value = "")]
    only: String,
    #[command(flatten)]
    cores: Cores,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Serve { addr: String },
    #[command(hide = true)]
    Idle { addr: String, clients: u64 },
    #[command(hide = true)]
    Call { addr: String },
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    match &args.role {
        None => return Ok(table(&args)),
        Some(Role::Serve { addr }) => service::serve(addr, 1, 1)?,
        Some(Role::Idle { addr, clients }) => idle(addr, *clients)?,
        Some(Role::Call { addr }) => {
            let (_engine, server) = connect(addr)?;
            println!("{} {}", latency(&server)?, server.call(LINKS, &()).wait()?);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn table(args: &Args) -> ExitCode {
    let mut misses = Misses::default();
    let memory = ["resident, KiB each", "mapped, KiB each", "under", "holds"];
    let latency = ["alone, µs", "beside them, µs", "ratio", "within 1.5"];
    heading(&[&["idle"][..], &memory, &latency, &["idle CPU, µs/s", "under 0.1%"]].concat());
    for (scheme, counts, most_kib) in CASES {
        for &clients in counts {
            let name = format!("{scheme}, {clients} clients");
            if !name.contains(&args.only) {
                continue;
            }
            match measure(args, scheme, clients) {
                Ok(cost) => cost.print(&name, most_kib, &mut misses),
                Err(error) => _ = misses.judge(false, format_args!("{name}: {error}")),
            }
        }
    }
    misses.conclude()
}

struct Cost {
    resident_kib: f64,
    mapped_kib: f64,
    /// A call's microseconds in each round, without the idle clients and with them.
    latencies: Vec<(f64, f64)>,
    idle_micros_a_second: f64,
}

impl Cost {
    fn print(&self, name: &str, most_kib: f64, misses: &mut Misses) {
        let mut judge = |holds, what| misses.judge(holds, format_args!("{name}: {what}"));
        let column =
            |of: fn(&(f64, f64)) -> f64| self.latencies.iter().map(of).collect::<Samples>();
        let ratio = column(|(alone, crowded)| crowded / alone);
        let cells = [
            rounded(self.resident_kib),
            rounded(self.mapped_kib),
            most_kib.to_string(),
            judge(self.resident_kib < most_kib, "memory").into(),
            column(|it| it.0).to_string(),
            column(|it| it.1).to_string(),
            ratio.to_string(),
            judge(ratio.median() <= MOST_SLOWDOWN, "latency").into(),
            rounded(self.idle_micros_a_second),
            judge(self.idle_micros_a_second < MOST_IDLE_MICROS_A_SECOND, "idle CPU").into(),
        ];
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn measure(Args { cores, rounds, .. }: &Args, scheme: &str, clients: u64) -> Result<Cost> {
    let program = current_exe()?;
    let serve = || Server::start(cores.server(&program).args(["serve", &format!("{scheme}://")]));
    let (alone, crowded) = (serve()?, serve()?);
    let call = |server: &Server, idle: u64| -> Result<f64> {
        match numbers(cores.client(&program).args(["call", &server.addr]))?[..] {
            [micros, links] if links > idle as f64 => Ok(micros),
            _ => Err("the server has dropped some of its idle clients".into()),
        }
    };
    // What a server sets up for its first client is no cost of each.
    call(&crowded, 0)?;
    let before = memory(crowded.pid())?;
    let start_crowd = |first: u64| {
        let count = CLIENTS_IN_A_PROCESS.min(clients - first).to_string();
        Server::start(pinned(&cores.client, &program).args(["idle", &crowded.addr, &count]))
    };
    let firsts = (0..clients).step_by(CLIENTS_IN_A_PROCESS as usize);
    let _crowds = firsts.map(start_crowd).collect::<Result<Vec<_>>>()?;

    std::thread::sleep(SETTLE);
    let busy = cpu_time(crowded.pid())?;
    std::thread::sleep(IDLE_PERIOD);
    let idle = cpu_time(crowded.pid())?.saturating_sub(busy);
    let after = memory(crowded.pid())?;
    let each = |index: usize| (after[index] - before[index]) / 1024.0 / clients as f64;
    let round = |_| Ok((call(&alone, 0)?, call(&crowded, clients)?));
    Ok(Cost {
        resident_kib: each(0),
        mapped_kib: each(1),
        latencies: (0..*rounds).map(round).collect::<Result<_>>()?,
        idle_micros_a_second: idle.div_duration_f64(IDLE_PERIOD) * 1e6,
    })
}

/// A process's resident and mapped bytes.
fn memory(pid: u32) -> Result<[f64; 2]> {
    let private = status_bytes(pid, "RssAnon")? + status_bytes(pid, "VmPTE")?;
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let shared_size = |line: &str| {
        let mut fields = line.split(['-', ' ']).map(|field| u64::from_str_radix(field, 16).ok());
        let (start, end) = (fields.next()??, fields.next()??);
        line.split(' ').nth(1)?.ends_with('s').then_some(end - start)
    };
    let shared: u64 = maps.lines().filter_map(shared_size).sum();
    Ok([private + status_bytes(pid, "RssShmem")?, private + shared as f64])
}

/// Connects the clients, prints a line, and keeps them until its input closes.
fn idle(addr: &str, clients: u64) -> Result<()> {
    // Each has its background thread: one that nobody drives would look dead to a server on udp.
    let connect = |_| {
        let engine = Engine::new()?;
        let server = engine.peer(addr)?;
        let bytes = vec![0; ECHOES.1].into();
        let calls: Vec<_> = (0..ECHOES.0).map(|_| server.call(ECHO, &bytes).start()).collect();
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
        Ok((engine, server))
    };
    let _all = (0..clients).map(connect).collect::<Result<Vec<_>>>()?;
    println!();
    until_input_closes();
    Ok(())
}
