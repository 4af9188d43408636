//! Another engine, and calls to it.

use std::sync::{Arc, OnceLock};

use petasos_bulk::Offers;
use petasos_na::provider::{ErrorExt, Role};
use petasos_na::{Addr, Error, ErrorKind, Result, as_handler_error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::Encoding;
use crate::envelope::Envelope;
use crate::error::CallError;
use crate::memory::Route;
use crate::operation::{Finish, Operation, Work, failure, nothing};
use crate::reactor::state::{Outcome, Outgoing, Reply, Target};
use crate::reactor::{Anchor, Anchors, Reactor, context};
use crate::rpc::{APPLICATION_ERROR, OK, Rpc};
use crate::session::PeerInfo;
use crate::status::{PING, STATUS, Status};
use crate::trace::TraceContext;

/// Another engine. It is cheap to clone, and all clones share one link for each core that uses them.
///
/// One from [`EngineHandle::peer`](crate::EngineHandle::peer) connects again when its link has ended, and replays nothing. One
/// from a [`Call`](crate::Call) or a [`PeerEvent`] lasts as long as that link does.
#[derive(Clone, Debug)]
pub struct Peer {
    anchor: Arc<Anchor>,
    target: Target,
    /// If it has an address, and this engine has several cores.
    ways: Option<Arc<Ways>>,
}

type Way = (Arc<Anchor>, Target);

/// Each core's own way to an address, or to this engine itself. It is made on first use.
#[repr(align(128))]
struct Ways {
    anchors: Anchors,
    addr: Option<Addr>,
    made: Box<[OnceLock<Way>]>,
}

fn dial(anchor: &Anchor, addr: Option<&Addr>) -> Result<Way> {
    addr.map_or_else(|| anchor.dial_self(), |addr| anchor.dial(addr, Role::Connect))
}

impl std::fmt::Debug for Ways {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.made.iter().filter_map(OnceLock::get)).finish()
    }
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
        Self { anchor, target, ways: None }
    }

    /// The peer at `addr`, or else this engine itself.
    pub(super) fn dial(anchors: &Anchors, addr: Option<Addr>) -> Result<Self> {
        let here = anchors.here();
        let way = dial(&anchors[here], addr.as_ref())?;
        let ways = (anchors.len() > 1).then(|| {
            let made = |core| if core == here { way.clone().into() } else { OnceLock::new() };
            let made = (0..anchors.len()).map(made).collect();
            Arc::new(Ways { anchors: anchors.clone(), addr, made })
        });
        Ok(Self { ways, ..Self::new(way) })
    }

    /// The way for what this thread starts.
    #[inline]
    fn way(&self) -> (&Arc<Anchor>, Target) {
        let Some(ways) = &self.ways else { return (&self.anchor, self.target) };
        let core = ways.anchors.here();
        let (anchor, target) = ways.made[core].get().unwrap_or_else(|| self.make_way(ways, core));
        (anchor, *target)
    }

    /// A core that cannot have a way of its own shares the first.
    #[cold]
    fn make_way<'a>(&self, ways: &'a Ways, core: usize) -> &'a Way {
        let way = dial(&ways.anchors[core], ways.addr.as_ref());
        ways.made[core].get_or_init(|| way.unwrap_or_else(|_| (self.anchor.clone(), self.target)))
    }

    /// Calls `rpc`. The arguments are encoded now, and the call runs at most once.
    #[inline]
    pub fn call<A, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<R, CallError<E>>
    where
        A: Serialize,
        R: DeserializeOwned,
        E: DeserializeOwned,
    {
        let (anchor, target) = self.way();
        let finish: Finish<R, CallError<E>> = match rpc.encoding() {
            Encoding::Positional => |it, on| decode_reply(Encoding::Positional, it, on),
            Encoding::Named => |it, on| decode_reply(Encoding::Named, it, on),
        };
        Operation::new(anchor, Self::request(target, rpc, args, false), finish)
    }

    /// Calls `rpc` one way: the operation ends once the request has left, and nothing tells whether
    /// the handler ran. It inherits nothing from a call that is being served.
    ///
    /// Once started it is sent even if it is dropped, or the engine is: it then waits for its turn for
    /// as long as its link lasts, unless it was given a timeout. One that is known not to have run is
    /// logged, and counted in [`one_way_calls_lost`](crate::Counters::one_way_calls_lost).
    pub fn notify<A: Serialize, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<()> {
        let (anchor, target) = self.way();
        Operation::new(anchor, Self::request(target, rpc, args, true), nothing)
    }

    /// Makes a round trip, which any engine of any release answers.
    pub fn ping(&self) -> Operation<()> {
        let (anchor, target) = self.way();
        Operation::new(anchor, Self::request(target, PING, &(), false), |outcome, reactor| {
            match outcome {
                // The first release has no handler for it, and says so.
                Outcome::Failed(error) if error.kind() == ErrorKind::UnknownRpc => Ok(()),
                other => nothing(other, reactor),
            }
        })
    }

    /// Asks what it is doing. It answers even if all its places for calls are taken.
    pub fn status(&self) -> Operation<Status, CallError> {
        self.call(STATUS, &())
    }

    /// Who is at the other end, if a link is up now.
    pub fn info(&self) -> Option<Arc<PeerInfo>> {
        let others = self.ways.iter().flat_map(|ways| &ways.made).filter_map(OnceLock::get);
        let mut all = [self.way()].into_iter().chain(others.map(|(anchor, to)| (anchor, *to)));
        all.find_map(|(anchor, target)| anchor.peek().ok()?.state.links().peer(target).cloned())
    }

    #[inline]
    fn request<A: Serialize, R, E>(
        target: Target,
        rpc: Rpc<A, R, E>,
        args: &A,
        one_way: bool,
    ) -> Work {
        let envelope = Envelope { encoding: rpc.encoding(), trace: TraceContext::current() };
        let (name, enveloped, mut payload) =
            (rpc.name(), envelope.is_needed(), envelope.begin(rpc.header()));
        match Offers::collect(|| rpc.encoding().encode(args, &mut payload)) {
            (Ok(()), offers) => {
                Work::Call(Outgoing { target, name, one_way, enveloped, payload, offers })
            }
            (Err(error), _) => Work::Failed(unencodable(name, error)),
        }
    }

    fn route(&self) -> Route {
        let (anchor, target) = self.way();
        Route { anchor: anchor.clone(), target, incarnation: None, parent: context::parent() }
    }
}

#[cold]
fn unencodable(name: &str, error: Error) -> Error {
    let what = format!("call \"{name}\" failed: cannot encode the arguments");
    error.context(what).with_fate(false)
}

#[inline]
fn decode_reply<R: DeserializeOwned, E: DeserializeOwned>(
    encoding: Encoding,
    mut outcome: Outcome,
    reactor: &Reactor,
) -> Result<R, CallError<E>> {
    let Outcome::Reply(reply) = &mut outcome else { return Err(failure(outcome).into()) };
    let decoded = match reply.bytes.split_first() {
        Some((&OK, bytes)) => {
            encoding.decode(bytes).map_err(|cause| undecodable(reply, cause, reactor).into())
        }
        _ => Err(decode_error(encoding, reply, reactor)),
    };
    // That is all that there is to drop.
    reply.bytes.reset();
    std::mem::forget(outcome);
    decoded
}

#[cold]
fn decode_error<E: DeserializeOwned>(
    encoding: Encoding,
    reply: &Reply,
    reactor: &Reactor,
) -> CallError<E> {
    let decoded = match reply.bytes.split_first() {
        Some((&APPLICATION_ERROR, bytes)) => as_handler_error(|| encoding.decode(bytes)),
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
