//! The calling side of a link: credits, requests out, replies in.
//!
//! A call takes one of the slots that the peer granted, and holds it until the peer answers, even
//! if the caller has given up. So the peer's work is bounded, and a slot names one call at a time.

use std::collections::VecDeque;

use slab::Slab;
use zerocopy::IntoBytes;

use super::message::{Incoming, Outgoing};
use super::{LinkId, wire};
use crate::error::{Error, ErrorExt, Result};
use crate::frame::{Head, Kind, Payload, RequestHead, violation};
use crate::limits::too_large;
use crate::state::{Job, Outcome, State, TicketId, Tickets};

/// Requests above this size also count against a link's bytes: together, one largest message.
pub(super) const WEIGHTLESS: usize = 4096;

const MAX_SLOTS: usize = 1 << u16::BITS;

pub(super) fn weight(len: usize) -> usize {
    if len > WEIGHTLESS { len } else { 0 }
}

pub(crate) struct OutgoingCall {
    /// For errors.
    pub name: &'static str,
    pub link: Option<LinkId>,
    pub one_way: bool,
    /// Whether a handler makes it to its own engine. The calls that hold the credits may be waiting
    /// for it, so it needs none.
    pub reentrant: bool,
    /// The request, and then the buffer for its reply.
    pub payload: Payload,
    pub slot: Option<u16>,
}

#[derive(Default)]
pub(super) struct Calls {
    /// Calls that wait for the handshake, for credit or for room. Some may have ended meanwhile.
    pub queue: VecDeque<TicketId>,
    /// Each call that the peer has not answered.
    slots: Slab<TicketId>,
    /// The weights of those that have any, by slot.
    weights: Vec<usize>,
    pub credits: usize,
    /// The peer's limit on a message, and on the weight of all.
    pub max_message: usize,
    weight: usize,
    /// The long request that is being sent. Later ones stay behind it.
    outgoing: Option<Box<Outgoing>>,
    /// The long reply that is being received.
    pub incoming: Option<Box<Incoming>>,
}

impl Calls {
    pub fn grant(&mut self, credits: usize, max_message: usize) {
        (self.credits, self.max_message) = (credits, max_message);
    }

    pub fn is_busy(&self) -> bool {
        !self.slots.is_empty() || !self.queue.is_empty()
    }

    pub fn has_unsent(&self, tickets: &Tickets) -> bool {
        let is_live = |id: &TicketId| tickets.table.get(*id).is_some_and(|it| !it.job.has_ended());
        self.outgoing.is_some() || self.queue.iter().any(is_live)
    }

    /// Gives a call the slot that is next.
    #[inline(always)]
    fn occupy(&mut self, ticket: TicketId, weight: usize) {
        let slot = self.slots.insert(ticket);
        if weight > 0 {
            self.weights.resize(self.weights.len().max(slot + 1), 0);
            self.weights[slot] = weight;
            self.weight += weight;
        }
    }

    #[inline(always)]
    fn vacate(&mut self, slot: u16) -> Option<TicketId> {
        if self.is_sending(slot) {
            return None;
        }
        self.weight -= self.weights.get_mut(usize::from(slot)).map_or(0, std::mem::take);
        self.slots.try_remove(slot.into())
    }

    fn is_sending(&self, slot: u16) -> bool {
        self.outgoing.as_ref().is_some_and(|outgoing| outgoing.slot == slot)
    }
}

impl State {
    /// Sends a new call, or queues it.
    #[inline(always)]
    pub fn post_call(&mut self, id: LinkId, ticket: TicketId) {
        let Some(link) = self.links.get_mut(id) else { return };
        let (watched, first) = (link.vitals.watched, link.calls.queue.is_empty());
        if !first || link.calls.outgoing.is_some() || self.send_request(id, ticket).is_none() {
            self.queue_call(id, ticket);
        }
        if !watched {
            self.watch_link(id);
        }
        self.after_post(id);
    }

    #[cold]
    fn queue_call(&mut self, id: LinkId, ticket: TicketId) {
        let Some(queue) = self.links.get_mut(id).map(|link| &mut link.calls.queue) else { return };
        let is_ordinary = |id: &TicketId| {
            let job = self.tickets.table.get(*id).map(|ticket| &ticket.job);
            matches!(job, Some(Job::Call(call)) if !call.reentrant)
        };
        if is_ordinary(&ticket) {
            return queue.push_back(ticket);
        }
        queue.insert(queue.iter().position(is_ordinary).unwrap_or(queue.len()), ticket);
        self.mark_dirty(id);
    }

    pub(super) fn pump_request(&mut self, id: LinkId) -> usize {
        let Some(link) = self.links.get_mut(id) else { return 0 };
        if let Some(outgoing) = &mut link.calls.outgoing {
            let (slot, before) = (outgoing.slot, outgoing.sent.unwrap_or(0));
            let step =
                wire!(self, link).map(|mut it| outgoing.send(&mut it, &[], Kind::RequestMore));
            let sent = outgoing.sent.unwrap_or(0) - before;
            if step == Some(Ok(true)) {
                link.calls.outgoing = None;
                let ticket = link.calls.slots.get(slot.into()).copied();
                ticket.into_iter().for_each(|ticket| self.request_left(ticket));
            }
            return sent;
        }
        let Some(&ticket) = link.calls.queue.front() else { return 0 };
        let Some(sent) = self.send_request(id, ticket) else { return 0 };
        self.links.get_mut(id).and_then(|link| link.calls.queue.pop_front());
        sent + size_of::<RequestHead>()
    }

    /// Sends a call's first frame, or ends the call. `None` means that it must wait.
    #[inline(always)]
    fn send_request(&mut self, id: LinkId, ticket_id: TicketId) -> Option<usize> {
        let Some(ticket) = self.tickets.table.get_mut(ticket_id) else { return Some(0) };
        let Job::Call(call) = &mut ticket.job else { return Some(0) };
        let link = self.links.get_mut(id).filter(|link| link.peer().is_some())?;
        let (calls, len) = (&mut link.calls, call.payload.len());
        if len > calls.max_message {
            let error = too_large(len, calls.max_message, "peer");
            self.abort(ticket_id, error);
            return Some(0);
        }
        let beyond =
            calls.slots.len() >= calls.credits || calls.weight + weight(len) > calls.max_message;
        if beyond && !(call.reentrant && calls.slots.len() < MAX_SLOTS) {
            return None;
        }
        let slot = calls.slots.vacant_key() as u16;
        let head = RequestHead {
            head: Head::new(Kind::Request, call.one_way.into(), slot, len as u32),
            remaining: ticket.deadline.nanos_since(self.now).into(),
        };
        let sent = wire!(self, link)?.send_part(head.as_bytes(), &call.payload).ok()?;
        calls.occupy(ticket_id, weight(len));
        call.slot = Some(slot);
        if sent < len {
            let payload = std::mem::take(&mut call.payload);
            calls.outgoing = Some(Box::new(Outgoing { slot, payload, sent: Some(sent) }));
            self.mark_dirty(id);
        } else if call.one_way {
            self.request_left(ticket_id);
        } else {
            call.payload.reset();
        }
        Some(sent)
    }

    /// A one-way call is over for its caller once the provider has all of it.
    fn request_left(&mut self, ticket: TicketId) {
        if matches!(self.tickets.job(ticket), Some(Job::Call(call)) if call.one_way) {
            self.finish(ticket, Ok(Outcome::Done));
        }
    }

    #[inline(never)]
    pub(super) fn on_reply(&mut self, id: LinkId, head: Head, part: &[u8]) -> Result<()> {
        if head.len.get() as usize == part.len() {
            return self.answer(id, head.slot.get(), |reply| reply.append(part));
        }
        self.on_long_reply(id, head, part)
    }

    #[inline(never)]
    fn on_long_reply(&mut self, id: LinkId, head: Head, part: &[u8]) -> Result<()> {
        let len = head.len.get() as usize;
        let Some(link) = self.links.get_mut(id) else { return Ok(()) };
        let expected = link.calls.slots.contains(head.slot.get().into());
        if !expected || link.calls.incoming.is_some() || len > self.limits.max_message() {
            return Err(violation("a long reply is out of turn or over the limit"));
        }
        link.calls.incoming = Some(Box::new(Incoming::new(head)));
        self.on_reply_more(id, part)
    }

    pub(super) fn on_reply_more(&mut self, id: LinkId, part: &[u8]) -> Result<()> {
        let Some(link) = self.links.get_mut(id) else { return Ok(()) };
        let incoming = link.calls.incoming.take();
        let mut incoming = incoming.ok_or_else(|| violation("more of a reply that never began"))?;
        link.vitals.assembled |= !part.is_empty();
        if !incoming.extend(part)? {
            link.calls.incoming = Some(incoming);
            return Ok(());
        }
        let slot = incoming.head.slot.get();
        match incoming.bytes {
            Ok(bytes) => self.answer(id, slot, |reply| *reply = bytes),
            Err(error) => self.refused(id, slot, error, true),
        }
    }

    pub(super) fn on_failure(&mut self, id: LinkId, head: Head, text: &[u8]) -> Result<()> {
        self.refused(id, head.slot.get(), head.read_error(text), head.len != 0)
    }

    /// The reply goes into the request's buffer, and so back to the thread that it came from.
    #[inline(always)]
    fn answer(&mut self, id: LinkId, slot: u16, fill: impl FnOnce(&mut Payload)) -> Result<()> {
        let ticket = self.free_call_slot(id, slot)?;
        if let Some(Job::Call(call)) = self.tickets.job(ticket) {
            let mut reply = std::mem::take(&mut call.payload);
            fill(&mut reply);
            self.finish(ticket, Ok(Outcome::Reply(reply, id)));
        }
        Ok(())
    }

    fn refused(&mut self, id: LinkId, slot: u16, cause: Error, may_have_run: bool) -> Result<()> {
        let ticket = self.free_call_slot(id, slot)?;
        if let Some(&mut Job::Call(OutgoingCall { name, .. })) = self.tickets.job(ticket) {
            let error = self.call_error(name, Some(id), cause, may_have_run);
            self.finish(ticket, Err(error));
        }
        Ok(())
    }

    #[inline(always)]
    fn free_call_slot(&mut self, id: LinkId, slot: u16) -> Result<TicketId> {
        let calls = self.links.get_mut(id).map(|link| &mut link.calls);
        let freed = calls.and_then(|calls| Some((calls.vacate(slot)?, calls)));
        let (ticket, calls) = freed.ok_or_else(|| violation("a reply to no call"))?;
        if !calls.queue.is_empty() {
            self.mark_dirty(id);
        }
        Ok(ticket)
    }

    /// Tells the peer that a call is off, and returns the caller's error.
    pub fn abort_call(&mut self, ticket: TicketId, cause: Error) -> Error {
        let Some(&mut Job::Call(OutgoingCall { name, link: id, slot, .. })) =
            self.tickets.job(ticket)
        else {
            return cause;
        };
        let mut may_have_run = false;
        if let Some((id, link)) = id.and_then(|id| Some((id, self.links.get_mut(id)?))) {
            let alive = link.failure.is_none();
            if let Some(slot) = slot {
                may_have_run = link.calls.outgoing.take_if(|it| it.slot == slot).is_none();
                if alive {
                    self.send_control(id, Head::bare(Kind::Cancel, slot).with(&[]));
                    self.after_post(id);
                }
            } else if link.calls.queue.front() == Some(&ticket) {
                // It may have been what held up the others.
                self.mark_dirty(id);
            }
        }
        self.call_error(name, id, cause, may_have_run)
    }

    fn call_error(&mut self, name: &str, link: Option<LinkId>, cause: Error, ran: bool) -> Error {
        self.counters.calls_failed += 1;
        let to = link.map(|link| format!(" to {}", self.link_name(link))).unwrap_or_default();
        cause.context(format_args!("call \"{name}\"{to} failed")).with_fate(ran)
    }

    pub(super) fn end_calls(&mut self, id: LinkId, cause: &Error) {
        let Some(link) = self.links.get_mut(id) else { return };
        let sent = link.calls.slots.drain();
        for ticket in sent.chain(link.calls.queue.drain(..)).collect::<Vec<_>>() {
            self.abort(ticket, cause.clone());
        }
    }
}
