//! How an engine's threads reach an asyncio event loop without the GIL: a queue and an eventfd.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::error::Result;
use crate::lock;
use crate::request::Request;

#[pyclass(frozen, module = "petasos._native")]
pub struct Mailbox(Arc<Queue>);

struct Queue {
    /// It is readable whenever there are letters.
    doorbell: OwnedFd,
    letters: Mutex<Vec<Letter>>,
}

pub enum Letter {
    /// The operation with this token is worth polling.
    Token(u64),
    /// A call, with the function that starts its handler.
    Request(Box<Request>, Arc<Py<PyAny>>),
}

/// It does not keep the mailbox, which ends with its event loop.
pub struct Sender(Weak<Queue>);

impl Sender {
    /// Gives the letter back if the mailbox is gone.
    pub fn send(&self, letter: Letter) -> Option<Letter> {
        let Some(queue) = self.0.upgrade() else { return Some(letter) };
        let mut letters = lock(&queue.letters);
        letters.push(letter);
        let is_first = letters.len() == 1;
        drop(letters);
        if is_first {
            // It fails only if the count is at its highest, and so readable.
            let _ = rustix::io::write(&queue.doorbell, &1u64.to_ne_bytes());
        }
        None
    }
}

struct Reminder(Sender, u64);

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.0.send(Letter::Token(self.1));
    }
}

impl Mailbox {
    pub fn sender(&self) -> Sender {
        Sender(Arc::downgrade(&self.0))
    }

    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Reminder(self.sender(), token)).into()
    }
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> Result<Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let doorbell = doorbell.map_err(|it| petasos::Error::from(std::io::Error::from(it)))?;
        Ok(Self(Arc::new(Queue { doorbell, letters: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.doorbell.as_raw_fd()
    }

    /// Each letter, as a token or as a pair of a function and its request.
    fn take(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        // The doorbell comes first, so that a letter which is not taken here rings it again.
        let _ = rustix::io::read(&self.0.doorbell, &mut [0; 8]);
        let letters = std::mem::take(&mut *lock(&self.0.letters));
        let open = |letter| match letter {
            Letter::Token(token) => token.into_py_any(py),
            Letter::Request(request, serve) => (&*serve, *request).into_py_any(py),
        };
        letters.into_iter().map(open).collect()
    }
}
