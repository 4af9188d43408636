//! What wakes an engine that sleeps on a port.
//!
//! A software provider that has no descriptor left for a newcomer keeps its queue ready, and gives
//! no sign of why. So after many false alarms we check for that, and poll by the clock meanwhile.

use std::io;
use std::os::fd::BorrowedFd;

use crate::fabric::ofi::Queue;
use crate::poller::{Interest, Poller};

/// How many sleeps in a row must bring nothing.
const SUSPICIOUS: u32 = 64;

pub(super) struct Alarm {
    poller: Poller,
    /// The sleeps since anything moved, or since the last check.
    pub fruitless: u32,
    is_muted: bool,
}

/// A port's completion queue, and its event queue if it has one.
pub(super) type Queues<'a> = [Option<&'a Queue>; 2];

fn descriptors(queues: Queues<'_>) -> impl Iterator<Item = BorrowedFd<'_>> {
    queues.into_iter().flatten().filter_map(Queue::descriptor)
}

impl Alarm {
    pub fn new(queues: Queues<'_>) -> io::Result<Self> {
        let alarm = Self { poller: Poller::new()?, fruitless: 0, is_muted: false };
        alarm.watch(queues)?;
        Ok(alarm)
    }

    fn watch(&self, queues: Queues<'_>) -> io::Result<()> {
        descriptors(queues).try_for_each(|queue| self.poller.add(queue, 0, Interest::IN))
    }

    /// Before a sleep: whether the queues can end it. If not, it needs a time limit.
    pub fn set(&mut self, queues: Queues<'_>) -> bool {
        self.fruitless += 1;
        if self.is_muted || self.fruitless >= SUSPICIOUS {
            self.fruitless = 0;
            let is_starved = self.descriptor().try_clone_to_owned().is_err();
            self.is_muted = is_starved || self.is_muted && self.watch(queues).is_err();
            if self.is_muted {
                descriptors(queues).for_each(|queue| self.poller.remove(queue));
            }
        }
        !self.is_muted
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.descriptor()
    }
}
