//! Handing requests to their handlers, and events to their observers.

use std::sync::Arc;

use petasos_na::engine::{PeerChange, Request, Service, Target};
use petasos_na::provider::Time;
use zerocopy::FromBytes;

use crate::answer::Serving;
use crate::registry::Entry;
use crate::rpc::Header;
use crate::{EngineHandle, Error, ErrorKind, Peer, PeerEvent, Result, lock};

/// The engine holds this until it closes.
pub(crate) struct Dispatcher(pub EngineHandle);

impl Dispatcher {
    /// Finds the handler for a request. `known` is the one for the request before it.
    #[inline]
    fn find<'a>(
        &self,
        request: &Request,
        known: &'a mut Option<Arc<Entry>>,
    ) -> Result<&'a Arc<Entry>> {
        let short = |_| Error::new(ErrorKind::Protocol, "protocol error: a request has no header");
        let (header, _) = Header::read_from_prefix(&request.payload).map_err(short)?;
        let entry = match known.take() {
            Some(entry) if entry.header == header => entry,
            _ => self.0.attached(|attached| attached.registry.find(header))?,
        };
        Ok(known.insert(entry))
    }
}

impl Service for Dispatcher {
    fn serve(&self, mut now: Time, requests: &mut Vec<Request>) {
        let (engine, node, mut known) = (&self.0, &self.0.0.node, None);
        for request in requests.drain(..) {
            let parent = node.parent(&request);
            match self.find(&request, &mut known) {
                Ok(_) if parent.deadline() <= now => {
                    let error =
                        Error::new(ErrorKind::TimedOut, "the deadline passed before its turn came");
                    node.answer(parent, Err(error));
                }
                Ok(entry) => {
                    let mut serving = Serving {
                        engine,
                        entry,
                        parent,
                        one_way: request.one_way,
                        started: now,
                        ended: None,
                    };
                    (entry.handler)(&mut serving, request);
                    now = serving.ended.unwrap_or_else(|| node.now());
                }
                Err(error) => node.answer(parent, Err(error)),
            }
        }
    }

    fn peer_changed(&self, PeerChange { peer: info, error }: PeerChange) {
        let event = match error {
            None => {
                PeerEvent::Connected { peer: Peer::new(self.0.clone(), Target::link(&info)), info }
            }
            Some(cause) => PeerEvent::Disconnected { info, cause },
        };
        for observer in
            self.0.attached(|attached| Ok(attached.observers.clone())).unwrap_or_default()
        {
            observer(event.clone());
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let attached = lock(&self.0.0.attached).take();
        drop(attached);
    }
}
