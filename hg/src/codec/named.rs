//! The named-field encoding: MessagePack, with a map for each struct.

use std::io;

use petasos_na::{Error, ErrorKind, Payload, Result};
use rmp_serde::{Deserializer, decode, encode};
use serde::de::DeserializeSeed;
use serde::{Deserialize, Serialize};

use super::guard::{Budget, Guarded, MAX_DEPTH};
use super::{cut_short, mismatch, no_memory};

struct Append<'a>(&'a mut Payload);

impl io::Write for Append<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(bytes).map(|()| bytes.len()).map_err(|_| io::ErrorKind::OutOfMemory.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[inline(never)]
pub(super) fn encode<T: Serialize>(value: &T, payload: &mut Payload) -> Result<()> {
    encode::write_named(&mut Append(payload), value).map_err(|error| match error {
        encode::Error::InvalidValueWrite(_) => no_memory(),
        error => Error::new(ErrorKind::Encoding, error),
    })
}

#[inline(never)]
pub(super) fn decode<'de, S: DeserializeSeed<'de>>(seed: S, bytes: &'de [u8]) -> Result<S::Value> {
    let (budget, mut input) = (Budget::new(bytes.len()), Deserializer::from_read_ref(bytes));
    // The guard does not see what is passed over.
    input.set_max_depth(usize::from(MAX_DEPTH) + 2);
    let value = Guarded::new(seed, &budget).deserialize(&mut input).map_err(undecodable)?;
    // Only at the end of the input can a further value have no first byte.
    match bool::deserialize(&mut input) {
        Err(decode::Error::InvalidMarkerRead(_)) => Ok(value),
        _ => Err(mismatch("bytes are left over")),
    }
}

#[cold]
fn undecodable(error: decode::Error) -> Error {
    match error {
        decode::Error::InvalidMarkerRead(_) | decode::Error::InvalidDataRead(_) => cut_short(),
        decode::Error::TypeMismatch(found) => {
            mismatch(&format!("a value has the wrong type ({found:?})"))
        }
        error => mismatch(&error.to_string()),
    }
}
