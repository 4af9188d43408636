//! An engine: building it, its handlers, its peers, and its end.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use petasos::{EngineHandle, Error, ErrorKind, Undecoded, addr_file};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::expose::Exposed;
use crate::mailbox::{Letter, Mailbox};
use crate::peer::Peer;
use crate::pending::{Pending, Terms, duration};
use crate::pool::Pool;
use crate::request::Request;
use crate::rpc::Rpc;
use crate::{lock, worker};

#[pyclass(frozen, module = "petasos._native")]
pub struct Engine {
    handle: EngineHandle,
    /// `None` once it has been closed.
    engine: Mutex<Option<petasos::Engine>>,
}

#[pymethods]
impl Engine {
    /// The settings come as JSON.
    #[new]
    fn new(py: Python<'_>, listen: Vec<String>, facing: Vec<String>, config: &str) -> Result<Self> {
        // By way of a value, so that an error does not point into text that the program never saw.
        let config = serde_json::from_str(config).and_then(serde_json::from_value);
        let config = config.map_err(|error| invalid(error).context("config"))?;
        let builder = petasos::Engine::builder().config(config);
        let builder = listen.iter().fold(builder, |builder, addr| builder.listen(&**addr));
        let builder = facing.iter().fold(builder, |builder, addr| builder.listen_facing(&**addr));
        let engine = py.detach(|| builder.build())?;
        Ok(Self { handle: engine.handle(), engine: Mutex::new(Some(engine)) })
    }

    fn addr(&self) -> String {
        self.handle.addr().to_string()
    }

    fn write_addr_file(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| addr_file::write(path, self.handle.addr()))?)
    }

    fn read_addr_file(&self, path: PathBuf, terms: Terms) -> Pending {
        let started = terms.start(self.handle.read_addr_file(path));
        Pending::new(&self.handle, started, |py, addr| Ok(addr?.to_string().into_py_any(py)?))
    }

    fn peer(&self, py: Python<'_>, addr: &str) -> Result<Peer> {
        Ok(Peer::new(&self.handle, py.detach(|| self.handle.peer(addr))?))
    }

    fn peer_from_file(&self, path: PathBuf) -> Result<Peer> {
        Ok(Peer::new(&self.handle, self.handle.peer_from_file(path)?))
    }

    fn local_peer(&self) -> Result<Peer> {
        Ok(Peer::new(&self.handle, self.handle.local_peer()?))
    }

    /// Has the workers pass each request to `serve`, which answers it.
    fn register_blocking(&self, rpc: &Rpc, serve: Py<PyAny>) -> Result<()> {
        let (typed, rpc) = (rpc.0.typed(), rpc.clone());
        Ok(self.handle.register_blocking(typed, move |call, args| {
            worker::run(&serve, Request::new(rpc.clone(), call, args))
        })?)
    }

    /// Has each request sent to `mailbox`, for its event loop to pass to `serve`.
    fn register_deferred(&self, rpc: &Rpc, mailbox: &Mailbox, serve: Py<PyAny>) -> Result<()> {
        let (typed, rpc, sender) = (rpc.0.typed(), rpc.clone(), mailbox.sender());
        let serve = Arc::new(serve);
        Ok(self.handle.register_deferred(typed, move |call, args, responder| {
            let request = Request::new(rpc.clone(), call, args).deferred(responder);
            let returned = sender.send(Letter::Request(request.into(), serve.clone()));
            if let Some(Letter::Request(request, _)) = returned {
                let text = "the event loop of the handler has closed";
                request.refuse_with(Error::new(ErrorKind::HandlerFailed, text));
            }
        })?)
    }

    fn unregister(&self, rpc: &Rpc) -> Result<()> {
        Ok(self.handle.unregister(rpc.0.typed::<Undecoded, (), ()>())?)
    }

    fn expose(&self, object: Bound<'_, PyAny>, read: bool, write: bool) -> Result<Exposed> {
        Exposed::new(&self.handle, object, read, write)
    }

    fn pool(&self, py: Python<'_>, count: usize, size: usize) -> Result<Pool> {
        Ok(Pool { engine: self.handle.clone(), pool: py.detach(|| self.handle.pool(count, size))? })
    }

    /// The statistics, as JSON.
    fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.handle.stats()).map_err(Error::other)?)
    }

    fn shutdown(&self, grace: f64) -> Result<()> {
        Ok(self.handle.shutdown(duration(grace)?))
    }

    fn closed(&self, terms: Terms) -> Pending {
        Pending::of_nothing(&self.handle, terms.start(self.handle.closed()))
    }

    /// Waits without the GIL, which the workers need to end.
    fn close(&self, py: Python<'_>) {
        let engine = lock(&self.engine).take();
        py.detach(|| drop(engine));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Once the interpreter is ending, no worker waits for the GIL any more.
        Python::try_attach(|py| self.close(py));
    }
}
