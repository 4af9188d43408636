//! Which core gets a new link.
//!
//! Idle links cost a core nothing, so their number counts last. First comes whether a core is busy,
//! and then how many links it has just been given: clients that start together tend to work together.
//!
//! A crowd is dealt out by number alone. Its coming makes cores busy, and its peers get equal turns at
//! the engine's limits only if the cores have equally many.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use petasos_na::provider::Time;

/// A tick is 2 to this power nanoseconds: about 4 ms.
const TICK_SHIFT: u32 = 22;
/// A core is busy if it had work in this many of the last 32 ticks.
const BUSY_TICKS: u32 = 12;
/// Links that come within this time of each other's first start together.
const WAVE: Duration = Duration::from_secs(1);
/// A wave with this many links for each core is a crowd, and so is the wave that follows at once.
const CROWD: usize = 4;

/// The last tick in which a core had work, and below it a bit for each of the 32 up to that one. Only
/// that core writes it, once a tick.
#[derive(Default)]
pub(super) struct Activity(AtomicU64);

impl Activity {
    /// The tick of `now`, and the bits up to it.
    fn at(&self, now: Time) -> (u32, u32) {
        let (word, tick) = (self.0.load(Relaxed), now.nanos_since(Time::ZERO) >> TICK_SHIFT);
        // Another core may have read the clock before this one.
        let age = (tick as u32).wrapping_sub((word >> 32) as u32).cast_signed();
        let shift = if (-32..0).contains(&age) { 0 } else { age.cast_unsigned() };
        (tick as u32, (word as u32).unbounded_shl(shift))
    }

    pub fn note(&self, now: Time) {
        let (tick, bits) = self.at(now);
        if bits & 1 == 0 {
            self.0.store(u64::from(tick) << 32 | u64::from(bits | 1), Relaxed);
        }
    }

    pub fn is_busy(&self, now: Time) -> bool {
        self.at(now).1.count_ones() >= BUSY_TICKS
    }
}

/// The present wave.
#[derive(Default)]
pub(super) struct Placement {
    /// For each core, the links that it had at the start, and how many it has been given since.
    cores: Vec<(usize, usize)>,
    end: Option<Time>,
    follows_crowd: bool,
}

impl Placement {
    fn is_crowd(&self) -> bool {
        self.cores.iter().map(|(_, given)| given).sum::<usize>() >= CROWD * self.cores.len()
    }

    /// Each of `cores` is whether it is busy, and how many links it has.
    pub fn pick(&mut self, cores: impl Iterator<Item = (bool, usize)> + Clone, now: Time) -> usize {
        if self.end.is_none_or(|end| now >= end) {
            *self = Self {
                follows_crowd: self.end.is_some_and(|end| now < end + WAVE) && self.is_crowd(),
                cores: cores.clone().map(|(_, links)| (links, 0)).collect(),
                end: Some(now + WAVE),
            };
        }
        let crowded = self.follows_crowd || self.is_crowd();
        let loads = cores.zip(&self.cores).map(|((busy, links), &(had, given))| match crowded {
            true => (false, had + given, links),
            false => (busy, given, links),
        });
        let core = loads.enumerate().min_by_key(|(_, load)| *load).map_or(0, |(core, _)| core);
        self.cores[core].1 += 1;
        core
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    #[test]
    fn core_is_busy_during_steady_work_and_not_after_a_burst_or_a_rest() {
        let activity = Activity::default();
        (0..1000).for_each(|_| activity.note(at(1000)));
        assert!(!activity.is_busy(at(1000)));
        (1000..1100).for_each(|millis| activity.note(at(millis)));
        assert!(activity.is_busy(at(1090)) && activity.is_busy(at(1100)));
        assert!(!activity.is_busy(at(1300)));
    }

    #[test]
    fn links_avoid_busy_cores_then_each_other_and_then_idle_links() {
        let mut placement = Placement::default();
        let mut pick = |cores: [_; 3], millis| placement.pick(cores.into_iter(), at(millis));
        assert_eq!([0; 4].map(|it| pick([(true, 1), (false, 90), (false, 2)], it)), [2, 1, 2, 1]);
        assert_eq!(pick([(false, 9), (false, 90), (false, 2)], 2000), 2);
    }

    #[test]
    fn crowd_ends_up_even_though_it_keeps_the_first_core_busy() {
        let (mut placement, mut links) = (Placement::default(), [0; 3]);
        for millis in 0..3003 {
            links[placement.pick([true, false, false].into_iter().zip(links), at(millis))] += 1;
        }
        assert_eq!(links, [1001; 3]);
    }
}
