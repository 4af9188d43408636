//! Stands in for the `hg_perf_server` of Mercury 2.4.1, for its own `hg_rate`, `hg_bw_read` and `hg_bw_write`.
//!
//! ```text
//! mercury_perf ofi+tcp HOSTFILE [--busy]
//! hg_rate --comm ofi --protocol tcp --hostfile HOSTFILE --verify
//! ```
//!
//! It ends when a client says so. With `--busy` it never sleeps.

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::mercury::{self, Dialect, RawBytes};
use petasos::{Call, Engine, EngineHandle, Error, RemoteReadWrite, Result, Rpc, addr_file};
use serde::{Deserialize, Serialize};

const fn numbered<A>(name: &'static str, id: u64) -> Rpc<A, ()> {
    Rpc::new(name).dialect(Dialect::MercuryId(id))
}

const RATE_INIT: Rpc<(), ()> = numbered("rate_init", 1);
const RATE: Rpc<(u32, RawBytes), ()> = numbered("rate", 2);
const FIRST: Rpc<(), ()> = numbered("first", 3);
const BULK_INIT: Rpc<Init, ()> = numbered("bulk_init", 4);
/// The client reads, so the server pushes.
const READ: Rpc<Move, ()> = numbered("read", 5);
const WRITE: Rpc<Move, ()> = numbered("write", 6);
const DONE: Rpc<(), ()> = numbered("done", 7);

/// The most that a client can have this allocate for one of its handles.
const MAX_BUFFER: u64 = 4 << 30;

/// A client's memory is `count` blocks of `stride` bytes. It may leave that out here, and give it
/// with each transfer.
#[derive(Serialize, Deserialize)]
struct Init {
    memory: Option<RemoteReadWrite>,
    is_pull: u32,
    id: u32,
    handles: u32,
    count: u32,
    stride: u32,
    ranks: u32,
    server: u32,
    servers: u32,
    verify: bool,
}

/// Moves the first `len` bytes of each block.
#[derive(Serialize, Deserialize)]
struct Move {
    memory: Option<RemoteReadWrite>,
    slot: u32,
    len: u32,
}

/// A transfer takes its slot out, and puts it back.
type Slots = Arc<Mutex<HashMap<u32, (Init, Vec<u8>)>>>;

/// Each `int` holds its index, but for the first.
fn verify(bytes: &[u8]) -> Result<()> {
    let words = bytes.as_chunks().0.iter().zip(0..).skip(1);
    let wrong = words.fold(0, |bits, (word, index)| bits | (u32::from_ne_bytes(*word) ^ index));
    (wrong == 0).then_some(()).ok_or_else(|| Error::other("the data is wrong"))
}

fn prepare(init: Init, slots: &Slots) -> Result<()> {
    let len = u64::from(init.count) * u64::from(init.stride);
    if !(1..=MAX_BUFFER).contains(&len) || init.servers == 0 {
        return Err(Error::other(format!("a buffer of {len} bytes is not supported")));
    }
    let mut buffer = vec![0; len as usize];
    for block in buffer.chunks_mut(init.stride as usize).filter(|_| init.is_pull == 0) {
        for (word, index) in block.as_chunks_mut().0.iter_mut().zip(0..) {
            *word = u32::to_ne_bytes(if index == 0 { init.id } else { index });
        }
    }
    slots.lock().map_err(Error::other)?.insert(init.id / init.servers, (init, buffer));
    Ok(())
}

async fn transfer(call: Call, Move { memory, slot, len }: Move, slots: Slots) -> Result<()> {
    let taken = slots.lock().map_err(Error::other)?.remove(&slot);
    let (init, mut buffer) = taken.ok_or_else(|| Error::other("that slot is not set up"))?;
    let memory =
        memory.or(init.memory.clone()).ok_or_else(|| Error::other("no memory was given"))?;
    let starts = (0..u64::from(init.count)).map(|block| block * u64::from(init.stride));
    let ranges = starts.map(|start| (start..start + u64::from(len), start));
    if init.is_pull == 0 {
        buffer = call.push(buffer, &memory.writer()).ranges(ranges).await?;
    } else {
        init.verify.then(|| buffer.fill(0));
        buffer = call.pull(&memory.reader(), buffer).ranges(ranges).await?;
        for block in buffer.chunks(init.stride as usize).filter(|_| init.verify) {
            verify(block.get(..len as usize).unwrap_or(block))?;
        }
    }
    slots.lock().map_err(Error::other)?.insert(slot, (init, buffer));
    Ok(())
}

fn register(engine: &EngineHandle) -> Result<()> {
    let slots = Slots::default();
    engine.register(RATE_INIT, async |_, ()| Ok(()))?;
    engine.register(FIRST, async |_, ()| Ok(()))?;
    engine.register(RATE, async |_, (_, RawBytes(bytes))| verify(&bytes))?;
    for rpc in [READ, WRITE] {
        let slots = slots.clone();
        engine.register(rpc, move |call, request| transfer(call, request, slots))?;
    }
    engine.register(BULK_INIT, async move |_, init| prepare(init, &slots))?;
    engine.register(DONE, async |call, ()| Ok(call.engine().shutdown(Duration::from_secs(1))))
}

fn serve(protocol: &str, hostfile: &str, busy: bool) -> Result<()> {
    let builder = Engine::builder().listen(mercury::from_text(protocol)?).configure(|config| {
        config.spin = busy;
        // The largest transfers take minutes.
        config.limits.timeout = Duration::from_secs(3600);
    });
    let engine = builder.build_with(register)?;
    engine.shutdown_on_signals(Duration::from_secs(1))?;
    addr_file::write(hostfile, &mercury::to_text(engine.addr())?.parse()?)?;
    println!("{}", engine.addr());
    engine.closed().wait()
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [protocol, hostfile] => serve(protocol, hostfile, false),
        [protocol, hostfile, "--busy"] => serve(protocol, hostfile, true),
        _ => {
            eprintln!("usage: mercury_perf PROTOCOL HOSTFILE [--busy]");
            return ExitCode::from(2);
        }
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
