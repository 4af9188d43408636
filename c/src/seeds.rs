//! What a reader decodes that no Rust type stands for.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

/// Finds bytes, with no copy where the encoding lends them.
pub(crate) struct Located;

pub(crate) enum Place {
    /// Reading leaves a message's bytes where they are, and a reader does not move.
    InMessage(*const [u8]),
    Copied(Vec<u8>),
}

impl<'de> DeserializeSeed<'de> for Located {
    type Value = Place;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Place, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<'de> Visitor<'de> for Located {
    type Value = Place;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    #[inline]
    fn visit_borrowed_bytes<E: de::Error>(self, bytes: &'de [u8]) -> Result<Place, E> {
        Ok(Place::InMessage(bytes))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Place, E> {
        Ok(Place::Copied(bytes.to_vec()))
    }
}

/// Finds whether an `Option` is `Some`, and leaves its value to be read.
pub(crate) struct Presence;

impl<'de> DeserializeSeed<'de> for Presence {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Presence {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an option")
    }

    fn visit_none<E: de::Error>(self) -> Result<bool, E> {
        Ok(false)
    }

    fn visit_some<D: Deserializer<'de>>(self, _: D) -> Result<bool, D::Error> {
        Ok(true)
    }
}
