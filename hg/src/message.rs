//! Arguments and replies that travel inside other messages, as those of broadcasts and streams do.
//!
//! They have the same bytes as in a call of their RPC.

use petasos_bulk::carrying_inline;
use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result, as_handler_error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bytes::Bytes;
use crate::error::CallError;
use crate::rpc::{APPLICATION_ERROR, OK, Rpc};

pub(crate) fn arguments<A: Serialize, R, E>(rpc: Rpc<A, R, E>, args: &A) -> Result<Bytes> {
    carrying_inline(|| encode(rpc, &[], args))
        .map_err(|error| error.context("cannot encode the arguments"))
}

pub(crate) fn reply<A, R: Serialize, E>(rpc: Rpc<A, R, E>, value: &R) -> Result<Bytes> {
    encode(rpc, &[OK], value).map_err(|error| error.context("cannot encode the reply"))
}

pub(crate) fn error<A, R, E: Serialize>(rpc: Rpc<A, R, E>, error: &E) -> Result<Bytes> {
    as_handler_error(|| encode(rpc, &[APPLICATION_ERROR], error))
        .map_err(|error| error.context("cannot encode the handler's error"))
}

fn encode<A, R, E>(rpc: Rpc<A, R, E>, prefix: &[u8], value: &impl Serialize) -> Result<Bytes> {
    let mut payload = Payload::from_slice(prefix);
    rpc.encoding().encode(value, &mut payload)?;
    Ok(payload[..].into())
}

pub(crate) fn is_error(reply: &[u8]) -> bool {
    reply.first() != Some(&OK)
}

/// What [`reply`] or [`error`] encoded, or a handler of `rpc` did.
pub(crate) fn decode<A, R: DeserializeOwned, E: DeserializeOwned>(
    rpc: Rpc<A, R, E>,
    reply: &[u8],
) -> Result<R, CallError<E>> {
    let decoded = match reply.split_first() {
        Some((&OK, bytes)) => rpc.encoding().decode(bytes).map(Ok),
        Some((&APPLICATION_ERROR, bytes)) => {
            as_handler_error(|| rpc.encoding().decode(bytes)).map(Err)
        }
        _ => Err(Error::new(ErrorKind::Encoding, "it is neither a result nor an error")),
    };
    let what = format_args!("cannot decode a reply of \"{}\"", rpc.name());
    decoded.map_err(|cause| cause.context(what).with_fate(true))?.map_err(CallError::App)
}
