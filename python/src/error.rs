//! Errors as the exceptions of `petasos._errors`, whose classes have the names of the kinds.

use std::fmt::Display;

use petasos::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// What a method here fails with.
pub type Result<T> = std::result::Result<T, Failure>;

pub enum Failure {
    Petasos(Error),
    Python(PyErr),
}

impl Failure {
    /// As [`Error::context`]. Python's own exceptions stay as they are.
    pub fn context(self, context: impl Display) -> Self {
        match self {
            Self::Petasos(error) => error.context(context).into(),
            other => other,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Petasos(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Petasos(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|it| it, PyErr::from_value))
            }
            Failure::Python(error) => error,
        }
    }
}

pub fn invalid(text: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}

pub fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyType>> {
    Ok(py.import("petasos._errors")?.getattr(name)?.cast_into()?)
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let exception = class(py, &format!("{:?}", error.kind()))?.call1((error.to_string(),))?;
    exception.setattr("may_have_run", error.may_have_run())?;
    exception.setattr("vendor_code", error.vendor_code())?;
    Ok(exception)
}

/// The kind whose class `exception` is an instance of.
pub fn kind_of(exception: &Bound<'_, PyAny>) -> PyResult<ErrorKind> {
    use ErrorKind::*;
    #[rustfmt::skip]
    let kinds = [
        InvalidInput, Unsupported, Unreachable, Disconnected, TimedOut, Cancelled, ShutDown,
        Protocol, VersionMismatch, PermissionDenied, UnknownRpc, Encoding, HandlerFailed, TooLarge,
        Exhausted, Revoked, OutOfRange, Corrupted, Fabric, Io, AlreadyExists, WrongContext,
        Quarantined,
    ];
    for kind in kinds {
        if exception.is_instance(class(exception.py(), &format!("{kind:?}"))?.as_any())? {
            return Ok(kind);
        }
    }
    Ok(Other)
}
