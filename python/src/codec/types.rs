//! The declared types of an RPC, as `petasos._types` describes them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

pub enum Type {
    /// Whatever the value, or the message, says that it is.
    Any,
    None,
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F32,
    F64,
    Str,
    Bytes,
    RemoteRead,
    RemoteWrite,
    RemoteReadWrite,
    Optional(Box<Type>),
    List(Box<Type>),
    Dict(Box<Type>, Box<Type>),
    Tuple(Vec<Type>),
    Dataclass(Py<PyAny>, Vec<Field>),
    /// The names and the members, in order.
    Enum(Vec<(String, Py<PyAny>)>),
}

pub struct Field {
    pub name: String,
    /// The same, as Python takes it.
    pub attribute: Py<PyString>,
    pub ty: Type,
    pub has_default: bool,
}

impl Type {
    /// Reads a description: a tuple of a tag and its parts.
    pub fn new(description: &Bound<'_, PyAny>) -> PyResult<Self> {
        let part = |index: usize| description.get_item(index);
        let inner = |index| Self::new(&part(index)?).map(Box::new);
        Ok(match &*part(0)?.extract::<String>()? {
            "any" => Self::Any,
            "none" => Self::None,
            "bool" => Self::Bool,
            "i8" => Self::I8,
            "i16" => Self::I16,
            "i32" => Self::I32,
            "i64" => Self::I64,
            "u8" => Self::U8,
            "u16" => Self::U16,
            "u32" => Self::U32,
            "u64" => Self::U64,
            "f32" => Self::F32,
            "f64" => Self::F64,
            "str" => Self::Str,
            "bytes" => Self::Bytes,
            "RemoteRead" => Self::RemoteRead,
            "RemoteWrite" => Self::RemoteWrite,
            "RemoteReadWrite" => Self::RemoteReadWrite,
            "optional" => Self::Optional(inner(1)?),
            "list" => Self::List(inner(1)?),
            "dict" => Self::Dict(inner(1)?, inner(2)?),
            "tuple" => Self::Tuple(each(&part(1)?, Self::new)?),
            "dataclass" => Self::Dataclass(part(1)?.unbind(), each(&part(2)?, Field::new)?),
            "enum" => Self::Enum(part(1)?.extract()?),
            other => return Err(PyValueError::new_err(format!("no type has the tag {other}"))),
        })
    }

    /// Whether it leaves nothing for a message to say, as the positional encoding needs.
    pub fn is_complete(&self) -> bool {
        match self {
            Self::Any => false,
            Self::Optional(inner) | Self::List(inner) => inner.is_complete(),
            Self::Dict(key, value) => key.is_complete() && value.is_complete(),
            Self::Tuple(parts) => parts.iter().all(Self::is_complete),
            Self::Dataclass(_, fields) => fields.iter().all(|field| field.ty.is_complete()),
            _ => true,
        }
    }

    /// What a value of it is called in an error.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Any => "an ordinary value",
            Self::None => "None",
            Self::Bool => "a bool",
            Self::I8 => "an i8",
            Self::I16 => "an i16",
            Self::I32 => "an i32",
            Self::I64 => "an i64",
            Self::U8 => "a u8",
            Self::U16 => "a u16",
            Self::U32 => "a u32",
            Self::U64 => "a u64",
            Self::F32 | Self::F64 => "a float",
            Self::Str => "a str",
            Self::Bytes => "bytes",
            Self::RemoteRead => "a RemoteRead",
            Self::RemoteWrite => "a RemoteWrite",
            Self::RemoteReadWrite => "a RemoteReadWrite",
            Self::Optional(inner) => inner.name(),
            Self::List(_) => "a list",
            Self::Dict(..) => "a dict",
            Self::Tuple(_) => "a tuple of the declared length",
            Self::Dataclass(..) => "the declared dataclass",
            Self::Enum(_) => "a member of the declared enum",
        }
    }
}

impl Field {
    fn new(description: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (name, ty, has_default): (String, Bound<'_, PyAny>, bool) = description.extract()?;
        let attribute = PyString::intern(description.py(), &name).unbind();
        Ok(Self { name, attribute, ty: Type::new(&ty)?, has_default })
    }
}

fn each<T>(
    list: &Bound<'_, PyAny>,
    read: fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    list.try_iter()?.map(|item| read(&item?)).collect()
}
