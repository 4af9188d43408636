//! Passing a broadcast down to a range of ranks, and gathering its answers.
//!
//! A range is cut into branches. The first member of each, its *head*, answers for all of it. If a head
//! fails or is overloaded, whoever asked it takes over the rest of its branch.

use std::ops::Range;
use std::time::Duration;

use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::view::View;
use crate::bytes::Bytes;
use crate::engine::Peer;
use crate::rpc::{Header, Rpc};
use crate::steps::sleep;
use crate::task::{Boxed, Scope, join, race};
use crate::trace::TraceContext;

const BRANCHES: u32 = 4;
/// A head is pinged after this part of the time that is left, and has as long to answer.
const PATIENCE: u32 = 8;

/// A member's refusal is no handler's error, which would count as having run.
pub(super) const BROADCAST: Rpc<Request, Result<Answer>> = Rpc::new("petasos.group.broadcast");

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    /// Its root, and its number there.
    pub name: (u128, u64),
    pub size: u32,
    pub ranks: Range<u32>,
    /// The nanoseconds from the start of the broadcast to the deadline of this request.
    pub span: u64,
    /// Whether these members may have had it already, through a head that then failed.
    pub again: bool,
    pub retries: bool,
    pub idempotent: bool,
    /// The RPC's id, service and version; and its encoding, which the replies have too.
    pub header: [u8; size_of::<Header>()],
    pub named: bool,
    pub args: Bytes,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Answer {
    pub value: Option<Bytes>,
    /// Each with its handler's error, or with why there is none.
    pub failures: Vec<(u32, Result<Bytes>)>,
}

impl Answer {
    pub fn failure(rank: u32, failure: Result<Bytes>) -> Self {
        Self { value: None, failures: vec![(rank, failure)] }
    }
}

/// A broadcast without its types.
pub(super) trait Reducer: Send + Sync {
    fn rpc(&self) -> Rpc<(), ()>;
    /// Fails for a reply that cannot be reduced.
    fn check(&self, reply: &[u8], named: bool) -> Result<()>;
    fn reduce(&self, replies: &[Bytes], named: bool) -> Result<Option<Bytes>>;
}

/// One engine's part in one broadcast.
pub(super) struct Node<'a> {
    pub view: &'a View,
    pub reducer: &'a dyn Reducer,
    pub request: &'a Request,
    pub scope: Scope,
    /// When the broadcast began, by this engine's clock.
    pub began: Time,
    /// At the root, where no handler brings it.
    pub trace: Option<TraceContext>,
}

pub(super) async fn from_root(
    view: &View,
    reducer: &dyn Reducer,
    args: Bytes,
    scope: Scope,
    trace: Option<TraceContext>,
) -> Result<Answer> {
    let (name, size, retries) = (view.next_broadcast(), view.size(), view.retries);
    let (ranks, idempotent) = (0..size, reducer.rpc().is_idempotent());
    let (header, named) = (zerocopy::transmute!(reducer.rpc().header()), reducer.rpc().is_named());
    let request = Request {
        name,
        size,
        ranks,
        span: 0,
        again: false,
        retries,
        idempotent,
        header,
        named,
        args,
    };
    let node = Node { view, reducer, request: &request, began: scope.anchor.now(), scope, trace };
    node.merge(node.spread(0..size, false).await)
}

impl Node<'_> {
    /// The answers of `ranks`, in order.
    pub fn spread(&self, ranks: Range<u32>, again: bool) -> Boxed<'_, Vec<Answer>> {
        if self.scope.is_over() {
            let text = "the broadcast ended before this member was asked";
            let error = Error::new(ErrorKind::TimedOut, text).with_fate(again);
            let failures = ranks.map(|rank| (rank, Err(error.clone()))).collect();
            return Box::pin(async { vec![Answer { value: None, failures }] });
        }
        let step = (ranks.len() as u32).div_ceil(BRANCHES).max(1);
        let branch =
            |head: u32| Box::pin(self.branch(head..ranks.end.min(head + step), again)) as _;
        let branches = ranks.clone().step_by(step as usize).map(branch).collect();
        Box::pin(async { join(branches).await.into_iter().flatten().collect() })
    }

    pub fn merge(&self, answers: Vec<Answer>) -> Result<Answer> {
        let (mut replies, mut failures) = (Vec::new(), Vec::new());
        for answer in answers {
            replies.extend(answer.value);
            failures.extend(answer.failures);
        }
        Ok(Answer { value: self.reducer.reduce(&replies, self.request.named)?, failures })
    }

    async fn branch(&self, ranks: Range<u32>, again: bool) -> Vec<Answer> {
        let (head, rest) = (ranks.start, ranks.start + 1..ranks.end);
        let first = async {
            let peer = self.view.peer(head)?;
            race(async { self.ask(&peer, ranks, again).await.map(Some) }, self.watch(&peer)).await
        };
        let failure = match first.await {
            Ok(Some(answer)) => return vec![answer],
            other => other.err(),
        };
        let Request { retries, idempotent, .. } = *self.request;
        let again = again || failure.as_ref().is_none_or(Error::may_have_run);
        let own = async move {
            let peer = match failure {
                None => self.view.peer(head),
                Some(_) if retries && (idempotent || !again) => {
                    self.view.peer(head).map(|peer| peer.retrying())
                }
                Some(error) => Err(error),
            };
            let answer = async { self.ask(&peer?, head..head + 1, again).await }.await;
            let fate = |error: Error| if again { error.mark_as_run() } else { error };
            vec![answer.unwrap_or_else(|error| Answer::failure(head, Err(fate(error))))]
        };
        join(vec![Box::pin(own), self.spread(rest, again)]).await.into_iter().flatten().collect()
    }

    async fn ask(&self, head: &Peer, ranks: Range<u32>, again: bool) -> Result<Answer> {
        let span = (self.scope.anchor.now() + self.scope.remaining()).nanos_since(self.began);
        let request = Request { ranks: ranks.clone(), span, again, ..self.request.clone() };
        let rpc =
            BROADCAST.service(self.view.id).carrying(self.reducer.rpc().name(), request.idempotent);
        let call = || head.call(rpc, &request).within(&self.scope);
        let call = self.trace.map_or_else(call, |trace| trace.in_scope(call));
        drop(request);
        let answer = call.await.map_err(|error| match Error::from(error) {
            error if error.kind() == ErrorKind::UnknownRpc => {
                error.context("the member has not joined this group, or its release has no groups")
            }
            error => error,
        })??;
        let named = || answer.failures.iter().map(|(rank, _)| rank);
        if !named().all(|rank| ranks.contains(rank)) || !named().is_sorted_by(|a, b| a < b) {
            let text = "protocol error: a member answered for ranks that are not its own";
            return Err(Error::new(ErrorKind::Protocol, text).with_fate(true));
        }
        // Found only in the reduction, that would cost every member above this one its answer.
        answer.value.iter().try_for_each(|it| self.reducer.check(it, self.request.named))?;
        Ok(answer)
    }

    /// Pings `head`, since the rest of its branch needs time too. It fails once that is silent, as a dead
    /// host is, and yields nothing once that says that it is too busy to answer.
    async fn watch(&self, head: &Peer) -> Result<Option<Answer>> {
        let patience = (self.scope.remaining() / PATIENCE).max(Duration::from_millis(1));
        while sleep(&self.scope, patience).await.is_ok() {
            let ping = head.ping().urgent().timeout(patience).await;
            let Some(late) = ping.err().filter(|it| it.kind() == ErrorKind::TimedOut) else {
                continue;
            };
            if !late.may_have_run() && head.info().is_some() {
                return Ok(None);
            }
            let name = self.reducer.rpc().name();
            let text = format!(
                "call \"{name}\" failed: the member answered no ping for {patience:?}; its process \
                 or the network may be down, or the timeout too short"
            );
            return Err(Error::new(ErrorKind::TimedOut, text).with_fate(true));
        }
        // The request ends with the scope, and says why.
        std::future::pending().await
    }
}
