//! Answering a call exactly once, whatever its handler does.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use petasos_na::engine::{Parent, Payload, Reply, catch};
use petasos_na::log;
use petasos_na::provider::{ErrorExt, Time};
use serde::Serialize;
use tracing::Span;

use crate::registry::Entry;
use crate::rpc::{APPLICATION_ERROR, OK};
use crate::stats::{Sampler, Tally};
use crate::{Call, EngineHandle, Error, ErrorKind, PeerInfo, Result, codec};

/// A longer reply goes to the engine at once, since only there does it count against the limits.
const MAX_BATCHED: usize = 16 << 10;

/// A call during its dispatch. Most are answered then, and never need an [`Answer`].
pub(crate) struct Serving<'a> {
    pub engine: &'a EngineHandle,
    pub entry: &'a Entry,
    pub caller: &'a Arc<PeerInfo>,
    pub parent: &'a Parent,
    pub one_way: bool,
    /// `None` if this call is not among those that are timed.
    pub started: Option<Time>,
    pub sampler: &'a mut Sampler,
    pub replies: &'a mut Vec<Reply>,
}

impl Serving<'_> {
    /// The call, for its handler.
    #[inline(always)]
    pub fn call(&self) -> Call {
        Call::new(self.engine, self.caller, self.parent)
    }

    #[inline]
    pub fn span(&self) -> Span {
        tracing::debug_span!("call", rpc = self.entry.name, peer = %self.caller)
    }

    /// Answers with the reply that was encoded in `buffer`, or with why there is none.
    #[inline(always)]
    pub fn answer(&mut self, encoded: Encoded, buffer: Payload) {
        let (reply, succeeded) = conclude(self.entry.name, encoded, buffer);
        let time = self.started.map(|started| self.engine.0.node.now() - started);
        self.sampler.record(&self.entry.tally, time, succeeded);
        if reply.as_ref().is_ok_and(|reply| reply.len() > MAX_BATCHED) {
            return self.engine.0.node.answer(Reply::new(*self.parent, reply));
        }
        Reply::add(self.replies, self.parent, reply);
    }

    /// Answers for a handler that returned nothing.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.answer(Err(error), Payload::default());
    }

    /// Takes on the duty to answer later.
    pub fn defer(&self) -> Answer {
        let Self { engine, entry, parent: &parent, one_way, started, .. } = *self;
        let started = started.unwrap_or_else(|| engine.0.node.now());
        let (engine, name, tally) = (engine.clone(), entry.name, entry.tally.clone());
        Answer { engine, name, tally, parent, one_way, started, sent: false }
    }
}

/// Whether the handler succeeded, or why it has no reply.
type Encoded = Result<bool>;

/// Makes the reply in an empty `buffer`. This runs the program's code.
#[inline(always)]
pub(crate) fn encode<R: Serialize, E: Serialize>(
    result: &Result<R, E>,
    one_way: bool,
    buffer: &mut Payload,
) -> Encoded {
    buffer.append(&[if result.is_ok() { OK } else { APPLICATION_ERROR }]);
    let encoded = match result {
        _ if one_way => Ok(()),
        Ok(value) => codec::encode(value, buffer),
        Err(error) => codec::encode(error, buffer),
    };
    encoded.map_err(|error| error.context("cannot encode the reply").mark_as_run())?;
    Ok(result.is_ok())
}

/// The reply to send, and whether the call succeeded.
#[inline(always)]
fn conclude(name: &str, encoded: Encoded, buffer: Payload) -> (Result<Payload>, bool) {
    match encoded {
        Ok(succeeded) => (Ok(buffer), succeeded),
        Err(error) => (Err(logged(name, error)), false),
    }
}

#[cold]
fn logged(name: &str, error: Error) -> Error {
    log!(debug, rpc = name, %error, "a call failed");
    error
}

/// The duty to answer a call. Dropping it answers with an error.
pub(crate) struct Answer {
    engine: EngineHandle,
    name: &'static str,
    tally: Arc<Tally>,
    parent: Parent,
    one_way: bool,
    started: Time,
    sent: bool,
}

impl Answer {
    /// Answers with what the handler returned, or with why it returned nothing.
    pub fn send<R: Serialize, E: Serialize>(&mut self, result: Result<Result<R, E>>) {
        if !std::mem::replace(&mut self.sent, true) {
            let (node, mut buffer) = (&self.engine.0.node, Payload::from_slice(&[]));
            let encoded = contain(|| encode(&result?, self.one_way, &mut buffer));
            let (reply, succeeded) = conclude(self.name, encoded, buffer);
            self.tally.record(node.now() - self.started, 1, succeeded);
            node.answer(Reply::new(self.parent, reply));
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if !self.sent {
            let what =
                if std::thread::panicking() { "panicked" } else { "was dropped without a reply" };
            let error = Error::new(ErrorKind::HandlerFailed, format_args!("the handler {what}"));
            self.send::<(), ()>(Err(error.mark_as_run()));
        }
    }
}

/// Runs the program's code, and turns a panic into the error for the caller.
#[inline]
pub(crate) fn contain<T>(code: impl FnOnce() -> Result<T>) -> Result<T> {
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
    pub(crate) fn new(answer: Answer) -> Self {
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
