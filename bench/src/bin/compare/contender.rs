//! Whoever does the work, and how one measurement of each is made.

use std::env::current_exe;
use std::fmt;
use std::io::Write;
use std::process::Command;

use petasos_bench::Result;
use petasos_bench::process::{Cores, Server, output, pinned};

use crate::bare::Mechanism;
use crate::mercury::Mercury;
use crate::ucx::{self, Ucx};
use crate::work::{Figures, Kind, Work};
use crate::{Options, cliffs};

#[derive(Clone, Copy)]
pub enum Contender {
    Petasos(Petasos),
    Mercury(Mercury),
    Ucx(Ucx),
    Bare(Mechanism),
    /// One of the libraries in the program of `bench/rivals`.
    Tokio(&'static str),
    /// This many threads that share one engine, on tcp.
    Threads(u64),
}

impl Contender {
    pub fn is_available(self, options: &Options) -> bool {
        match self {
            Self::Mercury(_) => options.mercury.is_some(),
            Self::Ucx(_) => ucx::is_available(),
            Self::Tokio(_) => options.rivals.is_some(),
            Self::Petasos(_) | Self::Bare(_) | Self::Threads(_) => true,
        }
    }

    /// Starts a server, has a client do `count` operations, and ends both.
    pub fn measure(self, options: &Options, work: Work, count: u64) -> Result<Figures> {
        let cores = &options.cores;
        match self {
            Self::Petasos(petasos) => petasos.measure(cores, work, count),
            Self::Mercury(mercury) => {
                let programs = options.mercury.as_ref().ok_or("--mercury is missing")?;
                mercury.measure(programs, cores, work, count)
            }
            Self::Ucx(ucx) => ucx.measure(cores, work, count),
            Self::Bare(mechanism) => {
                let (program, name) = (current_exe()?, mechanism.name());
                let server = Server::start(cores.server(&program).args(["bare", "serve", &name]))?;
                let role = ["bare", "measure", &name, &server.addr, &count.to_string()];
                figures(cores.client(program).args(role))
            }
            Self::Tokio(library) => {
                let program = options.rivals.as_ref().ok_or("--rivals is missing")?;
                let server = Server::start(cores.server(program).args([library, "serve"]))?;
                let numbers = [server.pid().into(), work.inflight, count].map(|it| it.to_string());
                figures(cores.client(program).args([library, "call", &server.addr]).args(numbers))
            }
            Self::Threads(threads) => {
                let server = cliffs::server(cores, "tcp")?;
                let (threads, count) = (threads.to_string(), count.to_string());
                let role = ["cliff", "threads", &server.addr, &threads, &count];
                figures(cores.client(current_exe()?).args(role))
            }
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Petasos(petasos) => petasos.fmt(f),
            Self::Mercury(mercury) => mercury.fmt(f),
            Self::Ucx(ucx) => ucx.fmt(f),
            Self::Bare(mechanism) => write!(f, "bare {}", mechanism.name()),
            Self::Tokio(library) => f.write_str(library),
            Self::Threads(threads) => write!(f, "Petasos, {threads} calling"),
        }
    }
}

/// `petasos serve` and `petasos perf`.
#[derive(Clone, Copy)]
pub struct Petasos {
    pub scheme: &'static str,
    pub waiting: Waiting,
    pub placement: Placement,
    /// The kind of the client's buffers.
    pub memory: &'static str,
    /// How far into them a transfer begins.
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub enum Waiting {
    Spinning,
    Default,
    Sleeping,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// Each side has its own core.
    Apart,
    OneCore,
    /// Both sides may use both cores, and so may [`BUSY_PROCESSES`] others.
    Crowded,
}

pub const BUSY_PROCESSES: usize = 4;

impl Petasos {
    pub const fn new(scheme: &'static str, waiting: Waiting) -> Self {
        Self { scheme, waiting, placement: Placement::Apart, memory: "pool", offset: 0 }
    }

    fn measure(self, cores: &Cores, work: Work, count: u64) -> Result<Figures> {
        let program = current_exe()?.with_file_name("petasos");
        if !program.exists() {
            return Err(format!("{} is missing; build petasos-cli too", program.display()).into());
        }
        let (cores, _busy) = self.placement.prepare(cores)?;
        let mut config = tempfile::NamedTempFile::new()?;
        config.write_all(match self.waiting {
            Waiting::Spinning => b"spin = true",
            Waiting::Default => b"",
            Waiting::Sleeping => b"spin_time = \"0s\"",
        })?;
        let mut server = cores.server(&program);
        server.args(["serve", &format!("{}://", self.scheme), "--config"]).arg(config.path());
        let server = Server::start(&mut server)?;

        let test = match work.kind {
            Kind::Call if work.is_round_trip() => "latency",
            Kind::Call => "rate",
            Kind::Pull => "pull",
            Kind::Push => "push",
        };
        let mut client = cores.client(program);
        client.args(["perf", test, &server.addr, "--json", "--memory", self.memory]);
        client.args([format!("--size={}", work.size), format!("--inflight={}", work.inflight)]);
        client.args([format!("--count={count}"), format!("--offset={}", self.offset)]);
        figures(client.arg("--config").arg(config.path()))
    }
}

impl fmt::Display for Petasos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting = match self.waiting {
            Waiting::Spinning => "spinning",
            Waiting::Default => "default",
            Waiting::Sleeping => "never spinning",
        };
        write!(f, "Petasos `{}`, {waiting}", self.scheme)
    }
}

impl Placement {
    /// The cores for the two sides, and the processes that compete for them.
    fn prepare(self, cores: &Cores) -> Result<(Cores, Vec<Server>)> {
        let (shared, busy) = match self {
            Self::Apart => return Ok((cores.clone(), Vec::new())),
            Self::OneCore => (cores.server.clone(), 0),
            Self::Crowded => (format!("{},{}", cores.server, cores.client), BUSY_PROCESSES),
        };
        let spin =
            |_| Server::start(pinned(&shared, "sh").args(["-c", "echo; while :; do :; done"]));
        let busy = (0..busy).map(spin).collect::<Result<_>>()?;
        Ok((Cores { server: shared.clone(), client: shared }, busy))
    }
}

fn figures(client: &mut Command) -> Result<Figures> {
    Ok(serde_json::from_str(&output(client)?)?)
}
