//! Handing requests to their handlers, and events to their observers.

use std::iter::Peekable;
use std::sync::Arc;

use petasos_na::engine::{PeerChange, Reply, Request, Requests, Service, Target, catch};
use zerocopy::FromBytes;

use crate::answer::{Serving, contain};
use crate::call::Spare;
use crate::registry::Entry;
use crate::rpc::Header;
use crate::{EngineHandle, Error, ErrorKind, Peer, PeerEvent, PeerInfo, Result, lock};

/// The engine holds this until it closes.
pub(crate) struct Dispatcher {
    engine: EngineHandle,
    /// The RPC of the last request, which is mostly that of the next.
    last: Option<Arc<Entry>>,
    spare: Spare,
}

#[inline]
fn header(request: &Request) -> Option<Header> {
    Header::read_from_prefix(&request.payload).ok().map(|(header, _)| header)
}

impl Dispatcher {
    pub fn new(engine: EngineHandle) -> Self {
        Self { spare: Spare::new(&engine), engine, last: None }
    }
}

#[inline]
fn find(engine: &EngineHandle, last: Option<Arc<Entry>>, request: &Request) -> Result<Arc<Entry>> {
    let short = || Error::new(ErrorKind::Protocol, "protocol error: a request has no header");
    let header = header(request).ok_or_else(short)?;
    match last {
        Some(entry) if entry.header == header && !entry.is_retired() => Ok(entry),
        _ => engine.attached(|attached| attached.registry.find(header)),
    }
}

/// Starts the requests at the front that are for `entry`; none if it has just been retired.
#[inline]
fn start<'a>(
    engine: &EngineHandle,
    entry: &Entry,
    requests: &mut Peekable<impl Iterator<Item = (&'a Arc<PeerInfo>, &'a mut Request)>>,
    replies: &mut Vec<Reply>,
) {
    let node = &engine.0.node;
    entry.with_handler(|handler, sampler| {
        while let Some((caller, request)) =
            requests.next_if(|(_, request)| header(request) == Some(entry.header))
        {
            let (parent, payload) = (&request.call, std::mem::take(&mut request.payload));
            if node.has_passed(parent.deadline()) {
                let text = "the deadline passed before its turn came";
                replies.push(Reply::new(*parent, Err(Error::new(ErrorKind::TimedOut, text))));
                continue;
            }
            let (one_way, started) = (request.one_way, sampler.is_due().then(|| node.now()));
            let mut serving =
                Serving { engine, entry, caller, parent, one_way, started, sampler, replies };
            // What handlers leave uncontained is a second panic, in a drop or a subscriber. If the
            // call has had its answer already, the engine drops this one.
            if let Err(error) = contain(|| Ok(handler(&mut serving, payload))) {
                replies.push(Reply::new(*parent, Err(error)));
            }
        }
    });
}

impl Service for Dispatcher {
    fn serve(&mut self, requests: &mut Requests, replies: &mut Vec<Reply>) {
        let (mut requests, _lent) = (requests.iter_mut().peekable(), self.spare.lend());
        while let Some((_, request)) = requests.peek() {
            match find(&self.engine, self.last.take(), request) {
                Ok(entry) => {
                    start(&self.engine, &entry, &mut requests, replies);
                    self.last = Some(entry);
                }
                Err(error) => {
                    replies.push(Reply::new(request.call, Err(error)));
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
        for observer in observers.unwrap_or_default() {
            let _ = catch(|| observer(event.clone()));
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let attached = lock(&self.engine.0.attached).take();
        for observer in attached.into_iter().flat_map(|attached| attached.observers) {
            let _ = catch(|| drop(observer));
        }
    }
}
