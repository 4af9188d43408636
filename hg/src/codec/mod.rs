//! Arguments and replies as bytes: bincode's format, with fixed-width little-endian integers.
//!
//! Nothing outside this module knows which crate does the work.

mod guard;

use std::marker::PhantomData;

use bincode::config::{Configuration, Fixint, LittleEndian};
use bincode::enc::write::Writer;
use bincode::error::{DecodeError, EncodeError};
use petasos_na::provider::printable;
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::guard::owned;
use self::guard::{Budget, Guarded, NO_MEMORY};

const FORMAT: Configuration<LittleEndian, Fixint> = bincode::config::legacy();

struct Append<'a>(&'a mut Payload);

impl Writer for Append<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.append(bytes).map_err(|_| EncodeError::UnexpectedEnd)
    }
}

/// Appends `value` to `payload`.
#[inline]
pub(crate) fn encode<T: Serialize>(value: &T, payload: &mut Payload) -> Result<()> {
    bincode::serde::encode_into_writer(value, Append(payload), FORMAT).map_err(unencodable)
}

#[cold]
fn unencodable(error: EncodeError) -> Error {
    match error {
        EncodeError::Serde(_) => not_positional(),
        EncodeError::UnexpectedEnd => Error::new(ErrorKind::Exhausted, NO_MEMORY),
        error => Error::new(ErrorKind::Encoding, error),
    }
}

/// Decodes all of `bytes`, which are not trusted.
#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let budget = Budget::new(bytes.len());
    let seed = Guarded::new(PhantomData::<T>, &budget);
    match bincode::serde::seed_decode_from_slice(seed, bytes, FORMAT) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => Err(left_over(bytes.len() - used)),
        Err(error) => Err(undecodable(error)),
    }
}

#[cold]
fn left_over(count: usize) -> Error {
    mismatch(&format!("{count} bytes are left over"))
}

#[cold]
fn undecodable(error: DecodeError) -> Error {
    match error {
        DecodeError::UnexpectedEnd { .. } => mismatch("the bytes end too early"),
        DecodeError::Serde(_) => not_positional(),
        DecodeError::OtherString(reason) => mismatch(&reason),
        error => mismatch(&error.to_string()),
    }
}

#[cold]
fn not_positional() -> Error {
    let text = "a type needs a format that describes itself; remove serde's flatten, untagged or \
                tag from it, and give each list its length";
    Error::new(ErrorKind::Encoding, text)
}

#[cold]
fn mismatch(reason: &str) -> Error {
    if reason == NO_MEMORY {
        return Error::new(ErrorKind::Exhausted, NO_MEMORY);
    }
    let reason = printable(reason.as_bytes());
    Error::new(
        ErrorKind::Encoding,
        format!("{reason}; do both sides define the RPC's types alike?"),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap};

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf,
        Boxed(Box<Tree>),
        Pair(i8, Option<char>),
        Named { list: Vec<Tree>, map: BTreeMap<String, (u128, f64)>, bytes: crate::Bytes },
    }

    fn encoded<T: Serialize>(value: &T) -> Payload {
        let mut payload = Payload::default();
        encode(value, &mut payload).unwrap();
        payload
    }

    fn refusal<T: DeserializeOwned>(bytes: &[u8]) -> String {
        decode::<T>(bytes).err().expect("it was accepted").to_string()
    }

    #[test]
    fn every_shape_survives() {
        let list = vec![Tree::Leaf, Tree::Boxed(Box::new(Tree::Pair(-1, Some('é'))))];
        let map = [("key".to_owned(), (u128::MAX, 0.5))].into();
        let tree = Tree::Named { list, map, bytes: vec![7; 100].into() };
        assert_eq!(decode::<Tree>(&encoded(&tree)).unwrap(), tree);
    }

    #[test]
    fn format_is_fixed_width_little_endian() {
        let expected = b"\x01\x02\x01\x02\0\0\0\0\0\0\0hi\x02\0\0\0\xff\0";
        assert_eq!(encoded(&(0x0201u16, Some("hi"), Tree::Pair(-1, None)))[..], expected[..]);
        assert_eq!(*encoded(&vec![1u8, 2]), *encoded(&crate::Bytes::from(vec![1, 2])));
    }

    #[test]
    fn type_that_cannot_be_positional_is_refused_with_the_cure() {
        #[derive(Serialize, Deserialize)]
        struct Flat {
            #[serde(flatten)]
            rest: BTreeMap<String, u8>,
        }
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Untagged {
            Only,
        }
        let error = encode(&Flat { rest: BTreeMap::new() }, &mut Payload::default()).unwrap_err();
        for text in [error.to_string(), refusal::<Untagged>(&[])] {
            assert!(text.contains("remove serde's flatten, untagged"), "{text}");
        }
    }

    #[test]
    fn huge_length_allocates_nothing() {
        let huge = (u64::MAX >> 8).to_le_bytes();
        assert!(refusal::<String>(&huge).contains("end too early"));
        assert!(refusal::<crate::Bytes>(&huge).contains("end too early"));
        assert!(refusal::<std::ffi::CString>(&huge).contains("end too early"));
        assert!(refusal::<Vec<u64>>(&huge).contains("end too early"));
        assert!(refusal::<HashMap<u8, u8>>(&huge).contains("end too early"));
    }

    #[test]
    fn few_bytes_cannot_unfold_into_much_memory_or_time() {
        assert!(refusal::<Vec<()>>(&u64::MAX.to_le_bytes()).contains("too much memory"));
        let nones = encoded(&vec![0u8; 100_000]);
        assert!(refusal::<Vec<Option<[[u64; 32]; 32]>>>(&nones).contains("too much memory"));
    }

    #[test]
    fn deep_nesting_is_refused_before_the_stack_ends() {
        let nested = |depth| [1u32.to_le_bytes().repeat(depth), vec![0; 4]].concat();
        assert!(decode::<Tree>(&nested(100)).is_ok());
        assert!(refusal::<Tree>(&nested(1_000_000)).contains("nested more than 128 deep"));
    }
}
