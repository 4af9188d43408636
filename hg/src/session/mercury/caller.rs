//! The calling side: requests out, replies in.
//!
//! A call keeps its slot, and what it has lent, until the peer answers: there is no way to cancel it.

use std::collections::BTreeMap;

use petasos_bulk::OperationId;
use petasos_bulk::protocol::{Resources, Transfers};
use petasos_na::provider::Label;
use petasos_na::{Error, ErrorKind, Payload, Result};
use slab::Slab;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::codes;
use super::headers::{Framing, Layout, MARGO_REPLY, MARGO_REQUEST, Reply, Request};
use super::sender::{Lent, Sender, read_overflow};
use crate::codec::Draft;
use crate::dialect::{Alias, Dialect};
use crate::limits::MAX_CREDITS;
use crate::rpc::OK;
use crate::session::{Context, Event, Outbound, Wire};

/// Added to a slot to name the pull of its reply.
pub(super) const REPLIES: u64 = 1 << 32;
/// A tag's low bits are its slot. The last is that of the first question to the peer.
const SLOTS: u32 = MAX_CREDITS as u32;

/// What a request for such a session begins with. Its draft follows.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Lead {
    /// Where any other request has its RPC's id.
    zero: U64,
    id: U64,
    margo: u8,
}

impl Lead {
    pub fn of(Alias { id, margo, .. }: Alias) -> Payload {
        Payload::from_slice(Self { zero: U64::ZERO, id: id.into(), margo: margo.into() }.as_bytes())
    }
}

struct Slot {
    /// `None` once nobody waits for it.
    id: Option<OperationId>,
    tag: u32,
    margo: bool,
    one_way: bool,
    lent: Lent,
    /// That of its reply, while that is being pulled.
    pulling: Option<Framing>,
}

#[derive(Default)]
pub(super) struct Caller {
    /// The peer's, once that is known. No call leaves before.
    pub layout: Option<Layout>,
    has_asked: bool,
    queue: BTreeMap<OperationId, (Outbound, Payload)>,
    slots: Slab<Slot>,
    /// How many of those somebody waits for.
    awaited: usize,
    /// The high bits of the last tag.
    count: u32,
    /// Whether a call has been answered since this was last asked.
    pub answered: bool,
}

impl Caller {
    /// Mercury counts its own tags up from 1, and could mistake our acknowledgement for a reply.
    pub fn start_tags_at(&mut self, random: u32) {
        self.count = random / SLOTS * SLOTS;
    }

    fn tag(&mut self, slot: usize) -> u32 {
        self.count = self.count.wrapping_add(SLOTS) | 1 << 31;
        self.count | slot as u32
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn is_busy(&self) -> bool {
        !self.slots.is_empty() || !self.queue.is_empty()
    }

    /// Whether somebody waits for a call that has left.
    pub fn is_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// Whether a one-way call, or a part of one, has yet to reach the peer.
    pub fn has_unsent(&self) -> bool {
        !self.queue.is_empty() || self.slots.iter().any(|(_, slot)| slot.one_way)
    }

    /// Whether calls wait for the peer's first answer.
    pub fn is_greeting(&self) -> bool {
        self.layout.is_none() && !self.queue.is_empty()
    }

    /// Has the first question asked again. A stream to an earlier process may have swallowed it.
    pub fn ask_again(&mut self) {
        self.has_asked = false;
    }

    pub fn enqueue(&mut self, call: Outbound, payload: Payload) {
        self.queue.insert(call.id, (call, payload));
    }

    /// Sends or ends the next call, and returns whether there was one that could be.
    pub fn pump(&mut self, sender: &mut Sender, wire: &mut impl Wire, cx: &mut Context) -> bool {
        if !sender.outbox.is_clear() || self.slots.len() >= SLOTS as usize - 1 {
            return false;
        }
        let Some(layout) = self.layout else { return self.ask_for_layout(sender) };
        let Some((id, (call, mut payload))) = self.queue.pop_first() else { return false };
        match self.send((call, &payload), layout, sender, wire, cx) {
            Ok(slot) if call.one_way => {
                cx.events.push_back(Event::Left(id));
                let Lent { handles, overflow } = slot.lent;
                // Nothing answers it, so its handles are the program's to keep until they are used.
                Lent { handles, overflow: None }.end(&mut cx.bulk);
                let lent = Lent { handles: Vec::new(), overflow };
                lent.overflow.is_some().then(|| self.slots.insert(Slot { id: None, lent, ..slot }));
            }
            Ok(slot) => {
                cx.events.push_back(Event::Sent(id, self.slots.insert(slot) as u16));
                self.awaited += 1;
            }
            Err(error) => cx.events.push_back(Event::Failed(id, error, false)),
        }
        payload.reset();
        true
    }

    /// Any server answers this, and runs none of its program's code. Margo's logs nothing.
    fn ask_for_layout(&mut self, sender: &mut Sender) -> bool {
        if self.queue.is_empty() || std::mem::replace(&mut self.has_asked, true) {
            return false;
        }
        let (id, layout) = (Dialect::Margo.alias("__identity__", None).id, Layout::ANY);
        let framing = Framing { overflows: false, checksum: layout.checksum(&[&MARGO_REQUEST]) };
        sender.push(Label::new(Label::UNEXPECTED, self.tag(SLOTS as usize - 1)), |frame| {
            Request { id, one_way: false, cookie: 0, layout, framing }.write(frame);
            frame.extend(MARGO_REQUEST);
        });
        true
    }

    fn send(
        &mut self,
        (Outbound { id: call, one_way, .. }, payload): (Outbound, &[u8]),
        layout: Layout,
        sender: &mut Sender,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> Result<Slot> {
        let read = Lead::ref_from_prefix(payload).ok().filter(|(lead, _)| lead.zero == 0);
        let (lead, draft) = read.and_then(|it| Some((it.0, Draft::read(it.1)?))).ok_or_else(|| {
            let text = "an address file or a group cannot lead to a mercury+ address; give that to \
                        Engine::peer";
            Error::new(ErrorKind::Unsupported, text)
        })?;
        let (id, margo, tag) = (lead.id.get(), lead.margo != 0, self.tag(self.slots.vacant_key()));
        let headers =
            |framing, to: &mut _| Request { id, one_way, cookie: 0, layout, framing }.write(to);
        let body = (if margo { &MARGO_REQUEST[..] } else { &[] }, draft);
        let lent =
            sender.send((Label::new(Label::UNEXPECTED, tag), layout), headers, body, wire, cx)?;
        Ok(Slot { id: Some(call), tag, margo, one_way, lent, pulling: None })
    }

    /// Takes in a reply, or the acknowledgement of a long one-way call. One to no call is dropped.
    pub fn on_answer(
        &mut self,
        (tag, message): (u32, &[u8]),
        transfers: &mut Transfers,
        sender: &mut Sender,
        cx: &mut Context,
    ) {
        let index = (tag % SLOTS) as usize;
        let Some(layout) = self.layout else {
            let is_ours = self.count >> 31 == 1 && index == SLOTS as usize - 1;
            return self.layout = Reply::layout_of_identity(message).filter(|_| is_ours);
        };
        let is_meant = |slot: &&mut Slot| {
            slot.tag == tag && slot.pulling.is_none() && slot.one_way == (message.len() == 1)
        };
        let Some(slot) = self.slots.get_mut(index).filter(is_meant) else { return };
        std::mem::take(&mut slot.lent).end(&mut cx.bulk);
        if slot.id.is_none() && !slot.one_way {
            sender.loans.on_late_answer(&mut cx.bulk);
        }
        let damaged =
            || (Error::new(ErrorKind::Protocol, "the header of its reply is damaged"), true);
        let outcome = match Reply::read(message, layout.long) {
            None => Err(damaged()),
            Some((Reply { code: code @ 1.., .. }, _)) => Err(codes::explain(code.into())),
            Some((Reply { framing, .. }, body)) if framing.overflows => {
                let begun = read_overflow(body, cx).and_then(|(handle, len)| {
                    slot.id.ok_or_else(damaged).map_err(|it| it.0)?;
                    transfers.fetch_from(&handle, 1..1 + len, REPLIES + index as u64, &mut cx.bulk)
                });
                match begun {
                    Ok(()) => return slot.pulling = Some(framing),
                    Err(error) => Err((error, true)).inspect_err(|_| sender.acknowledge(tag)),
                }
            }
            Some((Reply { framing, .. }, body)) => {
                let mut reply = Payload::from_slice(&[OK]);
                let body = open(body, framing, slot.margo);
                body.and_then(|it| reply.append(it).map_err(|error| (error, true))).map(|()| reply)
            }
        };
        self.end(index, outcome, cx);
    }

    /// Takes in a long reply, which follows one spare byte.
    pub fn on_fetched(
        &mut self,
        index: usize,
        bytes: Result<Vec<u8>>,
        sender: &mut Sender,
        cx: &mut Context,
    ) {
        let Some(&Slot { tag, margo, pulling: Some(framing), .. }) = self.slots.get(index) else {
            return;
        };
        sender.acknowledge(tag);
        let outcome = bytes.map_err(|error| (error, true)).and_then(|mut bytes| {
            let start = bytes.len() - open(&bytes[1..], framing, margo)?.len();
            bytes.splice(..start, [OK]);
            Ok(bytes.into())
        });
        self.end(index, outcome, cx);
    }

    fn end(&mut self, index: usize, outcome: Result<Payload, (Error, bool)>, cx: &mut Context) {
        self.answered = true;
        if let Some(id) = self.slots.remove(index).id {
            self.awaited -= 1;
            cx.events.push_back(match outcome {
                Ok(reply) => Event::Replied(id, reply),
                Err((error, may_have_run)) => Event::Failed(id, error, may_have_run),
            });
        }
    }

    /// Gives a call up, and returns whether it may have run.
    pub fn abort(
        &mut self,
        (id, slot): (OperationId, Option<u16>),
        sender: &mut Sender,
        bulk: &mut Resources,
    ) -> bool {
        let Some(slot) = slot else { return self.queue.remove(&id).is_none() };
        // Its answer may have come in this very round.
        if let Some(slot) = self.slots.get_mut(slot.into()).filter(|slot| slot.id == Some(id)) {
            (slot.id, self.awaited) = (None, self.awaited - 1);
            slot.pulling.is_none().then(|| sender.loans.on_given_up(bulk));
        }
        true
    }

    /// Frees the room that a burst took.
    pub fn shrink(&mut self) {
        if self.slots.is_empty() {
            self.slots = Slab::new();
        }
    }

    pub fn close(
        &mut self,
        (cause, is_gone): (&Error, bool),
        sender: &mut Sender,
        cx: &mut Context,
    ) {
        let Self { mut slots, queue, .. } = std::mem::take(self);
        for Slot { id, lent, pulling, .. } in slots.drain() {
            (id.is_some() && pulling.is_none()).then(|| sender.loans.on_given_up(&mut cx.bulk));
            lent.write_off(is_gone, &mut cx.bulk);
            cx.events.extend(id.map(|id| Event::Failed(id, cause.clone(), true)));
        }
        cx.events.extend(queue.into_keys().map(|id| Event::Failed(id, cause.clone(), false)));
    }
}

/// The encoded reply in `body`, or its error and whether its handler may have run.
fn open(body: &[u8], framing: Framing, margo: bool) -> Result<&[u8], (Error, bool)> {
    framing.verify(body).map_err(|error| (error, true))?;
    match body.split_first_chunk() {
        _ if !margo => Ok(body),
        Some((&MARGO_REPLY, rest)) => Ok(rest),
        Some((&code, _)) => Err(codes::explain(u32::from_le_bytes(code))),
        None => Err((Error::new(ErrorKind::Encoding, "its reply lacks Margo's header"), true)),
    }
}
