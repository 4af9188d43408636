//! The copy loops for x86-64, and the processors on which each was measured to gain.

use std::arch::x86_64::{
    __m128i, __m256i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};
use std::ops::Range;

use super::Reader;

const PAGE: usize = 4096;
pub const LINE: usize = 64;
/// What [`through_registers`] holds at a time.
pub const BLOCK: usize = size_of::<[__m256i; 8]>();
/// How far ahead of the copy it asks for lines.
const AHEAD: usize = 1024;

/// Whether this is one of AMD's processors with AVX2.
#[inline]
pub fn is_zen() -> bool {
    // Only AMD has SSE4a.
    is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx2")
}

/// How a copy that is not short is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// By glibc, which uses `rep movsb`.
    Plain,
    /// On Zen that instruction is up to twenty times slower if the target lies a few bytes after the
    /// source, counted within a page. Adding a header to a buffer, or taking one off, often comes to
    /// just that.
    InVectors,
    /// Zen's cores come in groups with a cache each, and one group is slow to fetch what another has
    /// written. On Zen 3 this makes a call of 64 KiB half as fast again between groups, and a quarter
    /// slower within one. A server has many groups.
    PastTheCache,
}

impl Way {
    /// `distance` is from the source to the target.
    #[inline]
    pub(super) fn choose(is_zen: bool, distance: usize, len: usize, reader: Reader) -> Self {
        match is_zen {
            true if reader == Reader::AnotherCore && len >= PAGE => Self::PastTheCache,
            true if !distance.is_multiple_of(size_of::<__m256i>()) => Self::InVectors,
            _ => Self::Plain,
        }
    }

    /// # Safety
    ///
    /// As for [`super::raw`], and for `InVectors` the processor has AVX2.
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Plain => from.copy_to_nonoverlapping(to, len),
                Self::InVectors => in_vectors(from, to, len),
                Self::PastTheCache => past_the_cache(from, to, len),
            }
        }
    }
}

/// Copies line by line, forwards. glibc's own loop would run backwards at the slowest distances, and
/// short runs of that hide the stream from the prefetcher.
///
/// # Safety
///
/// As for [`super::raw`], and the processor has AVX2.
#[target_feature(enable = "avx2")]
#[inline(never)]
unsafe fn in_vectors(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the ends and the lines make up the caller's copy.
    unsafe {
        for at in copy_ends(from, to, len).step_by(LINE) {
            from.add(at).copy_to_nonoverlapping(to.add(at), LINE);
        }
    }
}

/// Loads each block, and stores it if `check` then holds. Returns whether it always did.
/// To `prefetch` makes up for `rep movsb`, which cannot stop to check. A shorter copy tends to find its
/// bytes in the core's own cache.
///
/// # Safety
///
/// As for [`in_vectors`], and `len` is a multiple of [`BLOCK`].
#[target_feature(enable = "avx2")]
pub unsafe fn through_registers(
    from: *const u8,
    to: *mut u8,
    len: usize,
    prefetch: bool,
    check: impl Fn() -> bool,
) -> bool {
    // SAFETY: the blocks make up the caller's copy. A prefetch may name any address.
    unsafe {
        for at in (0..len).step_by(BLOCK) {
            for line in (0..BLOCK).step_by(LINE).filter(|_| prefetch) {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + line + AHEAD).cast());
                _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(at + line + AHEAD).cast());
            }
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            let block: [_; 8] = std::array::from_fn(|index| from.add(index).read_unaligned());
            if !check() {
                return false;
            }
            (0..8).for_each(|index| to.add(index).write_unaligned(block[index]));
        }
    }
    true
}

/// Writes whole lines with non-temporal stores.
///
/// # Safety
///
/// As for [`super::raw`].
#[inline(never)]
unsafe fn past_the_cache(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the ends and the lines make up the caller's copy, and the lines' target is aligned.
    // The fence orders their stores before whatever publishes them.
    unsafe {
        for at in copy_ends(from, to, len).step_by(size_of::<__m128i>()) {
            _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
        }
        _mm_sfence();
    }
}

/// Copies what lies before and after the target's whole cache lines, and returns their offsets.
#[inline]
unsafe fn copy_ends(from: *const u8, to: *mut u8, len: usize) -> Range<usize> {
    let start = (to.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - start) % LINE;
    // SAFETY: both are parts of the caller's copy.
    unsafe {
        from.copy_to_nonoverlapping(to, start);
        from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
    }
    start..end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_zen_leaves_glibc_and_only_where_that_pays() {
        for (distance, len, reader, way) in [
            (PAGE, 1 << 20, Reader::Any, Way::Plain),
            (PAGE + 32, 1 << 20, Reader::Any, Way::Plain),
            (PAGE + 8, 1 << 20, Reader::Any, Way::InVectors),
            (8usize.wrapping_neg(), 1 << 20, Reader::Any, Way::InVectors),
            (PAGE, PAGE - 1, Reader::AnotherCore, Way::Plain),
            (PAGE + 8, PAGE - 1, Reader::AnotherCore, Way::InVectors),
            (PAGE, PAGE, Reader::AnotherCore, Way::PastTheCache),
            (PAGE + 8, PAGE, Reader::AnotherCore, Way::PastTheCache),
        ] {
            assert_eq!(Way::choose(true, distance, len, reader), way);
            assert_eq!(Way::choose(false, distance, len, reader), Way::Plain);
        }
    }

    #[test]
    #[cfg_attr(miri, ignore = "its processor is not the host's")]
    fn the_kernel_agrees_on_the_processor() {
        let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let is_amd = facts.contains("AuthenticAMD") || facts.contains("HygonGenuine");
        assert_eq!(is_zen(), is_amd && facts.contains(" avx2"));
    }

    #[test]
    fn loops_are_exact_at_every_alignment() {
        let mut ways = vec![Way::Plain, Way::PastTheCache];
        ways.extend(is_x86_feature_detected!("avx2").then_some(Way::InVectors));
        for len in [0, 1, 63, 64, 65, PAGE + 1] {
            let source: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            for (start, way) in (0..LINE).flat_map(|at| ways.iter().map(move |it| (at, it))) {
                let mut target = vec![255; start + len + 1];
                // SAFETY: both have `len` bytes, and the processor can run the loop.
                unsafe { way.copy(source.as_ptr(), target[start..].as_mut_ptr(), len) };
                assert_eq!(target, [&vec![255; start], &source[..], &[255]].concat());
            }
        }
    }
}
