//! One long copy, in parts that any thread may take.
//!
//! The thread whose copy it is posts it, works on it, and waits until every helper has left. So the
//! copy ends even if nobody helps, and helpers may borrow from that thread's stack.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use super::yield_now;

/// A thread has the board.
const TAKEN: usize = 1;
/// Its job may be joined.
const OPEN: usize = 2;
/// The rest of the state counts helpers.
const HELPER: usize = 4;
/// Help is called for after so many copies that had none. Each call doubles that, as a helper that has
/// no CPU of its own only costs time.
const PATIENCE: (usize, usize) = (4, 1024);
/// With help for this many copies in a row, it starts again from the least.
const STEADY: usize = 16;

/// Does a part of a copy, and returns whether to go on.
pub type Work<'a> = &'a (dyn Fn(Range<usize>) -> bool + Sync);

struct Job<'a> {
    work: Work<'a>,
    len: usize,
    part: usize,
    next: AtomicUsize,
    failed: AtomicBool,
}

impl Job<'_> {
    /// Returns how many bytes it took.
    fn take_parts(&self) -> usize {
        let mut taken = 0;
        while let start = self.next.fetch_add(self.part, Relaxed)
            && start < self.len
        {
            let range = start..self.len.min(start + self.part);
            taken += range.len();
            if !(self.work)(range) {
                self.failed.store(true, Relaxed);
                break;
            }
        }
        taken
    }
}

/// The threads that help each other with long copies, one copy at a time. Short ones write nothing in it.
#[repr(align(128))]
pub struct Crew {
    state: AtomicUsize,
    /// Valid for whoever counts as a helper.
    job: AtomicPtr<Job<'static>>,
    /// How many jobs there have been. Whoever has the board writes this and the rest.
    posted: AtomicUsize,
    lonely: AtomicUsize,
    patience: AtomicUsize,
    helped: AtomicUsize,
}

impl Default for Crew {
    fn default() -> Self {
        let [state, posted, lonely, patience, helped] =
            [0, 0, 0, PATIENCE.0, 0].map(AtomicUsize::new);
        Self { state, job: AtomicPtr::new(std::ptr::null_mut()), posted, lonely, patience, helped }
    }
}

impl Crew {
    /// A number that changes with each copy. While it does, more are likely to come.
    #[inline]
    pub fn posted(&self) -> usize {
        self.posted.load(Relaxed)
    }

    /// Takes parts of the copy that is under way, if one is. Returns how many bytes those had.
    pub fn help(&self) -> usize {
        let join = |state| (state & OPEN != 0).then_some(state + HELPER);
        // Pairs with the opening in `share`.
        if self.state.fetch_update(Acquire, Relaxed, join).is_err() {
            return 0;
        }
        let _leave = Finally(|| _ = self.state.fetch_sub(HELPER, Release));
        // SAFETY: the job was open when this thread joined, and its owner waits until that has left.
        unsafe { &*self.job.load(Relaxed) }.take_parts()
    }

    /// Has `work` done for all of `0..len`, in parts of `part`, and returns whether each succeeded.
    /// `call` wakes helpers.
    pub(super) fn share(&self, len: usize, part: usize, work: Work<'_>, call: &dyn Fn()) -> bool {
        if self.state.compare_exchange(0, TAKEN, Acquire, Relaxed).is_err() {
            return work(0..len);
        }
        let job =
            Job { work, len, part, next: AtomicUsize::new(0), failed: AtomicBool::new(false) };
        let close = Finally(|| {
            self.state.fetch_and(!OPEN, Relaxed);
            // Pairs with each helper's leaving. One that is still there has a part to finish.
            while self.state.load(Acquire) != TAKEN {
                yield_now();
            }
            self.state.store(0, Release);
        });
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.state.store(TAKEN | OPEN, Release);
        self.posted.store(self.posted().wrapping_add(1), Relaxed);
        let (lonely, patience) = (self.lonely.load(Relaxed) + 1, self.patience.load(Relaxed));
        if lonely >= patience {
            self.patience.store(PATIENCE.1.min(2 * patience), Relaxed);
            call();
        }
        let was_alone = job.take_parts() == len;
        self.lonely.store(if was_alone && lonely < patience { lonely } else { 0 }, Relaxed);
        let helped = if was_alone { 0 } else { STEADY.min(self.helped.load(Relaxed) + 1) };
        self.helped.store(helped, Relaxed);
        if helped == STEADY {
            self.patience.store(PATIENCE.0, Relaxed);
        }
        drop(close);
        !job.failed.load(Relaxed)
    }
}

impl std::fmt::Debug for Crew {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Crew").finish_non_exhaustive()
    }
}

/// Runs even if a panic unwinds.
pub(super) struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}
