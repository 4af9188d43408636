//! A reactor's lock, and what must happen each time it is released.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{catch, log};

use super::driver::Driver;
use super::state::{Shutdown, State};
use super::{Reactor, context};

const LONGEST_ASIDE: Duration = Duration::from_micros(50);

pub(crate) struct Guarded {
    pub state: State,
    pub driver: Driver,
}

pub(crate) type Peek<'a> = MutexGuard<'a, Guarded>;

/// The standard mutex, with what a spinning driver needs to know to let others have it.
pub(super) struct Lock {
    mutex: Mutex<Guarded>,
    /// The threads that wait for it.
    contenders: AtomicU32,
    /// How often it has been taken. Only the holder writes this.
    takings: AtomicU32,
}

impl Lock {
    pub fn new(state: State, driver: Driver) -> Self {
        Self {
            mutex: Mutex::new(Guarded { state, driver }),
            contenders: 0.into(),
            takings: 0.into(),
        }
    }

    #[inline]
    pub fn acquire(&self) -> Peek<'_> {
        let guard = match self.mutex.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.contend(),
        };
        self.takings.store(self.takings.load(Relaxed).wrapping_add(1), Relaxed);
        guard
    }

    /// A panic under the lock closes the engine, so poison says nothing more.
    #[cold]
    fn contend(&self) -> Peek<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.contenders.fetch_sub(1, Relaxed);
        guard
    }

    #[inline]
    fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }
}

/// The held lock. Releasing it settles the state, wakes a sleeper that has work, hands jobs to the
/// workers, and runs the user code that could not run under it.
pub(crate) struct Locked<'a> {
    reactor: &'a Reactor,
    /// `None` only inside this type's own methods.
    guard: Option<Peek<'a>>,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(reactor: &'a Reactor) -> Self {
        Self { reactor, guard: Some(reactor.lock.acquire()) }
    }

    /// For the driver: runs `work` with the lock released.
    #[inline]
    pub(super) fn unlocked(&mut self, work: impl FnOnce()) {
        let in_loop = context::enter_loop(self.reactor.number);
        self.release();
        work();
        drop(in_loop);
        self.guard = Some(self.reactor.lock.acquire());
    }

    /// The same for the sleeper itself, which has left nothing to do.
    pub(super) fn asleep(&mut self, sleep: impl FnOnce()) {
        self.guard = None;
        sleep();
        self.relock();
    }

    /// Holds the lock again, after a panic that may have come while it was released.
    pub(super) fn relock(&mut self) {
        self.guard.get_or_insert_with(|| self.reactor.lock.acquire());
    }

    /// Lets other threads have the lock, if any waits, for as long as they keep using it. A spinning
    /// driver would otherwise starve them, or send each of their posts by itself. Returns whether it
    /// did.
    #[inline]
    pub(super) fn make_way(&mut self) -> bool {
        let wanted = self.reactor.lock.is_wanted();
        if wanted {
            self.stand_aside();
        }
        wanted
    }

    #[cold]
    fn stand_aside(&mut self) {
        let lock = &self.reactor.lock;
        self.unlocked(|| {
            // Bounded, so that a stream of contenders cannot starve the driver in turn.
            let limit = Time::now() + LONGEST_ASIDE;
            loop {
                let before = lock.takings.load(Relaxed);
                std::thread::yield_now();
                if lock.takings.load(Relaxed) == before && !lock.is_wanted() || Time::now() >= limit
                {
                    break;
                }
            }
        });
    }

    /// Drops it, in line.
    #[inline]
    pub(super) fn unlock(self) {
        std::mem::ManuallyDrop::new(self).release();
    }

    #[inline]
    fn release(&mut self) {
        self.guard.take().into_iter().for_each(|guard| release(self.reactor, guard));
    }
}

#[inline]
pub(super) fn release(reactor: &Reactor, guard: Peek<'_>) {
    if guard.state.has_leftovers() || guard.driver.has_sleeper() || log::has_deferred() {
        tidy_up(reactor, guard);
    }
}

#[cold]
fn tidy_up(reactor: &Reactor, mut guard: Peek<'_>) {
    let Guarded { state, driver } = &mut *guard;
    state.settle();
    let closed = state.life.is_closed();
    let wakers = if closed { Shutdown(state).last_wakers() } else { Vec::new() };
    if closed {
        driver.rouse_background();
    }
    let doorbell = driver.sleeper_to_wake(state);
    let (garbage, jobs) = (std::mem::take(state.garbage()), state.take_jobs());
    drop(guard);
    doorbell.into_iter().for_each(|doorbell| doorbell.ring());
    reactor.workers.run(jobs, closed);
    garbage.into_iter().for_each(|item| _ = catch(|| drop(item)));
    wakers.into_iter().for_each(|waker| _ = catch(|| waker.wake()));
    log::emit_deferred();
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl Deref for Locked<'_> {
    type Target = Guarded;

    #[inline]
    fn deref(&self) -> &Guarded {
        self.guard.as_deref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Guarded {
        self.guard.as_deref_mut().expect("the lock is held")
    }
}
