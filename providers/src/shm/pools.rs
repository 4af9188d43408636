//! Peers' pools, mapped into this process.
//!
//! A sparse file costs its sender nothing. So all of them together have a budget, which leaves the
//! process most of its address space and of its `vm.max_map_count`.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use petasos_na::provider::{Mapping, Span};

const MAX_MAPPINGS: usize = 16_384;
const MAX_BYTES: u64 = 16 << 40;
/// A larger pool is not mapped even for a moment.
const MAX_POOL_BYTES: u64 = 1 << 40;

/// The mappings and their bytes.
fn used() -> MutexGuard<'static, (usize, u64)> {
    static USED: Mutex<(usize, u64)> = Mutex::new((0, 0));
    USED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct PeerPool(Mapping);

impl PeerPool {
    /// A pool that cannot be mapped is read through the ring instead.
    pub fn map(file: BorrowedFd<'_>) -> Option<Self> {
        let (count, bytes) = &mut *used();
        let room = (MAX_BYTES - *bytes).min(MAX_POOL_BYTES);
        let mapping = Mapping::open(file, false, room).ok().filter(|_| *count < MAX_MAPPINGS)?;
        *count += 1;
        *bytes += mapping.span().len() as u64;
        Some(Self(mapping))
    }

    pub fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for PeerPool {
    fn drop(&mut self) {
        let (count, bytes) = &mut *used();
        *count -= 1;
        *bytes -= self.span().len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn sparse_files_cannot_fill_the_address_space() {
        let map = |len| {
            let file = memfd_create("sparse", MemfdFlags::ALLOW_SEALING).unwrap();
            ftruncate(&file, len).unwrap();
            fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
            PeerPool::map(file.as_fd())
        };
        assert!(map(MAX_POOL_BYTES + 1).is_none());
        // This leaves room for the tests that run beside this one.
        let len = MAX_POOL_BYTES - (1 << 30);
        let pools: Vec<_> = (0..32).filter_map(|_| map(len)).collect();
        assert_eq!(pools.len(), 16);
        drop(pools);
        assert!(map(len).is_some());
    }
}
