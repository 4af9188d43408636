//! How long to spin before sleeping.
//!
//! Spinning pays only if the peer runs on another core meanwhile. When spins keep ending in sleep,
//! as on a machine with more busy processes than cores, ever more waits skip it.

use std::time::Duration;

use petasos_na::provider::Time;

/// Spins that may fail in a row before waits begin to skip.
const TOLERATED: u32 = 2;
/// At worst, one wait in 2 to this power spins.
const MAX_BACKOFF: u32 = 8;

const YIELD_AFTER: Duration = Duration::from_micros(100);

pub(super) struct Spinner {
    budget: Duration,
    phase: Phase,
    failures: u32,
    skips: u32,
}

enum Phase {
    Working,
    Spinning {
        until: Time,
    },
    /// Has slept since the last work, so a timer's wake-up does not start another spin.
    Resting,
}

impl Spinner {
    pub fn new(budget: Duration) -> Self {
        Self { budget, phase: Phase::Resting, failures: 0, skips: 0 }
    }

    /// A round found work.
    #[inline]
    pub fn on_work(&mut self) {
        if let Phase::Spinning { .. } = std::mem::replace(&mut self.phase, Phase::Working) {
            self.failures = 0;
        }
    }

    /// A new wait begins.
    #[inline]
    pub fn on_wait(&mut self) {
        self.phase = Phase::Working;
    }

    /// For an engine that never sleeps: whether it has spun so long that the thread it waits for
    /// may need this core.
    #[inline]
    pub fn should_yield(&mut self, now: Time) -> bool {
        match self.phase {
            _ if self.budget != Duration::MAX => false,
            Phase::Spinning { until } => now >= until,
            _ => {
                self.phase = Phase::Spinning { until: now + YIELD_AFTER };
                false
            }
        }
    }

    /// A round found none. Returns whether to sleep.
    #[inline]
    pub fn on_idle(&mut self, now: Time) -> bool {
        match self.phase {
            _ if self.budget == Duration::MAX => return false,
            Phase::Working if self.skips > 0 => self.skips -= 1,
            Phase::Working => {
                self.phase = Phase::Spinning { until: now + self.budget };
                return false;
            }
            Phase::Spinning { until } if now < until => return false,
            Phase::Spinning { .. } => {
                self.failures = (self.failures + 1).min(TOLERATED + MAX_BACKOFF);
                self.skips = (1 << self.failures.saturating_sub(TOLERATED)) - 1;
            }
            Phase::Resting => {}
        }
        self.phase = Phase::Resting;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_micros(100);

    /// Runs one wait that outlasts any spin, and returns whether it spun.
    fn fruitless_wait(spinner: &mut Spinner) -> bool {
        spinner.on_work();
        let spun = !spinner.on_idle(Time::ZERO);
        assert!(spinner.on_idle(Time::ZERO + BUDGET));
        spun
    }

    #[test]
    fn fruitless_spins_become_rare_and_one_success_restores_them() {
        let mut spinner = Spinner::new(BUDGET);
        let spins = (0..10_000).filter(|_| fruitless_wait(&mut spinner)).count();
        assert!((40..60).contains(&spins), "{spins}");

        spinner.on_work();
        while spinner.on_idle(Time::ZERO) {
            spinner.on_work();
        }
        assert!(fruitless_wait(&mut spinner) && fruitless_wait(&mut spinner));
    }
}
