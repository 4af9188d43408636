//! A thread that waits, and the waker that reaches it however it sleeps.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, PoisonError};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::doorbell::Doorbell;
use super::sync::atomic::AtomicU8;
use super::sync::{Mutex, MutexGuard};
use super::thread::{self, Thread};

const AWAKE: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
/// Asleep on an engine's descriptors, where only its doorbell reaches it.
const POLLING: u8 = 3;

pub(super) struct Waiter {
    /// Every change is a read-modify-write, so a waker sees the sleep or the sleeper the wake.
    state: AtomicU8,
    thread: Thread,
    doorbell: Mutex<Option<Arc<Doorbell>>>,
}

thread_local! {
    static CURRENT: (Arc<Waiter>, Waker) = Waiter::new();
}

impl Waiter {
    fn new() -> (Arc<Self>, Waker) {
        let state = AtomicU8::new(AWAKE);
        let waiter =
            Arc::new(Self { state, thread: thread::current(), doorbell: Mutex::new(None) });
        (waiter.clone(), waiter.into())
    }

    /// Runs `wait` with a waiter for this thread. A nested wait gets its own, or it could swallow
    /// a wake meant for the outer one.
    #[inline]
    pub fn with<R>(nested: bool, mut wait: impl FnMut(&Arc<Self>, &Waker) -> R) -> R {
        let cached =
            (!nested).then(|| CURRENT.try_with(|(waiter, waker)| wait(waiter, waker)).ok());
        cached.flatten().unwrap_or_else(|| {
            let (waiter, waker) = Self::new();
            wait(&waiter, &waker)
        })
    }

    /// Forgets earlier wakes. Call it before polling.
    #[inline]
    pub fn reset(&self) {
        if self.is_woken() {
            self.state.swap(AWAKE, AcqRel);
        }
    }

    #[inline]
    pub fn is_woken(&self) -> bool {
        self.state.load(Acquire) == WOKEN
    }

    /// Parks until woken or nudged, for at most `limit`.
    pub fn park(&self, limit: Option<Duration>) {
        self.sleep_as(PARKED, || limit.map_or_else(thread::park, thread::park_timeout));
    }

    /// Ends a park, so that the thread can drive.
    pub fn nudge(&self) {
        self.thread.unpark();
    }

    /// Runs `sleep`, which must end when `doorbell` rings, unless already woken.
    pub fn poll_with(&self, doorbell: &Arc<Doorbell>, sleep: impl FnOnce()) {
        *self.doorbell() = Some(doorbell.clone());
        self.sleep_as(POLLING, sleep);
        *self.doorbell() = None;
    }

    fn sleep_as(&self, state: u8, sleep: impl FnOnce()) {
        if self.state.compare_exchange(AWAKE, state, AcqRel, Acquire).is_ok() {
            sleep();
            let _ = self.state.compare_exchange(state, AWAKE, AcqRel, Acquire);
        }
    }

    fn doorbell(&self) -> MutexGuard<'_, Option<Arc<Doorbell>>> {
        self.doorbell.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        match self.state.swap(WOKEN, AcqRel) {
            PARKED => self.thread.unpark(),
            POLLING => self.doorbell().clone().into_iter().for_each(|doorbell| doorbell.ring()),
            _ => {}
        }
    }
}
