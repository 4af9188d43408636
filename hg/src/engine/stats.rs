//! Statistics: what each RPC has done, beside the engine's own counters.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use petasos_na::provider::Time;
use serde::Serialize;

use crate::counters::Counters;
use crate::rpc::Header;

/// A snapshot of an engine's statistics.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Totals, and what the engine holds now.
    pub counters: Counters,
    /// Each registered handler, by name. It is empty once the engine has closed.
    pub rpcs: Vec<RpcStats>,
}

/// What one handler has done. Times run from a call's dispatch to its answer; the percentiles are
/// at most an eighth too high. Counts are exact, but if a handler answers at once and within 100 µs,
/// its times are estimated: from one call in each 100 µs of its work, and at least one in 17.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RpcStats {
    /// The RPC's name.
    pub name: &'static str,
    /// Its service id.
    pub service: u16,
    /// Its version.
    pub version: u16,
    /// The calls that it has answered.
    pub calls: u64,
    /// Those of them that it answered with an error of any kind.
    pub errors: u64,
    /// Their mean time.
    pub mean: Duration,
    /// Their median time.
    pub p50: Duration,
    /// The time that 99 in 100 stayed within.
    pub p99: Duration,
    #[cfg(feature = "metrics")]
    #[serde(skip)]
    pub(crate) times: Times,
}

/// The times of a handler's calls, in steps that can be added to another engine's.
#[cfg(feature = "metrics")]
#[derive(Clone, Debug)]
pub(crate) struct Times {
    pub count: u64,
    pub sum: Duration,
    within: [u64; 13],
}

#[cfg(feature = "metrics")]
impl Times {
    /// From about 1 µs to 17 s, in nanoseconds. Each is where a bucket begins.
    fn bound(step: usize) -> u64 {
        1 << (10 + 2 * step)
    }

    fn new(counts: &[u64; BUCKETS], nanos: u64) -> Self {
        let within = std::array::from_fn(|step| counts[..bucket(Self::bound(step))].iter().sum());
        Self { count: counts.iter().sum(), sum: Duration::from_nanos(nanos), within }
    }

    /// Each bound, with how many calls stayed within it.
    pub fn steps(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..).map(Self::bound).map(Duration::from_nanos).zip(self.within).take(self.within.len())
    }
}

/// Each power of two of nanoseconds has 2 to this power buckets.
const PRECISION: u32 = 3;
const BUCKETS: usize = ((65 - PRECISION) << PRECISION) as usize;

/// A handler's untimed calls in a row should take no longer than this, and be no more than that.
const UNTIMED: (Duration, u64) = (Duration::from_micros(100), 16);

/// Picks the calls of one handler that are timed, of those that it answers at once.
#[derive(Default)]
pub(super) struct Sampler {
    /// How many calls lie between the last timed one and the next, and how many of them have passed.
    gap: u64,
    passed: u64,
}

impl Sampler {
    #[inline]
    pub fn is_due(&self) -> bool {
        self.passed >= self.gap
    }

    /// How many calls the next timed one stands for.
    pub fn weight(&self) -> u32 {
        1 + self.passed as u32
    }

    /// Records a call that was not timed.
    #[inline]
    pub fn count(&mut self, tally: &Tally, succeeded: bool) {
        self.passed += 1;
        tally.untimed.store(tally.untimed.load(Relaxed) + 1, Relaxed);
        tally.count_error(succeeded);
    }

    /// Records one that was. Its time stands for the calls before it too.
    pub fn record(&mut self, tally: &Tally, time: Duration, succeeded: bool) {
        tally.record(time, self.weight().into(), succeeded);
        tally.learn(time);
        let gap = Time::nanos_in(UNTIMED.0) / Time::nanos_in(time).max(1);
        *self = Self { gap: gap.min(UNTIMED.1), passed: 0 };
    }
}

#[repr(align(128))]
pub(super) struct Tally {
    timed: AtomicU64,
    /// Only the sampler writes this.
    untimed: AtomicU64,
    errors: AtomicU64,
    nanos: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
    /// Moving averages of the nanoseconds that the handler takes, and of their deviation. Two threads
    /// may lose each other's updates.
    typical: [AtomicU64; 2],
}

#[inline]
fn bucket(nanos: u64) -> usize {
    let shift = (nanos | 1).ilog2().saturating_sub(PRECISION);
    (u64::from(shift << PRECISION) + (nanos >> shift)) as usize
}

/// The most nanoseconds that fall into `bucket`.
fn ceiling(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    (((bucket - (shift << PRECISION)) as u64) << shift) + ((1 << shift) - 1)
}

impl Tally {
    pub fn new() -> Self {
        let [timed, untimed, errors, nanos] = Default::default();
        let buckets = [const { AtomicU64::new(0) }; BUCKETS];
        Self { timed, untimed, errors, nanos, buckets, typical: Default::default() }
    }

    /// The counts of several cores together.
    pub fn sum<'a>(tallies: impl Iterator<Item = &'a Self>) -> Self {
        let sum = Self::new();
        for (total, part) in tallies.flat_map(|tally| sum.counts().zip(tally.counts())) {
            total.fetch_add(part.load(Relaxed), Relaxed);
        }
        sum
    }

    fn counts(&self) -> impl Iterator<Item = &AtomicU64> {
        [&self.timed, &self.untimed, &self.errors, &self.nanos].into_iter().chain(&self.buckets)
    }

    /// Notes how long the handler took, from when it began.
    pub fn learn(&self, time: Duration) {
        let ([mean, deviation], nanos) =
            (self.typical.each_ref().map(|it| it.load(Relaxed)), Time::nanos_in(time));
        let mean = if mean == 0 { nanos } else { mean };
        self.typical[0].store(mean - mean / 8 + nanos / 8, Relaxed);
        self.typical[1].store(deviation - deviation / 8 + mean.abs_diff(nanos) / 8, Relaxed);
    }

    /// A time within which it mostly ends.
    pub fn estimate(&self) -> Duration {
        Duration::from_nanos(self.estimated_nanos())
    }

    #[inline]
    pub fn estimated_nanos(&self) -> u64 {
        let [mean, deviation] = self.typical.each_ref().map(|it| it.load(Relaxed));
        mean + mean / 8 + 2 * deviation
    }

    /// Records one call, whose time stands for `weight`.
    pub fn record(&self, time: Duration, weight: u64, succeeded: bool) {
        let nanos = Time::nanos_in(time);
        self.timed.fetch_add(1, Relaxed);
        self.buckets[bucket(nanos)].fetch_add(weight, Relaxed);
        self.nanos.fetch_add(nanos.saturating_mul(weight), Relaxed);
        self.count_error(succeeded);
    }

    #[inline]
    fn count_error(&self, succeeded: bool) {
        if !succeeded {
            self.errors.fetch_add(1, Relaxed);
        }
    }

    pub fn snapshot(&self, name: &'static str, header: Header) -> RpcStats {
        let counts = self.buckets.each_ref().map(|count| count.load(Relaxed));
        let weight: u64 = counts.iter().sum();
        let percentile = |percent: u64| {
            let mut left = (weight * percent).div_ceil(100);
            let reached = counts.iter().position(|count| {
                left = left.saturating_sub(*count);
                left == 0
            });
            Duration::from_nanos(reached.map_or(0, ceiling))
        };
        RpcStats {
            name,
            service: header.service.get(),
            version: header.version.get(),
            calls: self.timed.load(Relaxed) + self.untimed.load(Relaxed),
            errors: self.errors.load(Relaxed),
            mean: Duration::from_nanos(self.nanos.load(Relaxed) / weight.max(1)),
            p50: percentile(50),
            p99: percentile(99),
            #[cfg(feature = "metrics")]
            times: Times::new(&counts, self.nanos.load(Relaxed)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    use super::*;

    #[test]
    fn bucket_is_at_most_an_eighth_above_its_values() {
        for nanos in (0..5000).chain([1 << 40, u64::MAX]) {
            let top = ceiling(bucket(nanos));
            assert!(bucket(nanos) < BUCKETS && top >= nanos && top - nanos <= nanos / 8, "{nanos}");
        }
    }

    #[test]
    fn sampling_keeps_counts_exact_and_the_mean_close() {
        let (tally, mut sampler, mut timed) = (Tally::new(), Sampler::default(), 0);
        for call in 0..100_000u64 {
            let slow = BuildHasherDefault::<DefaultHasher>::new().hash_one(call).is_multiple_of(10);
            let time = Duration::from_nanos(if slow { 9_100 } else { 100 });
            timed += u32::from(sampler.is_due());
            match sampler.is_due() {
                true => sampler.record(&tally, time, call % 4 != 0),
                false => sampler.count(&tally, call % 4 != 0),
            }
        }
        let stats = tally.snapshot("name", crate::Rpc::<(), ()>::new("name").header());
        assert_eq!((stats.calls, stats.errors), (100_000, 25_000));
        assert!(
            timed < 10_000 && (850..1150).contains(&stats.mean.as_nanos()),
            "{timed} {stats:?}"
        );
    }

    #[test]
    fn percentiles_find_the_slow_tail() {
        let tally = Tally::new();
        (0..98).for_each(|_| tally.record(Duration::from_nanos(1023), 1, true));
        (0..2).for_each(|_| tally.record(Duration::from_nanos(65_535), 1, false));
        let stats = tally.snapshot("name", crate::Rpc::<(), ()>::new("name").header());
        assert_eq!((stats.calls, stats.errors), (100, 2));
        assert_eq!(
            [stats.p50, stats.p99, stats.mean].map(|time| time.as_nanos()),
            [1023, 65_535, 2313]
        );
    }
}
