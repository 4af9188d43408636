//! The owner's state machine: a peer's fragments and atomics, as the side with the memory serves them.

use std::time::Duration;

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Direction, Rma, Time};
use petasos_na::{Error, ErrorKind, Result};
use smallvec::smallvec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::fragment::{Context, Fragment, Step};
use super::frames::{self, ListedRange, Place, Side, done, flags, grant_to_wire, take_grant};
use super::regions::revoked;
use super::resources::Resources;
use super::staging::Ranges;
use crate::key::Permission;
use crate::memory::AtomicOp;

#[derive(Debug, Default)]
pub(super) struct Owner {
    /// By the requester's slot, each with how long it has kept borrowed memory against our will.
    fragments: Vec<Option<(Fragment, Duration)>>,
}

impl Owner {
    pub fn is_busy(&self) -> bool {
        self.fragments.iter().any(Option::is_some)
    }

    pub fn fragment(&mut self, slot: u16) -> Option<&mut Fragment> {
        Some(&mut self.fragments.get_mut(usize::from(slot))?.as_mut()?.0)
    }

    pub fn on_open(&mut self, head: Head, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
        let (slot, len, has) =
            (head.slot.get(), head.len.get() as usize, |flag| head.flag & flag != 0);
        let place: Place = take(&mut rest)?;
        let offer = has(flags::OFFER).then(|| take_grant(&mut rest)).transpose()?;
        let ranges = match cx.path.lists && has(flags::LIST) {
            true => listed_ranges(rest, len)?,
            false => smallvec![(place.offset.get(), len)],
        };
        let index = usize::from(slot);
        if self.fragment(slot).is_some()
            || index >= frames::MAX_FRAGMENTS
            || len > frames::MAX_DIRECT
        {
            return Err(violation("a fragment is too long, or its slot is not free"));
        }
        let (permission, direction) = match has(flags::PUSH) {
            true => (Permission::Write, Direction::Pull),
            false => (Permission::Read, Direction::Push),
        };
        let bounds = ranges.iter().map(|(offset, len)| *offset..offset.saturating_add(*len as u64));
        let all = bounds.reduce(|all, it| all.start.min(it.start)..all.end.max(it.end));
        let region =
            match cx.resources.regions.authorize(place.key, all.unwrap_or_default(), permission) {
                Err(error) => return Ok(cx.queues.control.push_back(done(slot, Err(error)))),
                Ok((_, memory)) if memory.backing().is_some() && len > frames::MAX_IN_MESSAGES => {
                    return Err(violation("a fragment of staged memory is too long"));
                }
                Ok((region, _)) => Some(region),
            };
        let mut fragment = Fragment::new(
            (Side::Owner, slot),
            direction,
            (region, ranges),
            has(flags::CHECKSUM),
            cx,
        );
        let begun = if offer.is_some() || has(flags::ASK) {
            fragment.step = offer.map_or(Step::Undecided, Step::Granted);
            Ok(cx.queues.starting.push_back((Side::Owner, slot)))
        } else {
            fragment.begin_messages(cx)
        };
        self.fragments.resize_with(self.fragments.len().max(index + 1), || None);
        self.fragments[index] = Some((fragment, Duration::ZERO));
        Ok(self.advance(slot, begun, cx))
    }

    /// Gives the grant that was asked for, or uses the one that was offered.
    pub fn start(&mut self, slot: u16, rma: Option<&mut dyn Rma>, now: Time, cx: &mut Context<'_>) {
        let Some(fragment) = self.fragment(slot) else { return };
        let result = match fragment.step {
            Step::Granted(grant) => fragment.use_grant(grant, rma, now, cx),
            Step::Undecided => match rma.and_then(|rma| fragment.lend(rma, now, cx)) {
                Some(it) => {
                    Ok(fragment.tell_peer(frames::GRANT, 0, grant_to_wire(it).as_bytes(), cx))
                }
                None => fragment.fall_back(true, cx),
            },
            _ => return,
        };
        self.advance(slot, result, cx);
    }

    /// Goes on from a step that had this result.
    pub fn advance(&mut self, slot: u16, result: Result<()>, cx: &mut Context<'_>) {
        let Some(fragment) = self.fragment(slot) else { return };
        if let Err(cause) = result {
            return self.interrupt(slot, cause, cx);
        }
        if fragment.step == Step::Receiving(fragment.len) {
            fragment.copy_stage(cx);
        }
        if [Step::Sending(fragment.len), Step::Stored, Step::Moved].contains(&fragment.step) {
            self.conclude(slot, Ok(()), true, cx);
        }
    }

    /// Ends a fragment, and may tell the requester how it went.
    fn conclude(&mut self, slot: u16, result: Result<()>, tell: bool, cx: &mut Context<'_>) {
        let Some((fragment, _)) = self.fragments[usize::from(slot)].take() else { return };
        let succeeded = result.is_ok();
        if tell {
            let result = result.map(|()| fragment.checksum(cx.resources).unwrap_or(0));
            cx.queues.control.push_back(done(slot, result));
        }
        fragment.end(succeeded, cx);
    }

    /// Stops a fragment as soon as that is safe.
    pub fn interrupt(&mut self, slot: u16, cause: Error, cx: &mut Context<'_>) {
        let Some(fragment) = self.fragment(slot) else { return };
        if fragment.put_off(&cause, cx) {
            return;
        }
        if let Step::Lent(_) = fragment.step {
            // The requester may be about to reuse the slot, so the owner must not speak first.
            fragment.take_back(cx);
            fragment.step = Step::Recalled;
        } else {
            self.conclude(slot, Err(cause), true, cx);
        }
    }

    pub fn on_release(&mut self, head: Head, cx: &mut Context<'_>) -> Result<()> {
        let result = match self.fragment(head.slot.get()) {
            Some(fragment @ Fragment { step: Step::Lent(_), .. }) => {
                Ok(fragment.count_as_direct(cx))
            }
            Some(Fragment { step: Step::Recalled, .. }) => Err(revoked()),
            _ => return Err(violation("a release of no grant")),
        };
        Ok(self.conclude(head.slot.get(), result, head.flag != 0, cx))
    }

    pub fn on_decline(&mut self, slot: u16, cx: &mut Context<'_>) -> Result<()> {
        let result = match self.fragment(slot) {
            Some(fragment @ Fragment { step: Step::Lent(_), .. }) => {
                fragment.end_grant(cx);
                fragment.resume(Ok(())).and_then(|()| fragment.fall_back(false, cx))
            }
            Some(Fragment { step: Step::Recalled, .. }) => Err(revoked()),
            _ => return Err(violation("a fragment was declined out of turn")),
        };
        Ok(self.advance(slot, result, cx))
    }

    /// The fragment may be over already, its `DONE` having crossed this frame.
    pub fn on_abort(&mut self, slot: u16, cx: &mut Context<'_>) {
        self.fragment(slot).into_iter().for_each(|fragment| fragment.end_grant(cx));
        self.interrupt(slot, Error::new(ErrorKind::Cancelled, "the fragment was given up"), cx);
    }

    /// Counts a tick against each one-sided operation that keeps a scope over borrowed memory from
    /// ending, and each recalled grant, and returns the longest such wait.
    pub fn age_overdue(&mut self, tick: Duration, resources: &Resources) -> Duration {
        let overdue = self.fragments.iter_mut().flatten().filter(|(fragment, _)| {
            fragment.step == Step::Recalled
                || fragment.is_overdue()
                    && fragment.memory(resources).is_some_and(|it| it.is_borrowed())
        });
        overdue.fold(Duration::ZERO, |longest, (_, time)| {
            *time += tick;
            longest.max(*time)
        })
    }

    pub fn close(&mut self, cx: &mut Context<'_>) {
        self.fragments.drain(..).flatten().for_each(|(fragment, _)| fragment.end_with_link(cx));
    }
}

/// Links are reliable and replay nothing, so an atomic is applied once.
pub(super) fn on_atomic(head: Head, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
    let (Place { key, offset }, operands) = (take(&mut rest)?, take::<[U64; 2]>(&mut rest)?);
    let op =
        AtomicOp::try_read_from_bytes(&[head.flag]).map_err(|_| violation("an unknown atomic"))?;
    let (offset, width) = (offset.get(), head.len.get());
    let word = offset..offset.saturating_add(width.into());
    let result =
        cx.resources.regions.authorize(key, word, Permission::Atomic).and_then(|(_, memory)| {
            memory.as_words().ok_or_else(revoked)?.apply(op, width, offset, operands.map(U64::get))
        });
    Ok(cx.queues.control.push_back(done(head.slot.get(), result)))
}

fn listed_ranges(list: &[u8], len: usize) -> Result<Ranges> {
    let list =
        <[ListedRange]>::ref_from_bytes(list).ok().filter(|it| it.len() <= frames::MAX_LISTED.0);
    let ranges = list.map(|list| list.iter().map(|it| (it.offset.get(), it.len.get() as usize)));
    ranges
        .filter(|ranges| {
            len <= frames::MAX_LISTED.1 && ranges.clone().map(|it| it.1).sum::<usize>() == len
        })
        .map(Iterator::collect)
        .ok_or_else(|| violation("a list of ranges is too long, or does not add up"))
}
