//! Answering a call exactly once, whatever its handler does.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Payload, Result, as_handler_error, catch, log};
use serde::Serialize;
use tracing::Span;

use super::Call;
use super::call::Caller;
use super::registry::Entry;
use super::stats::Tally;
use crate::codec;
use crate::reactor::Reactor;
use crate::reactor::state::{Fate, Request, Served, Verdict};
use crate::rpc::{APPLICATION_ERROR, OK};

/// A longer reply goes to the reactor at once, since only there does it count against the limits.
const MAX_BATCHED: usize = 16 << 10;

/// A call during its dispatch. Most are answered then, and never need an [`Answer`].
pub(super) struct Serving<'a> {
    pub caller: &'a Arc<Caller>,
    pub entry: &'a Entry,
    pub request: &'a mut Request,
    /// `None` if this call is not among those that are timed.
    pub started: Option<Time>,
    /// Once it is answered, whether it succeeded.
    pub succeeded: Option<bool>,
}

impl Serving<'_> {
    /// The call, for its handler.
    #[inline]
    pub fn call(&self) -> Call {
        Call::new(self.caller.clone(), self.request.served.call)
    }

    #[inline]
    pub fn span(&self) -> Span {
        tracing::debug_span!("call", rpc = self.entry.name, peer = %self.caller.info)
    }

    /// Answers with the reply that was encoded in the request's buffer, or with why there is none.
    #[inline]
    pub fn answer(&mut self, verdict: Verdict) {
        self.succeeded = Some(matches!(verdict, Ok(true)));
        let (verdict, request) =
            (verdict.map_err(|error| logged(self.entry.name, error)), &mut *self.request);
        if request.payload.len() <= MAX_BATCHED {
            return request.fate = Fate::Answered(verdict);
        }
        request.fate = Fate::Deferred;
        self.caller.engine.0.anchor.answer(
            &request.served,
            verdict,
            std::mem::take(&mut request.payload),
        );
    }

    /// Takes on the duty to answer later.
    pub fn defer(&mut self) -> Answer {
        let reactor = Arc::clone(&**self.caller.engine.0.anchor);
        let (name, tally) = (self.entry.name, self.entry.tally.clone());
        let started = self.started.unwrap_or_else(|| reactor.now());
        self.request.fate = Fate::Deferred;
        Answer { reactor, name, tally, served: Some(self.request.served), started }
    }
}

/// Makes the reply in an empty `buffer`. This runs the program's code.
#[inline]
pub(super) fn encode<R: Serialize, E: Serialize>(
    result: &Result<R, E>,
    one_way: bool,
    buffer: &mut Payload,
) -> Verdict {
    let encoded =
        buffer.append(&[if result.is_ok() { OK } else { APPLICATION_ERROR }]).and_then(|()| {
            match result {
                _ if one_way => Ok(()),
                Ok(value) => codec::encode(value, buffer),
                Err(error) => as_handler_error(|| codec::encode(error, buffer)),
            }
        });
    encoded.map_err(|error| error.context("cannot encode the reply").mark_as_run())?;
    Ok(result.is_ok())
}

#[cold]
pub(super) fn logged(name: &'static str, error: Error) -> Error {
    log!(debug, rpc = name, %error, "a call failed");
    error
}

/// The duty to answer a call. Dropping it answers with an error.
pub(super) struct Answer {
    reactor: Arc<Reactor>,
    name: &'static str,
    tally: Arc<Tally>,
    /// `None` once it has answered.
    served: Option<Served>,
    started: Time,
}

impl Answer {
    /// Answers with what the handler returned, or with why it returned nothing.
    pub fn send<R: Serialize, E: Serialize>(&mut self, result: Result<Result<R, E>>) {
        if let Some(served) = self.served.take() {
            let mut buffer = Payload::new();
            let verdict = contain(|| encode(&result?, served.one_way, &mut buffer));
            let time = self.reactor.now() - self.started;
            self.tally.record(time, 1, matches!(verdict, Ok(true)));
            self.tally.learn(time);
            self.reactor.answer(&served, verdict.map_err(|error| logged(self.name, error)), buffer);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if self.served.is_some() {
            let what =
                if std::thread::panicking() { "panicked" } else { "was dropped without a reply" };
            let error = Error::new(ErrorKind::HandlerFailed, format_args!("the handler {what}"));
            self.send::<(), ()>(Err(error.mark_as_run()));
        }
    }
}

/// Runs the program's code, and turns a panic into the error for the caller.
#[inline]
pub(super) fn contain<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(code).unwrap_or_else(|message| Err(panicked(&message)))
}

#[cold]
fn panicked(message: &str) -> Error {
    Error::new(ErrorKind::HandlerFailed, format!("the handler panicked: {message}")).mark_as_run()
}

/// The reply to a call, to be sent later and from any thread. Dropping it sends an error.
///
/// Until then the call counts against the limits on calls in flight, even if its caller has gone.
#[must_use = "dropping a responder fails its call"]
pub struct Responder<R, E = Error> {
    answer: Answer,
    types: PhantomData<fn(R, E)>,
}

impl<R: Serialize, E: Serialize> Responder<R, E> {
    pub(super) fn new(answer: Answer) -> Self {
        Self { answer, types: PhantomData }
    }

    /// Sends the reply, or the application error.
    pub fn send(mut self, result: Result<R, E>) {
        self.answer.send(Ok(result));
    }
}

impl<R, E> fmt::Debug for Responder<R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("rpc", &self.answer.name).finish_non_exhaustive()
    }
}
