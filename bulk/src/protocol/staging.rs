//! The buffers that a fragment passes through if its memory is a file, a device or in pieces.
//!
//! The copy between such a buffer and a file or a device runs outside the lock, as a job.

use std::fmt;
use std::sync::Arc;

use petasos_na::provider::Direction;
use petasos_na::{Error, ErrorKind, Result, catch, out_of_memory};
use smallvec::SmallVec;

use super::events::FragmentId;
use super::frames::Side;
use super::regions::Pin;
use crate::memory::Backing;

/// While our own transfers use this many buffers, each link gets only one. A peer's fragments neither
/// wait nor count, or one engine could hold up another; the number that it may open bounds them.
const CROWDED: usize = 64;
/// How many buffers are kept for reuse.
const MAX_SPARE: usize = 8;

/// Runs of memory that are shorter than this are packed before they are sent.
pub(super) const SHORT_RUN: usize = 32 << 10;
/// How much is packed at a time. It stays in the cache, and the peer takes it while the next is packed.
pub(super) const PACKED: usize = 128 << 10;

/// Where a fragment lies in its region: the offset and length of each range.
pub(super) type Ranges = SmallVec<[(u64, usize); 1]>;

#[derive(Default)]
pub(super) struct Staging {
    spare: Vec<Vec<u8>>,
    ours: usize,
}

impl Staging {
    pub fn is_crowded(&self) -> bool {
        self.ours >= CROWDED
    }

    #[cfg(test)]
    pub fn ours(&self) -> usize {
        self.ours
    }

    /// A buffer of at least `len` bytes.
    pub fn take(&mut self, len: usize, side: Side) -> Result<Vec<u8>> {
        let mut stage = self.spare.pop().unwrap_or_default();
        stage.try_reserve(len.saturating_sub(stage.len())).map_err(|_| out_of_memory(len))?;
        stage.resize(stage.len().max(len), 0);
        self.ours += usize::from(side == Side::Requester);
        Ok(stage)
    }

    pub fn give_back(&mut self, stage: Vec<u8>, side: Side) {
        self.ours -= usize::from(side == Side::Requester);
        if self.spare.len() < MAX_SPARE {
            self.spare.push(stage);
        }
    }
}

/// Each range's offset in the region, with its part of `stage`.
pub(super) fn parts<'a>(
    ranges: &Ranges,
    mut stage: &'a mut [u8],
) -> impl Iterator<Item = (u64, &'a mut [u8])> {
    ranges.iter().map_while(move |(offset, len)| Some((*offset, stage.split_off_mut(..*len)?)))
}

/// A copy to or from a file or a device.
pub struct StagingJob {
    /// What it is for.
    pub fragment: FragmentId,
    pub(super) pin: Pin,
    /// Dropped before the pin, so that the storage's user can have it back.
    pub(super) backing: Option<Arc<dyn Backing>>,
    pub(super) direction: Direction,
    pub(super) ranges: Ranges,
    pub(super) stage: Vec<u8>,
    pub(super) result: Result<()>,
}

impl StagingJob {
    /// Whether it waits for a disk or a device, and so must not run in a progress loop.
    pub fn may_block(&self) -> bool {
        self.backing.is_some()
    }

    /// Makes the copy. This runs the program's code.
    pub fn run(&mut self) {
        let Some(backing) = self.backing.take() else { return };
        let copy = |(offset, part): (u64, &mut [u8])| match self.direction {
            Direction::Pull => backing.write(offset, part),
            Direction::Push => backing.read(offset, part),
        };
        // A device's error is the program's code too.
        let result = catch(|| Ok(parts(&self.ranges, &mut self.stage).try_for_each(copy)?))
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "it panicked")));
        self.result = result.map_err(|it| it.context("a copy to or from a file or device failed"));
    }
}

impl fmt::Debug for StagingJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StagingJob").field("fragment", &self.fragment).finish_non_exhaustive()
    }
}
