//! The memory that the two ends of a connection share: a ring and a table of grants each way.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use petasos_na::copy;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::{Mapping, PLACED_HEAD};
use rustix::mm::{Advice, madvise};

use super::ring::{Control, Memory, SLOT_WORDS, Word};

const SLOTS: usize = 256;
const BYTES: usize = 96 << 10;
pub(super) const MAX_GRANTS: usize = 128;
const SIZE: usize = 2 * (size_of::<Words>() + BYTES);

/// Words that change together, apart from all others: processors fetch cache lines in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

/// One direction. Its ring of bytes follows.
#[repr(C)]
struct Words {
    consumed: Apart<[AtomicU64; 2]>,
    reader_asleep: Apart<AtomicU64>,
    writer_asleep: Apart<AtomicU64>,
    /// 1 once the reader has found that it may not read the writer's heap.
    heap_denied: Apart<AtomicU64>,
    /// The key of each of the writer's grants, or 0.
    grants: [AtomicU64; MAX_GRANTS],
    slots: [[AtomicU64; SLOT_WORDS]; SLOTS],
}

/// One direction of a mapped segment.
pub(crate) struct Half {
    /// Keeps `start` valid.
    _mapping: Arc<Mapping>,
    start: *mut u8,
}

// SAFETY: it points into a mapping that it keeps alive, and that belongs to no thread.
unsafe impl Send for Half {}

/// Makes a segment. The dialer writes to its first half.
pub(crate) fn create() -> io::Result<([Half; 2], ParentOnly)> {
    let (mapping, file) = Mapping::create("petasos-link", SIZE)?;
    Ok((halves(mapping)?, file))
}

/// Maps a peer's segment.
pub(crate) fn open(file: BorrowedFd<'_>) -> io::Result<[Half; 2]> {
    halves(Mapping::open(file, true, SIZE as u64)?)
}

fn halves(mapping: Mapping) -> io::Result<[Half; 2]> {
    let (span, mapping) = (mapping.span(), Arc::new(mapping));
    if span.len() != SIZE {
        return Err(io::Error::other("the shared memory has the wrong size"));
    }
    let half =
        |offset| Half { _mapping: mapping.clone(), start: span.as_ptr().wrapping_add(offset) };
    Ok([0, SIZE / 2].map(half))
}

impl Half {
    #[inline]
    fn words(&self) -> &Words {
        // SAFETY: `start` is aligned, with half of `SIZE` mapped behind it. Any bytes are valid
        // atomics, and atomics may change at any time.
        unsafe { &*self.start.cast() }
    }

    fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= BYTES && len <= BYTES - offset, "the ring wraps its own positions");
        self.start.wrapping_add(size_of::<Words>() + offset)
    }

    /// Gives the whole pages of the ring of bytes back to the kernel, for both sides. They then read as zeros.
    pub(super) fn free_bytes(&self) {
        let (start, page) = (self.bytes(0, BYTES), rustix::param::page_size());
        let skipped = start.align_offset(page).min(BYTES);
        let (start, len) = (start.wrapping_add(skipped).cast(), (BYTES - skipped) / page * page);
        // SAFETY: they are mapped, and no reference to them ever exists. A failure only keeps them.
        let _ = unsafe { madvise(start, len, Advice::LinuxRemove) };
    }

    /// The word that holds `key` for as long as that grant lasts.
    pub(super) fn grant(&self, key: u64) -> &AtomicU64 {
        &self.words().grants[key as usize % MAX_GRANTS]
    }

    pub(super) fn heap_denied(&self) -> &AtomicU64 {
        &self.words().heap_denied.0
    }
}

impl Memory for Half {
    type Word = AtomicU64;
    const SLOTS: u64 = SLOTS as u64;
    const BYTES: u64 = BYTES as u64;
    const MAX_FRAME: usize = (16 << 10) + PLACED_HEAD;

    #[inline]
    fn control(&self, word: Control) -> &AtomicU64 {
        match word {
            Control::ConsumedSlots => &self.words().consumed.0[0],
            Control::ConsumedBytes => &self.words().consumed.0[1],
            Control::ReaderAsleep => &self.words().reader_asleep.0,
            Control::WriterAsleep => &self.words().writer_asleep.0,
        }
    }

    #[inline]
    fn slot(&self, index: usize) -> &[AtomicU64; SLOT_WORDS] {
        &self.words().slots[index]
    }

    #[inline]
    fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: `bytes` checks the range, and no reference to those bytes ever exists. A peer
        // that breaks the protocol can only change what it reads itself.
        unsafe { copy::for_another_core(from.as_ptr(), self.bytes(offset, from.len()), from.len()) }
    }

    #[inline]
    fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: as above. A peer that writes meanwhile can only garble this private copy, which
        // is validated afterwards.
        unsafe { copy::raw(self.bytes(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }
}

/// Unlike a load, this does not hold up the instructions after it. It is empty but on x86-64.
macro_rules! prefetch {
    ($word:ident, $x86_64:literal) => {
        // SAFETY: a prefetch changes nothing, and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!($x86_64, in(reg) $word.as_ptr(), options(nostack, preserves_flags, readonly));
        }
    };
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline]
    fn fence(order: Ordering) {
        fence(order);
    }

    #[inline]
    fn expect_load(&self) {
        prefetch!(self, "prefetcht0 [{}]");
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(self.load(Ordering::Relaxed));
    }

    #[inline]
    fn expect_store(&self) {
        prefetch!(self, "prefetchw [{}]");
    }
}
