//! Memory that peers may read or write, and taking it back.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use petasos_bulk::memory::{self, Frozen, Memory, Readable, Writable};
use petasos_bulk::protocol::Permission;
use petasos_bulk::{
    BulkConfig, Handle, Method, RemoteRead, RemoteReadWrite, RemoteWrite, Typed, inline_copy,
};
use petasos_na::{Error, Result};

use crate::operation::{Exposure, Finish, Operation, Work, failure};
use crate::reactor::state::Outcome;
use crate::reactor::{Anchor, Reactor};

/// An exposure and its handle, whatever owns the bytes.
pub(super) struct Exposed {
    exposure: Exposure,
    pub handle: Handle,
    /// What the handles carry inline. They hold it weakly, so it ends with the exposure.
    _copy: Option<Arc<[u8]>>,
}

impl Exposed {
    pub fn new(anchor: &Arc<Anchor>, memory: Box<Memory>, permission: Permission) -> Result<Self> {
        memory.check().map_err(|error| error.context("cannot expose the memory"))?;
        let (settings, kind) = (&anchor.settings, memory.kind());
        let BulkConfig { pull_method, push_method, inline_limit, .. } = settings.config.bulk;
        let data = inline_copy(&memory, inline_limit);
        let (region, key) = anchor.lock()?.state.expose(memory, permission)?;
        let mut handle =
            Handle::new(settings.incarnation, &settings.addr_text, key, kind, permission);
        // An engine that is told to keep to messages lends only when it is asked to.
        let [pulls, pushes] = [pull_method, push_method].map(|it| it != Some(Method::Messages));
        let offered = match permission {
            Permission::Read => pulls,
            Permission::ReadWrite => pulls && pushes,
            Permission::Write | Permission::Atomic => pushes,
        };
        let _copy = handle.accompany(offered, data.as_deref());
        Ok(Self { exposure: Exposure { anchor: anchor.clone(), region }, handle, _copy })
    }

    pub fn reclaim<T>(self, finish: Finish<T, Error>) -> Operation<T> {
        Operation::new(&self.exposure.anchor.clone(), Work::Reclaim(self.exposure), finish)
    }
}

/// Ends an operation that yields the engine's memory by giving its buffer back.
pub(super) fn take_back<B: Send + 'static>(outcome: Outcome, _: &Reactor) -> Result<B> {
    match outcome {
        Outcome::Memory(memory) => memory::take_back(memory),
        other => Err(failure(other)),
    }
}

/// A buffer that peers may pull from. It is frozen: it can be read through `Deref`, but not changed.
///
/// Dropping it shuts peers out, and frees the buffer once nothing can touch it.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedRead<B> {
    exposed: Exposed,
    buffer: Frozen<B>,
}

/// A buffer that peers may push into. It cannot be looked at until it is reclaimed.
///
/// Dropping it shuts peers out, and frees the buffer once nothing can touch it.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedWrite<B> {
    exposed: Exposed,
    buffer: PhantomData<fn(B) -> B>,
}

/// A buffer that peers may pull from and push into. It cannot be looked at until it is reclaimed.
///
/// Dropping it shuts peers out, and frees the buffer once nothing can touch it.
///
/// ```
/// let engine = petasos::Engine::new()?;
/// let (peer, exposed) = (engine.local_peer()?, engine.expose_read_write(vec![1u8, 2, 3])?);
/// let mut bytes = peer.pull(&exposed.handle().reader(), vec![0u8; 3]).wait()?;
/// bytes.reverse();
/// peer.push(bytes, &exposed.handle().writer()).wait()?;
/// assert_eq!(exposed.reclaim().wait()?, [3, 2, 1]);
/// # Ok::<(), petasos::Error>(())
/// ```
#[must_use = "dropping it ends the exposure"]
pub struct ExposedReadWrite<B>(ExposedWrite<B>);

impl<B: Readable> ExposedRead<B> {
    pub(crate) fn new(anchor: &Arc<Anchor>, buffer: B) -> Result<Self> {
        let (memory, buffer) = memory::for_reading(buffer);
        Ok(Self { exposed: Exposed::new(anchor, memory, Permission::Read)?, buffer })
    }

    /// A handle to all of it.
    pub fn handle(&self) -> RemoteRead {
        RemoteRead::from_handle(self.exposed.handle.clone())
    }

    /// Shuts peers out, and returns the buffer once none can touch it.
    ///
    /// This needs nothing from the peer, except on a transport that cannot stop a read that has
    /// begun. If the timeout passes there, the error is `Quarantined`, and the engine keeps the
    /// buffer until it has proof.
    pub fn reclaim(self) -> Operation<B> {
        self.exposed.reclaim(take_back)
    }
}

impl<B: Writable> ExposedWrite<B> {
    pub(crate) fn new(anchor: &Arc<Anchor>, buffer: B) -> Result<Self> {
        let exposed = Exposed::new(anchor, memory::for_writing(buffer), Permission::Write)?;
        Ok(Self { exposed, buffer: PhantomData })
    }

    /// A handle to all of it.
    pub fn handle(&self) -> RemoteWrite {
        RemoteWrite::from_handle(self.exposed.handle.clone())
    }

    /// Shuts peers out, and returns the buffer once none can touch it: no late push can change it.
    ///
    /// A push that had not finished may have left any part of its bytes.
    pub fn reclaim(self) -> Operation<B> {
        self.exposed.reclaim(take_back)
    }
}

impl<B: Writable> ExposedReadWrite<B> {
    pub(crate) fn new(anchor: &Arc<Anchor>, buffer: B) -> Result<Self> {
        let exposed = Exposed::new(anchor, memory::for_writing(buffer), Permission::ReadWrite)?;
        Ok(Self(ExposedWrite { exposed, buffer: PhantomData }))
    }

    /// A handle to all of it.
    pub fn handle(&self) -> RemoteReadWrite {
        RemoteReadWrite::from_handle(self.0.exposed.handle.clone())
    }

    /// As [`ExposedRead::reclaim`] for pulls, and [`ExposedWrite::reclaim`] for pushes.
    pub fn reclaim(self) -> Operation<B> {
        self.0.reclaim()
    }
}

impl<B: Readable> Deref for ExposedRead<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

impl<B> fmt::Debug for ExposedRead<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedRead").field(&self.exposed.handle).finish()
    }
}

impl<B> fmt::Debug for ExposedReadWrite<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedReadWrite").field(&self.0.exposed.handle).finish()
    }
}

impl<B> fmt::Debug for ExposedWrite<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedWrite").field(&self.exposed.handle).finish()
    }
}
