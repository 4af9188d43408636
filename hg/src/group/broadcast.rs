//! The definition of a broadcast, and its result.

use std::fmt;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tree::{Answer, Reducer};
use super::view::name_all;
use crate::bytes::Bytes;
use crate::error::CallError;
use crate::message;
use crate::rpc::Rpc;

/// An RPC, with the function that makes one reply out of two. Define it as a constant that clients
/// and members share.
///
/// The function must be associative; its first argument comes from lower ranks. It runs in the
/// progress loop, so it must be quick.
///
/// ```
/// use petasos::{Broadcast, Engine, Group, Rpc};
///
/// const USED: Rpc<(), u64> = Rpc::new("store.used");
/// const TOTAL_USED: Broadcast<(), u64> = Broadcast::new(USED, |one, other| one + other);
///
/// let member = Engine::builder().listen("tcp://").build()?;
/// member.register(USED, async |_, ()| Ok(7))?;
/// let group = Group::from_list(&member, [member.addr()])?;
/// group.relay(TOTAL_USED)?;
/// group.join(0)?;
/// assert_eq!(group.broadcast(TOTAL_USED, &()).wait()?.complete()?, 7);
/// # Ok::<(), petasos::Error>(())
/// ```
pub struct Broadcast<A, R, E = Error> {
    rpc: Rpc<A, R, E>,
    reduce: fn(R, R) -> R,
}

/// What a broadcast yields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reduced<R, E = Error> {
    /// The replies of all other members than those that failed, reduced. `None` if all failed.
    pub value: Option<R>,
    /// The rank of each member that gave no reply, in order, and why.
    pub failures: Vec<(usize, CallError<E>)>,
}

impl<R, E: fmt::Display> Reduced<R, E> {
    /// The value, if every member is in it. Otherwise an error that names those that are not.
    pub fn complete(self) -> Result<R> {
        let error = match self.failures.first() {
            None => return self.value.ok_or_else(|| Error::other("no member replied")),
            Some((_, CallError::Failed(error))) => error.clone(),
            Some((_, CallError::App(error))) => Error::other(error),
        };
        // Others may have run it.
        Err(error.context(name_all(&self.failures)).mark_as_run())
    }
}

impl<A, R, E> Broadcast<A, R, E> {
    /// The broadcast of `rpc` whose replies `reduce` combines.
    pub const fn new(rpc: Rpc<A, R, E>, reduce: fn(R, R) -> R) -> Self {
        Self { rpc, reduce }
    }

    /// The RPC that each member serves.
    pub const fn rpc(&self) -> Rpc<A, R, E> {
        self.rpc
    }

    pub(super) fn without_arguments(self) -> Broadcast<(), R, E> {
        Broadcast { rpc: self.rpc.cast(), reduce: self.reduce }
    }
}

impl<R: DeserializeOwned, E: DeserializeOwned> Broadcast<(), R, E> {
    pub(super) fn decode(&self, Answer { value, failures }: Answer) -> Result<Reduced<R, E>> {
        let failure = |(rank, failure): (u32, Result<Bytes>)| {
            let decoded = failure.map_err(CallError::Failed);
            let error = decoded.and_then(|reply| message::decode(self.rpc, &reply)).err();
            (rank as usize, error.unwrap_or_else(|| Error::other("its answer was lost").into()))
        };
        let value = value.map(|reply| self.value_of(&reply)).transpose()?;
        Ok(Reduced { value, failures: failures.into_iter().map(failure).collect() })
    }

    fn value_of(&self, reply: &[u8]) -> Result<R> {
        message::decode(self.rpc, reply).map_err(|error| match error {
            CallError::Failed(error) => error,
            CallError::App(_) => Error::other("a member passed an error on as a reply"),
        })
    }
}

impl<R: Serialize + DeserializeOwned, E: DeserializeOwned> Reducer for Broadcast<(), R, E> {
    fn rpc(&self) -> Rpc<(), ()> {
        self.rpc.cast()
    }

    fn check(&self, reply: &[u8], named: bool) -> Result<()> {
        Self { rpc: self.rpc.named_if(named), ..*self }.value_of(reply).map(drop)
    }

    fn reduce(&self, replies: &[Bytes], named: bool) -> Result<Option<Bytes>> {
        let this = Self { rpc: self.rpc.named_if(named), ..*self };
        let values = replies.iter().map(|it| this.value_of(it)).collect::<Result<Vec<_>>>()?;
        values.into_iter().reduce(self.reduce).map(|it| message::reply(this.rpc, &it)).transpose()
    }
}

impl<A, R, E> Clone for Broadcast<A, R, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R, E> Copy for Broadcast<A, R, E> {}

impl<A, R, E> fmt::Debug for Broadcast<A, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Broadcast").field(&self.rpc).finish()
    }
}
