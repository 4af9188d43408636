//! The positional encoding: bincode's format, with fixed-width little-endian integers.

use bincode::config::{Configuration, Fixint, LittleEndian};
use bincode::enc::write::Writer;
use bincode::error::{DecodeError, EncodeError};
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::DeserializeSeed;

use super::guard::{Budget, Guarded};
use super::{cut_short, mismatch, no_memory};

const FORMAT: Configuration<LittleEndian, Fixint> = bincode::config::legacy();

struct Append<'a>(&'a mut Payload);

impl Writer for Append<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.append(bytes).map_err(|_| EncodeError::UnexpectedEnd)
    }
}

#[inline]
pub(super) fn encode<T: Serialize>(value: &T, payload: &mut Payload) -> Result<()> {
    bincode::serde::encode_into_writer(value, Append(payload), FORMAT).map_err(unencodable)
}

#[cold]
fn unencodable(error: EncodeError) -> Error {
    match error {
        EncodeError::Serde(_) => not_positional(),
        EncodeError::UnexpectedEnd => no_memory(),
        error => Error::new(ErrorKind::Encoding, error),
    }
}

#[inline]
pub(super) fn decode<'de, S: DeserializeSeed<'de>>(
    seed: S,
    bytes: &'de [u8],
) -> Result<(S::Value, usize)> {
    let budget = Budget::new(bytes.len());
    let seed = Guarded::new(seed, &budget);
    bincode::serde::seed_decode_from_slice(seed, bytes, FORMAT).map_err(undecodable)
}

#[cold]
fn undecodable(error: DecodeError) -> Error {
    match error {
        DecodeError::UnexpectedEnd { .. } => cut_short(),
        DecodeError::Serde(_) => not_positional(),
        DecodeError::OtherString(reason) => mismatch(&reason),
        error => mismatch(&error.to_string()),
    }
}

#[cold]
fn not_positional() -> Error {
    let text = "a type needs a format that describes itself; call it with Rpc::named, or \
                remove serde's flatten, untagged or tag from it and give each list its length";
    Error::new(ErrorKind::Encoding, text)
}
