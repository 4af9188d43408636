//! Answering a call exactly once, whatever its handler does.

use std::any::{TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use petasos_na::provider::{ErrorExt, Time};
use petasos_na::{Error, ErrorKind, Payload, Result, as_handler_error, catch, log};
use serde::Serialize;

use super::registry::Entry;
use super::stats::Tally;
use super::underway::Listed;
use crate::codec::Encoding;
use crate::reactor::Reactor;
use crate::reactor::state::{Served, Verdict};
use crate::rpc::{APPLICATION_ERROR, OK};

/// Makes the reply in `buffer`. This runs the program's code.
#[inline]
pub(super) fn encode<R: Serialize, E: Serialize>(
    result: &Result<R, E>,
    served: &Served,
    buffer: &mut Payload,
) -> Verdict {
    match result {
        Ok(value) => encode_as(OK, value, served, buffer).map(|()| true),
        Err(error) => encode_error(error, served, buffer),
    }
}

#[cold]
fn encode_error<E: Serialize>(error: &E, served: &Served, buffer: &mut Payload) -> Verdict {
    if served.encoding.is_mercurys() {
        return Err(as_failure(error).mark_as_run());
    }
    as_handler_error(|| encode_as(APPLICATION_ERROR, error, served, buffer)).map(|()| false)
}

/// A handler's error, for a wire that has only a code for it.
fn as_failure<E: Serialize>(error: &E) -> Error {
    let mut bytes = Payload::default();
    let is_ours = typeid::of::<E>() == TypeId::of::<Error>();
    let copy = is_ours.then(|| {
        Encoding::Positional
            .encode(error, &mut bytes)
            .and_then(|()| Encoding::Positional.decode(&bytes))
    });
    let failed =
        || Error::new(ErrorKind::HandlerFailed, format!("it returned a {}", type_name::<E>()));
    copy.and_then(Result::ok).unwrap_or_else(failed)
}

#[inline]
fn encode_as(tag: u8, value: &impl Serialize, served: &Served, buffer: &mut Payload) -> Result<()> {
    #[cold]
    fn unencodable(error: Error) -> Error {
        error.context("cannot encode the reply").mark_as_run()
    }
    buffer.reset();
    buffer.extend_from_slice(&[tag]);
    if served.one_way { Ok(()) } else { served.encoding.encode(value, buffer).map_err(unencodable) }
}

pub(super) fn logged(name: &'static str, error: &Error) {
    log!(debug, rpc = name, %error, "a call failed");
}

/// The duty to answer a call. Dropping it answers with an error.
pub(super) struct Answer {
    reactor: Arc<Reactor>,
    name: &'static str,
    tally: Arc<Tally>,
    /// `None` once it has answered.
    served: Option<(Served, Listed)>,
    started: Time,
}

impl Answer {
    pub fn new(
        reactor: Arc<Reactor>,
        entry: &Entry,
        served: (Served, Listed),
        started: Time,
    ) -> Self {
        Self {
            reactor,
            name: entry.name,
            tally: entry.tally.clone(),
            served: Some(served),
            started,
        }
    }

    /// Answers with what the handler returned, or with why it returned nothing.
    pub fn send<R: Serialize, E: Serialize>(&mut self, result: Result<Result<R, E>>) {
        if let Some((served, listed)) = self.served.take() {
            drop(listed);
            let mut buffer = Payload::default();
            let verdict = contain(|| encode(&result?, &served, &mut buffer));
            let time = self.reactor.now() - self.started;
            self.tally.record(time, 1, matches!(verdict, Ok(true)));
            self.tally.learn(time);
            self.reactor.answer(
                &served,
                verdict.inspect_err(|error| logged(self.name, error)),
                buffer,
            );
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
pub(super) fn panicked(message: &str) -> Error {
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
