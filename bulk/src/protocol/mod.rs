//! The transfer protocol: one state machine for the requester, and one for the owner.
//!
//! A transfer is cut into fragments. The requester opens a fragment with a key and a range, which the
//! owner checks. Its bytes then move in one of three ways:
//!
//! ```text
//! messages   OPEN, DATA..., DONE
//! ask        OPEN, GRANT, (the requester's GET or PUT), RELEASE
//! offer      OPEN with a grant, (the owner's GET or PUT), DONE
//! ```
//!
//! A fragment needs no frame at all if an *advance grant* for its bytes has come with a call:
//!
//! ```text
//! advance    LEND with the request, (the requester's GETs or PUTs), RETURN before the reply
//! ```
//!
//! So it is with a handle of Mercury's, which holds its grants. [`Loans`] is the owner's side of that.
//!
//! Either side can answer a one-sided way with `DECLINE`, and the fragment goes in messages. Both
//! sides pin their memory for it, and memory goes back to its user when no pin is left.
//!
//! Nothing here does I/O or reads a clock. Frames and completions go into a link's [`Transfers`];
//! frames come out of it, and [`Event`]s out of the [`Resources`] that all links share.

mod borrower;
mod cutter;
mod directory;
mod events;
mod fragment;
mod frames;
mod lender;
mod loans;
mod owner;
mod parcel;
mod regions;
mod registry;
mod requester;
mod resources;
mod staging;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::task::Poll;
use std::time::Duration;

use petasos_na::frame::{Head, violation};
use petasos_na::provider::{Rma, Time};
use petasos_na::{Error, Payload, Result};

pub use self::directory::{Directory, Lease};
pub use self::events::{Endpoints, Event, FragmentId, Path};
use self::fragment::{Context, Fragment, Queues, Step};
pub use self::frames::LEND;
use self::frames::Side;
use self::lender::Lender;
pub use self::loans::{Loan, Loans, Terms};
use self::owner::Owner;
pub use self::parcel::Parcel;
pub use self::regions::{RegionId, RegistrationJob};
use self::requester::Requester;
pub use self::resources::{Resources, Traffic};
pub use self::staging::StagingJob;
use crate::access::Access;
use crate::ids::OperationId;
pub use crate::key::Permission;
use crate::memory::Memory;
use crate::offers::Offers;

/// The kinds of frame that belong to this protocol, but for the three of advance grants that follow them.
pub const KINDS: RangeInclusive<u8> = frames::OPEN..=frames::ATOMIC;

/// The transfers and atomics of one link, in both directions.
#[derive(Debug, Default)]
pub struct Transfers {
    /// `None` until the link is up.
    path: Option<Path>,
    machines: Machines,
    queues: Queues,
}

#[derive(Debug, Default)]
struct Machines {
    requester: Requester,
    owner: Owner,
    lender: Lender,
}

impl Machines {
    fn fragment(&mut self, side: Side, slot: u16) -> Option<&mut Fragment> {
        match side {
            Side::Requester => self.requester.fragment(slot),
            Side::Owner => self.owner.fragment(slot),
            Side::Lender => None,
        }
    }

    /// Has a fragment take a step, if it is still there, and its machine go on from that.
    fn step(
        &mut self,
        (side, slot): (Side, u16),
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut Fragment, &mut Context<'_>) -> Result<()>,
    ) {
        match (side, self.fragment(side, slot).map(|fragment| step(fragment, cx))) {
            (Side::Requester, Some(result)) => self.requester.advance(slot, result, cx),
            (Side::Owner, Some(result)) => self.owner.advance(slot, result, cx),
            _ => {}
        }
    }

    /// Takes in `len` bytes of data, which are either given or have been placed.
    fn on_data(
        &mut self,
        head: Head,
        len: usize,
        data: Option<&[u8]>,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        let (side, slot) = (Side::receiving(head)?, head.slot.get());
        // A fragment that stopped receiving midway never starts again, so a gap is never counted.
        if let Some(at) = self.fragment(side, slot).map_or(Ok(None), |it| it.expects(head, len))? {
            self.step((side, slot), cx, |fragment, cx| {
                fragment.write(at, data, cx.resources);
                Ok(fragment.step = Step::Receiving(at + len))
            });
        }
        Ok(())
    }
}

impl Transfers {
    /// Says that the link is up. Transfers that were added before wait for this.
    pub fn establish(&mut self, path: Path) {
        self.path = Some(path);
    }

    fn split<'a>(
        &'a mut self,
        resources: &'a mut Resources,
    ) -> Option<(&'a mut Machines, Context<'a>)> {
        Some((
            &mut self.machines,
            Context { resources, path: self.path.as_ref()?, queues: &mut self.queues },
        ))
    }

    /// Adds a transfer with its `local` memory, or an atomic with none. It ends with an [`Event`].
    pub fn add(
        &mut self,
        id: OperationId,
        access: Access,
        local: Option<Box<Memory>>,
        resources: &mut Resources,
    ) {
        self.machines.requester.add(id, access, local.map(|memory| resources.regions.add(memory)));
    }

    /// Gives one up, and returns whether any of it was under way. Its memory is released once nothing
    /// touches it.
    pub fn abort(&mut self, id: OperationId, resources: &mut Resources) -> bool {
        self.machines.requester.remove(id, &mut resources.regions).unwrap_or(true)
    }

    /// Acts on a frame of one of the [`KINDS`]. An error ends the link.
    pub fn handle_frame(
        &mut self,
        head: Head,
        rest: &[u8],
        resources: &mut Resources,
    ) -> Result<()> {
        let (machines, mut cx) =
            self.split(resources).ok_or_else(|| violation("a frame is early"))?;
        let (slot, cx) = (head.slot.get(), &mut cx);
        match head.kind {
            frames::OPEN => machines.owner.on_open(head, rest, cx),
            frames::GRANT => machines.requester.on_grant(slot, rest, cx),
            frames::DECLINE => match Side::receiving(head)? {
                Side::Requester => machines.requester.on_decline(slot, cx),
                _ => machines.owner.on_decline(slot, cx),
            },
            frames::DATA => machines.on_data(head, rest.len(), Some(rest), cx),
            frames::RELEASE => machines.owner.on_release(head, cx),
            frames::ABORT => Ok(machines.owner.on_abort(slot, cx)),
            frames::DONE => machines.requester.on_done(head, rest, cx),
            frames::ATOMIC => owner::on_atomic(head, rest, cx),
            frames::RETURN => machines.lender.on_return(slot, rest, cx),
            frames::RECALL => Ok(machines.requester.borrower.on_recall(slot, cx.queues)),
            _ => Err(violation("a frame is not one of a transfer")),
        }
    }

    /// Grants what it can of `offers`. It returns what must then go out before the first frame of their
    /// request, as one frame with it. That leaves room for at least 256 bytes on any transport.
    /// While it is pending the request must wait, and the link gets another turn.
    pub fn lend(
        &mut self,
        offers: &Offers,
        rma: &mut dyn Rma,
        now: Time,
        resources: &mut Resources,
    ) -> Poll<Option<Payload>> {
        let Some((machines, mut cx)) = self.split(resources) else { return Poll::Ready(None) };
        machines.lender.lend(offers, rma, now, &mut cx)
    }

    /// Takes the grants off a [`LEND`] frame, and leaves their request in `rest`. An error ends the link.
    pub fn on_lend(&mut self, head: Head, rest: &mut &[u8]) -> Result<()> {
        self.machines.requester.borrower.on_lend(head.len.get(), rest)
    }

    /// Whether any grant that came with a call has yet to be returned.
    #[inline]
    pub fn has_borrowed(&self) -> bool {
        self.machines.requester.borrower.is_busy()
    }

    /// Returns the grants of the calls whose slots are `over`, each as soon as no fragment uses it.
    pub fn end_calls(&mut self, over: impl Fn(u16) -> bool) {
        self.machines.requester.borrower.end_calls(over, &mut self.queues);
    }

    /// Where the `len` bytes after `head` belong, if they are data.
    #[inline]
    pub fn place<'a>(
        &'a mut self,
        head: Head,
        len: usize,
        resources: &'a mut Resources,
    ) -> Option<&'a mut [u8]> {
        let side = (head.kind == frames::DATA).then(|| Side::receiving(head).ok())??;
        let fragment = self.machines.fragment(side, head.slot.get())?;
        fragment.place(fragment.expects(head, len).ok()??, len, resources)
    }

    /// Says that those bytes have arrived.
    pub fn placed(&mut self, head: Head, len: usize, resources: &mut Resources) -> Result<()> {
        self.split(resources)
            .map_or(Ok(()), |(machines, mut cx)| machines.on_data(head, len, None, &mut cx))
    }

    /// Goes on with a fragment that [`Resources::completed`] has named.
    pub fn completed(&mut self, id: FragmentId, result: Result<()>, resources: &mut Resources) {
        if let Some((machines, mut cx)) = self.split(resources) {
            machines.step((id.side, id.slot), &mut cx, |fragment, cx| {
                fragment.on_completed(result, cx)
            });
        }
    }

    /// Goes on with a fragment whose copy has run.
    pub fn staged(&mut self, job: StagingJob, resources: &mut Resources) {
        if let Some((machines, mut cx)) = self.split(resources) {
            let FragmentId { side, slot, .. } = job.fragment;
            machines.step((side, slot), &mut cx, |fragment, cx| fragment.on_staged(job, cx));
        }
    }

    /// Stops a fragment that an [`Event::Interrupt`] has named, unless it has ended since.
    pub fn interrupt(
        &mut self,
        FragmentId { side, slot, .. }: FragmentId,
        resources: &mut Resources,
    ) {
        let Some((machines, mut cx)) = self.split(resources) else { return };
        if side == Side::Lender {
            machines.lender.interrupt(slot, &mut cx);
        } else if machines.fragment(side, slot).is_some_and(|it| it.is_revoked(cx.resources)) {
            machines.step((side, slot), &mut cx, |_, _| Err(regions::revoked()));
        }
    }

    /// Takes the steps that need the link's provider, and opens what fragments there is room for.
    pub fn advance(
        &mut self,
        mut rma: Option<&mut (dyn Rma + '_)>,
        now: Time,
        resources: &mut Resources,
    ) {
        let Some((machines, mut cx)) = self.split(resources) else { return };
        for _ in 0..cx.queues.starting.len() {
            let Some((side, slot)) = cx.queues.starting.pop_front() else { break };
            if let (Some(fragment), Some(rma)) = (machines.fragment(side, slot), rma.as_deref_mut())
                && side == Side::Owner
                && fragment.awaits_registration(rma, now, &mut cx)
            {
                cx.queues.starting.push_back((side, slot));
                continue;
            }
            let rma = rma.as_deref_mut().map(|rma| rma as &mut dyn Rma);
            match side {
                Side::Requester => machines.requester.start(slot, rma, now, &mut cx),
                _ => machines.owner.start(slot, rma, now, &mut cx),
            }
        }
        machines.requester.open_fragments(rma, now, &mut cx);
    }

    /// The frames that wait to be sent, other than data. No data may overtake them.
    #[inline]
    pub fn control_frames(&mut self) -> &mut VecDeque<Payload> {
        &mut self.queues.control
    }

    /// Offers `send` the head and the remaining data of the oldest fragment that has any. It returns
    /// how much of the data it took, or `None` if it is full; and so does this, or if there is none.
    pub fn send_data(
        &mut self,
        resources: &mut Resources,
        send: impl FnOnce(&[u8], &[u8]) -> Option<usize>,
    ) -> Option<usize> {
        let (machines, mut cx) = self.split(resources)?;
        loop {
            let (side, slot) = *cx.queues.sending.front()?;
            if let Some(&mut Fragment { step: Step::Sending(at), .. }) =
                machines.fragment(side, slot)
            {
                let mut sent = Some(0);
                machines.step((side, slot), &mut cx, |it, cx| {
                    Ok(sent = it.send(at, cx.resources, send)?)
                });
                return sent;
            }
            cx.queues.sending.pop_front();
        }
    }

    /// Whether either side has work outstanding.
    pub fn is_busy(&self) -> bool {
        let Machines { requester, owner, lender } = &self.machines;
        requester.is_busy() || owner.is_busy() || lender.is_busy() || self.has_borrowed()
    }

    /// Our transfers and atomics that have not ended.
    pub fn operations(&self) -> impl Iterator<Item = OperationId> {
        self.machines.requester.operations()
    }

    /// Whether we have transfers, and no fragment of theirs has ended since this was last asked.
    pub fn is_held_up(&mut self) -> bool {
        !self.machines.requester.take_progress() && self.machines.requester.is_busy()
    }

    /// Lets `tick` pass, and returns how long the peer has kept borrowed memory, or a grant, that is
    /// wanted back. A scope has no timeout and a dead key bars registrations, so in the end the link must close.
    pub fn tick(&mut self, tick: Duration, resources: &Resources) -> Duration {
        if !self.is_busy() && self.queues.control.is_empty() {
            // An idle link should be small.
            *self = Self { path: self.path, ..Self::default() };
        }
        self.machines.owner.age_overdue(tick, resources).max(self.machines.lender.age_overdue(tick))
    }

    /// Ends everything, after the connection has closed.
    pub fn close(&mut self, cause: &Error, resources: &mut Resources) {
        if let Some((machines, mut cx)) = self.split(resources) {
            machines.requester.close_fragments(&mut cx);
            machines.owner.close(&mut cx);
            machines.lender.close(&mut cx);
        }
        self.machines.requester.fail_transfers(cause, &mut resources.regions);
    }
}
