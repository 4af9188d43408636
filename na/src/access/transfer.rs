//! A transfer or an atomic on the side that starts it, and how it is cut into pieces.

use std::fmt;

use smallvec::SmallVec;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::piece::Step;
use super::{DIRECT_PIECE, MAX_PIECES, MESSAGE_PIECE, Piece, RegionId};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::frame::{Head, Key, Kind, OpenFlags, Place, grant_to_wire};
use crate::link::LinkId;
use crate::memory::AtomicOp;
use crate::provider::{Direct, Direction, OpId};
use crate::state::{Job, Outcome, State, TicketId};
use crate::units::Size;

/// One contiguous part of a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// The offset in the local memory.
    pub local: u64,
    /// The offset in the owner's memory.
    pub remote: u64,
    /// The number of bytes.
    pub len: u64,
}

/// How a transfer's pieces are to move. One that cannot move that way goes in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// In messages.
    Messages,
    /// One-sidedly by us, if the piece has at least this many bytes.
    Ask(usize),
    /// One-sidedly by the owner, if the piece has at least this many bytes.
    Offer(usize),
}

/// Picks the way once the link is known, from its one-sided access or the reason that it has none.
/// It runs under the engine's lock.
pub type Planner = Box<dyn Fn(Result<Direct, &'static str>) -> Result<Way> + Send + Sync>;

/// What to do with a peer's memory.
pub enum Action {
    /// Move bytes.
    Copy {
        /// Which way.
        direction: Direction,
        /// Which bytes. An empty list does nothing; an empty extent only checks the key.
        extents: SmallVec<[Extent; 1]>,
        /// Whether to compare checksums of both ends.
        checksum: bool,
        /// How.
        planner: Planner,
    },
    /// Change a word.
    Atomic {
        /// How.
        op: AtomicOp,
        /// The size of the word, in bytes.
        width: u32,
        /// Where it is in the owner's memory.
        offset: u64,
        /// The operand and the comparand.
        operands: [u64; 2],
    },
}

impl Action {
    /// What is left where an action has been taken out.
    pub(crate) const NOTHING: Self =
        Self::Atomic { op: AtomicOp::Load, width: 0, offset: 0, operands: [0; 2] };
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Copy { .. }) { "Copy" } else { "Atomic" })
    }
}

pub(crate) struct Transfer {
    pub link: Option<LinkId>,
    owner: u64,
    key: Key,
    action: Action,
    local: Option<RegionId>,
    way: Option<Way>,
    /// The extent that the next piece comes from, and how much of it is already in pieces.
    cursor: (usize, u64),
    open: usize,
}

/// What came of giving a transfer its turn.
enum Turn {
    /// It opened a piece, and has more.
    Again,
    /// It has nothing more to open.
    Over,
    /// It must wait for room.
    Blocked,
}

impl Transfer {
    pub fn new(owner: u64, key: Key, action: Action, local: Option<RegionId>) -> Self {
        Self { link: None, owner, key, action, local, way: None, cursor: (0, 0), open: 0 }
    }

    fn is_all_opened(&self) -> bool {
        match &self.action {
            Action::Copy { extents, .. } => self.cursor.0 >= extents.len(),
            Action::Atomic { .. } => self.cursor.0 > 0,
        }
    }
}

impl State {
    fn transfer(&mut self, ticket: TicketId) -> Option<&mut Transfer> {
        match self.tickets.job(ticket)? {
            Job::Transfer(transfer) => Some(transfer),
            _ => None,
        }
    }

    pub fn post_transfer(&mut self, link: LinkId, ticket: TicketId) {
        self.transfer(ticket).into_iter().for_each(|transfer| transfer.link = Some(link));
        self.links
            .get_mut(link)
            .into_iter()
            .for_each(|link| link.lanes.transfers.push_back(ticket));
        self.mark_dirty(link);
        self.watch_link(link);
        self.after_post(link);
    }

    /// Opens pieces while the link has room, one from each transfer in turn.
    #[inline]
    pub fn issue_pieces(&mut self, id: LinkId) {
        while let Some(link) = self.links.get_mut(id)
            && link.lanes.ours.len() < MAX_PIECES
            && let Some(incarnation) = link.peer().map(|peer| peer.incarnation)
            && let Some(ticket) = link.lanes.transfers.pop_front()
        {
            let turn = self.take_turn(id, incarnation, ticket);
            let Some(transfers) = self.links.get_mut(id).map(|it| &mut it.lanes.transfers) else {
                return;
            };
            match turn {
                Ok(Turn::Again) => transfers.push_back(ticket),
                Ok(Turn::Over) => {}
                Ok(Turn::Blocked) => return transfers.push_front(ticket),
                Err(error) => self.abort(ticket, error),
            }
        }
    }

    fn take_turn(&mut self, link: LinkId, incarnation: u64, ticket: TicketId) -> Result<Turn> {
        let Some(transfer) = self.transfer(ticket) else { return Ok(Turn::Over) };
        if transfer.owner != incarnation {
            let text = "the handle is not this peer's, or the peer has restarted since it made it";
            return Err(Error::new(ErrorKind::Revoked, text));
        }
        let (key, local) = (transfer.key, transfer.local);
        if let Action::Atomic { op, width, offset, operands } = transfer.action {
            (transfer.cursor.0, transfer.open) = (1, 1);
            let (id, slot) = self.open_slot(link, ticket, |piece| piece);
            let (place, operands) = (Place { key, offset: offset.into() }, operands.map(U64::new));
            let head = Head::new(Kind::Atomic, op as u8, slot, width);
            self.send_control(link, head.with(&[place.as_bytes(), operands.as_bytes()]));
            self.set_step(id, Step::Finishing);
            return Ok(Turn::Over);
        }
        let direct = self.direct_access(link, local);
        let Some(transfer) = self.transfer(ticket) else { return Ok(Turn::Over) };
        let Action::Copy { direction, ref extents, checksum, ref planner } = transfer.action else {
            return Ok(Turn::Over);
        };
        let way = transfer.way.map_or_else(|| planner(direct), Ok)?;
        transfer.way = Some(way);
        let (index, done) = transfer.cursor;
        let (Some(&whole), Some(region)) = (extents.get(index), local) else {
            self.finish_transfer_if_done(ticket, 0);
            return Ok(Turn::Over);
        };
        let rest = Extent {
            local: whole.local + done,
            remote: whole.remote + done,
            len: whole.len - done,
        };
        let Some((way, len)) = self.cut(link, region, rest, way, direct.ok()) else {
            return Ok(Turn::Blocked);
        };
        let (offset, windowed) = (rest.local, way == Way::Messages);
        let (id, _) = self.open_slot(link, ticket, |piece| Piece {
            region: Some(region),
            direction,
            offset,
            len,
            checksum,
            windowed,
            ..piece
        });
        let Some(transfer) = self.transfer(ticket) else { return Ok(Turn::Over) };
        transfer.cursor =
            if len as u64 == rest.len { (index + 1, 0) } else { (index, done + len as u64) };
        transfer.open += 1;
        let turn = if transfer.is_all_opened() { Turn::Over } else { Turn::Again };
        self.open_piece(id, Place { key, offset: rest.remote.into() }, way);
        Ok(turn)
    }

    /// The way and length of the next piece of `rest`, unless it must wait for room.
    fn cut(
        &mut self,
        link: LinkId,
        region: RegionId,
        rest: Extent,
        way: Way,
        direct: Option<Direct>,
    ) -> Option<(Way, usize)> {
        let memory = &self.regions.table.get(region)?.memory;
        let len = usize::try_from(rest.len).unwrap_or(usize::MAX);
        if let (Way::Ask(threshold) | Way::Offer(threshold), Some(direct)) = (way, direct)
            && let Some((_, run)) =
                memory.locate(rest.local, len.min(DIRECT_PIECE.min(direct.max_len)))
            && run.len() >= threshold.max(1)
        {
            return Some((way, run.len()));
        }
        let (len, staged) = (len.min(MESSAGE_PIECE), memory.backing().is_some());
        let window = self.links.get(link)?.lanes.window;
        let fits = window == 0 || (window + len) as u64 <= self.limits.bulk_window;
        (fits && (!staged || self.staging.has_room_for(link))).then_some((Way::Messages, len))
    }

    fn open_slot(
        &mut self,
        link: LinkId,
        ticket: TicketId,
        complete: impl FnOnce(Piece) -> Piece,
    ) -> (OpId, u16) {
        let slot = self.links.get(link).map_or(0, |link| link.lanes.ours.vacant_key()) as u16;
        let piece =
            complete(Piece { ticket: Some(ticket), ..Piece::new(link, slot, Direction::Pull, 0) });
        let window = if piece.windowed { piece.len } else { 0 };
        let id = self.add_piece(piece);
        if let Some(link) = self.links.get_mut(link) {
            link.lanes.ours.insert(id);
            link.lanes.window += window;
        }
        (id, slot)
    }

    fn open_piece(&mut self, id: OpId, place: Place, way: Way) {
        let offer = matches!(way, Way::Offer(_)).then(|| self.lend(id)).flatten();
        let Some(&Piece { link, slot: Some(slot), direction, len, checksum, .. }) =
            self.pieces.get(id)
        else {
            return;
        };
        let ask = matches!(way, Way::Ask(_));
        let flags = (u8::from(direction == Direction::Push) * OpenFlags::PUSH)
            | (u8::from(checksum) * OpenFlags::CHECKSUM)
            | (u8::from(ask) * OpenFlags::ASK)
            | (u8::from(offer.is_some()) * OpenFlags::OFFER);
        let mut frame = Head::new(Kind::Open, flags, slot, len as u32).with(&[place.as_bytes()]);
        offer
            .into_iter()
            .for_each(|grant| frame.extend_from_slice(grant_to_wire(grant).as_bytes()));
        self.send_control(link, frame);
        if !ask && offer.is_none() {
            self.counters.fallbacks += u64::from(way != Way::Messages);
            self.begin_messages(id);
        }
    }

    /// Removes a piece of ours that succeeded. `value` is the result of an atomic.
    pub(super) fn piece_succeeded(&mut self, id: OpId, value: u64) {
        let ticket = self.pieces.get(id).and_then(|piece| piece.ticket);
        self.count_piece(id);
        self.remove_piece(id);
        if let Some(ticket) = ticket
            && let Some(transfer) = self.transfer(ticket)
        {
            transfer.open -= 1;
            self.finish_transfer_if_done(ticket, value);
        }
    }

    fn finish_transfer_if_done(&mut self, ticket: TicketId, value: u64) {
        let done = self.transfer(ticket).filter(|it| it.open == 0 && it.is_all_opened());
        match done.map(|transfer| transfer.local) {
            Some(Some(region)) => self.retire(region, Some(ticket)),
            Some(None) => self.finish(ticket, Ok(Outcome::Value(value))),
            None => {}
        }
    }

    /// Stops a transfer's pieces, and returns its error. Its memory is dropped once they let go.
    pub fn abort_transfer(&mut self, ticket: TicketId, cause: Error) -> Error {
        let Some(transfer) = self.transfer(ticket) else { return cause };
        let (link, local, sent) = (transfer.link, transfer.local, transfer.open > 0);
        let (what, atomic) = match &transfer.action {
            Action::Atomic { .. } => ("atomic at".into(), true),
            Action::Copy { direction, extents, .. } => {
                let size = Size(extents.iter().fold(0, |sum, it| it.len.saturating_add(sum)));
                let pull = *direction == Direction::Pull;
                (
                    if pull {
                        format!("pull of {size} from")
                    } else {
                        format!("push of {size} to")
                    },
                    false,
                )
            }
        };
        local.into_iter().for_each(|region| self.retire(region, None));
        // It may have been what held up the others.
        link.into_iter().for_each(|link| self.mark_dirty(link));
        let peer = link.map_or_else(|| "its owner".into(), |link| self.link_name(link));
        let error = cause.context(format_args!("{what} {peer} failed"));
        if atomic { error.with_fate(sent) } else { error }
    }

    /// Notes that the owner refused an atomic, which therefore did not run.
    pub(super) fn note_refusal(&mut self, ticket: TicketId) {
        self.transfer(ticket).into_iter().for_each(|transfer| transfer.open = 0);
    }
}
