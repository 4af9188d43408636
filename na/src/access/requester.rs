//! The owner's answers, as the side that opened a piece receives them.

use zerocopy::little_endian::U64;

use super::piece::Step;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::{Head, Kind, Side, take, take_grant, violation};
use crate::link::LinkId;
use crate::provider::{Direction, OpId};
use crate::state::{Chore, State};

impl State {
    fn our_piece(&self, link: LinkId, head: Head) -> Result<OpId> {
        let piece = self.piece_at(link, Side::Owner, head.slot.get());
        piece.ok_or_else(|| violation("an answer to no piece"))
    }

    pub fn on_grant(&mut self, link: LinkId, head: Head, mut rest: &[u8]) -> Result<()> {
        let (id, grant) = (self.our_piece(link, head)?, take_grant(&mut rest)?);
        match self.step(id) {
            Some(Step::Deciding) => {
                self.set_step(id, Step::Starting(grant));
                self.chores.push_back(Chore::Start(id));
                Ok(())
            }
            Some(Step::Aborting) => Ok(()),
            _ => Err(violation("a grant that nobody asked for")),
        }
    }

    /// Gives a grant back after using it. Only a checksum makes us wait for the owner.
    pub(super) fn release_grant(&mut self, id: OpId) {
        let confirm = self.pieces.get(id).is_some_and(|piece| piece.checksum);
        self.tell_peer(id, Kind::Release, confirm.into(), &[]);
        if confirm { self.set_step(id, Step::Finishing) } else { self.piece_succeeded(id, 0) }
    }

    pub fn on_done(&mut self, link: LinkId, head: Head, mut rest: &[u8]) -> Result<()> {
        let id = self.our_piece(link, head)?;
        let Some(piece) = self.pieces.get(id) else { return Ok(()) };
        let (step, ticket, len) = (piece.step, piece.ticket, piece.len);
        let to_store = piece.direction == Direction::Pull && piece.stage.is_some();
        let result = match (head.flag, step) {
            (1.., _) | (_, Step::Aborting) => Err(head.read_error(rest)),
            (0, Step::Lent(_) | Step::Finishing) => Ok(take::<U64>(&mut rest)?.get()),
            (0, Step::Receiving(got)) if got == len => Ok(take::<U64>(&mut rest)?.get()),
            (0, _) => return Err(violation("a piece was called done too early")),
        };
        self.close_slot(id);
        self.end_loan(id);
        match result {
            Err(refusal) => {
                ticket.into_iter().for_each(|ticket| self.note_refusal(ticket));
                self.fail_piece(id, refusal);
            }
            Ok(theirs) if self.checksum(id).is_some_and(|ours| u64::from(ours) != theirs) => {
                let text = "the checksums of the two ends differ; run \"petasos doctor\" on both";
                self.fail_piece(id, Error::new(ErrorKind::Corrupted, text));
            }
            Ok(_) if to_store => self.begin_staging(id),
            Ok(value) => {
                self.counters.bytes_direct += if let Step::Lent(_) = step { len as u64 } else { 0 };
                self.piece_succeeded(id, value);
            }
        }
        Ok(())
    }
}
