//! An address vector whose entries last as long as someone uses them, or on request longer.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::ofi::{Address, AddressVector, Errno};

/// One use of an entry. Give it back with [`Addresses::release`].
pub(super) struct Peer {
    pub address: Address,
    pub name: Arc<[u8]>,
}

#[derive(Clone, Copy)]
enum Use {
    By(usize),
    /// Its place in [`Addresses::idle`].
    Idle(u64),
}

pub(super) struct Addresses {
    pub vector: AddressVector,
    entries: HashMap<Arc<[u8]>, (Address, Use)>,
    /// The entries that nobody uses, oldest first.
    idle: BTreeMap<u64, Arc<[u8]>>,
    max_idle: usize,
}

impl Addresses {
    pub fn new(vector: AddressVector, max_idle: usize) -> Self {
        Self { vector, entries: HashMap::new(), idle: BTreeMap::new(), max_idle }
    }

    pub fn acquire(&mut self, name: &[u8]) -> Result<Peer, Errno> {
        let (address, users) = match self.entries.get(name) {
            Some(&(address, Use::By(users))) => (address, users),
            Some(&(address, Use::Idle(place))) => {
                self.idle.remove(&place);
                (address, 0)
            }
            None => (self.vector.insert(name)?, 0),
        };
        let name = Arc::<[u8]>::from(name);
        self.entries.insert(name.clone(), (address, Use::By(users + 1)));
        Ok(Peer { address, name })
    }

    /// # Safety
    ///
    /// Nothing that was posted through `peer` is in flight.
    pub unsafe fn release(&mut self, peer: Peer) {
        match self.entries.get_mut(&peer.name) {
            Some((_, Use::By(users @ 2..))) => *users -= 1,
            Some((_, last)) => {
                let place = self.idle.last_key_value().map_or(0, |(newest, _)| newest + 1);
                *last = Use::Idle(place);
                self.idle.insert(place, peer.name);
            }
            None => {}
        }
        if self.idle.len() > self.max_idle
            && let Some((_, oldest)) = self.idle.pop_first()
            && let Some((address, _)) = self.entries.remove(&oldest)
        {
            // SAFETY: it has no user, and the caller's promise held for each that it had.
            unsafe { self.vector.remove(address) };
        }
    }
}
