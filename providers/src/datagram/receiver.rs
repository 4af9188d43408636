//! The receiving half of a connection: it puts packets in order, and says what has arrived.

use std::collections::VecDeque;

use petasos_na::Result;
use petasos_na::provider::Time;

use super::buffers::{Buffers, Spares};
use super::congestion::ACK_DELAY;
use super::packet::{Number, Receipt};

/// The widest window, in packets.
pub(super) const MAX_WINDOW: usize = 1024;

pub(super) struct Receiver {
    window: usize,
    /// The first packet that is lacking.
    next: Number,
    /// The packets from `next` up to the latest that came early. Empty unless there is a gap.
    early: VecDeque<Option<Vec<u8>>>,
    /// The highest serial seen.
    latest: Number,
    /// The highest serial seen while there was no gap, which is all that a packet without a bitmap
    /// can vouch for.
    latest_without_gap: Number,
    /// When an acknowledgement has to leave by itself.
    ack_due: Time,
}

impl Receiver {
    pub fn new(start: Number, window: usize) -> Self {
        Self {
            window,
            next: start.plus(1),
            early: VecDeque::new(),
            latest: start,
            latest_without_gap: start,
            ack_due: Time::NEVER,
        }
    }

    /// Takes a data packet, and delivers each payload whose turn has come.
    pub fn receive(
        &mut self,
        (sequence, serial): (Number, Number),
        payload: &[u8],
        now: Time,
        buffers: &mut Buffers,
        mut deliver: impl FnMut(&[u8], &mut Spares) -> Result<()>,
    ) -> Result<()> {
        let ahead = sequence.since(self.next);
        // Only a lone packet in its turn can wait: anything else may be holding up the sender.
        let can_wait = ahead == 0 && self.early.is_empty() && self.ack_due == Time::NEVER;
        self.ack_due = if can_wait { now + ACK_DELAY } else { Time::ZERO };
        if ahead == 0 {
            deliver(payload, &mut buffers.frames)?;
            self.advance();
            while let Some(held) = self.early.front_mut().and_then(Option::take) {
                let delivered = deliver(&held, &mut buffers.frames);
                buffers.release(held);
                delivered?;
                self.advance();
            }
        } else if ahead < self.window
            && self.early.get(ahead).is_none_or(Option::is_none)
            && let Some(held) = buffers.hold(payload)
        {
            self.early.resize(self.early.len().max(ahead + 1), None);
            self.early[ahead] = Some(held);
        }
        if serial.is_after(self.latest) {
            self.latest = serial;
        }
        if self.early.is_empty() {
            self.latest_without_gap = self.latest;
        }
        Ok(())
    }

    fn advance(&mut self) {
        self.next = self.next.plus(1);
        if self.early.pop_front().is_some() && self.early.is_empty() {
            self.early = VecDeque::new();
        }
    }

    pub fn ack_due(&self) -> Time {
        self.ack_due
    }

    /// The receipt for a data packet to carry.
    pub fn receipt(&self) -> Receipt {
        Receipt { next: self.next, echo: self.latest_without_gap }
    }

    /// A data packet has left with the [`receipt`](Self::receipt).
    pub fn receipt_sent(&mut self) {
        if self.early.is_empty() {
            self.ack_sent();
        }
    }

    /// The contents of an acknowledgement. `bitmap` is zeroed.
    pub fn ack<'a>(&self, bitmap: &'a mut [u8; MAX_WINDOW / 8]) -> (Receipt, &'a [u8]) {
        for (index, held) in self.early.iter().enumerate() {
            bitmap[index / 8] |= u8::from(held.is_some()) << (index % 8);
        }
        (Receipt { next: self.next, echo: self.latest }, &bitmap[..self.early.len().div_ceil(8)])
    }

    pub fn ack_sent(&mut self) {
        self.ack_due = Time::NEVER;
    }

    pub fn discard(self, buffers: &mut Buffers) {
        self.early.into_iter().flatten().for_each(|held| buffers.release(held));
    }
}
