//! A pull or a push, from its options to the engine's operation.

use std::fmt;
use std::future::IntoFuture;
use std::ops::Range;
use std::time::Duration;

use petasos_bulk::memory::{self, Memory, Readable, Writable};
use petasos_bulk::{Access, BulkConfig, Handle, Method, RemoteRead, RemoteWrite, Selection, Typed};
use petasos_na::provider::{Direction, Time};
use petasos_na::{Error, Exclusive, Result, log, out_of_memory};
use tracing::Level;

use super::Route;
use super::expose::take_back;
use crate::operation::{Pending, Progress, detached};
use crate::reactor::state::{Post, Started, Terms};
use crate::reactor::{context, wait};

/// A pull or a push that has not started. It owns the local buffer, and yields it back.
///
/// By default it moves all of its source to the start of its destination; slice the handle to
/// reach a part of the peer's memory. If it fails, times out or is dropped, the engine keeps the
/// buffer until nothing can touch it, and then drops it, which returns a pool's buffer to its pool.
///
/// ```
/// # let engine = petasos::Engine::new()?;
/// # let peer = engine.local_peer()?;
/// let text = engine.expose_read(b"hello, world")?;
/// let buffer = peer.pull(&text.handle().slice(7..)?, *b"a .....").at(2).wait()?;
/// assert_eq!(&buffer, b"a world");
/// # Ok::<(), petasos::Error>(())
/// ```
#[must_use = "a transfer does nothing until .await, .wait() or .start()"]
pub struct Transfer<B> {
    buffer: Exclusive<B>,
    side: Side<B>,
    spec: Spec,
}

/// What the local buffer is for, with what only its type's bounds can do.
enum Side<B> {
    Source(fn(B) -> Box<Memory>),
    /// With what copies bytes to its start, as [`memory::fill`] does.
    Target(fn(B) -> Box<Memory>, fn(&mut B, &[u8]) -> bool),
}

struct Spec {
    route: Route,
    handle: Handle,
    /// `None` while none has been set.
    options: Option<Box<Options>>,
}

struct Options {
    part: Selection,
    /// Whether it is a pull with neither `at` nor `ranges`, which must fill a shape.
    fills: bool,
    terms: Terms,
    /// Why it cannot start, if one of them says so.
    flaw: Option<Error>,
}

impl<B: Writable> Transfer<B> {
    #[inline]
    pub(crate) fn pull(route: Route, from: &RemoteRead, into: B) -> Self {
        let spec = Spec { route, handle: from.as_handle().clone(), options: None };
        Self {
            buffer: Exclusive::new(into),
            side: Side::Target(memory::for_writing, memory::fill),
            spec,
        }
    }
}

impl<B: Readable> Transfer<B> {
    pub(crate) fn push(route: Route, from: B, into: &RemoteWrite) -> Self {
        let spec = Spec { route, handle: into.as_handle().clone(), options: None };
        Self {
            buffer: Exclusive::new(from),
            side: Side::Source(|it| memory::for_reading(it).0),
            spec,
        }
    }
}

impl<B> Transfer<B> {
    fn direction(&self) -> Direction {
        if let Side::Source(_) = self.side { Direction::Push } else { Direction::Pull }
    }

    fn options(&mut self) -> &mut Options {
        let (direction, Spec { route, options, .. }) = (self.direction(), &mut self.spec);
        options.get_or_insert_with(|| Box::new(Options::new(route, direction)))
    }
}

impl<B: Send + 'static> Transfer<B> {
    /// Begins at this offset of the local buffer.
    pub fn at(mut self, offset: u64) -> Self {
        self.options().part.at = offset;
        self.options().fills = false;
        self
    }

    /// Moves only these ranges of the handle, each to or from its offset in the local buffer.
    /// They move in any order, so those of a pull must not overlap in that buffer.
    pub fn ranges(mut self, ranges: impl IntoIterator<Item = (Range<u64>, u64)>) -> Self {
        let (mut list, mut ranges) = (Vec::new(), ranges.into_iter());
        // A shape can have more runs than any memory could list, and says so beforehand.
        let count = ranges.size_hint().0;
        let pushed = list.try_reserve_exact(count).and_then(|()| {
            ranges.try_for_each(|range| list.try_reserve(1).map(|()| list.push(range)))
        });
        let wanted = count.max(2 * list.len()).saturating_mul(size_of::<(Range<u64>, u64)>());
        self.options().flaw = pushed.err().map(|_| out_of_memory(wanted));
        self.options().part.ranges = Some(list);
        self.options().fills = false;
        self
    }

    /// Forces a method. An impossible one is an error before any byte moves.
    pub fn method(mut self, method: Method) -> Self {
        self.options().part.method = Some(method);
        self
    }

    /// Sets whether a CRC-32 of the bytes at both ends is compared.
    pub fn checksum(mut self, checksum: bool) -> Self {
        self.options().part.checksum = checksum;
        self
    }

    /// As [`Operation::timeout`](crate::Operation::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options().terms.timeout = Some(Time::nanos_in(timeout));
        self
    }

    /// As [`Operation::detach`](crate::Operation::detach).
    pub fn detach(mut self) -> Self {
        self.options().terms = detached(self.options().terms);
        self
    }

    /// As [`Operation::start`](crate::Operation::start).
    #[inline]
    pub fn start(self) -> Pending<B> {
        let (direction, Self { mut buffer, side, spec }) = (self.direction(), self);
        let progress = match side {
            Side::Target(_, fill)
                if spec.carried().is_some_and(|bytes| fill(buffer.get_mut(), bytes)) =>
            {
                Progress::Ready(buffer)
            }
            Side::Source(view) | Side::Target(view, _) => {
                match spec.post(direction, view(buffer.into_inner())) {
                    Ok(Started::Posted(id)) => Progress::Posted(id),
                    Ok(Started::Ready(local)) => memory::take_back(local)
                        .map_or(Progress::Over, |it| Progress::Ready(Exclusive::new(it))),
                    Err(_) => Progress::Over,
                }
            }
        };
        Pending::new(spec.route.anchor, progress, take_back)
    }

    /// As [`Operation::wait`](crate::Operation::wait).
    pub fn wait(self) -> Result<B> {
        wait::check_may_block()?;
        self.start().wait()
    }
}

impl Options {
    fn new(route: &Route, direction: Direction) -> Self {
        let config = route.anchor.bulk_config();
        let method =
            if direction == Direction::Pull { config.pull_method } else { config.push_method };
        let part = Selection { method, checksum: config.checksum, ..Selection::default() };
        let fills = direction == Direction::Pull;
        Self { part, fills, terms: context::terms(route.parent), flaw: None }
    }
}

impl Spec {
    /// The bytes of a pull, if they came with its call and no option or setting leaves anything to plan.
    #[inline]
    fn carried(&self) -> Option<&[u8]> {
        let Self {
            route: Route { anchor, parent, takes_carried: true, .. },
            handle,
            options: None,
        } = self
        else {
            return None;
        };
        let BulkConfig { pull_method: None, checksum: false, .. } = anchor.bulk_config() else {
            return None;
        };
        let call = parent.as_ref()?;
        handle.carried(call.task()).filter(|_| {
            anchor.has_just_begun(&context::terms(*parent))
                // The owner may have taken its memory back by then.
                && !anchor.may_have_reached(call.deadline)
                // The planner says what it does, if anyone listens.
                && !log::is_wanted(Level::DEBUG)
                && context::may_be_eager()
        })
    }

    #[inline(never)]
    fn post(&self, direction: Direction, local: Box<Memory>) -> Result<Started<Box<Memory>>> {
        let (Self { route, handle, options }, defaults) =
            (self, Options::new(&self.route, direction));
        let Options { part, fills, terms, flaw } = options.as_deref().unwrap_or(&defaults);
        let access = match flaw {
            Some(flaw) => Err(flaw.clone()),
            None if *fills && let Err(misfit) = local.check_filled_by(handle) => Err(misfit),
            None => Access::copy(direction, handle, &local, part),
        };
        // Only this keeps the way to another owner until the transfer has its link.
        let owner = route.owner(handle);
        route.anchor.with_state(|state| {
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
        })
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
        f.debug_struct("Transfer")
            .field("direction", &self.direction())
            .field("remote", &self.spec.handle)
            .finish_non_exhaustive()
    }
}
