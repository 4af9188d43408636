//! Small read-only data, carried inside the request that has its handle.
//!
//! A copy must never stand in for memory that has since been reclaimed. So it is attached only to a
//! request, only while the memory is exposed, and serves only the call that it arrived with.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use petasos_na::engine::Parent;

/// The most that one request carries, however many handles it has.
const REQUEST_BUDGET: usize = 64 << 10;

thread_local! {
    /// What the request that is being encoded may still carry.
    static BUDGET: Cell<usize> = const { Cell::new(0) };
}

/// Runs `encode`, which encodes a request's arguments.
#[inline]
pub fn carrying_inline<R>(encode: impl FnOnce() -> R) -> R {
    struct Restore(usize);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            BUDGET.set(self.0);
        }
    }
    let _restore = Restore(BUDGET.replace(REQUEST_BUDGET));
    encode()
}

#[derive(Clone, Default)]
pub(crate) enum Inline {
    #[default]
    None,
    /// At the owner: a copy of the whole exposure, which lives as long as that does.
    Offered(Weak<[u8]>),
    /// In a handler: the bytes from this offset of the exposure, and the call that brought them.
    Carried(Arc<[u8]>, u64, Parent),
}

impl Inline {
    /// Adds these bytes of the exposure to an encoded handle, if they are to be carried.
    pub fn attach(&self, offset: u64, len: u64, mut add: impl FnMut(&[u8])) {
        if let Self::Offered(copy) = self
            && let Some(budget) = BUDGET.get().checked_sub(len as usize)
            && let Some(copy) = copy.upgrade()
        {
            BUDGET.set(budget);
            copy.get(offset as usize..(offset + len) as usize).into_iter().for_each(&mut add);
        }
    }

    /// For `bytes` that came after a handle.
    pub fn received(bytes: &[u8], offset: u64) -> Self {
        let call = Parent::current().filter(|_| !bytes.is_empty());
        call.map_or(Self::None, |call| Self::Carried(bytes.into(), offset, call))
    }

    /// The carried bytes and their offset, if they came with `call`.
    pub fn carried(&self, call: Option<Parent>) -> Option<(&[u8], u64)> {
        match self {
            Self::Carried(bytes, offset, parent) if Some(*parent) == call => Some((bytes, *offset)),
            _ => None,
        }
    }
}
