//! Messages longer than a frame: cutting them up, and putting them together.

use zerocopy::IntoBytes;

use super::Wire;
use crate::copy;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::{Head, Kind, Payload, violation};
use crate::provider::Full;

/// A message on its way out.
pub(super) struct Outgoing {
    pub slot: u16,
    pub payload: Payload,
    /// `None` until the first frame has left.
    pub sent: Option<usize>,
}

impl Outgoing {
    /// Sends the next frame, which begins with `first` or is of the kind `more`. Returns whether
    /// it was the last.
    pub fn send(&mut self, wire: &mut Wire<'_>, first: &[u8], more: Kind) -> Result<bool, Full> {
        let more = Head::bare(more, self.slot);
        let head = if self.sent.is_none() { first } else { more.as_bytes() };
        let start = self.sent.unwrap_or(0);
        let end = start + wire.send_part(head, &self.payload[start..])?;
        self.sent = Some(end);
        Ok(end == self.payload.len())
    }
}

/// A message on its way in. It takes new memory only as its bytes arrive, whatever length it claims.
pub(super) struct Incoming {
    pub head: Head,
    missing: usize,
    /// The bytes so far, or why they are being discarded.
    pub bytes: Result<Payload>,
}

impl Incoming {
    pub fn new(head: Head) -> Self {
        Self { head, missing: head.len.get() as usize, bytes: Ok(Payload::default()) }
    }

    pub fn held(&self) -> usize {
        self.bytes.as_ref().map_or(0, |bytes| bytes.capacity().min(self.head.len.get() as usize))
    }

    /// Adds a part, and returns whether the message is whole.
    pub fn extend(&mut self, part: &[u8]) -> Result<bool> {
        let missing = self.missing.checked_sub(part.len());
        self.missing = missing.ok_or_else(|| violation("a message is longer than it said"))?;
        if let Ok(bytes) = &mut self.bytes {
            bytes.reuse_for(self.head.len.get() as usize);
            let short = bytes.capacity() - bytes.len() < part.len();
            let growth = part.len() + self.missing.min(3 * (bytes.len() + part.len()));
            if short && bytes.try_reserve_exact(growth).is_err() {
                self.bytes = Err(Error::new(ErrorKind::Exhausted, "out of memory for the message"));
            } else {
                copy::append(bytes, part);
            }
        }
        Ok(self.missing == 0)
    }
}
