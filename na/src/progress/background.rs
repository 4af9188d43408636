//! The thread that keeps an engine going while nobody waits on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::descriptor::no_descriptor;
use super::driver::Until;
use super::duty::Holder;
use crate::engine::Node;
use crate::error::{Error, Result};
use crate::state::Life;

/// How long the duty may lie unused before the thread takes over.
const STALL: Duration = Duration::from_millis(1);

impl Node {
    /// Starts the background thread. It ends when the engine closes.
    pub fn start_background(self: &Arc<Self>) -> Result<JoinHandle<()>> {
        if self.lock()?.duty.descriptor.is_some() {
            return Err(no_descriptor());
        }
        let node = self.clone();
        let builder = thread::Builder::new().name("petasos-progress".into());
        let thread = builder.spawn(move || _ = node.stand_by());
        let thread = thread.map_err(|error| Error::from(error).context("cannot start a thread"))?;
        let mut state = self.lock()?;
        state.duty.background = Some(thread.thread().clone());
        // It may have been needed before it could be reached.
        state.duty.rouse_background();
        Ok(thread)
    }

    fn stand_by(&self) -> Result<()> {
        let (mut seen, turns) = (u64::MAX, || self.pulse.turns.load(Relaxed));
        loop {
            if !self.pulse.roused.swap(false, Relaxed) && turns() != seen {
                seen = turns();
                thread::park_timeout(STALL);
                continue;
            }
            let mut state = self.lock()?;
            let stalled = turns() == seen;
            if state.life != Life::Closed
                && state.duty.holder == Holder::Nobody
                && state.duty.parked.is_empty()
                && (stalled || state.duty.wanted)
            {
                (state.duty.holder, state.duty.wanted) = (Holder::Background, false);
                self.drive(&mut state, Until::Relieved);
                if state.duty.holder == Holder::Background {
                    state.give_up_duty();
                }
            }
            if state.life == Life::Closed {
                return Ok(());
            }
            // While one caller keeps the duty there is nothing to watch, and an idle daemon
            // must not wake a thousand times a second.
            let dormant = stalled && state.duty.holder == Holder::Caller;
            (state.duty.dormant, seen) = (dormant, turns());
            drop(state);
            if dormant { thread::park() } else { thread::park_timeout(STALL) }
        }
    }
}
