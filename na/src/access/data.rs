//! Pieces whose bytes travel in messages. Either side sends or receives them in the same way.
//!
//! A piece is looked up again for each frame, and a provider keeps no pointer between calls, so
//! memory that is reclaimed is never touched by what was already under way.

use zerocopy::IntoBytes;

use super::Piece;
use super::piece::Step;
use super::region::revoked;
use crate::copy;
use crate::error::Result;
use crate::frame::{Head, Kind, Side, violation};
use crate::link::{LinkId, wire};
use crate::provider::{Direction, OpId, PLACED_HEAD};
use crate::state::State;

impl State {
    /// Starts to move a piece in messages.
    pub(super) fn begin_messages(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        let region = piece.region.and_then(|region| self.regions.table.get(region));
        if piece.len > 0 && region.is_some_and(|region| region.memory.backing().is_some()) {
            piece.stage = Some(self.staging.take(piece.len, piece.side()));
        }
        match piece.direction {
            Direction::Pull => self.received(id, 0),
            // The owner answers an empty piece at once, so it must not queue behind other data.
            Direction::Push if piece.len == 0 && piece.side() == Side::Requester => {
                piece.step = Step::Finishing;
            }
            Direction::Push if piece.stage.is_some() => self.begin_staging(id),
            Direction::Push => self.begin_sending(id),
        }
    }

    pub(super) fn begin_sending(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        piece.step = Step::Sending(0);
        let link = piece.link;
        self.links.get_mut(link).into_iter().for_each(|link| link.lanes.sending.push_back(id));
        self.mark_dirty(link);
    }

    /// Sends one frame of the oldest piece that has data left.
    #[inline]
    pub fn pump_data(&mut self, link_id: LinkId) -> usize {
        let Some(link) = self.links.get_mut(link_id) else { return 0 };
        let Some(&id) = link.lanes.sending.front() else { return 0 };
        let Some(piece @ &mut Piece { step: Step::Sending(at), slot: Some(slot), len, .. }) =
            self.pieces.get_mut(id)
        else {
            link.lanes.sending.pop_front();
            return PLACED_HEAD;
        };
        let region = piece.region.and_then(|region| self.regions.table.get(region));
        let run = match &piece.stage {
            Some(stage) => stage.get(at..len),
            None => region.and_then(|region| region.memory.run(piece.offset + at as u64, len - at)),
        };
        let head = Head::new(Kind::Data, piece.side() as u8, slot, at as u32);
        let sent = match run.filter(|run| !run.is_empty()) {
            Some(run) => match wire!(self, link).map(|mut it| it.send_part(head.as_bytes(), run)) {
                Some(Ok(sent)) => sent,
                _ => return 0,
            },
            None => 0,
        };
        piece.step = Step::Sending(at + sent);
        if at + sent == len || sent == 0 {
            link.lanes.sending.pop_front();
            match piece.side() {
                _ if at + sent < len => self.fail_piece(id, revoked()),
                Side::Requester => piece.step = Step::Finishing,
                Side::Owner => self.conclude(id, Ok(())),
            }
        }
        sent + PLACED_HEAD
    }

    /// The piece that `len` bytes of data are for, and their offset in it. Data for a piece that
    /// was given up is still on its way for a while, and has none.
    fn destination(&self, link: LinkId, head: Head, len: usize) -> Result<Option<(OpId, usize)>> {
        let piece = self.piece_named(link, head)?.and_then(|id| Some((id, self.pieces.get(id)?)));
        let Some((id, piece @ &Piece { step: Step::Receiving(at), .. })) = piece else {
            return Ok(None);
        };
        if head.len.get() as usize != at || len > piece.len - at {
            return Err(violation("data is out of order, or beyond its piece"));
        }
        Ok(Some((id, at)))
    }

    pub fn on_data(&mut self, link: LinkId, head: Head, data: &[u8]) -> Result<()> {
        let Some((id, at)) = self.destination(link, head, data.len())? else { return Ok(()) };
        let Some(piece) = self.pieces.get_mut(id) else { return Ok(()) };
        if let Some(stage) = &mut piece.stage {
            copy::fill(&mut stage[at..], data);
        } else if let Some(region) =
            piece.region.and_then(|region| self.regions.table.get_mut(region))
        {
            region.memory.write(piece.offset + at as u64, data);
        }
        self.received(id, at + data.len());
        Ok(())
    }

    /// Where the body of a frame belongs, if it is data and that place is contiguous.
    pub fn place_data(&mut self, link: LinkId, head: &[u8], len: usize) -> Option<&mut [u8]> {
        self.on_frame_begun(link, head.len() + len).then_some(())?;
        let (head, _) = Head::parse(head).ok().filter(|(head, _)| head.kind == Kind::Data)?;
        let (id, at) = self.destination(link, head, len).ok()??;
        let piece = self.pieces.get_mut(id)?;
        match &mut piece.stage {
            Some(stage) => stage.get_mut(at..at + len),
            None => {
                let memory = &mut self.regions.table.get_mut(piece.region?)?.memory;
                memory.run_mut(piece.offset + at as u64, len).filter(|run| run.len() == len)
            }
        }
    }

    pub fn on_placed(&mut self, link: LinkId, head: &[u8], len: usize) -> Result<()> {
        // A piece that stopped receiving midway never starts again, so its gap is never counted.
        if self.hear(link).is_some()
            && let Some((id, at)) = self.destination(link, Head::parse(head)?.0, len)?
        {
            self.received(id, at + len);
        }
        Ok(())
    }

    fn received(&mut self, id: OpId, total: usize) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        piece.step = Step::Receiving(total);
        if total == piece.len && piece.side() == Side::Owner {
            if piece.stage.is_some() { self.begin_staging(id) } else { self.conclude(id, Ok(())) }
        }
    }
}
