//! Long messages that their receiver pulls, where that needs nothing of their sender.
//!
//! The first frame of such a message has a key, and no bytes. The sender keeps those until it hears
//! `TAKEN`, even if the call is given up, so it never has to take a grant back from a live peer.
//! It cannot see the pull, so when that takes long it pings, and the `PONG` says whether it goes on.

use std::task::Poll;

use petasos_bulk::protocol::{Parcel, Transfers};
use petasos_bulk::{Key, Offers};
use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::MIN_FRAME;
use petasos_na::{Payload, Result};
use zerocopy::IntoBytes;

use super::Session;
use super::callee::Inbound;
use super::context::Context;
use super::frames;
use super::message::Incoming;
use super::outbox::{Outbox, Wire};

/// A shorter message fits a transport's own buffers, and is sooner copied than registered.
const SHORTEST: usize = 256 << 10;

/// A parcel on its way out.
pub(super) struct Shipment {
    parcel: Parcel,
    pub len: usize,
    /// Its frame, and what is to be granted with that, until it has been sent.
    unsent: Option<(Payload, Offers)>,
    /// Whether its call was given up, and the peer has yet to be told.
    pub cancelled: bool,
    /// Whether it has seen a tick since the peer last said that the pull goes on.
    aged: bool,
    /// How many more times the peer may say so: as often as it could have read a frame of it.
    excuses: usize,
}

impl Shipment {
    /// Takes `bytes`, if they are to go as a parcel. `head` is that of their first frame.
    pub fn of(
        (head, bytes): (&[u8], &mut Payload),
        offers: &mut Offers,
        cx: &mut Context,
    ) -> Option<Box<Self>> {
        let (len, mut secret) = (bytes.len(), [0; 16]);
        cx.secrets.as_mut().filter(|_| len >= SHORTEST)?.fill(&mut secret);
        let slot = take::<Head>(&mut &*head).ok()?.slot.get();
        let parcel = Parcel::new(std::mem::take(bytes), secret, offers, &mut cx.bulk);
        let frame = Head::bare(frames::PARCEL, slot).with(&[parcel.key.as_bytes(), head]);
        let (unsent, excuses) = (Some((frame, std::mem::take(offers))), len / MIN_FRAME);
        Some(Box::new(Self { parcel, len, unsent, cancelled: false, aged: false, excuses }))
    }

    /// Queues the frame that is due, if any, and returns its bytes.
    pub fn send(
        &mut self,
        (slot, lender): (u16, Option<&mut Transfers>),
        outbox: &mut Outbox,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> usize {
        let frame = match &self.unsent {
            Some((frame, offers)) => {
                let lending = lender.zip(wire.rma());
                let grants = lending.map(|(it, rma)| it.lend(offers, rma, cx.now, &mut cx.bulk));
                let Poll::Ready(grants) = grants.unwrap_or(Poll::Ready(None)) else { return 0 };
                let mut whole = grants.unwrap_or_default();
                whole.extend_from_slice(frame);
                whole
            }
            None if std::mem::take(&mut self.cancelled) => {
                Head::bare(frames::CANCEL, slot).with(&[])
            }
            None => return 0,
        };
        let len = frame.len();
        self.unsent = None;
        outbox.push(frame);
        len
    }

    pub fn is_sent(&self) -> bool {
        self.unsent.is_none()
    }

    /// Whether nothing has been heard of it since this was last asked.
    pub fn is_stuck(&mut self) -> bool {
        std::mem::replace(&mut self.aged, true)
    }

    pub fn end(self, cx: &mut Context) {
        self.parcel.end(&mut cx.bulk);
    }
}

impl Session {
    /// The parcels that we are pulling.
    pub(super) fn fetches(&mut self) -> impl Iterator<Item = &mut Incoming> {
        let both = [self.caller.messages().0, self.callee.messages().0];
        both.into_iter().flatten().filter(|it| it.parcel.is_some())
    }

    /// Ours, which the peer is to pull.
    pub(super) fn shipments(&mut self) -> impl Iterator<Item = &mut Shipment> {
        let both = [self.caller.messages().1, self.callee.messages().1];
        both.into_iter().filter_map(|it| it?.shipment.as_deref_mut())
    }

    /// Whether our transfers, if any, have got further since this was last asked. A parcel takes turns
    /// with the others, so any progress counts for it.
    pub(super) fn note_progress(&mut self) -> bool {
        let progressed = !self.transfers.is_held_up();
        self.fetches().filter(|_| progressed).for_each(|it| (it.grew, it.has_news) = (true, true));
        progressed
    }

    pub(super) fn on_ping(&mut self) {
        let news = self.fetches().fold(false, |any, it| any | std::mem::take(&mut it.has_news));
        self.outbox.push(Head::new(frames::PONG, news.into(), 0, 0).with(&[]));
    }

    pub(super) fn on_pong(&mut self, head: Head) {
        for shipment in self.shipments().filter(|it| head.flag != 0 && it.excuses > 0) {
            (shipment.aged, shipment.excuses) = (false, shipment.excuses - 1);
        }
    }

    /// Acts on what follows the head of a `PARCEL` frame.
    pub(super) fn on_parcel(&mut self, mut rest: &[u8], cx: &mut Context) -> Result<()> {
        let (key, head): (Key, Head) = (take(&mut rest)?, take(&mut rest)?);
        let is_reply = head.kind == frames::REPLY;
        let welcome = match head.kind {
            frames::REQUEST => self.callee.on_parcel(head, rest, key, cx)?,
            frames::REPLY => Ok(self.caller.on_parcel(head, key, cx)?),
            _ => return Err(violation("a parcel is neither a request nor a reply")),
        };
        let (len, bulk) = (head.len.get() as usize, &mut cx.bulk);
        let begun = self.transfers(|transfers| {
            transfers.await_fetch(key);
            welcome.and_then(|()| transfers.fetch(key, len, is_reply.into(), bulk))
        });
        begun.or_else(|error| self.on_fetched(is_reply, Err(error), cx).map(drop))
    }

    /// Takes in the bytes of a parcel, and returns its call if it is a request that is not refused.
    /// An error ends the link.
    pub fn on_fetched(
        &mut self,
        is_reply: bool,
        bytes: Result<Vec<u8>>,
        cx: &mut Context,
    ) -> Result<Option<(Inbound, Payload)>> {
        let bytes = bytes.map(Payload::from).map_err(|it| it.context("a long message was lost"));
        let key = if is_reply { self.caller.unpack(bytes) } else { self.callee.unpack(bytes, cx) };
        let Some(key) = key else { return Ok(None) };
        self.transfers(|transfers| transfers.end_fetch(key));
        self.outbox.push(Head::new(frames::TAKEN, is_reply.into(), 0, 0).with(&[]));
        if is_reply {
            return self.caller.on_reply_more(&[], cx).map(|()| None);
        }
        let request = self.callee.on_request_more(&[], &mut self.outbox, cx);
        self.return_orphans();
        request
    }

    pub(super) fn on_taken(&mut self, head: Head, cx: &mut Context) -> Result<()> {
        let shipment =
            if head.flag == 0 { self.caller.on_taken() } else { self.callee.on_taken(cx) };
        shipment.map(|it| it.end(cx)).ok_or_else(|| violation("no parcel was there to take"))
    }
}
