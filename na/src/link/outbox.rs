//! Handing a link's frames to its provider.
//!
//! Control frames and short replies go first. Requests, long replies and bulk data then take turns,
//! a frame each, so that nothing small waits for the whole of something large.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::message::Outgoing;
use super::{Link, LinkId};
use crate::error::Error;
use crate::frame::{Head, Kind, Payload, violation};
use crate::provider::{ConnId, Full, Provider};
use crate::state::{Port, State};
use crate::time::Time;

/// The bytes that one link may send in one turn.
const TURN: usize = 1 << 20;
/// The longest reply that is queued as a control frame.
const SHORT_REPLY: usize = 1024;
/// Room in the queue beyond one frame for each call: for pieces, pings and the handshake.
const SPARE_FRAMES: usize = 1024;

#[derive(Default)]
pub(crate) struct Outbox {
    control: VecDeque<Payload>,
    replies: VecDeque<Outgoing>,
    /// The bytes of those.
    pub(super) reply_bytes: usize,
    /// 0 until the connection is up.
    max_frame: usize,
    /// Whether the provider refused a frame, and has not yet said that there is room.
    pub(super) full: bool,
    /// Whether the provider took a frame since the last tick.
    pub(super) moved: bool,
    /// Whether the link is in the engine's list of those to pump.
    listed: bool,
    /// The round after which a post on this link last left at once.
    flushed_after: u64,
}

impl Outbox {
    pub(super) fn open(&mut self, max_frame: usize) {
        self.max_frame = max_frame;
    }
}

/// A link's connection, ready to take frames.
pub(crate) struct Wire<'a> {
    provider: &'a mut dyn Provider,
    conn: ConnId,
    max_frame: usize,
    full: &'a mut bool,
    moved: &'a mut bool,
}

impl<'a> Wire<'a> {
    /// The wire of a link, unless the link is not up, is full, or its provider is being polled.
    #[inline]
    fn open(
        (port, conn): (&'a mut Port, ConnId),
        (max_frame, full, moved): (usize, &'a mut bool, &'a mut bool),
        now: Time,
    ) -> Option<Self> {
        port.last_active = now;
        let provider = port.provider.as_deref_mut().filter(|_| max_frame > 0 && !*full)?;
        Some(Self { provider, conn, max_frame, full, moved })
    }

    /// Sends `head` with as much of `body` as fits into a frame, and returns how much that was.
    #[inline(always)]
    pub fn send_part(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Full> {
        let part = &body[..body.len().min(self.max_frame.saturating_sub(head.len()))];
        self.provider.send(self.conn, head, part).inspect_err(|_| *self.full = true)?;
        *self.moved = true;
        Ok(part.len())
    }
}

/// Borrows a link's [`Wire`], and leaves its queues free to be borrowed too.
macro_rules! wire {
    ($state:ident, $link:ident) => {
        match $link.conn {
            Some(conn) => {
                $state.unflushed = true;
                $link.outbox.wire(&mut $state.ports[$link.port], conn, $state.now)
            }
            None => None,
        }
    };
}
pub(crate) use wire;

impl Outbox {
    /// The wire for any lane but the first, which must be empty: control frames are never overtaken.
    #[inline(always)]
    pub fn wire<'a>(&'a mut self, port: &'a mut Port, conn: ConnId, now: Time) -> Option<Wire<'a>> {
        if !self.control.is_empty() {
            return None;
        }
        Wire::open((port, conn), (self.max_frame, &mut self.full, &mut self.moved), now)
    }
}

impl State {
    #[inline]
    pub fn mark_dirty(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id).filter(|link| !link.outbox.listed) {
            link.outbox.listed = true;
            self.dirty.push_back(id);
        }
    }

    pub fn on_writable(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id) {
            link.outbox.full = false;
            self.mark_dirty(id);
        }
    }

    /// Queues a control frame. These never wait for credits.
    pub fn send_control(&mut self, id: LinkId, frame: Payload) {
        if let Some(link) = self.links.get_mut(id) {
            link.outbox.control.push_back(frame);
            self.after_queueing(id);
        }
    }

    /// Sends a reply, at once if it is short and the way is free.
    #[inline(always)]
    pub(super) fn send_reply(&mut self, id: LinkId, slot: u16, payload: Payload) {
        let Some(link) = self.links.get_mut(id) else { return };
        let head = Head::new(Kind::Reply, 0, slot, payload.len() as u32);
        if payload.len() > SHORT_REPLY {
            self.counters.buffered_bytes += payload.len() as u64;
            link.outbox.reply_bytes += payload.len();
            link.outbox.replies.push_back(Outgoing { slot, payload, sent: None });
            self.after_queueing(id);
        } else if wire!(self, link)
            .is_none_or(|mut it| it.send_part(head.as_bytes(), &payload).is_err())
        {
            self.send_control(id, head.with(&[&payload]));
        }
    }

    /// A peer that keeps to its credits cannot make the queues longer than this allows.
    fn after_queueing(&mut self, id: LinkId) {
        let Some(Link { outbox, calls, .. }) = self.links.get(id) else { return };
        let bound = self.limits.max_calls_per_peer + 2 * calls.credits + SPARE_FRAMES;
        if outbox.control.len() + outbox.replies.len() > bound && !self.is_loopback(id) {
            self.fail_link(id, violation("the peer asks for more without reading the answers"));
        }
        self.mark_dirty(id);
    }

    /// Outside a round, sends a link's first post since the last round at once. Later ones wait
    /// for company.
    #[inline(always)]
    pub fn after_post(&mut self, id: LinkId) {
        if !self.duty.in_round
            && let Some(link) = self.links.get_mut(id)
            && std::mem::replace(&mut link.outbox.flushed_after, self.rounds) != self.rounds
        {
            self.flush_first_post();
        }
    }

    #[inline(never)]
    fn flush_first_post(&mut self) {
        if self.providers().any(|provider| provider.times_its_sends()) {
            self.read_clock();
        }
        self.flush();
    }

    pub fn pump_links(&mut self) {
        for _ in 0..self.dirty.len() {
            let Some(id) = self.dirty.pop_front() else { break };
            self.pump(id);
            self.do_chores();
        }
    }

    fn pump(&mut self, id: LinkId) {
        let mut sent = 0;
        let unfinished = loop {
            self.issue_pieces(id);
            let controls = self.pump_control(id);
            let messages = self.pump_request(id) + self.pump_reply(id);
            if messages > 0 {
                self.extend_linger();
            }
            let bytes = controls + messages + self.pump_data(id);
            sent += bytes;
            if bytes == 0 || sent >= TURN {
                break bytes > 0;
            }
        };
        let Some(link) = self.links.get_mut(id) else { return };
        link.outbox.listed = false;
        if link.outbox.full {
            self.watch_link(id);
        } else if unfinished || (link.outbox.max_frame > 0 && !link.outbox.control.is_empty()) {
            self.mark_dirty(id);
        }
    }

    /// Like each `pump_*`, returns roughly how many bytes it sent, and 0 only if it did nothing.
    fn pump_control(&mut self, id: LinkId) -> usize {
        let Some(Link { port, conn: Some(conn), outbox, .. }) = self.links.get_mut(id) else {
            return 0;
        };
        let Outbox { control, max_frame, full, moved, .. } = outbox;
        let port = (&mut self.ports[*port], *conn);
        let Some(mut wire) = Wire::open(port, (*max_frame, full, moved), self.now) else {
            return 0;
        };
        // A provider that refuses a frame needs a flush too, to start watching for room.
        self.unflushed |= !control.is_empty();
        let mut sent = 0;
        while let Some(frame) = control.pop_front_if(|frame| wire.send_part(frame, &[]).is_ok()) {
            sent += frame.len();
        }
        sent
    }

    fn pump_reply(&mut self, id: LinkId) -> usize {
        let Some(link) = self.links.get_mut(id) else { return 0 };
        let Some(mut reply) = link.outbox.replies.pop_front() else { return 0 };
        let before = reply.sent.unwrap_or(0);
        let head = Head::new(Kind::Reply, 0, reply.slot, reply.payload.len() as u32);
        let step =
            wire!(self, link).map(|mut it| reply.send(&mut it, head.as_bytes(), Kind::ReplyMore));
        let sent = reply.sent.unwrap_or(0) - before;
        match step {
            Some(Ok(true)) => self.forget_reply(id, &reply),
            _ => link.outbox.replies.push_front(reply),
        }
        sent
    }

    fn forget_reply(&mut self, id: LinkId, reply: &Outgoing) {
        self.counters.buffered_bytes -= reply.payload.len() as u64;
        self.links
            .get_mut(id)
            .into_iter()
            .for_each(|it| it.outbox.reply_bytes -= reply.payload.len());
    }

    /// Replaces a long reply that nobody waits for any more by `error`, unless it has begun.
    pub(super) fn withdraw_reply(&mut self, id: LinkId, slot: u16, error: impl FnOnce() -> Error) {
        let Some(replies) = self.links.get_mut(id).map(|link| &mut link.outbox.replies) else {
            return;
        };
        let found = replies.iter().position(|reply| reply.slot == slot && reply.sent.is_none());
        if let Some(reply) = found.and_then(|index| replies.remove(index)) {
            self.forget_reply(id, &reply);
            self.send_control(id, Head::error(Kind::Failure, slot, &error()));
        }
    }

    /// Tells the peer why its link ends, if there is room to.
    pub(super) fn say_goodbye(&mut self, id: LinkId, cause: &Error) {
        let Some(link) = self.links.get_mut(id).filter(|link| link.conn.is_some()) else { return };
        link.outbox.control.push_back(Head::error(Kind::Bye, 0, cause));
        let (port, now) = (link.port, self.now);
        self.pump_control(id);
        self.ports[port].provider.iter_mut().for_each(|provider| provider.flush(now));
    }

    pub(super) fn discard_outbox(&mut self, id: LinkId) {
        while let Some(reply) = self.links.get_mut(id).and_then(|it| it.outbox.replies.pop_front())
        {
            self.forget_reply(id, &reply);
        }
    }

    /// Whether every reply and one-way call would arrive even if the process ended now.
    pub fn links_are_drained(&mut self) -> bool {
        self.links.iter().all(|(_, link)| {
            let Outbox { control, replies, .. } = &link.outbox;
            let provider =
                link.conn.and_then(|conn| Some((self.ports[link.port].provider.as_mut()?, conn)));
            !link.calls.has_unsent(&self.tickets)
                && (link.peer().is_none()
                    || control.is_empty()
                        && replies.is_empty()
                        && provider.is_none_or(|(provider, conn)| provider.is_drained(conn)))
        })
    }
}
