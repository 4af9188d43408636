//! The handles that a request carries, noted as it is encoded, so that grants can go with it.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use crate::inline::carrying_inline;
use crate::key::{Key, Permission};

/// The most grants that go with one request. They fit any transport's frame.
pub(crate) const MAX_OFFERS: usize = 48;

thread_local! {
    /// Those of the request that is being encoded, if one is. It is `None` when a thread ends.
    static NOTED: Cell<ManuallyDrop<Option<Offers>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

/// What one handle opens, unless its memory has been reclaimed or is another engine's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub key: Key,
    pub offset: u64,
    pub len: u64,
    pub permission: Permission,
}

/// The exposures whose handles a request carries, and which can be granted with it. Every call
/// carries this, so it is one word.
#[derive(Clone, Debug, Default)]
pub struct Offers(Option<Box<SmallVec<[Offer; 1]>>>);

#[inline]
fn replace(offers: Option<Offers>) -> Option<Offers> {
    ManuallyDrop::into_inner(NOTED.replace(ManuallyDrop::new(offers)))
}

impl Offers {
    /// Runs `encode` as [`carrying_inline`] does, and notes the handles that it writes.
    #[inline]
    pub fn collect<R>(encode: impl FnOnce() -> R) -> (R, Self) {
        /// After a panic, one request's handles must not be left for the next.
        struct Restore(Option<Offers>);
        impl Drop for Restore {
            fn drop(&mut self) {
                replace(self.0.take());
            }
        }
        let outer = Restore(replace(Some(Self(None))));
        let result = carrying_inline(encode);
        (result, replace(ManuallyDrop::new(outer).0.take()).unwrap_or_default())
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn put_first(&mut self, offer: Offer) {
        self.0.get_or_insert_default().insert(0, offer);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Offer> {
        self.0.iter().flat_map(|list| list.iter())
    }

    /// Notes a handle, if a request is being encoded.
    pub(crate) fn note(offer: Offer) {
        let Some(Self(list)) = replace(None) else { return };
        let mut list = list.unwrap_or_default();
        if list.len() < MAX_OFFERS {
            list.push(offer);
        }
        replace(Some(Self(Some(list))));
    }
}
