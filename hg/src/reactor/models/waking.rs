//! Waking a thread from another core, under `loom`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use loom::sync::{self, atomic::AtomicU32};

#[path = "../waiter.rs"]
#[expect(dead_code, clippy::duplicate_mod, reason = "the same code, over loom's types")]
mod waiter;

use self::doorbell::Doorbell;
use self::waiter::Waiter;

mod thread {
    pub use loom::thread::*;

    pub fn park_timeout(_: std::time::Duration) {
        park();
    }
}

/// What an eventfd does.
mod doorbell {
    use loom::sync::{Condvar, Mutex};

    #[derive(Default)]
    pub struct Doorbell(Mutex<bool>, Condvar);

    impl Doorbell {
        pub fn ring(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }

        pub fn wait(&self) {
            let mut rings = self.0.lock().unwrap();
            while !std::mem::take(&mut *rings) {
                rings = self.1.wait(rings).unwrap();
            }
        }
    }
}

/// Waits as `block_on` does, for two results. `loom` fails a run in which it sleeps for ever.
fn check(sleep: fn(&Waiter, &Arc<Doorbell>)) {
    loom::model(move || {
        let (results, doorbell) = (Arc::new(AtomicU32::new(0)), Arc::default());
        Waiter::with(true, |waiter, waker| {
            let (delivered, waker): (_, Waker) = (results.clone(), waker.clone());
            let core = thread::spawn(move || {
                for _ in 0..2 {
                    delivered.fetch_add(1, Relaxed);
                    waker.wake_by_ref();
                }
            });
            while {
                waiter.reset();
                results.load(Relaxed) < 2
            } {
                while !waiter.is_woken() {
                    sleep(waiter, &doorbell);
                }
            }
            // `loom` takes a late unpark for the end of a join.
            drop(core);
        });
    });
}

#[test]
fn parked_thread_misses_no_wake() {
    check(|waiter, _| waiter.park(None));
}

#[test]
fn thread_that_sleeps_on_descriptors_misses_no_wake() {
    check(|waiter, doorbell| waiter.poll_with(doorbell, || doorbell.wait()));
}
