//! The bytes that verified operations carry. They differ by position and by operation.
//!
//! Each block of a pattern is a window into one table of noise, so making or checking it is as fast
//! as copying. Where the window lies depends on the block's number and the operation's.

use std::sync::LazyLock;

use petasos::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

const BLOCK: usize = 4096;
/// A prime, so that data which is misplaced by a power of two never matches.
const WINDOWS: u64 = 65_521;

/// The noise, and its complement.
static TABLES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let mut state = 1_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    let noise: Vec<u8> = (0..WINDOWS as usize + BLOCK).map(|_| next()).collect();
    let complement = noise.iter().map(|byte| !byte).collect();
    [noise, complement]
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pattern {
    operation: u64,
    inverted: bool,
}

impl Pattern {
    pub fn of(operation: u64) -> Self {
        Self { operation, inverted: false }
    }

    /// The pattern that differs from this one in every byte.
    pub fn inverse(self) -> Self {
        Self { inverted: !self.inverted, ..self }
    }

    /// Its bytes from `position` to the end of that block, but no more than `limit`.
    fn run(self, position: u64, limit: usize) -> &'static [u8] {
        let (block, within) = (position / BLOCK as u64, position as usize % BLOCK);
        let window = (self.operation % WINDOWS * 257 + block % WINDOWS * 12_289) % WINDOWS;
        let table = &TABLES[usize::from(self.inverted)];
        &table[window as usize + within..][..limit.min(BLOCK - within)]
    }

    /// Fills `bytes` with its part from `position` on.
    pub fn fill(self, position: u64, bytes: &mut [u8]) {
        let mut done = 0;
        while done < bytes.len() {
            let run = self.run(position + done as u64, bytes.len() - done);
            bytes[done..][..run.len()].copy_from_slice(run);
            done += run.len();
        }
    }

    /// Fails unless `bytes` are its part from `position` on.
    pub fn check(self, position: u64, bytes: &[u8]) -> Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let at = position + done as u64;
            let run = self.run(at, bytes.len() - done);
            compare(at, &bytes[done..][..run.len()], run)?;
            done += run.len();
        }
        Ok(())
    }
}

/// Fails at the first difference between two slices, which begin at `position`.
pub fn compare(position: u64, found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let mut pairs = (position..).zip(found.iter().zip(expected));
    Err(match pairs.find(|(_, (found, expected))| found != expected) {
        Some((at, (found, expected))) => {
            mismatch(format!("byte {at} is {found:#04x}, not {expected:#04x}"))
        }
        None => mismatch(format!("{} bytes came, not {}", found.len(), expected.len())),
    })
}

pub fn mismatch(what: String) -> Error {
    Error::new(ErrorKind::Corrupted, what).context("verification failed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(pattern: Pattern, position: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(position, &mut bytes);
        bytes
    }

    #[test]
    fn parts_agree_with_the_whole() {
        let whole = bytes(Pattern::of(7), 0, 3 * BLOCK);
        assert_eq!(bytes(Pattern::of(7), 4001, 5000), whole[4001..9001]);
    }

    #[test]
    fn misplaced_or_stale_data_does_not_pass() {
        let data = bytes(Pattern::of(7), 0, 16);
        Pattern::of(7).check(0, &data).unwrap();
        assert!((0..64).all(|power| Pattern::of(7).check(1 << power, &data).is_err()));
        assert!((8..5000).all(|operation| Pattern::of(operation).check(0, &data).is_err()));
    }

    #[test]
    fn wrong_byte_is_named() {
        let mut data = bytes(Pattern::of(1), 100, 3 * BLOCK);
        data[9000] ^= 1;
        let error = Pattern::of(1).check(100, &data).unwrap_err();
        assert!(error.to_string().contains("byte 9100 is"), "{error}");
    }
}
