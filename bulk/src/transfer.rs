//! A pull or a push, from its options to the engine's operation.

use std::fmt;
use std::future::IntoFuture;
use std::ops::Range;
use std::time::Duration;

use petasos_na::engine::{Action, Extent, Memory, Work};
use petasos_na::provider::Direction;
use petasos_na::{Error, ErrorKind, Operation, Pending, Result};
use smallvec::{SmallVec, smallvec};

use crate::buffer::{Readable, Writable};
use crate::handle::{Handle, RemoteRead, RemoteWrite};
use crate::held::Lent;
use crate::plan::{Facts, MemoryKind, Method};
use crate::route::Route;

/// A pull or a push that has not started. It owns the local buffer, and yields it back.
///
/// By default it moves all of its source to the start of its destination; slice the handle to
/// reach a part of the peer's memory. If it fails, times out or is dropped, the engine keeps the
/// buffer until nothing can touch it, and then drops it, which returns a pool's buffer to its pool.
#[must_use = "a transfer does nothing until .await, .wait() or .start()"]
pub struct Transfer<B> {
    local: Lent<B>,
    spec: Spec,
}

struct Spec {
    route: Route,
    handle: Handle,
    direction: Direction,
    at: u64,
    ranges: Option<Vec<(Range<u64>, u64)>>,
    method: Option<Method>,
    checksum: bool,
    timeout: Option<Duration>,
}

impl Route {
    /// The pull of `from` into `into`.
    pub fn pull<B: Writable>(self, from: &RemoteRead, into: B) -> Transfer<B> {
        let method = self.bulk.config.pull_method;
        Transfer {
            local: Lent::for_writing(into),
            spec: Spec::new(self, &from.0, Direction::Pull, method),
        }
    }

    /// The push of `from` into `into`.
    pub fn push<B: Readable>(self, from: B, into: &RemoteWrite) -> Transfer<B> {
        let method = self.bulk.config.push_method;
        Transfer {
            local: Lent::for_reading(from),
            spec: Spec::new(self, &into.0, Direction::Push, method),
        }
    }
}

impl<B: Send + 'static> Transfer<B> {
    /// Begins at this offset of the local buffer.
    pub fn at(mut self, offset: u64) -> Self {
        self.spec.at = offset;
        self
    }

    /// Moves only these ranges of the handle, each to or from its offset in the local buffer.
    /// They move in any order.
    pub fn ranges(mut self, ranges: impl IntoIterator<Item = (Range<u64>, u64)>) -> Self {
        self.spec.ranges = Some(ranges.into_iter().collect());
        self
    }

    /// Forces a method. An impossible one is an error before any byte moves.
    pub fn method(mut self, method: Method) -> Self {
        self.spec.method = Some(method);
        self
    }

    /// Sets whether a CRC-32 of the bytes at both ends is compared.
    pub fn checksum(mut self, checksum: bool) -> Self {
        self.spec.checksum = checksum;
        self
    }

    /// As [`Operation::timeout`].
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = Some(timeout);
        self
    }

    /// As [`Operation::detach`].
    pub fn detach(mut self) -> Self {
        self.spec.route.parent = None;
        self
    }

    /// As [`Operation::start`].
    pub fn start(self) -> Pending<B> {
        self.into_operation().start()
    }

    /// As [`Operation::wait`].
    pub fn wait(self) -> Result<B> {
        self.into_operation().wait()
    }

    fn into_operation(self) -> Operation<B> {
        let Self { local: Lent { held, memory, kind }, spec } = self;
        let work = spec.work(memory, kind).unwrap_or_else(|error| Work::Done(Err(error)));
        let operation = spec.route.operation(work, held.finish());
        match spec.timeout {
            Some(timeout) => operation.timeout(timeout),
            None => operation,
        }
    }
}

impl Spec {
    fn new(route: Route, handle: &Handle, direction: Direction, method: Option<Method>) -> Self {
        let (handle, checksum) = (handle.clone(), route.bulk.config.checksum);
        Self { route, handle, direction, at: 0, ranges: None, method, checksum, timeout: None }
    }

    fn work(&self, mut memory: Memory, local: MemoryKind) -> Result<Work> {
        let Self { route, handle, direction, checksum, .. } = self;
        let extents = self.extents(memory.len())?;
        let len = extents.iter().fold(0, |sum, extent| extent.len.saturating_add(sum));
        let carried = handle
            .inline
            .carried(route.parent)
            .filter(|_| *direction == Direction::Pull && !checksum);
        let (direction, forced) = (*direction, self.method);
        let facts = Facts { direction, len, local, remote: handle.kind, carried: false, forced };
        if let Some((bytes, start)) = carried {
            let link =
                route.owner(handle).ok().and_then(|owner| route.bulk.node.direct_access(&owner));
            let facts = Facts { carried: true, ..facts };
            if let Ok((Method::Inline, reason)) = facts.plan(link.ok_or("")) {
                facts.trace(Method::Inline, reason);
                for extent in extents {
                    memory.write(
                        extent.local,
                        &bytes[(extent.remote - start) as usize..][..extent.len as usize],
                    );
                }
                return Ok(Work::Done(Ok(())));
            }
        }
        let planner = Box::new(move |link| facts.way(link));
        let action = Action::Copy { direction, extents, checksum: *checksum, planner };
        Ok(route.access(handle, action, Some(memory)))
    }

    /// The parts to move, each checked against both sides.
    fn extents(&self, local_len: u64) -> Result<SmallVec<[Extent; 1]>> {
        let extent = |range: Range<u64>, offset: u64| {
            let (remote, len) = self.handle.locate(range)?;
            let local = offset.saturating_add(self.at);
            if local.checked_add(len).is_none_or(|end| end > local_len) {
                let text = format!(
                    "{len} bytes at offset {local} do not fit a local buffer of {local_len}"
                );
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
            Ok(Extent { local, remote, len })
        };
        let extents = match (&self.ranges, self.direction) {
            (Some(ranges), _) => {
                ranges.iter().map(|(range, offset)| extent(range.clone(), *offset)).collect()
            }
            (None, Direction::Pull) => extent(0..self.handle.len, 0).map(|it| smallvec![it]),
            (None, Direction::Push) => {
                extent(0..local_len.saturating_sub(self.at), 0).map(|it| smallvec![it])
            }
        };
        extents.map_err(|error| {
            error.context(if self.direction == Direction::Pull {
                "pull failed"
            } else {
                "push failed"
            })
        })
    }
}

impl<B: Send + 'static> IntoFuture for Transfer<B> {
    type Output = Result<B>;
    type IntoFuture = Pending<B>;

    fn into_future(self) -> Pending<B> {
        self.start()
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Spec { direction, handle, .. } = &self.spec;
        f.debug_struct("Transfer")
            .field("direction", direction)
            .field("remote", handle)
            .finish_non_exhaustive()
    }
}
