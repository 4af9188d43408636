//! A mutex that is released by a plain store.
//!
//! A call takes the engine's lock several times, and an atomic exchange costs as much as a tenth of
//! the rest of it. The price is that a release can miss a thread that is just falling asleep, so no
//! sleep is longer than [`RECHECK`]. It is never poisoned.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use rustix::thread::futex::{self, Flags, Timespec};

const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// How often a thread looks at a held mutex before it sleeps.
const SPINS: u32 = 64;

pub(super) struct Mutex<T> {
    held: AtomicU32,
    /// How often it has been taken. Only the holder writes this.
    takings: AtomicU32,
    /// The threads that wait for it, and those of them that sleep.
    contenders: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only a guard reaches the value, and `held` lets one guard exist at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}
impl<T> std::panic::RefUnwindSafe for Mutex<T> {}

pub(super) struct Guard<'a, T>(&'a Mutex<T>, PhantomData<&'a mut T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        let [held, takings, contenders, sleepers] = Default::default();
        Self { held, takings, contenders, sleepers, value: value.into() }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        // Pairs with the release in the guard's drop, as does the one in `contend`.
        if self.held.swap(1, Acquire) != 0 {
            self.contend();
        }
        self.takings.store(self.takings().wrapping_add(1), Relaxed);
        Guard(self, PhantomData)
    }

    #[inline]
    pub fn takings(&self) -> u32 {
        self.takings.load(Relaxed)
    }

    /// Whether a thread waits for it.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    #[cold]
    fn contend(&self) {
        self.contenders.fetch_add(1, Relaxed);
        let mut spins = 0;
        while self.held.load(Relaxed) != 0 || self.held.swap(1, Acquire) != 0 {
            if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            let _ = futex::wait(&self.held, Flags::PRIVATE, 1, Some(&RECHECK));
            self.sleepers.fetch_sub(1, Relaxed);
        }
        self.contenders.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn wake(&self) {
        let _ = futex::wake(&self.held, Flags::PRIVATE, 1);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.store(0, Release);
        compiler_fence(SeqCst);
        if self.0.sleepers.load(Relaxed) > 0 {
            self.0.wake();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_update_is_lost_among_threads_that_spin_and_sleep() {
        let total = Mutex::new(0);
        let add = |step: u32| {
            let mut total = total.lock();
            let before = *total;
            if step.is_multiple_of(16) {
                thread::yield_now();
            }
            *total = before + 1;
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..500).for_each(add))));
        assert_eq!(*total.lock(), 4000);
        assert!(!total.is_wanted());
    }
}
