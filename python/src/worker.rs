//! Running a plain handler on one of an engine's workers, which Python did not start.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyResult, ffi};

use crate::request::{Answer, Refusal, Request};

/// Has `serve` answer `request`.
pub fn run(serve: &Py<PyAny>, request: Request) -> Answer {
    let answer = Python::try_attach(|py| {
        THREAD_STATE.with(|_| ());
        let request = Bound::new(py, request);
        let served = request.and_then(|it| call(serve.bind(py), &it).map(|()| it));
        served.map(|it| it.get().take_answer()).unwrap_or_else(|error| {
            error.write_unraisable(py, Some(serve.bind(py)));
            None
        })
    });
    answer.flatten().unwrap_or_else(|| Err(Refusal::Crash("Python gave no answer".into())))
}

thread_local! {
    static THREAD_STATE: ThreadState = ThreadState::keep();
}

/// Keeps Python's record of this thread until it ends. That saves making one for each call, and lets
/// a handler use `threading.local`.
struct ThreadState(ffi::PyGILState_STATE);

impl ThreadState {
    fn keep() -> Self {
        // SAFETY: `run` has attached this thread, so this only counts one more use.
        Self(unsafe { ffi::PyGILState_Ensure() })
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: the thread is attached, as it was when `keep` took this count. An interpreter that
        // has ended has freed the record itself.
        Python::try_attach(|_| unsafe { ffi::PyGILState_Release(self.0) });
    }
}

unsafe extern "C-unwind" {
    fn PyObject_CallObject(
        callable: *mut ffi::PyObject,
        arguments: *mut ffi::PyObject,
    ) -> *mut ffi::PyObject;
}

/// Calls `serve`, and never returns if the interpreter exits meanwhile.
///
/// Before 3.14, Python ends such a thread with `pthread_exit`. That would unwind into the engine's
/// `catch_unwind`, which aborts the process. So the thread stops here, as later versions make it.
fn call(serve: &Bound<'_, PyAny>, request: &Bound<'_, Request>) -> PyResult<()> {
    struct Hang;
    impl Drop for Hang {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let arguments = PyTuple::new(serve.py(), [request])?;
    let hang = Hang;
    // SAFETY: this thread has the GIL, and both objects are alive.
    let result = unsafe { PyObject_CallObject(serve.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(hang);
    // SAFETY: the result is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(serve.py(), result) }.map(drop)
}
