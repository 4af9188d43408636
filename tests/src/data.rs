//! Test data that is cheap to make and to compare, even in a debug build.

use std::sync::LazyLock;

/// A prime, so that no power-of-two misplacement lines up with the period.
const PERIOD: usize = 1_048_573;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random::new(0x9e37_79b9_7f4a_7c15);
    let mut bytes = Vec::with_capacity(PERIOD + 4);
    while bytes.len() < PERIOD {
        bytes.extend_from_slice(&(random.below(1 << 32) as u32).to_le_bytes());
    }
    bytes
});

/// Numbers that follow from a seed.
#[derive(Debug)]
pub struct Random(u64);

impl Random {
    /// The numbers of this seed.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The next number under `bound`, which is at most 2³².
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.0 >> 32) * bound) >> 32
    }
}

/// `len` bytes that differ by position and by `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    pattern_at(seed, 0, len)
}

/// The same, from `offset` on.
pub fn pattern_at(seed: u64, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    let mut start = ((seed.wrapping_mul(7919) % PERIOD as u64 + offset) % PERIOD as u64) as usize;
    while bytes.len() < len {
        bytes.extend_from_slice(&NOISE[start..PERIOD.min(start + len - bytes.len())]);
        start = 0;
    }
    bytes
}

/// Asserts equality without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    if got != expected {
        let first = got.iter().zip(expected).position(|(got, expected)| got != expected);
        panic!("{what:?}: {} bytes for {}, differing at {first:?}", got.len(), expected.len());
    }
}
