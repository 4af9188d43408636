//! An operation that has started: blocking for it, polling it, and cancelling it.

use std::sync::Mutex;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortHandle, Abortable, BoxFuture, Either, abortable, select};
use petasos::{Call, EngineHandle, Error, ErrorKind, Foreign, Operation};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::lock;
use crate::mailbox::Mailbox;
use crate::request::Request;

/// How often a wait on the main thread lets Python's signal handlers run.
const TICK: Duration = Duration::from_millis(100);

/// What makes an operation's result into an object, once a thread has the GIL.
type Finish = Box<dyn FnOnce(Python<'_>) -> Result<Py<PyAny>> + Send>;
type Running = Abortable<BoxFuture<'static, Finish>>;

#[pyclass(frozen, module = "petasos._native")]
pub struct Pending {
    engine: EngineHandle,
    abort: AbortHandle,
    /// `None` once the result has been taken, and while a thread waits for it.
    running: Mutex<Option<Running>>,
}

impl Pending {
    /// Holds an operation that has started.
    pub fn new<T: Send + 'static>(
        engine: &EngineHandle,
        started: impl Future<Output = T> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> Result<Py<PyAny>> + Send + 'static,
    ) -> Self {
        let future = started.map(|output| -> Finish { Box::new(|py| finish(py, output)) });
        let (running, abort) = abortable(future.boxed());
        Self { engine: engine.clone(), abort, running: Mutex::new(Some(running)) }
    }

    /// One that yields `None`.
    pub fn of_nothing(engine: &EngineHandle, started: petasos::Pending<()>) -> Self {
        Self::new(engine, started, |py, result| Ok(result.map(|()| py.None())?))
    }

    /// One that has the memory of `object`, and yields that object.
    pub fn giving_back(
        engine: &EngineHandle,
        started: petasos::Pending<Foreign>,
        object: Py<PyAny>,
    ) -> Self {
        Self::new(engine, started, |_, result| Ok(result.map(|_| object)?))
    }

    fn take(&self) -> Result<Running> {
        let running = lock(&self.running).take();
        running.ok_or_else(|| match self.abort.is_aborted() {
            true => cancelled().into(),
            false => invalid("the result of this operation was already taken").into(),
        })
    }

    /// Drives the engine until `running` has ended, or else for one tick.
    fn wait_a_tick(&self, running: &mut Running) -> petasos::Result<Option<Option<Finish>>> {
        Ok(match self.engine.block_on(select(running, self.engine.sleep(TICK).start()))? {
            Either::Left((ended, _)) => Some(ended.ok()),
            Either::Right((Ok(()), _)) => None,
            // An engine that is closing, or is full, starts no sleep.
            Either::Right((Err(_), _)) => {
                std::thread::sleep(Duration::from_millis(1));
                None
            }
        })
    }
}

#[pymethods]
impl Pending {
    /// Blocks without the GIL. An exception from a signal handler cancels the operation.
    fn wait(&self, py: Python<'_>, is_main_thread: bool) -> Result<Py<PyAny>> {
        let mut running = self.take()?;
        let finish = if is_main_thread {
            loop {
                match py.detach(|| self.wait_a_tick(&mut running))? {
                    Some(finish) => break finish,
                    None => py.check_signals()?,
                }
            }
        } else {
            py.detach(|| self.engine.block_on(&mut running))?.ok()
        };
        finish.ok_or_else(cancelled)?(py)
    }

    /// Whether `result` would find it ended. If not, `mailbox` gets the token once that may have changed.
    #[pyo3(signature = (mailbox=None, token=0))]
    fn poll(&self, mailbox: Option<&Mailbox>, token: u64) -> bool {
        let Ok(mut running) = self.take() else { return true };
        let waker = mailbox.map_or_else(|| Waker::noop().clone(), |it| it.waker(token));
        let poll = running.poll_unpin(&mut Context::from_waker(&waker));
        let has_ended = poll.is_ready();
        *lock(&self.running) = match poll {
            Poll::Pending => Some(running),
            Poll::Ready(Ok(finish)) => Some(abortable(std::future::ready(finish).boxed()).0),
            Poll::Ready(Err(_)) => None,
        };
        has_ended
    }

    /// The result of one that has ended.
    fn result(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        let ended = self.take()?.now_or_never().ok_or_else(|| invalid("it has not ended"))?;
        ended.map_err(|_| cancelled())?(py)
    }

    fn cancel(&self) {
        self.abort.abort();
        drop(self.take());
    }
}

fn cancelled() -> Error {
    // Only the error of a handler can be made to say that something may have run.
    petasos::CallError::App(Error::new(ErrorKind::Cancelled, "the operation was cancelled")).into()
}

/// How long an operation may take, and what it is part of.
pub struct Terms {
    pub timeout: Option<Duration>,
    pub detach: bool,
    /// The call of the async handler that starts it. The engine itself knows that of a plain one.
    pub parent: Option<Call>,
}

impl<'py> FromPyObject<'_, 'py> for Terms {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (timeout, detach, parent): (Option<f64>, bool, Option<Bound<'py, Request>>) =
            object.extract()?;
        let parent = parent.map(|request| request.get().call.clone());
        Ok(Self { timeout: timeout.map(duration).transpose()?, detach, parent })
    }
}

impl Terms {
    pub fn start<T, E: From<Error>>(self, operation: Operation<T, E>) -> petasos::Pending<T, E> {
        let mut operation = operation;
        if let Some(parent) = &self.parent {
            operation = parent.adopt(operation);
        }
        if let Some(timeout) = self.timeout {
            operation = operation.timeout(timeout);
        }
        if self.detach { operation.detach() } else { operation }.start()
    }
}

pub fn duration(seconds: f64) -> Result<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(invalid(format_args!("a time must be 0 seconds or more, and not {seconds}")).into())
}
