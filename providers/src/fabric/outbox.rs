//! The sending half of a connection: packing frames into messages, and the window of those in flight.

use std::collections::VecDeque;

use super::buffers::{Buffer, Pool};
use super::wire::Kind;

/// The most sends of one connection that await their completion.
pub(super) const WINDOW: usize = 32;
/// The most messages in a row without a completion. Providers queue those without bound, so they
/// have to count towards the window somehow.
const MAX_SILENT: u8 = 15;

pub(super) struct Message {
    pub kind: Kind,
    pub buffer: Buffer,
}

pub(super) struct Outbox {
    /// The messages not yet posted. Frames are added to the last.
    pub queue: VecDeque<Message>,
    /// The longest message that the peer takes.
    pub limit: usize,
    /// The number of the next message that has one.
    pub sequence: u32,
    /// How many messages went without a completion since the last that had one.
    pub silent: u8,
    /// Whether each send from the oldest unfinished one on has finished.
    window: VecDeque<bool>,
    /// How many sends have left the window.
    retired: u32,
    /// How many buffers those in flight hold.
    in_flight: usize,
}

impl Outbox {
    pub fn new(limit: usize) -> Self {
        let (queue, window) = (VecDeque::new(), VecDeque::new());
        Self { queue, limit, sequence: 0, silent: 0, window, retired: 0, in_flight: 0 }
    }

    /// How many buffers it holds.
    #[inline]
    pub fn held(&self) -> usize {
        self.queue.len() + self.in_flight
    }

    /// How many more buffers `len` more bytes of stream need, if each begins with `lead` bytes.
    #[inline]
    pub fn needs(&self, len: usize, lead: usize) -> usize {
        let last = self.queue.back().filter(|last| last.kind == Kind::Data);
        let room = last.map_or(0, |last| self.limit.saturating_sub(last.buffer.len()));
        if len <= room { 0 } else { (len - room).div_ceil(self.limit - lead) }
    }

    /// Begins a message with `lead`, in a buffer that the pool has to spare.
    #[inline]
    pub fn begin(&mut self, kind: Kind, lead: &[u8], pool: &mut Pool) -> Option<&mut Buffer> {
        let mut buffer = pool.take()?;
        buffer.append(lead, self.limit);
        Some(&mut self.queue.push_back_mut(Message { kind, buffer }).buffer)
    }

    /// Adds to the stream. The pool has as many spare buffers as [`needs`](Self::needs) said.
    #[inline]
    pub fn write(&mut self, mut bytes: &[u8], lead: &[u8], pool: &mut Pool) {
        let limit = self.limit;
        if let Some(Message { kind: Kind::Data, buffer }) = self.queue.back_mut() {
            bytes = buffer.append(bytes, limit);
        }
        while !bytes.is_empty()
            && let Some(buffer) = self.begin(Kind::Data, lead, pool)
        {
            bytes = buffer.append(bytes, limit);
        }
    }

    pub fn discard(&mut self, pool: &mut Pool) {
        self.queue.drain(..).for_each(|message| pool.give(message.buffer));
    }

    /// How many sends the window holds.
    #[inline]
    pub fn awaited(&self) -> usize {
        self.window.len()
    }

    #[inline]
    pub fn may_be_silent(&self) -> bool {
        self.silent < MAX_SILENT
    }

    /// What the next send with a completion will be known by.
    #[inline]
    pub fn next_place(&self) -> u32 {
        self.retired.wrapping_add(self.window.len() as u32)
    }

    #[inline]
    pub fn posted(&mut self, holds_buffer: bool) {
        self.window.push_back(false);
        self.in_flight += usize::from(holds_buffer);
        self.silent = 0;
    }

    /// The window moves only past the oldest, which bounds what the peer has to hold out of order.
    #[inline]
    pub fn completed(&mut self, place: u32, held_buffer: bool) {
        self.in_flight -= usize::from(held_buffer);
        if let Some(is_done) = self.window.get_mut(place.wrapping_sub(self.retired) as usize) {
            *is_done = true;
        }
        while self.window.pop_front_if(|is_done| *is_done).is_some() {
            self.retired = self.retired.wrapping_add(1);
        }
    }
}
