//! Calls and transfers whose every byte is checked.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use petasos::{EngineHandle, ErrorKind, Peer, Result};

use super::service::{CHECK, ECHO, FILL};
use crate::data::{Random, assert_same, pattern};

/// Has the peer echo `len` bytes.
pub fn echo(peer: &Peer, seed: u64, len: usize) -> Result<()> {
    let bytes = pattern(seed, len).into();
    Ok(assert_same(&peer.call(ECHO, &bytes).wait()?, &bytes, "an echo"))
}

/// Has the peer pull `len` bytes, and then spoils them, which a late read would notice.
pub fn check(engine: &EngineHandle, peer: &Peer, seed: u64, len: usize) -> Result<()> {
    let from = engine.expose_read(pattern(seed, len))?;
    let result = peer.call(CHECK, &(from.handle(), seed)).wait();
    std::hint::black_box(&mut from.reclaim().wait()?).fill(0);
    Ok(result?)
}

/// Has the peer push `len` bytes.
pub fn fill(engine: &EngineHandle, peer: &Peer, seed: u64, len: usize) -> Result<()> {
    let into = engine.expose_write(vec![0; len])?;
    peer.call(FILL, &(into.handle(), seed)).wait()?;
    Ok(assert_same(&into.reclaim().wait()?, &pattern(seed, len), "a push"))
}

/// Does each of the three once.
pub fn exercise(engine: &EngineHandle, peer: &Peer) -> Result<()> {
    echo(peer, 1, 100)?;
    check(engine, peer, 2, 600_001)?;
    fill(engine, peer, 3, 600_001)
}

/// A thread that keeps servers busy.
pub(super) struct Load {
    thread: JoinHandle<()>,
    ending: Arc<AtomicBool>,
    pub tally: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl Load {
    /// Goes round `peers`, and rests for `pause` after each operation.
    pub fn start(engine: EngineHandle, peers: Vec<Peer>, seed: u64, pause: Duration) -> Self {
        let (ending, tally) =
            (Arc::<AtomicBool>::default(), Arc::<Mutex<BTreeMap<_, _>>>::default());
        let (ended, counts, mut random) = (ending.clone(), tally.clone(), Random::new(seed));
        let thread = thread::spawn(move || {
            for peer in peers.iter().cycle().take_while(|_| !ended.load(SeqCst)) {
                let (seed, len) = (random.below(1 << 30), random.below(3 << 20) as usize);
                let outcome = match random.below(5) {
                    0 => echo(peer, seed, len >> random.below(20)),
                    1 | 2 => check(&engine, peer, seed, len),
                    _ => fill(&engine, peer, seed, len),
                };
                *counts.lock().unwrap().entry(name_of(outcome)).or_default() += 1;
                thread::sleep(pause);
            }
        });
        Self { thread, ending, tally }
    }

    pub fn end(self) {
        self.ending.store(true, SeqCst);
        self.thread.join().unwrap();
    }
}

/// The name in a tally of the operations that succeeded.
pub const VERIFIED: &str = "Verified";

/// Panics at an error that no stopped, closing or dead peer explains.
fn name_of(outcome: Result<()>) -> String {
    use ErrorKind::{Cancelled, Disconnected, Quarantined, ShutDown, TimedOut, Unreachable};
    let Err(error) = outcome else { return VERIFIED.into() };
    let explained = [Cancelled, Disconnected, Quarantined, ShutDown, TimedOut, Unreachable];
    assert!(explained.contains(&error.kind()), "{error:?}");
    format!("{:?}", error.kind())
}
