//! The requester's state machine: our transfers and atomics, from cutting them up to their end.

use std::collections::{BTreeMap, VecDeque};
use std::task::Poll;

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Direction, Rma, Time};
use petasos_na::{Error, ErrorKind, Result};
use slab::Slab;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::borrower::Borrower;
use super::cutter::{Cut, Cutter};
use super::events::Event;
use super::fragment::{Context, Fragment, Step};
use super::frames::{self, Place, Side, flags, grant_to_wire, take_grant};
use super::regions::{RegionId, Regions};
use super::staging::Ranges;
use crate::access::{Access, Action};
use crate::ids::OperationId;
use crate::plan::Way;

#[derive(Debug, Default)]
pub(super) struct Requester {
    transfers: BTreeMap<OperationId, Box<Transfer>>,
    /// The transfers that have fragments left to open, in turn, and some that have ended.
    turns: VecDeque<OperationId>,
    /// By slot.
    open: Slab<Open>,
    /// The bytes of those that were planned for messages.
    window: usize,
    /// Whether a fragment has ended since this was last asked.
    progressed: bool,
    pub borrower: Borrower,
}

#[derive(Debug)]
struct Transfer {
    access: Access,
    local: Option<RegionId>,
    cutter: Cutter,
    /// Whether it has more to open, and so is in `turns`.
    has_turn: bool,
    open: usize,
}

#[derive(Debug)]
struct Open {
    fragment: Fragment,
    /// It may have ended meanwhile.
    transfer: OperationId,
    windowed: bool,
    /// Whether the owner is done with the slot, which is still ours until a copy or a read ends.
    answered: bool,
    /// The number of the advance grant that it began with.
    borrowed: Option<u16>,
}

impl Open {
    /// Whether the owner has anything more to say about it.
    fn awaits_owner(&self) -> bool {
        !self.answered && self.fragment.unannounced.is_none()
    }
}

impl Requester {
    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty() || !self.open.is_empty()
    }

    pub fn operations(&self) -> impl Iterator<Item = OperationId> {
        self.transfers.keys().copied()
    }

    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.progressed)
    }

    pub fn fragment(&mut self, slot: u16) -> Option<&mut Fragment> {
        self.open.get_mut(slot.into()).map(|open| &mut open.fragment)
    }

    pub fn add(&mut self, id: OperationId, access: Access, local: Option<RegionId>) {
        let (cutter, has_turn) = (Cutter::default(), true);
        self.transfers.insert(id, Box::new(Transfer { access, local, cutter, has_turn, open: 0 }));
        self.turns.push_back(id);
    }

    /// Forgets a transfer, and returns whether any of it was under way. Retiring its memory stops
    /// its fragments.
    pub fn remove(&mut self, id: OperationId, regions: &mut Regions) -> Option<bool> {
        let transfer = self.transfers.remove(&id)?;
        // Its turn stays, until such turns are the greater part.
        if self.turns.len() > 2 * self.transfers.len() {
            self.turns.retain(|id| self.transfers.contains_key(id));
        }
        transfer.local.into_iter().for_each(|region| regions.retire(region, None));
        Some(transfer.open > 0)
    }

    /// `refused` says that the owner did not act on it.
    fn fail(&mut self, id: OperationId, cause: &Error, refused: bool, regions: &mut Regions) {
        if let Some(begun) = self.remove(id, regions) {
            regions.tell(Event::Failed(id, cause.clone(), begun && !refused));
        }
    }

    /// Opens fragments while the link has room, one from each transfer in turn.
    pub fn open_fragments(
        &mut self,
        mut rma: Option<&mut (dyn Rma + '_)>,
        now: Time,
        cx: &mut Context<'_>,
    ) {
        while self.open.len() < frames::MAX_FRAGMENTS
            && let Some(&id) = self.turns.front()
        {
            match self.take_turn(id, rma.as_deref_mut(), now, cx) {
                Ok(true) => {}
                Ok(false) => return,
                Err(cause) => self.fail(id, &cause, false, &mut cx.resources.regions),
            }
        }
        if self.turns.capacity() > 4 * self.turns.len().max(frames::MAX_FRAGMENTS) {
            self.turns.shrink_to(2 * self.turns.len());
        }
    }

    /// Returns false if the transfer must wait for room, or for a registration.
    fn take_turn(
        &mut self,
        id: OperationId,
        mut rma: Option<&mut (dyn Rma + '_)>,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Result<bool> {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            self.turns.pop_front();
            return Ok(true);
        };
        let (&Access { owner, key, ref action, ref descriptor }, local) =
            (&transfer.access, transfer.local);
        if owner != cx.path.incarnation || descriptor.is_some() != cx.path.mercury {
            let text = "the handle is not this peer's, or the peer has restarted since it made it";
            return Err(Error::new(ErrorKind::Revoked, text));
        }
        let slot = self.open.vacant_key() as u16;
        let mut borrowed = None;
        let (opened, more) = match *action {
            Action::Atomic { op, width, offset, operands } => {
                let (place, operands) =
                    (Place { key, offset: offset.into() }, operands.map(U64::new));
                let head = Head::new(frames::ATOMIC, op as u8, slot, width);
                cx.queues.control.push_back(head.with(&[place.as_bytes(), operands.as_bytes()]));
                let mut fragment = Fragment::new(
                    (Side::Requester, slot),
                    Direction::Pull,
                    (None, Ranges::new()),
                    false,
                    cx,
                );
                fragment.step = Step::Finishing;
                (Some((fragment, false, Ok(()))), false)
            }
            Action::Copy { ref extents, checksum, facts } => {
                let memory =
                    local.and_then(|it| cx.resources.regions.get(it)).expect("a copy has memory");
                let direct = cx.resources.direct_access(cx.path.direct, memory);
                let mut cutter = transfer.cutter;
                let find = |offset| self.borrower.find(key, facts.direction, offset);
                // Only the owner can vouch for a checksum.
                let ahead = direct.ok().filter(|_| self.borrower.is_busy() && !checksum);
                let cut = match ahead
                    .and_then(|it| cutter.cut_borrowed(extents, facts, memory, it, find))
                {
                    None if let Some((it, direct)) = descriptor.as_ref().zip(cx.path.direct) => {
                        let cut = cutter.cut_described(extents, memory, direct, it);
                        debug_assert!(cut.is_some() || !cutter.has_more(extents), "it was checked");
                        cut
                    }
                    None => {
                        let run = |offset| self.borrower.guess_run(key, offset);
                        cutter.cut(extents, facts, memory, direct, cx.path.lists, run)?
                    }
                    cut => cut,
                };
                borrowed = cut.as_ref().and_then(|cut| Some(cut.borrowed?.number));
                if let Some(Cut { way: Way::Messages, len, ref list, .. }) = cut {
                    let staged = memory.backing().is_some() || !list.is_empty();
                    let crowded = staged && cx.resources.staging.is_crowded();
                    if self.window > 0
                        && (crowded || (self.window + len) as u64 > cx.resources.window)
                    {
                        return Ok(false);
                    }
                }
                let registration = match (&cut, local, rma.as_deref_mut()) {
                    (Some(cut), Some(local), Some(rma)) if cut.way != Way::Messages => {
                        let role = (matches!(cut.way, Way::Offer(_)), facts.direction);
                        cx.registration((local, cut.local[0].0), role, rma, now)
                    }
                    _ => Poll::Ready(None),
                };
                let Poll::Ready(registration) = registration else { return Ok(false) };
                transfer.cutter = cutter;
                let opened = cut.map(|mut cut| {
                    let memory = (local, std::mem::take(&mut cut.local));
                    let mut fragment = Fragment::new(
                        (Side::Requester, slot),
                        facts.direction,
                        memory,
                        checksum,
                        cx,
                    );
                    fragment.registration = registration.filter(|_| cut.borrowed.is_some());
                    let place = Place { key, offset: cut.remote.into() };
                    let begun = open(&mut fragment, facts.direction, &cut, place, rma, now, cx);
                    (fragment, cut.way == Way::Messages, begun)
                });
                (opened, cutter.has_more(extents))
            }
        };
        self.turns.pop_front();
        self.turns.extend(more.then_some(id));
        transfer.has_turn = more;
        transfer.open += usize::from(opened.is_some());
        match opened {
            Some((fragment, windowed, begun)) => {
                self.window += if windowed { fragment.len } else { 0 };
                borrowed.into_iter().for_each(|number| self.borrower.begin_use(number));
                self.open.insert(Open {
                    fragment,
                    transfer: id,
                    windowed,
                    answered: false,
                    borrowed,
                });
                self.advance(slot, begun, cx);
            }
            None => self.finish_if_done(id, 0, &mut cx.resources.regions),
        }
        Ok(true)
    }

    pub fn on_grant(&mut self, slot: u16, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
        let (fragment, grant) = (&mut self.unanswered(slot)?.fragment, take_grant(&mut rest)?);
        match fragment.step {
            Step::Undecided => fragment.step = Step::Granted(grant),
            Step::Aborting => return Ok(()),
            _ => return Err(violation("a grant that nobody asked for")),
        }
        Ok(cx.queues.starting.push_back((Side::Requester, slot)))
    }

    /// Uses the grant that has come.
    pub fn start(&mut self, slot: u16, rma: Option<&mut dyn Rma>, now: Time, cx: &mut Context<'_>) {
        if let Some(fragment @ &mut Fragment { step: Step::Granted(grant), .. }) =
            self.fragment(slot)
        {
            let result = fragment.use_grant(grant, rma, now, cx);
            self.advance(slot, result, cx);
        }
    }

    pub fn on_decline(&mut self, slot: u16, cx: &mut Context<'_>) -> Result<()> {
        let fragment = &mut self.unanswered(slot)?.fragment;
        match fragment.step {
            Step::Lent(_) | Step::Undecided => fragment.end_grant(cx),
            Step::Aborting => return Ok(()),
            _ => return Err(violation("a fragment was declined out of turn")),
        }
        let result = fragment.resume(Ok(())).and_then(|()| fragment.fall_back(false, cx));
        Ok(self.advance(slot, result, cx))
    }

    pub fn on_done(&mut self, head: Head, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
        let (slot, open) = (head.slot.get(), self.unanswered(head.slot.get())?);
        let (step, transfer) = (open.fragment.step, open.transfer);
        let whole = step == Step::Receiving(open.fragment.len);
        let result = match (head.flag, step) {
            (1.., _) | (_, Step::Aborting) => Err(head.read_error(rest)),
            (0, Step::Lent(_) | Step::Finishing) => Ok(take::<U64>(&mut rest)?.get()),
            (0, _) if whole => Ok(take::<U64>(&mut rest)?.get()),
            (0, _) => return Err(violation("a fragment was called done too early")),
        };
        open.answered = true;
        open.fragment.end_grant(cx);
        match result {
            Err(refusal) => {
                self.fail(transfer, &refusal, true, &mut cx.resources.regions);
                self.interrupt(slot, refusal, cx);
            }
            Ok(theirs)
                if open.fragment.checksum(cx.resources).is_some_and(|ours| ours != theirs) =>
            {
                let text = "the checksums of the two ends differ; run \"petasos doctor\" on both";
                self.advance(slot, Err(Error::new(ErrorKind::Corrupted, text)), cx);
            }
            Ok(_) if whole => {
                open.fragment.copy_stage(cx);
                self.advance(slot, Ok(()), cx);
            }
            Ok(value) => {
                if let Step::Lent(_) = step {
                    open.fragment.count_as_direct(cx);
                }
                self.end(slot, Some(value), cx);
            }
        }
        Ok(())
    }

    fn unanswered(&mut self, slot: u16) -> Result<&mut Open> {
        let open = self.open.get_mut(slot.into()).filter(|open| open.awaits_owner());
        open.ok_or_else(|| violation("an answer to no fragment"))
    }

    /// Goes on from a step that had this result.
    pub fn advance(&mut self, slot: u16, result: Result<()>, cx: &mut Context<'_>) {
        let Open { fragment, transfer, .. } = &mut self.open[slot.into()];
        match (result, fragment.step) {
            (Err(cause), _) => {
                let transfer = *transfer;
                self.fail(transfer, &cause, false, &mut cx.resources.regions);
                self.interrupt(slot, cause, cx);
            }
            (_, Step::Sending(sent)) if sent == fragment.len => fragment.step = Step::Finishing,
            (_, Step::Stored) => self.end(slot, Some(0), cx),
            (_, Step::Moved) if fragment.unannounced.is_some() => self.end(slot, Some(0), cx),
            // Only a checksum makes us wait for the owner.
            (_, Step::Moved) => {
                let confirm = fragment.wants_checksum();
                fragment.tell_peer(frames::RELEASE, confirm.into(), &[], cx);
                if confirm { fragment.step = Step::Finishing } else { self.end(slot, Some(0), cx) }
            }
            _ => {}
        }
    }

    /// Stops a fragment as soon as that is safe, and tells the owner.
    pub fn interrupt(&mut self, slot: u16, cause: Error, cx: &mut Context<'_>) {
        let open = &mut self.open[slot.into()];
        let (awaits_owner, fragment) = (open.awaits_owner(), &mut open.fragment);
        if fragment.put_off(&cause, cx) {
            return;
        }
        if !awaits_owner {
            self.end(slot, None, cx);
        } else if fragment.step != Step::Aborting {
            fragment.take_back(cx);
            fragment.step = Step::Aborting;
            fragment.tell_peer(frames::ABORT, 0, &[], cx);
        }
    }

    /// Frees a slot. A fragment that succeeded has a value, which matters for an atomic.
    fn end(&mut self, slot: u16, value: Option<u64>, cx: &mut Context<'_>) {
        let Open { fragment, transfer: id, windowed, borrowed, .. } = self.open.remove(slot.into());
        if let Some(number) = borrowed {
            let moved = value.and(fragment.unannounced).map_or(0, |_| fragment.counted);
            self.borrower.end_use(number, moved, cx.queues);
        }
        self.window -= if windowed { fragment.len } else { 0 };
        self.progressed = true;
        fragment.end(value.is_some(), cx);
        if let (Some(value), Some(transfer)) = (value, self.transfers.get_mut(&id)) {
            transfer.open -= 1;
            self.finish_if_done(id, value, &mut cx.resources.regions);
        }
    }

    fn finish_if_done(&mut self, id: OperationId, value: u64, regions: &mut Regions) {
        let mut done = self.transfers.extract_if(id..=id, |_, it| it.open == 0 && !it.has_turn);
        match done.next().map(|(_, transfer)| transfer.local) {
            Some(Some(region)) => regions.retire(region, Some(id)),
            Some(None) => regions.tell(Event::Value(id, value)),
            None => {}
        }
    }

    pub fn close_fragments(&mut self, cx: &mut Context<'_>) {
        self.open.drain().for_each(|open| open.fragment.end_with_link(cx));
        self.borrower = Borrower::default();
    }

    pub fn fail_transfers(&mut self, cause: &Error, regions: &mut Regions) {
        while let Some((&id, _)) = self.transfers.first_key_value() {
            self.fail(id, cause, false, regions);
        }
    }
}

/// Sends the `OPEN` frame of a fragment, and begins its messages if that is how it goes. One with
/// an advance grant needs no frame.
fn open(
    fragment: &mut Fragment,
    direction: Direction,
    cut: &Cut,
    place: Place,
    rma: Option<&mut (dyn Rma + '_)>,
    now: Time,
    cx: &mut Context<'_>,
) -> Result<()> {
    if let Some(borrowed) = cut.borrowed {
        fragment.unannounced = Some(place);
        return fragment.use_grant(borrowed.grant, rma.map(|rma| rma as &mut dyn Rma), now, cx);
    }
    let offer =
        rma.filter(|_| matches!(cut.way, Way::Offer(_))).and_then(|it| fragment.lend(it, now, cx));
    let flags = (u8::from(direction == Direction::Push) * flags::PUSH)
        | (u8::from(fragment.wants_checksum()) * flags::CHECKSUM)
        | (u8::from(matches!(cut.way, Way::Ask(_))) * flags::ASK)
        | (u8::from(offer.is_some()) * flags::OFFER)
        | (u8::from(!cut.list.is_empty()) * flags::LIST);
    let (head, offer) = (
        Head::new(frames::OPEN, flags, fragment.id.slot, cut.len as u32),
        offer.map(grant_to_wire),
    );
    let frame = head.with(&[place.as_bytes(), offer.as_slice().as_bytes(), cut.list.as_bytes()]);
    cx.queues.control.push_back(frame);
    match cut.way {
        Way::Messages => fragment.begin_messages(cx),
        Way::Offer(_) if offer.is_none() => fragment.fall_back(false, cx),
        Way::Offer(_) | Way::Ask(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use petasos_na::table::Table;

    use super::*;
    use crate::key::Key;
    use crate::memory::AtomicOp;

    #[test]
    fn transfers_that_are_given_up_behind_a_blocked_one_leave_few_turns() {
        let (mut requester, mut regions) = (Requester::default(), Regions::default());
        let mut ids = Table::<OperationId, ()>::default();
        let key = Key { region: 0.into(), start: 0.into(), len: 8.into(), secret: [0; 16] };
        let action = Action::Atomic { op: AtomicOp::Add, width: 8, offset: 0, operands: [1, 0] };
        let (access, blocked) =
            (Access { owner: 0, key, action, descriptor: None }, ids.insert(()));
        requester.add(blocked, access.clone(), None);
        for _ in 0..1000 {
            let id = ids.insert(());
            requester.add(id, access.clone(), None);
            assert_eq!(requester.remove(id, &mut regions), Some(false));
            assert!(requester.turns.len() <= 2 && requester.turns[0] == blocked);
        }
    }
}
