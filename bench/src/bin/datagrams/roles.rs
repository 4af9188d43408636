//! The processes that the benchmark runs inside its namespaces. Each prints one line.

use std::collections::VecDeque;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use petasos::{Engine, Peer};
use petasos_bench::Result;
use petasos_bench::process::status_bytes;
use petasos_bench::service::{NOTHING, PULL, connect, latency};

pub const TRANSFER_BYTES: usize = 1 << 20;
const TRANSFERS_IN_FLIGHT: usize = 2;

/// Has the server pull from each of `senders` engines at once, and prints the MiB/s of each.
pub fn send(addr: &str, senders: usize, period: Duration) -> Result<()> {
    let connected = Barrier::new(senders);
    let rates: Result<Vec<_>> = std::thread::scope(|scope| {
        let sender = || {
            let client = connect(addr);
            connected.wait();
            let (engine, server) = client?;
            Ok(bandwidth(&engine, &server, period)?.to_string())
        };
        let threads: Vec<_> = (0..senders).map(|_| scope.spawn(sender)).collect();
        threads.into_iter().map(|thread| thread.join().map_err(|_| "a sender panicked")?).collect()
    });
    println!("{}", rates?.join(" "));
    Ok(())
}

/// Counts only the transfers that end within `period`, while every other sender is busy too.
fn bandwidth(engine: &Engine, server: &Peer, period: Duration) -> Result<f64> {
    let data = engine.expose_read(vec![1_u8; TRANSFER_BYTES])?;
    let pull = || server.call(PULL, &data.handle()).start();
    let end = Instant::now() + period;
    let mut pending: VecDeque<_> = (0..TRANSFERS_IN_FLIGHT).map(|_| pull()).collect();
    let mut bytes = 0;
    while let Some(oldest) = pending.pop_front() {
        oldest.wait()?;
        if Instant::now() < end {
            bytes += TRANSFER_BYTES;
            pending.push_back(pull());
        }
    }
    Ok(bytes as f64 / f64::from(1 << 20) / period.as_secs_f64())
}

/// Leaves `peers` idle connections at a server on a wildcard address. Prints the bytes that each
/// costs it, and a call's median microseconds without them and with them.
pub fn idle(port: &str, pid: u32, peers: u32) -> Result<()> {
    let (_engine, server) = connect(&format!("udp://127.0.0.1:{port}"))?;
    let (alone, before) = (latency(&server)?, status_bytes(pid, "VmRSS")?);
    // Each loopback address is another peer to this engine, so one socket makes all connections.
    let crowd = Engine::new()?;
    let call_once = |index: u32| {
        let peer = crowd.peer(format!("udp://127.1.{}.{}:{port}", index / 250, index % 250 + 1))?;
        peer.call(NOTHING, &()).wait()?;
        Ok(peer)
    };
    let _idle = (0..peers).map(call_once).collect::<Result<Vec<_>>>()?;
    let (crowded, after) = (latency(&server)?, status_bytes(pid, "VmRSS")?);
    println!("{} {alone} {crowded}", (after - before) / f64::from(peers));
    Ok(())
}
