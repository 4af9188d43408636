//! The ledger under `loom`, with cores that sleep and are woken through their locks, as reactors are.

use std::sync::Arc;

use loom::sync::{self, Condvar, Mutex};
use loom::thread;

#[path = "ledger.rs"]
#[expect(dead_code, clippy::duplicate_mod, reason = "the same code, over loom's types")]
mod ledger;

use self::ledger::{Allowance, Budget, Pressure};

struct Core {
    state: Mutex<State>,
    doorbell: Condvar,
}

struct State {
    allowance: Allowance,
    used: u64,
    waiting: u64,
    woken: bool,
}

struct Engine {
    cores: Vec<Core>,
    pressure: Arc<Pressure>,
    total: u64,
    /// What all cores use. It is the standard atomic, so it orders nothing for the model.
    used: std::sync::atomic::AtomicU64,
}

impl Engine {
    fn new(total: u64, cores: usize) -> Arc<Self> {
        let pressure = Arc::<Pressure>::default();
        let budget = Budget::new(total, 0, cores, pressure.clone());
        let core = |core| {
            let state = State {
                allowance: Allowance::of(&budget, core),
                used: 0,
                waiting: 0,
                woken: false,
            };
            Core { state: Mutex::new(state), doorbell: Condvar::new() }
        };
        Arc::new(Self { cores: (0..cores).map(core).collect(), pressure, total, used: 0.into() })
    }

    /// Makes a change and rebalances under the core's lock, and then runs the errands. A core that
    /// is woken takes its turn at once. Returns whether this one still waits.
    fn round(&self, core: usize, change: &dyn Fn(&mut State)) -> bool {
        let (mut state, mut errands) = (self.cores[core].state.lock().unwrap(), Vec::new());
        let before = state.used;
        change(&mut state);
        self.count(before, state.used);
        let State { allowance, used, waiting, .. } = &mut *state;
        allowance.rebalance(*used, *waiting, |other| errands.push(other));
        let admitted = (allowance.held() - *used).min(*waiting);
        self.count(0, admitted);
        (*used, *waiting) = (*used + admitted, *waiting - admitted);
        let waits = *waiting > 0;
        drop(state);
        for other in errands {
            self.round(other, &|state| state.woken = true);
            self.cores[other].doorbell.notify_one();
        }
        waits
    }

    fn count(&self, before: u64, after: u64) {
        let change = after.wrapping_sub(before);
        let used = self.used.fetch_add(change, std::sync::atomic::Ordering::Relaxed);
        assert!(used.wrapping_add(change) <= self.total, "the cores use more than there is");
    }

    /// Takes `amount`, sleeping until it has it all.
    fn take(&self, core: usize, amount: u64) {
        let Core { state, doorbell } = &self.cores[core];
        let mut waits = self.round(core, &|state| match state.allowance.covers(amount) {
            true => state.used = amount,
            false => state.waiting = amount,
        });
        while waits {
            let mut state = state.lock().unwrap();
            while !std::mem::take(&mut state.woken) {
                state = doorbell.wait(state).unwrap();
            }
            waits = state.waiting > 0;
        }
    }

    fn give_back(&self, core: usize) {
        self.round(core, &|state| state.used = 0);
    }
}

/// Each core takes its amount and gives it back. `loom` fails a run in which one sleeps for ever.
fn check(total: u64, amounts: &'static [u64]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let engine = Engine::new(total, amounts.len());
        let start = |(core, &amount)| {
            let engine = engine.clone();
            thread::spawn(move || {
                engine.take(core, amount);
                engine.give_back(core);
            })
        };
        let threads: Vec<_> = amounts.iter().enumerate().map(start).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(!engine.pressure.is_on());
    });
}

#[test]
fn three_cores_pass_one_place_round() {
    check(1, &[1, 1, 1]);
}

#[test]
fn core_that_needs_everything_gets_the_batch_that_a_sleeping_one_kept() {
    check(32, &[1, 32]);
}
