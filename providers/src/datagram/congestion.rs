//! What a sender learns about the path: how long a round trip takes, and how much it carries.

use std::time::Duration;

use super::packet::Number;

/// The longest that a receiver waits for a reply on which to acknowledge a lone packet.
pub(super) const ACK_DELAY: Duration = Duration::from_micros(500);

/// The timeout until a round trip has been measured.
pub(super) const FIRST_TIMEOUT: Duration = Duration::from_millis(10);
const MIN_TIMEOUT: Duration = Duration::from_micros(200);
const MAX_TIMEOUT: Duration = Duration::from_secs(1);

/// Timeouts in a row after which the peer is given up: about two minutes' worth. They are counted,
/// not timed, so that a process that was stopped does not blame its peers.
pub(super) const MAX_TIMEOUTS: u32 = 130;

const FIRST_WINDOW: usize = 32;
const MIN_WINDOW: usize = 4;

/// `timeout`, doubled for each time that it has run out.
pub(super) fn backed_off(timeout: Duration, timeouts: u32) -> Duration {
    (timeout.min(MAX_TIMEOUT) * (1 << timeouts.min(16))).min(MAX_TIMEOUT)
}

/// A moving estimate of the round-trip time.
#[derive(Default)]
pub(super) struct RoundTrip {
    /// The mean and the mean deviation, in nanoseconds.
    estimate: Option<(u64, u64)>,
}

impl RoundTrip {
    pub fn measure(&mut self, sample: Duration) {
        let sample = sample.min(MAX_TIMEOUT).as_nanos() as u64;
        self.estimate = Some(self.estimate.map_or((sample, sample / 2), |(mean, deviation)| {
            ((7 * mean + sample) / 8, (3 * deviation + mean.abs_diff(sample)) / 4)
        }));
    }

    /// How long an answer may take.
    pub fn timeout(&self) -> Duration {
        self.estimate.map_or(FIRST_TIMEOUT, |(mean, deviation)| {
            Duration::from_nanos(mean + 4 * deviation).max(MIN_TIMEOUT)
        })
    }

    /// The age at which a packet that a later one has overtaken counts as lost.
    pub fn patience(&self) -> Duration {
        self.estimate.map_or(FIRST_TIMEOUT, |(mean, _)| Duration::from_nanos(mean + mean / 4))
    }
}

/// How many packets may be in flight. It doubles each round trip until the first loss, then grows
/// by one, and gives up three tenths for each round trip with a loss.
pub(super) struct Window {
    packets: usize,
    threshold: usize,
    /// Acknowledged packets that have not yet earned a step.
    credit: usize,
    /// While recovering: the last transmission made under the window that was too wide.
    recovering: Option<Number>,
}

impl Window {
    pub fn new() -> Self {
        Self { packets: FIRST_WINDOW, threshold: usize::MAX, credit: 0, recovering: None }
    }

    pub fn packets(&self) -> usize {
        self.packets
    }

    /// `arrived` of `in_flight` packets were acknowledged.
    pub fn grow(&mut self, arrived: usize, in_flight: usize) {
        // A window that is not used proves nothing about the path.
        if self.recovering.is_some() || 2 * in_flight < self.packets {
            return;
        }
        if self.packets < self.threshold {
            self.packets += arrived;
            return;
        }
        self.credit += arrived;
        if self.credit >= self.packets {
            self.credit -= self.packets;
            self.packets += 1;
        }
    }

    /// Transmission `lost` was lost, and `latest` is the last one made.
    pub fn shrink(&mut self, lost: Number, latest: Number) {
        if self.recovering.is_none_or(|until| lost.is_after(until)) {
            self.packets = (self.packets * 7 / 10).max(MIN_WINDOW);
            (self.threshold, self.credit, self.recovering) = (self.packets, 0, Some(latest));
        }
    }

    /// The fate of every transmission before `serial` is known.
    pub fn settle(&mut self, serial: Number) {
        self.recovering.take_if(|until| serial.is_after(*until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losses_of_one_round_trip_shrink_the_window_once() {
        let mut window = Window::new();
        window.shrink(Number(3), Number(32));
        window.shrink(Number(32), Number(40));
        assert_eq!(window.packets(), 22);
        window.shrink(Number(33), Number(50));
        assert_eq!(window.packets(), 15);
    }

    #[test]
    fn window_grows_only_while_it_is_used() {
        let mut window = Window::new();
        window.grow(2, 2);
        assert_eq!(window.packets(), 32);
        window.grow(32, 32);
        assert_eq!(window.packets(), 64);
        window.shrink(Number(1), Number(1));
        window.settle(Number(2));
        window.grow(44, 44);
        assert_eq!(window.packets(), 45);
    }

    #[test]
    fn timeout_follows_the_measurements_and_backs_off_to_a_limit() {
        let mut round_trip = RoundTrip::default();
        (0..100).for_each(|_| round_trip.measure(Duration::from_millis(40)));
        assert_eq!(round_trip.timeout(), Duration::from_millis(40));
        assert_eq!(backed_off(round_trip.timeout(), 2), Duration::from_millis(160));
        assert_eq!(backed_off(MIN_TIMEOUT, u32::MAX), MAX_TIMEOUT);
    }
}
