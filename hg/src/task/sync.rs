//! How tasks wait for each other.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Poll, Waker};

use crate::mutex::lock;

/// Those who wait, in the order in which they came. No key is 0 unless its owner chose that.
#[derive(Default)]
struct Waiters {
    wakers: BTreeMap<u64, Waker>,
    last: u64,
}

impl Waiters {
    fn next_key(&mut self) -> u64 {
        self.last += 1;
        self.last
    }
}

/// A value whose changes can be awaited. The closures run under its lock.
pub(crate) struct Watch<T>(Mutex<(T, Waiters)>);

impl<T> Watch<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new((value, Waiters::default())))
    }

    /// Wakes nobody.
    pub fn peek<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        look(&mut lock(&self.0).0)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guard = lock(&self.0);
        let (result, wakers) = (change(&mut guard.0), std::mem::take(&mut guard.1.wakers));
        drop(guard);
        wakers.into_values().for_each(Waker::wake);
        result
    }

    /// Waits until `ready` yields something. What that changes wakes nobody.
    pub async fn when<R>(&self, mut ready: impl FnMut(&mut T) -> Option<R>) -> R {
        struct Waiter<'a, T>(&'a Watch<T>, Option<u64>);
        impl<T> Drop for Waiter<'_, T> {
            fn drop(&mut self) {
                let _dropped_after_the_lock =
                    self.1.and_then(|key| lock(&self.0.0).1.wakers.remove(&key));
            }
        }
        let mut waiter = Waiter(self, None);
        poll_fn(|context| self.poll(&mut waiter.1, context.waker(), &mut ready)).await
    }

    pub(super) fn poll<R>(
        &self,
        key: &mut Option<u64>,
        waker: &Waker,
        ready: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        let (waker, mut guard) = (waker.clone(), lock(&self.0));
        if let Some(result) = ready(&mut guard.0) {
            return Poll::Ready(result);
        }
        let key = *key.get_or_insert_with(|| guard.1.next_key());
        let replaced = guard.1.wakers.insert(key, waker);
        drop((guard, replaced));
        Poll::Pending
    }
}

/// Lets tasks through one at a time, in the order in which they came.
#[derive(Default)]
pub(crate) struct Turns(Mutex<Waiters>);

/// A place in that line. Dropping it lets the next one go.
pub(crate) struct Turn<'a>(&'a Turns, u64);

impl Turns {
    pub fn is_idle(&self) -> bool {
        lock(&self.0).wakers.is_empty()
    }

    pub async fn take(&self) -> Turn<'_> {
        let turn = {
            let mut line = lock(&self.0);
            let key = line.next_key();
            line.wakers.insert(key, Waker::noop().clone());
            Turn(self, key)
        };
        poll_fn(|context| {
            let mut line = lock(&self.0);
            let replaced = line.wakers.insert(turn.1, context.waker().clone());
            let is_first = line.wakers.keys().next() == Some(&turn.1);
            drop((line, replaced));
            if is_first { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        turn
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut line = lock(&self.0.0);
        let own = line.wakers.remove(&self.1);
        let next = line.wakers.first_key_value().filter(|(key, _)| **key > self.1);
        let next = next.map(|(_, waker)| waker.clone());
        drop((line, own));
        next.into_iter().for_each(Waker::wake);
    }
}
