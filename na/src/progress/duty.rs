//! Which thread runs the rounds, and who is told when there is work or the duty is free.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;
use std::time::Duration;

use super::Bell;
use super::descriptor::Descriptor;
use super::spin::Spinner;
use super::waiter::Waiter;
use crate::state::{Batch, State};
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Nobody,
    /// A thread that waits for a result, or that called `progress`.
    Caller,
    Background,
}

/// What the background thread reads without the lock, so that its ticks disturb nobody.
#[derive(Default)]
pub(crate) struct Pulse {
    /// How often the duty has been given up. It is written under the lock.
    pub(super) turns: AtomicU64,
    /// Whether the thread was unparked for a reason. Unparking it orders this.
    pub(super) roused: AtomicBool,
}

pub(crate) struct Duty {
    pub pulse: Arc<Pulse>,
    pub(super) holder: Holder,
    /// Whether a round is running its batch, and will flush afterwards.
    pub in_round: bool,
    /// Who sleeps on the providers' descriptors, and until when.
    pub(super) sleeper: Option<(Arc<Bell>, Time)>,
    /// Whether the providers were armed since the last round.
    pub(super) armed: bool,
    /// Waiting threads that would take the duty.
    pub(super) parked: VecDeque<Arc<Waiter>>,
    pub(super) background: Option<Thread>,
    /// Whether the background thread has stopped looking at the clock, and must be unparked.
    pub(super) dormant: bool,
    /// Whether something waits that will not drive the engine itself.
    pub(super) wanted: bool,
    pub(super) descriptor: Option<Descriptor>,
    pub(super) spinner: Spinner,
    /// An empty batch that keeps its allocations.
    pub(super) spare: Option<Box<Batch>>,
}

impl Duty {
    pub fn new(spin: Duration) -> Self {
        Self {
            pulse: Arc::default(),
            holder: Holder::Nobody,
            in_round: false,
            sleeper: None,
            armed: false,
            parked: VecDeque::new(),
            background: None,
            dormant: false,
            wanted: false,
            descriptor: None,
            spinner: Spinner::new(spin),
            spare: None,
        }
    }

    #[inline]
    pub fn has_sleeper(&self) -> bool {
        self.sleeper.is_some()
    }

    /// Takes the duty for a caller, if it is free or the background thread only sleeps on it.
    #[inline]
    pub(super) fn try_take(&mut self) -> bool {
        match self.holder {
            Holder::Nobody => self.sleeper = None,
            // It must wake: it no longer holds what it armed.
            Holder::Background if let Some((bell, _)) = self.sleeper.take() => bell.ring(),
            _ => return false,
        }
        self.holder = Holder::Caller;
        true
    }

    /// Has the background thread take over now, or as soon as a caller gives up the duty.
    pub fn summon(&mut self) {
        if self.holder != Holder::Background && !std::mem::replace(&mut self.wanted, true) {
            self.offer();
        }
    }

    /// If the duty is free, tells whoever should take it.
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

    pub fn rouse_background(&mut self) {
        self.dormant = false;
        self.pulse.roused.store(true, Relaxed);
        self.background.iter().for_each(Thread::unpark);
    }
}

impl State {
    #[inline]
    pub(super) fn give_up_duty(&mut self) {
        (self.duty.holder, self.duty.sleeper) = (Holder::Nobody, None);
        let turns = &self.duty.pulse.turns;
        turns.store(turns.load(Relaxed) + 1, Relaxed);
        self.duty.offer();
        if self.duty.descriptor.is_some() {
            self.arm_descriptor();
        }
    }

    /// The bell to ring, if what was just done under the lock needs a round before the sleeper's.
    #[inline]
    pub fn sleeper_to_wake(&mut self) -> Option<Arc<Bell>> {
        let until = self.duty.sleeper.as_ref()?.1;
        (self.arm() < until).then(|| self.duty.sleeper.take()).flatten().map(|(bell, _)| bell)
    }
}
