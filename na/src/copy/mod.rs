//! Copying bytes without meeting `memcpy`'s worst cases.

#[cfg(target_arch = "x86_64")]
mod x86;

/// Copies are fastest from this length on. Shorter ones tend to find their bytes in the core's own
/// cache, so they do not prefetch.
pub const LONG: usize = 256 << 10;

/// As [`std::ptr::copy_nonoverlapping`].
///
/// For long copies glibc uses `rep movsb`. On AMD that loses a tenth if source and target are aligned
/// differently, and is up to twenty times slower if the target lies a few bytes after the source,
/// counted within a page. Adding a header to a buffer, or taking one off, often comes to just that.
/// On Skylake it loses a quarter if the bytes come from main memory.
///
/// # Safety
///
/// As for that function.
#[inline(always)]
pub unsafe fn raw(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if x86::is_skewed(from, to, len) {
        // SAFETY: the caller's promise, and the processor has AVX2.
        return unsafe { x86::in_vectors(from, to, len) };
    } else if x86::is_long_on_skylake(len) {
        // SAFETY: the same.
        return unsafe { x86::prefetching(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, len) }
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
    #[cfg(target_arch = "x86_64")]
    if len >= x86::PAGE && x86::is_amd() {
        // SAFETY: the caller's promise.
        return unsafe { x86::past_the_cache(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { raw(from, to, len) }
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
        let source: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
        for len in [0, 1, 2048, 4097] {
            for bytes in (0..64).map(|start| &source[start..][..len]) {
                let mut target = vec![255; len + 1];
                fill(&mut target, bytes);
                assert_eq!(target.split_last(), Some((&255, bytes)));
                target.clear();
                append(&mut target, bytes);
                append(&mut target, bytes);
                assert_eq!(target, bytes.repeat(2));
            }
        }
    }

    #[test]
    #[cfg_attr(miri, ignore = "slow, and Miri's processor takes no other path for it")]
    fn a_long_copy_is_exact() {
        let source: Vec<u8> = (0..=LONG).map(|index| (index % 251) as u8).collect();
        let mut target = vec![255; LONG + 2];
        fill(&mut target, &source);
        assert_eq!(target.split_last(), Some((&255, &source[..])));
    }
}
