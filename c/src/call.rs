//! A call, as its handler sees it.

use std::mem::MaybeUninit;
use std::ptr::{from_ref, null};

use petasos::Result;

use crate::boundary::{enter, invalid, need, yield_to};
use crate::peer::Peer;
use crate::status::Status;

/// The call that a handler is serving.
pub struct Call {
    caller: Peer,
}

impl Call {
    #[inline]
    pub(crate) fn new(call: petasos::Call) -> Self {
        Self { caller: Peer::Caller(call) }
    }
}

fn served(call: Option<&Call>) -> Result<&petasos::Call> {
    match &need(call, "call")?.caller {
        Peer::Caller(call) => Ok(call),
        Peer::Own(..) => Err(invalid("that is not a call")),
    }
}

/// The caller: to pull from, push to, or call back, although it need not listen. It is lent for as long
/// as `call` is. What goes through it has the call's deadline and cancellation, on any thread.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_call_peer(
    call: Option<&Call>,
    peer: Option<&mut MaybeUninit<*const Peer>>,
) -> Status {
    yield_to(peer, null(), || Ok(from_ref(&need(call, "call")?.caller)))
}

/// Fails if the work is no longer wanted: the deadline has passed, the caller has cancelled or gone,
/// or the engine's grace period is over. A handler is never interrupted, so a long one should ask.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_call_check(call: Option<&Call>) -> Status {
    enter(|| Ok(served(call)?.check()?))
}

/// The whole milliseconds until its deadline.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_call_remaining(
    call: Option<&Call>,
    remaining_ms: Option<&mut MaybeUninit<i64>>,
) -> Status {
    yield_to(remaining_ms, 0, || {
        Ok(served(call)?.remaining().as_millis().try_into().unwrap_or(i64::MAX))
    })
}
