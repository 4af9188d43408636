//! A session: what two engines say to each other over one link, as a state machine.
//!
//! Frames and ticks go in; frames and events come out. It does no I/O, reads no clock, takes no lock
//! and holds no reference to its reactor, so its tests join two with a pair of queues.
//!
//! [`Session`] speaks Petasos's own protocol, and [`mercury::Session`] Mercury's.

mod callee;
mod caller;
mod context;
mod either;
mod frames;
mod handshake;
mod liveness;
pub(crate) mod mercury;
mod message;
mod outbox;
mod parcels;
mod peer;
#[cfg(test)]
mod tests;

use petasos_bulk::protocol::{self, Path, Resources, Transfers};
use petasos_bulk::shares::Tenant;
use petasos_bulk::{Offers, OperationId};
use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Fence, MIN_FRAME, PLACED_HEAD};
use petasos_na::{Error, Payload, Result};
use zerocopy::FromBytes;

use self::callee::Callee;
pub(crate) use self::callee::{Inbound, cancelled, shutting_down};
use self::caller::{Caller, Nesting};
pub(crate) use self::caller::{Outbound, too_deep};
pub(crate) use self::context::{Context, Event, Intake};
pub(crate) use self::either::AnySession;
pub(crate) use self::frames::MAX_DEPTH;
use self::frames::features;
pub(crate) use self::handshake::{Greeting, Handshake, Identity};
pub(crate) use self::liveness::tick_length;
use self::liveness::{Liveness, Need, Signs};
use self::outbox::Outbox;
pub(crate) use self::outbox::Wire;
pub use self::peer::{PeerId, PeerInfo};

/// The bytes that one session may send in one turn.
const TURN: usize = 1 << 20;
/// Room for control frames beyond one for each call: for fragments, pings and the handshake.
const SPARE_FRAMES: usize = 1024;

#[derive(Default)]
pub(crate) struct Session {
    phase: Phase,
    /// The reactor's number for the peer.
    tenant: Tenant,
    /// Whether the peer is this engine itself.
    own: bool,
    /// Whether both sides know advance grants, and whether this side's transport gives any.
    advances: bool,
    lends: bool,
    outbox: Outbox,
    caller: Caller,
    callee: Callee,
    transfers: Transfers,
    liveness: Liveness,
    /// The provider's backlog, while our transfers wait for that to be read.
    backlog: Option<u64>,
    /// Whether a transfer has got further, and `is_held_up` has yet to say so.
    progressed: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Connecting,
    Greeting(Box<Handshake>),
    Ready,
}

/// What a frame brought, beside any events.
pub(crate) enum Arrival {
    Request(Inbound, Payload),
    /// The peer has proved who it is. If it is the one meant, [`Session::establish`] follows.
    Greeting(Greeting),
}

/// How a turn of sending ended.
#[derive(Default)]
pub(crate) struct Turn {
    /// Whether any request or long reply got further.
    pub sent_messages: bool,
    /// Whether it needs another.
    pub unfinished: bool,
}

impl Session {
    pub fn new(tenant: Tenant) -> Self {
        Self { tenant, ..Self::default() }
    }

    /// Begins again with another connection, before the handshake is over. What is queued stays.
    pub fn reconnect(&mut self) {
        (self.phase, self.outbox, self.liveness) = Default::default();
    }

    /// Begins the handshake on a connection that came up, unless it has begun. With none, the
    /// session can only say goodbye.
    pub fn greet(&mut self, handshake: Option<Handshake>, max_frame: usize) {
        if let Phase::Connecting = self.phase {
            self.outbox = Outbox::new(max_frame);
            handshake.iter().for_each(|handshake| self.outbox.push(handshake.hello()));
            self.phase = handshake.map(Box::new).map_or(Phase::Connecting, Phase::Greeting);
        }
    }

    /// Ends the handshake. `path` says what the provider can do; the peer's part is filled in here.
    pub fn establish(&mut self, greeting: &Greeting, own: bool, path: Path) {
        let nesting = match greeting.features & features::NESTING {
            _ if own => Nesting::Unbounded,
            0 => Nesting::Unknown,
            _ => Nesting::Reserve,
        };
        self.caller.establish(greeting.credits, greeting.max_message, nesting);
        self.caller.envelopes = greeting.features & features::ENVELOPES != 0;
        self.callee.establish(greeting.max_message, nesting);
        self.advances = greeting.features & features::ADVANCES != 0;
        self.lends = self.advances
            && path.direct.is_some_and(|it| it.fence == Fence::Revoke && it.max_advance > 0);
        let lists = greeting.features & features::RANGE_LISTS != 0;
        self.transfers.establish(Path { lists, incarnation: greeting.incarnation, ..path });
        (self.phase, self.own) = (Phase::Ready, own);
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready)
    }

    pub fn is_own(&self) -> bool {
        self.own
    }

    /// Takes in `frame` if it is a plain request, and returns the call with its bytes.
    ///
    /// No slot is there before the handshake is over, so neither this nor the next needs to ask.
    #[inline]
    pub fn short_request<'a>(
        &mut self,
        frame: &'a [u8],
        cx: &mut Context,
    ) -> Option<(Inbound, &'a [u8])> {
        self.liveness.on_frame(true);
        let (head, rest) = Head::read_from_prefix(frame).ok()?;
        if head.kind == frames::REQUEST {
            self.callee.on_short_request(head, rest, cx)
        } else {
            None
        }
    }

    /// Takes in `frame` if it is a whole reply, and returns it with its call, which may have been given up.
    #[inline]
    pub fn short_reply<'a>(&mut self, frame: &'a [u8]) -> Option<(OperationId, &'a [u8])> {
        self.liveness.on_frame(true);
        let (head, bytes) = Head::read_from_prefix(frame).ok()?;
        let whole = head.kind == frames::REPLY && head.len.get() as usize == bytes.len();
        Some((whole.then(|| self.caller.on_reply(head.slot.get()))??, bytes))
    }

    /// Acts on any frame, with more steps than those two. It may leave something to send. An error
    /// ends the link.
    pub fn handle_frame(&mut self, frame: &[u8], cx: &mut Context) -> Result<Option<Arrival>> {
        let arrival = self.act_on(frame, cx)?;
        if arrival.is_none() && self.transfers.has_borrowed() {
            self.return_orphans();
        }
        Ok(arrival)
    }

    /// Returns the grants of requests that were refused, or cancelled as they arrived.
    fn return_orphans(&mut self) {
        self.transfers.end_calls(|slot| !self.callee.has_call(slot));
        self.outbox.append(self.transfers.control_frames());
    }

    fn act_on(&mut self, frame: &[u8], cx: &mut Context) -> Result<Option<Arrival>> {
        self.liveness.on_frame(true);
        let mut rest = frame;
        let head: Head = take(&mut rest)?;
        let request = |call: Option<_>| call.map(|(call, bytes)| Arrival::Request(call, bytes));
        let last = if self.advances { frames::TAKEN } else { *protocol::KINDS.end() };
        match (head.kind, &mut self.phase) {
            (kind, _) if kind == 0 || kind > last => {
                return Err(frames::unknown(head));
            }
            (frames::BYE, _) => {
                return Err(head.read_error(rest).context("the peer closed the link"));
            }
            (_, Phase::Connecting) => return Err(violation("a frame came before the connection")),
            (_, Phase::Greeting(handshake)) => {
                let step = handshake.handle(frame)?;
                step.send.into_iter().for_each(|proof| self.outbox.push(proof));
                return Ok(step.ready.map(Arrival::Greeting));
            }
            (frames::HELLO | frames::PROOF, _) => return Err(violation("a second handshake")),
            (frames::REQUEST, _)
                if let Some((call, bytes)) = self.callee.on_short_request(head, rest, cx) =>
            {
                return Ok(Some(Arrival::Request(call, Payload::from_slice(bytes))));
            }
            (frames::REQUEST, _) => {
                return self.callee.on_request(head, rest, &mut self.outbox, cx).map(request);
            }
            (protocol::LEND, _) => {
                self.transfers.on_lend(head, &mut rest)?;
                return match rest.first() {
                    Some(&(frames::REQUEST | frames::PARCEL)) => self.act_on(rest, cx),
                    _ => Err(violation("grants came without a message")),
                };
            }
            (frames::PARCEL, _) => self.on_parcel(rest, cx)?,
            (frames::TAKEN, _) => self.on_taken(head, cx)?,
            (frames::REQUEST_MORE, _) => {
                return self.callee.on_request_more(rest, &mut self.outbox, cx).map(request);
            }
            (frames::REPLY, _) => self.caller.on_long_reply(head, rest, cx)?,
            (frames::REPLY_MORE, _) => self.caller.on_reply_more(rest, cx)?,
            (frames::FAILURE, _) => self.caller.on_failure(head, rest, cx)?,
            (frames::CANCEL, _) => {
                self.callee.on_cancel(head.slot.get(), self.tenant, &mut self.outbox, cx)
            }
            (frames::PING, _) => self.on_ping(),
            (frames::PONG, _) => self.on_pong(head),
            _ => self.transfers(|transfers| transfers.handle_frame(head, rest, &mut cx.bulk))?,
        }
        Ok(None)
    }

    /// Notes that a frame has begun to arrive, with `len` bytes after its head. An error ends the link.
    #[inline]
    pub fn on_frame_begun(&mut self, len: usize) -> Result<()> {
        self.liveness.on_frame(false);
        // Only a peer that has been admitted may have the provider collect a long one.
        let allowed = self.is_ready() || PLACED_HEAD + len <= MIN_FRAME;
        if allowed { Ok(()) } else { Err(handshake::foreign_handshake()) }
    }

    /// As `Sink::place`.
    #[inline]
    pub fn place<'a>(
        &'a mut self,
        head: Head,
        len: usize,
        bulk: &'a mut Resources,
    ) -> Option<&'a mut [u8]> {
        self.transfers.place(head, len, bulk)
    }

    /// As `Sink::placed`. An error ends the link.
    pub fn placed(&mut self, head: Head, len: usize, bulk: &mut Resources) -> Result<()> {
        self.liveness.on_frame(true);
        self.transfers(|transfers| transfers.placed(head, len, bulk))
    }

    /// Acts on its transfers, and queues the frames that come of that.
    pub fn transfers<R>(&mut self, act: impl FnOnce(&mut Transfers) -> R) -> R {
        let result = act(&mut self.transfers);
        self.outbox.append(self.transfers.control_frames());
        result
    }

    /// Whether a call of `len` bytes can leave whole, now.
    #[inline]
    pub fn can_call_at_once(&self, len: usize, enveloped: bool) -> bool {
        self.caller.can_send_short(len, &self.outbox) && (!enveloped || self.caller.envelopes)
    }

    /// Sends such a call, and returns its slot. One that is one-way has left by then. Any other ends
    /// with a reply or an event.
    #[inline]
    pub fn call_at_once(
        &mut self,
        call: &Outbound,
        bytes: &[u8],
        wire: &mut (impl Wire + ?Sized),
        cx: &Context,
    ) -> u16 {
        self.caller.send_short(call, bytes, &mut self.outbox, wire, cx)
    }

    /// Has any call wait for its turn of sending. It ends with a reply or an event.
    pub fn call(&mut self, call: Outbound, payload: Payload, offers: Offers) {
        self.caller.enqueue(call, payload, offers);
    }

    /// Whether a call that waits for its turn can bring grants.
    pub fn may_lend(&self) -> bool {
        self.lends
    }

    /// Returns the grants that came with a call, ahead of its answer.
    #[inline(never)]
    fn return_grants(&mut self, call: (u16, u64)) {
        if self.callee.is_serving(call) {
            self.transfers(|transfers| transfers.end_calls(|slot| slot == call.0));
        }
    }

    /// Sends a call that [could leave at once](Self::can_call_at_once), with the grants that can be given
    /// for its `offers`. Returns whether all of that is done, or needs a turn of sending.
    pub fn call_with_grants(
        &mut self,
        call: (Outbound, Payload, Offers),
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> bool {
        self.caller.begin(call, Some(&mut self.transfers), &mut self.outbox, wire, cx);
        !self.has_unsent()
    }

    /// Gives a call up, and returns whether it may have run.
    pub fn abort_call(&mut self, id: OperationId, slot: Option<u16>) -> bool {
        self.caller.abort(id, slot, &mut self.outbox)
    }

    /// Answers the peer's call with this slot and serial number. Returns whether all of that is done,
    /// or needs a turn of sending.
    #[inline]
    pub fn reply(
        &mut self,
        call: (u16, u64),
        payload: &mut Payload,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> bool {
        if self.transfers.has_borrowed() {
            self.return_grants(call);
            self.outbox.pump(wire);
        }
        self.callee.reply(call, payload, &mut self.outbox, wire, cx)
    }

    /// Answers it with `error` instead.
    pub fn fail(&mut self, call: (u16, u64), error: &Error) {
        self.return_grants(call);
        self.callee.fail(call, error, &mut self.outbox);
    }

    /// Answers all of the peer's calls with `error`.
    pub fn fail_all(&mut self, error: &Error) {
        self.transfers(|transfers| transfers.end_calls(|_| true));
        self.callee.fail_all(error, &mut self.outbox);
    }

    /// Takes a turn of sending. Control frames go first. Requests, long replies and bulk data then
    /// get a frame each, so that nothing small waits for the whole of something large.
    pub fn send(&mut self, wire: &mut impl Wire, cx: &mut Context) -> Result<Turn> {
        let (mut turn, mut total) = (Turn::default(), 0);
        let waits = self.awaits_backlog(wire);
        if self.fetches().next().is_some() {
            self.progressed |= self.note_progress();
        }
        loop {
            if !waits {
                self.transfers(|transfers| transfers.advance(wire.rma(), cx.now, &mut cx.bulk));
            }
            let controls = self.outbox.pump(wire);
            let lender = self.lends.then_some(&mut self.transfers);
            let messages = self.caller.pump(lender, &mut self.outbox, wire, cx);
            let lender = self.lends.then_some(&mut self.transfers);
            let messages = messages + self.callee.pump(lender, &mut self.outbox, wire, cx);
            let mut sent = controls + messages;
            // Data goes on by itself for as long as nothing else has anything to send.
            while let Some(len) = self
                .transfers
                .send_data(&mut cx.bulk, |head, body| self.outbox.send(wire, head, body))
            {
                sent += PLACED_HEAD + len;
                if messages > 0
                    || total + sent >= TURN
                    || !self.transfers.control_frames().is_empty()
                {
                    break;
                }
            }
            self.outbox.append(self.transfers.control_frames());
            (turn.sent_messages, total) = (turn.sent_messages || messages > 0, total + sent);
            if sent == 0 || total >= TURN {
                turn.unfinished = sent > 0 || waits;
                break;
            }
        }
        // A peer that keeps to its credits cannot make the queue longer than this.
        let calls =
            cx.limits.max_calls_per_peer + usize::from(MAX_DEPTH) + 2 * self.caller.credits();
        if self.outbox.queued() > calls + SPARE_FRAMES && !self.own {
            return Err(violation("the peer asks for more without reading the answers"));
        }
        Ok(turn)
    }

    /// Whether transfers must wait for the next round, as a grant's recall may lie unread.
    fn awaits_backlog(&mut self, wire: &mut impl Wire) -> bool {
        let backlog = self.transfers.has_borrowed().then(|| wire.rma()?.backlog()).flatten();
        self.backlog = backlog.filter(|now| self.backlog.is_none_or(|first| first == *now));
        self.backlog.is_some()
    }

    /// Says that the wire, which was full, has room.
    pub fn on_writable(&mut self) {
        self.outbox.on_writable();
    }

    pub fn is_full(&self) -> bool {
        self.outbox.is_full()
    }

    /// Whether some of our calls, or a part of one, have yet to leave.
    #[inline]
    pub fn has_unsent_calls(&self) -> bool {
        self.caller.has_unsent()
    }

    /// How many of our calls wait for a slot.
    #[inline]
    pub fn queued_calls(&self) -> usize {
        self.caller.queued()
    }

    /// Whether any reply or one-way call has yet to leave.
    pub fn has_unsent(&self) -> bool {
        self.caller.has_unsent()
            || self.is_ready() && (self.callee.has_unsent() || self.outbox.queued() > 0)
    }

    /// How many of the peer's calls wait or run.
    pub fn serving(&self) -> usize {
        self.callee.serving()
    }

    /// Whether our transfers or our handlers' calls wait for the peer, and none has got any further
    /// since this was last asked.
    pub fn is_held_up(&mut self) -> bool {
        self.caller.is_held_up() | !(self.note_progress() | std::mem::take(&mut self.progressed))
    }

    /// Our transfers and atomics that have not ended.
    pub fn accesses(&self) -> impl Iterator<Item = OperationId> {
        self.transfers.operations()
    }

    /// Whether any work is outstanding, in either direction.
    pub fn is_busy(&self) -> bool {
        self.caller.is_busy() || self.callee.is_busy() || self.transfers.is_busy() || self.is_full()
    }

    /// Has the peer prove that it lives, although there is no work.
    pub fn probe(&mut self) {
        self.liveness.probe();
    }

    /// Lets a [`tick_length`] pass, and returns whether it needs another. An error ends the link.
    pub fn tick(&mut self, unused: bool, cx: &mut Context) -> Result<bool> {
        self.callee.expire_incoming(cx);
        let overdue = self.transfers.tick(tick_length(&cx.limits), &cx.bulk);
        let unheard = self.shipments().fold(false, |any, it| any | it.is_stuck());
        let starved = self.caller.is_starved() | self.callee.is_starved();
        let stuck = self.outbox.is_stuck() | starved | unheard;
        let signs = Signs { ready: self.is_ready(), busy: self.is_busy(), stuck, unused, overdue };
        let need = self.liveness.tick(signs, &cx.limits)?;
        match need {
            Need::Tick if !unheard => {}
            Need::Tick | Need::PingAndTick => {
                self.outbox.push(Head::bare(frames::PING, 0).with(&[]))
            }
            Need::Nothing => {
                self.caller.shrink();
                self.callee.shrink();
                self.outbox.shrink();
            }
        }
        Ok(need != Need::Nothing)
    }

    /// Tells the peer why its link ends, if there is room to.
    pub fn say_goodbye(&mut self, cause: &Error, wire: &mut impl Wire) {
        self.outbox.push(Head::error(frames::BYE, 0, cause));
        self.outbox.pump(wire);
    }

    /// Ends all that it holds, by events, after the connection has closed.
    pub fn close(&mut self, cause: &Error, cx: &mut Context) {
        self.caller.close(cause, cx);
        self.callee.close(self.tenant, cx);
        self.transfers.close(cause, &mut cx.bulk);
    }
}
