//! The serving side of a link: requests in, admission in turns, one answer for each.

use std::collections::VecDeque;
use std::sync::Arc;

use zerocopy::little_endian::U64;

use super::calls::weight;
use super::message::Incoming;
use super::{LinkId, PeerInfo, Phase};
use crate::engine::{Parent, Request};
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::frame::{Head, Kind, Payload, take, violation};
use crate::limits::too_large;
use crate::state::{Life, State};
use crate::table::{Table, id};
use crate::time::Time;

/// What a request is charged beyond its bytes, for the tables that it takes up.
const OVERHEAD: u64 = 256;
/// The most requests that one round starts.
const BATCH: usize = 256;

id! {
    /// Names a call from a peer, until it is answered.
    pub ServedId
}

pub(crate) struct Served {
    link: LinkId,
    /// `None` once the peer needs no answer: it has had one, or has gone.
    slot: Option<u16>,
    len: usize,
    one_way: bool,
    /// Whether it counts against the limit on running handlers.
    running: bool,
    pub cancelled: Option<ErrorKind>,
}

#[derive(Default)]
pub(super) struct Serving {
    slots: Vec<Option<ServedId>>,
    count: usize,
    weight: usize,
    /// Requests that have not started. While there are any, the link is in `Admission::turns`.
    waiting: VecDeque<(Arc<PeerInfo>, Request)>,
    listed: bool,
    /// The long request that is being received, and its deadline.
    pub incoming: Option<Box<(Incoming, Time)>>,
}

impl Serving {
    pub fn is_busy(&self) -> bool {
        self.count > 0 || self.incoming.is_some()
    }
}

#[derive(Default)]
pub(crate) struct Admission {
    pub served: Table<ServedId, Served>,
    /// Who has requests waiting. `None` stands for the orphans.
    turns: VecDeque<Option<LinkId>>,
    /// One-way calls whose sender has gone. They still run.
    orphans: VecDeque<(Arc<PeerInfo>, Request)>,
    running: usize,
}

impl State {
    #[inline(never)]
    pub(super) fn on_request(&mut self, id: LinkId, head: Head, mut rest: &[u8]) -> Result<()> {
        let remaining = take::<U64>(&mut rest)?.get();
        if self.batch.requests.is_empty() {
            // This thread may have been stopped since it last read the clock.
            self.glance_at_clock();
        }
        let deadline = self.now.plus_nanos(remaining).min(self.now + self.limits.max_call_time);
        let (slot, len) = (usize::from(head.slot.get()), head.len.get() as usize);
        let Some(link) = self.links.get_mut(id) else { return Ok(()) };
        let serving = &mut link.serving;
        let beyond = slot >= self.limits.max_calls_per_peer
            || serving.weight + weight(len) > self.limits.max_message();
        if beyond && !self.ports[link.port].loopback
            || serving.slots.get(slot).is_some_and(Option::is_some)
            || serving.incoming.is_some()
        {
            return Err(violation("a request is out of turn or beyond the sender's credits"));
        }
        if len == rest.len() {
            self.accept_request(id, head, deadline, Payload::from_slice(rest));
            return Ok(());
        }
        serving.incoming = Some(Box::new((Incoming::new(head), deadline)));
        self.watch_link(id);
        self.on_request_more(id, rest)
    }

    pub(super) fn on_request_more(&mut self, id: LinkId, part: &[u8]) -> Result<()> {
        let Some(mut entry) = self.take_incoming(id) else {
            return Err(violation("more of a request that never began"));
        };
        let (incoming, deadline) = &mut *entry;
        let whole = incoming.extend(part)?;
        if incoming.bytes.is_ok() && !self.has_room(incoming.held()) {
            incoming.bytes = Err(overloaded());
        }
        if whole {
            match std::mem::replace(&mut incoming.bytes, Ok(Payload::default())) {
                Ok(bytes) => self.accept_request(id, incoming.head, *deadline, bytes),
                Err(error) => self.refuse(id, incoming.head.slot.get(), &error),
            }
        } else if let Some(link) = self.links.get_mut(id) {
            self.counters.buffered_bytes += incoming.held() as u64;
            link.vitals.assembled |= !part.is_empty();
            link.serving.incoming = Some(entry);
        }
        Ok(())
    }

    fn take_incoming(&mut self, id: LinkId) -> Option<Box<(Incoming, Time)>> {
        let entry = self.links.get_mut(id)?.serving.incoming.take()?;
        self.counters.buffered_bytes -= entry.0.held() as u64;
        Some(entry)
    }

    #[inline]
    fn has_room(&self, len: usize) -> bool {
        self.counters.buffered_bytes + len as u64 <= self.limits.max_buffered
    }

    /// A link may queue only as much as it leaves free, so one that does not read cannot take all.
    fn has_room_for_reply(&self, id: LinkId, len: usize) -> bool {
        self.has_room(len + self.links.get(id).map_or(0, |link| link.outbox.reply_bytes))
    }

    /// Frees what has arrived of a long request whose deadline has passed. The rest is discarded.
    pub(super) fn expire_incoming(&mut self, id: LinkId) {
        let entry = self.links.get_mut(id).and_then(|link| link.serving.incoming.as_deref_mut());
        if let Some((incoming, _)) = entry.filter(|(_, deadline)| *deadline <= self.now) {
            self.counters.buffered_bytes -= incoming.held() as u64;
            let text = "the deadline passed before the request had arrived";
            incoming.bytes = Err(Error::new(ErrorKind::TimedOut, text));
        }
    }

    #[cold]
    fn refuse(&mut self, id: LinkId, slot: u16, error: &Error) {
        self.counters.calls_refused += 1;
        self.send_control(id, Head::error(Kind::Failure, slot, error));
    }

    #[inline(always)]
    fn accept_request(&mut self, id: LinkId, head: Head, deadline: Time, payload: Payload) {
        let (slot, len, one_way) = (head.slot.get(), payload.len(), head.flag & 1 != 0);
        let has_room = self.has_room(len);
        let Some(link) = self.links.get_mut(id) else { return };
        let Phase::Ready(peer) = &link.phase else { return };
        // A running handler may be waiting for its call to this engine, so that call neither waits
        // for handlers to end nor is refused while they drain.
        let own = self.ports[link.port].loopback;
        if self.life != Life::Running && !(own && self.life.is_working()) {
            return self.refuse(id, slot, &shutting_down());
        }
        if !has_room {
            return self.refuse(id, slot, &overloaded());
        }
        let running = !own
            && self.admission.turns.is_empty()
            && self.admission.running < self.limits.max_calls
            && self.batch.requests.len() < BATCH;
        self.admission.running += usize::from(running);
        let served = Served { link: id, slot: Some(slot), len, one_way, running, cancelled: None };
        let served = self.admission.served.insert(served);
        self.counters.buffered_bytes += len as u64 + OVERHEAD;
        let serving = &mut link.serving;
        if serving.slots.len() <= slot.into() {
            serving.slots.resize(usize::from(slot) + 1, None);
        }
        serving.slots[usize::from(slot)] = Some(served);
        serving.count += 1;
        serving.weight += weight(len);
        let request =
            Request { call: Parent { node: self.number, served, deadline }, one_way, payload };
        if own || running {
            self.batch.requests.push(peer, request);
        } else {
            serving.waiting.push_back((peer.clone(), request));
            if !std::mem::replace(&mut serving.listed, true) {
                self.admission.turns.push_back(Some(id));
            }
        }
        if !own && !link.vitals.watched {
            self.watch_link(id);
        }
    }

    #[inline]
    pub fn can_admit(&self) -> bool {
        !self.admission.turns.is_empty() && self.admission.running < self.limits.max_calls
    }

    /// Moves waiting requests into the batch, one from each peer in turn.
    #[inline]
    pub fn admit_requests(&mut self) {
        while self.can_admit() && self.batch.requests.len() < BATCH {
            let Some(turn) = self.admission.turns.pop_front() else { break };
            let mut link = turn.and_then(|id| self.links.get_mut(id));
            let waiting = match (turn, &mut link) {
                (None, _) => &mut self.admission.orphans,
                (_, Some(link)) => &mut link.serving.waiting,
                (_, None) => continue,
            };
            let request = waiting.pop_front();
            if !waiting.is_empty() {
                self.admission.turns.push_back(turn);
            } else if let Some(link) = link {
                link.serving.listed = false;
            }
            if let Some((peer, request)) = request
                && let Some(served) = self.admission.served.get_mut(request.call.served)
            {
                served.running = true;
                self.admission.running += 1;
                self.batch.requests.push(&peer, request);
            }
        }
    }

    /// Answers a call, and forgets it.
    #[inline]
    pub fn answer_call(&mut self, id: ServedId, reply: Result<Payload>) {
        let Some(served) = self.admission.served.remove(id) else { return };
        self.admission.running -= usize::from(served.running);
        self.counters.buffered_bytes -= served.len as u64 + OVERHEAD;
        self.counters.calls_refused +=
            u64::from(reply.as_ref().is_err_and(|it| !it.may_have_run()));
        let Some(slot) = served.slot else { return };
        let Some(max_message) = self.free_served_slot(served.link, slot, served.len) else {
            return;
        };
        let failure = match reply {
            Ok(_) if served.cancelled.is_some() => cancelled().mark_as_run(),
            Ok(reply) if reply.len() > max_message => {
                too_large(reply.len(), max_message, "caller").context("the reply").mark_as_run()
            }
            Ok(reply)
                if weight(reply.len()) > 0
                    && !self.has_room_for_reply(served.link, reply.len()) =>
            {
                overloaded().mark_as_run()
            }
            Ok(reply) => {
                self.send_reply(served.link, slot, reply);
                return self.after_post(served.link);
            }
            Err(error) => error,
        };
        self.send_control(served.link, Head::error(Kind::Failure, slot, &failure));
        self.after_post(served.link);
    }

    /// Returns the caller's limit on a reply, if its link is still there.
    #[inline(always)]
    fn free_served_slot(&mut self, id: LinkId, slot: u16, len: usize) -> Option<usize> {
        let link = self.links.get_mut(id)?;
        *link.serving.slots.get_mut(usize::from(slot))? = None;
        link.serving.count -= 1;
        link.serving.weight -= weight(len);
        Some(link.calls.max_message)
    }

    pub(super) fn on_cancel(&mut self, id: LinkId, slot: u16) {
        let Some(serving) = self.links.get_mut(id).map(|link| &mut link.serving) else { return };
        if serving.incoming.as_ref().is_some_and(|entry| entry.0.head.slot == slot) {
            self.take_incoming(id);
            return self.refuse(id, slot, &cancelled());
        }
        let Some(&Some(served)) = serving.slots.get(usize::from(slot)) else {
            return self.withdraw_reply(id, slot, || cancelled().mark_as_run());
        };
        match serving.waiting.iter().position(|(_, request)| request.call.served == served) {
            Some(index) => {
                serving.waiting.remove(index);
                self.answer_call(served, Err(cancelled()));
            }
            None => self.flag_cancelled(served, ErrorKind::Cancelled),
        }
    }

    /// Lets an admitted call's handler, and what it has started, know that the call is off. One that
    /// has not begun never does.
    fn flag_cancelled(&mut self, id: ServedId, kind: ErrorKind) {
        if self.batch.requests.remove(id) {
            let cause = if kind == ErrorKind::ShutDown { shutting_down() } else { cancelled() };
            self.answer_call(id, Err(cause));
        } else if let Some(served) = self.admission.served.get_mut(id) {
            served.cancelled.get_or_insert(kind);
            self.tickets.next_sweep = Time::ZERO;
        }
    }

    pub(super) fn end_serving(&mut self, id: LinkId) {
        self.take_incoming(id);
        let Some(serving) = self.links.get_mut(id).map(|it| std::mem::take(&mut it.serving)) else {
            return;
        };
        for id in serving.slots.into_iter().flatten() {
            let Some(served) = self.admission.served.get_mut(id) else { continue };
            served.slot = None;
            if !served.one_way {
                self.flag_cancelled(id, ErrorKind::Cancelled);
            }
        }
        for (peer, request) in serving.waiting {
            if !request.one_way {
                self.answer_call(request.call.served, Err(cancelled()));
                continue;
            }
            if self.admission.orphans.is_empty() {
                self.admission.turns.push_back(None);
            }
            self.admission.orphans.push_back((peer, request));
        }
    }

    /// At the end of the grace period: fails every call, whether or not its handler stops.
    pub fn cancel_served_calls(&mut self) {
        let mut waiting = std::mem::take(&mut self.admission.orphans);
        for id in std::mem::take(&mut self.admission.turns).into_iter().flatten() {
            self.links
                .get_mut(id)
                .into_iter()
                .for_each(|it| waiting.append(&mut it.serving.waiting));
        }
        for (_, request) in waiting {
            self.answer_call(request.call.served, Err(shutting_down()));
        }
        let error = shutting_down().mark_as_run();
        for id in self.admission.served.ids() {
            self.flag_cancelled(id, ErrorKind::ShutDown);
            let Some(served) = self.admission.served.get_mut(id) else { continue };
            if let (link, len, Some(slot)) = (served.link, served.len, served.slot.take()) {
                self.free_served_slot(link, slot, len);
                self.send_control(link, Head::error(Kind::Failure, slot, &error));
            }
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the call was cancelled")
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::ShutDown, "the peer is shutting down")
}

fn overloaded() -> Error {
    let text =
        "the peer holds too many bytes of calls; try later, or raise its limits.max_buffered";
    Error::new(ErrorKind::Exhausted, text)
}
