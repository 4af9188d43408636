//! A peer's pieces and atomics, as the owner of the memory serves them.

use zerocopy::little_endian::U64;
use zerocopy::{IntoBytes, TryFromBytes};

use super::piece::Step;
use super::region::revoked;
use super::{DIRECT_PIECE, MAX_PIECES, MESSAGE_PIECE, Permission, Piece};
use crate::error::{Error, ErrorKind, Result};
use crate::frame::{Head, Kind, OpenFlags, Payload, Place, Side, take, take_grant, violation};
use crate::link::LinkId;
use crate::memory::AtomicOp;
use crate::provider::{Direction, OpId};
use crate::state::{Chore, State};

fn done(slot: u16, result: Result<u64>) -> Payload {
    match result {
        Ok(value) => Head::bare(Kind::Done, slot).with(&[U64::new(value).as_bytes()]),
        Err(error) => Head::error(Kind::Done, slot, &error),
    }
}

impl State {
    pub fn on_open(&mut self, link: LinkId, head: Head, mut rest: &[u8]) -> Result<()> {
        let (slot, len, has) = (head.slot.get(), head.len.get(), |flag| head.flag & flag != 0);
        let place: Place = take(&mut rest)?;
        let offer = has(OpenFlags::OFFER).then(|| take_grant(&mut rest)).transpose()?;
        let taken = self.piece_at(link, Side::Requester, slot).is_some();
        if taken || usize::from(slot) >= MAX_PIECES || len as usize > DIRECT_PIECE {
            return Err(violation("a piece is too long, or its slot is not free"));
        }
        let (permission, direction) = match has(OpenFlags::PUSH) {
            true => (Permission::Write, Direction::Pull),
            false => (Permission::Read, Direction::Push),
        };
        let region = match self.authorize(&place, len, permission) {
            Ok(region) => region,
            Err(error) => {
                self.send_control(link, done(slot, Err(error)));
                return Ok(());
            }
        };
        let staged = self.regions.table.get(region).is_some_and(|it| it.memory.backing().is_some());
        if staged && len as usize > MESSAGE_PIECE {
            return Err(violation("a piece of staged memory is too long"));
        }
        let id = self.add_piece(Piece {
            region: Some(region),
            offset: place.offset.get(),
            checksum: has(OpenFlags::CHECKSUM),
            ..Piece::new(link, slot, direction, len as usize)
        });
        if let Some(theirs) = self.links.get_mut(link).map(|link| &mut link.lanes.theirs) {
            theirs.resize(theirs.len().max(usize::from(slot) + 1), None);
            theirs[usize::from(slot)] = Some(id);
        }
        self.watch_link(link);
        if let Some(grant) = offer {
            self.set_step(id, Step::Starting(grant));
            self.chores.push_back(Chore::Start(id));
        } else if has(OpenFlags::ASK) {
            self.chores.push_back(Chore::Lend(id));
        } else {
            self.begin_messages(id);
        }
        Ok(())
    }

    /// Ends a peer's piece, and tells it how that went.
    pub(super) fn conclude(&mut self, id: OpId, result: Result<()>) {
        if result.is_ok() {
            self.count_piece(id);
        }
        if let Some(&Piece { link, slot: Some(slot), .. }) = self.pieces.get(id) {
            let result = result.map(|()| self.checksum(id).map_or(0, u64::from));
            self.send_control(link, done(slot, result));
        }
        self.remove_piece(id);
    }

    pub fn on_release(&mut self, link: LinkId, head: Head) -> Result<()> {
        let id = self.piece_at(link, Side::Requester, head.slot.get());
        let (id, result) = match id.and_then(|id| Some((id, self.pieces.get(id)?))) {
            Some((id, &Piece { step: Step::Lent(_), len, .. })) => {
                self.counters.bytes_direct += len as u64;
                (id, Ok(()))
            }
            Some((id, Piece { step: Step::Recalled, .. })) => (id, Err(revoked())),
            _ => return Err(violation("a release of no grant")),
        };
        self.end_loan(id);
        if head.flag == 0 {
            self.close_slot(id);
        }
        self.conclude(id, result);
        Ok(())
    }

    /// The piece may be over already, its `Done` having crossed this frame.
    pub fn on_abort(&mut self, link: LinkId, slot: u16) {
        if let Some(id) = self.piece_at(link, Side::Requester, slot) {
            self.end_loan(id);
            self.interrupt_piece(id, Error::new(ErrorKind::Cancelled, "the piece was given up"));
        }
    }

    /// Links are reliable and replay nothing, so an atomic is applied once.
    pub fn on_atomic(&mut self, link: LinkId, head: Head, mut rest: &[u8]) -> Result<()> {
        let (place, operands) = (take::<Place>(&mut rest)?, take::<[U64; 2]>(&mut rest)?);
        let op = AtomicOp::try_read_from_bytes(&[head.flag])
            .map_err(|_| violation("an unknown atomic"))?;
        let result =
            self.authorize(&place, head.len.get(), Permission::Atomic).and_then(|region| {
                let words =
                    self.regions.table.get(region).and_then(|region| region.memory.as_words());
                words.ok_or_else(revoked)?.apply(
                    op,
                    head.len.get(),
                    place.offset.get(),
                    operands.map(U64::get),
                )
            });
        self.send_control(link, done(head.slot.get(), result));
        Ok(())
    }
}
