//! An engine's methods for its own memory.

use crate::{
    EngineHandle, ExposedAtomics, ExposedRead, ExposedWrite, Pool, Readable, RemoteRead,
    RemoteWrite, Result, Word, Writable,
};

impl EngineHandle {
    /// Makes a pool of `count` buffers of `size` bytes.
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        self.0.bulk.pool(count, size)
    }

    /// Lets whoever gets a handle pull from `buffer`, until it is reclaimed or dropped.
    pub fn expose_read<B: Readable>(&self, buffer: B) -> Result<ExposedRead<B>> {
        self.0.bulk.expose_read(buffer)
    }

    /// Lets whoever gets a handle push into `buffer`, until it is reclaimed or dropped.
    pub fn expose_write<B: Writable>(&self, buffer: B) -> Result<ExposedWrite<B>> {
        self.0.bulk.expose_write(buffer)
    }

    /// Lets whoever gets a handle apply atomics to words with these initial values.
    pub fn expose_atomics<W: Word>(
        &self,
        initial: impl IntoIterator<Item = W>,
    ) -> Result<ExposedAtomics<W>> {
        self.0.bulk.expose_atomics(initial)
    }

    /// Exposes borrowed bytes for reading while `body` runs.
    ///
    /// However `body` ends, a panic included, this blocks until no peer can touch the bytes. So it
    /// cannot be used in an async handler.
    pub fn with_exposed<R>(&self, bytes: &[u8], body: impl FnOnce(RemoteRead) -> R) -> Result<R> {
        self.0.bulk.with_exposed(bytes, body)
    }

    /// Exposes borrowed bytes for writing while `body` runs, as [`with_exposed`](Self::with_exposed)
    /// does for reading.
    pub fn with_exposed_mut<R>(
        &self,
        bytes: &mut [u8],
        body: impl FnOnce(RemoteWrite) -> R,
    ) -> Result<R> {
        self.0.bulk.with_exposed_mut(bytes, body)
    }
}
