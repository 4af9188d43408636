//! Memory that peers may read or write, and taking it back.

use std::sync::Mutex;

use petasos::{EngineHandle, ExposedRead, ExposedReadWrite, ExposedWrite, Foreign};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::handles::{RemoteRead, RemoteReadWrite, RemoteWrite};
use crate::lock;
use crate::memory::Memory;
use crate::pending::{Pending, Terms};

#[pyclass(frozen, module = "petasos._native")]
pub struct Exposed {
    engine: EngineHandle,
    #[pyo3(get)]
    handle: Py<PyAny>,
    /// With the object, until it is reclaimed.
    exposure: Mutex<Option<(Exposure, Py<PyAny>)>>,
}

enum Exposure {
    Read(ExposedRead<Foreign>),
    Write(ExposedWrite<Foreign>),
    ReadWrite(ExposedReadWrite<Foreign>),
}

impl Exposed {
    pub fn new(
        engine: &EngineHandle,
        object: Bound<'_, PyAny>,
        read: bool,
        write: bool,
    ) -> Result<Self> {
        let (py, memory) = (object.py(), Memory::of(&object, write)?.foreign);
        let (handle, exposure) = if !write {
            let exposed = engine.expose_read(memory)?;
            (RemoteRead(exposed.handle()).into_py_any(py)?, Exposure::Read(exposed))
        } else if !read {
            let exposed = engine.expose_write(memory)?;
            (RemoteWrite(exposed.handle()).into_py_any(py)?, Exposure::Write(exposed))
        } else {
            let exposed = engine.expose_read_write(memory)?;
            (RemoteReadWrite(exposed.handle()).into_py_any(py)?, Exposure::ReadWrite(exposed))
        };
        let exposure = Mutex::new(Some((exposure, object.unbind())));
        Ok(Self { engine: engine.clone(), handle, exposure })
    }
}

#[pymethods]
impl Exposed {
    fn reclaim(&self, terms: Terms) -> Result<Pending> {
        let taken = lock(&self.exposure).take();
        let (exposure, object) = taken.ok_or_else(|| invalid("it was reclaimed already"))?;
        let operation = match exposure {
            Exposure::Read(exposed) => exposed.reclaim(),
            Exposure::Write(exposed) => exposed.reclaim(),
            Exposure::ReadWrite(exposed) => exposed.reclaim(),
        };
        Ok(Pending::giving_back(&self.engine, terms.start(operation), object))
    }

    fn is_reclaimed(&self) -> bool {
        lock(&self.exposure).is_none()
    }
}
