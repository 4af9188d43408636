//! Waking many tasks of another executor.
//!
//! If that executor shares the driver's core, the first wake preempts the driver. It would run one
//! task and sleep, and so on for each. So the wakers are left where that task finds them.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use petasos_na::catch;

#[derive(Default)]
pub(crate) struct Relay {
    /// Only a hint: whoever leaves wakers here also wakes all that nobody else has taken.
    in_use: AtomicBool,
    wakers: Mutex<VecDeque<Waker>>,
}

impl Relay {
    /// Wakes and removes all of `wakers`.
    #[inline]
    pub(super) fn wake_all(&self, wakers: &mut Vec<Waker>) {
        if wakers.len() <= 1 {
            return wakers.pop().into_iter().for_each(wake);
        }
        self.wakers().extend(wakers.drain(..));
        self.in_use.store(true, Relaxed);
        self.help();
        self.in_use.store(false, Relaxed);
    }

    /// Wakes what a driver has left to wake.
    #[inline]
    pub fn help(&self) {
        while self.in_use.load(Relaxed) {
            let Some(waker) = self.wakers().pop_front() else { return };
            wake(waker);
        }
    }

    fn wakers(&self) -> MutexGuard<'_, VecDeque<Waker>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn wake(waker: Waker) {
    let _ = catch(|| waker.wake());
}
