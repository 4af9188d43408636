//! The engine's lock, and what must happen each time it is released.

use std::ops::{Deref, DerefMut};
use std::task::Waker;
use std::time::Duration;

use super::mutex::{Guard, Mutex};
use crate::state::{Life, State};
use crate::time::Time;
use crate::unwind::catch;

const LONGEST_ASIDE: Duration = Duration::from_micros(50);

/// The held lock. Releasing it does the chores, wakes a sleeper that has work, and drops garbage.
pub(crate) struct Locked<'a> {
    lock: &'a Mutex<State>,
    /// `None` only inside this type's own methods.
    guard: Option<Guard<'a, State>>,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(lock: &'a Mutex<State>) -> Self {
        Self { lock, guard: Some(lock.lock()) }
    }

    /// Runs `work` with the lock released.
    #[inline]
    pub fn unlocked(&mut self, work: impl FnOnce()) {
        self.release();
        work();
        self.guard = Some(self.lock.lock());
    }

    /// The same for the sleeper itself, which has left nothing to do.
    pub fn unlocked_quietly(&mut self, sleep: impl FnOnce()) {
        self.guard = None;
        sleep();
        self.guard = Some(self.lock.lock());
    }

    /// Holds the lock again, after a panic that may have come while it was released.
    pub fn relock(&mut self) {
        self.guard.get_or_insert_with(|| self.lock.lock());
    }

    /// Lets other threads have the lock, if any waits, for as long as they keep using it. A spinning
    /// driver would otherwise starve them, or send each of their posts by itself. Returns whether it
    /// did.
    #[inline]
    pub fn make_way(&mut self) -> bool {
        let wanted = self.lock.is_wanted();
        if wanted {
            self.stand_aside();
        }
        wanted
    }

    #[cold]
    fn stand_aside(&mut self) {
        let lock = self.lock;
        self.unlocked(|| {
            // Bounded, so that a stream of contenders cannot starve the driver in turn.
            let limit = Time::now() + LONGEST_ASIDE;
            loop {
                let before = lock.takings();
                std::thread::yield_now();
                if lock.takings() == before && !lock.is_wanted() || Time::now() >= limit {
                    break;
                }
            }
        });
    }

    #[inline]
    fn release(&mut self) {
        if let Some(state) = self.guard.take()
            && !(state.chores.is_empty()
                && state.garbage.is_empty()
                && !state.duty.has_sleeper()
                && state.life != Life::Closed)
        {
            tidy_up(state);
        }
        if crate::log::has_deferred() {
            crate::log::emit_deferred();
        }
    }
}

#[inline(never)]
fn tidy_up(mut state: Guard<'_, State>) {
    state.do_chores();
    let bell = state.sleeper_to_wake();
    let garbage = std::mem::take(&mut state.garbage);
    let wakers = last_wakers(&mut state);
    drop(state);
    bell.into_iter().for_each(|bell| bell.ring());
    garbage.into_iter().for_each(|item| _ = catch(|| drop(item)));
    wakers.into_iter().for_each(|waker| _ = catch(|| waker.wake()));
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
