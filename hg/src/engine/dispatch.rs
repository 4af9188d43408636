//! Handing requests to their handlers, and events to their observers.

use std::sync::Arc;

use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Result, catch};
use zerocopy::{FromBytes, IntoBytes};

use super::answer::panicked;
use super::call::Caller;
use super::domain::Detacher;
use super::registry::Entry;
use super::run::{Run, Slice};
use super::{EngineHandle, Peer, PeerEvent};
use crate::reactor::context;
use crate::reactor::state::{Fate, PeerChange, Request, Service};
use crate::rpc::Header;

/// The reactor holds this until it closes.
pub(super) struct Dispatcher {
    /// At the core of the requests' links.
    pub engine: EngineHandle,
    /// The core that runs this, with its own copies of the handlers.
    core: usize,
    detacher: Arc<Detacher>,
    /// The header, the RPC and the sender of the last request, which are mostly those of the next.
    last: Option<(Header, Arc<Entry>, Arc<Caller>)>,
}

impl Dispatcher {
    pub fn new(engine: EngineHandle, core: usize, detacher: Arc<Detacher>) -> Self {
        Self { engine, core, detacher, last: None }
    }

    /// One that runs on another core, for the same links.
    pub fn for_core(&self, core: usize) -> Self {
        Self::new(self.engine.clone(), core, self.detacher.clone())
    }

    /// Makes the RPC of `request` the last one.
    #[inline(never)]
    fn find(&mut self, request: &Request) -> Result<()> {
        let short = |_| Error::new(ErrorKind::Protocol, "protocol error: a request has no header");
        let (header, _) = Header::read_from_prefix(&request.payload).map_err(short)?;
        let entry = self.engine.0.registry(self.core).find(header)?;
        let caller = self.last.take().map(|(.., caller)| caller).unwrap_or_else(|| {
            let info = request.sender.clone().expect("a request to dispatch has a sender");
            Arc::new(Caller { engine: self.engine.clone(), info })
        });
        Ok(self.last = Some((header, entry, caller)))
    }

    /// Serves `requests`, and returns the clock as it was last read.
    #[inline]
    pub fn dispatch(&mut self, mut requests: &mut [Request], now: Time) -> Time {
        let mut slice = Slice::new(now);
        while let Some(first) = requests.first_mut() {
            let mut taken = 0;
            match &mut self.last {
                Some((header, entry, caller))
                    if first.payload.starts_with(header.as_bytes()) && !entry.is_retired() =>
                {
                    entry.with_handler(|handler, sampler| {
                        let mut run = Run::new((entry, *header), sampler, caller, &mut slice);
                        if let Err(message) = catch(|| handler(&mut run, requests)) {
                            let request = &mut requests[run.taken.saturating_sub(1)];
                            let _ = catch(|| run.on_panic(request, panicked(&message)));
                        }
                        taken = run.taken;
                        if run.timed < taken {
                            slice.advance(self.engine.0.anchor.coarse_time(), entry, &self.engine);
                        }
                    });
                }
                // It has been answered, or lent.
                _ if first.fate != Fate::Unserved => taken = 1,
                _ => {
                    if let Err(error) = self.find(first) {
                        first.fail(error);
                        taken = 1;
                    }
                }
            }
            context::switch_to(None);
            requests = &mut requests[taken..];
        }
        slice.now
    }
}

impl Service for Dispatcher {
    fn serve(&mut self, requests: &mut [Request], now: Time) {
        self.dispatch(requests, now);
    }

    fn peer_changed(&mut self, PeerChange { peer: info, error }: PeerChange) {
        let domain = &self.engine.0;
        let event = match error {
            None => PeerEvent::Connected { peer: Peer::linked(domain.anchor.clone(), &info), info },
            Some(cause) => PeerEvent::Disconnected { info, cause },
        };
        for observer in
            domain.attached(|attached| Ok(attached.observers.clone())).unwrap_or_default()
        {
            let _ = catch(|| observer(event.clone()));
        }
    }
}
