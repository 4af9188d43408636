//! A table whose ids carry a generation, so that a stale or forged id finds nothing.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU64;

/// The values of one page. Pages that a burst added are freed again as they empty.
pub const PAGE: usize = 1024;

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
    /// It takes new values while it has room. Most tables never need another.
    first: Page<T>,
    later: LaterPages<T>,
    generation: NonZeroU64,
    ids: PhantomData<I>,
}

#[derive(Debug)]
struct Page<T> {
    entries: Vec<Entry<T>>,
    /// The index of the next entry to use. It is their number if all are in use.
    vacant: usize,
    len: usize,
}

#[derive(Debug)]
struct Entry<T> {
    /// The generation of its value; or without one, what `vacant` is after it.
    tag: u64,
    value: Option<T>,
}

#[derive(Debug)]
struct LaterPages<T> {
    pages: Vec<Page<T>>,
    /// Those that are not full.
    roomy: BTreeSet<usize>,
    /// The last to have emptied. It is freed when the next does.
    emptied: usize,
    len: usize,
}

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        let later = LaterPages { pages: Vec::new(), roomy: BTreeSet::new(), emptied: 0, len: 0 };
        Self { first: Page::new(), later, generation: NonZeroU64::MIN, ids: PhantomData }
    }
}

impl<T> Page<T> {
    fn new() -> Self {
        Self { entries: Vec::new(), vacant: 0, len: 0 }
    }

    #[inline]
    fn claim(&mut self) -> (usize, &mut Entry<T>) {
        let (index, entry) = (self.vacant, &mut self.entries[self.vacant]);
        (self.vacant, self.len) = (entry.tag as usize, self.len + 1);
        (index, entry)
    }

    /// The same, adding an entry if there is none to use.
    fn claim_or_add(&mut self) -> (usize, &mut Entry<T>) {
        if self.vacant == self.entries.len() {
            self.entries.push(Entry { tag: self.vacant as u64 + 1, value: None });
        }
        self.claim()
    }

    #[inline]
    fn release(&mut self, index: usize) -> &mut Option<T> {
        let entry = &mut self.entries[index];
        (entry.tag, self.vacant, self.len) = (self.vacant as u64, index, self.len - 1);
        &mut entry.value
    }
}

impl<T> LaterPages<T> {
    /// The page and index of a slot. The first page's slots have none here.
    fn locate(slot: usize) -> (usize, usize) {
        ((slot / PAGE).wrapping_sub(1), slot % PAGE)
    }

    #[cold]
    fn entry(&self, slot: usize) -> Option<&Entry<T>> {
        let (page, index) = Self::locate(slot);
        self.pages.get(page)?.entries.get(index)
    }

    #[cold]
    fn entry_mut(&mut self, slot: usize) -> Option<&mut Entry<T>> {
        let (page, index) = Self::locate(slot);
        self.pages.get_mut(page)?.entries.get_mut(index)
    }

    fn claim(&mut self) -> (usize, &mut Entry<T>) {
        if self.roomy.is_empty() {
            self.roomy.insert(self.pages.len());
            self.pages.push(Page::new());
        }
        let page = self.roomy.first().copied().unwrap_or_default();
        if self.pages[page].len + 1 == PAGE {
            self.roomy.remove(&page);
        }
        self.len += 1;
        let (index, entry) = self.pages[page].claim_or_add();
        ((page + 1) * PAGE + index, entry)
    }

    #[cold]
    fn release(&mut self, slot: usize) -> &mut Option<T> {
        let (page, index) = Self::locate(slot);
        if self.pages[page].len == PAGE {
            self.roomy.insert(page);
        } else if self.pages[page].len == 1 {
            let earlier = &mut self.pages[std::mem::replace(&mut self.emptied, page)];
            if earlier.len == 0 {
                *earlier = Page::new();
            }
        }
        self.len -= 1;
        self.pages[page].release(index)
    }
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
        let generation = self.generation.saturating_add(1);
        self.generation = generation;
        let (slot, entry) = if self.first.vacant < self.first.entries.len() {
            self.first.claim()
        } else {
            self.grow()
        };
        let id = I::from_raw(RawId { slot: slot as u32, generation });
        entry.tag = generation.get();
        // A vacant entry has nothing to drop, which the compiler cannot see.
        std::mem::forget(entry.value.replace(make(id)));
        (id, entry.value.as_mut().expect("it was just put there"))
    }

    #[cold]
    fn grow(&mut self) -> (usize, &mut Entry<T>) {
        if self.first.len < PAGE { self.first.claim_or_add() } else { self.later.claim() }
    }

    /// The value of `id`, unless it has been removed.
    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        let slot = id.slot() as usize;
        let entry = self.first.entries.get(slot).or_else(|| self.later.entry(slot))?;
        if entry.tag == id.generation() { entry.value.as_ref() } else { missing() }
    }

    #[inline]
    fn entry_mut(&mut self, slot: u32) -> Option<&mut Entry<T>> {
        self.first.entries.get_mut(slot as usize).or_else(|| self.later.entry_mut(slot as usize))
    }

    /// The same, to change.
    #[inline]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        let entry = self.entry_mut(id.slot())?;
        if entry.tag == id.generation() { entry.value.as_mut() } else { missing() }
    }

    /// Takes the value of `id` out.
    #[inline]
    pub fn remove(&mut self, id: I) -> Option<T> {
        self.get(id)?;
        self.release(id).take()
    }

    /// Removes the value of `id`, which must be there, and returns what `salvage` takes out of it. The
    /// rest is neither moved nor dropped.
    #[inline]
    pub fn salvage<R>(&mut self, id: I, salvage: impl FnOnce(&mut T) -> R) -> R {
        debug_assert!(self.get(id).is_some());
        let value = self.release(id);
        let salvaged = salvage(value.as_mut().expect("it is there"));
        std::mem::forget(value.take());
        salvaged
    }

    #[inline]
    fn release(&mut self, id: I) -> &mut Option<T> {
        let slot = id.slot() as usize;
        let first = slot < self.first.entries.len();
        if first { self.first.release(slot) } else { self.later.release(slot) }
    }

    /// Whatever is in `slot` now. The caller needs another proof that it is the value meant.
    #[inline]
    pub fn occupant_mut(&mut self, slot: u32) -> Option<(I, &mut T)> {
        let Entry { tag, value: Some(value) } = self.entry_mut(slot)? else { return missing() };
        Some((Self::id(slot as usize, *tag), value))
    }

    #[inline]
    fn id(slot: usize, tag: u64) -> I {
        I::from_raw(RawId {
            slot: slot as u32,
            generation: NonZeroU64::new(tag).unwrap_or(NonZeroU64::MIN),
        })
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.first.len + self.later.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value, with its id.
    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        let pages = std::iter::once(&self.first).chain(&self.later.pages).enumerate();
        let entries = pages.flat_map(|(page, it)| (page * PAGE..).zip(&it.entries));
        entries.filter_map(|(slot, entry)| Some((Self::id(slot, entry.tag), entry.value.as_ref()?)))
    }

    /// Every id.
    pub fn ids(&self) -> Vec<I> {
        self.iter().map(|(id, _)| id).collect()
    }
}

/// Without the hint, the compiler takes whatever follows a few lookups for rare, and inlines none of it.
#[inline]
fn missing<T>() -> Option<T> {
    std::hint::cold_path();
    None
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
    fn burst_leaves_only_one_spare_page_and_those_of_its_survivors() {
        for backwards in [false, true] {
            let mut table = Table::<TestId, usize>::default();
            let mut ids: Vec<_> = (0..20 * PAGE).map(|value| table.insert(value)).collect();
            let survivor = ids.remove(15 * PAGE);
            if backwards {
                ids.reverse();
            }
            assert!(ids.into_iter().all(|id| table.remove(id).is_some()));
            let kept = table.later.pages.iter().map(|page| page.entries.capacity());
            assert_eq!(kept.sum::<usize>(), 2 * PAGE);
            assert_eq!((table.len(), table.get(survivor)), (1, Some(&(15 * PAGE))));

            let slots: BTreeSet<_> = (1..20 * PAGE).map(|it| table.insert(it).slot()).collect();
            assert_eq!((slots.len(), table.later.pages.len()), (20 * PAGE - 1, 19));
        }
    }
}
