//! From Python's objects to values that an engine can encode without the GIL.

use std::fmt::Display;

use petasos::{Bytes, Error, ErrorKind};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PyMemoryView, PySet,
    PyString, PyTuple, PyType,
};
use serde::ser::{SerializeTuple, Serializer};

use super::Type;
use crate::error::{Failure, Result};
use crate::handles::{RemoteRead, RemoteReadWrite, RemoteWrite};

/// As deep as a peer decodes.
const MAX_DEPTH: usize = 128;

#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum Value {
    Unit,
    Bool(bool),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    F32(f32),
    F64(f64),
    Str(String),
    Bytes(Bytes),
    RemoteRead(petasos::RemoteRead),
    RemoteWrite(petasos::RemoteWrite),
    RemoteReadWrite(petasos::RemoteReadWrite),
    Optional(Option<Box<Value>>),
    List(Vec<Value>),
    #[serde(serialize_with = "as_tuple")]
    Tuple(Vec<Value>),
    #[serde(serialize_with = "as_map")]
    Map(Vec<(Value, Value)>),
}

fn as_tuple<S: Serializer>(parts: &[Value], to: S) -> std::result::Result<S::Ok, S::Error> {
    let mut tuple = to.serialize_tuple(parts.len())?;
    parts.iter().try_for_each(|part| tuple.serialize_element(part))?;
    tuple.end()
}

fn as_map<S: Serializer>(pairs: &[(Value, Value)], to: S) -> std::result::Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

/// Makes `object` a value of this type, for the named-field encoding or else the positional one.
pub fn encode(object: &Bound<'_, PyAny>, ty: &Type, named: bool) -> Result<Value> {
    Encoder { named, depth: 0 }.value(object, ty)
}

#[derive(Clone, Copy)]
struct Encoder {
    named: bool,
    depth: usize,
}

impl Encoder {
    fn value(self, object: &Bound<'_, PyAny>, ty: &Type) -> Result<Value> {
        let value = match ty {
            Type::Any => return self.untyped(object),
            Type::None => object.is_none().then_some(Value::Unit),
            Type::Bool => object.extract().ok().map(Value::Bool),
            Type::I8 => object.extract().ok().map(Value::I8),
            Type::I16 => object.extract().ok().map(Value::I16),
            Type::I32 => object.extract().ok().map(Value::I32),
            Type::I64 => object.extract().ok().map(Value::I64),
            Type::U8 => object.extract().ok().map(Value::U8),
            Type::U16 => object.extract().ok().map(Value::U16),
            Type::U32 => object.extract().ok().map(Value::U32),
            Type::U64 => object.extract().ok().map(Value::U64),
            Type::F32 => object.extract().ok().map(Value::F32),
            Type::F64 => object.extract().ok().map(Value::F64),
            Type::Str => object.cast().ok().map(text).transpose()?,
            Type::Bytes => bytes(object)?,
            Type::RemoteRead => handle(object).filter(|it| matches!(it, Value::RemoteRead(_))),
            Type::RemoteWrite => handle(object).filter(|it| matches!(it, Value::RemoteWrite(_))),
            Type::RemoteReadWrite => {
                handle(object).filter(|it| matches!(it, Value::RemoteReadWrite(_)))
            }
            Type::Optional(_) if object.is_none() => Some(Value::Optional(None)),
            Type::Optional(inner) => Some(Value::Optional(Some(self.value(object, inner)?.into()))),
            Type::List(item) if is_list(object) => {
                Some(Value::List(self.items(object, std::iter::repeat(&**item))?))
            }
            Type::Tuple(parts) if is_list(object) && object.len()? == parts.len() => {
                Some(Value::Tuple(self.items(object, parts)?))
            }
            Type::Dict(key, value) => {
                object.cast().ok().map(|dict| self.dict(dict, key, value)).transpose()?
            }
            Type::Dataclass(class, fields) if object.is_instance(class.bind(object.py()))? => {
                let fields = fields.iter().map(|it| (it.attribute.bind(object.py()), &it.ty));
                Some(self.dataclass(object, fields)?)
            }
            Type::Enum(members) => {
                let member = (0..).zip(members).find(|(_, (_, member))| object.is(member));
                member.map(|(index, (name, _))| match self.named {
                    true => Value::Str(name.clone()),
                    false => Value::U32(index),
                })
            }
            Type::List(_) | Type::Tuple(_) | Type::Dataclass(..) => None,
        };
        value.ok_or_else(|| unencodable(format!("{} is not {}", describe(object), ty.name())))
    }

    fn untyped(self, object: &Bound<'_, PyAny>) -> Result<Value> {
        static ENUM: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        static FIELD_NAMES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        if object.is_none() {
            Ok(Value::Unit)
        } else if let Ok(flag) = object.cast::<PyBool>() {
            Ok(Value::Bool(flag.is_true()))
        } else if object.get_type().is_subclass(ENUM.import(py, "enum", "Enum")?)? {
            self.value(&object.getattr(intern!(py, "name"))?, &Type::Str)
        } else if object.is_instance_of::<PyInt>() {
            object.extract().map(Value::U64).or_else(|_| self.value(object, &Type::I64))
        } else if let Ok(number) = object.cast::<PyFloat>() {
            Ok(Value::F64(number.value()))
        } else if let Ok(string) = object.cast() {
            text(string)
        } else if is_list(object) {
            self.items(object, std::iter::repeat(&Type::Any)).map(Value::List)
        } else if let Ok(dict) = object.cast() {
            self.dict(dict, &Type::Any, &Type::Any)
        } else if let Some(value) = handle(object).or(bytes(object)?) {
            Ok(value)
        } else if object.get_type().hasattr(intern!(py, "__dataclass_fields__"))? {
            let field_names = FIELD_NAMES.import(py, "petasos._types", "field_names")?;
            let names: Vec<Bound<'_, PyString>> =
                field_names.call1((object.get_type(),))?.extract()?;
            self.dataclass(object, names.iter().map(|name| (name, &Type::Any)))
        } else {
            // NumPy's scalars and arrays, and those of the libraries that imitate it.
            let cure = match object.getattr_opt(intern!(py, "ndim"))? {
                Some(axes) if axes.eq(0)? => {
                    return self.deeper()?.untyped(&object.call_method0(intern!(py, "item"))?);
                }
                Some(_) => "; expose it and send the handle, or send its tolist()",
                None => "",
            };
            Err(unencodable(format!("{} is not {}{cure}", describe(object), Type::Any.name())))
        }
    }

    fn deeper(self) -> Result<Self> {
        if self.depth == MAX_DEPTH {
            let text = format!("a value is nested more than {MAX_DEPTH} deep, or holds itself");
            return Err(unencodable(text));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn items<'a>(
        self,
        list: &Bound<'_, PyAny>,
        types: impl IntoIterator<Item = &'a Type>,
    ) -> Result<Vec<Value>> {
        let inner = self.deeper()?;
        list.try_iter()?.zip(types).map(|(item, ty)| inner.value(&item?, ty)).collect()
    }

    fn dict(self, dict: &Bound<'_, PyDict>, keys: &Type, values: &Type) -> Result<Value> {
        let inner = self.deeper()?;
        // The loop runs Python's code, so another thread could change the dict itself meanwhile.
        let pairs = dict.copy()?.into_iter();
        let pairs =
            pairs.map(|(key, value)| Ok((inner.value(&key, keys)?, inner.value(&value, values)?)));
        pairs.collect::<Result<_>>().map(Value::Map)
    }

    fn dataclass<'a, 'py: 'a>(
        self,
        object: &Bound<'py, PyAny>,
        fields: impl Iterator<Item = (&'a Bound<'py, PyString>, &'a Type)>,
    ) -> Result<Value> {
        let inner = self.deeper()?;
        let field = |name, ty| {
            let value = inner.value(&object.getattr(name)?, ty);
            value.map_err(|failure| failure.context(format_args!("field {name}")))
        };
        if self.named {
            let pairs = fields.map(|(name, ty)| Ok((text(name)?, field(name, ty)?)));
            pairs.collect::<Result<_>>().map(Value::Map)
        } else {
            fields.map(|(name, ty)| field(name, ty)).collect::<Result<_>>().map(Value::Tuple)
        }
    }
}

fn is_list(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyList>()
        || object.is_instance_of::<PySet>()
        || object.is_instance_of::<PyFrozenSet>()
}

fn text(string: &Bound<'_, PyString>) -> Result<Value> {
    string.to_str().map(|it| Value::Str(it.into())).map_err(unencodable)
}

fn bytes(object: &Bound<'_, PyAny>) -> Result<Option<Value>> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        Ok(Some(Value::Bytes(bytes.as_bytes().into())))
    } else if object.is_instance_of::<PyByteArray>() || object.is_instance_of::<PyMemoryView>() {
        bytes(&object.py().get_type::<PyBytes>().call1((object,))?)
    } else {
        Ok(None)
    }
}

/// A handle is encoded by its own `Serialize`, which is what sends its data or a grant along.
fn handle(object: &Bound<'_, PyAny>) -> Option<Value> {
    if let Ok(handle) = object.cast::<RemoteRead>() {
        Some(Value::RemoteRead(handle.get().0.clone()))
    } else if let Ok(handle) = object.cast::<RemoteWrite>() {
        Some(Value::RemoteWrite(handle.get().0.clone()))
    } else {
        object.cast::<RemoteReadWrite>().ok().map(|it| Value::RemoteReadWrite(it.get().0.clone()))
    }
}

fn describe(object: &Bound<'_, PyAny>) -> String {
    match object.extract::<i128>() {
        Ok(number) => number.to_string(),
        Err(_) => match object.get_type().name() {
            Ok(name) => format!("an object of type {name}"),
            Err(_) => "an object".into(),
        },
    }
}

fn unencodable(text: impl Display) -> Failure {
    Error::new(ErrorKind::Encoding, text).into()
}
