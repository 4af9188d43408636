//! Handing a session's frames to its connection. Control frames are never overtaken.

use std::collections::VecDeque;

use petasos_na::provider::{Full, Rma, TINY_FRAME};
use petasos_na::{Payload, copy};
use zerocopy::{Immutable, IntoBytes};

/// Where a session's output goes: a provider's connection, or in a test a vector.
pub(crate) trait Wire {
    /// As `Provider::send`.
    fn send(&mut self, head: &[u8], body: &[u8]) -> Result<(), Full>;
    /// As `Provider::reserve`.
    fn reserve(&mut self, _len: usize) -> Option<&mut [u8]> {
        None
    }
    /// As `Provider::rma`.
    fn rma(&mut self) -> Option<&mut dyn Rma>;
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Short frames, which never wait for credits.
    control: VecDeque<Payload>,
    /// 0 until the connection is up.
    max_frame: usize,
    /// Whether the wire refused a frame, and has not yet said that there is room.
    full: bool,
    /// Whether the wire took a frame since this was last asked.
    moved: bool,
}

impl Outbox {
    pub fn new(max_frame: usize) -> Self {
        Self { max_frame, ..Self::default() }
    }

    pub fn queued(&self) -> usize {
        self.control.len()
    }

    pub fn is_full(&self) -> bool {
        self.full
    }

    /// Has frames wait, as if the wire were full.
    pub fn hold(&mut self) {
        self.full = true;
    }

    pub fn on_writable(&mut self) {
        self.full = false;
    }

    /// Whether the wire is full, and has taken nothing since this was last asked.
    pub fn is_stuck(&mut self) -> bool {
        !std::mem::take(&mut self.moved) && self.full
    }

    pub fn push(&mut self, frame: Payload) {
        self.control.push_back(frame);
    }

    pub fn append(&mut self, frames: &mut VecDeque<Payload>) {
        if !frames.is_empty() {
            self.control.append(frames);
        }
    }

    /// Whether no frame has to wait.
    #[inline]
    pub fn is_clear(&self) -> bool {
        !self.full && self.control.is_empty()
    }

    /// Sends a frame that fits any wire while it [is clear](Self::is_clear). One that the wire has no
    /// room for after all is queued.
    #[inline]
    pub fn send_short<H: IntoBytes + Immutable>(
        &mut self,
        wire: &mut (impl Wire + ?Sized),
        head: H,
        body: &[u8],
    ) {
        let len = size_of::<H>() + body.len();
        match if len <= TINY_FRAME { wire.reserve(len) } else { None } {
            Some(place) => {
                let (for_head, for_body) = place.split_at_mut(size_of::<H>());
                for_head.copy_from_slice(head.as_bytes());
                copy::short(for_body, body);
                self.moved = true;
            }
            None => self.send_or_keep(wire, head.as_bytes(), body),
        }
    }

    /// The same, with any head.
    #[inline]
    pub fn send_or_keep(&mut self, wire: &mut (impl Wire + ?Sized), head: &[u8], body: &[u8]) {
        match wire.send(head, body) {
            Ok(()) => self.moved = true,
            Err(Full) => self.keep(head, body),
        }
    }

    #[cold]
    fn keep(&mut self, head: &[u8], body: &[u8]) {
        let mut frame = Payload::from_slice(head);
        frame.extend_from_slice(body);
        self.full = true;
        self.push(frame);
    }

    /// Sends `head` with as much of `body` as fits into a frame, and returns how much that was,
    /// unless the frame has to wait.
    #[inline]
    pub fn send(&mut self, wire: &mut impl Wire, head: &[u8], body: &[u8]) -> Option<usize> {
        if !self.is_clear() {
            return None;
        }
        let part = &body[..body.len().min(self.max_frame - head.len())];
        if wire.send(head, part).is_err() {
            self.full = true;
            return None;
        }
        self.moved = true;
        Some(part.len())
    }

    /// Sends what control frames it can, and returns their bytes.
    pub fn pump(&mut self, wire: &mut impl Wire) -> usize {
        let mut sent = 0;
        while let Some(frame) = self.control.front().filter(|_| !self.full && self.max_frame > 0) {
            self.full = wire.send(frame, &[]).is_err();
            if !self.full {
                (sent, self.moved) = (sent + frame.len(), true);
                self.control.pop_front();
            }
        }
        sent
    }

    /// Frees the room that a burst took.
    pub fn shrink(&mut self) {
        self.control.shrink_to(4);
    }
}
