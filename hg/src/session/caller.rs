//! The calling side of a session: credits, requests out, replies in.
//!
//! A call takes one of the slots that the peer granted, and holds it until the peer answers, even
//! if the caller has given up. So the peer's work is bounded, and a slot names one call at a time.
//!
//! The calls that hold the slots may be waiting for a call that a handler makes. So each depth of
//! nesting has one slot in reserve, and the deepest call can always go on.

use std::collections::{BTreeMap, BTreeSet};
use std::hint::cold_path;
use std::task::Poll;

use petasos_bulk::protocol::Transfers;
use petasos_bulk::{Key, Offers, OperationId};
use petasos_na::frame::{Head, violation};
use petasos_na::provider::{MIN_FRAME, Time};
use petasos_na::{Error, ErrorKind, Payload, Result};
use slab::Slab;
use zerocopy::IntoBytes;

use super::context::{Context, Event};
use super::frames::{self, MAX_DEPTH, RequestHead, SHORT, weight};
use super::message::{Incoming, Outgoing};
use super::outbox::{Outbox, Wire};
use super::parcels::Shipment;
use crate::envelope::Envelope;
use crate::limits::too_large;

const MAX_SLOTS: usize = 1 << u16::BITS;

/// One of our calls, but for its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Outbound {
    pub id: OperationId,
    /// With `None`, the handler gets the default timeout from when the request leaves.
    pub deadline: Option<Time>,
    pub one_way: bool,
    pub enveloped: bool,
    pub depth: u8,
}

/// What a nested call gets if the credits have run out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Nesting {
    /// Nothing, as the peer does not know of nesting.
    #[default]
    Unknown,
    Reserve,
    /// Any slot: the peer is this engine itself.
    Unbounded,
}

struct Slot {
    id: OperationId,
    weight: u32,
    one_way: bool,
    depth: u8,
    from_reserve: bool,
}

impl Slot {
    #[inline]
    fn of(&Outbound { id, one_way, depth, .. }: &Outbound, weight: usize) -> Self {
        Self { id, weight: weight as u32, one_way, depth, from_reserve: false }
    }
}

#[derive(Default)]
pub(super) struct Caller {
    /// Each call that the peer has not answered.
    slots: Slab<Slot>,
    /// Calls that wait for the handshake, for credit or for room, oldest first.
    queue: BTreeMap<OperationId, (Outbound, Payload, Offers)>,
    /// Those of them that are nested, by depth.
    nested: BTreeSet<(u8, OperationId)>,
    /// The peer's grant, and one more for each slot that is taken from the reserve.
    credits: usize,
    /// One bit for each depth whose reserve is in use.
    reserved: u128,
    nesting: Nesting,
    /// Whether the peer reads envelopes.
    pub envelopes: bool,
    /// The peer's limit on a message, and on the weight of all.
    max_message: usize,
    weight: usize,
    /// The long request that is being sent. Later ones stay behind it.
    outgoing: Option<Box<Outgoing>>,
    /// The long reply that is being received.
    incoming: Option<Box<Incoming>>,
    /// Whether a call has been answered since this was last asked.
    answered: bool,
}

impl Caller {
    pub fn establish(&mut self, credits: usize, max_message: usize, nesting: Nesting) {
        (self.credits, self.max_message, self.nesting) = (credits, max_message, nesting);
    }

    pub fn credits(&self) -> usize {
        self.credits
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn is_busy(&self) -> bool {
        !self.slots.is_empty() || !self.queue.is_empty()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.outgoing.is_some() || !self.queue.is_empty()
    }

    pub fn is_starved(&mut self) -> bool {
        self.incoming.as_mut().is_some_and(|incoming| incoming.is_starved())
    }

    /// The long messages that are under way.
    #[inline]
    pub fn messages(&mut self) -> (Option<&mut Incoming>, Option<&mut Outgoing>) {
        (self.incoming.as_deref_mut(), self.outgoing.as_deref_mut())
    }

    /// Whether handlers wait for the peer, and it has answered nothing since this was last asked.
    pub fn is_held_up(&mut self) -> bool {
        let awaited = |slot: &Slot| slot.depth > 0 && !slot.one_way;
        !std::mem::take(&mut self.answered)
            && (!self.nested.is_empty() || self.slots.iter().any(|(_, slot)| awaited(slot)))
    }

    #[inline]
    fn has_credit(&self, len: usize) -> bool {
        self.slots.len() < self.credits && self.weight + weight(len) <= self.max_message
    }

    /// Whether a call of `len` bytes can leave whole, now.
    #[inline]
    pub fn can_send_short(&self, len: usize, outbox: &Outbox) -> bool {
        len <= SHORT
            && len <= self.max_message
            && self.slots.len() < self.credits
            && !self.has_unsent()
            && outbox.is_clear()
    }

    /// Sends such a call, and returns its slot.
    #[inline]
    pub fn send_short(
        &mut self,
        call: &Outbound,
        bytes: &[u8],
        outbox: &mut Outbox,
        wire: &mut (impl Wire + ?Sized),
        cx: &Context,
    ) -> u16 {
        let head = self.head(call, bytes.len(), cx);
        let slot = self.slots.insert(Slot::of(call, 0)) as u16;
        outbox.send_short(wire, head, bytes);
        slot
    }

    /// Has a call wait for its turn of sending.
    pub fn enqueue(&mut self, call: Outbound, payload: Payload, offers: Offers) {
        if call.depth > 0 {
            self.nested.insert((call.depth, call.id));
        }
        self.queue.insert(call.id, (call, payload, offers));
    }

    fn dequeue(&mut self, id: OperationId) -> Option<(Outbound, Payload, Offers)> {
        self.queue.remove(&id).inspect(|(call, ..)| _ = self.nested.remove(&(call.depth, id)))
    }

    /// The head of a call in the next slot.
    #[inline]
    fn head(&self, call: &Outbound, len: usize, cx: &Context) -> RequestHead {
        let depth = if self.nesting == Nesting::Unknown { 0 } else { call.depth };
        let (flag, slot) = (u8::from(call.one_way) | depth << 1, self.slots.vacant_key() as u16);
        let remaining = call.deadline.map_or(cx.timeout, |deadline| deadline.nanos_since(cx.now));
        RequestHead {
            head: Head::new(frames::REQUEST, flag, slot, len as u32),
            remaining: remaining.into(),
        }
    }

    /// Sends one frame of a request, or ends a call. Returns roughly how many bytes that was, and 0
    /// only if it did nothing. `lender` is given if requests may bring grants.
    pub fn pump(
        &mut self,
        lender: Option<&mut Transfers>,
        outbox: &mut Outbox,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> usize {
        if let Some(outgoing) = &mut self.outgoing {
            if let Some(shipment) = &mut outgoing.shipment {
                return shipment.send((outgoing.slot, lender), outbox, wire, cx);
            }
            let sent = outgoing.send(Head::bare(frames::REQUEST_MORE, outgoing.slot), outbox, wire);
            let left =
                self.outgoing.take_if(|it| it.has_left()).map(|it| &self.slots[it.slot.into()]);
            cx.events.extend(left.filter(|slot| slot.one_way).map(|slot| Event::Left(slot.id)));
            return sent;
        }
        let next = self.next_to_send().and_then(|id| self.dequeue(id));
        next.map_or(0, |call| self.begin(call, lender, outbox, wire, cx))
    }

    /// The same for a call whose turn it is. One that has to wait after all joins the queue.
    pub fn begin(
        &mut self,
        (mut call, mut payload, mut offers): (Outbound, Payload, Offers),
        lender: Option<&mut Transfers>,
        outbox: &mut Outbox,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> usize {
        if call.enveloped && !self.envelopes {
            call.enveloped = false;
            match Envelope::remove(&mut payload) {
                Ok(()) => self.enqueue(call, payload, offers),
                Err(refusal) => cx.events.push_back(Event::Failed(call.id, refusal, false)),
            }
            return size_of::<RequestHead>();
        }
        let len = payload.len();
        let from_reserve = self.nesting == Nesting::Reserve && !self.has_credit(len);
        let refusal = if len > self.max_message {
            too_large(len, self.max_message, "peer")
        } else if from_reserve && self.is_reserved(call.depth) {
            too_deep("limits.max_calls_per_peer")
        } else if let head = self.head(&call, len, cx)
            && let Some((sent, shipment)) =
                begin_request((head, &mut payload, &mut offers), lender, outbox, wire, cx)
        {
            let slot =
                self.slots.insert(Slot { from_reserve, ..Slot::of(&call, weight(len)) }) as u16;
            self.weight += weight(len);
            if from_reserve {
                (self.reserved, self.credits) = (self.reserved | 1 << call.depth, self.credits + 1);
            }
            cx.events.push_back(Event::Sent(call.id, slot));
            if sent < len {
                self.outgoing = Some(Box::new(Outgoing { slot, payload, sent, shipment }));
            } else if call.one_way {
                cx.events.push_back(Event::Left(call.id));
            }
            return size_of::<RequestHead>() + sent;
        } else {
            self.enqueue(call, payload, offers);
            return 0;
        };
        cx.events.push_back(Event::Failed(call.id, refusal, false));
        size_of::<RequestHead>()
    }

    fn is_reserved(&self, depth: u8) -> bool {
        self.reserved & 1 << depth != 0
    }

    /// The oldest call if there is credit for it, or else the oldest of a depth that needs none. One
    /// that can never be sent is next too.
    fn next_to_send(&self) -> Option<OperationId> {
        let (&first, (_, payload, _)) =
            self.queue.first_key_value().filter(|_| self.credits > 0)?;
        if self.has_credit(payload.len()) || payload.len() > self.max_message {
            return Some(first);
        }
        // No call in the queue is older than `first`.
        let deeper = |depth: u8| self.nested.range((depth + 1, first)..).next().copied();
        let mut depths = std::iter::successors(deeper(0), |(depth, _)| deeper(*depth));
        let found = match self.nesting {
            Nesting::Unknown => None,
            Nesting::Reserve => {
                depths.find(|(depth, _)| *depth == MAX_DEPTH || !self.is_reserved(*depth))
            }
            Nesting::Unbounded => depths.next().filter(|_| self.slots.len() < MAX_SLOTS),
        };
        found.map(|(_, id)| id)
    }

    /// Frees the slot that the peer has answered, if it has a call that has left.
    #[inline]
    fn vacate(&mut self, slot: u16) -> Option<Slot> {
        if self.outgoing.as_ref().is_some_and(|outgoing| outgoing.slot == slot) {
            cold_path();
            return None;
        }
        let freed = self.slots.try_remove(slot.into())?;
        (self.weight, self.answered) = (self.weight - freed.weight as usize, true);
        if freed.from_reserve {
            self.refill_reserve(freed.depth);
        }
        Some(freed)
    }

    #[cold]
    fn refill_reserve(&mut self, depth: u8) {
        (self.reserved, self.credits) = (self.reserved & !(1 << depth), self.credits - 1);
    }

    /// Returns the call that a reply in one frame is for, if any. It may have been given up.
    #[inline]
    pub fn on_reply(&mut self, slot: u16) -> Option<OperationId> {
        self.vacate(slot).map(|slot| slot.id)
    }

    pub fn on_long_reply(&mut self, head: Head, part: &[u8], cx: &mut Context) -> Result<()> {
        self.begin_reply(Incoming::new(head), cx)?;
        self.on_reply_more(part, cx)
    }

    pub fn on_parcel(&mut self, head: Head, key: Key, cx: &Context) -> Result<()> {
        self.begin_reply(Incoming::of_parcel(head, key), cx)
    }

    pub fn unpack(&mut self, bytes: Result<Payload>) -> Option<Key> {
        self.incoming.as_mut()?.unpack(bytes)
    }

    pub fn on_taken(&mut self) -> Option<Box<Shipment>> {
        self.outgoing.take_if(|it| it.is_shipped())?.shipment
    }

    fn begin_reply(
        &mut self,
        incoming @ Incoming { head, .. }: Incoming,
        cx: &Context,
    ) -> Result<()> {
        self.slots.get(head.slot.get().into()).ok_or_else(unasked)?;
        if self.incoming.is_some() || head.len.get() as usize > cx.limits.max_message() {
            return Err(violation("a long reply is out of turn or over the limit"));
        }
        Ok(self.incoming = Some(Box::new(incoming)))
    }

    pub fn on_reply_more(&mut self, part: &[u8], cx: &mut Context) -> Result<()> {
        let incoming = self.incoming.as_mut();
        let whole =
            incoming.ok_or_else(|| violation("more of a reply that never began"))?.extend(part)?;
        if let Some(incoming) = self.incoming.take_if(|_| whole) {
            let id = self.vacate(incoming.head.slot.get()).ok_or_else(unasked)?.id;
            cx.events.push_back(match incoming.bytes {
                Ok(bytes) => Event::Replied(id, bytes),
                Err(error) => Event::Failed(id, error, true),
            });
        }
        Ok(())
    }

    pub fn on_failure(&mut self, head: Head, text: &[u8], cx: &mut Context) -> Result<()> {
        let (slot, cause) =
            (self.vacate(head.slot.get()).ok_or_else(unasked)?, head.read_error(text));
        match (slot.one_way, head.len != 0) {
            (false, may_have_run) => {
                cx.events.push_back(Event::Failed(slot.id, cause, may_have_run))
            }
            // If it was cancelled, its sender has had that error.
            (true, false) if cause.kind() != ErrorKind::Cancelled => {
                cx.events.push_back(Event::Dropped(cause))
            }
            (true, _) => {}
        }
        Ok(())
    }

    /// Gives a call up, and returns whether it may have run.
    pub fn abort(&mut self, id: OperationId, slot: Option<u16>, outbox: &mut Outbox) -> bool {
        let Some(slot) = slot else { return self.dequeue(id).is_none() };
        // Its answer may have come in this very round.
        if self.slots.get(slot.into()).is_some_and(|slot| slot.id == id) {
            let outgoing = self.outgoing.as_mut().filter(|it| it.slot == slot);
            match outgoing.and_then(|it| it.shipment.as_mut()) {
                Some(shipment) if shipment.is_sent() => {
                    outbox.push(Head::bare(frames::CANCEL, slot).with(&[]))
                }
                Some(shipment) => shipment.cancelled = true,
                None => {
                    outbox.push(Head::bare(frames::CANCEL, slot).with(&[]));
                    return self.outgoing.take_if(|outgoing| outgoing.slot == slot).is_none();
                }
            }
        }
        true
    }

    /// Frees the room that a burst took.
    pub fn shrink(&mut self) {
        if self.slots.is_empty() {
            self.slots = Slab::new();
        }
    }

    pub fn close(&mut self, cause: &Error, cx: &mut Context) {
        let Self { slots, queue, outgoing, .. } = std::mem::take(self);
        let unsent = outgoing.as_ref().filter(|it| !it.is_shipped()).map(|it| usize::from(it.slot));
        outgoing.and_then(|it| it.shipment).into_iter().for_each(|it| it.end(cx));
        let sent = slots.into_iter().map(|(index, slot)| (slot.id, Some(index) != unsent));
        let all = sent.chain(queue.into_keys().map(|id| (id, false)));
        cx.events
            .extend(all.map(|(id, may_have_run)| Event::Failed(id, cause.clone(), may_have_run)));
    }
}

/// Sends the first frame of a request with the grants that can be given for it, or makes it a parcel.
/// Returns how many of its bytes have left, unless it has to wait.
fn begin_request(
    (head, bytes, offers): (RequestHead, &mut Payload, &mut Offers),
    lender: Option<&mut Transfers>,
    outbox: &mut Outbox,
    wire: &mut impl Wire,
    cx: &mut Context,
) -> Option<(usize, Option<Box<Shipment>>)> {
    let lender = lender.filter(|_| outbox.is_clear());
    // A one-way call ends once it has left, and its sender may then be gone.
    if lender.is_some()
        && head.head.flag & 1 == 0
        && let shipment @ Some(_) = Shipment::of((head.as_bytes(), bytes), offers, cx)
    {
        return Some((0, shipment));
    }
    let lender = lender.filter(|_| !offers.is_empty());
    let grants = lender.and_then(|it| Some(it.lend(offers, wire.rma()?, cx.now, &mut cx.bulk)));
    let Poll::Ready(grants) = grants.unwrap_or(Poll::Ready(None)) else { return None };
    let Some(mut frame) = grants else {
        return Some((outbox.send(wire, head.as_bytes(), bytes)?, None));
    };
    // The grants are out, so this frame must be one that can be queued if the wire is full.
    frame.extend_from_slice(head.as_bytes());
    let part = &bytes[..bytes.len().min(MIN_FRAME - frame.len())];
    outbox.send_or_keep(wire, &frame, part);
    Some((part.len(), None))
}

fn unasked() -> Error {
    violation("a reply to no call")
}

/// The error for a call that is nested too deeply to have a reserve of its own.
pub(crate) fn too_deep(limit: &str) -> Error {
    let text = format!(
        "calls are nested more than {MAX_DEPTH} deep, and those above it hold all that the peer \
         allows; nest them less, or raise its {limit}"
    );
    Error::new(ErrorKind::Exhausted, text)
}
