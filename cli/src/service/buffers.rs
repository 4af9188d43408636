//! The server's memory, which is bounded whatever clients ask for.

use std::sync::OnceLock;

use petasos::{EngineHandle, Pool, PoolBuf, Result};

/// The size and the number of each pool's buffers: 404 MiB in all.
const CLASSES: [(usize, usize); 5] =
    [(4 << 10, 1024), (64 << 10, 256), (1 << 20, 64), (4 << 20, 16), (16 << 20, 16)];
/// The class that anything larger is streamed through.
const STREAMS: usize = 2;

/// A pool for each class of sizes, made on first use: a fabric pins all of a pool.
#[derive(Default)]
pub struct Buffers([OnceLock<Pool>; CLASSES.len()]);

impl Buffers {
    /// A buffer of `len` bytes, as soon as one is free, or `None` if that much must be streamed.
    pub async fn whole(&self, engine: &EngineHandle, len: u64) -> Result<Option<PoolBuf>> {
        let Some(class) = CLASSES.iter().position(|(size, _)| len <= *size as u64) else {
            return Ok(None);
        };
        let pool = self.pool(engine, class)?;
        let mut buffer = match pool.try_get() {
            Some(buffer) => buffer,
            None => pool.get().await?,
        };
        buffer.set_len(len as usize);
        Ok(Some(buffer))
    }

    pub fn for_streams(&self, engine: &EngineHandle) -> Result<&Pool> {
        self.pool(engine, STREAMS)
    }

    fn pool(&self, engine: &EngineHandle, class: usize) -> Result<&Pool> {
        if let Some(pool) = self.0[class].get() {
            return Ok(pool);
        }
        let (size, count) = CLASSES[class];
        let pool = engine.pool(count, size)?;
        Ok(self.0[class].get_or_init(|| pool))
    }
}
