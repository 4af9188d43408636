//! A member's side of a broadcast.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Result};

use super::memo::{Memo, Recall};
use super::tree::{Answer, BROADCAST, Node, Reducer, Request};
use super::view::View;
use crate::bytes::Bytes;
use crate::message;
use crate::mutex::lock;
use crate::reactor::context;
use crate::rpc::Header;
use crate::steps::bounded;
use crate::task::{Boxed, Scope, join};

/// A member keeps this part of its time back, so that its answer arrives although others are late.
const MARGIN: u32 = 16;

#[derive(Default)]
pub(super) struct Relay {
    reducers: Mutex<BTreeMap<Header, Arc<dyn Reducer>>>,
    memo: Mutex<Memo>,
}

struct Member {
    relay: Arc<Relay>,
    view: View,
    rank: u32,
    joined: Time,
}

impl Relay {
    pub fn add(&self, reducer: Arc<dyn Reducer>) -> Result<()> {
        let (rpc, reducers) = (reducer.rpc(), &mut *lock(&self.reducers));
        if reducers.contains_key(&rpc.header()) {
            let text = format!("\"{}\" is already relayed; an RPC has one reduction", rpc.name());
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        Ok(drop(reducers.insert(rpc.header(), reducer)))
    }

    pub fn serve(self: &Arc<Self>, view: &View, rank: u32) -> Result<()> {
        let (engine, id) = (view.engine(), view.id);
        let joined = engine.anchor().now();
        let member = Arc::new(Member { relay: self.clone(), view: view.clone(), rank, joined });
        let handler = async move |_, request| match member.admit(&request) {
            Ok(reducer) => member.answer(&*reducer, &request).await.map(Ok),
            Err(refusal) => Ok(Err(refusal.with_fate(false))),
        };
        engine.register(BROADCAST.service(id), handler).map_err(|error| {
            error.context(format_args!("cannot join group {id}; each group needs an id of its own"))
        })
    }
}

/// Undoes [`Relay::serve`].
pub(super) fn stop(view: &View) {
    let _ = view.engine().unregister(BROADCAST.service(view.id));
}

impl Member {
    /// A request names only ranks. Their addresses are those of this member's own group.
    fn admit(&self, Request { size, ranks, header, .. }: &Request) -> Result<Arc<dyn Reducer>> {
        let (rank, own_size) = (self.rank, self.view.size());
        if (*size, ranks.start) != (own_size, rank) || ranks.is_empty() || ranks.end > own_size {
            let text = format!(
                "the broadcast is for ranks {ranks:?} of {size}, and the member has joined as rank \
                 {rank} of {own_size}; build the group alike everywhere"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let header: Header = zerocopy::transmute!(*header);
        lock(&self.relay.reducers).get(&header).cloned().ok_or_else(|| {
            let text = "the member does not relay this RPC at this version; see Group::relay";
            Error::new(ErrorKind::UnknownRpc, text)
        })
    }

    async fn answer(&self, reducer: &dyn Reducer, request: &Request) -> Result<Answer> {
        let anchor = self.view.engine().anchor().clone();
        let whole = Scope::new(anchor, context::terms(context::parent()));
        let (now, left) = (whole.anchor.now(), whole.remaining());
        let age = Duration::from_nanos(request.span).saturating_sub(left);
        let began = Time::ZERO + (now - Time::ZERO).saturating_sub(age);
        let scope = whole.limited(left - left / MARGIN);
        let node = Node { view: &self.view, reducer, request, scope, began, trace: None };
        let own: Boxed<'_, _> = Box::pin(async {
            vec![match self.own_reply(&node).await {
                Ok(reply) if !message::is_error(&reply) => {
                    Answer { value: Some(reply), failures: Vec::new() }
                }
                failure => Answer::failure(self.rank, failure),
            }]
        });
        let rest = node.spread(self.rank + 1..request.ranks.end, request.again);
        node.merge(join(vec![own, rest]).await.into_iter().flatten().collect())
    }

    async fn own_reply(&self, node: &Node<'_>) -> Result<Bytes> {
        let Node { request, scope, .. } = node;
        let (name, recall) =
            (node.reducer.rpc().name(), lock(&self.relay.memo).recall(request.name));
        let lost = |why| {
            let text = format!("call \"{name}\" failed: a member above this one failed, and {why}");
            Err(Error::new(ErrorKind::Disconnected, text).with_fate(true))
        };
        let slot = match recall {
            Recall::Known(slot) => {
                let known = bounded(scope, slot.when(|reply| reply.clone())).await;
                return known.map_err(|error| error.with_fate(true))?;
            }
            Recall::Forgotten if !request.idempotent => {
                return lost("its answer is no longer kept");
            }
            Recall::Forgotten => None,
            Recall::New(slot) => Some(slot),
        };
        let reply = if request.again && !request.idempotent && self.joined > node.began {
            lost("it has restarted since the broadcast began")
        } else {
            // It outlasts the head above, whose successor will ask for its reply. This call keeps its
            // place meanwhile, so cancelling does not get round the limits.
            let rpc = node.reducer.rpc().named_if(request.named);
            let call = self.view.engine().local_peer().map(|own| own.forward(rpc, &request.args));
            async { call?.within(scope).detach().await }.await
        };
        lock(&self.relay.memo).weigh(request.name, reply.as_ref().map_or(0, |reply| reply.len()));
        slot.inspect(|slot| slot.update(|slot| *slot = Some(reply.clone())));
        reply
    }
}
