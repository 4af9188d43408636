//! Peers' pools, mapped into this process.
//!
//! A sparse file costs its sender nothing. So all of them together have a budget, which leaves the
//! process most of its address space and of its `vm.max_map_count`.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use petasos_na::provider::{Mapping, Span};

const MAX_MAPPINGS: u64 = 16_384;
const MAX_BYTES: u64 = 16 << 40;
/// A larger pool is not mapped even for a moment.
const MAX_POOL_BYTES: u64 = 1 << 40;

// Not behind a lock, which a forked child could inherit held.
static MAPPINGS: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);

pub(super) struct PeerPool(Mapping);

impl PeerPool {
    /// A pool that cannot be mapped is read through the ring instead.
    pub fn map(file: BorrowedFd<'_>) -> Option<Self> {
        let mapping = Mapping::open(file, false, MAX_POOL_BYTES).ok()?;
        let len = mapping.span().len() as u64;
        BYTES
            .try_update(Relaxed, Relaxed, |all| Some(all + len).filter(|it| *it <= MAX_BYTES))
            .ok()?;
        // From here on its drop gives both back.
        let pool = Self(mapping);
        (MAPPINGS.fetch_add(1, Relaxed) < MAX_MAPPINGS).then_some(pool)
    }

    pub fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for PeerPool {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
        BYTES.fetch_sub(self.span().len() as u64, Relaxed);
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
