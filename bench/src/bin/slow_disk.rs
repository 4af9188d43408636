//! What a device that takes 100 ms for each write adds to another client's small calls.
//! It exits with status 1 if that is 1 ms or more.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use petasos::{Device, DeviceMemory, Engine, Peer, RemoteRead, Rpc};
use petasos_bench::Result;
use petasos_bench::summary::{Misses, heading};

const ECHO: Rpc<u64, u64> = Rpc::new("bench.echo");
const STORE: Rpc<RemoteRead, ()> = Rpc::new("bench.store");

const WRITE_TIME: Duration = Duration::from_millis(100);
/// Each half of a run lasts this long, and the stored bytes need longer.
const RUN_TIME: Duration = Duration::from_secs(1);
const STORED: usize = 8 << 20;
/// Calls begin this far apart, whatever became of the last, so that a pause shows in all that it hits.
const PACE: Duration = Duration::from_millis(1);
const LIMIT: Duration = Duration::from_millis(1);

/// It counts its writes.
#[derive(Clone, Default)]
struct SlowDisk(Arc<AtomicUsize>);

impl DeviceMemory for SlowDisk {
    fn size(&self) -> u64 {
        STORED as u64
    }

    fn copy_to_host(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn copy_from_host(&self, _: u64, _: &[u8]) -> io::Result<()> {
        thread::sleep(WRITE_TIME);
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

fn main() -> Result<ExitCode> {
    let mut misses = Misses::default();
    heading(&["transport", "p99 alone", "p99 beside the disk", "writes meanwhile", "holds"]);
    for listen in ["shm://", "tcp://"] {
        let (server, disk) = (Engine::builder().listen(listen).build()?, SlowDisk::default());
        let writes = disk.0.clone();
        server.register(ECHO, async |_, number| Ok(number))?;
        server.register(STORE, async move |call, from| {
            call.pull(&from, Device::new(disk)).await.map(drop)
        })?;
        let (caller, writer) = (Engine::new()?, Engine::new()?);
        let (peer, data) = (caller.peer(server.addr())?, writer.expose_read(vec![1; STORED])?);
        peer.call(ECHO, &0).wait()?;

        let alone = p99(&peer)?;
        let store = writer.peer(server.addr())?.call(STORE, &data.handle()).start();
        let (beside, writes) = (p99(&peer)?, writes.load(Relaxed));
        store.wait()?;
        let holds = misses.judge(beside < alone + LIMIT && writes > 0, listen);
        println!("| {listen} | {alone:.0?} | {beside:.0?} | {writes} | {holds} |");
    }
    Ok(misses.conclude())
}

/// The time that 99 in 100 calls stay within, from when each was due.
fn p99(peer: &Peer) -> Result<Duration> {
    let (start, mut times) = (Instant::now(), Vec::new());
    for due in (0..).map(|number| start + PACE * number).take_while(|due| *due < start + RUN_TIME) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        peer.call(ECHO, &0).wait()?;
        times.push(due.elapsed());
    }
    times.sort();
    Ok(times[times.len() * 99 / 100])
}
