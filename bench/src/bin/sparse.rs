//! Has a server pull a sparse file of 10 GiB, and prints how much memory each side took.
//! It exits with status 1 if either took 128 MiB.

use std::env::{args, current_exe};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use petasos::FileRange;
use petasos_bench::Result;
use petasos_bench::process::{Server, numbers, status_bytes};
use petasos_bench::service::{self, STREAM, connect};
use petasos_bench::summary::{Misses, heading, rounded};

const MIB: f64 = (1 << 20) as f64;
const LEN: u64 = 10 << 30;
const MOST_MIB: f64 = 128.0;

fn main() -> Result<ExitCode> {
    match &args().skip(1).collect::<Vec<_>>()[..] {
        [] => return table(),
        [role, addr] if role == "serve" => service::serve(addr, 8, 1 << 20)?,
        [role, addr] if role == "send" => send(addr)?,
        _ => return Err("it takes no arguments".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn table() -> Result<ExitCode> {
    let (program, mut misses) = (current_exe()?, Misses::default());
    heading(&["transport", "MiB/s", "client's peak, MiB", "server's peak, MiB", "under 128"]);
    for scheme in ["shm://", "tcp://"] {
        let server = Server::start(Command::new(&program).args(["serve", scheme]))?;
        let [speed, ours] = numbers(Command::new(&program).args(["send", &server.addr]))?[..]
        else {
            return Err("the client printed no figures".into());
        };
        let theirs = peak_mib(server.pid())?;
        let holds = misses.judge(ours.max(theirs) < MOST_MIB, format_args!("{scheme}: memory"));
        let [speed, ours, theirs] = [speed, ours, theirs].map(rounded);
        println!("| `{scheme}` | {speed} | {ours} | {theirs} | {holds} |");
    }
    Ok(misses.conclude())
}

fn send(addr: &str) -> Result<()> {
    let ((engine, server), file) = (connect(addr)?, tempfile::tempfile()?);
    file.set_len(LEN)?;
    let (data, start) = (engine.expose_read(FileRange::new(file, 0..LEN))?, Instant::now());
    let arrived = server.call(STREAM, &data.handle()).timeout(Duration::from_secs(300)).wait()?;
    if arrived != LEN {
        return Err(format!("{arrived} of {LEN} bytes arrived").into());
    }
    let speed = LEN as f64 / MIB / start.elapsed().as_secs_f64();
    println!("{speed} {}", peak_mib(std::process::id())?);
    Ok(())
}

fn peak_mib(pid: u32) -> Result<f64> {
    Ok(status_bytes(pid, "VmHWM")? / MIB)
}
