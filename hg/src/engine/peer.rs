//! Another engine, and calls to it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use petasos_bulk::Offers;
use petasos_na::provider::{ErrorExt, Role};
use petasos_na::{Addr, Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::locator::{Locator, Source};
use super::reply::decoder;
use super::{EngineHandle, retry};
use crate::bytes::Bytes;
use crate::codec::Encoding;
use crate::envelope::Envelope;
use crate::error::CallError;
use crate::memory::Route;
use crate::operation::{Finish, Operation, Work, failure, nothing};
use crate::reactor::state::{Outcome, Outgoing, Target};
use crate::reactor::{Anchor, Anchors, context};
use crate::rpc::Rpc;
use crate::session::PeerInfo;
use crate::session::mercury::Lead;
use crate::status::{PING, STATUS, Status};
use crate::steps;

/// Another engine. It is cheap to clone, and all clones share one link for each core that uses them.
///
/// One from [`EngineHandle::peer`](crate::EngineHandle::peer) connects again when its link has ended, and replays nothing. One
/// from a [`Call`](crate::Call) or a [`PeerEvent`] lasts as long as that link does.
///
/// ```
/// # let server = petasos::Engine::builder().listen("tcp://").build()?;
/// let client = petasos::Engine::new()?;
/// let peer = client.peer(server.addr())?;
/// assert!(peer.info().is_none()); // Nothing is connected yet.
/// peer.ping().wait()?;
/// assert!(peer.info().is_some());
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Peer {
    anchor: Arc<Anchor>,
    target: Target,
    /// If it has an address, and this engine has several cores.
    ways: Option<Arc<Ways>>,
    /// If its address has to be found. The fields above then lead to this engine itself.
    pub(super) locator: Option<Arc<Locator>>,
    pub(super) retries: bool,
    /// Whether it speaks Mercury's protocol.
    is_mercury: bool,
    /// Each peer that a program gets has it.
    pub(crate) engine: Option<EngineHandle>,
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
        let (is_mercury, (ways, locator, engine)) = (anchor.leads_to_mercury(), Default::default());
        Self { anchor, target, ways, locator, retries: false, is_mercury, engine }
    }

    /// The peer at the other end of a link of this reactor.
    pub(super) fn linked(anchor: Arc<Anchor>, info: &PeerInfo) -> Self {
        Self { is_mercury: info.is_mercury(), ..Self::new((anchor, Target::Link(info.link))) }
    }

    pub(super) fn of(self, engine: &EngineHandle) -> Self {
        Self { engine: Some(engine.clone()), ..self }
    }

    /// The peer at the address that `source` gives, once a call needs that.
    pub(crate) fn locating(engine: &EngineHandle, source: Source) -> Result<Self> {
        Ok(Self { locator: Some(Arc::new(Locator::new(source))), ..engine.local_peer()? })
    }

    /// Makes each core's way now, so that none has to look a name up later.
    pub(super) fn on_every_core(self) -> Self {
        if let Some(ways) = &self.ways {
            let missing = (0..ways.made.len()).filter(|core| ways.made[*core].get().is_none());
            missing.for_each(|core| _ = self.make_way(ways, core));
        }
        self
    }

    /// The same peer, whose calls wait for their server, and try again until their deadline.
    ///
    /// A call is repeated only if it did not run, or its RPC is [idempotent](Rpc::idempotent); and only
    /// after a failure that may pass, such as a lost link. The pauses grow from 10 ms to 1 s, with
    /// jitter. One-way calls and transfers are not repeated.
    ///
    /// ```
    /// # use petasos::{Rpc, Sim};
    /// const GET: Rpc<(), u32> = Rpc::new("example.get");
    /// # let sim = Sim::new(1);
    /// # let client = sim.engine().build()?;
    /// let reply = client.peer("sim://late")?.retrying().call(GET, &()).start();
    /// sim.sleep(std::time::Duration::from_secs(5))?;
    /// let server = sim.engine().listen("sim://late");
    /// let _server = server.build_with(|engine| engine.register(GET, async |_, ()| Ok(7)))?;
    /// assert_eq!(reply.wait()?, 7);
    /// # Ok::<(), petasos::Error>(())
    /// ```
    #[must_use]
    pub fn retrying(&self) -> Self {
        Self { retries: true, ..self.clone() }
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
        if self.is_indirect() | Envelope::of(rpc).is_needed() {
            return self.any_call(rpc, args);
        }
        let (anchor, target) = self.way();
        let add_arguments = |payload: &mut _| Encoding::Positional.encode(args, payload);
        let work = Self::request_with(target, rpc, Envelope::NONE, false, add_arguments);
        Operation::new(anchor, work, decoder(Encoding::Positional))
    }

    /// The same with more steps, for a call that may have an envelope, or have to find its server.
    #[inline(never)]
    fn any_call<A, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<R, CallError<E>>
    where
        A: Serialize,
        R: DeserializeOwned,
        E: DeserializeOwned,
    {
        let finish = decoder(if self.is_mercury { rpc.alias().encoding } else { rpc.encoding() });
        self.indirectly(self.request(self.target, rpc, args, false), rpc.is_idempotent(), finish)
    }

    /// Calls `rpc` one way: the operation ends once the request has left, and nothing tells whether
    /// the handler ran. It inherits nothing from a call that is being served.
    ///
    /// Once started it is sent even if it is dropped, or the engine is: it then waits for its turn for
    /// as long as its link lasts, unless it was given a timeout. One that is known not to have run is
    /// logged, and counted in [`one_way_calls_lost`](crate::Counters::one_way_calls_lost).
    pub fn notify<A: Serialize, R, E>(&self, rpc: Rpc<A, R, E>, args: &A) -> Operation<()> {
        let (anchor, target) = self.way();
        let work = self.request(target, rpc, args, true);
        if self.locator.is_some() {
            return self.indirectly(work, false, nothing);
        }
        Operation::new(anchor, work, nothing)
    }

    /// Calls `rpc` with arguments that are already encoded, and yields the bytes of its reply.
    pub(crate) fn forward(&self, rpc: Rpc<(), ()>, args: &[u8]) -> Operation<Bytes> {
        let work = Self::request_with(self.target, rpc, Envelope::of(rpc), false, |payload| {
            payload.append(args)
        });
        self.indirectly(work, false, |outcome, _| match outcome {
            Outcome::Reply(reply) => Ok(reply.bytes[..].into()),
            other => Err(failure(other)),
        })
    }

    #[inline]
    fn is_indirect(&self) -> bool {
        self.retries | self.is_mercury | self.locator.is_some()
    }

    /// The operation for a call that may have to find its server, or to try again.
    #[inline(never)]
    fn indirectly<T, E: From<Error>>(
        &self,
        work: Work<T, E>,
        idempotent: bool,
        finish: Finish<T, E>,
    ) -> Operation<T, E> {
        let Work::Call(call) = work else { return Operation::new(self.way().0, work, finish) };
        let one_way = call.one_way;
        if (one_way || !self.retries) && self.anchor.check_process().is_ok() {
            match self.locator.as_ref().map(|locator| locator.at_hand()) {
                None => return self.once(call, finish),
                Some(Some(found)) => return found.once(call, finish),
                Some(None) => {}
            }
        }
        let peer = self.clone();
        let pursue = move |scope| retry::pursue(peer, call, idempotent, scope);
        let operation = steps::operation_with(self.way().0, finish, one_way, pursue);
        if one_way { operation.detach() } else { operation }
    }

    /// Sends `call` this thread's way, whatever its target was.
    pub(super) fn once<T, E>(&self, call: Outgoing, finish: Finish<T, E>) -> Operation<T, E> {
        let (anchor, target) = self.way();
        Operation::new(anchor, Work::Call(Outgoing { target, ..call }), finish)
    }

    pub(super) fn can_reconnect(&self) -> bool {
        matches!(self.target, Target::Dial(_))
    }

    /// How long to wait before the next attempt, which is at most `pause` unless others wait too.
    pub(super) fn back_off(&self, pause: Duration) -> Duration {
        let found = self.found();
        let (anchor, target) = found.as_ref().unwrap_or(self).way();
        anchor.peek().map_or(pause, |mut it| it.state.links().back_off(target, pause, anchor.now()))
    }

    /// Fails the calls that wait for a link to an address which is out of date.
    pub(super) fn stop_connecting(&self) {
        for (anchor, target) in self.all_ways() {
            let _ = anchor.lock().map(|mut locked| locked.state.links().stop_connecting(target));
        }
    }

    /// The peer at the address that was last found, if it has to be found.
    fn found(&self) -> Option<Self> {
        self.locator.as_ref().filter(|_| self.anchor.check_process().is_ok())?.last()
    }

    fn all_ways(&self) -> impl Iterator<Item = (&Arc<Anchor>, Target)> {
        let others = self.ways.iter().flat_map(|ways| &ways.made).filter_map(OnceLock::get);
        [self.way()].into_iter().chain(others.map(|(anchor, to)| (anchor, *to)))
    }

    /// Makes a round trip, which any engine of any release answers.
    pub fn ping(&self) -> Operation<()> {
        self.indirectly(self.request(self.target, PING, &(), false), true, |outcome, reactor| {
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
        if self.locator.is_some() {
            return self.found()?.info();
        }
        let mut all = self.all_ways();
        all.find_map(|(anchor, target)| anchor.peek().ok()?.state.links().peer(target).cloned())
    }

    #[inline]
    fn request<A: Serialize, R, E, T, F>(
        &self,
        target: Target,
        rpc: Rpc<A, R, E>,
        args: &A,
        one_way: bool,
    ) -> Work<T, F> {
        Self::request_with(target, rpc, Envelope::of(rpc), one_way, |payload| {
            if !self.is_mercury {
                return rpc.encoding().encode(args, payload);
            }
            let alias = rpc.alias();
            *payload = Lead::of(alias);
            alias.encoding.encode(args, payload)
        })
    }

    #[inline]
    fn request_with<A, R, E, T, F>(
        target: Target,
        rpc: Rpc<A, R, E>,
        envelope: Envelope,
        one_way: bool,
        add_arguments: impl FnOnce(&mut Payload) -> Result<()>,
    ) -> Work<T, F> {
        let (name, enveloped, mut payload) =
            (rpc.name(), envelope.is_needed(), envelope.begin(rpc.header()));
        match Offers::collect(|| add_arguments(&mut payload)) {
            (Ok(()), offers) => {
                Work::Call(Outgoing { target, name, one_way, enveloped, payload, offers })
            }
            (Err(error), _) => Work::Failed(unencodable(name, error)),
        }
    }

    fn route(&self) -> Route {
        let found = self.found();
        let (anchor, target) = found.as_ref().unwrap_or(self).way();
        Route {
            anchor: anchor.clone(),
            target: (found.is_some() || self.locator.is_none()).then_some(target),
            incarnation: None,
            parent: context::parent(),
            takes_carried: false,
        }
    }
}

#[cold]
fn unencodable(name: &str, error: Error) -> Error {
    let what = format!("call \"{name}\" failed: cannot encode the arguments");
    error.context(what).with_fate(false)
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
