//! One-sided access, for providers that have it.
//!
//! The owner of memory checks a peer's key, range and permission, and only then lends the range:
//! it sends a [`Grant`], with which the peer reads or writes it. Handles therefore hold nothing
//! that depends on a provider, and memory is registered only where it is used. A grant may go out with
//! the call that carries the handle, and then serves any number of operations on parts of its range.

use std::any::Any;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::ConnId;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Arena, Span};
use crate::table::{RawId, id};

id! {
    /// The engine's generation-checked name for a one-sided operation.
    pub OpId
}

impl OpId {
    /// An id that the engine never issues, for a wrapper's own operations on its carrier.
    /// `number` is less than `u64::MAX`.
    pub fn private(number: u64) -> Self {
        Self(RawId { slot: u32::MAX, generation: NonZeroU64::MIN.saturating_add(number) })
    }

    /// The number given to [`private`](Self::private), if this id was made there.
    pub fn as_private(self) -> Option<u64> {
        (self.0.slot == u32::MAX).then_some(self.0.generation.get() - 1)
    }
}

/// The limits of a provider's one-sided access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direct {
    /// What proves that a peer has let go of lent memory.
    pub fence: Fence,
    /// Whether peers may write one-sidedly. In Petasos's own protocol that needs [`Fence::Revoke`].
    pub put: bool,
    /// The size from which one-sided access beats messages.
    pub threshold: usize,
    /// The longest single operation.
    pub max_len: usize,
    /// The same for one on a grant that came with a call. With 0, no grant is sent that way.
    pub max_advance: usize,
    /// What a GET's remote address and length must be multiples of. The engine needs 1: wrap any
    /// other provider in chained GET.
    pub get_alignment: usize,
}

impl Direct {
    /// A threshold of 0 is a provider's wish to see even a transfer whose bytes came with its call.
    pub fn sees_every_transfer(&self) -> bool {
        self.threshold == 0
    }
}

/// What ends a grant whose borrower does not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// [`Rma::recall`] followed by [`Rma::deregister`]: from then on the peer's access fails.
    Revoke,
    /// [`Provider::close`](super::Provider::close) of that connection.
    Close,
    /// Nothing. Memory that is lent when its link ends is quarantined.
    None,
}

/// Which way the bytes of a transfer go, seen from the side that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory: a GET.
    Pull,
    /// Into the peer's memory: a PUT.
    Push,
}

/// What a registration is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The source of our own PUTs. The pages may be read-only.
    LocalRead,
    /// The local side of our own GETs and PUTs.
    LocalWrite,
    /// Peers read it, and must not be able to write it.
    RemoteRead,
    /// Peers write it, and must not be able to read it.
    RemoteWrite,
    /// Peers do both, with one key.
    RemoteReadWrite,
}

impl Access {
    /// Whether it is for peers.
    pub fn is_remote(self) -> bool {
        !matches!(self, Self::LocalRead | Self::LocalWrite)
    }
}

/// Who sees the local memory of a GET that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// Nobody who relies on it: the buffer of a pull is dropped, or returns to its pool.
    Private,
    /// Its owner, who has exposed it to a push. Each byte must be its old self or one that the peer
    /// had lent at the time, which may cost a second copy.
    Exposed,
}

/// A provider's own number for registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Registration(pub usize);

/// What a peer needs to reach a lent range. A borrower must treat it as untrusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Where the range starts. Adding `n` gives the address of its byte `n`.
    pub address: u64,
    /// The provider's key.
    pub key: u64,
    /// Whatever else the provider needs.
    pub extra: u64,
}

/// What a [`Registrar`] has made. Only its provider knows what that is. Dropping it undoes the work.
pub type Prepared = Box<dyn Any + Send>;

/// Does the slow part of a provider's registrations, on any thread and outside the engine's lock. It
/// may outlive its provider.
pub trait Registrar: Send + Sync {
    /// Prepares what [`Rma::adopt`] makes a registration of.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until the result is dropped, or as [`Rma::register`] asks.
    unsafe fn prepare(&self, span: Span, access: Access) -> Result<Prepared>;
}

/// One-sided access. A connection has at most 192 grants and 128 operations at a time.
///
/// # Safety
///
/// An implementation touches, and lets peers touch, only the spans that it is given, only as their
/// [`Access`] allows, and only until the operation completes, the grant ends as [`Direct::fence`]
/// says, or the provider is dropped. It reports no completion before that.
pub unsafe trait Rma {
    /// The limits and the fence. They never change.
    fn direct(&self) -> Direct;

    /// Whether a new registration can get the key of one that has ended. The engine then registers
    /// nothing for peers while a link that is up may still use such a key.
    fn reuses_keys(&self) -> bool {
        false
    }

    /// Whether a peer names memory by its address too, so that a key opens nothing that lies elsewhere.
    fn checks_addresses(&self) -> bool {
        false
    }

    /// Where a dead key ends its connection: if messages may have lain unread for a while, a number
    /// that changes once they are read. One of them may recall a grant that the engine would use.
    fn backlog(&self) -> Option<u64> {
        None
    }

    /// Registers `span`. After an error the engine uses messages for that memory.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until it is deregistered or the provider is dropped.
    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration>;

    /// What the engine registers with instead, if registering takes long.
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }

    /// Completes a registration.
    ///
    /// # Safety
    ///
    /// This provider's registrar has prepared it, and its span is as [`register`](Self::register) asks.
    unsafe fn adopt(&mut self, _prepared: Prepared) -> Result<Registration> {
        Err(Error::new(ErrorKind::Unsupported, "this transport has no registrar"))
    }

    /// Ends a registration.
    ///
    /// # Safety
    ///
    /// It is this provider's, has not been ended, and has no operation in flight. Each of its grants
    /// has been recalled, or its connection closed.
    unsafe fn deregister(&mut self, registration: Registration);

    /// The same, for a provider that can fail at it. After an error peers may reach the memory for
    /// good, so it must never be freed or reused. The engine ends its registrations with this.
    ///
    /// # Safety
    ///
    /// As for [`deregister`](Self::deregister).
    unsafe fn revoke(&mut self, registration: Registration) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.deregister(registration) })
    }

    /// Lends `span`, a part of `registration`, to the peer; `None` sends it in messages instead.
    /// `arena` is the pool that the span lies in, if any.
    ///
    /// # Safety
    ///
    /// `registration` is this provider's, is for remote access, covers `span` and has not been ended.
    /// Until the peer has let go or [`Direct::fence`] has shut it out, `span` stays valid and
    /// nothing else writes it; nor reads it, if the peer may write.
    unsafe fn lend(
        &mut self,
        conn: ConnId,
        registration: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant>;

    /// Ends a grant. Closing a connection ends its grants without this call.
    fn recall(&mut self, _conn: ConnId, _grant: Grant) {}

    /// Says that a pool is gone, and that none of it will be lent again.
    fn forget(&mut self, _arena: &Arena) {}

    /// Starts to move bytes between `local`, a part of `registration` that is not empty, and the
    /// range that the peer lent. It ends with one [`Sink::completed`](super::Sink::completed) in a
    /// later poll, however it fails, and a push succeeds only once the bytes are in place.
    ///
    /// # Safety
    ///
    /// Until then `local` stays valid, and nothing else writes it; nor reads it, in a pull.
    /// `registration` is this provider's, allows the access and lasts as long.
    #[expect(clippy::too_many_arguments)]
    unsafe fn start(
        &mut self,
        conn: ConnId,
        direction: Direction,
        registration: Registration,
        local: Span,
        landing: Landing,
        remote: Grant,
        op: OpId,
    );
}
