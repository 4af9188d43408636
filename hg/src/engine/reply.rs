//! Decoding the reply to a call.

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Result, as_handler_error};
use serde::de::DeserializeOwned;

use crate::codec::Encoding;
use crate::error::CallError;
use crate::operation::{Finish, failure};
use crate::reactor::Reactor;
use crate::reactor::state::{Outcome, Reply};
use crate::rpc::{APPLICATION_ERROR, OK};

/// Each encoding has a function of its own, so that a small call does not choose among them.
#[inline]
pub(super) fn decoder<R: DeserializeOwned, E: DeserializeOwned>(
    encoding: Encoding,
) -> Finish<R, CallError<E>> {
    match encoding {
        Encoding::Positional => decode_reply::<{ Encoding::Positional as usize }, R, E>,
        Encoding::Named => decode_reply::<{ Encoding::Named as usize }, R, E>,
        Encoding::HgProc => decode_reply::<{ Encoding::HgProc as usize }, R, E>,
        Encoding::Cereal => decode_reply::<{ Encoding::Cereal as usize }, R, E>,
    }
}

fn decode_reply<const CODE: usize, R: DeserializeOwned, E: DeserializeOwned>(
    mut outcome: Outcome,
    reactor: &Reactor,
) -> Result<R, CallError<E>> {
    let encoding = Encoding::ALL[CODE];
    let Outcome::Reply(reply) = &mut outcome else { return Err(failure(outcome).into()) };
    let decoded = match reply.bytes.split_first() {
        Some((&OK, bytes)) => {
            encoding.decode(bytes).map_err(|cause| undecodable(reply, cause, reactor).into())
        }
        _ => Err(decode_error(encoding, reply, reactor)),
    };
    // That is all that there is to drop.
    reply.bytes.reset();
    std::mem::forget(outcome);
    decoded
}

#[cold]
fn decode_error<E: DeserializeOwned>(
    encoding: Encoding,
    reply: &Reply,
    reactor: &Reactor,
) -> CallError<E> {
    let decoded = match reply.bytes.split_first() {
        Some((&APPLICATION_ERROR, bytes)) => as_handler_error(|| encoding.decode(bytes)),
        _ => Err(Error::new(ErrorKind::Encoding, "it is neither a result nor an error")),
    };
    decoded.map_or_else(|cause| undecodable(reply, cause, reactor).into(), CallError::App)
}

#[cold]
fn undecodable(Reply { name, link, .. }: &Reply, cause: Error, reactor: &Reactor) -> Error {
    let peer = reactor.peek().map(|mut guard| guard.state.links().name(*link)).unwrap_or_default();
    cause
        .context(format_args!("call \"{name}\" to {peer} failed: cannot decode the reply"))
        .with_fate(true)
}
