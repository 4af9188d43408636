//! A wrapper around every part of a serde deserializer, which bounds what hostile bytes can cost.
//!
//! It limits nesting, and the memory of lists and maps. And it has strings and bytes borrowed from
//! the input, so that their lengths are checked before anything is allocated. Serde's own types abort
//! if memory runs out, so before a large one is made it checks that there is room.

use std::cell::Cell;
use std::fmt;

use petasos_na::{check_room, copy};
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

pub(super) const MAX_DEPTH: u16 = 128;
/// Lists and maps may take this much memory, and `EXPANSION` times the input beyond it.
const BASE_MEMORY: usize = 64 << 20;
const EXPANSION: usize = 32;
/// What an element is charged at least, so that empty ones cannot go on for ever.
const MIN_CHARGE: usize = 16;
/// Room is checked for values of this size and more.
const LARGE: usize = 64 << 10;
/// A list that doubles as it grows may take three times its size meanwhile, and a hash table more.
const GROWTH: usize = 4;

/// An error's text is all that serde passes on.
pub(super) const NO_MEMORY: &str = "the process is out of memory";

/// A copy of bytes that are being decoded.
pub(crate) fn owned<E: Error>(bytes: &[u8]) -> Result<Vec<u8>, E> {
    let mut owned = Vec::new();
    owned.try_reserve_exact(bytes.len()).map_err(|_| E::custom(NO_MEMORY))?;
    copy::append(&mut owned, bytes);
    Ok(owned)
}

#[inline]
fn make_room<E: Error>(len: usize) -> Result<(), E> {
    if len >= LARGE && check_room(len).is_err() { Err(E::custom(NO_MEMORY)) } else { Ok(()) }
}

pub(super) struct Budget {
    input: usize,
    memory: Cell<usize>,
}

impl Budget {
    #[inline]
    pub fn new(input: usize) -> Self {
        Self {
            input,
            memory: Cell::new(input.saturating_mul(EXPANSION).saturating_add(BASE_MEMORY)),
        }
    }
}

pub(super) struct Guarded<'a, T> {
    inner: T,
    level: Level<'a>,
}

#[derive(Clone, Copy)]
struct Level<'a> {
    budget: &'a Budget,
    depth: u16,
    /// Whether the input, not the type, says how many elements there are.
    open_ended: bool,
    /// How many there have been.
    elements: usize,
}

impl<'a, T> Guarded<'a, T> {
    #[inline]
    pub fn new(inner: T, budget: &'a Budget) -> Self {
        Self { inner, level: Level { budget, depth: 0, open_ended: false, elements: 0 } }
    }
}

impl<'a> Level<'a> {
    #[inline]
    fn guard<T>(self, inner: T) -> Guarded<'a, T> {
        Guarded { inner, level: self }
    }

    #[inline]
    fn descend<T, E: Error>(self, inner: T, open_ended: bool) -> Result<Guarded<'a, T>, E> {
        if self.depth >= MAX_DEPTH {
            return Err(E::custom(format_args!("a value is nested more than {MAX_DEPTH} deep")));
        }
        Ok(Self { depth: self.depth + 1, open_ended, ..self }.guard(inner))
    }

    #[inline]
    fn charge<T, E: Error>(self) -> Result<(), E> {
        if self.open_ended {
            let left = self.budget.memory.get().checked_sub(size_of::<T>().max(MIN_CHARGE));
            self.budget
                .memory
                .set(left.ok_or_else(|| E::custom("a value would take too much memory"))?);
        }
        Ok(())
    }

    /// The level of a list or a map that has had no elements.
    #[inline]
    fn fresh(self) -> Self {
        Self { elements: 0, ..self }
    }

    /// Counts an element of `size` bytes. Each time that their number has doubled, it checks that there
    /// is room for more. The number that the input claims says nothing of that.
    #[inline]
    fn check<E: Error>(&mut self, size: usize) -> Result<(), E> {
        self.elements += 1;
        let doubled = self.open_ended && self.elements.is_power_of_two();
        if doubled { make_room((GROWTH * size).saturating_mul(self.elements)) } else { Ok(()) }
    }

    /// Types reserve room by this, and some of them trust it.
    #[inline]
    fn hint(self, claimed: Option<usize>) -> Option<usize> {
        claimed
            .map(|claimed| if self.open_ended { claimed.min(self.budget.input) } else { claimed })
    }
}

impl<'de, T: DeserializeSeed<'de>> DeserializeSeed<'de> for Guarded<'_, T> {
    type Value = T::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T::Value, D::Error> {
        self.inner.deserialize(self.level.guard(deserializer))
    }
}

macro_rules! leaves {
    ($($method:ident),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, T::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

macro_rules! branches {
    ($($method:ident($($argument:ident: $type:ty),*) $open_ended:literal;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, T::Error> {
            self.inner.$method($($argument,)* self.level.descend(visitor, $open_ended)?)
        }
    )*};
}

type Names = &'static [&'static str];

impl<'de, T: Deserializer<'de>> Deserializer<'de> for Guarded<'_, T> {
    type Error = T::Error;

    leaves! {
        deserialize_bool, deserialize_char, deserialize_unit, deserialize_f32, deserialize_f64,
        deserialize_i8, deserialize_i16, deserialize_i32, deserialize_i64, deserialize_i128,
        deserialize_u8, deserialize_u16, deserialize_u32, deserialize_u64, deserialize_u128,
        deserialize_str, deserialize_bytes, deserialize_identifier, deserialize_ignored_any
    }

    branches! {
        deserialize_any() true;
        deserialize_seq() true;
        deserialize_map() true;
        deserialize_option() false;
        deserialize_tuple(len: usize) false;
        deserialize_newtype_struct(name: &'static str) false;
        deserialize_tuple_struct(name: &'static str, len: usize) false;
        deserialize_struct(name: &'static str, fields: Names) false;
        deserialize_enum(name: &'static str, variants: Names) false;
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, T::Error> {
        self.inner.deserialize_str(self.level.guard(visitor))
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, T::Error> {
        self.inner.deserialize_bytes(self.level.guard(visitor))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, T::Error> {
        self.inner.deserialize_unit_struct(name, visitor)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! scalars {
    ($($method:ident($($value:ident: $type:ty)?)),*) => {$(
        #[inline]
        fn $method<E: Error>(self, $($value: $type)?) -> Result<T::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, T: Visitor<'de>> Visitor<'de> for Guarded<'_, T> {
    type Value = T::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    #[inline]
    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<T::Value, E> {
        make_room(text.len()).and_then(|()| self.inner.visit_borrowed_str(text))
    }

    #[inline]
    fn visit_borrowed_bytes<E: Error>(self, bytes: &'de [u8]) -> Result<T::Value, E> {
        make_room(bytes.len()).and_then(|()| self.inner.visit_borrowed_bytes(bytes))
    }

    scalars! {
        visit_none(), visit_unit(), visit_bool(value: bool), visit_f32(value: f32), visit_f64(value: f64),
        visit_i8(value: i8), visit_i16(value: i16), visit_i32(value: i32), visit_i64(value: i64),
        visit_u8(value: u8), visit_u16(value: u16), visit_u32(value: u32), visit_u64(value: u64)
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<T::Value, D::Error> {
        self.inner.visit_some(self.level.guard(value))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<T::Value, D::Error> {
        self.inner.visit_newtype_struct(self.level.guard(value))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<T::Value, A::Error> {
        self.inner.visit_seq(self.level.fresh().guard(list))
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T::Value, A::Error> {
        self.inner.visit_map(self.level.fresh().guard(map))
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<T::Value, A::Error> {
        self.inner.visit_enum(self.level.guard(variant))
    }
}

impl<'de, T: SeqAccess<'de>> SeqAccess<'de> for Guarded<'_, T> {
    type Error = T::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, T::Error> {
        self.level.check(size_of::<S::Value>())?;
        let element = self.inner.next_element_seed(self.level.guard(seed))?;
        element.iter().try_for_each(|_| self.level.charge::<S::Value, _>())?;
        Ok(element)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.level.hint(self.inner.size_hint())
    }
}

impl<'de, T: MapAccess<'de>> MapAccess<'de> for Guarded<'_, T> {
    type Error = T::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, T::Error> {
        let key = self.inner.next_key_seed(self.level.guard(seed))?;
        key.iter().try_for_each(|_| self.level.charge::<S::Value, _>())?;
        Ok(key)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, T::Error> {
        self.level.check(size_of::<S::Value>() + MIN_CHARGE)?;
        self.level.charge::<S::Value, _>()?;
        self.inner.next_value_seed(self.level.guard(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.level.hint(self.inner.size_hint())
    }
}

impl<'de, 'a, T: EnumAccess<'de>> EnumAccess<'de> for Guarded<'a, T> {
    type Error = T::Error;
    type Variant = Guarded<'a, T::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), T::Error> {
        let (index, variant) = self.inner.variant_seed(seed)?;
        Ok((index, self.level.guard(variant)))
    }
}

impl<'de, T: VariantAccess<'de>> VariantAccess<'de> for Guarded<'_, T> {
    type Error = T::Error;

    fn unit_variant(self) -> Result<(), T::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, T::Error> {
        self.inner.newtype_variant_seed(self.level.guard(seed))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, T::Error> {
        self.inner.tuple_variant(len, self.level.guard(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, T::Error> {
        self.inner.struct_variant(fields, self.level.guard(visitor))
    }
}
