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

/// A [`Shape`](petasos::Shape), with the indices that it should pick worked out the slow way.
#[derive(Debug)]
pub struct View(usize, Vec<(usize, isize)>);

impl View {
    /// The length of the arrays that views are of.
    pub const ROOM: usize = 160_000;

    /// As `Shape::strided`.
    pub fn new(start: usize, axes: &[(usize, isize)]) -> Self {
        Self(start, axes.to_vec())
    }

    /// The shape.
    pub fn shape(&self) -> petasos::Shape {
        petasos::Shape::strided(self.0, self.1.iter().copied())
    }

    /// The indices, in order.
    pub fn indices(&self) -> Vec<usize> {
        self.1.iter().fold(vec![self.0], |starts, &(count, stride)| {
            let along =
                |it: usize| (0..count as isize).map(move |n| it.wrapping_add_signed(n * stride));
            starts.into_iter().flat_map(along).collect()
        })
    }

    /// What an array of zeros holds once this view of `1, 2, 3, ..` is copied to `other` of it.
    pub fn copied_to(&self, other: &Self) -> Vec<u32> {
        let mut array = vec![0; Self::ROOM];
        for (from, to) in self.indices().into_iter().zip(other.indices()) {
            array[to] = from as u32 + 1;
        }
        array
    }
}
