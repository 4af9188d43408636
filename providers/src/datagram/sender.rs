//! The sending half of a connection: it cuts frames into packets, and repeats those that are lost.
//!
//! Each transmission has a serial, which the peer echoes. So there is never a doubt about which
//! copy of a packet arrived, and a lost retransmission is found as quickly as any other loss.

use std::collections::VecDeque;

use petasos_na::Result;
use petasos_na::provider::{Full, Time};

use super::buffers::Spares;
use super::carrier::Datagram;
use super::congestion::{ACK_DELAY, MAX_TIMEOUTS, RoundTrip, Window, backed_off};
use super::frames::{MIN_START, take};
use super::packet::{Head, Number, Receipt};
use crate::room::reserve;

/// The bytes that may wait for their first transmission before frames are refused.
const MAX_BACKLOG: usize = 256 << 10;

/// A transmission is lost at once when one this many serials later has arrived.
const REORDERING: usize = 3;

/// The most packets handed to the carrier at once.
const BATCH: usize = 64;

/// The peer has not answered for too long.
pub(super) struct Silent;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It waits for its first transmission, or for another.
    Waiting,
    InFlight {
        serial: Number,
        sent: Time,
    },
    Arrived,
}

struct Outgoing {
    payload: Vec<u8>,
    state: State,
}

pub(super) struct Sender {
    max_payload: usize,
    peer_window: usize,
    /// Every packet from the first that is not acknowledged, whose number is `first`.
    queue: VecDeque<Outgoing>,
    first: Number,
    /// How many of `queue` have been transmitted.
    sent: usize,
    /// How many of `queue` are in flight.
    in_flight: usize,
    /// The packets of the transmissions up to `serial`, from the oldest that is still in flight.
    transmissions: VecDeque<Number>,
    /// The packets to repeat.
    lost: VecDeque<Number>,
    /// The latest transmission.
    serial: Number,
    /// The time of the latest transmission or timeout.
    last_sent: Time,
    /// The latest transmission known to have arrived.
    echo: Number,
    timeouts: u32,
    /// Whether a timeout has earned one packet beyond the window.
    probing: bool,
    round_trip: RoundTrip,
    window: Window,
}

impl Sender {
    pub fn new(start: Number, max_payload: usize, peer_window: usize) -> Self {
        Self {
            max_payload,
            peer_window,
            queue: VecDeque::new(),
            first: start.plus(1),
            sent: 0,
            in_flight: 0,
            transmissions: VecDeque::new(),
            lost: VecDeque::new(),
            serial: start,
            last_sent: Time::ZERO,
            echo: start,
            timeouts: 0,
            probing: false,
            round_trip: RoundTrip::default(),
            window: Window::new(),
        }
    }

    pub fn has_room(&self) -> bool {
        (self.queue.len() - self.sent) * self.max_payload < MAX_BACKLOG
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues a frame. It shares the last packet, if that has not left yet. After an error the
    /// stream has a hole.
    pub fn push(&mut self, head: &[u8], body: &[u8], spares: &mut Spares) -> Result<()> {
        let len = ((head.len() + body.len()) as u32).to_le_bytes();
        let shared = self.queue.len() > self.sent
            && self.queue.back().is_some_and(|p| p.payload.len() + MIN_START <= self.max_payload);
        let open = if shared { self.queue.pop_back() } else { None };
        let mut payload = open.map_or_else(|| spares.take(), |packet| packet.payload);
        for mut part in [&len, head, body] {
            while !part.is_empty() {
                if payload.len() == self.max_payload {
                    self.queue.push_back(Outgoing { payload, state: State::Waiting });
                    payload = spares.take();
                }
                let bytes = take(&mut part, self.max_payload - payload.len());
                reserve(&mut payload, bytes.len())?;
                payload.extend_from_slice(bytes);
            }
        }
        Ok(self.queue.push_back(Outgoing { payload, state: State::Waiting }))
    }

    /// Sends what the windows allow, lost packets first. `head` makes the head for a sequence
    /// number and a serial, and `output` returns how many datagrams it took.
    pub fn transmit(
        &mut self,
        now: Time,
        head: impl Fn(Number, Number) -> Head,
        mut output: impl FnMut(&[Datagram<'_>]) -> usize,
    ) -> Result<(), Full> {
        loop {
            let room = self.window.packets().saturating_sub(self.in_flight);
            let fresh = self.sent..self.queue.len().min(self.peer_window);
            let count = room.max(self.probing.into()).min(self.lost.len() + fresh.len()).min(BATCH);
            if count == 0 {
                return Ok(());
            }
            let due = self.lost.iter().copied().chain(fresh.map(|index| self.first.plus(index)));
            let mut heads = [Head::EMPTY; BATCH];
            let mut datagrams = [Datagram::default(); BATCH];
            for (index, (sequence, place)) in due.zip(&mut heads[..count]).enumerate() {
                *place = head(sequence, self.serial.plus(index + 1));
                let body = &self.queue[sequence.since(self.first)].payload;
                datagrams[index] = Datagram { head: place.bytes(), body };
            }
            let taken = output(&datagrams[..count]);
            (0..taken).for_each(|_| self.record_transmission(now));
            if taken < count {
                return Err(Full);
            }
        }
    }

    fn record_transmission(&mut self, now: Time) {
        let sequence = self.lost.pop_front().unwrap_or_else(|| {
            self.sent += 1;
            self.first.plus(self.sent - 1)
        });
        self.serial = self.serial.plus(1);
        self.queue[sequence.since(self.first)].state =
            State::InFlight { serial: self.serial, sent: now };
        self.transmissions.push_back(sequence);
        self.in_flight += 1;
        (self.last_sent, self.probing) = (now, false);
    }

    /// Takes the peer's word on what has arrived, unless that is stale or was never sent.
    pub fn acknowledge(&mut self, receipt: Receipt, held: &[u8], now: Time, spares: &mut Spares) {
        let complete = receipt.next.since(self.first);
        if complete > self.sent || receipt.echo.is_after(self.serial) {
            return;
        }
        if receipt.echo.since(self.echo) <= self.serial.since(self.echo) {
            self.echo = receipt.echo;
        }
        let in_flight = self.in_flight;
        let bits = 0..(self.sent - complete).min(8 * held.len());
        let selected = bits.filter(|bit| held[bit / 8] >> (bit % 8) & 1 == 1);
        for index in (0..complete).chain(selected.map(|bit| complete + bit)) {
            let packet = &mut self.queue[index];
            match std::mem::replace(&mut packet.state, State::Arrived) {
                State::Arrived => continue,
                State::Waiting => {}
                State::InFlight { serial, sent } => {
                    self.in_flight -= 1;
                    if serial == receipt.echo {
                        self.round_trip.measure(now - sent);
                    }
                }
            }
            spares.give(std::mem::take(&mut packet.payload));
            self.timeouts = 0;
        }
        self.queue.drain(..complete);
        (self.first, self.sent) = (receipt.next, self.sent - complete);
        self.lost.retain(|sequence| {
            self.queue.get(sequence.since(self.first)).is_some_and(|p| p.state == State::Waiting)
        });
        let arrived = in_flight - self.in_flight;
        self.detect_losses(now);
        self.window.grow(arrived, in_flight);
    }

    /// The serial and the time of the oldest transmission on record, if that is still in flight.
    fn oldest(&self) -> Option<(Number, Time)> {
        let packet = self.queue.get(self.transmissions.front()?.since(self.first))?;
        match packet.state {
            State::InFlight { serial, sent } => Some((serial, sent)),
            State::Waiting | State::Arrived => None,
        }
    }

    /// Drops the record of transmissions that have arrived or are lost, from the oldest on.
    fn detect_losses(&mut self, now: Time) {
        while !self.transmissions.is_empty() {
            let Some((serial, sent)) = self.oldest() else {
                self.transmissions.pop_front();
                continue;
            };
            let is_lost = self.echo.is_after(serial)
                && (self.echo.since(serial) >= REORDERING
                    || now >= sent + self.round_trip.patience());
            if !is_lost {
                return self.window.settle(serial);
            }
            self.window.shrink(serial, self.serial);
            self.repeat_oldest();
        }
        self.window.settle(self.serial.plus(1));
    }

    fn repeat_oldest(&mut self) {
        if let Some(sequence) = self.transmissions.pop_front() {
            self.queue[sequence.since(self.first)].state = State::Waiting;
            self.in_flight -= 1;
            self.lost.push_back(sequence);
        }
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Time {
        match self.oldest() {
            None => Time::NEVER,
            Some((serial, sent)) if self.echo.is_after(serial) => sent + self.round_trip.patience(),
            Some(_) => {
                let mut timeout = self.round_trip.timeout();
                if self.in_flight == 1 {
                    timeout += ACK_DELAY;
                }
                self.last_sent + backed_off(timeout, self.timeouts)
            }
        }
    }

    pub fn expire(&mut self, now: Time) -> Result<(), Silent> {
        if now < self.deadline() {
            return Ok(());
        }
        // Silence is more often a busy peer than a loss, so it costs one packet and no window. The
        // answer to that packet shows what else is missing.
        if self.oldest().is_some_and(|(serial, _)| !self.echo.is_after(serial)) {
            self.timeouts += 1;
            (self.last_sent, self.probing) = (now, true);
            self.repeat_oldest();
        }
        self.detect_losses(now);
        if self.timeouts > MAX_TIMEOUTS { Err(Silent) } else { Ok(()) }
    }

    /// Frees the queues that a burst has left large, if they are empty.
    pub fn trim(&mut self) {
        if self.is_drained() && self.queue.capacity() > 4 {
            (self.queue, self.transmissions, self.lost) = Default::default();
        }
    }
}
