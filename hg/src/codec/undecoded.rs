//! Arguments and replies whose type is known only at run time.

use std::fmt;
use std::marker::PhantomData;

use petasos_bulk::{Task, receiver, receiving_inline};
use petasos_na::Result;
use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, Visitor};

use super::{Encoding, left_over, mismatch};
use crate::bytes::Bytes;

/// Arguments, a reply or an application error, to be decoded value by value. It is for code that
/// learns the types at run time, as the interfaces to other languages do.
///
/// It stands for a whole message, and cannot be a field of another type.
///
/// ```
/// use petasos::{Engine, Rpc, Undecoded};
///
/// let engine = Engine::new()?;
/// engine.register(Rpc::<Undecoded, u32>::new("example.add"), async |_, mut args| {
///     let sum = args.read::<u32>()? + u32::from(args.read::<u8>()?);
///     args.finish().map(|()| sum)
/// })?;
/// let add = Rpc::<(u32, u8), u32>::new("example.add");
/// assert_eq!(engine.local_peer()?.call(add, &(40, 2)).wait()?, 42);
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone)]
pub struct Undecoded {
    bytes: Bytes,
    /// How many of them have been read.
    used: usize,
    encoding: Encoding,
    /// The one for which its handles keep the data that they carry.
    task: Task,
}

impl Undecoded {
    /// Decodes the next value. A message with [named](Self::is_named) fields is one value.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.read_with(PhantomData)
    }

    /// The same, for a value whose type `seed` describes.
    pub fn read_with<T>(
        &mut self,
        seed: impl for<'de> DeserializeSeed<'de, Value = T>,
    ) -> Result<T> {
        let rest = &self.bytes[self.used..];
        let (value, used) = receiving_inline(self.task, || self.encoding.decode_first(seed, rest))?;
        self.used += used;
        Ok(value)
    }

    /// Whether it has the [names of its fields](crate::Rpc::named), and so describes itself.
    pub fn is_named(&self) -> bool {
        self.encoding == Encoding::Named
    }

    /// How many of its bytes have not been read. It bounds the length that a list can truly have.
    #[inline]
    pub fn unread(&self) -> usize {
        self.bytes.len() - self.used
    }

    /// An error unless all of it has been read.
    #[inline]
    pub fn finish(&self) -> Result<()> {
        match self.unread() {
            0 => Ok(()),
            left => Err(left_over(left)),
        }
    }

    /// Makes a `T` that is this type. Serde has no other way to hand it a message whole.
    pub(super) fn disguised<T: DeserializeOwned>(encoding: Encoding, bytes: &[u8]) -> Result<T> {
        let whole = MapDeserializer::new([(encoding as u8, bytes)].into_iter());
        T::deserialize(whole).map_err(|error: de::value::Error| mismatch(&error.to_string()))
    }
}

impl<'de> de::Deserialize<'de> for Undecoded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_unit(Whole)
    }
}

struct Whole;

impl<'de> Visitor<'de> for Whole {
    type Value = Undecoded;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole message, since Undecoded cannot be part of another type")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut whole: A) -> Result<Undecoded, A::Error> {
        let entry = whole.next_entry::<u8, Bytes>()?;
        let entry = entry.and_then(|(code, bytes)| Some((Encoding::from_code(code)?, bytes)));
        let (encoding, bytes) = entry.ok_or_else(|| de::Error::invalid_length(0, &self))?;
        Ok(Undecoded { bytes, used: 0, encoding, task: receiver() })
    }
}

// It leaves out the bytes, which may hold keys.
impl fmt::Debug for Undecoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Undecoded")
            .field("encoding", &self.encoding)
            .field("unread", &self.unread())
            .finish_non_exhaustive()
    }
}
