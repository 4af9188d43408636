//! Test data that is cheap to make and to compare, even in a debug build.

use std::sync::LazyLock;

/// A prime, so that no power-of-two misplacement lines up with the period.
const PERIOD: usize = 1_048_573;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..PERIOD).map(|_| next()).collect()
});

/// `len` bytes that differ by position and by `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    let mut start = (seed.wrapping_mul(7919) % PERIOD as u64) as usize;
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
