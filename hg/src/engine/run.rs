//! A run of requests for one handler: which of them start, and what is recorded of each.

use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Error, log};
use tracing::Level;
use zerocopy::IntoBytes;

use super::answer::{Answer, logged};
use super::call::Caller;
use super::registry::Entry;
use super::stats::Sampler;
use super::underway::Listed;
use super::{Call, EngineHandle};
use crate::envelope::Envelope;
use crate::reactor::context;
use crate::reactor::state::{Detour, Fate, Request, too_late};
use crate::rpc::Header;
use crate::trace::{CallSpan, Entered};

/// A call with fewer nanoseconds than this to spare is checked against the clock itself.
const NEAR: u64 = 1_000_000_000;
/// A longer reply goes to the reactor at once, since only there does it count against the limits.
const MAX_BATCHED: usize = 16 << 10;

/// A batch whose handlers have taken this long leaves its other requests to later rounds, where they
/// take turns with what has come meanwhile.
pub(super) const SLICE: Duration = Duration::from_millis(4);

/// The time of one batch.
pub(super) struct Slice {
    /// The clock, as it was last read.
    pub now: Time,
    spent: Duration,
}

impl Slice {
    pub fn new(now: Time) -> Self {
        Self { now, spent: Duration::ZERO }
    }

    /// Notes the time. All since the last is put down to `entry`, whose calls may not have been timed.
    #[inline]
    pub fn advance(&mut self, now: Time, entry: &Entry, engine: &EngineHandle) {
        engine.0.check_blocked(entry.name, self.now, now);
        self.now = self.now.max(now);
    }

    /// One call counts for half of it at most, as its thread may only have been stopped meanwhile.
    fn spend(&mut self, time: Duration) {
        self.spent += time.min(SLICE / 2);
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.spent >= SLICE
    }
}

pub(super) struct Run<'a> {
    pub entry: &'a Entry,
    /// What its requests begin with: the entry's header, or that flipped.
    header: Header,
    sampler: &'a mut Sampler,
    caller: &'a mut Arc<Caller>,
    slice: &'a mut Slice,
    /// A call whose deadline is later than this needs no look at the clock, no envelope and no span.
    horizon: Time,
    /// Whether the call that is being started did; its scope; and when it began, if it is timed.
    watched: bool,
    scope: Option<Box<Entered>>,
    started: Option<Time>,
    /// How many requests it has taken up.
    pub taken: usize,
    /// How many it had taken up when it last timed one.
    pub timed: usize,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(
        (entry, header): (&'a Entry, Header),
        sampler: &'a mut Sampler,
        caller: &'a mut Arc<Caller>,
        slice: &'a mut Slice,
    ) -> Self {
        Self {
            horizon: horizon(entry, header, slice),
            entry,
            header,
            sampler,
            caller,
            slice,
            watched: false,
            scope: None,
            started: None,
            taken: 0,
            timed: 0,
        }
    }

    /// Has `start` set the fate of each request at the front that is for this handler, and may start.
    #[inline]
    pub fn each(&mut self, requests: &mut [Request], mut start: impl FnMut(&Self, &mut Request)) {
        let header = self.header;
        for request in requests {
            if !request.payload.starts_with(header.as_bytes()) {
                return;
            }
            self.taken += 1;
            let plain = request.fate == Fate::Unserved
                && request.served.call.deadline > self.horizon
                && request.is_from(&self.caller.info)
                && !self.sampler.is_due();
            if !plain && !self.begin(request) {
                continue;
            }
            context::switch_to(Some(&request.served.call));
            start(self, request);
            if self.watched
                || request.fate != Fate::Succeeded
                || request.payload.capacity() > MAX_BATCHED
            {
                self.end(request);
            } else {
                self.sampler.count(&self.entry.tally, true);
            }
        }
    }

    /// Returns whether a request may start. If not, it is either answered or left unserved.
    #[cold]
    fn begin(&mut self, request: &mut Request) -> bool {
        if request.fate != Fate::Unserved || self.slice.is_over() && request.served.can_wait() {
            return false;
        }
        request.sender.iter().for_each(|sender| Caller::switch(self.caller, sender));
        let (near, timed) = (request.served.call.deadline <= self.horizon, self.sampler.is_due());
        if near || timed {
            self.slice.advance(self.engine().0.anchor.now(), self.entry, &self.caller.engine);
        }
        if near
            && self.slice.now
                >= request.served.last_start(request.arrived, self.entry.tally.estimate())
        {
            request.fail(too_late("its turn", "limits.max_calls"));
            return false;
        }
        let mut trace = None;
        if self.header != self.entry.header {
            let read = Envelope::read(&request.payload).map_err(|error| request.fail(error));
            let Ok((envelope, arguments_at)) = read else { return false };
            (request.served.encoding, request.served.arguments_at) =
                (envelope.encoding, arguments_at);
            trace = envelope.trace;
        }
        if trace.is_some() || log::is_wanted(Level::DEBUG) {
            self.scope = Some(Box::new(
                CallSpan::of_call(self.entry.name, &self.caller.info, trace).enter(),
            ));
        }
        (self.watched, self.started) = (true, timed.then_some(self.slice.now));
        true
    }

    /// Records a request that has been started. One that is answered later is recorded then.
    #[inline(never)]
    fn end(&mut self, request: &mut Request) {
        self.watched = false;
        let (started, _scope) = (self.started.take(), self.scope.take());
        let reactor = &self.caller.engine.0.anchor;
        let time = started.map(|started| {
            self.slice.advance(reactor.now(), self.entry, &self.caller.engine);
            self.timed = self.taken;
            self.slice.now - started
        });
        self.slice.spend(time.unwrap_or_default() * self.sampler.weight());
        self.horizon = horizon(self.entry, self.header, self.slice);
        match (request.fate, request.detour.as_deref()) {
            (_, Some(Detour::Failure(error))) => logged(self.entry.name, error),
            (Fate::Succeeded | Fate::Erred, _) => {}
            _ => return,
        }
        let succeeded = request.fate == Fate::Succeeded;
        match time {
            Some(time) => self.sampler.record(&self.entry.tally, time, succeeded),
            None => self.sampler.count(&self.entry.tally, succeeded),
        }
        if request.payload.len() > MAX_BATCHED && request.detour.is_none() {
            request.fate = Fate::Diverted;
            reactor.answer(&request.served, Ok(succeeded), std::mem::take(&mut request.payload));
        }
    }

    /// Ends the request during which the handler panicked. It may have had its answer by then.
    #[cold]
    pub fn on_panic(&mut self, request: &mut Request, error: Error) {
        if request.fate == Fate::Unserved {
            request.fail(error);
        }
        self.end(request);
    }

    #[inline]
    pub fn engine(&self) -> &EngineHandle {
        &self.caller.engine
    }

    /// The call, for its handler.
    #[inline]
    pub fn call(&self, request: &Request) -> Call {
        Call::new(self.caller.clone(), request.served.call)
    }

    /// The scope of the call that is being started.
    pub fn scope(&self) -> CallSpan {
        self.scope.as_ref().map_or(CallSpan::NONE, |entered| entered.scope())
    }

    /// Lists a call that will outlast its dispatch.
    pub fn list(&self, request: &Request) -> Listed {
        self.engine().0.underway.list(self.entry.name, &self.caller.info, request)
    }

    /// Takes on the duty to answer later.
    pub fn defer(&self, request: &mut Request) -> Answer {
        let reactor = &self.engine().0.anchor;
        let started = self.started.unwrap_or_else(|| reactor.now());
        request.fate = Fate::Diverted;
        Answer::new(
            Arc::clone(&**reactor),
            self.entry,
            (request.served, self.list(request)),
            started,
        )
    }
}

#[inline]
fn horizon(entry: &Entry, header: Header, slice: &Slice) -> Time {
    let watched = slice.is_over() || header.id != entry.header.id || log::is_wanted(Level::DEBUG);
    if watched { Time::NEVER } else { slice.now.plus_nanos(NEAR + entry.tally.estimated_nanos()) }
}
