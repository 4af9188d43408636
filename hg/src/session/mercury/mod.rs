//! A session with a program that uses Mercury, Margo or Thallium.
//!
//! That wire has no handshake, deadline, cancellation, heartbeat or goodbye. So a link is up at once,
//! and silence ends it only where nobody waits for the peer, or where the peer holds something up.

mod callee;
mod caller;
mod codes;
mod headers;
mod names;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod rig;
mod sender;
#[cfg(test)]
mod tests;

use std::time::Duration;

use petasos_bulk::protocol::{Path, Resources, Transfers};
use petasos_bulk::shares::Tenant;
use petasos_bulk::{Offers, OperationId};
use petasos_na::frame::take;
use petasos_na::provider::Label;
use petasos_na::{Error, ErrorKind, Payload, Result, log};

pub(crate) use self::callee::ARGUMENTS_AT;
use self::callee::{Callee, layout_for_calls};
pub(crate) use self::caller::Lead;
use self::caller::{Caller, REPLIES};
use self::headers::Request;
pub(crate) use self::names::Names;
use self::sender::Sender;
use super::outbox::Outbox;
use super::{Context, Outbound, Turn, Wire, tick_length};

/// The most calls that one session sends in one turn.
const TURN: usize = 256;

#[derive(Default)]
pub(crate) struct Session {
    is_ready: bool,
    sender: Sender,
    caller: Caller,
    callee: Callee,
    transfers: Transfers,
    /// Whether the peer's process is known to have ended.
    is_gone: bool,
    /// Whether anything arrived since the last tick.
    heard: bool,
    /// Whether the link is to end if it stays idle.
    probed: bool,
    /// Whether no transfer has got further since the last tick, and since the patrol's last look.
    held_up: [bool; 2],
    /// Sums of ticks.
    greeting: Duration,
    silent: Duration,
    stuck: Duration,
}

impl Session {
    pub fn new(tenant: Tenant) -> Self {
        let mut session = Self::default();
        session.callee.tenant = tenant;
        session
    }

    /// Begins again with another connection, before one has come up. What is queued stays.
    pub fn reconnect(&mut self) {
        (self.greeting, self.is_gone) = Default::default();
    }

    /// Says that the connection is up.
    pub fn establish(&mut self, path: Path, max_frame: usize, random: u32) {
        self.transfers.establish(path);
        self.sender.loans.establish(path);
        self.sender.outbox = Outbox::new(max_frame);
        self.sender.max_message = max_frame - size_of::<Label>();
        self.caller.start_tags_at(random);
        self.is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Acts on a frame. Anyone can send one in the peer's name, so a bad one does not end the link.
    pub fn handle_frame(&mut self, mut message: &[u8], cx: &mut Context) {
        let Self { sender, caller, callee, transfers, .. } = self;
        let Ok(Label { kind, tag }) = take(&mut message) else { return };
        let tag = tag.get();
        match kind.get() {
            Label::NAME => return sender.name = message.to_vec(),
            Label::GONE => return self.is_gone = true,
            Label::EXPECTED if message.len() == 1 && callee.on_acknowledged(tag, cx) => {}
            Label::EXPECTED => caller.on_answer((tag, message), transfers, sender, cx),
            _ => {
                let usual = caller.layout.map_or(cx.mercury_checksums, |layout| layout.long);
                let Some((request, body)) = Request::read(message, usual) else {
                    return log!(debug, "dropped a request whose header is not Mercury's");
                };
                caller.layout.get_or_insert(layout_for_calls(&request));
                callee.on_request((tag, request, body), sender, cx);
                callee.admit(transfers, sender, cx);
            }
        }
        self.heard = true;
    }

    /// Takes in the body of a long message.
    pub fn on_fetched(&mut self, number: u64, bytes: Result<Vec<u8>>, cx: &mut Context) {
        let bytes = bytes.map_err(|error| error.context("a long message was lost"));
        match number.checked_sub(REPLIES) {
            Some(slot) => self.caller.on_fetched(slot as usize, bytes, &mut self.sender, cx),
            None => self.callee.on_fetched(number as usize, bytes, &mut self.sender, cx),
        }
    }

    pub fn transfers<R>(&mut self, act: impl FnOnce(&mut Transfers) -> R) -> R {
        act(&mut self.transfers)
    }

    /// Has a call wait for its turn of sending. It ends with an event.
    pub fn call(&mut self, call: Outbound, payload: Payload, _: Offers) {
        self.caller.enqueue(call, payload);
    }

    /// Gives a call up, and returns whether it may have run.
    pub fn abort_call(&mut self, id: OperationId, slot: Option<u16>, bulk: &mut Resources) -> bool {
        self.caller.abort((id, slot), &mut self.sender, bulk)
    }

    /// Answers a call. Returns whether all of that is done, or needs a turn of sending.
    #[inline(never)]
    pub fn reply(
        &mut self,
        call: (u16, u64),
        payload: &mut Payload,
        wire: &mut impl Wire,
        cx: &mut Context,
    ) -> bool {
        self.callee.reply(call, payload, &mut self.sender, wire, cx);
        self.sender.outbox.is_clear() && !self.callee.has_waiting() && !self.callee.awaits_peer()
    }

    pub fn fail(&mut self, call: (u16, u64), error: &Error) {
        self.callee.fail(call, error, &mut self.sender);
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.callee.fail_all(error, &mut self.sender);
    }

    /// Takes a turn of sending.
    pub fn send(&mut self, wire: &mut impl Wire, cx: &mut Context) -> Result<Turn> {
        let Self { sender, caller, callee, transfers, is_ready: true, .. } = self else {
            return Ok(Turn::default());
        };
        sender.outbox.pump(wire);
        callee.admit(transfers, sender, cx);
        transfers.advance(wire.rma(), cx.now, &mut cx.bulk);
        let calls = (0..TURN).take_while(|_| caller.pump(sender, wire, cx)).count();
        sender.outbox.pump(wire);
        let unfinished = calls == TURN || calls > 0 && caller.queued() > 0;
        Ok(Turn { sent_messages: calls > 0, unfinished })
    }

    pub fn on_writable(&mut self) {
        self.sender.outbox.on_writable();
    }

    pub fn is_full(&self) -> bool {
        self.sender.outbox.is_full()
    }

    pub fn queued_calls(&self) -> usize {
        self.caller.queued()
    }

    pub fn has_unsent(&self) -> bool {
        self.caller.has_unsent() || self.sender.outbox.queued() > 0 || self.callee.awaits_peer()
    }

    pub fn serving(&self) -> usize {
        self.callee.serving()
    }

    /// Whether no transfer has got further since `asker` last asked.
    fn are_transfers_held_up(&mut self, asker: usize) -> bool {
        let is_held_up = self.transfers.is_held_up();
        self.held_up = self.held_up.map(|so_far| so_far && is_held_up);
        std::mem::replace(&mut self.held_up[asker], true)
    }

    pub fn is_held_up(&mut self) -> bool {
        let answered = std::mem::take(&mut self.caller.answered);
        self.are_transfers_held_up(1) || self.caller.is_awaited() && !answered
    }

    pub fn accesses(&self) -> impl Iterator<Item = OperationId> {
        self.transfers.operations()
    }

    pub fn is_busy(&self) -> bool {
        self.is_awaited() || self.caller.is_busy() || self.callee.awaits_peer() || self.is_full()
    }

    /// Whether any work is under way that has a deadline of its own.
    fn is_awaited(&self) -> bool {
        self.caller.is_awaited() || self.callee.serving() > 0 || self.transfers.is_busy()
    }

    pub fn probe(&mut self) {
        self.probed = true;
    }

    /// Lets a [`tick_length`] pass, and returns whether it needs another. An error ends the link.
    pub fn tick(&mut self, unused: bool, cx: &mut Context) -> Result<bool> {
        let (tick, timeout) = (tick_length(&cx.limits), cx.limits.peer_timeout);
        let count = |time: Duration, holds: bool| if holds { time + tick } else { Duration::ZERO };
        let (heard, busy) = (std::mem::take(&mut self.heard), self.is_busy());
        let stuck = self.sender.outbox.is_stuck() | self.are_transfers_held_up(0);
        self.probed &= !heard;
        self.greeting = count(self.greeting, !self.is_ready || self.caller.is_greeting());
        self.silent = count(self.silent, !heard && !self.is_awaited());
        self.stuck = count(self.stuck, stuck);
        if self.greeting > cx.limits.connect_timeout {
            return Err(no_answer(cx.limits.connect_timeout));
        }
        let text = if self.stuck >= timeout {
            format!("a message or a transfer made no progress for {timeout:?}")
        } else if self.silent >= timeout && busy {
            format!("nothing was heard for {timeout:?} of what was given up, or is still lent")
        } else if self.silent >= timeout && (unused || self.probed) {
            "the link is no longer used".into()
        } else if busy || unused || self.probed {
            if busy && !heard && self.sender.outbox.is_clear() {
                self.caller.ask_again();
                self.sender.push(Label::new(Label::KNOCK, 0), |_| {});
            }
            return Ok(true);
        } else {
            self.silent = Duration::ZERO;
            self.transfers.tick(tick, &cx.bulk);
            self.caller.shrink();
            self.callee.shrink();
            self.sender.outbox.shrink();
            return Ok(false);
        };
        Err(Error::new(ErrorKind::Disconnected, text))
    }

    pub fn say_goodbye(&mut self, cause: &Error, wire: &mut impl Wire) {
        if !self.is_gone {
            self.callee.say_goodbye(cause, &mut self.sender);
            self.sender.outbox.pump(wire);
        }
    }

    /// Ends all that it holds, by events, after the connection has closed.
    pub fn close(&mut self, cause: &Error, cx: &mut Context) {
        self.caller.close((cause, self.is_gone), &mut self.sender, cx);
        self.callee.close(self.is_gone, cx);
        self.sender.loans.close(&mut cx.bulk);
        self.transfers.close(cause, &mut cx.bulk);
    }
}

fn no_answer(timeout: Duration) -> Error {
    let text = format!(
        "no answer within {timeout:?}. libfabric is silent if the two sides differ in their provider \
         (tcp against tcp;ofi_rxm), in the version of rxm (1.17 against 2), or in \
         FI_OFI_RXM_EAGER_LIMIT; or else the server is not running, or not making progress"
    );
    Error::new(ErrorKind::Unreachable, text)
}
