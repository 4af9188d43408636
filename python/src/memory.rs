//! The memory of a Python object, lent to an engine without a copy.

use std::ffi::CStr;

use petasos::{Foreign, Shape};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

use crate::error::{Result, invalid};
use crate::pool::PoolBuf;

pub struct Memory {
    pub foreign: Foreign,
    /// Whether its bytes lie end to end, in the order in which they travel.
    pub is_contiguous: bool,
    pub item_size: u64,
}

impl Memory {
    /// The elements of `object` in C's order. The object lives, and keeps its size, until the engine
    /// lets go of them.
    pub fn of(object: &Bound<'_, PyAny>, writable: bool) -> Result<Self> {
        // This holds the export. It also fills in the shape and strides that an exporter leaves out.
        let view = PyMemoryView::from(object)?;
        let layout = Layout::of(&view)?;
        if writable && layout.is_read_only {
            return Err(invalid("the buffer is read-only, and this writes to it").into());
        }
        if layout.has_objects {
            return Err(invalid("the buffer holds Python objects, and not their bytes").into());
        }
        // Python's objects are released only when a thread next has the GIL here. Those who wait for
        // a pool must not depend on that.
        let keeper: Box<dyn Send> = match view.getattr(intern!(view.py(), "obj"))?.cast::<PoolBuf>()
        {
            Ok(buffer) => Box::new(buffer.get().share()),
            Err(_) => Box::new(view.unbind()),
        };
        let Layout { origin, shape, is_contiguous, item_size, .. } = layout;
        // SAFETY: by the buffer protocol the elements lie in one allocation, which `keeper` keeps in
        // place, and is writable unless it says otherwise. Python cannot stop a program from using
        // them meanwhile, so that is the program's part, as with any function that releases the GIL.
        let foreign = unsafe { Foreign::new(origin, &shape, move || drop(keeper)) };
        Ok(Self { foreign, is_contiguous, item_size })
    }
}

struct Layout {
    origin: *mut u8,
    /// In bytes.
    shape: Shape,
    item_size: u64,
    is_contiguous: bool,
    is_read_only: bool,
    has_objects: bool,
}

impl Layout {
    fn of(view: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let mut buffer = ffi::Py_buffer::new();
        // SAFETY: this thread has the GIL, and `buffer` stays in place until it is released below.
        if unsafe { ffi::PyObject_GetBuffer(view.as_ptr(), &mut buffer, ffi::PyBUF_RECORDS_RO) } < 0
        {
            return Err(PyErr::fetch(view.py()));
        }
        // SAFETY: a memoryview that grants these flags gives a format, and a count and a stride for
        // each axis. They are valid until the release.
        unsafe {
            let axes = (0..buffer.ndim as usize)
                .map(|axis| (*buffer.shape.add(axis) as usize, *buffer.strides.add(axis)));
            // The names of a record's fields stand between colons.
            let format = CStr::from_ptr(buffer.format).to_bytes().split(|it| *it == b':');
            let layout = Self {
                origin: buffer.buf.cast(),
                shape: Shape::strided(0, axes.chain([(buffer.itemsize as usize, 1)])),
                item_size: buffer.itemsize as u64,
                is_contiguous: ffi::PyBuffer_IsContiguous(&buffer, b'C' as _) != 0,
                is_read_only: buffer.readonly != 0,
                has_objects: format.step_by(2).any(|codes| codes.contains(&b'O')),
            };
            ffi::PyBuffer_Release(&mut buffer);
            Ok(layout)
        }
    }
}
