//! Calls to another engine.

use petasos::{EngineHandle, Undecoded};
use pyo3::prelude::*;

use crate::error::Result;
use crate::pending::{Pending, Terms};
use crate::remote::Remote;
use crate::rpc::Rpc;

#[pyclass(frozen, module = "petasos._native")]
pub struct Peer {
    engine: EngineHandle,
    peer: petasos::Peer,
}

impl Peer {
    pub fn new(engine: &EngineHandle, peer: petasos::Peer) -> Self {
        Self { engine: engine.clone(), peer }
    }
}

#[pymethods]
impl Peer {
    fn call(&self, rpc: &Rpc, args: &Bound<'_, PyAny>, terms: Terms) -> Result<Pending> {
        let rpc = rpc.0.clone();
        let call = self.peer.call(rpc.typed::<_, Undecoded, Undecoded>(), &rpc.encode_args(args)?);
        Ok(Pending::new(&self.engine, terms.start(call), move |py, it| rpc.decode_reply(py, it)))
    }

    fn notify(&self, rpc: &Rpc, args: &Bound<'_, PyAny>, terms: Terms) -> Result<Pending> {
        let call = self.peer.notify(rpc.0.typed::<_, (), ()>(), &rpc.0.encode_args(args)?);
        Ok(Pending::of_nothing(&self.engine, terms.start(call)))
    }

    fn ping(&self, terms: Terms) -> Pending {
        Pending::of_nothing(&self.engine, terms.start(self.peer.ping()))
    }

    fn retrying(&self) -> Self {
        Self::new(&self.engine, self.peer.retrying())
    }

    fn remote(&self) -> Remote {
        Remote::of_peer(self.engine.clone(), self.peer.clone())
    }
}
