//! Parcels: the bytes of a long message, which its sender exposes and its receiver pulls.

use std::ops::Range;

use petasos_na::provider::Direction;
use petasos_na::{Payload, Result, out_of_memory};
use zerocopy::FromZeros;

use super::Transfers;
use super::regions::RegionId;
use super::resources::Resources;
use crate::access::{Access, Selection};
use crate::handle::Handle;
use crate::key::{Key, Permission};
use crate::memory::{Memory, MemoryKind, for_reading, for_writing};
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

pub(super) fn memory_of(bytes: Payload) -> Box<Memory> {
    let (mut memory, _) = for_reading(Contents(bytes));
    memory.is_parcel = true;
    memory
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
        let (region, key) = bulk.expose(memory_of(bytes), permission, secret);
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

    /// Pulls the `len` bytes of a parcel, as [`fetch_from`](Self::fetch_from) does.
    pub fn fetch(&mut self, key: Key, len: usize, number: u64, bulk: &mut Resources) -> Result<()> {
        let owner = self.path.map_or(0, |path| path.incarnation);
        let handle = Handle::new(owner, "", key, MemoryKind::Host, Permission::Read);
        self.fetch_from(&handle, 0..len, number, bulk)
    }

    /// Pulls the start of `handle` into this place at the end of a new buffer. Unless this fails, an
    /// [`Event::Fetched`](super::Event::Fetched) with `number` follows.
    pub fn fetch_from(
        &mut self,
        handle: &Handle,
        Range { start, end: len }: Range<usize>,
        number: u64,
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
        let ranges = Some(vec![(0..(len - start) as u64, start as u64)]);
        let (all, mut local) = (Selection { ranges, ..Selection::default() }, for_writing(buffer));
        local.is_parcel = true;
        let access = Access::copy(Direction::Pull, handle, &local, &all)?;
        let id = bulk.fetches.add(path.link, number);
        Ok(self.add(id, access, Some(local), bulk))
    }

    /// Returns the grant of a parcel.
    pub fn end_fetch(&mut self, key: Key) {
        self.machines.requester.borrower.keep(key, false, &mut self.queues);
    }
}
