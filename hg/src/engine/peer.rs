//! Another engine, and calls to it.

use std::sync::Arc;

use petasos_bulk::carrying_inline;
use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result, as_handler_error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::codec;
use crate::error::CallError;
use crate::memory::Route;
use crate::operation::{Operation, Outgoing, Work, failure, nothing};
use crate::reactor::state::{Outcome, Reply, Target};
use crate::reactor::{Anchor, Reactor, context};
use crate::rpc::{APPLICATION_ERROR, OK, Rpc};
use crate::session::PeerInfo;

/// Another engine. It is cheap to clone, and all clones share one link.
///
/// One from [`EngineHandle::peer`](crate::EngineHandle::peer) connects again when its link has ended, and replays nothing. One
/// from a [`Call`](crate::Call) or a [`PeerEvent`] lasts as long as that link does.
#[derive(Clone, Debug)]
pub struct Peer {
    anchor: Arc<Anchor>,
    target: Target,
}

/// A link came up or ended, whichever side made it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// The handshake is over. This comes before the peer's first call.
    #[non_exhaustive]
    Connected {
        /// The way to call it, even if it does not listen.
        peer: Peer,
        /// Who it is.
        info: Arc<PeerInfo>,
    },
    /// The link has ended.
    #[non_exhaustive]
    Disconnected {
        /// Who it was.
        info: Arc<PeerInfo>,
        /// Why it ended.
        cause: Error,
    },
}

impl Peer {
    pub(super) fn new((anchor, target): (Arc<Anchor>, Target)) -> Self {
        Self { anchor, target }
    }

    /// Calls `rpc`. The arguments are encoded now, and the call runs at most once.
    #[inline]
    pub fn call<A, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<R, CallError<E>>
    where
        A: Serialize,
        R: DeserializeOwned,
        E: DeserializeOwned,
    {
        Operation::new(&self.anchor, self.request(rpc, args, false), decode_reply)
    }

    /// Calls `rpc` one way: the operation ends once the request has left, and nothing tells whether
    /// the handler ran. It inherits nothing from a call that is being served.
    ///
    /// Once started it is sent even if it is dropped, or the engine is: it then waits for its turn for
    /// as long as its link lasts, unless it was given a timeout. One that is known not to have run is
    /// logged, and counted in [`one_way_calls_lost`](crate::Counters::one_way_calls_lost).
    pub fn notify<A: Serialize, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<()> {
        Operation::new(&self.anchor, self.request(rpc, args, true), nothing)
    }

    /// Who is at the other end, if a link is up now.
    pub fn info(&self) -> Option<Arc<PeerInfo>> {
        self.anchor.peek().ok()?.state.links().peer(self.target).cloned()
    }

    #[inline]
    fn request<A: Serialize, R, E>(&self, rpc: Rpc<A, R, E>, args: &A, one_way: bool) -> Work {
        let (name, mut payload) = (rpc.name(), Payload::from_slice(rpc.header().as_bytes()));
        match carrying_inline(|| codec::encode(args, &mut payload)) {
            Ok(()) => Work::Call(Outgoing { target: self.target, name, one_way, payload }),
            Err(error) => Work::Failed(unencodable(name, error)),
        }
    }

    fn route(&self) -> Route {
        Route {
            anchor: self.anchor.clone(),
            target: self.target,
            incarnation: None,
            parent: context::parent(),
        }
    }
}

#[cold]
fn unencodable(name: &str, error: Error) -> Error {
    let what = format!("call \"{name}\" failed: cannot encode the arguments");
    error.context(what).with_fate(false)
}

fn decode_reply<R: DeserializeOwned, E: DeserializeOwned>(
    mut outcome: Outcome,
    reactor: &Reactor,
) -> Result<R, CallError<E>> {
    let Outcome::Reply(reply) = &mut outcome else { return Err(failure(outcome).into()) };
    let decoded = match reply.bytes.split_first() {
        Some((&OK, bytes)) => {
            codec::decode(bytes).map_err(|cause| undecodable(reply, cause, reactor).into())
        }
        _ => Err(decode_error(reply, reactor)),
    };
    // That is all that there is to drop.
    reply.bytes.reset();
    std::mem::forget(outcome);
    decoded
}

#[cold]
fn decode_error<E: DeserializeOwned>(reply: &Reply, reactor: &Reactor) -> CallError<E> {
    let decoded = match reply.bytes.split_first() {
        Some((&APPLICATION_ERROR, bytes)) => as_handler_error(|| codec::decode(bytes)),
        _ => Err(Error::new(ErrorKind::Encoding, "it is neither a result nor an error")),
    };
    decoded.map_or_else(|cause| undecodable(reply, cause, reactor).into(), CallError::App)
}

#[cold]
fn undecodable(Reply { name, link, .. }: &Reply, cause: Error, reactor: &Reactor) -> Error {
    let peer = reactor.peek().map(|mut guard| guard.state.links().name(*link)).unwrap_or_default();
    cause
        .context(format_args!("call \"{name}\" to {peer} failed: cannot decode the reply"))
        .with_fate(true)
}

/// The methods by which a [`Peer`] or a [`Call`](crate::Call) reaches the memory behind a handle.
macro_rules! remote_memory {
    ($type:ty) => {
        /// The memory behind a handle that came from this peer. It may be a third engine's, if
        /// [`follow_handles`](crate::BulkConfig::follow_handles) is set.
        impl $type {
            /// Copies all of `from` into `into`, which must be at least as long.
            pub fn pull<B: $crate::Writable>(
                &self,
                from: &$crate::RemoteRead,
                into: B,
            ) -> $crate::Transfer<B> {
                crate::memory::Transfer::pull(self.route(), from, into)
            }

            /// Copies all of `from` into `into`, which must be at least as long.
            pub fn push<B: $crate::Readable>(
                &self,
                from: B,
                into: &$crate::RemoteWrite,
            ) -> $crate::Transfer<B> {
                crate::memory::Transfer::push(self.route(), from, into)
            }

            /// Streams `from` through the buffers of `pool`, whatever its size.
            pub fn pull_chunks(
                &self,
                from: &$crate::RemoteRead,
                pool: &$crate::Pool,
            ) -> $crate::PullChunks {
                crate::memory::PullChunks::new(self.route(), from, pool)
            }

            /// Streams into all of `into` through the buffers of `pool`, whatever its size.
            pub fn push_chunks(
                &self,
                into: &$crate::RemoteWrite,
                pool: &$crate::Pool,
            ) -> $crate::PushChunks {
                crate::memory::PushChunks::new(self.route(), into, pool)
            }

            /// The word at this index of `atomics`. If there is none, each operation on it fails.
            pub fn word<W: $crate::Word>(
                &self,
                atomics: &$crate::RemoteAtomics<W>,
                index: u64,
            ) -> $crate::RemoteWord<W> {
                crate::memory::RemoteWord::new(self.route(), atomics, index)
            }
        }
    };
}
pub(super) use remote_memory;

remote_memory!(Peer);
