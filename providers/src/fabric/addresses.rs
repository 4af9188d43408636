//! An address vector whose entries last as long as someone uses them.

use std::collections::HashMap;
use std::sync::Arc;

use super::ofi::{Address, AddressVector, Errno};

/// One use of an entry. Give it back with [`Addresses::release`].
pub(super) struct Peer {
    pub address: Address,
    pub name: Arc<[u8]>,
}

pub(super) struct Addresses {
    pub vector: AddressVector,
    entries: HashMap<Arc<[u8]>, (Address, usize)>,
}

impl Addresses {
    pub fn new(vector: AddressVector) -> Self {
        Self { vector, entries: HashMap::new() }
    }

    pub fn acquire(&mut self, name: &[u8]) -> Result<Peer, Errno> {
        let (address, users) = match self.entries.get(name) {
            Some(&entry) => entry,
            None => (self.vector.insert(name)?, 0),
        };
        let name = Arc::<[u8]>::from(name);
        self.entries.insert(name.clone(), (address, users + 1));
        Ok(Peer { address, name })
    }

    /// # Safety
    ///
    /// Nothing that was posted through `peer` is in flight.
    pub unsafe fn release(&mut self, peer: Peer) {
        match self.entries.get_mut(&peer.name) {
            Some((_, users @ 2..)) => *users -= 1,
            Some(_) => {
                self.entries.remove(&peer.name);
                // SAFETY: this was its last user, and the caller's promise held for each.
                unsafe { self.vector.remove(peer.address) };
            }
            None => {}
        }
    }
}
