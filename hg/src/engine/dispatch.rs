//! Handing requests to their handlers, and events to their observers.

use std::iter::Peekable;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Result, catch};
use zerocopy::FromBytes;

use super::answer::{Serving, contain};
use super::call::Caller;
use super::domain::Detacher;
use super::registry::{Entry, Handler};
use super::stats::Sampler;
use super::{EngineHandle, Peer, PeerEvent};
use crate::reactor::context;
use crate::reactor::state::{Fate, PeerChange, Request, Requests, Service, Target, too_late};
use crate::rpc::Header;
use crate::session::PeerInfo;

/// A batch that has taken this long leaves its other requests to later rounds, where they take turns
/// with what has come meanwhile.
pub(super) const SLICE: Duration = Duration::from_millis(2);
/// A call with less time than this to spare is checked against the clock itself.
const NEAR: Duration = Duration::from_secs(1);

/// The reactor holds this until it closes.
pub(super) struct Dispatcher {
    /// At the core of the requests' links.
    pub engine: EngineHandle,
    /// The core that runs this, with its own copies of the handlers.
    core: usize,
    _detacher: Arc<Detacher>,
    /// The RPC and the sender of the last request, which are mostly those of the next.
    entry: Option<Arc<Entry>>,
    caller: Option<Arc<Caller>>,
    /// The clock as it was last read, and when the batch's slice ends.
    pub now: Time,
    end: Time,
}

#[inline]
fn header(request: &Request) -> Option<Header> {
    Header::read_from_prefix(&request.payload).ok().map(|(header, _)| header)
}

impl Dispatcher {
    pub fn new(engine: EngineHandle, core: usize, _detacher: Arc<Detacher>) -> Self {
        Self {
            engine,
            core,
            _detacher,
            entry: None,
            caller: None,
            now: Time::ZERO,
            end: Time::ZERO,
        }
    }

    /// One that runs on another core, for the same links.
    pub fn for_core(&self, core: usize) -> Self {
        Self::new(self.engine.clone(), core, self._detacher.clone())
    }

    #[inline]
    fn find(&mut self, request: &Request) -> Result<Arc<Entry>> {
        let short = || Error::new(ErrorKind::Protocol, "protocol error: a request has no header");
        let header = header(request).ok_or_else(short)?;
        match self.entry.take() {
            Some(entry) if entry.header == header && !entry.is_retired() => Ok(entry),
            _ => self.engine.0.registry(self.core).find(header),
        }
    }

    /// Starts the requests at the front that are for `entry`; none if it has just been retired.
    #[inline]
    fn start_all<'a>(
        &mut self,
        entry: &Entry,
        requests: &mut Peekable<impl Iterator<Item = (&'a Arc<PeerInfo>, &'a mut Request)>>,
    ) {
        entry.with_handler(|handler, sampler| {
            while let Some((sender, request)) =
                requests.next_if(|(_, it)| header(it) == Some(entry.header))
            {
                if self.may_start(request, entry) {
                    self.start(entry, handler, sampler, sender, request);
                }
            }
        });
        let now = self.engine.0.anchor.coarse_time();
        if now > self.end {
            self.engine.0.check_blocked(entry.name, now - self.now);
            self.now = self.now.max(now);
        }
    }

    /// If it may not, it is either answered or left unserved.
    #[inline]
    fn may_start(&mut self, request: &mut Request, entry: &Entry) -> bool {
        if !matches!(request.fate, Fate::Unserved)
            || self.now > self.end && request.served.can_wait()
        {
            return false;
        }
        let estimate = entry.tally.estimate();
        if self.now + NEAR + estimate >= request.served.call.deadline {
            self.now = self.engine.0.anchor.now();
            if self.now >= request.served.last_start(request.arrived, estimate) {
                request.fate = Fate::Answered(Err(too_late("its turn", "limits.max_calls")));
                return false;
            }
        }
        true
    }

    #[inline]
    fn start(
        &mut self,
        entry: &Entry,
        handler: &mut Handler,
        sampler: &mut Sampler,
        sender: &Arc<PeerInfo>,
        request: &mut Request,
    ) {
        let (reactor, caller) =
            (&self.engine.0.anchor, Caller::reuse(&mut self.caller, &self.engine, sender));
        let started = sampler.is_due().then(|| reactor.now());
        context::switch_to(Some(&request.served.call));
        let mut serving = Serving { caller, entry, request, started, succeeded: None };
        // What a handler leaves uncontained may come after its call has had its answer.
        if let Err(error) = contain(|| Ok(handler(&mut serving)))
            && let Fate::Unserved = serving.request.fate
        {
            serving.answer(Err(error));
        }
        let time = started.map(|started| {
            let before = std::mem::replace(&mut self.now, reactor.now());
            // This takes in the calls since the last that was timed, as one of them may have blocked.
            self.engine.0.check_blocked(entry.name, self.now - before);
            self.now - started
        });
        sampler.record(&entry.tally, time, serving.succeeded);
    }
}

impl Service for Dispatcher {
    fn serve(&mut self, requests: &mut Requests, now: Time) {
        (self.now, self.end) = (now, now + SLICE);
        let mut requests = requests.iter_mut().peekable();
        while let Some((_, request)) = requests.peek_mut() {
            match self.find(request) {
                Ok(entry) => {
                    self.start_all(&entry, &mut requests);
                    context::switch_to(None);
                    self.entry = Some(entry);
                }
                Err(error) => {
                    // One that has been lent has left its bytes to the borrower.
                    if let Fate::Unserved = request.fate {
                        request.fate = Fate::Answered(Err(error));
                    }
                    requests.next();
                }
            }
        }
    }

    fn peer_changed(&mut self, PeerChange { peer: info, error }: PeerChange) {
        let domain = &self.engine.0;
        let event = match error {
            None => PeerEvent::Connected {
                peer: Peer::new((domain.anchor.clone(), Target::Link(info.link))),
                info,
            },
            Some(cause) => PeerEvent::Disconnected { info, cause },
        };
        for observer in
            domain.attached(|attached| Ok(attached.observers.clone())).unwrap_or_default()
        {
            let _ = catch(|| observer(event.clone()));
        }
    }
}
