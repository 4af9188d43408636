//! Counting allocations. Bytes hide a small leak behind a pool that has grown; blocks do not.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

static LIVE: AtomicU64 = AtomicU64::new(0);

/// The system's allocator, with a count of the blocks that are out.
#[derive(Debug)]
pub struct Counting;

pub(super) fn live() -> u64 {
    LIVE.load(Relaxed)
}

fn count(block: *mut u8) -> *mut u8 {
    LIVE.fetch_add(u64::from(!block.is_null()), Relaxed);
    block
}

// SAFETY: each method passes its arguments and its caller's promise on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        count(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        count(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
