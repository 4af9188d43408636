//! A pull or a push, from its options to the engine's operation.

use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::ops::Range;
use std::time::Duration;

use petasos_bulk::memory::{self, Memory, Readable, Writable};
use petasos_bulk::{Access, Handle, Method, RemoteRead, RemoteWrite, Selection, Typed};
use petasos_na::provider::{Direction, Time};
use petasos_na::{Error, Result, out_of_memory};

use super::Route;
use super::expose::take_back;
use crate::operation::{Pending, detached};
use crate::reactor::state::{Post, Started, Terms};
use crate::reactor::{context, wait};

/// A pull or a push that has not started. It owns the local buffer, and yields it back.
///
/// By default it moves all of its source to the start of its destination; slice the handle to
/// reach a part of the peer's memory. If it fails, times out or is dropped, the engine keeps the
/// buffer until nothing can touch it, and then drops it, which returns a pool's buffer to its pool.
#[must_use = "a transfer does nothing until .await, .wait() or .start()"]
pub struct Transfer<B> {
    local: Box<Memory>,
    spec: Spec,
    buffer: PhantomData<fn(B) -> B>,
}

struct Spec {
    route: Route,
    handle: Handle,
    direction: Direction,
    part: Selection,
    terms: Terms,
    /// Why it cannot start, if one of its options says so.
    flaw: Option<Error>,
}

impl<B: Writable> Transfer<B> {
    #[inline]
    pub(crate) fn pull(route: Route, from: &RemoteRead, into: B) -> Self {
        let spec = Spec::new(route, from.as_handle(), Direction::Pull);
        Self { local: memory::for_writing(into), spec, buffer: PhantomData }
    }
}

impl<B: Readable> Transfer<B> {
    pub(crate) fn push(route: Route, from: B, into: &RemoteWrite) -> Self {
        let spec = Spec::new(route, into.as_handle(), Direction::Push);
        Self { local: memory::for_reading(from).0, spec, buffer: PhantomData }
    }
}

impl<B: Send + 'static> Transfer<B> {
    /// Begins at this offset of the local buffer.
    pub fn at(mut self, offset: u64) -> Self {
        self.spec.part.at = offset;
        self
    }

    /// Moves only these ranges of the handle, each to or from its offset in the local buffer.
    /// They move in any order, so those of a pull must not overlap in that buffer.
    pub fn ranges(mut self, ranges: impl IntoIterator<Item = (Range<u64>, u64)>) -> Self {
        let mut list = Vec::new();
        let pushed =
            ranges.into_iter().try_for_each(|range| list.try_reserve(1).map(|()| list.push(range)));
        self.spec.flaw = pushed.err().map(|_| out_of_memory(2 * size_of_val(&list[..])));
        self.spec.part.ranges = Some(list);
        self
    }

    /// Forces a method. An impossible one is an error before any byte moves.
    pub fn method(mut self, method: Method) -> Self {
        self.spec.part.method = Some(method);
        self
    }

    /// Sets whether a CRC-32 of the bytes at both ends is compared.
    pub fn checksum(mut self, checksum: bool) -> Self {
        self.spec.part.checksum = checksum;
        self
    }

    /// As [`Operation::timeout`](crate::Operation::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.terms.timeout = Some(Time::nanos_in(timeout));
        self
    }

    /// As [`Operation::detach`](crate::Operation::detach).
    pub fn detach(mut self) -> Self {
        self.spec.terms = detached(self.spec.terms);
        self
    }

    /// As [`Operation::start`](crate::Operation::start).
    #[inline]
    pub fn start(self) -> Pending<B> {
        let started = self.spec.post(self.local);
        Pending::new(self.spec.route.anchor, started, take_back)
    }

    /// As [`Operation::wait`](crate::Operation::wait).
    pub fn wait(self) -> Result<B> {
        wait::check_may_block()?;
        self.start().wait()
    }
}

impl Spec {
    #[inline]
    fn new(route: Route, handle: &Handle, direction: Direction) -> Self {
        let config = route.anchor.bulk_config();
        let method =
            if direction == Direction::Pull { config.pull_method } else { config.push_method };
        let part = Selection { method, checksum: config.checksum, ..Selection::default() };
        Self {
            terms: context::terms(route.parent),
            route,
            handle: handle.clone(),
            direction,
            part,
            flaw: None,
        }
    }

    fn post(&self, local: Box<Memory>) -> Started {
        let Self { route, handle, direction, part, terms, flaw } = self;
        let access =
            flaw.clone().map_or_else(|| Access::copy(*direction, handle, &local, part), Err);
        // Only this keeps the way to another owner until the transfer has its link.
        let owner = route.owner(handle);
        let started = route.anchor.with_state(|state| {
            let post = Post::new(state, terms);
            match (access, &owner) {
                (Ok(access), Ok((_, target))) => {
                    post.transfer(*target, access, handle, local, context::may_be_eager)
                }
                (Ok(access), Err(error)) => {
                    Started::Posted(post.access(Err(error.clone()), access, Some(local)))
                }
                (Err(error), _) => Started::Posted(post.refuse(error, local)),
            }
        });
        started.unwrap_or(Started::Over)
    }
}

impl<B: Send + 'static> IntoFuture for Transfer<B> {
    type Output = Result<B>;
    type IntoFuture = Pending<B>;

    #[inline]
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
