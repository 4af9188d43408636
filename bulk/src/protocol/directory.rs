//! Where the cores of an engine find the memory that the others have exposed.
//!
//! A region lives at the core that exposed it, its home. When a peer first uses its key at another
//! core, that gets a *mirror*: a region of its own with a view of the same memory. The home gives the
//! memory back only once each mirror has been retired and has returned its [`Lease`].

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::regions::RegionId;
use crate::key::{Key, Permission};
use crate::memory::Memory;

/// The exposures of all cores, as one of them sees them.
#[derive(Clone)]
pub struct Directory {
    core: usize,
    /// For each home, by the number in their keys.
    shelves: Arc<[Shelf]>,
}

#[derive(Default)]
#[repr(align(128))]
struct Shelf(Mutex<BTreeMap<u32, Entry>>);

struct Entry {
    key: Key,
    permission: Permission,
    view: Box<Memory>,
    mirrors: Vec<(usize, RegionId)>,
}

/// Keeps a retired region at its home while a mirror of it is being retired.
#[derive(Debug)]
#[must_use]
pub struct Lease {
    /// The core to return it to.
    pub home: usize,
    pub(super) pin: super::regions::Pin,
    pub(super) mirror: RegionId,
    /// Whether the mirror was lent over a link that ended with no proof that the grant did.
    pub(super) stranded: bool,
}

impl Directory {
    /// One for each of so many cores.
    pub fn for_cores(cores: usize) -> impl Iterator<Item = Self> {
        let shelves: Arc<[_]> = (0..cores).map(|_| Shelf::default()).collect();
        (0..cores).map(move |core| Self { core, shelves: shelves.clone() })
    }

    pub(super) fn core(&self) -> usize {
        self.core
    }

    /// The number for the key of this core's region in `slot`.
    pub(super) fn number(&self, slot: u32) -> u32 {
        slot.wrapping_mul(self.shelves.len() as u32).wrapping_add(self.core as u32)
    }

    /// The slot that a key's number names, if its home is this core.
    pub(super) fn slot(&self, number: u32) -> Option<u32> {
        (self.home(number) == self.core).then_some(number / self.shelves.len() as u32)
    }

    fn home(&self, number: u32) -> usize {
        number as usize % self.shelves.len()
    }

    fn shelf(&self, key: &Key) -> MutexGuard<'_, BTreeMap<u32, Entry>> {
        self.shelves[self.home(key.region.get())].0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn publish(&self, key: Key, permission: Permission, memory: &Memory) {
        // SAFETY: the memory is exposed, so only peers reach it until it is withdrawn, and its home
        // keeps it until each mirror has ended.
        let view = unsafe { memory.mirror() };
        let entry = Entry { key, permission, view, mirrors: Vec::new() };
        self.shelf(&key).insert(key.region.get(), entry);
    }

    /// Has `add` make this core's mirror of what `key` opens, if it opens anything.
    pub(super) fn mirror(
        &self,
        key: Key,
        add: impl FnOnce(Box<Memory>, Key, Permission) -> RegionId,
    ) -> Option<RegionId> {
        let mut shelf = self.shelf(&key);
        let entry = shelf.get_mut(&key.region.get()).filter(|it| key.comes_from(it.key))?;
        // SAFETY: as in `publish`.
        let mirror = add(unsafe { entry.view.mirror() }, entry.key, entry.permission);
        entry.mirrors.push((self.core, mirror));
        Some(mirror)
    }

    /// Lets no core make another mirror, and returns those that were made, each with its core.
    pub(super) fn withdraw(&self, key: Key) -> Vec<(usize, RegionId)> {
        self.shelf(&key).remove(&key.region.get()).map(|entry| entry.mirrors).unwrap_or_default()
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Directory").field("core", &self.core).finish_non_exhaustive()
    }
}
