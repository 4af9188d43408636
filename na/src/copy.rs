//! Copying bytes without meeting `memcpy`'s worst cases, both of which are on AMD processors.

const PAGE: usize = 4096;
const SLOW_DISTANCES: std::ops::Range<usize> = 1..32;
/// glibc copies this much in vector registers.
const STEP: usize = 2048;

/// As [`std::ptr::copy_nonoverlapping`].
///
/// `rep movsb` is up to twenty times slower if its target lies a few bytes after its source, counted
/// within a page. Adding a header to a buffer, or taking one off, often comes to just that. glibc
/// uses the instruction only for long copies, so those then go in steps.
///
/// # Safety
///
/// As for that function.
#[inline(always)]
pub unsafe fn raw(from: *const u8, to: *mut u8, len: usize) {
    #[cold]
    unsafe fn in_steps(from: *const u8, to: *mut u8, len: usize) {
        for at in (0..len).step_by(STEP) {
            // SAFETY: this is a part of the caller's copy.
            unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), STEP.min(len - at)) };
        }
    }
    let distance = to.addr().wrapping_sub(from.addr()) % PAGE;
    // SAFETY: the caller's promise.
    unsafe {
        if cfg!(target_arch = "x86_64") && len > STEP && SLOW_DISTANCES.contains(&distance) {
            in_steps(from, to, len);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}

/// The same, into memory that only another core will read.
///
/// AMD's cores come in groups with a cache each, and one group fetches what another has written at a
/// quarter of the speed of main memory. So there a copy of a page or more goes past the cache. For
/// less, that costs two cores of one group more than it saves the others.
///
/// # Safety
///
/// As for [`raw`].
#[inline(always)]
pub unsafe fn for_another_core(from: *const u8, to: *mut u8, len: usize) {
    // Only AMD has SSE4a.
    #[cfg(target_arch = "x86_64")]
    if len >= PAGE && is_x86_feature_detected!("sse4a") {
        // SAFETY: the caller's promise.
        return unsafe { past_the_cache(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { raw(from, to, len) }
}

/// Writes whole cache lines with non-temporal stores, and what lies around them as usual.
#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn past_the_cache(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    let start = (to.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - start) % LINE;
    // SAFETY: the three parts make up the caller's copy, and the middle one's target is aligned.
    // The fence orders its stores before whatever publishes them.
    unsafe {
        from.copy_to_nonoverlapping(to, start);
        for at in (start..end).step_by(size_of::<__m128i>()) {
            _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
        }
        from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
        _mm_sfence();
    }
}

/// Copies `bytes` to the start of `target`, which must be long enough.
#[inline]
pub fn fill(target: &mut [u8], bytes: &[u8]) {
    let target = &mut target[..bytes.len()];
    // SAFETY: two slices of that length, which cannot overlap.
    unsafe { raw(bytes.as_ptr(), target.as_mut_ptr(), bytes.len()) }
}

/// As [`Vec::extend_from_slice`].
#[inline(always)]
pub fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.reserve(bytes.len());
    let len = buffer.len();
    // SAFETY: there is room for the bytes, and the new length covers just them.
    unsafe {
        raw(bytes.as_ptr(), buffer.as_mut_ptr().add(len), bytes.len());
        buffer.set_len(len + bytes.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn copies_past_the_cache_are_exact_at_every_alignment() {
        for len in [0, 1, 63, 64, 65, PAGE + 1] {
            let source: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            for start in 0..64 {
                let mut target = vec![255; start + len + 1];
                // SAFETY: both have `len` bytes.
                unsafe { past_the_cache(source.as_ptr(), target[start..].as_mut_ptr(), len) };
                assert_eq!(target, [&vec![255; start], &source[..], &[255]].concat());
            }
        }
    }

    #[test]
    fn copies_are_exact_at_every_distance() {
        let source: Vec<u8> = (0..5 * PAGE).map(|index| (index % 251) as u8).collect();
        for len in [0, STEP, STEP + 1, 2 * STEP, 3 * STEP - 1] {
            for distance in 0..=SLOW_DISTANCES.end {
                let mut target = vec![255; len + 1];
                let start =
                    (target.as_ptr().addr() - distance).wrapping_sub(source.as_ptr().addr());
                let bytes = &source[start % PAGE..][..len];
                fill(&mut target, bytes);
                assert_eq!(target.split_last(), Some((&255, bytes)));
                target.clear();
                append(&mut target, bytes);
                append(&mut target, bytes);
                assert_eq!(target, bytes.repeat(2));
            }
        }
    }
}
