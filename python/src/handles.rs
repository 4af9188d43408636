//! Handles to a peer's memory. Programs see these classes themselves.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use pyo3::types::slice::PySliceIndices;
use serde::Deserialize;
use serde::de::value::{BytesDeserializer, Error as DecodeError};

use crate::error::{Result, invalid};

macro_rules! handle {
    ($(#[doc = $doc:literal])* $name:ident { $($methods:tt)* }) => {
        $(#[doc = $doc])*
        ///
        /// Put it into a call's arguments or reply. `len(handle)` counts its bytes, and
        /// `handle[start:stop]` is a handle to a part of them. Where an RPC does not declare it, it
        /// arrives as `bytes`: pass those to this class.
        #[pyclass(frozen, sequence, module = "petasos")]
        pub struct $name(pub petasos::$name);

        #[pymethods]
        impl $name {
            #[new]
            #[pyo3(signature = (encoded, /))]
            fn new(encoded: &[u8]) -> Result<Self> {
                let from = BytesDeserializer::<DecodeError>::new(encoded);
                Ok(Self(Deserialize::deserialize(from).map_err(invalid)?))
            }

            fn __len__(&self) -> usize {
                usize::try_from(self.0.len()).unwrap_or(usize::MAX)
            }

            fn __getitem__(&self, part: &Bound<'_, PySlice>) -> Result<Self> {
                match part.indices(isize::try_from(self.0.len()).unwrap_or(isize::MAX))? {
                    PySliceIndices { start, stop, step: 1, .. } => {
                        Ok(Self(self.0.slice(start as u64..stop.max(start) as u64)?))
                    }
                    _ => Err(invalid("a slice of a handle cannot have a step").into()),
                }
            }

            fn __repr__(&self) -> String {
                format!("<petasos.{} of {} bytes>", stringify!($name), self.0.len())
            }

            $($methods)*
        }
    };
}

handle! {
    /// A handle to memory that a peer has exposed for reading: the source of a pull.
    RemoteRead {}
}

handle! {
    /// A handle to memory that a peer has exposed for writing: the destination of a push.
    RemoteWrite {}
}

handle! {
    /// A handle to memory that a peer has exposed for both reading and writing.
    RemoteReadWrite {
        /// The same memory, as the source of a pull. It has the same key, which opens both.
        fn reader(&self) -> RemoteRead {
            RemoteRead(self.0.reader())
        }

        /// The same memory, as the destination of a push. It has the same key, which opens both.
        fn writer(&self) -> RemoteWrite {
            RemoteWrite(self.0.writer())
        }
    }
}

/// `object` as a handle of the class `H`, or an error that names the likely cures.
pub fn expect<'a, 'py, H: pyo3::PyTypeInfo>(
    object: &'a Bound<'py, PyAny>,
) -> PyResult<&'a Bound<'py, H>> {
    object.cast().or_else(|_| {
        let (wanted, found) = (object.py().get_type::<H>().name()?, object.get_type().name()?);
        let cure = match found.to_str()? {
            "bytes" => format!("; declare the type in the Rpc, or pass them to {wanted}()"),
            "RemoteReadWrite" => "; use its reader() or its writer()".into(),
            _ => String::new(),
        };
        Err(PyTypeError::new_err(format!("this needs a {wanted}, and not {found}{cure}")))
    })
}
