//! A call as its handler sees it, and the answer that the handler gives.

use std::sync::Mutex;

use petasos::{Call, Error, Responder, Undecoded};
use pyo3::prelude::*;
use serde::{Serialize, Serializer};

use crate::codec::{Type, Value, decode, encode};
use crate::error::{Result, invalid, kind_of};
use crate::lock;
use crate::peer::Peer;
use crate::pending::Pending;
use crate::remote::Remote;
use crate::rpc::Rpc;

pub type Answer = std::result::Result<Value, Refusal>;

/// What a handler gives in place of a reply.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Refusal {
    Error(Error),
    Value(Value),
    /// What the RPC's error type cannot express.
    #[serde(serialize_with = "fail_the_call")]
    Crash(String),
}

/// An uncaught exception is Python's panic, and unwinding is how a handler fails its call whatever the
/// RPC's error type. The engine catches it at once, and no panic hook runs.
fn fail_the_call<S: Serializer>(text: &str, _: S) -> std::result::Result<S::Ok, S::Error> {
    std::panic::resume_unwind(Box::new(text.to_owned()))
}

enum Duty {
    /// The worker takes the answer when the handler returns.
    Return(Option<Answer>),
    Send(Responder<Value, Refusal>),
}

#[pyclass(frozen, module = "petasos._native")]
pub struct Request {
    pub call: Call,
    rpc: Rpc,
    named: bool,
    args: Mutex<Option<Undecoded>>,
    /// `None` once the answer has gone.
    duty: Mutex<Option<Duty>>,
}

impl Request {
    /// One for a worker, which ends it with [`take_answer`](Self::take_answer).
    pub fn new(rpc: Rpc, call: Call, args: Undecoded) -> Self {
        let (named, duty) = (args.is_named(), Mutex::new(Some(Duty::Return(None))));
        Self { call, rpc, named, args: Mutex::new(Some(args)), duty }
    }

    /// The same for an event loop, which answers when it can.
    pub fn deferred(self, responder: Responder<Value, Refusal>) -> Self {
        Self { duty: Mutex::new(Some(Duty::Send(responder))), ..self }
    }

    pub fn take_answer(&self) -> Option<Answer> {
        match lock(&self.duty).take() {
            Some(Duty::Return(answer)) => answer,
            _ => None,
        }
    }

    /// Only the first answer counts.
    fn answer(&self, answer: Answer) {
        let duty = lock(&self.duty).take();
        match duty {
            Some(Duty::Send(responder)) => responder.send(answer),
            Some(Duty::Return(first)) => {
                let duty = Duty::Return(first.or(Some(answer)));
                *lock(&self.duty) = Some(duty);
            }
            None => {}
        }
    }

    pub fn refuse_with(&self, error: Error) {
        self.answer(Err(match self.rpc.0.error {
            None => Refusal::Error(error),
            Some(_) => Refusal::Crash(format!("{error:?}")),
        }));
    }

    fn encode(&self, object: &Bound<'_, PyAny>, ty: &Type) -> Result<Value> {
        if !self.named && !ty.is_complete() {
            let text = "the call is positional, and the Python side has not declared all of the \
                        type of its answer; give that Rpc its reply and error";
            return Err(Error::new(petasos::ErrorKind::Encoding, text).into());
        }
        encode(object, ty, self.named).map_err(|it| it.context("cannot encode the reply"))
    }
}

#[pymethods]
impl Request {
    fn take_args<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let args = lock(&self.args).take().ok_or_else(|| invalid("they were already taken"))?;
        let decoded = decode(py, args, &self.rpc.0.args);
        decoded.map_err(|it| it.context("the peer cannot decode the arguments"))
    }

    fn reply(&self, value: &Bound<'_, PyAny>) -> Result<()> {
        Ok(self.answer(Ok(self.encode(value, &self.rpc.0.reply)?)))
    }

    /// Answers with an application error of the RPC's own type.
    fn reply_error(&self, value: &Bound<'_, PyAny>) -> Result<()> {
        let value = self.encode(value, self.rpc.0.error.as_ref().unwrap_or(&Type::Any))?;
        Ok(self.answer(Err(Refusal::Value(value))))
    }

    /// Answers with a `petasos.Error`.
    fn refuse(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        Ok(self.refuse_with(Error::new(kind_of(error)?, error.str()?.to_string_lossy())))
    }

    fn crash(&self, text: &Bound<'_, pyo3::types::PyString>) {
        self.answer(Err(Refusal::Crash(text.to_string_lossy().into())));
    }

    fn caller(&self) -> (String, &str, Option<u32>, Option<u32>) {
        let caller = self.call.caller();
        (caller.addr().to_string(), caller.transport(), caller.uid(), caller.pid())
    }

    fn peer(&self) -> Peer {
        Peer::new(self.call.engine(), self.call.peer())
    }

    fn remote(&self) -> Remote {
        Remote::of_call(self.call.clone())
    }

    fn remaining(&self) -> f64 {
        self.call.remaining().as_secs_f64()
    }

    fn check(&self) -> Result<()> {
        Ok(self.call.check()?)
    }

    fn cancelled(&self) -> Pending {
        Pending::of_nothing(self.call.engine(), self.call.cancelled().start())
    }
}
