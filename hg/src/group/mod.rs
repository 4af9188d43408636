//! Groups of servers: the member for a key, calls to all, and broadcasts along a tree.

mod broadcast;
mod hash;
mod memo;
mod relay;
mod tree;
mod view;

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use petasos_na::{Addr, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::broadcast::{Broadcast, Reduced};
use self::relay::Relay;
use self::view::{Members, View};
use crate::engine::{EngineHandle, Peer, Source};
use crate::error::CallError;
use crate::operation::Operation;
use crate::rpc::Rpc;
use crate::trace::TraceContext;
use crate::{addr_file, message, steps};

/// An ordered, fixed list of servers. A member's place in it is its *rank*.
///
/// Clients and members each build their own, from the same folder or list. It is cheap to clone.
///
/// ```
/// use petasos::{Engine, Group, Rpc};
///
/// const RANK: Rpc<(), usize> = Rpc::new("example.rank");
/// let folder = tempfile::tempdir()?;
/// let start = |rank| {
///     let engine = Engine::builder().listen("tcp://").build()?;
///     engine.register(RANK, async move |_, ()| Ok(rank))?;
///     Group::from_folder(&engine, &folder, 3)?.join(rank)?;
///     Ok(engine)
/// };
/// let _members = (0..3).map(start).collect::<petasos::Result<Vec<_>>>()?;
///
/// let client = Engine::new()?;
/// let group = Group::from_folder(&client, &folder, 3)?;
/// assert_eq!(group.call_all(RANK, &()).wait()?, [Ok(0), Ok(1), Ok(2)]);
/// assert_eq!(group.member_for("key")?.call(RANK, &()).wait()?, group.rank_for("key"));
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    view: View,
    relay: Arc<Relay>,
}

impl Group {
    /// The group whose addresses are in the files `0.addr`, `1.addr` and so on of `folder`.
    ///
    /// Nothing is read yet. Each member is a peer [from its file](EngineHandle::peer_from_file).
    pub fn from_folder(
        engine: &EngineHandle,
        folder: impl AsRef<Path>,
        size: usize,
    ) -> Result<Self> {
        Self::new(engine, Members::Folder(std::path::absolute(folder)?), size)
    }

    /// The group of these members. Each is an address, or `@FILE` for an address file.
    pub fn from_list(
        engine: &EngineHandle,
        members: impl IntoIterator<Item = impl Display>,
    ) -> Result<Self> {
        let source = |member: String| match member.trim().strip_prefix('@') {
            Some(path) => Source::file(path.as_ref()),
            None => match member.parse::<Addr>()? {
                addr if addr.is_empty() => Err(Error::new(ErrorKind::InvalidInput, "it is blank")),
                addr => Ok(Source::Addr(addr)),
            },
        };
        let list = members.into_iter().enumerate().map(|(rank, member)| {
            let about = |error: Error| error.context(format_args!("member {rank} of the group"));
            source(member.to_string()).map_err(about)
        });
        let list = list.collect::<Result<Vec<_>>>()?;
        let size = list.len();
        Self::new(engine, Members::List(list), size)
    }

    fn new(engine: &EngineHandle, members: Members, size: usize) -> Result<Self> {
        Ok(Self { view: View::new(engine, members, size)?, relay: Arc::default() })
    }

    /// The same members under another id than 0, for an engine that joins several groups. Clients and
    /// members must agree on it. It relays nothing yet.
    #[must_use]
    pub fn with_id(&self, id: u16) -> Self {
        Self { view: View { id, ..self.view.clone() }, relay: Arc::default() }
    }

    /// The same group, whose calls and broadcasts wait for members as a [retrying](Peer::retrying)
    /// peer does.
    #[must_use]
    pub fn retrying(&self) -> Self {
        Self { view: View { retries: true, ..self.view.clone() }, ..self.clone() }
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.view.size() as usize
    }

    /// The member of this rank.
    pub fn member(&self, rank: usize) -> Result<Peer> {
        let peer = self.view.peer(self.view.check(rank)?)?;
        Ok(if self.view.retries { peer.retrying() } else { peer })
    }

    /// The rank that `key` belongs to. That depends only on the key and the size, and is the same in
    /// every release. With one member more, only the keys that go to the new one move.
    pub fn rank_for(&self, key: impl AsRef<[u8]>) -> usize {
        hash::rank(key.as_ref(), self.view.size()) as usize
    }

    /// The member of [that rank](Self::rank_for).
    pub fn member_for(&self, key: impl AsRef<[u8]>) -> Result<Peer> {
        self.member(self.rank_for(key))
    }

    /// Waits until each member has answered. If time runs out, the error names those that have not.
    pub fn ready(&self) -> Operation<()> {
        let view = self.view.clone();
        steps::operation(view.engine().clone().anchor(), async move |scope| {
            let ping =
                |rank| Ok::<_, Error>(view.peer(rank)?.retrying().ping().within(&scope).start());
            let (pings, mut missing) = ((0..view.size()).map(ping).collect::<Vec<_>>(), Vec::new());
            for (rank, ping) in pings.into_iter().enumerate() {
                let answer = async { ping?.await };
                missing.extend(answer.await.err().map(|error| (rank, error)));
            }
            move || match missing.first() {
                None => Ok(()),
                Some((_, error)) => Err(error.clone().context(view::name_all(&missing))),
            }
        })
    }

    /// Calls `rpc` on every member, directly, and yields each one's own result, by rank.
    pub fn call_all<A, R, E>(
        &self,
        rpc: Rpc<A, R, E>,
        args: &A,
    ) -> Operation<Vec<Result<R, CallError<E>>>>
    where
        A: Serialize,
        R: DeserializeOwned + Send + 'static,
        E: DeserializeOwned + Send + 'static,
    {
        let calls: Vec<_> =
            (0..self.size()).map(|it| Ok(self.member(it)?.call(rpc, args))).collect();
        steps::operation(self.view.engine().anchor(), async move |scope| {
            let start = |call: Result<Operation<_, _>>| call.map(|it| it.within(&scope).start());
            let mut results = Vec::new();
            for call in calls.into_iter().map(start).collect::<Vec<_>>() {
                results.push(async { call?.await }.await);
            }
            || Ok(results)
        })
    }

    /// Calls the RPC of `broadcast` on every member, along a tree, and yields the reduced replies.
    ///
    /// The members must [`relay`](Self::relay) it. One that fails is named in the result, and costs
    /// only its own answer. To pull from a handle in `args` they need
    /// [`follow_handles`](crate::BulkConfig::follow_handles), and this engine must listen.
    pub fn broadcast<A, R, E>(
        &self,
        broadcast: Broadcast<A, R, E>,
        args: &A,
    ) -> Operation<Reduced<R, E>>
    where
        A: Serialize,
        R: Serialize + DeserializeOwned + 'static,
        E: DeserializeOwned + 'static,
    {
        let (view, args) = (self.view.clone(), message::arguments(broadcast.rpc(), args));
        let (broadcast, trace) = (broadcast.without_arguments(), TraceContext::current());
        steps::operation(self.view.engine().anchor(), async move |scope| {
            let answer =
                async { tree::from_root(&view, &broadcast, args?, scope, trace).await }.await;
            let what = format!("broadcast \"{}\" failed", broadcast.rpc().name());
            move || answer.and_then(|it| broadcast.decode(it)).map_err(|error| error.context(what))
        })
    }

    /// Has this member take part in `broadcast`: run its own handler of that RPC, pass the request
    /// on, and reduce the replies.
    pub fn relay<A, R, E>(&self, broadcast: Broadcast<A, R, E>) -> Result<()>
    where
        R: Serialize + DeserializeOwned + 'static,
        E: DeserializeOwned + 'static,
    {
        self.view.engine().anchor().check_process()?;
        self.relay.add(Arc::new(broadcast.without_arguments()))
    }

    /// Makes this engine the member of `rank`, and writes that member's address file, if it has one.
    /// A missing folder is made. Do it last, so that no call finds a handler missing.
    pub fn join(&self, rank: usize) -> Result<()> {
        let (rank, engine) = (self.view.check(rank)?, self.view.engine());
        if engine.addr().is_empty() {
            let text = "cannot join a group: the engine does not listen";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if let Members::Folder(folder) = &self.view.shared.members {
            std::fs::create_dir_all(folder)
                .map_err(|error| addr_file::about(folder, error.into()))?;
        }
        self.relay.serve(&self.view, rank)?;
        match self.view.source(rank) {
            Source::File(path) => {
                addr_file::write(path, engine.addr()).inspect_err(|_| relay::stop(&self.view))
            }
            Source::Addr(_) => Ok(()),
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, size) = (self.view.id, self.size());
        f.debug_struct("Group").field("id", &id).field("size", &size).finish_non_exhaustive()
    }
}
