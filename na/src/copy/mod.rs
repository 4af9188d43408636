//! Copying bytes without meeting `memcpy`'s worst cases.

mod crew;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync;
use std::sync::atomic::{Ordering, fence};
use std::thread::yield_now;

use self::crew::Finally;
pub use self::crew::{Crew, Work};

/// Copies are fastest from this length on, and other cores may help with them.
pub const LONG: usize = 256 << 10;

/// glibc copies this much in vector registers by itself.
const SHORT: usize = 2048;
/// What one thread takes of a long copy at a time.
const PART: usize = 32 << 10;

/// A crew, and how to wake its members.
type Helpers<'a> = (&'a Crew, &'a dyn Fn());

thread_local! {
    static HELPERS: Cell<Option<NonNull<Helpers<'static>>>> = const { Cell::new(None) };
}

/// Runs `act`, and shares its long copies with `crew`. When those get no help, it runs `call`.
#[inline]
pub fn with_crew<R>(crew: &Crew, call: &dyn Fn(), act: impl FnOnce() -> R) -> R {
    let helpers: Helpers<'_> = (crew, call);
    let outer = HELPERS.replace(Some(NonNull::from(&helpers).cast()));
    let _restore = Finally(|| HELPERS.set(outer));
    act()
}

/// Has `work` done for all of `0..len`, and returns whether it always succeeded. If that is [`LONG`],
/// other threads may do parts of it meanwhile.
pub fn in_parts(len: usize, work: Work<'_>) -> bool {
    let Some(helpers) = HELPERS.get().filter(|_| len >= LONG) else { return work(0..len) };
    // SAFETY: it is set only while `with_crew` runs on this thread, which has them on its stack.
    let (crew, call) = unsafe { helpers.as_ref() };
    crew.share(len, PART, work, call)
}

/// The source and the target of a copy, for the threads that do its parts.
struct Ends(*const u8, *mut u8);

// SAFETY: each thread has a part of its own, and is done before the copy returns.
unsafe impl Sync for Ends {}

impl Ends {
    fn at(&self, offset: usize) -> (*const u8, *mut u8) {
        (self.0.wrapping_add(offset), self.1.wrapping_add(offset))
    }
}

/// Who reads a copy next.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Any,
    AnotherCore,
}

/// As [`std::ptr::copy_nonoverlapping`].
///
/// # Safety
///
/// As for that function.
#[inline]
pub unsafe fn raw(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len, Reader::Any) }
}

/// The same, into memory that only another core will read.
///
/// # Safety
///
/// As for [`raw`].
#[inline]
pub unsafe fn for_another_core(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len, Reader::AnotherCore) }
}

/// # Safety
///
/// As for [`raw`].
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize, reader: Reader) {
    // SAFETY: the caller's promise.
    unsafe {
        if len <= SHORT {
            from.copy_to_nonoverlapping(to, len)
        } else {
            long(Ends(from, to), len, reader)
        }
    }
}

/// # Safety
///
/// As for [`raw`].
#[inline(never)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
unsafe fn long(ends: Ends, len: usize, reader: Reader) {
    #[cfg(target_arch = "x86_64")]
    let way =
        x86::Way::choose(x86::is_zen(), ends.1.addr().wrapping_sub(ends.0.addr()), len, reader);
    in_parts(len, &|part| {
        let (from, to) = ends.at(part.start);
        // SAFETY: this is a part of the caller's copy, and the way is one for this processor.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            way.copy(from, to, part.len());
            #[cfg(not(target_arch = "x86_64"))]
            from.copy_to_nonoverlapping(to, part.len());
        }
        true
    });
}

/// Copies from memory that may be taken back at any moment, for as long as it `is_ours`. Returns
/// whether that lasted. Each part is loaded, then checked and only then stored, so nothing that was
/// written after the end reaches the target.
///
/// # Safety
///
/// As for [`raw`], except that another process may write the source once `is_ours` is false.
pub unsafe fn guarded(
    from: *const u8,
    to: *mut u8,
    len: usize,
    is_ours: impl Fn() -> bool + Copy + Sync,
) -> bool {
    let ends = Ends(from, to);
    in_parts(len, &|part| {
        let (from, to) = ends.at(part.start);
        // SAFETY: this is a part of the caller's copy.
        unsafe { guarded_alone(from, to, part.len(), len >= LONG / 2, is_ours) }
    })
}

/// # Safety
///
/// As for [`guarded`].
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
unsafe fn guarded_alone(
    from: *const u8,
    to: *mut u8,
    len: usize,
    prefetch: bool,
    is_ours: impl Fn() -> bool,
) -> bool {
    // Pairs with the owner's fence: if a load saw a later write, the check sees the end.
    let check = || {
        fence(Ordering::Acquire);
        is_ours()
    };
    let through_the_stack = |range: Range<usize>| {
        let mut held = MaybeUninit::<[u8; 2048]>::uninit();
        range.clone().step_by(size_of_val(&held)).all(|at| {
            let (len, held) = (size_of_val(&held).min(range.end - at), held.as_mut_ptr().cast());
            // SAFETY: this is a part of the caller's copy, and it fits.
            unsafe {
                from.add(at).copy_to_nonoverlapping(held, len);
                check().then(|| to.add(at).copy_from_nonoverlapping(held, len)).is_some()
            }
        })
    };
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let start = to.align_offset(x86::LINE).min(len);
        let end = len - (len - start) % x86::BLOCK;
        // SAFETY: this is a part of the caller's copy, and the processor has AVX2.
        return unsafe {
            x86::through_registers(from.add(start), to.add(start), end - start, prefetch, check)
        } && through_the_stack(0..start)
            && through_the_stack(end..len);
    }
    through_the_stack(0..len)
}

/// Copies `bytes` to the start of `target`, which must be long enough.
#[inline]
pub fn fill(target: &mut [u8], bytes: &[u8]) {
    let target = &mut target[..bytes.len()];
    // SAFETY: two slices of that length, which cannot overlap.
    unsafe { raw(bytes.as_ptr(), target.as_mut_ptr(), bytes.len()) }
}

/// Copies `bytes` to the start of `target`, which must be long enough. Up to 64 bytes take no call.
#[inline]
pub fn short(target: &mut [u8], bytes: &[u8]) {
    let (target, len) = (&mut target[..bytes.len()], bytes.len());
    // Words that overlap. As arrays, the compiler would make one call of all the branches.
    macro_rules! words {
        ($word:ty, $($at:expr),*) => {{$(
            let word = <$word>::from_ne_bytes(*bytes[$at..].first_chunk().expect("it fits"));
            target[$at..][..size_of::<$word>()].copy_from_slice(&word.to_ne_bytes());
        )*}};
    }
    match len {
        8..=16 => words!(u64, 0, len - 8),
        17..=32 => words!(u128, 0, len - 16),
        33..=64 => words!(u128, 0, 16, len - 32, len - 16),
        4..=7 => words!(u32, 0, len - 4),
        1..=3 => words!(u8, 0, len / 2, len - 1),
        0 => {}
        _ => target.copy_from_slice(bytes),
    }
}

/// As [`Vec::extend_from_slice`].
#[inline]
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
    fn guarded_copy_stores_nothing_that_was_written_after_the_end() {
        for (start, len) in [(0, 1), (1, 63), (7, 1000), (0, 4096), (33, 5000)] {
            for checks in 0.. {
                let (mut source, mut target) = (vec![1; len], vec![2; start + len + 1]);
                let (from, left) = (source.as_mut_ptr(), Cell::new(checks));
                // The owner takes the memory back, and writes it, just after the last good check.
                let is_ours = || {
                    if left.get() <= 1 {
                        // SAFETY: that is the source, to which there is no reference.
                        unsafe { from.write_bytes(3, len) };
                    }
                    left.replace(left.get() - 1) > 0
                };
                // SAFETY: both have `len` bytes.
                let lasted = unsafe {
                    guarded_alone(from, target[start..].as_mut_ptr(), len, false, is_ours)
                };
                assert!(!target.contains(&3));
                if lasted {
                    assert_eq!(target, [vec![2; start], vec![1; len], vec![2]].concat());
                    break;
                }
            }
        }
    }

    #[test]
    #[cfg_attr(miri, ignore = "slow")]
    fn long_copies_call_for_help_and_a_helper_too_stops_at_the_end_of_a_loan() {
        let (crew, this) = (Crew::default(), std::thread::current().id());
        let source: Vec<u8> = (0..=LONG).map(|index| (index % 251) as u8).collect();
        let (mut target, helped) = (vec![255; LONG + 2], Cell::new(0));
        let help = || helped.set(std::thread::scope(|it| it.spawn(|| crew.help()).join().unwrap()));
        with_crew(&crew, &help, || {
            while helped.get() == 0 {
                target.fill(255);
                fill(&mut target, &source);
                assert_eq!(target.split_last(), Some((&255, &source[..])));
            }
            let is_ours = || std::thread::current().id() == this;
            // SAFETY: both have `LONG` bytes.
            let copy = |_| unsafe { guarded(source.as_ptr(), target.as_mut_ptr(), LONG, is_ours) };
            assert_eq!((0..8).map(copy).position(|lasted| !lasted), Some(7));
        });
        assert_eq!(crew.help(), 0);
    }

    #[test]
    #[cfg_attr(miri, ignore = "slow")]
    fn a_long_copy_is_exact() {
        let source: Vec<u8> = (0..=LONG).map(|index| (index % 251) as u8).collect();
        let mut target = vec![255; LONG + 2];
        fill(&mut target, &source);
        assert_eq!(target.split_last(), Some((&255, &source[..])));
    }
}
