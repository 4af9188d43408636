//! What goes wrong on a simulated network, and the dice that decide when.

use std::time::Duration;

use petasos_na::provider::{Direct, Fence};

/// What goes wrong on a simulated network. The default is a delay of up to 100 µs and no fault.
///
/// Start from the default, and set fields. A chance runs from 0 (never) to 1 (always).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SimFaults {
    /// The longest that a frame, a one-sided access or its completion takes. Each draws its own
    /// delay, so completions overtake one another; a link's frames stay in order.
    pub delay: Duration,
    /// The chance that a frame is lost and breaks its link.
    pub broken_links: f64,
    /// The chance that a one-sided operation stops half way with an error completion.
    pub error_completions: f64,
    /// The chance that a completion is held back, for up to [`lateness`](Self::lateness).
    pub late_completions: f64,
    /// The chance that a completion comes again, up to [`lateness`](Self::lateness) afterwards.
    pub repeated_completions: f64,
    /// The chance that a completion brings along one for an operation that was never started.
    pub forged_completions: f64,
    /// The longest that a late or repeated completion takes.
    pub lateness: Duration,
    /// The chance that memory cannot be registered.
    pub failed_registrations: f64,
    /// The chance that one bit flips in a piece of a bulk transfer.
    pub flipped_bits: f64,
}

impl Default for SimFaults {
    fn default() -> Self {
        Self {
            delay: Duration::from_micros(100),
            broken_links: 0.0,
            error_completions: 0.0,
            late_completions: 0.0,
            repeated_completions: 0.0,
            forged_completions: 0.0,
            lateness: Duration::from_secs(1),
            failed_registrations: 0.0,
            flipped_bits: 0.0,
        }
    }
}

/// The kind of fabric that a simulated network stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimFabric {
    /// Peers read and write one-sidedly, and the owner can revoke their access, as with verbs.
    #[default]
    ReadWrite,
    /// Peers only read one-sidedly, and the owner can revoke their access, as with shm.
    ReadOnly,
    /// Peers read one-sidedly until the owner closes the link.
    FencedByClose,
    /// Nothing stops a peer's read, so memory that is that is lent when a link ends is quarantined.
    Unfenced,
    /// There is no one-sided access, as with tcp.
    Messages,
}

impl SimFabric {
    pub(super) fn fence(self) -> Option<Fence> {
        match self {
            Self::ReadWrite | Self::ReadOnly => Some(Fence::Revoke),
            Self::FencedByClose => Some(Fence::Close),
            Self::Unfenced => Some(Fence::None),
            Self::Messages => None,
        }
    }

    /// The limits are low, so that small transfers meet them. Advance grants have a real fabric's.
    pub(super) fn direct(self) -> Option<Direct> {
        let (fence, put) = (self.fence()?, self == Self::ReadWrite);
        Some(Direct {
            fence,
            put,
            threshold: 1024,
            max_len: 64 << 10,
            max_advance: 4 << 20,
            get_alignment: 1,
        })
    }
}

/// Seeded random numbers, by SplitMix64.
#[derive(Debug)]
pub(super) struct Dice(pub u64);

impl Dice {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        chance > 0.0 && ((self.next() >> 11) as f64) < chance * (1u64 << 53) as f64
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        let nanos = (longest.as_nanos() + 1).min(u64::MAX.into()) as u64;
        Duration::from_nanos(self.next() % nanos)
    }

    /// With the given chance, a number for [`flip`].
    pub fn flip(&mut self, chance: f64) -> Option<u64> {
        self.chance(chance).then(|| self.next())
    }
}

/// Flips the bit of `bytes` that `roll` picks, if any.
pub(super) fn flip(bytes: &mut [u8], roll: Option<u64>) {
    if let Some(roll) = roll.filter(|_| !bytes.is_empty()) {
        bytes[(roll >> 3) as usize % bytes.len()] ^= 1 << (roll & 7);
    }
}
