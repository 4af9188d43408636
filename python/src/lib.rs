//! The extension module beneath the Python package `petasos`, whose classes wrap the ones here.
//!
//! The progress loop never takes the GIL. Only workers do, to run plain handlers; all else that an
//! engine has for Python goes through a waker or a mailbox. Each mutex here is held for a
//! moment, and never while Python code runs.

mod codec;
mod engine;
mod error;
mod expose;
mod handles;
mod mailbox;
mod memory;
mod peer;
mod pending;
mod pool;
mod remote;
mod request;
mod rpc;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        engine::Engine,
        expose::Exposed,
        handles::{RemoteRead, RemoteReadWrite, RemoteWrite},
        mailbox::Mailbox,
        peer::Peer,
        pending::Pending,
        pool::Pool,
        remote::{PullChunks, Remote},
        request::Request,
        rpc::Rpc,
    };
}
