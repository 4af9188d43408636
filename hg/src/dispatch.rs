//! Handing requests to their handlers, and events to their observers.

use std::sync::Arc;
use std::vec::Drain;

use petasos_na::engine::{PeerChange, Reply, Request, Service, Target};
use zerocopy::FromBytes;

use crate::answer::{Serving, contain};
use crate::registry::Entry;
use crate::rpc::Header;
use crate::{EngineHandle, Error, ErrorKind, Peer, PeerEvent, Result, lock};

/// The engine holds this until it closes.
pub(crate) struct Dispatcher {
    engine: EngineHandle,
    /// The RPC of the last request, which is mostly that of the next.
    last: Option<Arc<Entry>>,
}

#[inline]
fn header(request: &Request) -> Option<Header> {
    Header::read_from_prefix(&request.payload).ok().map(|(header, _)| header)
}

impl Dispatcher {
    pub fn new(engine: EngineHandle) -> Self {
        Self { engine, last: None }
    }

    #[inline]
    fn find(&mut self, request: &Request) -> Result<Arc<Entry>> {
        let short = || Error::new(ErrorKind::Protocol, "protocol error: a request has no header");
        let header = header(request).ok_or_else(short)?;
        match self.last.take() {
            Some(entry) if entry.header == header && !entry.is_retired() => Ok(entry),
            _ => self.engine.attached(|attached| attached.registry.find(header)),
        }
    }

    /// Starts the requests at the front that are for `entry`; none if it has just been retired.
    #[inline]
    fn start(
        &self,
        entry: &Arc<Entry>,
        requests: &mut Drain<'_, Request>,
        replies: &mut Vec<Reply>,
    ) {
        let (engine, node) = (&self.engine, &self.engine.0.node);
        entry.with_handler(|handler, sampler| {
            while requests.as_slice().first().and_then(header) == Some(entry.header)
                && let Some(request) = requests.next()
            {
                let parent = node.parent(&request);
                if node.has_passed(parent.deadline()) {
                    let text = "the deadline passed before its turn came";
                    replies.push(Reply::new(parent, Err(Error::new(ErrorKind::TimedOut, text))));
                    continue;
                }
                let (one_way, started) = (request.one_way, sampler.is_due().then(|| node.now()));
                let mut serving =
                    Serving { engine, entry, parent, one_way, started, sampler, replies };
                // What handlers leave uncontained is a second panic, in a drop or a subscriber. If
                // the call has had its answer already, the engine drops this one.
                if let Err(error) = contain(|| Ok(handler(&mut serving, request))) {
                    replies.push(Reply::new(parent, Err(error)));
                }
            }
        });
    }
}

impl Service for Dispatcher {
    fn serve(&mut self, requests: &mut Vec<Request>, replies: &mut Vec<Reply>) {
        let mut requests = requests.drain(..);
        while let Some(request) = requests.as_slice().first() {
            match self.find(request) {
                Ok(entry) => {
                    self.start(&entry, &mut requests, replies);
                    self.last = Some(entry);
                }
                Err(error) => {
                    replies.push(Reply::new(self.engine.0.node.parent(request), Err(error)));
                    requests.next();
                }
            }
        }
    }

    fn peer_changed(&mut self, PeerChange { peer: info, error }: PeerChange) {
        let event = match error {
            None => {
                let peer = Peer::new(self.engine.clone(), Target::link(&info));
                PeerEvent::Connected { peer, info }
            }
            Some(cause) => PeerEvent::Disconnected { info, cause },
        };
        let observers = self.engine.attached(|attached| Ok(attached.observers.clone()));
        observers.unwrap_or_default().iter().for_each(|observer| observer(event.clone()));
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let attached = lock(&self.engine.0.attached).take();
        drop(attached);
    }
}
