//! Numbers that a stranger cannot guess: handshake cookies and incarnations.

use std::hash::{BuildHasher, Hash, RandomState};

use petasos_na::provider::Time;

use super::lane;

/// A cookie is good in the period of its making and in the next.
const PERIOD_SECONDS: u64 = 30;

/// A random key for the standard library's keyed hash.
#[derive(Default)]
pub(super) struct Secret {
    key: RandomState,
    incarnations: u64,
}

impl Secret {
    /// One for another core, which knows the same cookies.
    pub fn for_lane(&self, lane: usize) -> Self {
        Self { key: self.key.clone(), incarnations: (lane as u64) << 48 }
    }

    pub fn incarnation(&mut self) -> u32 {
        self.incarnations += 1;
        self.key.hash_one(self.incarnations) as u32
    }

    /// What `client` must repeat to prove that it receives at its address. It is good in one lane.
    pub fn cookie(&self, client: impl Hash, lane: usize, now: Time) -> u64 {
        self.sign(client, lane, period(now))
    }

    fn sign(&self, client: impl Hash, lane: usize, period: u64) -> u64 {
        lane::cookie(self.key.hash_one((period, lane, client)), lane)
    }

    pub fn made(&self, cookie: u64, client: impl Hash, lane: usize, now: Time) -> bool {
        let periods = [period(now), period(now).wrapping_sub(1)];
        periods.iter().any(|period| self.sign(&client, lane, *period) == cookie)
    }
}

fn period(now: Time) -> u64 {
    (now - Time::ZERO).as_secs() / PERIOD_SECONDS
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn cookie_is_good_for_one_client_one_lane_and_a_short_while() {
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let secret = Secret::default();
        let cookie = secret.cookie("client", 2, at(29));
        assert!(secret.for_lane(2).made(cookie, "client", 2, at(59)));
        assert!(!secret.made(lane::cookie(cookie, 1), "client", 1, at(29)));
        assert!(!secret.made(cookie, "client", 2, at(60)));
        assert!(!secret.made(cookie, "another", 2, at(29)));
        assert!(!Secret::default().made(cookie, "client", 2, at(29)));
    }
}
