//! Pools, whose buffers Python sees as memoryviews.

use std::ffi::c_int;
use std::sync::Arc;

use petasos::EngineHandle;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::error::Result;
use crate::pending::{Pending, Terms};

#[pyclass(frozen, module = "petasos._native")]
pub struct Pool {
    pub engine: EngineHandle,
    pub pool: petasos::Pool,
}

#[pymethods]
impl Pool {
    fn get(&self, terms: Terms) -> Pending {
        Pending::new(&self.engine, terms.start(self.pool.get()), |py, it| PoolBuf::view(py, it?))
    }

    fn available(&self) -> usize {
        self.pool.available()
    }
}

/// What such a memoryview is a view of. The buffer goes back when its last view or transfer ends.
#[pyclass(frozen, module = "petasos._native")]
pub struct PoolBuf {
    owner: Arc<dyn Send + Sync>,
    address: usize,
    len: usize,
}

impl PoolBuf {
    pub fn view(
        py: Python<'_>,
        mut buffer: impl AsMut<[u8]> + Send + Sync + 'static,
    ) -> Result<Py<PyAny>> {
        let bytes = buffer.as_mut();
        let (address, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let exporter = Bound::new(py, Self { owner: Arc::new(buffer), address, len })?;
        Ok(PyMemoryView::from(&exporter)?.into_any().unbind())
    }

    /// Keeps the buffer from its pool, and can be dropped without the GIL.
    pub fn share(&self) -> impl Send + use<> {
        self.owner.clone()
    }
}

#[pymethods]
impl PoolBuf {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        let bytes = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python passes a view to fill, which takes a reference to `this`. That owns the
        // bytes, which lie in the pool or on the heap, and so do not move with it.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
