//! A fragment as one side holds it, and the ways of moving its bytes, which both sides share.
//!
//! Its memory is looked up again for each frame, and a provider keeps no pointer to that between
//! calls. So memory that is reclaimed is never touched by messages that were already under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Poll;

use petasos_na::frame::{Head, violation};
use petasos_na::provider::{
    Access, Direction, Fence, Grant, Landing, Registration, Rma, Span, Time,
};
use petasos_na::{Error, ErrorKind, Payload, Result, copy, log};
use zerocopy::IntoBytes;

use super::events::{FragmentId, Path};
use super::frames::{self, Place, Side, flags};
use super::regions::{Pin, RegionId, revoked};
use super::registry::DeadKey;
use super::resources::Resources;
use super::staging::{PACKED, Ranges, SHORT_RUN, StagingJob, parts};
use crate::memory::Memory;

/// A link's output. Some of the fragments in it may have ended meanwhile.
#[derive(Debug, Default)]
pub(super) struct Queues {
    /// Frames other than data, in order.
    pub control: VecDeque<Payload>,
    /// Fragments with data to send, in order.
    pub sending: VecDeque<(Side, u16)>,
    /// Fragments whose next step needs the provider.
    pub starting: VecDeque<(Side, u16)>,
}

/// What a step of a fragment works with.
pub(super) struct Context<'a> {
    pub resources: &'a mut Resources,
    pub path: &'a Path,
    pub queues: &'a mut Queues,
}

impl Context<'_> {
    /// The registration with which we lend the memory at an offset of a region, or else move it
    /// ourselves, if this link allows that. `Pull` means that the bytes come into it.
    pub fn registration(
        &mut self,
        place: (RegionId, u64),
        (lending, direction): (bool, Direction),
        rma: &mut dyn Rma,
        now: Time,
    ) -> Poll<Option<Registration>> {
        let (access, is_put) = match (lending, direction) {
            (true, Direction::Push) => (Access::RemoteRead, false),
            (true, Direction::Pull) => (Access::RemoteWrite, true),
            (false, Direction::Push) => (Access::LocalRead, true),
            (false, Direction::Pull) => (Access::LocalWrite, false),
        };
        let memory = self.resources.regions.get(place.0);
        let direct = memory.and_then(|it| self.resources.direct_access(self.path.direct, it).ok());
        // A peer writes one-sidedly only where revoking is a real fence.
        // One of Mercury's lends its memory on its own terms, and there is no other way to it.
        if direct.is_some_and(|direct| !is_put || direct.put && direct.fence == Fence::Revoke)
            || self.path.mercury && !lending
        {
            self.resources.regions.registration(
                (place.0, place.1, None),
                access,
                (self.path, rma),
                now,
            )
        } else {
            Poll::Ready(None)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Touches no memory: the requester waits for a grant, or the owner is about to give one.
    Undecided,
    /// The peer holds a grant to our memory.
    Lent(Grant),
    /// The owner took its grant back, and waits to hear that the requester is done with it.
    Recalled,
    /// Has the peer's grant, and is about to use it.
    Granted(Grant),
    /// The provider is moving the bytes.
    Direct,
    /// Its bytes are being copied between its stage and a file or a device.
    Staging,
    /// With the number of bytes so far.
    Sending(usize),
    Receiving(usize),
    /// The provider has moved the bytes.
    Moved,
    /// The bytes that came in messages are in its memory.
    Stored,
    /// The requester has done its part, and waits for `DONE`.
    Finishing,
    /// The requester has given up, and waits for `DONE` to free the slot.
    Aborting,
}

#[derive(Debug)]
pub(super) struct Fragment {
    pub id: FragmentId,
    pub step: Step,
    pub len: usize,
    /// How many bytes it adds to the counters.
    pub counted: u64,
    /// `Pull` if the bytes come into this side's memory, whichever side began it.
    direction: Direction,
    /// Its memory, until it no longer needs it. An atomic has none.
    pin: Option<Pin>,
    ranges: Ranges,
    checksum: bool,
    stage: Option<Vec<u8>>,
    /// The part of it that is being sent or received, packed, if its memory there is in several runs.
    packed: Option<(Vec<u8>, Range<usize>)>,
    /// Why it must stop, if it was told so at a step that cannot be interrupted.
    failure: Option<Error>,
    /// Where it lies at the owner, while it uses an advance grant and the owner knows nothing of it.
    pub unannounced: Option<Place>,
    /// That of its memory, if it has just been looked up for its next step.
    pub registration: Option<Registration>,
    /// Its grant, if that was taken back and the peer may still try to use it.
    dead_key: Option<DeadKey>,
}

impl Fragment {
    pub fn new(
        (side, slot): (Side, u16),
        direction: Direction,
        (region, ranges): (Option<RegionId>, Ranges),
        checksum: bool,
        cx: &mut Context<'_>,
    ) -> Self {
        let (id, len) =
            (FragmentId { link: cx.path.link, side, slot }, ranges.iter().map(|it| it.1).sum());
        let pin = region.map(|region| cx.resources.regions.pin(region, Some(id)));
        cx.resources.traffic.fragments += 1;
        let is_parcel = pin.as_ref().is_some_and(|pin| cx.resources.regions.memory(pin).is_parcel);
        Self {
            id,
            step: Step::Undecided,
            len,
            counted: if is_parcel { 0 } else { len as u64 },
            direction,
            pin,
            ranges,
            checksum,
            stage: None,
            packed: None,
            failure: None,
            unannounced: None,
            registration: None,
            dead_key: None,
        }
    }

    pub fn wants_checksum(&self) -> bool {
        self.checksum
    }

    pub fn memory<'a>(&self, resources: &'a Resources) -> Option<&'a Memory> {
        Some(resources.regions.memory(self.pin.as_ref()?))
    }

    pub fn is_revoked(&self, resources: &Resources) -> bool {
        self.pin.as_ref().is_some_and(|pin| resources.regions.is_retired(pin))
    }

    fn offset(&self) -> u64 {
        self.ranges.first().map_or(0, |range| range.0)
    }

    pub fn tell_peer(&self, kind: u8, flag: u8, body: &[u8], cx: &mut Context<'_>) {
        cx.queues.control.push_back(Head::new(kind, flag, self.id.slot, 0).with(&[body]));
    }

    /// Starts to move it in messages.
    pub fn begin_messages(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let backed = self.memory(cx.resources).is_some_and(|it| it.backing().is_some());
        if self.len > 0 && (backed || self.ranges.len() > 1) {
            self.stage = Some(cx.resources.staging.take(self.len, self.id.side)?);
        }
        match self.direction {
            Direction::Pull => self.step = Step::Receiving(0),
            Direction::Push => self.copy_stage(cx),
        }
        Ok(())
    }

    /// Moves it in messages after all, and tells the peer to unless that was the peer's idea. One that
    /// could not use an advance grant asks the owner first.
    pub fn fall_back(&mut self, tell: bool, cx: &mut Context<'_>) -> Result<()> {
        if cx.path.mercury {
            let text = "the local buffer could not be registered; see the log, and \"ulimit -l\"";
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        if let Some(place) = self.unannounced.take() {
            let flags = flags::ASK | (u8::from(self.direction == Direction::Push) * flags::PUSH);
            let head = Head::new(frames::OPEN, flags, self.id.slot, self.len as u32);
            self.step = Step::Undecided;
            return Ok(cx.queues.control.push_back(head.with(&[place.as_bytes()])));
        }
        log!(debug, id = ?self.id, "a fragment cannot move one-sidedly, and goes in messages");
        cx.resources.traffic.fallbacks += 1;
        if tell {
            self.tell_peer(frames::DECLINE, self.id.side as u8, &[], cx);
        }
        self.begin_messages(cx)
    }

    /// Copies between its memory and its stage, if it has one: at once, or by a job.
    pub fn copy_stage(&mut self, cx: &mut Context<'_>) {
        let Resources { regions, jobs, .. } = cx.resources;
        if let (Some(pin), Some(stage)) = (&self.pin, &mut self.stage) {
            let memory = regions.memory_mut(pin);
            if let backing @ Some(_) = memory.backing().cloned() {
                let (pin, stage) = (regions.share(pin), self.stage.take().unwrap_or_default());
                let (fragment, direction, ranges) = (self.id, self.direction, self.ranges.clone());
                jobs.push(StagingJob {
                    fragment,
                    pin,
                    backing,
                    direction,
                    ranges,
                    stage,
                    result: Ok(()),
                });
                self.step = Step::Staging;
                return;
            }
            for (offset, part) in parts(&self.ranges, stage) {
                match self.direction {
                    Direction::Pull => memory.write(offset, part),
                    Direction::Push => memory.read(offset, part),
                }
            }
        }
        self.stage_copied(cx);
    }

    fn stage_copied(&mut self, cx: &mut Context<'_>) {
        self.step = if self.direction == Direction::Pull { Step::Stored } else { Step::Sending(0) };
        if self.direction == Direction::Push && self.len > 0 {
            cx.queues.sending.push_back((self.id.side, self.id.slot));
        }
    }

    pub fn on_staged(&mut self, job: StagingJob, cx: &mut Context<'_>) -> Result<()> {
        drop(job.backing);
        self.stage = Some(job.stage);
        cx.resources.regions.unpin(job.pin);
        self.resume(job.result).map(|()| self.stage_copied(cx))
    }

    /// Offers its next bytes to `send`, and returns how many that took, or `None` if it is full.
    pub fn send(
        &mut self,
        at: usize,
        resources: &mut Resources,
        send: impl FnOnce(&[u8], &[u8]) -> Option<usize>,
    ) -> Result<Option<usize>> {
        let Resources { regions, staging, .. } = resources;
        let (offset, left) = (self.offset() + at as u64, self.len - at);
        let run = match (&self.stage, &mut self.packed) {
            (Some(stage), _) => stage.get(at..self.len),
            (_, Some((bytes, part))) => bytes.get(at - part.start..part.len()),
            (None, packed) => {
                let memory = regions.memory(self.pin.as_ref().ok_or_else(revoked)?);
                match memory.run(offset, left) {
                    Some(run) if run.len() < left.min(SHORT_RUN) => {
                        let len = left.min(PACKED);
                        let bytes = staging.take(len, self.id.side)?;
                        let bytes = &mut packed.insert((bytes, at..at + len)).0[..len];
                        memory.read(offset, bytes);
                        Some(&*bytes)
                    }
                    run => run,
                }
            }
        };
        let head = Head::new(frames::DATA, self.id.side as u8, self.id.slot, at as u32);
        let Some(sent) = send(head.as_bytes(), run.ok_or_else(revoked)?) else { return Ok(None) };
        self.step = Step::Sending(at + sent);
        if let Some((bytes, _)) = self.packed.take_if(|(_, part)| part.end == at + sent) {
            staging.give_back(bytes, self.id.side);
        }
        Ok(Some(sent))
    }

    /// Where in it `len` bytes of data belong. Data for a fragment that was given up is still on its
    /// way for a while, and has no place.
    pub fn expects(&self, head: Head, len: usize) -> Result<Option<usize>> {
        let Step::Receiving(at) = self.step else { return Ok(None) };
        if head.len.get() as usize != at || len > self.len - at {
            return Err(violation("data is out of order, or beyond its fragment"));
        }
        Ok(Some(at))
    }

    /// Stores `data` at `at`. Without it, the bytes are where [`place`](Self::place) said.
    pub fn write(&mut self, at: usize, data: Option<&[u8]>, resources: &mut Resources) {
        let (offset, packed) = (self.offset() + at as u64, self.packed.take());
        if let Some(data) = data.or(packed.as_ref().map(|(bytes, part)| &bytes[..part.len()])) {
            match (&mut self.stage, &self.pin) {
                (Some(stage), _) => copy::fill(&mut stage[at..], data),
                (None, Some(pin)) => resources.regions.memory_mut(pin).write(offset, data),
                (None, None) => debug_assert!(false, "a fragment that receives has memory"),
            }
        }
        packed.into_iter().for_each(|(bytes, _)| resources.staging.give_back(bytes, self.id.side));
    }

    /// Where to put its `len` bytes from `at` on: in its memory, if that is contiguous there.
    pub fn place<'a>(
        &'a mut self,
        at: usize,
        len: usize,
        Resources { regions, staging, .. }: &'a mut Resources,
    ) -> Option<&'a mut [u8]> {
        let offset = self.offset() + at as u64;
        if let Some(stage) = &mut self.stage {
            return stage.get_mut(at..at + len);
        }
        if self.packed.is_none() {
            let memory = regions.memory_mut(self.pin.as_ref()?);
            if memory.run(offset, len)?.len() == len {
                return memory.run_mut(offset, len);
            }
            self.packed = Some((staging.take(len, self.id.side).ok()?, at..at + len));
        }
        let (bytes, part) = self.packed.as_mut()?;
        (*part == (at..at + len)).then(|| &mut bytes[..len])
    }

    /// What a provider needs to know of its memory, if it can move one-sidedly.
    fn register(
        &mut self,
        lending: bool,
        rma: &mut dyn Rma,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Option<(Registration, Span)> {
        let known = self.registration.take().map(|it| Poll::Ready(Some(it)));
        let (place, direct) = ((self.pin.as_ref()?.region(), self.offset()), cx.path.direct?);
        let (_, span) = self.memory(cx.resources)?.locate(self.offset(), self.len)?;
        let longest = if self.unannounced.is_some() { direct.max_advance } else { direct.max_len };
        let fits =
            self.ranges.len() == 1 && span.len() == self.len && (1..=longest).contains(&self.len);
        let look_up = || cx.registration(place, (lending, self.direction), rma, now);
        match fits.then(|| known.unwrap_or_else(look_up))? {
            Poll::Ready(registration) => Some((registration?, span)),
            Poll::Pending => None,
        }
    }

    /// Whether its next step must wait for its memory to be registered.
    pub fn awaits_registration(&self, rma: &mut dyn Rma, now: Time, cx: &mut Context<'_>) -> bool {
        let role = (self.step == Step::Undecided, self.direction);
        matches!(self.step, Step::Undecided | Step::Granted(_))
            && self.pin.as_ref().is_some_and(|pin| {
                cx.registration((pin.region(), self.offset()), role, rma, now).is_pending()
            })
    }

    /// Lends its memory to the peer, if that can be done.
    pub fn lend(&mut self, rma: &mut dyn Rma, now: Time, cx: &mut Context<'_>) -> Option<Grant> {
        let (registration, span) = self.register(true, rma, now, cx)?;
        // SAFETY: the registration is for this span. A fragment keeps its pin while it is lent, until
        // the grant is recalled or fenced, or else strands the region.
        let grant = unsafe {
            rma.lend(cx.path.conn, registration, span, cx.resources.regions.registry.arena_of(span))
        }?;
        self.step = Step::Lent(grant);
        Some(grant)
    }

    /// Ends a grant that the peer is done with, or that we can end by ourselves.
    pub fn end_grant(&mut self, cx: &mut Context<'_>) {
        if let Step::Lent(grant) = self.step {
            self.step = Step::Undecided;
            cx.resources.regions.recall(cx.path.endpoint, cx.path.conn, grant);
        }
    }

    /// Has the provider move the bytes with the peer's grant, or else falls back.
    pub fn use_grant(
        &mut self,
        grant: Grant,
        rma: Option<&mut dyn Rma>,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Result<()> {
        if let Some(rma) = rma
            && let Some((registration, span)) = self.register(false, rma, now, cx)
            && let Some(pin) = &self.pin
        {
            let op = cx.resources.in_flight.insert((self.id, cx.resources.regions.share(pin)));
            let landing =
                if self.id.side == Side::Owner { Landing::Exposed } else { Landing::Private };
            self.step = Step::Direct;
            // SAFETY: the entry in flight pins the region until the completion, or until the provider
            // is dropped; and `register` found the memory writable if this is a pull.
            unsafe {
                rma.start(cx.path.conn, self.direction, registration, span, landing, grant, op)
            };
            return Ok(());
        }
        self.fall_back(true, cx)
    }

    pub fn on_completed(&mut self, result: Result<()>, cx: &mut Context<'_>) -> Result<()> {
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
            return self.resume(Ok(())).and_then(|()| self.fall_back(true, cx));
        }
        self.resume(result)?;
        self.step = Step::Moved;
        Ok(self.count_as_direct(cx))
    }

    pub fn count_as_direct(&self, cx: &mut Context<'_>) {
        let total = &mut cx.resources.traffic.bytes_direct;
        *total = total.saturating_add(self.counted);
    }

    /// If something that we cannot stop is using its memory, keeps `cause` until that is over.
    pub fn put_off(&mut self, cause: &Error, cx: &Context<'_>) -> bool {
        let occupied = match self.step {
            Step::Lent(_) => cx.path.direct.is_none_or(|direct| direct.fence != Fence::Revoke),
            step => matches!(step, Step::Direct | Step::Staging),
        };
        if occupied {
            self.failure.get_or_insert_with(|| cause.clone());
        }
        occupied
    }

    /// Whether it should have stopped, and a one-sided operation still has its memory.
    pub fn is_overdue(&self) -> bool {
        self.failure.is_some() && self.step != Step::Staging
    }

    /// Leaves a step that could not be interrupted, with the failure that was put off if any.
    pub fn resume(&mut self, result: Result<()>) -> Result<()> {
        self.step = Step::Undecided;
        self.failure.take().map_or(result, Err)
    }

    /// The CRC-32 of its bytes on this side, if it asks for one.
    pub fn checksum(&self, resources: &Resources) -> Option<u64> {
        let mut hasher = self.checksum.then(crc32fast::Hasher::new)?;
        match &self.stage {
            Some(stage) => hasher.update(&stage[..self.len]),
            None => self.memory(resources)?.visit(self.offset(), self.len, |it| hasher.update(it)),
        }
        Some(hasher.finalize().into())
    }

    /// Lets go of its memory, although the peer may not have let go of its grant.
    pub fn take_back(&mut self, cx: &mut Context<'_>) {
        self.kill_key(cx);
        self.let_go(cx);
    }

    fn kill_key(&mut self, cx: &mut Context<'_>) {
        if let (Step::Lent(_), Some(pin)) = (self.step, &self.pin) {
            self.dead_key = Some(cx.resources.regions.kill_key(pin, cx.path.endpoint));
        }
    }

    /// Ends its grant, and lets go of its memory.
    fn let_go(&mut self, cx: &mut Context<'_>) {
        self.end_grant(cx);
        if let Step::Sending(_) = self.step {
            // The next fragment in its slot must not inherit its turn.
            let turn = cx.queues.sending.iter().position(|it| *it == (self.id.side, self.id.slot));
            turn.and_then(|turn| cx.queues.sending.remove(turn));
        }
        let buffers = self.stage.take().into_iter().chain(self.packed.take().map(|it| it.0));
        buffers.for_each(|it| cx.resources.staging.give_back(it, self.id.side));
        self.pin.take().into_iter().for_each(|pin| cx.resources.regions.unpin(pin));
    }

    /// The end of every fragment.
    pub fn end(mut self, succeeded: bool, cx: &mut Context<'_>) {
        self.let_go(cx);
        if let Some(key) = self.dead_key.take() {
            cx.resources.regions.registry.forget_dead_key(key);
        }
        let (traffic, moved) =
            (&mut cx.resources.traffic, if succeeded { self.counted } else { 0 });
        traffic.fragments -= 1;
        traffic.count(self.direction == Direction::Pull, moved);
    }

    /// Ends it after its connection has closed, which ended its grant if anything could.
    pub fn end_with_link(mut self, cx: &mut Context<'_>) {
        let unfenced = cx.path.direct.is_some_and(|direct| direct.fence == Fence::None);
        if let (Step::Lent(_), Some(pin), true) = (self.step, &self.pin, unfenced) {
            cx.resources.regions.strand(pin);
        }
        self.kill_key(cx);
        self.step = Step::Undecided;
        self.end(false, cx);
    }
}
