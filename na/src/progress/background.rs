//! The thread that keeps an engine going while nobody waits on it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::driver::Until;
use super::duty::Holder;
use crate::engine::Node;
use crate::error::{Error, Result};
use crate::state::Life;

/// How long the round counter may stand still before the thread takes over.
const STALL: Duration = Duration::from_millis(1);

impl Node {
    /// Starts the background thread. It ends when the engine closes.
    pub fn start_background(self: &Arc<Self>) -> Result<JoinHandle<()>> {
        let node = self.clone();
        let builder = thread::Builder::new().name("petasos-progress".into());
        let thread = builder.spawn(move || _ = node.stand_by());
        let thread = thread.map_err(|error| Error::from(error).context("cannot start a thread"))?;
        self.lock()?.duty.background = Some(thread.thread().clone());
        Ok(thread)
    }

    fn stand_by(&self) -> Result<()> {
        let mut seen = 0;
        loop {
            let mut state = self.lock()?;
            let stalled = state.rounds == seen;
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
            // While a caller sleeps on the duty there is nothing to watch, and an idle daemon
            // must not wake a thousand times a second.
            let dormant = stalled && state.duty.sleeper.is_some();
            (state.duty.dormant, seen) = (dormant, state.rounds);
            drop(state);
            if dormant { thread::park() } else { thread::park_timeout(STALL) }
        }
    }
}
