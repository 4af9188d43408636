//! From a message to Python's objects.

use std::cell::Cell;
use std::fmt;

use petasos::{Error, ErrorKind, Undecoded};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};
use serde::Deserialize;
use serde::de::{
    self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Unexpected, Visitor,
};

use super::Type;
use super::types::Field;
use crate::error::{self, Failure};
use crate::handles::{RemoteRead, RemoteReadWrite, RemoteWrite};

type Object<'py> = Bound<'py, PyAny>;

/// Decodes all of `message` as a value of this type.
pub fn decode<'py>(
    py: Python<'py>,
    mut message: Undecoded,
    ty: &Type,
) -> error::Result<Object<'py>> {
    let (named, interrupt) = (message.is_named(), &Cell::new(None));
    if !named && !ty.is_complete() {
        let text = "the message is positional, and the Python side has not declared all of its \
                    type; give that Rpc its args, reply and error, or call it with named fields";
        return Err(Error::new(ErrorKind::Encoding, text).into());
    }
    let object = message.read_with(Decoder { py, ty, named, is_key: false, interrupt });
    let object = object.map_err(|error| interrupt.take().map_or(error.into(), Failure::Python))?;
    message.finish()?;
    Ok(object)
}

#[derive(Clone, Copy)]
struct Decoder<'a, 'py> {
    py: Python<'py>,
    ty: &'a Type,
    named: bool,
    /// Whether it is, or is part of, the key of a dict. A list is then made a tuple.
    is_key: bool,
    /// What was raised meanwhile and is no fault of the message, such as `KeyboardInterrupt`.
    interrupt: &'a Cell<Option<PyErr>>,
}

impl<'a, 'py> Decoder<'a, 'py> {
    fn of(self, ty: &'a Type) -> Self {
        Self { ty, ..self }
    }

    fn checked<T, E: de::Error>(self, result: PyResult<T>) -> Result<T, E> {
        result.map_err(|raised| {
            let error = E::custom(&raised);
            if !raised.is_instance_of::<PyException>(self.py) {
                self.interrupt.set(Some(raised));
            }
            error
        })
    }

    fn object<E: de::Error>(self, value: impl IntoPyObject<'py>) -> Result<Object<'py>, E> {
        self.checked(value.into_bound_py_any(self.py))
    }

    /// The object for a value that the message holds, if it is `expected`. A self-describing format
    /// hands over whatever it has.
    fn scalar<E: de::Error>(
        self,
        expected: bool,
        value: impl IntoPyObject<'py>,
        found: Unexpected<'_>,
    ) -> Result<Object<'py>, E> {
        if expected || matches!(self.ty, Type::Any) {
            self.object(value)
        } else {
            Err(E::invalid_type(found, &self))
        }
    }

    /// The next elements of `list`, one of each type.
    fn parts<'de, A: SeqAccess<'de>>(
        self,
        mut list: A,
        types: impl Iterator<Item = &'a Type>,
    ) -> Result<Vec<Object<'py>>, A::Error> {
        let part = |(index, ty)| {
            let part = list.next_element_seed(self.of(ty))?;
            part.ok_or_else(|| de::Error::invalid_length(index, &self))
        };
        types.enumerate().map(part).collect()
    }

    fn dataclass<E: de::Error>(
        self,
        class: &Py<PyAny>,
        fields: &[Field],
        values: impl IntoIterator<Item = Option<Object<'py>>>,
    ) -> Result<Object<'py>, E> {
        let arguments = PyDict::new(self.py);
        for (field, value) in fields.iter().zip(values) {
            match value {
                None if field.has_default => {}
                None if !matches!(field.ty, Type::Optional(_)) => {
                    return Err(E::custom(format_args!("missing field `{}`", field.name)));
                }
                value => self.checked(arguments.set_item(&field.attribute, value))?,
            }
        }
        self.checked(class.bind(self.py).call((), Some(&arguments)))
    }
}

impl<'de, 'py> DeserializeSeed<'de> for Decoder<'_, 'py> {
    type Value = Object<'py>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Object<'py>, D::Error> {
        match self.ty {
            Type::Any => from.deserialize_any(self),
            Type::None => <()>::deserialize(from).and_then(|()| self.object(self.py.None())),
            Type::Bool => self.object(bool::deserialize(from)?),
            Type::I8 => self.object(i8::deserialize(from)?),
            Type::I16 => self.object(i16::deserialize(from)?),
            Type::I32 => self.object(i32::deserialize(from)?),
            Type::I64 => self.object(i64::deserialize(from)?),
            Type::U8 => self.object(u8::deserialize(from)?),
            Type::U16 => self.object(u16::deserialize(from)?),
            Type::U32 => self.object(u32::deserialize(from)?),
            Type::U64 => self.object(u64::deserialize(from)?),
            Type::F32 => self.object(f32::deserialize(from)?),
            Type::F64 => self.object(f64::deserialize(from)?),
            Type::Str => from.deserialize_str(self),
            Type::Bytes => from.deserialize_bytes(self),
            Type::RemoteRead => self.object(RemoteRead(Deserialize::deserialize(from)?)),
            Type::RemoteWrite => self.object(RemoteWrite(Deserialize::deserialize(from)?)),
            Type::RemoteReadWrite => self.object(RemoteReadWrite(Deserialize::deserialize(from)?)),
            Type::Optional(_) => from.deserialize_option(self),
            Type::List(_) => from.deserialize_seq(self),
            Type::Dict(..) => from.deserialize_map(self),
            Type::Tuple(parts) => from.deserialize_tuple(parts.len(), self),
            Type::Dataclass(..) if self.named => from.deserialize_any(self),
            Type::Dataclass(_, fields) => from.deserialize_tuple(fields.len(), self),
            Type::Enum(members) => {
                let member = if self.named {
                    let name = String::deserialize(from)?;
                    members.iter().find(|member| member.0 == name).ok_or(name)
                } else {
                    let index = u32::deserialize(from)?;
                    members.get(index as usize).ok_or_else(|| index.to_string())
                };
                let unknown = |it| de::Error::custom(format_args!("unknown variant `{it}`"));
                self.object(&member.map_err(unknown)?.1)
            }
        }
    }
}

impl<'de, 'py> Visitor<'de> for Decoder<'_, 'py> {
    type Value = Object<'py>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.ty.name())
    }

    fn visit_unit<E: de::Error>(self) -> Result<Object<'py>, E> {
        self.scalar(false, self.py.None(), Unexpected::Unit)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Object<'py>, E> {
        self.scalar(false, value, Unexpected::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Object<'py>, E> {
        self.scalar(false, value, Unexpected::Signed(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Object<'py>, E> {
        self.scalar(false, value, Unexpected::Unsigned(value))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Object<'py>, E> {
        self.scalar(false, value, Unexpected::Float(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Object<'py>, E> {
        // PyO3's own conversions panic when memory runs out.
        let object = pyo3::types::PyString::from_bytes(self.py, text.as_bytes());
        self.scalar(matches!(self.ty, Type::Str), self.checked(object)?, Unexpected::Other("text"))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Object<'py>, E> {
        let object = PyBytes::new_with(self.py, bytes.len(), |it| Ok(it.copy_from_slice(bytes)));
        self.scalar(matches!(self.ty, Type::Bytes), self.checked(object)?, Unexpected::Bytes(&[]))
    }

    fn visit_none<E: de::Error>(self) -> Result<Object<'py>, E> {
        self.object(self.py.None())
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<Object<'py>, D::Error> {
        match self.ty {
            Type::Optional(inner) => self.of(inner).deserialize(from),
            _ => Err(de::Error::invalid_type(Unexpected::Option, &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Object<'py>, A::Error> {
        let item = match self.ty {
            Type::Any => self,
            Type::List(item) => self.of(item),
            Type::Tuple(types) => {
                let tuple = PyTuple::new(self.py, self.parts(list, types.iter())?);
                return self.checked(tuple).map(Bound::into_any);
            }
            Type::Dataclass(class, fields) => {
                let values = self.parts(list, fields.iter().map(|field| &field.ty))?;
                return self.dataclass(class, fields, values.into_iter().map(Some));
            }
            // How Rust sends a `Vec<u8>` with named fields.
            Type::Bytes => {
                let bytes = std::iter::from_fn(|| list.next_element().transpose());
                return self.visit_bytes(&bytes.collect::<Result<Vec<u8>, _>>()?);
            }
            _ => return Err(de::Error::invalid_type(Unexpected::Seq, &self)),
        };
        let items = PyList::empty(self.py);
        while let Some(item) = list.next_element_seed(item)? {
            self.checked(items.append(item))?;
        }
        Ok(if self.is_key { items.to_tuple().into_any() } else { items.into_any() })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'py>, A::Error> {
        let (keys, values) = match self.ty {
            Type::Any => (self, self),
            Type::Dict(keys, values) => (self.of(keys), self.of(values)),
            Type::Dataclass(class, fields) => {
                let mut values = vec![None; fields.len()];
                while let Some(name) = map.next_key::<String>()? {
                    match fields.iter().zip(&mut values).find(|(field, _)| field.name == name) {
                        Some((it, value)) => *value = Some(map.next_value_seed(self.of(&it.ty))?),
                        None => _ = map.next_value::<IgnoredAny>()?,
                    }
                }
                return self.dataclass(class, fields, values);
            }
            _ => return Err(de::Error::invalid_type(Unexpected::Map, &self)),
        };
        let dict = PyDict::new(self.py);
        while let Some((key, value)) = map.next_entry_seed(Self { is_key: true, ..keys }, values)? {
            self.checked(dict.set_item(key, value))?;
        }
        Ok(dict.into_any())
    }
}
