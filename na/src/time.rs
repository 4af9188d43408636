//! Points in time, as plain numbers that a simulator can make up.

use std::ops::{Add, Sub};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A point on the monotonic clock or on a virtual one. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Earlier than any other time.
    pub const ZERO: Self = Self(0);
    /// Later than any other time.
    pub const NEVER: Self = Self(u64::MAX);

    /// Reads the monotonic clock. Providers and state machines are given the time instead.
    #[inline]
    pub fn now() -> Self {
        Self::read(ClockId::Monotonic)
    }

    /// The same clock as of the kernel's last tick, at most 10 ms ago.
    #[inline]
    pub fn coarse() -> Self {
        Self::read(ClockId::MonotonicCoarse)
    }

    /// False if the coarse clock proves that `time` is still to come.
    #[inline]
    pub fn may_have_reached(time: Self) -> bool {
        // A virtual machine's ticks can come late, so this allows for ten of them.
        Self::coarse().plus_nanos(100_000_000) >= time
    }

    #[inline]
    fn read(clock: ClockId) -> Self {
        let now = clock_gettime(clock);
        Self(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
    }

    /// The time that many nanoseconds later.
    #[inline]
    pub fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }

    /// The nanoseconds in `duration`, or the most that there can be.
    #[inline]
    pub fn nanos_in(duration: Duration) -> u64 {
        duration
            .as_secs()
            .saturating_mul(1_000_000_000)
            .saturating_add(duration.subsec_nanos().into())
    }

    /// The nanoseconds from `earlier` to this time, or 0.
    #[inline]
    pub fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        self.plus_nanos(Self::nanos_in(duration))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }
}
