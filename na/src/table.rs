//! A table whose ids carry a generation, so that a stale or forged id finds nothing.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU64;

use slab::Slab;

/// The values of one page. A page is freed with its last value, so a burst leaves little behind.
const PAGE: usize = 1024;

/// The contents of an id. Ids order as their values were inserted.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RawId {
    // One counter serves the whole table. At 64 bits it never wraps.
    pub(crate) generation: NonZeroU64,
    pub(crate) slot: u32,
}

impl fmt::Debug for RawId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.slot, self.generation)
    }
}

/// A newtype around [`RawId`] that names one table's values. `id!` declares one.
pub trait Id: Copy {
    /// The id with these contents.
    fn from_raw(raw: RawId) -> Self;

    /// Its contents.
    fn raw(self) -> RawId;

    /// A small number that no other value in the table has now.
    #[inline]
    fn slot(self) -> u32 {
        self.raw().slot
    }

    /// A number that no other value in the table has ever had.
    #[inline]
    fn generation(self) -> u64 {
        self.raw().generation.get()
    }
}

/// Declares an [`Id`].
#[macro_export]
macro_rules! id {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        $visibility struct $name($crate::table::RawId);

        impl $crate::table::Id for $name {
            #[inline]
            fn from_raw(raw: $crate::table::RawId) -> Self {
                Self(raw)
            }
            #[inline]
            fn raw(self) -> $crate::table::RawId {
                self.0
            }
        }
    };
}
pub use id;

/// Values of type `T`, by ids of type `I`.
#[derive(Debug)]
pub struct Table<I, T> {
    pages: Vec<Slab<(NonZeroU64, T)>>,
    /// The page that takes new values. Those before it are full.
    filling: usize,
    /// The later pages that have room.
    roomy: BTreeSet<usize>,
    len: usize,
    generation: NonZeroU64,
    ids: PhantomData<I>,
}

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        let (pages, roomy) = (vec![Slab::new()], BTreeSet::new());
        Self { pages, filling: 0, roomy, len: 0, generation: NonZeroU64::MIN, ids: PhantomData }
    }
}

/// Without the hint, the compiler takes whatever follows a few lookups for rare, and inlines none of it.
#[inline]
fn missing<T>() -> Option<T> {
    std::hint::cold_path();
    None
}

#[inline]
fn locate(slot: u32) -> (usize, usize) {
    (slot as usize / PAGE, slot as usize % PAGE)
}

impl<I: Id, T> Table<I, T> {
    /// An empty table whose generations are all above `floor`, so that they differ from another's.
    pub fn above(floor: u64) -> Self {
        Self { generation: NonZeroU64::MIN.saturating_add(floor), ..Self::default() }
    }

    /// Adds `value`.
    #[inline]
    pub fn insert(&mut self, value: T) -> I {
        self.insert_with(|_| value).0
    }

    /// Adds a value that is made from its own id.
    #[inline]
    pub fn insert_with(&mut self, make: impl FnOnce(I) -> T) -> (I, &mut T) {
        if self.pages[self.filling].len() == PAGE {
            self.turn_page();
        }
        self.generation = self.generation.saturating_add(1);
        self.len += 1;
        let entry = self.pages[self.filling].vacant_entry();
        let id = Self::id(self.filling, entry.key(), self.generation);
        (id, &mut entry.insert((self.generation, make(id))).1)
    }

    #[cold]
    fn turn_page(&mut self) {
        self.filling = self.roomy.pop_first().unwrap_or(self.pages.len());
        if self.filling == self.pages.len() {
            self.pages.push(Slab::new());
        }
    }

    #[inline]
    fn id(page: usize, index: usize, generation: NonZeroU64) -> I {
        I::from_raw(RawId { slot: (page * PAGE + index) as u32, generation })
    }

    /// The value of `id`, unless it has been removed.
    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        let (page, index) = locate(id.slot());
        match self.pages.get(page).and_then(|page| page.get(index)) {
            Some((found, value)) if *found == id.raw().generation => Some(value),
            _ => missing(),
        }
    }

    /// The same, to change.
    #[inline]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        self.occupant_mut(id.slot()).filter(|(found, _)| found.raw() == id.raw()).map(|it| it.1)
    }

    /// Takes the value of `id` out.
    #[inline]
    pub fn remove(&mut self, id: I) -> Option<T> {
        self.get(id)?;
        let (page, index) = locate(id.slot());
        let (_, value) = self.pages[page].remove(index);
        self.len -= 1;
        if page > 0 || self.filling > 0 {
            self.made_room(page);
        }
        Some(value)
    }

    #[cold]
    fn made_room(&mut self, page: usize) {
        let later = page.max(self.filling);
        if page != self.filling && self.pages[later].len() < PAGE {
            self.roomy.insert(later);
        }
        self.filling = self.filling.min(page);
        if later != self.filling && self.pages[later].is_empty() {
            self.pages[later] = Slab::new();
        }
    }

    /// Whatever is in `slot` now. The caller needs another proof that it is the value meant.
    #[inline]
    pub fn occupant_mut(&mut self, slot: u32) -> Option<(I, &mut T)> {
        let (page, index) = locate(slot);
        match self.pages.get_mut(page).and_then(|page| page.get_mut(index)) {
            Some((generation, value)) => {
                Some((I::from_raw(RawId { slot, generation: *generation }), value))
            }
            None => missing(),
        }
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every value, with its id.
    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.pages.iter().enumerate().flat_map(|(page, values)| {
            values.iter().map(move |(index, (born, value))| (Self::id(page, index, *born), value))
        })
    }

    /// Every id.
    pub fn ids(&self) -> Vec<I> {
        self.iter().map(|(id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    id!(TestId);

    #[test]
    fn stale_id_does_not_reach_the_slots_next_value() {
        let mut table = Table::<TestId, &str>::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(old.slot(), new.slot());
        assert_eq!(table.get(old), None);
        assert_eq!(table.get_mut(old), None);
        assert_eq!(table.remove(old), None);
        assert_eq!(table.get(new), Some(&"new"));
    }

    #[test]
    fn burst_leaves_only_the_first_page_and_those_of_its_survivors() {
        for backwards in [false, true] {
            let mut table = Table::<TestId, usize>::default();
            let mut ids: Vec<_> = (0..20 * PAGE).map(|value| table.insert(value)).collect();
            let survivor = ids.remove(15 * PAGE);
            if backwards {
                ids.reverse();
            }
            assert!(ids.into_iter().all(|id| table.remove(id).is_some()));
            assert_eq!(table.pages.iter().map(Slab::capacity).sum::<usize>(), 2 * PAGE);
            assert_eq!((table.len(), table.get(survivor)), (1, Some(&(15 * PAGE))));

            let slots: BTreeSet<_> = (1..20 * PAGE).map(|it| table.insert(it).slot()).collect();
            assert_eq!((slots.len(), table.pages.len()), (20 * PAGE - 1, 20));
        }
    }
}
