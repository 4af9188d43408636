//! Compares small calls on `shm://` with C at both ends to those with Rust at both ends. It exits with
//! status 1 if C has less than 0.9 of Rust's rate.
//!
//! It compiles `echo.c` against the library that `pkg-config` finds, so install an optimized one first.

use std::env::{args, current_exe};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use petasos::{Bytes, Engine, Peer, Rpc};
use petasos_bench::Result;
use petasos_bench::process::{Cores, Server, numbers, output};
use petasos_bench::summary::{Misses, Samples, heading};

const ECHO: Rpc<Bytes, Bytes> = Rpc::new("bench.echo");
const ROUNDS: usize = 31;
const LEAST: f64 = 0.9;
/// A name, how many calls are timed, and how many are in flight.
const WORK: [(&str, u64, u64); 2] = [("round trip", 200_000, 1), ("64 in flight", 1_024_000, 64)];

fn main() -> Result<ExitCode> {
    match &args().skip(1).collect::<Vec<_>>()[..] {
        [] => return compare(),
        [role] if role == "serve" => serve()?,
        [role, addr, count, in_flight] if role == "call" => {
            call(addr, count.parse()?, in_flight.parse()?)?
        }
        _ => return Err("it takes no arguments".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn compare() -> Result<ExitCode> {
    let (folder, mut misses) = (tempfile::tempdir()?, Misses::default());
    let programs = [current_exe()?, compile(folder.path(), false)?, compile(folder.path(), true)?];
    heading(&["shm", "library", "Rust, M/s", "C, M/s", "ratio", "at least 0.9"]);
    for (name, count, in_flight) in WORK {
        let mut rounds = [[0.0; 3]; ROUNDS];
        for (round, rates) in rounds.iter_mut().enumerate() {
            // Each goes first in turn.
            for which in (round..round + programs.len()).map(|it| it % programs.len()) {
                rates[which] = rate(&programs[which], count, in_flight)? / 1e6;
            }
        }
        let column = |of: &dyn Fn(&[f64; 3]) -> f64| rounds.iter().map(of).collect::<Samples>();
        for (which, library) in [(1, "shared"), (2, "static")] {
            let (rust, c) = (column(&|it| it[0]), column(&|it| it[which]));
            let ratio = column(&|it| it[which] / it[0]);
            let holds = misses.judge(ratio.median() >= LEAST, format_args!("{name}, {library}"));
            println!("| {name} | {library} | {rust} | {c} | {ratio} | {holds} |");
        }
    }
    Ok(misses.conclude())
}

fn compile(folder: &Path, is_static: bool) -> Result<PathBuf> {
    let ask = |options: &[&str]| output(Command::new("pkg-config").args(options).arg("petasos"));
    let (flags, libraries) =
        (ask(&["--cflags", "--libs", "--static"])?, ask(&["--variable=libdir"])?);
    let flags = if is_static { flags.replace("-lpetasos", "-l:libpetasos.a") } else { flags };
    let (source, program) = (folder.join("echo.c"), folder.join(format!("echo-{is_static}")));
    std::fs::write(&source, include_str!("echo.c"))?;
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-o"]).args([&program, &source]).args(flags.split_whitespace());
    output(cc.arg(format!("-Wl,-rpath,{}", libraries.trim()))).map(|_| program)
}

/// Calls in a second, between a new server and a new client.
fn rate(program: &Path, count: u64, in_flight: u64) -> Result<f64> {
    let cores = Cores { server: "0".into(), client: "1".into() };
    let server = Server::start(cores.server(program).arg("serve"))?;
    let work = [count, in_flight].map(|it| it.to_string());
    let printed = numbers(cores.client(program).args(["call", &server.addr]).args(work))?;
    Ok(*printed.first().ok_or("the client printed no rate")?)
}

fn serve() -> Result<()> {
    let server = Engine::builder().listen("shm://").background(false).build()?;
    server.register(ECHO, async |_, bytes| Ok(bytes))?;
    println!("{}", server.addr());
    Ok(server.closed().wait()?)
}

fn call(addr: &str, count: u64, in_flight: u64) -> Result<()> {
    let engine = Engine::builder().background(false).build()?;
    let server = engine.peer(addr)?;
    perform(&server, count / 10, in_flight)?;
    let start = Instant::now();
    perform(&server, count, in_flight)?;
    Ok(println!("{}", count as f64 / start.elapsed().as_secs_f64()))
}

/// Starts `in_flight` calls of 8 bytes, waits for them all, and repeats.
fn perform(server: &Peer, count: u64, in_flight: u64) -> Result<()> {
    let call = |number: u64| server.call(ECHO, &Bytes::from(&number.to_ne_bytes()));
    let check = |reply: Bytes, number: u64| {
        (*reply == number.to_ne_bytes()).then_some(()).ok_or("a reply is not its request")
    };
    let mut pending = Vec::new();
    for first in (0..count).step_by(in_flight as usize) {
        if in_flight == 1 {
            check(call(first).wait()?, first)?;
            continue;
        }
        pending.extend((first..first + in_flight).map(|number| call(number).start()));
        for (reply, number) in pending.drain(..).zip(first..) {
            check(reply.wait()?, number)?;
        }
    }
    Ok(())
}
