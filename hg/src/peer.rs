//! Another engine, and calls to it.

use std::sync::Arc;

use petasos_bulk::{Route, carrying_inline};
use petasos_na::engine::{Finish, Payload, Target, Work};
use petasos_na::provider::ErrorExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use crate::rpc::{APPLICATION_ERROR, OK};
use crate::{CallError, EngineHandle, Error, ErrorKind, Operation, PeerInfo, Result, Rpc, codec};

/// Another engine. It is cheap to clone, and all clones share one link.
///
/// One from [`EngineHandle::peer`] connects again when its link has ended, and replays nothing. One
/// from a [`Call`](crate::Call) or a [`PeerEvent`] lasts as long as that link does.
#[derive(Clone, Debug)]
pub struct Peer {
    engine: EngineHandle,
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
    pub(crate) fn new(engine: EngineHandle, target: Target) -> Self {
        Self { engine, target }
    }

    /// Calls `rpc`. The arguments are encoded now, and the call runs at most once.
    #[inline(always)]
    pub fn call<A, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<R, CallError<E>>
    where
        A: Serialize,
        R: DeserializeOwned,
        E: DeserializeOwned,
    {
        let node = &self.engine.0.node;
        match request(rpc, args) {
            Ok(payload) => node.call(&self.target, rpc.name(), payload, decode_reply),
            Err(error) => {
                node.clone().operation(Work::Done(Err(error)), Finish::Reply(decode_reply, ""))
            }
        }
    }

    /// Calls `rpc` one way: the operation ends once the request has left, and nothing tells whether
    /// the handler ran. Once started it is sent even if it is dropped, or the engine is.
    pub fn notify<A: Serialize, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<()> {
        let (target, name) = (self.target.clone(), rpc.name());
        self.engine.wait_until(match request(rpc, args) {
            Ok(payload) => Work::Call { target, name, one_way: true, payload },
            Err(error) => Work::Done(Err(error)),
        })
    }

    /// Who is at the other end, if a link is up now.
    pub fn info(&self) -> Option<Arc<PeerInfo>> {
        self.engine.0.node.peer_info(&self.target)
    }

    fn route(&self) -> Route {
        Route::to_peer(self.engine.0.bulk.clone(), self.target.clone())
    }
}

#[inline]
fn request<A: Serialize, R, E>(rpc: Rpc<A, R, E>, args: &A) -> Result<Payload> {
    let mut payload = Payload::from_slice(rpc.header().as_bytes());
    carrying_inline(|| codec::encode(args, &mut payload)).map_err(|error| {
        let what = format!("call \"{}\" failed: cannot encode the arguments", rpc.name());
        error.context(what).with_fate(false)
    })?;
    Ok(payload)
}

fn decode_reply<R, E>(reply: &[u8]) -> Result<Result<R, CallError<E>>>
where
    R: DeserializeOwned,
    E: DeserializeOwned,
{
    match reply.split_first() {
        Some((&OK, bytes)) => codec::decode(bytes).map(Ok),
        Some((&APPLICATION_ERROR, bytes)) => codec::decode(bytes).map(|it| Err(CallError::App(it))),
        _ => Err(Error::new(ErrorKind::Encoding, "it is neither a result nor an error")),
    }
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
                self.route().pull(from, into)
            }

            /// Copies all of `from` into `into`, which must be at least as long.
            pub fn push<B: $crate::Readable>(
                &self,
                from: B,
                into: &$crate::RemoteWrite,
            ) -> $crate::Transfer<B> {
                self.route().push(from, into)
            }

            /// Streams `from` through the buffers of `pool`, whatever its size.
            pub fn pull_chunks(
                &self,
                from: &$crate::RemoteRead,
                pool: &$crate::Pool,
            ) -> $crate::PullChunks {
                self.route().pull_chunks(from, pool)
            }

            /// Streams into all of `into` through the buffers of `pool`, whatever its size.
            pub fn push_chunks(
                &self,
                into: &$crate::RemoteWrite,
                pool: &$crate::Pool,
            ) -> $crate::PushChunks {
                self.route().push_chunks(into, pool)
            }

            /// The word at this index of `atomics`. If there is none, each operation on it fails.
            pub fn word<W: $crate::Word>(
                &self,
                atomics: &$crate::RemoteAtomics<W>,
                index: u64,
            ) -> $crate::RemoteWord<W> {
                self.route().word(atomics, index)
            }
        }
    };
}
pub(crate) use remote_memory;

remote_memory!(Peer);
