//! Pieces of files and device memory, which pass through a buffer of the engine's.
//!
//! The copy between that buffer and the storage runs outside the lock, as a job of the round.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::frame::Side;
use crate::link::LinkId;
use crate::memory::Backing;
use crate::provider::{Direction, OpId};
use crate::state::State;
use crate::unwind::catch;

use super::piece::Step;

/// Our own transfers wait while they use this many buffers. A peer's neither wait nor count, or one
/// engine could hold up another; the number of pieces that it may open bounds them.
const MAX_IN_USE: usize = 64;
/// How many buffers are kept for reuse.
const MAX_SPARE: usize = 8;

#[derive(Default)]
pub(crate) struct Staging {
    spare: Vec<Vec<u8>>,
    in_use: usize,
    /// Links with a transfer that waits for a buffer.
    waiting: Vec<LinkId>,
}

impl Staging {
    /// If there is no room, `link` is pumped again once there is.
    pub(super) fn has_room_for(&mut self, link: LinkId) -> bool {
        if self.in_use >= MAX_IN_USE && !self.waiting.contains(&link) {
            self.waiting.push(link);
        }
        self.in_use < MAX_IN_USE
    }

    /// A buffer of at least `len` bytes.
    pub(super) fn take(&mut self, len: usize, side: Side) -> Vec<u8> {
        self.in_use += usize::from(side == Side::Requester);
        let mut stage = self.spare.pop().unwrap_or_default();
        stage.resize(stage.len().max(len), 0);
        stage
    }
}

pub(crate) struct StagingJob {
    piece: OpId,
    /// Dropped before the piece ends, so that the storage's user can have it back.
    backing: Option<Arc<dyn Backing>>,
    direction: Direction,
    offset: u64,
    len: usize,
    stage: Vec<u8>,
    result: Result<()>,
}

impl StagingJob {
    pub fn run(&mut self) {
        let Some(backing) = self.backing.take() else { return };
        let stage = &mut self.stage[..self.len];
        let mut copy = || match self.direction {
            Direction::Pull => backing.write(self.offset, stage),
            Direction::Push => backing.read(self.offset, stage),
        };
        // A device's error is the program's code too.
        let result = catch(|| copy().map_err(Error::from))
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "it panicked")));
        self.result = result.map_err(|it| it.context("a copy to or from a file or device failed"));
    }
}

impl State {
    pub(super) fn begin_staging(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        let region = piece.region.and_then(|region| self.regions.table.get(region));
        if let Some(backing) = region.and_then(|region| region.memory.backing())
            && let Some(stage) = piece.stage.take()
        {
            piece.step = Step::Staging;
            let (direction, offset, len) = (piece.direction, piece.offset, piece.len);
            let (backing, result) = (Some(backing.clone()), Ok(()));
            self.batch.copies.push(StagingJob {
                piece: id,
                backing,
                direction,
                offset,
                len,
                stage,
                result,
            });
        }
    }

    pub fn end_staging(&mut self, job: StagingJob) {
        let id = job.piece;
        let Some(piece) = self.pieces.get_mut(id) else { return };
        piece.stage = Some(job.stage);
        let ours = piece.ticket.is_some();
        if self.resume_piece(id, job.result) {
            match job.direction {
                Direction::Push => self.begin_sending(id),
                Direction::Pull if ours => self.piece_succeeded(id, 0),
                Direction::Pull => self.conclude(id, Ok(())),
            }
        }
    }

    pub(super) fn return_stage(&mut self, stage: Vec<u8>, side: Side) {
        self.staging.in_use -= usize::from(side == Side::Requester);
        if self.staging.spare.len() < MAX_SPARE {
            self.staging.spare.push(stage);
        }
        for link in std::mem::take(&mut self.staging.waiting) {
            self.mark_dirty(link);
        }
    }
}
