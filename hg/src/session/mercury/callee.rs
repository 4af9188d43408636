//! The serving side: requests in, and one answer for each.
//!
//! Mercury's clients have no credits. So the calls beyond `max_calls_per_peer` wait here, within the
//! link's share of `max_buffered`.

use std::collections::{BTreeMap, VecDeque};

use petasos_bulk::Handle;
use petasos_bulk::protocol::Transfers;
use petasos_bulk::shares::Tenant;
use petasos_na::provider::{ErrorExt, Label};
use petasos_na::{Error, ErrorKind, Payload, Result, log};
use slab::Slab;
use zerocopy::IntoBytes;

use super::codes;
use super::headers::{Framing, Layout, MARGO_REPLY, MARGO_REQUEST, Reply, Request};
use super::sender::{Lent, Sender, read_overflow};
use crate::codec::Draft;
use crate::dialect::Alias;
use crate::rpc::Header;
use crate::session::callee::{OVERHEAD, overloaded};
use crate::session::{Context, Event, Inbound, Intake, SPARE_FRAMES, Wire, shutting_down};

/// Where the arguments begin in what is dispatched: after our own header, and room for Margo's.
pub(crate) const ARGUMENTS_AT: usize = size_of::<Header>() + MARGO_REQUEST.len();

#[derive(Clone, Copy)]
struct Call {
    tag: u32,
    request: Request,
    header: Header,
    alias: Alias,
    /// What it adds to `Context::buffered`.
    charge: u32,
    /// 0 until all of it has come.
    serial: u64,
}

impl Call {
    /// Where its body begins in what is dispatched.
    fn body_at(&self) -> usize {
        if self.alias.margo { size_of::<Header>() } else { ARGUMENTS_AT }
    }
}

enum Body {
    Whole(Payload),
    Overflowed(Handle, usize),
}

#[derive(Default)]
pub(super) struct Callee {
    pub tenant: Tenant,
    waiting: VecDeque<(Call, Body)>,
    /// The calls that are being pulled or served.
    slots: Slab<Call>,
    /// The long replies that the peer has yet to pull, by tag.
    unacknowledged: BTreeMap<u32, Lent>,
    /// The bytes of all those.
    held: usize,
    failures: u64,
}

impl Callee {
    pub fn serving(&self) -> usize {
        self.slots.len() + self.waiting.len()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn awaits_peer(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub fn on_request(
        &mut self,
        (tag, request, body): (u32, Request, &[u8]),
        sender: &mut Sender,
        cx: &mut Context,
    ) {
        match self.read(tag, request, body, cx) {
            Ok((call, body)) => {
                cx.buffered += u64::from(call.charge);
                self.held += call.charge as usize;
                self.waiting.push_back((call, body));
            }
            Err(error) => {
                cx.refused += 1;
                // A peer that reads no answers gets none.
                if sender.outbox.queued() < cx.limits.max_calls_per_peer + SPARE_FRAMES {
                    self.refuse(tag, &request, &error, sender);
                }
            }
        }
    }

    fn read(&self, tag: u32, request: Request, body: &[u8], cx: &Context) -> Result<(Call, Body)> {
        let (header, alias) = cx.names.find(request.id)?;
        let overflow = request.framing.overflows.then(|| read_overflow(body, cx)).transpose()?;
        let charge = overflow.as_ref().map_or(body.len(), |it| it.1) as u32 + OVERHEAD;
        if !cx.has_room(self.held, charge as usize) {
            return Err(overloaded());
        }
        let call = Call { tag, request, header, alias, charge, serial: 0 };
        if let Some((handle, len)) = overflow {
            return Ok((call, Body::Overflowed(handle, len)));
        }
        let mut payload = Payload::from_slice(header.as_bytes());
        payload.extend_from_slice(&[0; ARGUMENTS_AT][payload.len()..call.body_at()]);
        payload.append(body)?;
        check(&call, &payload).map(|()| (call, Body::Whole(payload)))
    }

    /// Starts the calls whose turn it is. An answer that has yet to leave counts as a call.
    pub fn admit(&mut self, transfers: &mut Transfers, sender: &mut Sender, cx: &mut Context) {
        while (self.slots.len() + sender.outbox.queued() < cx.limits.max_calls_per_peer
            || cx.intake != Intake::All)
            && let Some((call, body)) = self.waiting.pop_front()
        {
            let slot = self.slots.insert(call);
            let begun = match body {
                _ if cx.intake != Intake::All => Err(shutting_down()),
                Body::Whole(payload) => Ok(self.accept(slot, payload, cx)),
                Body::Overflowed(handle, len) => {
                    let place = call.body_at()..call.body_at() + len;
                    transfers.fetch_from(&handle, place, slot as u64, &mut cx.bulk)
                }
            };
            begun.unwrap_or_else(|error| self.turn_away(slot, &error, sender, cx));
        }
    }

    /// Takes in the body of a long request.
    pub fn on_fetched(
        &mut self,
        slot: usize,
        bytes: Result<Vec<u8>>,
        sender: &mut Sender,
        cx: &mut Context,
    ) {
        let Some(call) = self.slots.get(slot).filter(|call| call.serial == 0).copied() else {
            return;
        };
        let whole = bytes.and_then(|mut bytes| {
            bytes[..size_of::<Header>()].copy_from_slice(call.header.as_bytes());
            check(&call, &bytes)?;
            if cx.intake == Intake::All { Ok(bytes) } else { Err(shutting_down()) }
        });
        match whole {
            Ok(bytes) => {
                call.request.one_way.then(|| sender.acknowledge(call.tag));
                self.accept(slot, bytes.into(), cx)
            }
            Err(error) => self.turn_away(slot, &error, sender, cx),
        }
    }

    fn accept(&mut self, slot: usize, payload: Payload, cx: &mut Context) {
        cx.serial += 1;
        self.slots[slot].serial = cx.serial;
        let Call { serial, charge, request, alias: Alias { encoding, .. }, .. } = self.slots[slot];
        let (remaining, one_way) = (cx.timeout.min(cx.max_call_time), request.one_way);
        let call = Inbound { serial, remaining, slot: slot as u16, depth: 0, one_way, charge };
        cx.events.push_back(Event::Arrived(self.tenant, Box::new((call, encoding, payload))));
    }

    /// Ends a call that the reactor has never heard of.
    fn turn_away(&mut self, slot: usize, error: &Error, sender: &mut Sender, cx: &mut Context) {
        let call = self.slots.remove(slot);
        (cx.refused, cx.buffered) = (cx.refused + 1, cx.buffered - u64::from(call.charge));
        self.held -= call.charge as usize;
        self.refuse(call.tag, &call.request, error, sender);
    }

    fn refuse(&mut self, tag: u32, request: &Request, error: &Error, sender: &mut Sender) {
        (request.one_way && request.framing.overflows).then(|| sender.acknowledge(tag));
        self.answer_with(error, tag, request, sender);
    }

    fn answer_with(&mut self, error: &Error, tag: u32, request: &Request, sender: &mut Sender) {
        let Request { id, one_way, cookie, layout, .. } = *request;
        // The peer gets only a code, so this is the one place where the text can be seen.
        self.failures += u64::from(error.kind() != ErrorKind::UnknownRpc);
        if self.failures.is_power_of_two() && error.kind() != ErrorKind::UnknownRpc {
            log!(warn, id, failures = self.failures, %error, "a call from Mercury's side failed");
        }
        if !one_way {
            let framing = Framing { overflows: false, checksum: 0 };
            let reply = Reply { code: codes::of(error), cookie, layout, framing };
            sender.push(Label::new(Label::EXPECTED, tag), |frame| reply.write(frame));
        }
    }

    /// Frees the slot of a call, unless that has had its answer or came over an earlier link.
    fn vacate(&mut self, (slot, serial): (u16, u64)) -> Option<Call> {
        self.slots.get(slot.into()).filter(|call| call.serial == serial && serial != 0)?;
        let call = self.slots.remove(slot.into());
        self.held -= call.charge as usize;
        Some(call)
    }

    /// Sends or queues a reply, which begins with the byte that says that it is no error.
    pub fn reply(
        &mut self,
        call: (u16, u64),
        reply: &[u8],
        sender: &mut Sender,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) {
        let Some(call @ Call { tag, request, .. }) = self.vacate(call) else { return };
        if !request.one_way
            && let Err(error) = self.send_reply(&call, reply, sender, wire, cx)
        {
            self.answer_with(&error.context("the reply").mark_as_run(), tag, &request, sender);
        }
    }

    fn send_reply(
        &mut self,
        &Call { tag, request: Request { cookie, layout, .. }, alias, .. }: &Call,
        reply: &[u8],
        sender: &mut Sender,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> Result<()> {
        let draft = reply.get(1..).and_then(Draft::read).expect("its handler has encoded it");
        if reply.len() > sender.max_message && !cx.has_room(self.held, reply.len()) {
            return Err(overloaded());
        } else if self.unacknowledged.contains_key(&tag) {
            return Err(Error::new(ErrorKind::Protocol, "the peer has used its tag twice"));
        }
        let headers = |framing, to: &mut _| Reply { code: 0, cookie, layout, framing }.write(to);
        let lead = if alias.margo { &MARGO_REPLY[..] } else { &[] };
        let label = (Label::new(Label::EXPECTED, tag), layout);
        let Lent { handles, overflow } = sender.send(label, headers, (lead, draft), wire, cx)?;
        // Nothing answers a reply, so its handles are the program's to keep until they are used.
        Lent { handles, overflow: None }.end(&mut cx.bulk);
        if let Some((_, len)) = overflow {
            (cx.buffered, self.held) = (cx.buffered + len as u64, self.held + len);
            self.unacknowledged.insert(tag, Lent { handles: Vec::new(), overflow });
        }
        Ok(())
    }

    /// Frees the long reply with this tag, and returns whether there was one.
    pub fn on_acknowledged(&mut self, tag: u32, cx: &mut Context) -> bool {
        let lent = self.unacknowledged.remove(&tag);
        lent.map(|lent| self.forget(lent, cx).end(&mut cx.bulk)).is_some()
    }

    fn forget(&mut self, lent: Lent, cx: &mut Context) -> Lent {
        let len = lent.overflow.as_ref().map_or(0, |it| it.1);
        (cx.buffered, self.held) = (cx.buffered - len as u64, self.held - len);
        lent
    }

    pub fn fail(&mut self, call: (u16, u64), error: &Error, sender: &mut Sender) {
        if let Some(Call { tag, request, .. }) = self.vacate(call) {
            self.answer_with(error, tag, &request, sender);
        }
    }

    /// Answers each call that the reactor has with `error`, whether or not its handler stops.
    pub fn fail_all(&mut self, error: &Error, sender: &mut Sender) {
        let all = self.slots.iter().map(|(slot, call)| (slot as u16, call.serial));
        all.collect::<Vec<_>>().into_iter().for_each(|call| self.fail(call, error, sender));
    }

    /// Answers every call as the link ends, since the peer hears of that in no other way.
    pub fn say_goodbye(&mut self, cause: &Error, sender: &mut Sender) {
        let all = self.slots.iter().map(|it| it.1).chain(self.waiting.iter().map(|it| &it.0));
        for Call { tag, request, serial, .. } in all.copied().collect::<Vec<_>>() {
            let cause = if serial == 0 { cause.clone() } else { cause.clone().mark_as_run() };
            (!request.one_way).then(|| self.answer_with(&cause, tag, &request, sender));
        }
    }

    /// Frees the room that a burst took.
    pub fn shrink(&mut self) {
        if self.serving() == 0 {
            (self.slots, self.waiting) = Default::default();
        }
    }

    /// One-way calls that have arrived still run.
    pub fn close(&mut self, is_gone: bool, cx: &mut Context) {
        for (_, lent) in std::mem::take(&mut self.unacknowledged) {
            self.forget(lent, cx).write_off(is_gone, &mut cx.bulk);
        }
        for (call, body) in std::mem::take(&mut self.waiting) {
            let slot = self.slots.insert(call);
            if let (Body::Whole(payload), true, Intake::All) =
                (body, call.request.one_way, cx.intake)
            {
                self.accept(slot, payload, cx);
            }
        }
        for Call { serial, charge, request, .. } in std::mem::take(&mut self.slots).drain() {
            match serial {
                0 => cx.buffered -= u64::from(charge),
                _ if request.one_way => {}
                _ => cx.events.push_back(Event::Cancelled(self.tenant, serial)),
            }
        }
    }
}

/// Checks all of a request, as it is to be dispatched.
fn check(call: &Call, payload: &[u8]) -> Result<()> {
    if payload.len() < ARGUMENTS_AT {
        return Err(Error::new(ErrorKind::Encoding, "a request lacks Margo's header"));
    }
    call.request.framing.verify(&payload[call.body_at()..])
}

/// The layout to assume of a peer that sent `request`, for our calls to it.
pub(super) fn layout_for_calls(request: &Request) -> Layout {
    Layout { checked: request.layout.long, ..request.layout }
}
