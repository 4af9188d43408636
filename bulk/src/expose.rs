//! Owned memory that peers may read or write, and taking it back.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use petasos_na::engine::{Exposure, Finish, Memory, Permission, Work};
use petasos_na::{Error, Operation, Result};

use crate::Bulk;
use crate::buffer::{Readable, Writable};
use crate::handle::{Handle, RemoteRead, RemoteWrite};
use crate::held::{Held, Lent};
use crate::inline::Inline;
use crate::plan::MemoryKind;

/// An exposure and its handle, whatever owns the bytes.
pub(crate) struct Exposed {
    exposure: Exposure,
    pub handle: Handle,
    /// What the handles carry inline. They hold it weakly, so it ends with the exposure.
    _copy: Option<Arc<[u8]>>,
}

impl Exposed {
    pub fn new(
        bulk: &Bulk,
        memory: Memory,
        kind: MemoryKind,
        permission: Permission,
    ) -> Result<Self> {
        let len = memory.len();
        let small = permission == Permission::Read && (1..=bulk.config.inline_limit).contains(&len);
        let copy = small.then(|| memory.copy()).flatten();
        let exposure = Exposure::new(&bulk.node, memory, permission)?;
        let mut handle = Handle::new(bulk, &exposure, len, kind);
        handle.inline =
            copy.as_ref().map_or(Inline::None, |copy| Inline::Offered(Arc::downgrade(copy)));
        Ok(Self { exposure, handle, _copy: copy })
    }

    pub fn reclaim<T>(self, finish: Finish<T, Error>) -> Operation<T> {
        self.exposure.node().clone().operation(Work::Reclaim(self.exposure), finish)
    }
}

/// A buffer that peers may pull from. It is frozen: it can be read through `Deref`, but not changed.
///
/// Dropping it shuts peers out, and frees the buffer once nothing can touch it.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedRead<B> {
    exposed: Exposed,
    held: Held<B>,
}

/// A buffer that peers may push into. It cannot be looked at until it is reclaimed.
///
/// Dropping it shuts peers out, and frees the buffer once nothing can touch it.
#[must_use = "dropping it ends the exposure"]
pub struct ExposedWrite<B> {
    exposed: Exposed,
    held: Held<B>,
}

impl Bulk {
    /// Exposes `buffer` for reading.
    pub fn expose_read<B: Readable>(&self, buffer: B) -> Result<ExposedRead<B>> {
        let Lent { held, memory, kind } = Lent::for_reading(buffer);
        Ok(ExposedRead { exposed: Exposed::new(self, memory, kind, Permission::Read)?, held })
    }

    /// Exposes `buffer` for writing.
    pub fn expose_write<B: Writable>(&self, buffer: B) -> Result<ExposedWrite<B>> {
        let Lent { held, memory, kind } = Lent::for_writing(buffer);
        Ok(ExposedWrite { exposed: Exposed::new(self, memory, kind, Permission::Write)?, held })
    }
}

impl<B: Readable> ExposedRead<B> {
    /// A handle to all of it.
    pub fn handle(&self) -> RemoteRead {
        RemoteRead(self.exposed.handle.clone())
    }

    /// Shuts peers out, and returns the buffer once none can touch it.
    ///
    /// This needs nothing from the peer, except on a transport that cannot stop a read that has
    /// begun. If the timeout passes there, the error is `Quarantined`, and the engine keeps the
    /// buffer until it has proof.
    pub fn reclaim(self) -> Operation<B> {
        self.exposed.reclaim(self.held.finish())
    }
}

impl<B: Writable> ExposedWrite<B> {
    /// A handle to all of it.
    pub fn handle(&self) -> RemoteWrite {
        RemoteWrite(self.exposed.handle.clone())
    }

    /// Shuts peers out, and returns the buffer once none can touch it: no late push can change it.
    ///
    /// A push that had not finished may have left any part of its bytes.
    pub fn reclaim(self) -> Operation<B> {
        self.exposed.reclaim(self.held.finish())
    }
}

impl<B: Readable> Deref for ExposedRead<B> {
    type Target = B;

    fn deref(&self) -> &B {
        // SAFETY: `expose_read` is the only maker of this type, and lends for reading.
        unsafe { self.held.get() }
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
