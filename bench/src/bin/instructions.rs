//! Counts the instructions of one operation on `shm://`, both sides together, under callgrind.
//! It exits with status 1 if a count is above its limit.
//!
//! Both engines run on one thread, so a count holds no waiting, and does not depend on what else the
//! machine does.

use std::env::{args, current_exe};
use std::process::{Command, ExitCode};
use std::time::Duration;

use petasos::{Engine, RemoteRead, Rpc};
use petasos_bench::Result;
use petasos_bench::process::output;
use petasos_bench::summary::{Misses, heading};

const ECHO: Rpc<u64, u64> = Rpc::new("bench.echo");
/// Pulls the caller's bytes into a pool, and answers with the first.
const PULL: Rpc<RemoteRead, u64> = Rpc::new("bench.pull");
const PULLED_BYTES: usize = 256;
/// What each call is answered with.
const ANSWER: u8 = 7;

/// The operation, how many are in flight, and the most instructions that one may take.
const LIMITS: [(&str, u64, u64); 4] =
    [("call", 1, 2000), ("call", 64, 1200), ("pull", 1, 4500), ("pull", 64, 3500)];
/// The engines of the last rows have this many cores, and a call may take this many percent more.
const MANY_CORES: (usize, u64) = (8, 10);
/// One run makes this many operations and another twice as many. Their difference holds no set-up.
const OPERATIONS: u64 = 12_800;

fn main() -> Result<ExitCode> {
    match &args().skip(1).collect::<Vec<_>>()[..] {
        [] => table(),
        [operation, in_flight, batches, cores @ ..] if cores.len() <= 1 => {
            let cores = cores.first().map_or(Ok(1), |cores| cores.parse())?;
            run(operation, in_flight.parse()?, batches.parse()?, cores).map(|()| ExitCode::SUCCESS)
        }
        _ => {
            Err("it takes no arguments, or call|pull[=BYTES] IN_FLIGHT BATCHES [CORES] for one run"
                .into())
        }
    }
}

fn table() -> Result<ExitCode> {
    if cfg!(debug_assertions) {
        return Err("the limits are for an optimized build; add --release".into());
    }
    let mut misses = Misses::default();
    heading(&["operation", "in flight", "cores", "instructions", "at most", "holds"]);
    let mut row = |(operation, in_flight, limit), cores| -> Result<u64> {
        let count = |operations| instructions(operation, in_flight, operations / in_flight, cores);
        let difference = count(2 * OPERATIONS)?.checked_sub(count(OPERATIONS)?);
        let each = difference.ok_or("the longer run took fewer instructions")? / OPERATIONS;
        let holds = misses.judge(each <= limit, format_args!("{operation} {in_flight} {cores}"));
        println!("| {operation} | {in_flight} | {cores} | {each} | {limit} | {holds} |");
        Ok(each)
    };
    let counts = LIMITS.into_iter().map(|it| row(it, 1)).collect::<Result<Vec<_>>>()?;
    for ((operation, in_flight, _), count) in LIMITS.into_iter().zip(counts) {
        if operation == "call" {
            row((operation, in_flight, count + count * MANY_CORES.1 / 100), MANY_CORES.0)?;
        }
    }
    Ok(misses.conclude())
}

/// The instructions of one whole run of this program.
fn instructions(operation: &str, in_flight: u64, batches: u64, cores: usize) -> Result<u64> {
    let profile = tempfile::NamedTempFile::new()?;
    output(
        Command::new("valgrind")
            .args(["--quiet", "--tool=callgrind"])
            .arg(format!("--callgrind-out-file={}", profile.path().display()))
            .arg(current_exe()?)
            .args([operation, &in_flight.to_string(), &batches.to_string(), &cores.to_string()]),
    )?;
    let profile = std::fs::read_to_string(profile)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("summary: "));
    Ok(total.ok_or("callgrind's profile has no summary")?.parse()?)
}

/// Starts a batch of calls, drives both engines until all are answered, and repeats.
fn run(operation: &str, in_flight: usize, batches: u64, cores: usize) -> Result<()> {
    let (pulls, len) = match (operation, operation.strip_prefix("pull=")) {
        ("call" | "pull", _) => (operation == "pull", PULLED_BYTES),
        (_, Some(len)) => (true, len.parse()?),
        _ => return Err("the operations are call, pull and pull=BYTES".into()),
    };
    // The link is on the first core, which this thread drives. The others must not spin meanwhile.
    let builder =
        || Engine::builder().cores(cores).background(false).configure(|it| it.spin = cores == 1);
    let (server, client) = (builder().listen("shm://").build()?, builder().build()?);
    let pool = server.pool(64, len.max(4096))?;
    server.register(ECHO, async |_, number| Ok(number))?;
    server.register(PULL, async move |call, source| {
        let buffer = call.pull(&source, pool.get().await?).await?;
        Ok(buffer[0].into())
    })?;
    let peer = client.peer(server.addr())?;
    let mut source = client.pool(1, len)?.get().wait()?;
    source.fill(ANSWER);
    let source = client.expose_read(source)?;

    let mut batch = Vec::with_capacity(in_flight);
    for _ in 0..batches {
        batch.extend((0..in_flight).map(|_| match pulls {
            true => peer.call(PULL, &source.handle()).start(),
            false => peer.call(ECHO, &ANSWER.into()).start(),
        }));
        client.flush();
        for call in batch.drain(..) {
            while !call.is_finished() {
                server.progress(Duration::ZERO)?;
                client.progress(Duration::ZERO)?;
            }
            if call.wait()? != ANSWER.into() {
                return Err("a call got the wrong answer".into());
            }
        }
    }
    Ok(())
}
