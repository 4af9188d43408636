//! Which thread runs a reactor's rounds, and who is told when there is work or nobody drives.
//!
//! A thread that waits for a result becomes the driver if there is none, and parks otherwise. The
//! background thread does when nobody has run a round for a millisecond, and gives way to the first
//! thread that waits.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Result};

use super::descriptor::Descriptor;
use super::doorbell::Doorbell;
use super::spin::Spinner;
use super::state::{Batch, State};
use super::waiter::Waiter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Nobody,
    /// A thread that waits for a result, or that called `progress`.
    Caller,
    Background,
}

/// What the background thread reads without the lock, so that its ticks disturb nobody.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Pulse {
    /// How often a driver has stepped down. It is written under the lock.
    pub turns: AtomicU64,
    /// Whether the thread was unparked for a reason. Unparking it orders this.
    pub roused: AtomicBool,
}

pub(crate) struct Driver {
    pub(super) pulse: Arc<Pulse>,
    pub(super) holder: Holder,
    /// Who sleeps on the providers' descriptors, and until when.
    pub(super) sleeper: Option<(Arc<Doorbell>, Time)>,
    /// Whether the providers were armed since the last round.
    pub(super) armed: bool,
    /// Waiting threads that would drive.
    pub(super) parked: VecDeque<Arc<Waiter>>,
    pub(super) background: Option<Thread>,
    /// Whether the background thread has stopped looking at the clock, and must be unparked.
    pub(super) dormant: bool,
    /// Whether something waits that will not drive by itself.
    pub(super) wanted: bool,
    descriptor: Option<Descriptor>,
    pub(super) spinner: Spinner,
    /// The last of the team's copies that it has looked at.
    pub(super) copies_seen: usize,
    /// An empty batch that keeps its allocations.
    pub(super) batch: Option<Box<Batch>>,
}

impl Driver {
    pub(super) fn new(spin: Duration) -> Self {
        let (pulse, sleeper, parked, background, descriptor, batch) = Default::default();
        let (holder, spinner, [armed, dormant, wanted]) =
            (Holder::Nobody, Spinner::new(spin), [false; 3]);
        Self {
            pulse,
            holder,
            sleeper,
            armed,
            parked,
            background,
            dormant,
            wanted,
            descriptor,
            spinner,
            copies_seen: 0,
            batch,
        }
    }

    #[inline]
    pub(super) fn has_sleeper(&self) -> bool {
        self.sleeper.is_some()
    }

    /// Makes a caller the driver, if there is none or the background thread only sleeps.
    #[inline]
    pub(super) fn try_take_over(&mut self) -> bool {
        match self.holder {
            Holder::Nobody if self.sleeper.is_none() => {}
            Holder::Nobody => self.sleeper = None,
            // It must wake: it no longer holds what it armed.
            Holder::Background if let Some((doorbell, _)) = self.sleeper.take() => doorbell.ring(),
            _ => return false,
        }
        self.holder = Holder::Caller;
        true
    }

    #[inline]
    pub(super) fn step_down(&mut self, state: &mut State) {
        self.holder = Holder::Nobody;
        self.pulse.turns.store(self.pulse.turns.load(Relaxed) + 1, Relaxed);
        self.offer();
        if self.descriptor.is_some() {
            self.arm_descriptor(state);
        }
    }

    /// Has the background thread take over now, or as soon as a caller steps down.
    pub fn summon(&mut self) {
        if self.holder != Holder::Background && !std::mem::replace(&mut self.wanted, true) {
            self.offer();
        }
    }

    /// If nobody drives, tells whoever should.
    #[inline]
    pub(super) fn offer(&mut self) {
        if self.holder != Holder::Nobody {
            return;
        }
        if let Some(waiter) = self.parked.front() {
            waiter.nudge();
        } else if self.dormant || self.wanted {
            self.rouse_background();
        }
    }

    pub(super) fn rouse_background(&mut self) {
        self.dormant = false;
        self.pulse.roused.store(true, Relaxed);
        self.background.iter().for_each(Thread::unpark);
    }

    /// The doorbell to ring, if what was just done under the lock needs a round before the sleeper's.
    pub(super) fn sleeper_to_wake(&mut self, state: &mut State) -> Option<Arc<Doorbell>> {
        self.sleeper.take_if(|(_, until)| state.arm() < *until).map(|(doorbell, _)| doorbell)
    }

    /// An error if the program's own event loop drives, so that no background thread may.
    pub(super) fn check_no_descriptor(&self) -> Result<()> {
        if self.descriptor.is_some() { Err(no_descriptor()) } else { Ok(()) }
    }

    /// A copy of the descriptor for that event loop.
    pub(super) fn descriptor(&mut self, simulated: bool, state: &mut State) -> Result<OwnedFd> {
        if self.background.is_some() || simulated {
            return Err(no_descriptor());
        }
        let descriptor = self.descriptor.take().map_or_else(Descriptor::new, Ok)?;
        let copy = self.descriptor.insert(descriptor).duplicate();
        if self.holder == Holder::Nobody {
            state.read_clock();
            self.arm_descriptor(state);
        }
        copy
    }

    /// Makes that event loop the sleeper.
    #[inline(never)]
    fn arm_descriptor(&mut self, state: &mut State) {
        self.armed = true;
        self.sleeper = self.descriptor.as_mut().and_then(|descriptor| descriptor.arm(state));
    }
}

fn no_descriptor() -> Error {
    let text = "an engine has a descriptor only if it is built with background(false)";
    Error::new(ErrorKind::InvalidInput, text)
}
