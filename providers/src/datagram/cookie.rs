//! Numbers that a stranger cannot guess: handshake cookies and incarnations.

use std::hash::{BuildHasher, Hash, RandomState};

use petasos_na::provider::Time;

/// A cookie is good in the period of its making and in the next.
const PERIOD_SECONDS: u64 = 30;

/// A random key for the standard library's keyed hash.
#[derive(Default)]
pub(super) struct Secret {
    key: RandomState,
    incarnations: u64,
}

impl Secret {
    pub fn incarnation(&mut self) -> u32 {
        self.incarnations += 1;
        self.key.hash_one(self.incarnations) as u32
    }

    /// What `client` must repeat to prove that it receives at its address.
    pub fn cookie(&self, client: impl Hash, now: Time) -> u64 {
        self.key.hash_one((period(now), client))
    }

    pub fn made(&self, cookie: u64, client: impl Hash, now: Time) -> bool {
        let periods = [period(now), period(now).wrapping_sub(1)];
        periods.iter().any(|period| self.key.hash_one((period, &client)) == cookie)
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
    fn cookie_is_good_for_one_client_and_a_short_while() {
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let secret = Secret::default();
        let cookie = secret.cookie("client", at(29));
        assert!(secret.made(cookie, "client", at(59)));
        assert!(!secret.made(cookie, "client", at(60)));
        assert!(!secret.made(cookie, "another", at(29)));
        assert!(!Secret::default().made(cookie, "client", at(29)));
    }
}
