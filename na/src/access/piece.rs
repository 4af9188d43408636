//! A piece of a transfer as one side sees it, and the ways in which it can end early.

use std::time::Duration;

use super::RegionId;
use crate::error::{Error, Result};
use crate::frame::{Head, Kind, Side, violation};
use crate::link::LinkId;
use crate::provider::{Direction, Fence, Grant, OpId};
use crate::state::{Chore, State, TicketId};

pub(crate) struct Piece {
    pub(super) link: LinkId,
    /// `None` once the peer is done with the piece, or gone.
    pub(super) slot: Option<u16>,
    /// The transfer that it is part of, on the requester's side.
    pub(super) ticket: Option<TicketId>,
    /// `Pull` if the bytes come into this side's memory, whichever side began it.
    pub(super) direction: Direction,
    /// The memory that it pins, until it no longer needs it.
    pub(super) region: Option<RegionId>,
    pub(super) offset: u64,
    pub(super) len: usize,
    pub(super) step: Step,
    pub(super) checksum: bool,
    /// Whether it counts against the link's window.
    pub(super) windowed: bool,
    /// Its bytes, if the region's must be staged.
    pub(super) stage: Option<Vec<u8>>,
    /// Why it must stop, if it was told so at a step that cannot be interrupted.
    pub(super) failure: Option<Error>,
    /// How long the peer has kept its loan of borrowed memory since then.
    pub(super) overdue: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Touches no memory: waits for a grant, or is about to decide what to do.
    Deciding,
    /// The peer holds a grant to our memory.
    Lent(Grant),
    /// The owner took its grant back, and waits to hear that the requester is done with it.
    Recalled,
    /// Has the peer's grant, and is about to use it.
    Starting(Grant),
    /// The provider is moving the bytes.
    Direct,
    /// Its bytes are being copied between the stage and the backing, outside the lock.
    Staging,
    /// With the number of bytes so far.
    Sending(usize),
    Receiving(usize),
    /// The requester has done its part, and waits for `Done`.
    Finishing,
    /// The requester has given up, and waits for `Done` to free the slot.
    Aborting,
}

impl Piece {
    pub(super) fn new(link: LinkId, slot: u16, direction: Direction, len: usize) -> Self {
        Self {
            link,
            slot: Some(slot),
            ticket: None,
            direction,
            region: None,
            offset: 0,
            len,
            step: Step::Deciding,
            checksum: false,
            windowed: false,
            stage: None,
            failure: None,
            overdue: Duration::ZERO,
        }
    }

    pub(super) fn side(&self) -> Side {
        if self.ticket.is_some() { Side::Requester } else { Side::Owner }
    }

    /// Whether something that we cannot stop is using its memory.
    pub(super) fn is_occupied(&self) -> bool {
        matches!(self.step, Step::Direct | Step::Staging)
    }
}

impl State {
    pub(super) fn add_piece(&mut self, piece: Piece) -> OpId {
        let region = piece.region;
        let id = self.pieces.insert(piece);
        if let Some(region) = region.and_then(|region| self.regions.table.get_mut(region)) {
            region.pins.push(id);
        }
        id
    }

    /// The piece that a frame from the peer is about. `sender` is the peer's side of it.
    pub(super) fn piece_at(&self, link: LinkId, sender: Side, slot: u16) -> Option<OpId> {
        let lanes = &self.links.get(link)?.lanes;
        match sender {
            Side::Requester => *lanes.theirs.get(usize::from(slot))?,
            Side::Owner => lanes.ours.get(slot.into()).copied(),
        }
    }

    /// The same, for the frames that carry their sender's side.
    pub(super) fn piece_named(&self, link: LinkId, head: Head) -> Result<Option<OpId>> {
        match head.flag {
            0 => Ok(self.piece_at(link, Side::Requester, head.slot.get())),
            1 => Ok(self.piece_at(link, Side::Owner, head.slot.get())),
            _ => Err(violation("a frame is from neither side of its piece")),
        }
    }

    pub(super) fn step(&self, id: OpId) -> Option<Step> {
        self.pieces.get(id).map(|piece| piece.step)
    }

    pub(super) fn set_step(&mut self, id: OpId, step: Step) {
        self.pieces.get_mut(id).into_iter().for_each(|piece| piece.step = step);
    }

    /// Sends the peer a frame about a piece, if it still knows of it.
    pub(super) fn tell_peer(&mut self, id: OpId, kind: Kind, flag: u8, body: &[u8]) {
        if let Some(&Piece { link, slot: Some(slot), .. }) = self.pieces.get(id) {
            self.send_control(link, Head::new(kind, flag, slot, 0).with(&[body]));
        }
    }

    /// Frees a piece's slot on its link.
    pub(super) fn close_slot(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        let (Some(slot), Some(link)) = (piece.slot.take(), self.links.get_mut(piece.link)) else {
            return;
        };
        link.lanes.sending.retain(|other| *other != id);
        if piece.side() == Side::Owner {
            link.lanes.theirs[usize::from(slot)] = None;
            return;
        }
        link.lanes.ours.try_remove(slot.into());
        link.lanes.window -= if piece.windowed { piece.len } else { 0 };
        if !link.lanes.transfers.is_empty() {
            let link = piece.link;
            self.mark_dirty(link);
        }
    }

    /// Lets go of a piece's memory.
    pub(super) fn release_memory(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        let (region, stage, side) = (piece.region.take(), piece.stage.take(), piece.side());
        stage.into_iter().for_each(|stage| self.return_stage(stage, side));
        region.into_iter().for_each(|region| self.unpin(region, id));
    }

    pub fn remove_piece(&mut self, id: OpId) {
        self.close_slot(id);
        self.release_memory(id);
        self.pieces.remove(id);
    }

    /// Ends a loan that the borrower is done with, or that we can end by ourselves.
    pub(super) fn end_loan(&mut self, id: OpId) {
        if let Some(piece) = self.pieces.get_mut(id)
            && let Step::Lent(grant) = piece.step
        {
            piece.step = Step::Deciding;
            self.chores.push_back(Chore::Recall(piece.link, grant));
        }
    }

    fn fence(&self, link: LinkId) -> Option<Fence> {
        Some(self.ports.get(self.links.get(link)?.port)?.direct?.fence)
    }

    /// Stops a piece as soon as that is safe, and tells the peer.
    pub(super) fn interrupt_piece(&mut self, id: OpId, cause: Error) {
        let Some(piece) = self.pieces.get(id) else { return };
        let (side, lent) = (piece.side(), matches!(piece.step, Step::Lent(_)));
        if piece.is_occupied() || lent && self.fence(piece.link) != Some(Fence::Revoke) {
            self.pieces
                .get_mut(id)
                .into_iter()
                .for_each(|it| _ = it.failure.get_or_insert(cause.clone()));
            return;
        }
        if piece.slot.is_none() {
            return self.remove_piece(id);
        }
        if piece.step == Step::Aborting {
            return;
        }
        self.end_loan(id);
        self.release_memory(id);
        match side {
            // The requester may be about to reuse the slot, so the owner must not speak first.
            Side::Owner if lent => self.set_step(id, Step::Recalled),
            Side::Owner => self.conclude(id, Err(cause)),
            Side::Requester => {
                self.set_step(id, Step::Aborting);
                self.tell_peer(id, Kind::Abort, 0, &[]);
            }
        }
    }

    /// Counts a tick against each loan or one-sided transfer that a scope over borrowed memory is waiting for, and
    /// returns the longest such wait. A scope has no timeout, so in the end the link must close.
    pub fn age_overdue_loans(&mut self, link: LinkId, tick: Duration) -> Duration {
        let mut longest = Duration::ZERO;
        let lanes = self.links.get(link).map(|link| &link.lanes);
        for id in lanes.into_iter().flat_map(|lanes| lanes.theirs.iter().flatten()) {
            if let Some(
                piece @ &mut Piece { step: Step::Lent(_) | Step::Direct, failure: Some(_), .. },
            ) = self.pieces.get_mut(*id)
                && let Some(region) = piece.region.and_then(|id| self.regions.table.get(id))
                && region.memory.is_borrowed()
            {
                piece.overdue += tick;
                longest = longest.max(piece.overdue);
            }
        }
        longest
    }

    /// Ends a piece that failed on this side, and with it the transfer if that is ours.
    pub(super) fn fail_piece(&mut self, id: OpId, cause: Error) {
        if let Some(ticket) = self.pieces.get(id).and_then(|piece| piece.ticket) {
            self.abort(ticket, cause.clone());
        }
        self.interrupt_piece(id, cause);
    }

    /// Takes a piece out of a step that could not be interrupted. Returns whether it may go on.
    pub(super) fn resume_piece(&mut self, id: OpId, result: Result<()>) -> bool {
        let Some(piece) = self.pieces.get_mut(id) else { return false };
        piece.step = Step::Deciding;
        let failure = piece.failure.take().or(result.err());
        failure.map(|cause| self.fail_piece(id, cause)).is_none()
    }

    /// Ends the transfers and pieces of a link that has closed.
    pub fn end_transfers(&mut self, link: LinkId, cause: &Error) {
        let unfenced = self.fence(link) == Some(Fence::None);
        let Some(lanes) = self.links.get_mut(link).map(|link| &mut link.lanes) else { return };
        let mut tickets: Vec<_> = lanes.transfers.drain(..).collect();
        let ours = lanes.ours.iter().map(|(_, id)| id);
        for id in ours.chain(lanes.theirs.iter().flatten()).copied().collect::<Vec<_>>() {
            self.close_slot(id);
            let Some(piece) = self.pieces.get_mut(id) else { continue };
            tickets.extend(piece.ticket);
            if let Step::Lent(_) = piece.step {
                piece.step = Step::Deciding;
                let region = piece.region.and_then(|region| self.regions.table.get_mut(region));
                region.into_iter().for_each(|region| region.stranded |= unfenced);
            }
            self.interrupt_piece(id, cause.clone());
        }
        tickets.into_iter().for_each(|ticket| self.abort(ticket, cause.clone()));
    }

    /// The CRC-32 of a piece's bytes on this side, if it asks for one.
    pub(super) fn checksum(&self, id: OpId) -> Option<u32> {
        let piece = self.pieces.get(id).filter(|piece| piece.checksum)?;
        Some(match &piece.stage {
            Some(stage) => crc32fast::hash(&stage[..piece.len]),
            None => self.regions.table.get(piece.region?)?.memory.checksum(piece.offset, piece.len),
        })
    }

    /// Counts the bytes of a piece that succeeded.
    pub(super) fn count_piece(&mut self, id: OpId) {
        let Some(piece) = self.pieces.get(id) else { return };
        *match piece.direction {
            Direction::Pull => &mut self.counters.bytes_received,
            Direction::Push => &mut self.counters.bytes_sent,
        } += piece.len as u64;
    }
}
