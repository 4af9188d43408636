//! Arguments and replies as bytes. Nothing outside this module knows which crates do the work.

mod guard;
mod named;
mod positional;
#[cfg(test)]
mod tests;

use petasos_na::provider::printable;
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::guard::NO_MEMORY;
pub(crate) use self::guard::owned;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Positional,
    Named,
}

impl Encoding {
    /// Appends `value` to `payload`.
    #[inline]
    pub fn encode<T: Serialize>(self, value: &T, payload: &mut Payload) -> Result<()> {
        match self {
            Self::Positional => positional::encode(value, payload),
            Self::Named => named::encode(value, payload),
        }
    }

    /// Decodes all of `bytes`, which are not trusted.
    #[inline]
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T> {
        match self {
            Self::Positional => positional::decode(bytes),
            Self::Named => named::decode(bytes),
        }
    }
}

#[cold]
fn no_memory() -> Error {
    Error::new(ErrorKind::Exhausted, NO_MEMORY)
}

fn cut_short() -> Error {
    mismatch("the bytes end too early")
}

#[cold]
fn mismatch(reason: &str) -> Error {
    if reason == NO_MEMORY {
        return no_memory();
    }
    let reason = printable(reason.as_bytes());
    Error::new(
        ErrorKind::Encoding,
        format!("{reason}; do both sides define the RPC's types alike?"),
    )
}
