//! Arguments and replies as bytes. Nothing outside this module knows which crates do the work.

mod guard;
mod hg_proc;
mod named;
mod positional;
#[cfg(test)]
mod tests;
mod undecoded;

use std::any::TypeId;
use std::marker::PhantomData;

use petasos_na::provider::printable;
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::{DeserializeOwned, DeserializeSeed};

use self::guard::NO_MEMORY;
pub(crate) use self::guard::owned;
pub(crate) use self::hg_proc::Draft;
use self::hg_proc::Strings;
pub use self::hg_proc::{Bound, RawBytes};
pub use self::undecoded::Undecoded;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Positional,
    Named,
    /// Mercury's and Margo's.
    HgProc,
    /// Thallium's.
    Cereal,
}

impl Encoding {
    /// Each at the index that is its code.
    pub const ALL: [Self; 4] = [Self::Positional, Self::Named, Self::HgProc, Self::Cereal];

    /// Appends `value` to `payload`.
    #[inline]
    pub fn encode<T: Serialize>(self, value: &T, payload: &mut Payload) -> Result<()> {
        match self {
            Self::Positional => positional::encode(value, payload),
            _ => self.encode_otherwise(value, payload),
        }
    }

    #[inline(never)]
    fn encode_otherwise<T: Serialize>(self, value: &T, payload: &mut Payload) -> Result<()> {
        match self {
            Self::Named => named::encode(value, payload),
            _ => hg_proc::encode(value, self.strings(), payload),
        }
    }

    /// Decodes all of `bytes`, which are not trusted.
    #[inline]
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T> {
        if typeid::of::<T>() == TypeId::of::<Undecoded>() {
            return Undecoded::disguised(self, bytes);
        }
        match self {
            Self::Positional => whole(positional::decode(PhantomData, bytes)?, bytes),
            _ => self.decode_otherwise(bytes),
        }
    }

    #[inline(never)]
    fn decode_otherwise<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T> {
        whole(self.decode_first(PhantomData, bytes)?, bytes)
    }

    /// Decodes the value that `bytes` begin with, and says how many it took.
    #[inline]
    fn decode_first<'de, S: DeserializeSeed<'de>>(
        self,
        seed: S,
        bytes: &'de [u8],
    ) -> Result<(S::Value, usize)> {
        match self {
            Self::Positional => positional::decode(seed, bytes),
            Self::Named => named::decode(seed, bytes).map(|value| (value, bytes.len())),
            Self::HgProc | Self::Cereal => hg_proc::decode(seed, self.strings(), bytes),
        }
    }

    #[inline]
    pub fn is_mercurys(self) -> bool {
        matches!(self, Self::HgProc | Self::Cereal)
    }

    fn strings(self) -> Strings {
        if self == Self::Cereal { Strings::Cpp } else { Strings::C }
    }

    fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

#[cold]
fn no_memory() -> Error {
    Error::new(ErrorKind::Exhausted, NO_MEMORY)
}

#[inline]
fn whole<T>((value, used): (T, usize), bytes: &[u8]) -> Result<T> {
    if used == bytes.len() { Ok(value) } else { Err(left_over(bytes.len() - used)) }
}

#[cold]
fn left_over(count: usize) -> Error {
    mismatch(&format!("{count} bytes are left over"))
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
