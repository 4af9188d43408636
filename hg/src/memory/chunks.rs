//! Streaming a handle of any size through a pool, a window of chunks at a time.

use std::collections::VecDeque;
use std::fmt;
use std::future::Future;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use petasos_bulk::{Need, PoolBuf, RemoteRead, RemoteWrite};
use petasos_na::{Error, Result};

use super::{Pool, Route, Transfer};
use crate::operation::Pending;
use crate::reactor::{Anchor, wait};

const DEFAULT_WINDOW: usize = 4;

/// One buffer's worth of a transfer in chunks. Dropping it returns the buffer to its pool.
#[derive(Debug)]
pub struct Chunk {
    offset: u64,
    buffer: PoolBuf,
    /// Its stream counts these.
    _token: Arc<()>,
}

impl Chunk {
    /// Where its bytes begin in the handle.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Chunk {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// The next step of a transfer in chunks, to `.await` or to [`wait`](Self::wait) for. Dropping it loses nothing.
#[must_use = "a stream does nothing until .await or .wait()"]
pub struct NextChunk<'a, T> {
    anchor: Arc<Anchor>,
    step: Pin<Box<dyn Future<Output = Result<Option<T>>> + Send + 'a>>,
}

impl<T> NextChunk<'_, T> {
    /// Blocks this thread until the step is done, as `Operation::wait` does.
    pub fn wait(mut self) -> Result<Option<T>> {
        wait::block_on(self.anchor.driven(), self.step.as_mut())?
    }
}

impl<T> Future for NextChunk<'_, T> {
    type Output = Result<Option<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.step.as_mut().poll(context)
    }
}

impl<T> fmt::Debug for NextChunk<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NextChunk").finish_non_exhaustive()
    }
}

/// What both directions share. A stream waits for the pool only while it has no buffer in flight,
/// and leaves a quarter of the pool to others when it takes more.
#[derive(Debug)]
struct Window {
    route: Route,
    pool: Pool,
    size: usize,
    /// Where the next chunk begins, and where the last ends.
    offset: u64,
    end: u64,
    flying: VecDeque<Pending<Chunk>>,
    /// A stream that failed has a gap, and must never seem to end well.
    failure: Option<Error>,
    /// Each of its chunks has a clone.
    token: Arc<()>,
}

impl Window {
    fn new(route: Route, pool: &Pool, end: u64) -> Self {
        let (pool, flying) = (pool.clone(), VecDeque::new());
        Self {
            route,
            pool,
            size: DEFAULT_WINDOW,
            offset: 0,
            end,
            flying,
            failure: None,
            token: Arc::new(()),
        }
    }

    /// The next chunk with its buffer, unless the stream is at its end or must first land one.
    async fn take(&mut self) -> Result<Option<Chunk>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.offset == self.end || self.flying.len() >= self.size {
            return Ok(None);
        }
        let (parent, holder) = (self.route.parent, Some(this_thread()));
        let reserve = if self.flying.is_empty() { 0 } else { self.pool.count() / 4 };
        let mut buffer = match self.pool.try_take(parent, holder, reserve) {
            Some(buffer) => buffer,
            None if self.flying.is_empty() => {
                let first = Arc::strong_count(&self.token) == 1;
                let need = if first { Need::FirstChunk } else { Need::FurtherChunk };
                self.pool.wait_for(need, holder).adopt(parent).await?
            }
            None => return Ok(None),
        };
        buffer.set_len(usize::try_from(self.end - self.offset).unwrap_or(usize::MAX));
        let offset = self.offset;
        self.offset += buffer.len() as u64;
        Ok(Some(Chunk { offset, buffer, _token: self.token.clone() }))
    }

    /// The oldest chunk in flight, once it has arrived.
    async fn land(&mut self) -> Result<Option<Chunk>> {
        let Some(oldest) = self.flying.front_mut() else { return Ok(None) };
        let result = oldest.await;
        self.flying.pop_front();
        result.map(Some).inspect_err(|error| {
            self.failure = Some(error.clone());
            self.flying.clear();
        })
    }
}

/// Who holds the chunks of streams that belong to no call. No call has so high a number.
fn this_thread() -> u64 {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr() as u64 | 1 << 63)
}

fn range_of(chunk: &Chunk) -> [(std::ops::Range<u64>, u64); 1] {
    [(chunk.offset..chunk.offset + chunk.len() as u64, 0)]
}

/// Pulls a handle chunk by chunk, in order, with the next few already on their way.
#[derive(Debug)]
pub struct PullChunks {
    from: RemoteRead,
    window: Window,
}

/// Pushes into a handle chunk by chunk, while the next is being filled.
#[derive(Debug)]
pub struct PushChunks {
    into: RemoteWrite,
    window: Window,
    filling: Option<Chunk>,
}

impl PullChunks {
    pub(crate) fn new(route: Route, from: &RemoteRead, pool: &Pool) -> Self {
        Self { from: from.clone(), window: Window::new(route, pool, from.len()) }
    }

    /// Sets how many chunks may be in flight: 4 by default, and at least 1.
    #[must_use]
    pub fn window(mut self, chunks: usize) -> Self {
        self.window.size = chunks.max(1);
        self
    }

    /// The next chunk, or `None` after the last. If the pool is empty it waits for a buffer.
    #[expect(clippy::should_implement_trait, reason = "the step may wait")]
    pub fn next(&mut self) -> NextChunk<'_, Chunk> {
        let Self { from, window } = self;
        let anchor = window.route.anchor.clone();
        let step = async {
            while let Some(chunk) = window.take().await? {
                let range = range_of(&chunk);
                window.flying.push_back(
                    Transfer::pull(window.route.clone(), from, chunk).ranges(range).start(),
                );
            }
            window.land().await
        };
        NextChunk { anchor, step: Box::pin(step) }
    }
}

impl PushChunks {
    pub(crate) fn new(route: Route, into: &RemoteWrite, pool: &Pool) -> Self {
        Self { into: into.clone(), window: Window::new(route, pool, into.len()), filling: None }
    }

    /// Sets how many chunks may be in flight: 4 by default, and at least 1.
    #[must_use]
    pub fn window(mut self, chunks: usize) -> Self {
        self.window.size = chunks.max(1);
        self
    }

    /// Sends the chunk that the last call lent, and lends the next. Fill all of it: it holds what
    /// the buffer's last user left. `None` means that every byte has reached the peer's memory.
    #[expect(clippy::should_implement_trait, reason = "the step may wait")]
    pub fn next(&mut self) -> NextChunk<'_, &mut Chunk> {
        let Self { into, window, filling } = self;
        let anchor = window.route.anchor.clone();
        let step = async move {
            if let Some(chunk) = filling.take() {
                let range = range_of(&chunk);
                window.flying.push_back(
                    Transfer::push(window.route.clone(), chunk, into).ranges(range).start(),
                );
            }
            loop {
                if let Some(chunk) = window.take().await? {
                    return Ok(Some(filling.insert(chunk)));
                }
                if window.land().await?.is_none() {
                    return Ok(None);
                }
            }
        };
        NextChunk { anchor, step: Box::pin(step) }
    }
}
