//! A slab whose ids carry a generation, so that a stale or forged id finds nothing.

use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU64;

use slab::Slab;

/// The contents of an id: a slot, and the generation of the value in it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RawId {
    pub(crate) slot: u32,
    // One counter serves the whole table. At 64 bits it never wraps.
    pub(crate) generation: NonZeroU64,
}

impl fmt::Debug for RawId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.slot, self.generation)
    }
}

/// A newtype around [`RawId`] that names one table's values.
pub(crate) trait Id: Copy {
    fn from_raw(raw: RawId) -> Self;
    fn raw(self) -> RawId;
}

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
pub(crate) use id;

pub(crate) struct Table<I, T> {
    slots: Slab<(NonZeroU64, T)>,
    generation: NonZeroU64,
    ids: PhantomData<I>,
}

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self { slots: Slab::new(), generation: NonZeroU64::MIN, ids: PhantomData }
    }
}

/// Without the hint, the compiler takes whatever follows a few lookups for rare, and inlines none of it.
#[inline(always)]
fn missing<T>() -> Option<T> {
    std::hint::cold_path();
    None
}

impl<I: Id, T> Table<I, T> {
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> I {
        self.generation = self.generation.saturating_add(1);
        let slot = self.slots.insert((self.generation, value));
        Self::id(slot, self.generation)
    }

    #[inline]
    fn id(slot: usize, generation: NonZeroU64) -> I {
        I::from_raw(RawId { slot: slot as u32, generation })
    }

    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        match self.slots.get(id.raw().slot as usize) {
            Some((found, value)) if *found == id.raw().generation => Some(value),
            _ => missing(),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, id: I) -> Option<&mut T> {
        match self.slots.get_mut(id.raw().slot as usize) {
            Some((found, value)) if *found == id.raw().generation => Some(value),
            _ => missing(),
        }
    }

    #[inline]
    pub fn remove(&mut self, id: I) -> Option<T> {
        self.remove_if(id, |_| true)
    }

    #[inline]
    pub fn remove_if(&mut self, id: I, condition: impl FnOnce(&T) -> bool) -> Option<T> {
        self.get(id).filter(|value| condition(value))?;
        Some(self.slots.remove(id.raw().slot as usize).1)
    }

    /// Whatever is in `slot` now. The caller needs another proof that it is the value meant.
    pub fn occupant(&self, slot: u32) -> Option<(I, &T)> {
        let (generation, value) = self.slots.get(slot as usize)?;
        Some((Self::id(slot as usize, *generation), value))
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.slots.iter().map(|(slot, (generation, value))| (Self::id(slot, *generation), value))
    }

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
        assert_eq!(old.raw().slot, new.raw().slot);
        assert_eq!(table.get(old), None);
        assert_eq!(table.get_mut(old), None);
        assert_eq!(table.remove(old), None);
        assert_eq!(table.get(new), Some(&"new"));
    }
}
