//! The copy loops for x86-64, and the processors on which each was measured to gain.

use std::arch::x86_64::{
    __m128i, __m256i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};
use std::ops::Range;

pub const PAGE: usize = 4096;
pub const LINE: usize = 64;
/// What [`through_registers`] holds at a time.
pub const BLOCK: usize = size_of::<[__m256i; 8]>();
/// How far ahead of the copy [`prefetching`] asks for lines.
const AHEAD: usize = 1024;

#[inline]
pub fn is_amd() -> bool {
    // Only AMD has SSE4a.
    is_x86_feature_detected!("sse4a")
}

/// Whether this copy is one for [`in_vectors`], and the processor can run that.
#[inline]
pub fn is_skewed(from: *const u8, to: *mut u8, len: usize) -> bool {
    len > super::SHORT
        && !to.addr().wrapping_sub(from.addr()).is_multiple_of(size_of::<__m256i>())
        && is_amd()
        && is_x86_feature_detected!("avx2")
}

/// Whether a long copy is one for [`prefetching`], and the processor can run that.
#[inline]
pub fn is_skylake() -> bool {
    // Skylake's server cores, up to Cooper Lake, are the ones with the first and not the second.
    is_x86_feature_detected!("avx512bw")
        && !is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx2")
}

/// Copies line by line, forwards. glibc's own loop would run backwards at the slowest distances, and
/// short runs of that hide the stream from the prefetcher.
///
/// # Safety
///
/// As for [`super::raw`], and the processor has AVX2.
#[target_feature(enable = "avx2")]
#[inline(never)]
pub unsafe fn in_vectors(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the ends and the lines make up the caller's copy.
    unsafe {
        for at in copy_ends(from, to, len).step_by(LINE) {
            from.add(at).copy_to_nonoverlapping(to.add(at), LINE);
        }
    }
}

/// The same, and asks for both sides' lines ahead: the hardware's prefetcher stops at every page.
///
/// # Safety
///
/// As for [`in_vectors`].
#[target_feature(enable = "avx2")]
#[inline(never)]
pub unsafe fn prefetching(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the ends and the lines make up the caller's copy. A prefetch may name any address.
    unsafe {
        for at in copy_ends(from, to, len).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + AHEAD).cast());
            _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(at + AHEAD).cast());
            from.add(at).copy_to_nonoverlapping(to.add(at), LINE);
        }
    }
}

/// Loads each block, and stores it if `check` then holds. Returns whether it always did.
/// To `prefetch` pays on Zen 3 too, where it makes up for `rep movsb`, which cannot stop to check.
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
pub unsafe fn past_the_cache(from: *const u8, to: *mut u8, len: usize) {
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
    fn loops_are_exact_at_every_alignment() {
        let mut loops: Vec<unsafe fn(_, _, _)> = vec![past_the_cache];
        if is_x86_feature_detected!("avx2") {
            loops.push(in_vectors);
            loops.push(prefetching);
        }
        for len in [0, 1, 63, 64, 65, PAGE + 1] {
            let source: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            for (start, copy) in (0..LINE).flat_map(|at| loops.iter().map(move |it| (at, it))) {
                let mut target = vec![255; start + len + 1];
                // SAFETY: both have `len` bytes, and the processor can run the loop.
                unsafe { copy(source.as_ptr(), target[start..].as_mut_ptr(), len) };
                assert_eq!(target, [&vec![255; start], &source[..], &[255]].concat());
            }
        }
    }
}
