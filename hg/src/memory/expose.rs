//! Memory that peers may read or write, and taking it back.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::memory::{self, Borrowed, Frozen, Memory, Readable, Writable};
use petasos_bulk::protocol::Permission;
use petasos_bulk::{BulkConfig, Handle, Method, RemoteRead, RemoteWrite, Typed, inline_copy};
use petasos_na::{Error, Result};

use crate::operation::{Exposure, Finish, Operation, Work, failure, nothing};
use crate::reactor::state::Outcome;
use crate::reactor::{Anchor, Reactor, wait};

/// An exposure and its handle, whatever owns the bytes.
pub(super) struct Exposed {
    exposure: Exposure,
    pub handle: Handle,
    /// What the handles carry inline. They hold it weakly, so it ends with the exposure.
    _copy: Option<Arc<[u8]>>,
}

impl Exposed {
    pub fn new(anchor: &Arc<Anchor>, memory: Box<Memory>, permission: Permission) -> Result<Self> {
        let (settings, kind) = (&anchor.settings, memory.kind());
        let BulkConfig { pull_method, push_method, inline_limit, .. } = settings.config.bulk;
        let data = inline_copy(&memory, inline_limit);
        let (region, key) = anchor.lock()?.state.expose(memory, permission)?;
        let mut handle =
            Handle::new(settings.incarnation, &settings.addr_text, key, kind, permission);
        // An engine that is told to keep to messages lends only when it is asked to.
        let method = if permission == Permission::Read { pull_method } else { push_method };
        let _copy = handle.accompany(method != Some(Method::Messages), data.as_deref());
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

/// Exposes borrowed bytes while `body` runs. However that ends, they are reclaimed.
pub(crate) fn with_exposed<H: Typed, R>(
    anchor: &Arc<Anchor>,
    bytes: Borrowed<'_>,
    body: impl FnOnce(H) -> R,
) -> Result<R> {
    /// Reclaims when it is dropped, which only unwinding does.
    struct Scope(Option<Exposed>);
    impl Scope {
        /// Borrowed memory is only lent where the engine can force the grant to end, so this ends.
        fn end(&mut self) -> Result<()> {
            self.0.take().map_or(Ok(()), |it| it.reclaim(nothing).timeout(Duration::MAX).wait())
        }
    }
    impl Drop for Scope {
        fn drop(&mut self) {
            let _ = self.end();
        }
    }

    wait::check_may_block()?;
    let permission =
        if let Borrowed::Shared(_) = bytes { Permission::Read } else { Permission::Write };
    memory::scope(bytes, |memory| {
        let exposed = Exposed::new(anchor, memory, permission)?;
        let (handle, mut scope) = (H::from_handle(exposed.handle.clone()), Scope(Some(exposed)));
        let result = body(handle);
        scope.end().map(|()| result)
    })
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

impl<B> fmt::Debug for ExposedWrite<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedWrite").field(&self.exposed.handle).finish()
    }
}
