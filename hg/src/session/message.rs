//! Messages longer than a frame: cutting them up, and putting them together.

use petasos_bulk::Key;
use petasos_na::frame::{Head, violation};
use petasos_na::{Payload, Result, copy, out_of_memory};
use zerocopy::IntoBytes;

use super::outbox::{Outbox, Wire};
use super::parcels::Shipment;

/// A message on its way out.
pub(super) struct Outgoing {
    pub slot: u16,
    pub payload: Payload,
    /// How much of it has left.
    pub sent: usize,
    /// It has the bytes, if they go as a parcel.
    pub shipment: Option<Box<Shipment>>,
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.shipment.as_ref().map_or(self.payload.len(), |it| it.len)
    }

    /// Whether it is a parcel that the peer knows of.
    pub fn is_shipped(&self) -> bool {
        self.shipment.as_ref().is_some_and(|it| it.is_sent())
    }

    /// Sends the next frame, which begins with `head`. Returns its bytes, or 0 if it has to wait.
    pub fn send(&mut self, head: Head, outbox: &mut Outbox, wire: &mut impl Wire) -> usize {
        let sent = outbox.send(wire, head.as_bytes(), &self.payload[self.sent..]).unwrap_or(0);
        self.sent += sent;
        sent
    }

    pub fn has_left(&self) -> bool {
        self.sent == self.payload.len()
    }
}

/// A message on its way in. It takes new memory only as its bytes arrive, whatever length it claims.
pub(super) struct Incoming {
    pub head: Head,
    missing: usize,
    /// The bytes so far, or why they are being discarded.
    pub bytes: Result<Payload>,
    /// Whether any came since this was last asked.
    pub grew: bool,
    /// Whether its pull has got further, and its sender has yet to hear so.
    pub has_news: bool,
    /// Its key, while it is being pulled as a parcel.
    pub parcel: Option<Key>,
}

impl Incoming {
    pub fn new(head: Head) -> Self {
        let missing = head.len.get() as usize;
        Self {
            head,
            missing,
            bytes: Ok(Payload::default()),
            grew: true,
            has_news: false,
            parcel: None,
        }
    }

    pub fn of_parcel(head: Head, key: Key) -> Self {
        Self { parcel: Some(key), ..Self::new(head) }
    }

    /// Takes in the bytes of its parcel, and returns the key that they had.
    pub fn unpack(&mut self, bytes: Result<Payload>) -> Option<Key> {
        let key = self.parcel.take()?;
        self.missing = 0;
        if self.bytes.is_ok() {
            self.bytes = bytes;
        }
        Some(key)
    }

    pub fn held(&self) -> usize {
        let len = self.head.len.get() as usize;
        // A parcel's buffer lasts until its pull ends, even if its bytes are no longer wanted.
        let arrived = self.bytes.as_ref().map_or(0, |bytes| bytes.capacity().min(len));
        if self.parcel.is_some() { len } else { arrived }
    }

    /// Whether nothing has been added since this was last asked.
    pub fn is_starved(&mut self) -> bool {
        !std::mem::take(&mut self.grew)
    }

    /// Adds a part, and returns whether the message is whole.
    pub fn extend(&mut self, part: &[u8]) -> Result<bool> {
        let (missing, len) = (self.missing.checked_sub(part.len()), self.head.len.get() as usize);
        self.missing = missing
            .filter(|_| self.parcel.is_none())
            .ok_or_else(|| violation("a message is longer than it said"))?;
        self.grew |= !part.is_empty();
        if let Ok(bytes) = &mut self.bytes {
            let bytes = bytes.as_vec_for(len);
            let short = bytes.capacity() - bytes.len() < part.len();
            let growth = part.len() + self.missing.min(3 * (bytes.len() + part.len()));
            if short && bytes.try_reserve_exact(growth).is_err() {
                self.bytes = Err(out_of_memory(len));
            } else {
                copy::append(bytes, part);
            }
        }
        Ok(self.missing == 0)
    }
}
