//! The serving side of a session: requests in, and one answer for each.

use std::collections::BTreeMap;

use petasos_bulk::protocol::Transfers;
use petasos_bulk::shares::Tenant;
use petasos_bulk::{Key, Offers};
use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Payload, Result};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::caller::Nesting;
use super::context::{Context, Event, Intake};
use super::frames::{self, MAX_DEPTH, SHORT, weight};
use super::message::{Incoming, Outgoing};
use super::outbox::{Outbox, Wire};
use super::parcels::Shipment;
use crate::limits::too_large;

/// What a request is charged beyond its bytes, for the tables that it takes up.
pub(super) const OVERHEAD: u32 = 256;

/// A call from the peer, which needs one answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inbound {
    /// No other call to this reactor has it.
    pub serial: u64,
    /// The nanoseconds that it has left.
    pub remaining: u64,
    pub slot: u16,
    pub depth: u8,
    pub one_way: bool,
    /// What it added to `Context::buffered`. That lasts until its handler ends, if the link does not.
    pub charge: u32,
}

#[derive(Clone, Copy)]
enum Slot {
    Free,
    Serving {
        serial: u64,
        weight: u32,
        one_way: bool,
    },
    /// With its key among the long replies.
    Replying(u64),
}

#[derive(Default)]
pub(super) struct Callee {
    slots: Vec<Slot>,
    /// How many are being served, and their weight.
    serving: usize,
    weight: usize,
    nesting: Nesting,
    /// The peer's limit on a reply.
    max_reply: usize,
    /// The long request that is being received, and its deadline.
    incoming: Option<Box<(Incoming, Time)>>,
    /// The long replies, in order, and their bytes.
    replies: BTreeMap<u64, Outgoing>,
    reply_bytes: usize,
}

impl Callee {
    pub fn establish(&mut self, max_reply: usize, nesting: Nesting) {
        (self.max_reply, self.nesting) = (max_reply, nesting);
    }

    pub fn serving(&self) -> usize {
        self.serving
    }

    /// Whether this call has yet to be answered.
    pub fn is_serving(&self, (slot, call): (u16, u64)) -> bool {
        matches!(self.slots.get(usize::from(slot)), Some(Slot::Serving { serial, .. }) if *serial == call)
    }

    /// Whether `slot` has a call that is arriving or being served.
    pub fn has_call(&self, slot: u16) -> bool {
        matches!(self.slots.get(usize::from(slot)), Some(Slot::Serving { .. }))
            || self.incoming.as_ref().is_some_and(|entry| entry.0.head.slot == slot)
    }

    pub fn is_busy(&self) -> bool {
        self.serving > 0 || self.incoming.is_some() || self.has_unsent()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.replies.is_empty()
    }

    pub fn is_starved(&mut self) -> bool {
        self.incoming.as_mut().is_some_and(|incoming| incoming.0.is_starved())
    }

    /// The long messages that are under way.
    #[inline]
    pub fn messages(&mut self) -> (Option<&mut Incoming>, Option<&mut Outgoing>) {
        (self.incoming.as_mut().map(|it| &mut it.0), self.replies.values_mut().next())
    }

    /// Takes in a request that needs no second thought: it is light, whole and welcome. Returns the
    /// call and its bytes.
    #[inline]
    pub fn on_short_request<'a>(
        &mut self,
        head: Head,
        rest: &'a [u8],
        cx: &mut Context,
    ) -> Option<(Inbound, &'a [u8])> {
        if let Ok((remaining, bytes)) = U64::read_from_prefix(rest)
            && bytes.len() == head.len.get() as usize
            && weight(bytes.len()) == 0
            && let Some(Slot::Free) = self.slots.get(usize::from(head.slot.get()))
            && self.incoming.is_none()
            && cx.intake == Intake::All
            && cx.has_room(0, bytes.len())
        {
            return Some((self.accept(head, 0, remaining.get().min(cx.max_call_time), cx), bytes));
        }
        std::hint::cold_path();
        None
    }

    /// Begins any other request. Returns the call and its bytes, if this frame has all of them and it
    /// is not refused.
    pub fn on_request(
        &mut self,
        head: Head,
        mut rest: &[u8],
        outbox: &mut Outbox,
        cx: &mut Context,
    ) -> Result<Option<(Inbound, Payload)>> {
        let remaining = take::<U64>(&mut rest)?.get().min(cx.max_call_time);
        self.make_room(head, cx)?;
        self.incoming = Some(Box::new((Incoming::new(head), cx.now.plus_nanos(remaining))));
        self.on_request_more(rest, outbox, cx)
    }

    /// Begins a request that is a parcel. The inner result says whether there is room to pull it.
    pub fn on_parcel(
        &mut self,
        head: Head,
        mut rest: &[u8],
        key: Key,
        cx: &mut Context,
    ) -> Result<Result<()>> {
        let remaining = take::<U64>(&mut rest)?.get().min(cx.max_call_time);
        self.make_room(head, cx)?;
        let incoming = Incoming::of_parcel(head, key);
        let has_room = self.has_room(incoming.held(), cx);
        cx.buffered += incoming.held() as u64;
        self.incoming = Some(Box::new((incoming, cx.now.plus_nanos(remaining))));
        Ok(if has_room { Ok(()) } else { Err(overloaded()) })
    }

    pub fn unpack(&mut self, bytes: Result<Payload>, cx: &mut Context) -> Option<Key> {
        let (incoming, _) = self.incoming.as_deref_mut()?;
        cx.buffered -= incoming.held() as u64;
        let key = incoming.unpack(bytes);
        cx.buffered += incoming.held() as u64;
        key
    }

    pub fn on_taken(&mut self, cx: &mut Context) -> Option<Box<Shipment>> {
        let (&key, _) = self.replies.first_key_value().filter(|(_, it)| it.is_shipped())?;
        self.forget_reply(key, cx)
    }

    /// Checks a request against the credits that we gave, and makes sure that its slot exists.
    fn make_room(&mut self, head: Head, cx: &Context) -> Result<()> {
        let (slot, len) = (usize::from(head.slot.get()), head.len.get() as usize);
        let (credits, max_message) = (cx.limits.max_calls_per_peer, cx.limits.max_message());
        let allowed = match self.nesting {
            Nesting::Unknown => slot < credits && self.weight + weight(len) <= max_message,
            Nesting::Reserve => {
                let others = if head.flag >> 1 > 0 { 0 } else { self.weight };
                slot < credits + usize::from(MAX_DEPTH)
                    && (weight(len) == 0 || others + len <= max_message)
            }
            Nesting::Unbounded => true,
        };
        if allowed && slot >= self.slots.len() {
            self.slots.resize(slot + 1, Slot::Free);
        }
        if !allowed || self.incoming.is_some() || !matches!(self.slots[slot], Slot::Free) {
            return Err(violation("a request is out of turn or beyond the sender's credits"));
        }
        Ok(())
    }

    pub fn on_request_more(
        &mut self,
        part: &[u8],
        outbox: &mut Outbox,
        cx: &mut Context,
    ) -> Result<Option<(Inbound, Payload)>> {
        let mut entry = self
            .take_incoming(cx)
            .ok_or_else(|| violation("more of a request that never began"))?;
        let whole = entry.0.extend(part)?;
        if entry.0.bytes.is_ok() && !self.has_room(entry.0.held(), cx) {
            entry.0.bytes = Err(overloaded());
        }
        if !whole {
            cx.buffered += entry.0.held() as u64;
            self.incoming = Some(entry);
            return Ok(None);
        }
        let (Incoming { head, bytes, .. }, deadline) = *entry;
        let open = cx.intake == Intake::All
            || cx.intake == Intake::Own && self.nesting == Nesting::Unbounded;
        match bytes.and_then(|bytes| if open { Ok(bytes) } else { Err(shutting_down()) }) {
            Ok(bytes) => {
                return Ok(Some((
                    self.accept(head, weight(bytes.len()), deadline.nanos_since(cx.now), cx),
                    bytes,
                )));
            }
            Err(error) => refuse(head.slot.get(), &error, outbox, cx),
        }
        Ok(None)
    }

    fn take_incoming(&mut self, cx: &mut Context) -> Option<Box<(Incoming, Time)>> {
        self.incoming.take().inspect(|entry| cx.buffered -= entry.0.held() as u64)
    }

    fn has_room(&self, len: usize, cx: &Context) -> bool {
        cx.has_room(if weight(len) > 0 { self.weight + self.reply_bytes } else { 0 }, len)
    }

    #[inline]
    fn accept(&mut self, head: Head, weight: usize, remaining: u64, cx: &mut Context) -> Inbound {
        let (slot, len, one_way) = (head.slot.get(), head.len.get(), head.flag & 1 != 0);
        let (serial, charge) = (cx.serial + 1, len + OVERHEAD);
        (cx.serial, cx.buffered) = (serial, cx.buffered + u64::from(charge));
        self.slots[usize::from(slot)] = Slot::Serving { serial, weight: weight as u32, one_way };
        (self.serving, self.weight) = (self.serving + 1, self.weight + weight);
        let depth = if self.nesting == Nesting::Unknown { 0 } else { head.flag >> 1 };
        Inbound { serial, remaining, slot, depth, one_way, charge }
    }

    /// Frees the slot of a call, unless that has had its answer or came over an earlier link.
    #[inline]
    fn vacate(&mut self, slot: u16, call: u64) -> bool {
        let Some(entry @ &mut Slot::Serving { serial, weight, .. }) =
            self.slots.get_mut(usize::from(slot))
        else {
            return false;
        };
        if serial == call {
            *entry = Slot::Free;
            (self.serving, self.weight) = (self.serving - 1, self.weight - weight as usize);
        }
        serial == call
    }

    /// Sends a reply, and returns true; or else queues it, or the failure that takes its place.
    #[inline]
    pub fn reply(
        &mut self,
        (slot, serial): (u16, u64),
        payload: &mut Payload,
        outbox: &mut Outbox,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> bool {
        if !self.vacate(slot, serial) {
            return true;
        }
        let bytes = &payload[..];
        if bytes.len() > SHORT || bytes.len() > self.max_reply || !outbox.is_clear() {
            self.queue_reply(slot, payload, outbox, cx);
            return false;
        }
        outbox.send_short(wire, Head::new(frames::REPLY, 0, slot, bytes.len() as u32), bytes);
        true
    }

    #[cold]
    fn queue_reply(
        &mut self,
        slot: u16,
        payload: &mut Payload,
        outbox: &mut Outbox,
        cx: &mut Context,
    ) {
        let (len, payload) = (payload.len(), std::mem::take(payload));
        if len > self.max_reply {
            fail(
                slot,
                &too_large(len, self.max_reply, "caller").context("the reply").mark_as_run(),
                outbox,
            );
        } else if len <= SHORT {
            outbox.push(Head::new(frames::REPLY, 0, slot, len as u32).with(&[&payload]));
        } else if weight(len) > 0 && !cx.has_room(self.reply_bytes, len) {
            fail(slot, &overloaded().mark_as_run(), outbox);
        } else {
            let key = self.replies.last_key_value().map_or(0, |(last, _)| last + 1);
            (cx.buffered, self.reply_bytes) = (cx.buffered + len as u64, self.reply_bytes + len);
            self.replies.insert(key, Outgoing { slot, payload, sent: 0, shipment: None });
            self.slots[usize::from(slot)] = Slot::Replying(key);
        }
    }

    /// Answers a call with `error`.
    pub fn fail(&mut self, (slot, serial): (u16, u64), error: &Error, outbox: &mut Outbox) {
        if self.vacate(slot, serial) {
            fail(slot, error, outbox);
        }
    }

    /// Answers every call with `error`, whether or not its handler stops.
    pub fn fail_all(&mut self, error: &Error, outbox: &mut Outbox) {
        for slot in 0..self.slots.len() {
            if let Slot::Serving { serial, .. } = self.slots[slot] {
                self.fail((slot as u16, serial), error, outbox);
            }
        }
    }

    /// Sends one frame of a long reply, and returns its bytes. `lender` is given if it may be a parcel.
    pub fn pump(
        &mut self,
        lender: Option<&mut Transfers>,
        outbox: &mut Outbox,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> usize {
        let Some((&key, reply)) = self.replies.iter_mut().next() else { return 0 };
        let head = match reply.sent {
            0 => Head::new(frames::REPLY, 0, reply.slot, reply.payload.len() as u32),
            _ => Head::bare(frames::REPLY_MORE, reply.slot),
        };
        if lender.is_some() && reply.sent == 0 && reply.shipment.is_none() {
            reply.shipment =
                Shipment::of((head.as_bytes(), &mut reply.payload), &mut Offers::default(), cx);
        }
        if let Some(shipment) = &mut reply.shipment {
            return shipment.send((reply.slot, lender), outbox, wire, cx);
        }
        let sent = reply.send(head, outbox, wire);
        if reply.has_left() {
            self.forget_reply(key, cx);
        }
        sent
    }

    fn forget_reply(&mut self, key: u64, cx: &mut Context) -> Option<Box<Shipment>> {
        let reply = self.replies.remove(&key)?;
        (cx.buffered, self.reply_bytes) =
            (cx.buffered - reply.len() as u64, self.reply_bytes - reply.len());
        self.slots[usize::from(reply.slot)] = Slot::Free;
        reply.shipment
    }

    pub fn on_cancel(&mut self, slot: u16, tenant: Tenant, outbox: &mut Outbox, cx: &mut Context) {
        match self.slots.get(usize::from(slot)).copied() {
            // Its answer must not overtake the end of its pull.
            _ if let Some((incoming @ Incoming { parcel: Some(_), .. }, _)) =
                self.incoming.as_deref_mut()
                && incoming.head.slot == slot =>
            {
                incoming.bytes = Err(cancelled());
            }
            _ if self.incoming.as_ref().is_some_and(|entry| entry.0.head.slot == slot) => {
                self.take_incoming(cx);
                refuse(slot, &cancelled(), outbox, cx);
            }
            Some(Slot::Serving { serial, .. }) => {
                cx.events.push_back(Event::Cancelled(tenant, serial))
            }
            Some(Slot::Replying(key))
                if let Outgoing { sent: 0, shipment: None, .. } = self.replies[&key] =>
            {
                self.forget_reply(key, cx);
                fail(slot, &cancelled().mark_as_run(), outbox);
            }
            // Its answer has crossed this frame.
            _ => {}
        }
    }

    /// Frees what has arrived of a long request whose deadline has passed. The rest is discarded.
    pub fn expire_incoming(&mut self, cx: &mut Context) {
        if let Some((incoming, _)) = self.incoming.as_deref_mut().filter(|it| it.1 <= cx.now) {
            cx.buffered -= incoming.held() as u64;
            let text = "the deadline passed before the request had arrived";
            incoming.bytes = Err(Error::new(ErrorKind::TimedOut, text));
            cx.buffered += incoming.held() as u64;
        }
    }

    /// Frees the room that a burst took.
    pub fn shrink(&mut self) {
        if !self.is_busy() {
            self.slots = Vec::new();
        }
    }

    /// One-way calls that have arrived still run.
    pub fn close(&mut self, tenant: Tenant, cx: &mut Context) {
        self.take_incoming(cx);
        cx.buffered -= self.reply_bytes as u64;
        let Self { slots, replies, .. } = std::mem::take(self);
        replies.into_values().filter_map(|it| it.shipment).for_each(|it| it.end(cx));
        for slot in slots {
            if let Slot::Serving { serial, one_way: false, .. } = slot {
                cx.events.push_back(Event::Cancelled(tenant, serial));
            }
        }
    }
}

fn fail(slot: u16, error: &Error, outbox: &mut Outbox) {
    outbox.push(Head::error(frames::FAILURE, slot, error));
}

fn refuse(slot: u16, error: &Error, outbox: &mut Outbox, cx: &mut Context) {
    cx.refused += 1;
    fail(slot, error, outbox);
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the call was cancelled")
}

pub(crate) fn shutting_down() -> Error {
    Error::new(ErrorKind::ShutDown, "the peer is shutting down")
}

pub(super) fn overloaded() -> Error {
    let text =
        "the peer holds too many bytes of calls; try later, or raise its limits.max_buffered";
    Error::new(ErrorKind::Exhausted, text)
}
