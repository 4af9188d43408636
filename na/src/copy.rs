//! Copying bytes without meeting `memcpy`'s worst case.
//!
//! On AMD processors `rep movsb` is up to twenty times slower if its target lies a few bytes after its
//! source, counted within a page. Adding a header to a buffer, or taking one off, often comes to just
//! that. glibc uses the instruction only for long copies, so those then go in steps.

const PAGE: usize = 4096;
const SLOW_DISTANCES: std::ops::Range<usize> = 1..32;
/// glibc copies this much in vector registers.
const STEP: usize = 2048;

/// As [`std::ptr::copy_nonoverlapping`].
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
    // SAFETY: the caller's promise.
    unsafe {
        if len > STEP && SLOW_DISTANCES.contains(&(to.addr().wrapping_sub(from.addr()) % PAGE)) {
            in_steps(from, to, len);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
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
