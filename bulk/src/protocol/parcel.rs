//! Parcels: the bytes of a long message, which its sender exposes and its receiver pulls.

use petasos_na::provider::Direction;
use petasos_na::{Payload, Result, out_of_memory};
use zerocopy::FromZeros;

use super::Transfers;
use super::regions::RegionId;
use super::resources::Resources;
use crate::access::{Access, Selection};
use crate::handle::Handle;
use crate::key::{Key, Permission};
use crate::memory::{MemoryKind, for_reading, for_writing};
use crate::offers::{Offer, Offers};

/// A message that is exposed until [`end`](Self::end).
#[derive(Debug)]
#[must_use]
pub struct Parcel {
    region: RegionId,
    /// What its receiver pulls it with.
    pub key: Key,
}

struct Contents(Payload);

impl AsRef<[u8]> for Contents {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Parcel {
    /// Exposes `bytes` with this random secret, and puts them first among `offers`.
    pub fn new(
        bytes: Payload,
        secret: [u8; 16],
        offers: &mut Offers,
        bulk: &mut Resources,
    ) -> Self {
        let permission = Permission::Read;
        let (mut memory, _) = for_reading(Contents(bytes));
        memory.is_parcel = true;
        let (region, key) = bulk.expose(memory, permission, secret);
        offers.put_first(Offer { key, offset: 0, len: key.len.get(), permission });
        Self { region, key }
    }

    /// Frees it, once nothing touches it.
    pub fn end(self, bulk: &mut Resources) {
        bulk.retire(self.region, None);
    }
}

impl Transfers {
    /// Keeps the grant that has just come for a parcel, whatever becomes of its call, until
    /// [`end_fetch`](Self::end_fetch).
    pub fn await_fetch(&mut self, key: Key) {
        self.machines.requester.borrower.keep(key, true, &mut self.queues);
    }

    /// Pulls the `len` bytes of a parcel. Unless this fails, an [`Event::Fetched`](super::Event::Fetched)
    /// follows, and no other of its sort may be fetched before that.
    pub fn fetch(
        &mut self,
        key: Key,
        len: usize,
        is_reply: bool,
        bulk: &mut Resources,
    ) -> Result<()> {
        let Some(path) = self.path else { return Ok(()) };
        let mut buffer = std::mem::take(Payload::default().as_vec_for(len));
        if buffer.capacity() >= len {
            buffer.resize(len, 0);
        } else {
            // Its pages are not touched until the bytes come.
            buffer = u8::new_vec_zeroed(len).map_err(|_| out_of_memory(len))?;
        }
        let handle = Handle::new(path.incarnation, "", key, MemoryKind::Host, Permission::Read);
        let all = Selection { ranges: Some(vec![(0..len as u64, 0)]), ..Selection::default() };
        let mut local = for_writing(buffer);
        local.is_parcel = true;
        let access = Access::copy(Direction::Pull, &handle, &local, &all)?;
        let id = bulk.fetches.add(path.link, is_reply);
        Ok(self.add(id, access, Some(local), bulk))
    }

    /// Returns the grant of a parcel.
    pub fn end_fetch(&mut self, key: Key) {
        self.machines.requester.borrower.keep(key, false, &mut self.queues);
    }
}
