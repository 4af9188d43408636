//! What an engine hands its peers' calls to, and what comes back.

use std::sync::Arc;

use super::{Parent, Payload};
use crate::error::{Error, Result};
use crate::link::{PeerInfo, ServedId};

/// What an engine hands its peers' calls to. It is called in the progress loop, outside the lock.
pub trait Service: Send {
    /// Starts every request. Each needs one reply: in `replies`, or through
    /// [`Node::answer`](super::Node::answer).
    fn serve(&mut self, requests: &mut Requests, replies: &mut Vec<Reply>);

    /// A link came up or ended.
    fn peer_changed(&mut self, change: PeerChange);
}

/// A call from a peer.
#[derive(Clone, Debug)]
pub struct Request {
    /// The call that it begins.
    pub call: Parent,
    /// Whether the sender ignores the answer.
    pub one_way: bool,
    /// What it sent.
    pub payload: Payload,
}

/// The calls that a round starts. Those in a row from one peer share one count of its `Arc`.
#[derive(Debug, Default)]
pub struct Requests {
    /// Each with the index of its sender.
    list: Vec<(usize, Request)>,
    senders: Vec<Arc<PeerInfo>>,
}

impl Requests {
    /// Each request, and who sent it.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Arc<PeerInfo>, &mut Request)> {
        self.list.iter_mut().map(|(sender, request)| (&self.senders[*sender], request))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.list.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, sender: &Arc<PeerInfo>, request: Request) {
        if !self.senders.last().is_some_and(|last| Arc::ptr_eq(last, sender)) {
            self.senders.push(sender.clone());
        }
        push_in_place(&mut self.list, || (self.senders.len() - 1, request));
    }

    /// Returns whether the request was there.
    pub(crate) fn remove(&mut self, id: ServedId) -> bool {
        let found = self.list.extract_if(.., |(_, it)| it.call.served == id).next().is_some();
        // No round clears an empty list, and its senders must not pile up.
        if self.list.is_empty() {
            self.clear();
        }
        found
    }

    /// Empties it. The last sender stays, since it mostly sends the next request too.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.list.clear();
        if let Some(others @ 1..) = self.senders.len().checked_sub(1) {
            self.senders.drain(..others);
        }
    }
}

/// The answer to a call.
#[derive(Debug)]
pub struct Reply {
    pub(crate) id: ServedId,
    pub(crate) result: Result<Payload>,
}

impl Reply {
    /// Answers `call` with these bytes, or fails it.
    #[inline]
    pub fn new(call: Parent, result: Result<Payload>) -> Self {
        Self { id: call.served, result }
    }

    /// Adds the same to `replies`.
    #[inline(always)]
    pub fn add(replies: &mut Vec<Self>, call: &Parent, result: Result<Payload>) {
        push_in_place(replies, || Self::new(*call, result));
    }
}

/// A push that may have to grow builds its value on the stack. Copying it from there stalls the
/// processor, which has only just written it in smaller parts.
#[inline(always)]
fn push_in_place<T>(list: &mut Vec<T>, make: impl FnOnce() -> T) {
    #[cold]
    fn grow_by<T>(list: &mut Vec<T>, value: T) {
        list.push(value);
    }
    if list.len() == list.capacity() { grow_by(list, make()) } else { list.push(make()) }
}

/// A link that came up, or that ended with `error`.
#[derive(Clone, Debug)]
pub struct PeerChange {
    /// The other end.
    pub peer: Arc<PeerInfo>,
    /// Why it ended.
    pub error: Option<Error>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::{Addr, Endpoint};
    use crate::table::Table;
    use crate::time::Time;

    #[test]
    fn senders_of_cancelled_requests_do_not_pile_up() {
        let (mut links, mut calls) = (Table::default(), Table::default());
        let mut requests = Requests::default();
        for _ in 0..10 {
            let (link, addr, remote) =
                (links.insert(()), Addr::default(), Endpoint::new("sim", "a"));
            let sender =
                Arc::new(PeerInfo { link, incarnation: 1, addr, remote, credentials: None });
            let call = Parent { node: 1, served: calls.insert(()), deadline: Time::NEVER };
            requests.push(&sender, Request { call, one_way: false, payload: Payload::default() });
            assert!(requests.remove(call.served));
        }
        assert_eq!(requests.senders.len(), 1);
    }
}
