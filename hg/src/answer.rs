//! Answering a call exactly once, whatever its handler does.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use petasos_na::engine::{Parent, Payload, Reply};
use petasos_na::log;
use petasos_na::provider::{ErrorExt, Time};
use serde::Serialize;

use crate::registry::Entry;
use crate::rpc::{APPLICATION_ERROR, OK};
use crate::stats::Sampler;
use crate::{EngineHandle, Error, ErrorKind, Result, codec};

/// A longer reply goes to the engine at once, since only there does it count against the limits.
const MAX_BATCHED: usize = 16 << 10;

/// A call during its dispatch. Most are answered then, and never need an [`Answer`].
pub(crate) struct Serving<'a> {
    pub engine: &'a EngineHandle,
    pub entry: &'a Arc<Entry>,
    pub parent: Parent,
    pub one_way: bool,
    /// `None` if this call is not among those that are timed.
    pub started: Option<Time>,
    pub sampler: &'a mut Sampler,
    pub replies: &'a mut Vec<Reply>,
}

impl Serving<'_> {
    /// Answers with what the handler returned, or with why it returned nothing.
    #[inline]
    pub fn answer<R: Serialize, E: Serialize>(&mut self, result: Outcome<R, E>, buffer: Payload) {
        let (reply, succeeded) = encode(self.entry.name, result, self.one_way, buffer);
        let time = self.started.map(|started| self.engine.0.node.now() - started);
        self.sampler.record(&self.entry.tally, time, succeeded);
        if reply.as_ref().is_ok_and(|reply| reply.len() > MAX_BATCHED) {
            return self.engine.0.node.answer(Reply::new(self.parent, reply));
        }
        self.replies.push(Reply::new(self.parent, reply));
    }

    /// Answers for a handler that returned nothing.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.answer::<(), ()>(Err(error), Payload::default());
    }

    /// Takes on the duty to answer later.
    pub fn defer(&self) -> Answer {
        let Self { engine, entry, parent, one_way, started, .. } = *self;
        let started = started.unwrap_or_else(|| engine.0.node.now());
        let (engine, name, entry) = (engine.clone(), entry.name, Arc::downgrade(entry));
        Answer { engine, name, entry, parent, one_way, started, sent: false }
    }
}

/// What a handler returned, or why it returned nothing.
type Outcome<R, E> = Result<Result<R, E>>;

/// Makes the reply in an empty `buffer`, and says whether the call succeeded.
#[inline(always)]
fn encode<R: Serialize, E: Serialize>(
    name: &str,
    result: Outcome<R, E>,
    one_way: bool,
    mut buffer: Payload,
) -> (Result<Payload>, bool) {
    let succeeded = matches!(result, Ok(Ok(_)));
    buffer.push(if succeeded { OK } else { APPLICATION_ERROR });
    let encoded = contain(|| {
        let encoded = match &result? {
            _ if one_way => Ok(()),
            Ok(value) => codec::encode(value, &mut buffer),
            Err(error) => codec::encode(error, &mut buffer),
        };
        encoded.map_err(|error| error.context("cannot encode the reply").mark_as_run())
    });
    match encoded {
        Ok(()) => (Ok(buffer), succeeded),
        Err(error) => {
            log!(debug, rpc = name, %error, "a call failed");
            (Err(error), false)
        }
    }
}

/// The duty to answer a call. Dropping it answers with an error.
pub(crate) struct Answer {
    engine: EngineHandle,
    name: &'static str,
    /// The handler may own this answer, so a strong reference would keep both for ever.
    entry: Weak<Entry>,
    parent: Parent,
    one_way: bool,
    started: Time,
    sent: bool,
}

impl Answer {
    pub fn send<R: Serialize, E: Serialize>(&mut self, result: Outcome<R, E>) {
        if !std::mem::replace(&mut self.sent, true) {
            let node = &self.engine.0.node;
            let (reply, succeeded) =
                encode(self.name, result, self.one_way, Payload::from_slice(&[]));
            if let Some(entry) = self.entry.upgrade() {
                entry.tally.record(node.now() - self.started, 1, succeeded);
            }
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
    catch_unwind(AssertUnwindSafe(code)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

#[cold]
fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let text = format!("the handler panicked: {}", text.unwrap_or("no message"));
    Error::new(ErrorKind::HandlerFailed, text).mark_as_run()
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
