//! Encoding.

use petasos_bulk::mercury::{WANTED, Wanted};
use petasos_na::Payload;
use serde::ser::{self, Error as _, Impossible, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::{BOUND, Fault, HAS_DATA, Hole, NO_MEMORY, NOT_A_POINTER, RAW, Strings};

type Result<T = ()> = std::result::Result<T, Fault>;

pub(super) struct Writer<'a> {
    to: &'a mut Payload,
    start: usize,
    strings: Strings,
    holes: Vec<Hole>,
    /// What the newtypes and options around the next value say of it.
    bytes_are: Option<&'static str>,
    is_bound: bool,
    is_optional: bool,
}

impl<'a> Writer<'a> {
    pub fn new(to: &'a mut Payload, strings: Strings) -> Self {
        let (start, (holes, bytes_are, is_bound, is_optional)) = (to.len(), Default::default());
        Self { to, start, strings, holes, bytes_are, is_bound, is_optional }
    }

    pub fn write<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        value.serialize(self).map_err(Fault::within::<T>)
    }

    pub fn finish(mut self) -> Result {
        let holes = std::mem::take(&mut self.holes);
        self.put(holes.as_bytes()).and_then(|()| self.put_len(holes.len()))
    }

    fn put(&mut self, bytes: &[u8]) -> Result {
        self.to.append(bytes).map_err(|_| Fault::custom(NO_MEMORY))
    }

    fn put_len(&mut self, len: usize) -> Result {
        self.put(&(len as u64).to_le_bytes())
    }

    /// Begins a value that cannot be null.
    fn plain(&mut self) -> Result<&mut Self> {
        if self.is_optional { Err(Fault::NoLayout(NOT_A_POINTER, None)) } else { Ok(self) }
    }

    fn counted(&mut self, len: Option<usize>) -> Result<&mut Self> {
        let len = len.ok_or(Fault::NoLayout("is a list or a map of unknown length", None))?;
        self.plain()?.put_len(len).map(|()| self)
    }
}

macro_rules! numbers {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(self, value: $type) -> Result {
            self.plain()?.put(&value.to_le_bytes())
        }
    )*};
}

impl<'a> ser::Serializer for &mut Writer<'a> {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Impossible<(), Fault>;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Impossible<(), Fault>;

    numbers! {
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_f32(f32), serialize_f64(f64)
    }

    fn serialize_bool(self, value: bool) -> Result {
        self.serialize_u8(value.into())
    }

    fn serialize_i128(self, _: i128) -> Result {
        self.serialize_u128(0)
    }

    fn serialize_u128(self, _: u128) -> Result {
        Err(Fault::NoLayout("has 128 bits", None))
    }

    fn serialize_char(self, _: char) -> Result {
        Err(Fault::NoLayout("is a char; C's is a u8", None))
    }

    fn serialize_str(self, text: &str) -> Result {
        if self.strings == Strings::Cpp {
            return self.counted(Some(text.len()))?.put(text.as_bytes());
        } else if text.contains('\0') {
            return Err(Fault::custom("a string has a zero byte, which would end it in C"));
        }
        // The zero that ends it, and two flags that say who frees it.
        self.put_len(text.len() + 1)?;
        self.put(text.as_bytes()).and_then(|()| self.put(&[0; 3]))
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result {
        match (self.bytes_are.take(), Wanted::read_from_bytes(bytes)) {
            (Some(WANTED), Ok(wanted)) => {
                let at = ((self.to.len() - self.start) as u64).into();
                Ok(self.holes.push(Hole { at, is_bound: self.is_bound.into(), wanted }))
            }
            (Some(RAW), _) => self.plain()?.put(bytes),
            _ => self.put_len(bytes.len()).and_then(|()| self.put(bytes)),
        }
    }

    fn serialize_none(self) -> Result {
        self.plain()?.put_len(0)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.plain()?.is_optional = true;
        value.serialize(&mut *self).map(|()| self.is_optional = false)
    }

    fn serialize_unit(self) -> Result {
        self.plain().map(drop)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, index: u32, _: &'static str) -> Result {
        self.serialize_u32(index)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &'static str, it: &T) -> Result {
        let was_bound = self.is_bound;
        (self.bytes_are, self.is_bound) = (Some(name), was_bound || name == BOUND);
        it.serialize(&mut *self).map(|()| (self.bytes_are, self.is_bound) = (None, was_bound))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        _: &T,
    ) -> Result {
        Err(Fault::NoLayout(HAS_DATA, None))
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self> {
        self.counted(len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self> {
        self.counted(len)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        self.plain()
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Self> {
        self.plain()
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Self> {
        self.plain()
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        _: usize,
    ) -> Result<Self::SerializeTupleVariant> {
        Err(Fault::NoLayout(HAS_DATA, None))
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        _: usize,
    ) -> Result<Self::SerializeStructVariant> {
        Err(Fault::NoLayout(HAS_DATA, None))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! compounds {
    ($($trait:ident { $($method:ident($($name:ty)?)),* })*) => {$(
        impl ser::$trait for &mut Writer<'_> {
            type Ok = ();
            type Error = Fault;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result {
                self.write(value)
            })*

            fn end(self) -> Result {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeStruct { serialize_field(&'static str) }
    SerializeMap { serialize_key(), serialize_value() }
}
