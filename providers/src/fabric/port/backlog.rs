//! Whether a port has read its messages lately.

use std::time::Duration;

use petasos_na::provider::Time;

/// For this long after its queue was emptied, a port counts as up to date.
const FRESH: Duration = Duration::from_micros(250);
/// This many full reads take all that was in the queue before them, however much follows.
const FULL_READS: u32 = 128;

#[derive(Default)]
pub(super) struct Backlog {
    emptied: Option<Time>,
    /// How many times it has caught up, and the full reads since.
    catch_ups: u64,
    full_reads: u32,
}

impl Backlog {
    #[inline]
    pub fn on_read(&mut self, was_full: bool, now: Time) {
        self.full_reads = if was_full { (self.full_reads + 1) % FULL_READS } else { 0 };
        self.catch_ups += u64::from(self.full_reads == 0);
        if !was_full {
            self.emptied = Some(now);
        }
    }

    /// As `Rma::backlog`. A handler may have blocked since the engine last told the time.
    pub fn mark(&self) -> Option<u64> {
        self.emptied.is_none_or(|at| Time::now() > at + FRESH).then_some(self.catch_ups)
    }
}
