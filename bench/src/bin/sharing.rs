//! Counts how often a small call writes a word, or a cache line, that another core's calls touch.
//! It exits with status 1 if a word is shared. Which objects share a line is up to the allocator too.
//!
//! A client and a server have two cores each, and so two links. Valgrind's `lackey` traces every load
//! and store of the process, while first one thread makes calls and then another. Taking a lock and
//! counting a reference are stores too. A handler with a shared counter shows that the method finds one.
//! On x86-64 it also counts the locks taken, by the instruction with which the standard mutex does that.

use std::collections::{HashMap, HashSet};
use std::env::{args, current_exe};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use petasos::{Engine, Peer, Rpc};
use petasos_bench::Result;
use petasos_bench::process::output;
use petasos_bench::summary::{Misses, heading};

/// The calls take turns at these, so that each has to look its handler up.
const RPCS: [Rpc<bool, ()>; 2] = [Rpc::new("bench.one"), Rpc::new("bench.other")];
const CALLS: u64 = 64;
const WORD: u64 = 8;
const LINE: u64 = 64;
/// Long enough for the cores that had work to fall asleep, under the trace.
const REST: Duration = Duration::from_millis(500);

#[repr(align(128))]
struct Word(AtomicU64);

/// It is written at the start and at the end of each thread's calls.
static MARK: Word = Word(AtomicU64::new(0));
static COUNTER: Word = Word(AtomicU64::new(0));

fn main() -> Result<ExitCode> {
    match &args().skip(1).collect::<Vec<_>>()[..] {
        [] => table(),
        [addr, in_flight, counts] => {
            run(addr, in_flight.parse()?, counts.parse()?).map(|()| ExitCode::SUCCESS)
        }
        _ => Err("it takes no arguments".into()),
    }
}

fn table() -> Result<ExitCode> {
    let mut misses = Misses::default();
    heading(&[
        "transport",
        "in flight",
        "handler",
        "locks taken",
        "stores",
        "to shared words",
        "to shared lines",
        "holds",
    ]);
    for (addr, in_flight, counts) in
        [("shm://", 1, false), ("shm://", 16, false), ("tcp://", 1, false), ("shm://", 1, true)]
    {
        let (stores, locks) = trace(addr, in_flight, counts)?;
        let (words, lines) = (shared(&stores, WORD), shared(&stores, LINE));
        let holds = misses.judge(words == 2 * CALLS * u64::from(counts), addr);
        let all = stores.iter().flat_map(HashMap::values).sum();
        let [locks, all, words, lines] =
            [locks, all, words, lines].map(|it| it as f64 / (2 * CALLS) as f64);
        let handler = if counts { "adds to one counter" } else { "empty" };
        println!(
            "| `{addr}` | {in_flight} | {handler} | {locks:.1} | {all:.0} | {words:.2} | {lines:.2} | {holds} |"
        );
    }
    Ok(misses.conclude())
}

/// For each thread's turn, the addresses that were touched, and how often each was stored to.
type Stores = [HashMap<u64, u64>; 2];

/// The stores to those blocks of this size that were touched in both turns.
fn shared(stores: &Stores, block: u64) -> u64 {
    let [first, second] = stores
        .each_ref()
        .map(|turn| turn.keys().map(|address| address / block).collect::<HashSet<_>>());
    let both = |address: &u64| [&first, &second].iter().all(|it| it.contains(&(address / block)));
    stores.iter().flatten().filter(|(address, _)| both(address)).map(|(_, count)| count).sum()
}

fn trace(addr: &str, in_flight: u64, counts: bool) -> Result<(Stores, u64)> {
    let log = tempfile::NamedTempFile::new()?;
    let mark = output(
        Command::new("valgrind")
            .args(["--quiet", "--tool=lackey", "--basic-counts=no", "--trace-mem=yes"])
            .arg(format!("--log-file={}", log.path().display()))
            .arg(current_exe()?)
            .args([addr, &in_flight.to_string(), &counts.to_string()]),
    )?;
    let (mark, mut marks) = (mark.trim().parse::<u64>()?, 0);
    let (mut stores, mut instruction, mut changers) = (Stores::default(), 0, HashMap::new());
    for line in BufReader::new(File::open(log.path())?).lines() {
        let line = line?;
        let Some((kind @ ("I  " | " L " | " S " | " M "), rest)) = line.split_at_checked(3) else {
            continue;
        };
        let address = u64::from_str_radix(rest.split(',').next().unwrap_or_default(), 16)?;
        if kind == "I  " {
            instruction = address;
        } else if address == mark {
            marks += usize::from(kind != " L ");
        } else if let Some(stores) = stores.get_mut(marks / 2).filter(|_| marks % 2 == 1) {
            *stores.entry(address).or_default() += u64::from(kind != " L ");
            *changers.entry(instruction).or_default() += u64::from(kind == " M ");
        }
    }
    if marks != 4 {
        return Err("the trace lacks the marks around the calls".into());
    }
    let (memory, size) = (File::open("/proc/self/mem")?, current_exe()?.metadata()?.len());
    // This is the same program, so its code lies as far from the mark here as it did there.
    changers.retain(|at, _| {
        let (here, mut code) = ((MARK.0.as_ptr().addr() as u64 + at).wrapping_sub(mark), [0; 4]);
        at.abs_diff(mark) < size
            && memory.read_exact_at(&mut code, here).is_ok()
            && takes_lock(code)
    });
    Ok((stores, changers.values().sum()))
}

/// Whether `code` begins with a `lock cmpxchg` of 32 bits.
fn takes_lock(code: [u8; 4]) -> bool {
    matches!(code, [0xf0, 0x0f, 0xb1, _] | [0xf0, 0x40..0x48, 0x0f, 0xb1])
}

fn run(addr: &str, in_flight: u64, counts: bool) -> Result<()> {
    let builder = || {
        Engine::builder().cores(2).configure(|config| {
            // Nothing spins, and no timer wakes the core whose turn it is not.
            let (limits, day) = (&mut config.limits, Duration::from_secs(24 * 3600));
            (limits.timeout, limits.connect_timeout, limits.peer_timeout) = (day, day, day);
            config.spin_time = Duration::ZERO;
        })
    };
    let (server, client) = (builder().listen(addr).build()?, builder().build()?);
    for rpc in RPCS {
        server.register(rpc, async |_, counts| {
            Ok(if counts {
                _ = COUNTER.0.fetch_add(1, SeqCst)
            })
        })?;
    }
    let peer = client.peer(server.addr())?;
    println!("{}", MARK.0.as_ptr().addr());
    let turn = || {
        // Its own copy, so that it reads nothing on another thread's stack.
        let (peer, in_flight, counts) = (peer.clone(), in_flight, counts);
        calls(&peer, in_flight, counts)?;
        thread::sleep(REST);
        MARK.0.store(1, SeqCst);
        calls(&peer, in_flight, counts)?;
        Ok::<_, petasos::Error>(MARK.0.store(0, SeqCst))
    };
    turn()?;
    Ok(thread::scope(|scope| scope.spawn(turn).join()).map_err(|_| "a thread panicked")??)
}

fn calls(peer: &Peer, in_flight: u64, counts: bool) -> petasos::Result<()> {
    let mut rpcs = RPCS.into_iter().cycle();
    for _ in 0..CALLS / in_flight {
        let batch = rpcs.by_ref().take(in_flight as usize);
        let batch: Vec<_> = batch.map(|rpc| peer.call(rpc, &counts).start()).collect();
        batch.into_iter().try_for_each(|call| call.wait())?;
    }
    Ok(())
}
