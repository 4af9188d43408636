//! An engine's streams, by link, and the handlers through which their other ends reach them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use petasos_na::{Error, ErrorKind, Result};

use super::flow::{Batch, Flow, ITEMS, StreamId, TAKEN};
use super::share::Shares;
use crate::engine::{Call, EngineHandle, Peer, PeerEvent};
use crate::message;
use crate::mutex::lock;
use crate::reactor::Anchor;
use crate::session::PeerId;
use crate::task::Watch;

pub(super) type Shared = Arc<Watch<Flow>>;
type ByLink = Mutex<BTreeMap<(PeerId, StreamId), Shared>>;
/// The link on which a subscription's server has greeted it, and that link's core.
///
/// Each end waits on its link's core, as a message that waits there for a reserve would not learn of a
/// wait that begins on another.
pub(super) type Greeted = Arc<OnceLock<(PeerId, Peer, Arc<Anchor>)>>;

#[derive(Default)]
pub(super) struct Table {
    served: OnceLock<Result<()>>,
    pub outgoing: ByLink,
    pub incoming: ByLink,
    /// The subscriptions that have yet to be greeted.
    pub opening: Mutex<BTreeMap<StreamId, (Shared, Greeted)>>,
    /// The streams that are sent, and the bytes of their large items that have yet to arrive.
    pub places: Arc<Shares>,
    pub memory: Arc<Shares>,
}

/// How long one end of a stream stays silent. A link is watched only while it has calls.
pub(super) fn heartbeat(engine: &EngineHandle) -> Duration {
    engine.anchor().settings.config.limits.peer_timeout / 2
}

pub(super) fn subscriber_left() -> Error {
    Error::new(ErrorKind::Cancelled, "the subscriber has left")
}

impl Table {
    /// The table of `engine`, which gets one with its first stream.
    pub fn of(engine: &EngineHandle) -> Result<Arc<Self>> {
        let table = engine.streams::<Self>()?;
        table.served.get_or_init(|| table.serve(engine)).clone()?;
        Ok(table)
    }

    fn serve(self: &Arc<Self>, engine: &EngineHandle) -> Result<()> {
        let [items, taken, links] = [(); 3].map(|()| self.clone());
        engine.register_deferred(ITEMS, move |call, batch, reply| {
            reply.send(Ok(items.on_items(&call, batch)))
        })?;
        engine.register_deferred(TAKEN, move |call, (id, weight), reply| {
            reply.send(Ok(taken.on_taken((call.caller().id(), id), weight)))
        })?;
        engine.on_peer_event(move |event| {
            if let PeerEvent::Disconnected { info, cause } = event {
                let error = cause.context(format_args!("the link to {info} ended"));
                links.on_link_ended(info.id(), &error);
            }
        })
    }

    fn on_items(&self, call: &Call, Batch { id, items, end }: Batch) -> bool {
        let link = call.caller().id();
        let mut opening = lock(&self.opening);
        if let Some((flow, greeted)) = opening.remove(&id) {
            greeted.get_or_init(|| (link, call.peer(), call.engine().anchor().clone()));
            lock(&self.incoming).insert((link, id), flow);
        }
        drop(opening);
        let Some(flow) = lock(&self.incoming).get(&(link, id)).cloned() else { return false };
        flow.update(|flow| {
            for item in items {
                let is_last = message::is_error(&item);
                if flow.end.is_some() || !flow.has_room() && !is_last {
                    let text = "protocol error: the server sent more than there is room for";
                    flow.fail(Error::new(ErrorKind::Protocol, text));
                    return false;
                }
                flow.add(item);
                is_last.then(|| flow.finish(Ok(())));
            }
            end.into_iter().for_each(|end| flow.finish(end));
            true
        })
    }

    fn on_taken(&self, key: (PeerId, StreamId), taken: Option<u64>) -> bool {
        let Some(flow) = lock(&self.outgoing).get(&key).cloned() else { return false };
        flow.update(|flow| match taken {
            Some(taken) => flow.on_taken(taken),
            None => (flow.items, flow.end) = (Default::default(), Some(Err(subscriber_left()))),
        });
        true
    }

    fn on_link_ended(&self, link: PeerId, error: &Error) {
        for table in [&self.outgoing, &self.incoming] {
            let range = (link, [0; 16])..=(link, [u8::MAX; 16]);
            let flows: Vec<_> = lock(table).extract_if(range, |_, _| true).collect();
            flows.iter().for_each(|(_, flow)| flow.update(|flow| flow.fail(error.clone())));
        }
    }
}
