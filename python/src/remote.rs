//! Pulls and pushes, through a peer or through a call.

use std::sync::Mutex;

use petasos::{Call, EngineHandle, Foreign, Peer, Transfer};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::handles::{RemoteRead, RemoteWrite, expect};
use crate::lock;
use crate::memory::Memory;
use crate::pending::{Pending, Terms};
use crate::pool::{Pool, PoolBuf};

#[pyclass(frozen, module = "petasos._native")]
pub struct Remote {
    engine: EngineHandle,
    way: Way,
}

enum Way {
    Peer(Peer),
    Call(Call),
}

impl Remote {
    pub fn of_peer(engine: EngineHandle, peer: Peer) -> Self {
        Self { engine, way: Way::Peer(peer) }
    }

    pub fn of_call(call: Call) -> Self {
        Self { engine: call.engine().clone(), way: Way::Call(call) }
    }

    fn start(
        &self,
        mut transfer: Transfer<Foreign>,
        object: Bound<'_, PyAny>,
        terms: Terms,
    ) -> Pending {
        // A transfer cannot be adopted, so one through a peer gets only the deadline of its parent.
        let parent = terms.parent.filter(|_| matches!(self.way, Way::Peer(_)) && !terms.detach);
        if let Some(timeout) =
            parent.map(|it| it.remaining()).into_iter().chain(terms.timeout).min()
        {
            transfer = transfer.timeout(timeout);
        }
        let started = if terms.detach { transfer.detach() } else { transfer }.start();
        Pending::giving_back(&self.engine, started, object.unbind())
    }
}

#[pymethods]
impl Remote {
    fn pull(
        &self,
        source: &Bound<'_, PyAny>,
        into: Bound<'_, PyAny>,
        terms: Terms,
    ) -> Result<Pending> {
        let source = &expect::<RemoteRead>(source)?.get().0;
        let Memory { foreign, is_contiguous, item_size } = Memory::of(&into, true)?;
        if !source.len().is_multiple_of(item_size) {
            let len = source.len();
            return Err(invalid(format!("{len} bytes are not whole items of {item_size}")).into());
        }
        let transfer = match &self.way {
            Way::Peer(peer) => peer.pull(source, foreign),
            Way::Call(call) => call.pull(source, foreign),
        };
        // To the engine all of Python's memory has a shape, which a pull without `at` must fill.
        Ok(self.start(if is_contiguous { transfer.at(0) } else { transfer }, into, terms))
    }

    fn push(
        &self,
        source: Bound<'_, PyAny>,
        into: &Bound<'_, PyAny>,
        terms: Terms,
    ) -> Result<Pending> {
        let into = &expect::<RemoteWrite>(into)?.get().0;
        let foreign = Memory::of(&source, false)?.foreign;
        let transfer = match &self.way {
            Way::Peer(peer) => peer.push(foreign, into),
            Way::Call(call) => call.push(foreign, into),
        };
        Ok(self.start(transfer, source, terms))
    }

    fn pull_chunks(&self, source: &Bound<'_, PyAny>, pool: &Pool) -> Result<PullChunks> {
        let source = &expect::<RemoteRead>(source)?.get().0;
        let chunks = match &self.way {
            Way::Peer(peer) => peer.pull_chunks(source, &pool.pool),
            Way::Call(call) => call.pull_chunks(source, &pool.pool),
        };
        Ok(PullChunks { engine: self.engine.clone(), chunks: Mutex::new(Some(chunks)) })
    }
}

#[pyclass(frozen, module = "petasos._native")]
pub struct PullChunks {
    engine: EngineHandle,
    /// `None` once a step has taken it.
    chunks: Mutex<Option<petasos::PullChunks>>,
}

#[pymethods]
impl PullChunks {
    /// Yields the next chunk, or `None` after the last, with the rest of the stream.
    fn next(&self) -> Result<Pending> {
        let mut chunks =
            lock(&self.chunks).take().ok_or_else(|| invalid("this step was already taken"))?;
        let engine = self.engine.clone();
        let step = async move { (chunks.next().await, chunks) };
        Ok(Pending::new(&self.engine, step, |py, (chunk, chunks)| {
            let rest = Self { engine, chunks: Mutex::new(Some(chunks)) };
            let chunk = chunk?.map(|chunk| PoolBuf::view(py, chunk)).transpose()?;
            Ok((chunk, rest).into_py_any(py)?)
        }))
    }
}
