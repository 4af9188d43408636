//! The engine's lock, and what must happen each time it is released.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::Waker;

use crate::state::{Life, State};

pub(super) struct Lock {
    mutex: Mutex<State>,
    /// How many threads wait for the mutex. A spinning driver would otherwise starve them.
    contenders: AtomicU32,
}

impl Lock {
    pub fn new(state: State) -> Self {
        Self { mutex: Mutex::new(state), contenders: AtomicU32::new(0) }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { lock: self, guard: Some(self.acquire()) }
    }

    #[inline]
    fn acquire(&self) -> MutexGuard<'_, State> {
        match self.mutex.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.contend(),
        }
    }

    #[cold]
    fn contend(&self) -> MutexGuard<'_, State> {
        self.contenders.fetch_add(1, Relaxed);
        let guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }
}

/// The held lock. Releasing it does the chores, wakes a sleeper that has work, and drops garbage.
pub(crate) struct Locked<'a> {
    lock: &'a Lock,
    /// `None` only inside this type's own methods.
    guard: Option<MutexGuard<'a, State>>,
}

impl Locked<'_> {
    /// Runs `work` with the lock released.
    #[inline]
    pub fn unlocked(&mut self, work: impl FnOnce()) {
        self.release();
        work();
        self.guard = Some(self.lock.acquire());
    }

    /// The same for the sleeper itself, which has left nothing to do.
    pub fn unlocked_quietly(&mut self, sleep: impl FnOnce()) {
        self.guard = None;
        sleep();
        self.guard = Some(self.lock.acquire());
    }

    /// Lets the threads that wait for the lock have it first.
    #[inline]
    pub fn make_way(&mut self) {
        let contenders = &self.lock.contenders;
        if contenders.load(Relaxed) > 0 {
            self.unlocked(|| {
                // Bounded, so that a stream of contenders cannot starve the driver in turn.
                for _ in (0..64).take_while(|_| contenders.load(Relaxed) > 0) {
                    std::thread::yield_now();
                }
            });
        }
    }

    #[inline]
    fn release(&mut self) {
        let Some(mut state) = self.guard.take() else { return };
        state.do_chores();
        let bell = state.sleeper_to_wake();
        if bell.is_some() || !state.garbage.is_empty() || state.life == Life::Closed {
            let garbage = std::mem::take(&mut state.garbage);
            let wakers = last_wakers(&mut state);
            drop(state);
            bell.into_iter().for_each(|bell| bell.ring());
            garbage.into_iter().for_each(|item| _ = catch_unwind(AssertUnwindSafe(|| drop(item))));
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

/// A closed engine has no more rounds, so its completions are delivered here.
fn last_wakers(state: &mut State) -> Vec<Waker> {
    let mut wakers = Vec::new();
    if state.life == Life::Closed {
        state.tickets.deliver(&mut wakers);
        state.duty.rouse_background();
    }
    wakers
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.guard.as_deref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_deref_mut().expect("the lock is held")
    }
}
