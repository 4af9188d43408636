//! The thread that keeps a reactor going while nobody waits on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use petasos_na::{Error, Result};

use super::driver::Holder;
use super::lock::Guarded;
use super::rounds::{Until, drive};
use super::{Reactor, pinning};

/// How long a reactor may go without a driver before the thread takes over.
const STALL: Duration = Duration::from_millis(1);

/// It ends when the engine closes.
#[derive(Debug)]
pub(crate) struct Background(JoinHandle<()>);

impl Background {
    pub fn start(reactor: &Arc<Reactor>) -> Result<Self> {
        reactor.lock()?.driver.check_no_descriptor()?;
        let (shared, builder) =
            (reactor.clone(), thread::Builder::new().name("petasos-progress".into()));
        let thread = builder.spawn(move || {
            shared.cpu.into_iter().for_each(pinning::pin);
            let _ = stand_by(&shared);
        });
        let thread = thread.map_err(|error| Error::from(error).context("cannot start a thread"))?;
        reactor.is_pinned.store(reactor.cpu.is_some(), Relaxed);
        let driver = &mut reactor.lock()?.driver;
        driver.background = Some(thread.thread().clone());
        // It may have been needed before it could be reached.
        driver.rouse_background();
        Ok(Self(thread))
    }

    /// Waits for its end, unless this is that thread.
    pub fn join(self) {
        if self.0.thread().id() != thread::current().id() {
            let _ = self.0.join();
        }
    }
}

fn stand_by(reactor: &Reactor) -> Result<()> {
    let (mut seen, turns) = (u64::MAX, || reactor.pulse.turns.load(Relaxed));
    loop {
        if !reactor.pulse.roused.swap(false, Relaxed) && turns() != seen {
            seen = turns();
            thread::park_timeout(STALL);
            continue;
        }
        let mut locked = reactor.lock()?;
        let (Guarded { state, driver }, stalled) = (&mut *locked, turns() == seen);
        let free =
            !state.life.is_closed() && driver.holder == Holder::Nobody && driver.parked.is_empty();
        if free && (stalled || driver.wanted) {
            (driver.holder, driver.wanted) = (Holder::Background, false);
            drive(reactor, &mut locked, &Until::Relieved);
        }
        let Guarded { state, driver } = &mut *locked;
        if driver.holder == Holder::Background {
            driver.step_down(state);
        }
        if state.life.is_closed() {
            return Ok(());
        }
        // While one caller keeps driving there is nothing to watch, and an idle daemon must not wake
        // a thousand times a second.
        let dormant = stalled && driver.holder == Holder::Caller;
        (driver.dormant, seen) = (dormant, turns());
        drop(locked);
        if dormant { thread::park() } else { thread::park_timeout(STALL) }
    }
}
