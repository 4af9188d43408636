//! An RPC with its declared types, and what a caller makes of its reply.

use std::sync::Arc;

use petasos::{CallError, Error, Undecoded};
use pyo3::prelude::*;

use crate::codec::{Type, Value, decode, encode};
use crate::error::{self, Failure, Result};

#[pyclass(frozen, module = "petasos._native")]
#[derive(Clone)]
pub struct Rpc(pub Arc<Definition>);

pub struct Definition {
    name: &'static str,
    version: u16,
    service: u16,
    idempotent: bool,
    max_calls: Option<usize>,
    /// How this side calls it.
    named: bool,
    pub args: Type,
    pub reply: Type,
    /// `None` for the default, which is `petasos::Error`.
    pub error: Option<Type>,
}

#[pymethods]
impl Rpc {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of the Python class")]
    fn new(
        name: &str,
        args: &Bound<'_, PyAny>,
        reply: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyAny>>,
        version: u16,
        service: u16,
        named: bool,
        idempotent: bool,
        max_calls: Option<usize>,
    ) -> PyResult<Self> {
        let (args, reply) = (Type::new(args)?, Type::new(reply)?);
        let error = error.map(Type::new).transpose()?;
        let named = named || ![&args, &reply].into_iter().chain(&error).all(Type::is_complete);
        let name = petasos::Rpc::<(), ()>::with_name(name).name();
        let definition =
            Definition { name, version, service, idempotent, max_calls, named, args, reply, error };
        Ok(Self(Arc::new(definition)))
    }
}

impl Definition {
    /// The library's RPC, with the types that one side handles it by.
    pub fn typed<A, R, E>(&self) -> petasos::Rpc<A, R, E> {
        let rpc = petasos::Rpc::new(self.name).version(self.version).service(self.service);
        let rpc = if self.named { rpc.named() } else { rpc };
        let rpc = if self.idempotent { rpc.idempotent() } else { rpc };
        self.max_calls.map_or(rpc, |count| rpc.max_calls(count))
    }

    pub fn encode_args(&self, args: &Bound<'_, PyAny>) -> Result<Value> {
        let encoded = encode(args, &self.args, self.named);
        encoded.map_err(|failure| self.explain(failure, "cannot encode the arguments"))
    }

    /// The reply as an object, or else the exception for the caller.
    pub fn decode_reply(
        &self,
        py: Python<'_>,
        result: std::result::Result<Undecoded, CallError<Undecoded>>,
    ) -> Result<Py<PyAny>> {
        let decode = |message, ty| {
            decode(py, message, ty).map_err(|it| {
                match self.explain(it, "cannot decode the reply") {
                    Failure::Petasos(error) => from_handler(error),
                    other => other,
                }
            })
        };
        let message = match result {
            Ok(reply) => return decode(reply, &self.reply).map(Bound::unbind),
            Err(CallError::Failed(error)) => return Err(error.into()),
            Err(CallError::App(message)) => message,
        };
        let mut trial = message.clone();
        if self.error.is_none()
            && let (Ok(error), Ok(())) = (trial.read(), trial.finish())
        {
            return Err(from_handler(error));
        }
        let value = decode(message, self.error.as_ref().unwrap_or(&Type::Any))?;
        Err(PyErr::from_value(error::class(py, "AppError")?.call1((value,))?).into())
    }

    fn explain(&self, failure: Failure, what: &str) -> Failure {
        failure.context(format_args!("call \"{}\" failed: {what}", self.name))
    }
}

/// An error that says that the handler ran.
fn from_handler(error: Error) -> Failure {
    Error::from(CallError::App(error)).into()
}
