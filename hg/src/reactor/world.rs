//! A virtual clock, and the engines that run on it.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use petasos_na::provider::Time;

use super::state::Clock;
use super::waiter::Waiter;
use super::{Reactor, wait};
use crate::mutex::lock;

/// The longest real sleep while only another thread can bring work.
const REAL_PAUSE: Duration = Duration::from_micros(200);

/// Engines without threads or real time. A wait on any of them runs all of them in turn, and when
/// none has work the clock jumps to the next timer. With one waiting thread, a seed fixes the run.
pub(crate) struct World {
    nanos: Arc<AtomicU64>,
    holds: AtomicUsize,
    members: Mutex<(blake3::OutputReader, Vec<Weak<Reactor>>)>,
    /// Held during a step.
    turn: Mutex<()>,
}

/// Keeps a virtual clock from running faster than the real one, while a real thread works.
#[derive(Debug)]
pub(crate) struct Hold(Arc<World>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, SeqCst);
    }
}

impl World {
    /// A world whose engines draw their incarnations and keys from `seed`.
    pub fn new(seed: u64) -> Arc<Self> {
        let random = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
        let (members, turn) = (Mutex::new((random, Vec::new())), Mutex::new(()));
        // The clock starts after `Time::ZERO`, which stands for "at once".
        Arc::new(Self { nanos: Arc::new(1_000_000_000.into()), holds: 0.into(), members, turn })
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.clock().now()
    }

    pub(super) fn clock(&self) -> Clock {
        Clock::Virtual(self.nanos.clone())
    }

    /// See [`Hold`].
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.holds.fetch_add(1, SeqCst);
        Hold(self.clone())
    }

    pub(crate) fn seed(&self) -> [u8; 32] {
        let mut seed = [0; 32];
        lock(&self.members).0.fill(&mut seed);
        seed
    }

    pub(crate) fn join(&self, reactor: &Arc<Reactor>) {
        let members = &mut lock(&self.members).1;
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(reactor));
    }

    /// Runs a round on each engine, and moves the clock if that changed nothing.
    pub(super) fn step(&self, waiter: &Waiter) {
        let turn = lock(&self.turn);
        // Read first: work that a thread posts before it drops its hold is then seen below.
        let held = self.holds.load(SeqCst) > 0;
        let members: Vec<_> = lock(&self.members).1.iter().filter_map(Weak::upgrade).collect();
        let moved = members
            .iter()
            .filter(|reactor| wait::progress(reactor, Duration::ZERO) == Ok(true))
            .count();
        if moved > 0 || waiter.is_woken() {
            return;
        }
        let open = members.iter().filter_map(|reactor| reactor.lock().ok());
        let due = open.filter(|locked| !locked.state.life.is_closed()).map(|mut locked| {
            locked.driver.armed = true;
            locked.state.arm()
        });
        let (due, now) = (due.min().unwrap_or(Time::NEVER), self.now());
        let mut wait = due - now;
        if held || due == Time::NEVER {
            drop(turn);
            wait = wait.min(REAL_PAUSE);
            waiter.park(Some(wait));
        }
        self.nanos.fetch_max((now + wait).nanos_since(Time::ZERO), SeqCst);
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("now", &self.now()).finish_non_exhaustive()
    }
}
