//! Decoding bytes that are not trusted.

use serde::de::value::U32Deserializer;
use serde::de::{self, DeserializeSeed, Error as _, Visitor};

use super::{Fault, HAS_DATA, NOT_A_POINTER, RAW, Strings};

type Result<T> = std::result::Result<T, Fault>;
type Names = &'static [&'static str];

pub(super) struct Reader<'de> {
    rest: &'de [u8],
    strings: Strings,
    /// What the newtypes and options around the next value say of it.
    is_raw: bool,
    is_optional: bool,
}

impl<'de> Reader<'de> {
    pub fn new(bytes: &'de [u8], strings: Strings) -> Self {
        Self { rest: bytes, strings, is_raw: false, is_optional: false }
    }

    pub fn left(&self) -> usize {
        self.rest.len()
    }

    fn take(&mut self, len: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or_else(|| Fault::custom("the bytes end too early"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| bytes.as_chunks().0[0])
    }

    fn len(&mut self) -> Result<usize> {
        self.array().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn counted(&mut self) -> Result<&'de [u8]> {
        self.len().and_then(|len| self.take(len))
    }

    /// Begins a value that cannot be null.
    fn plain(&mut self) -> Result<&mut Self> {
        if self.is_optional { Err(Fault::NoLayout(NOT_A_POINTER, None)) } else { Ok(self) }
    }
}

fn no_layout<T>(what: &'static str) -> Result<T> {
    Err(Fault::NoLayout(what, None).within::<T>())
}

macro_rules! numbers {
    ($($method:ident($type:ty) $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(<$type>::from_le_bytes(self.plain()?.array()?))
        }
    )*};
}

macro_rules! refused {
    ($($method:ident $what:expr,)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
            no_layout($what)
        }
    )*};
}

const UNDESCRIBED: &str = "needs a format that describes itself";

impl<'de> de::Deserializer<'de> for &mut Reader<'de> {
    type Error = Fault;

    numbers! {
        deserialize_i8(i8) visit_i8, deserialize_i16(i16) visit_i16, deserialize_i32(i32) visit_i32,
        deserialize_i64(i64) visit_i64, deserialize_u8(u8) visit_u8, deserialize_u16(u16) visit_u16,
        deserialize_u32(u32) visit_u32, deserialize_u64(u64) visit_u64,
        deserialize_f32(f32) visit_f32, deserialize_f64(f64) visit_f64
    }

    refused! {
        deserialize_i128 "has 128 bits",
        deserialize_u128 "has 128 bits",
        deserialize_char "is a char; C's is a u8",
        deserialize_any UNDESCRIBED,
        deserialize_ignored_any UNDESCRIBED,
        deserialize_identifier UNDESCRIBED,
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.plain()?.array()? != [0])
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let bytes = match self.strings {
            Strings::Cpp => self.plain()?.counted()?,
            Strings::C => match self.counted()? {
                [] => return Err(Fault::custom("a string is NULL; make its type an Option")),
                [text @ .., 0] => self.take(2).map(|_who_frees_it| text)?,
                _ => return Err(Fault::custom("a string has no end; is its dialect Thallium's?")),
            },
        };
        visitor.visit_borrowed_str(str::from_utf8(bytes).map_err(Fault::custom)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let bytes = if self.is_raw { std::mem::take(&mut self.rest) } else { self.counted()? };
        visitor.visit_borrowed_bytes(bytes)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.plain()?.rest.starts_with(&[0; 8]) {
            return self.len().and_then(|_| visitor.visit_none());
        }
        self.is_optional = true;
        let value = visitor.visit_some(&mut *self).map_err(Fault::within::<V::Value>);
        self.is_optional = false;
        value
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.plain().and_then(|_| visitor.visit_unit())
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &'static str, it: V) -> Result<V::Value> {
        self.deserialize_unit(it)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        self.is_raw = name == RAW;
        visitor.visit_newtype_struct(&mut *self).inspect(|_| self.is_raw = false)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.plain()?.len()?;
        visitor.visit_seq(Elements(self, len))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.plain()?.len()?;
        visitor.visit_map(Elements(self, len))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Elements(self.plain()?, len))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: Names,
        it: V,
    ) -> Result<V::Value> {
        let index = u32::from_le_bytes(self.plain()?.array()?);
        it.visit_enum(Variant(index)).map_err(Fault::within::<V::Value>)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// With how many are left.
struct Elements<'a, 'de>(&'a mut Reader<'de>, usize);

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.1)
    }
}

impl<'de> de::MapAccess<'de> for Elements<'_, 'de> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.0)
    }
}

/// One of a C enum's values.
struct Variant(u32);

impl<'de> de::EnumAccess<'de> for Variant {
    type Error = Fault;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(U32Deserializer::new(self.0))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant {
    type Error = Fault;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, _: S) -> Result<S::Value> {
        Err(Fault::NoLayout(HAS_DATA, None))
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, _: V) -> Result<V::Value> {
        Err(Fault::NoLayout(HAS_DATA, None))
    }

    fn struct_variant<V: Visitor<'de>>(self, _: Names, _: V) -> Result<V::Value> {
        Err(Fault::NoLayout(HAS_DATA, None))
    }
}
