//! What a transport implements, and what the engine offers it.
//!
//! A provider moves frames over reliable, ordered connections. It has no threads and no locks: the
//! engine calls it under its own lock, so no method may block. It never keeps a pointer into the
//! engine's memory, except through [`Rma`].
//!
//! # The life of a connection
//!
//! 1. [`Provider::connect`] returns a [`ConnId`], or a peer connects.
//! 2. [`Sink::up`] reports it, on both sides. A failed attempt reports [`Sink::down`] instead.
//! 3. Frames flow, until either the provider reports [`Sink::down`] or the engine loses interest.
//! 4. Either way the engine calls [`Provider::close`], once. Only then may the id be reused.

mod rma;
mod tagged;
mod transports;

use std::any::Any;
use std::os::fd::BorrowedFd;

pub use self::rma::{
    Access, Direct, Direction, Fence, Grant, Landing, OpId, Prepared, Registrar, Registration, Rma,
};
pub use self::tagged::{Label, MERCURY, is_mercury};
pub use self::transports::{Reach, Role, Route, Transports};
pub use crate::addr::{Endpoint, addr_of, addr_of_listeners, confirm, endpoints};
use crate::error::{Error, Result};
pub use crate::error::{ErrorExt, printable};
pub use crate::memory::{Arena, Mapping, Span};
pub use crate::time::Time;

/// The least that [`ConnInfo::max_frame`] may be.
pub const MIN_FRAME: usize = 4096;

/// The longest frame for [`Provider::reserve`].
pub const TINY_FRAME: usize = 56;

/// How many leading bytes of a frame tell [`Sink::place`] where the rest belongs.
pub const PLACED_HEAD: usize = 8;

/// A provider's own number for a connection. Keep them small: the engine indexes a vector by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnId(pub usize);

/// What a provider can do. It does not change once the provider is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caps {
    /// Whether an idle connection is reported down when its peer dies. If not, the engine probes
    /// idle links from time to time as their number grows.
    pub reports_death: bool,
}

/// What a provider knows about a connection that came up.
#[derive(Clone, Debug)]
pub struct ConnInfo {
    /// The longest frame to send, head and body together: at least [`MIN_FRAME`].
    pub max_frame: usize,
    /// The other end, for error messages.
    pub remote: Endpoint,
    /// The peer's process, if the kernel vouches for it.
    pub credentials: Option<Credentials>,
}

/// A process on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// Its effective user id.
    pub uid: u32,
    /// Its process id, or 0 if it is in another PID namespace.
    pub pid: u32,
}

/// A connection cannot take a frame now. The provider calls [`Sink::writable`] once it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// What one provider passes to another of the same instance, such as a connection that it has accepted.
/// Only they know what it holds. Dropping it closes the connection.
pub type Newcomer = Box<dyn Any + Send>;

/// A transport.
///
/// # Safety
///
/// If [`rma`](Self::rma) gives any, it is always the same, and its promises cover this provider's
/// `poll`, `close` and drop too. A wrapper that hands out its carrier's passes those on, with the
/// carrier's names for connections, and no provider makes up a completion.
pub unsafe trait Provider: Send {
    /// What this provider can do.
    fn caps(&self) -> Caps;

    /// Accepts connections at `at`, and returns where it is bound.
    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint>;

    /// Whether the other providers of its instance, one on each of the engine's cores, can serve
    /// the peers that come to its listeners.
    fn shares_listeners(&self) -> bool {
        false
    }

    /// What each of those must [`join`](Self::join) before it serves, if anything. The first of an
    /// engine's `cores` is asked once, when it has all its listeners.
    fn split(&mut self, _cores: usize) -> Result<Vec<Newcomer>> {
        Ok(Vec::new())
    }

    /// Takes its part from [`split`](Self::split).
    fn join(&mut self, _part: Newcomer) -> Result<()> {
        Ok(())
    }

    /// Takes on what such a provider has passed to this one. If that is a connection, the next poll
    /// reports it as a peer's.
    fn adopt(&mut self, _newcomer: Newcomer) {}

    /// Starts to connect to an endpoint from [`Transports::resolve`]. The engine limits how long
    /// that may take.
    fn connect(&mut self, to: &Endpoint, now: Time) -> Result<ConnId>;

    /// Ends a connection at once, and tells the peer if it can. Flushed frames should still arrive
    /// where that needs no waiting. The sink hears no more of `conn`, except that its one-sided
    /// operations still complete.
    fn close(&mut self, conn: ConnId);

    /// Takes the frame made of `head` and then `body`, whole or not at all, and keeps neither
    /// slice. `head` is never empty. The frame may wait for [`flush`](Self::flush). A broken
    /// connection swallows frames, and the next poll reports it.
    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full>;

    /// Optionally, takes a frame of up to [`TINY_FRAME`] bytes in fewer steps, by returning its place. The
    /// engine fills all of that before its next call. After `None` it uses [`send`](Self::send).
    fn reserve(&mut self, _conn: ConnId, _len: usize) -> Option<&mut [u8]> {
        None
    }

    /// Puts the frames taken so far on their way.
    fn flush(&mut self, now: Time);

    /// Whether [`flush`](Self::flush) needs the exact time. If not, it may be given one that is a
    /// few milliseconds old, which is cheaper.
    fn times_its_sends(&self) -> bool {
        true
    }

    /// Whether every frame taken for `conn` would reach the peer even if this process ended now.
    fn is_drained(&mut self, conn: ConnId) -> bool;

    /// Does a bounded share of work, fairly among connections, and reports to `sink`. Returns
    /// whether anything moved.
    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool;

    /// Prepares for sleep, and returns when to poll next if the descriptor stays quiet:
    /// [`Time::ZERO`] if there is work now, [`Time::NEVER`] if there is no timer. The engine calls
    /// it again after any other call made during the sleep.
    fn arm(&mut self, now: Time) -> Time;

    /// The descriptor that becomes readable when an armed provider has work. It is the same one
    /// throughout the provider's life.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// One-sided access, if the provider has it. The answer never changes.
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }
}

/// Where a provider reports during [`Provider::poll`]. Reports that make no sense are dropped.
pub trait Sink {
    /// Picks the core for a peer's new connection. The one that listens is 0.
    fn pick_core(&mut self) -> usize {
        0
    }

    /// Has the provider of this instance on `core` adopt `newcomer`. It is returned if that is this one.
    fn pass_to(&mut self, _core: usize, newcomer: Newcomer) -> Option<Newcomer> {
        Some(newcomer)
    }

    /// Offers a connection that has just been accepted to another core. It is returned if it stays.
    fn pass_on(&mut self, newcomer: Newcomer) -> Option<Newcomer> {
        let core = self.pick_core();
        self.pass_to(core, newcomer)
    }

    /// A connection is ready for frames. An id that `connect` did not return is a peer's.
    fn up(&mut self, conn: ConnId, info: ConnInfo);

    /// A connection failed or ended, after every frame that arrived on it was delivered. The error
    /// gives the cause and the cure; the engine adds the operation and the peer.
    fn down(&mut self, conn: ConnId, error: Error);

    /// A connection that was [`Full`] has room.
    fn writable(&mut self, conn: ConnId);

    /// A whole frame arrived. `frame` must not be memory that the peer can still write.
    fn frame(&mut self, conn: ConnId, frame: &[u8]);

    /// Optionally, asks where the `len` bytes after a frame's `head` belong, to receive them there.
    ///
    /// If the first answer is `None`, deliver the frame whole. Otherwise ask again before each
    /// write, since the memory may be reclaimed between polls; discard what then has no place; and
    /// end with [`placed`](Self::placed).
    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]>;

    /// The last byte of a frame begun with [`place`](Self::place) arrived.
    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize);

    /// An operation begun by [`Rma::start`] no longer touches its local memory. After an error of
    /// kind `Unsupported` the engine moves the same bytes in messages. A stale, repeated or unknown
    /// id is counted and dropped.
    fn completed(&mut self, op: OpId, result: Result<()>);
}
