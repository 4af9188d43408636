//! An engine's address, its progress and its end.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::ptr::null;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use petasos::{EngineHandle, Error, ErrorKind, Limits, Result, addr_file};

use crate::boundary::{copy_text, duration, enter, file_name, limited, need, room, yield_to};
use crate::status::Status;

/// It makes calls, serves them, or both.
pub struct Engine {
    pub(crate) handle: EngineHandle,
    addr: CString,
    owner: Mutex<Option<petasos::Engine>>,
    pub(crate) gate: Arc<Gate>,
    process: u32,
}

/// Keeps the program's `data` in use for no longer than its engine. Dropping a Rust engine does not
/// wait for every blocking handler, since each owns what it uses.
#[derive(Default)]
pub(crate) struct Gate {
    is_closed: RwLock<bool>,
}

thread_local!(static INSIDE: Cell<*const Gate> = const { Cell::new(null()) });

impl Gate {
    /// Runs a blocking handler, unless its engine has been freed.
    pub fn pass<T>(&self, handler: impl FnOnce() -> T) -> Result<T> {
        let is_closed = self.is_closed.read().unwrap_or_else(PoisonError::into_inner);
        if *is_closed {
            return Err(Error::new(ErrorKind::ShutDown, "the engine was shut down"));
        }
        let (outer, result) = (INSIDE.replace(self), handler());
        INSIDE.set(outer);
        Ok(result)
    }
}

impl Engine {
    pub(crate) fn new(handle: EngineHandle) -> Self {
        let addr = CString::new(handle.addr().to_string()).unwrap_or_default();
        let (owner, gate) = Default::default();
        Self { handle, addr, owner, gate, process: std::process::id() }
    }

    /// Gives it what keeps it running, and gives it to the program.
    pub(crate) fn start(self: Arc<Self>, owner: petasos::Engine) -> *mut Self {
        *self.owner.lock().unwrap_or_else(PoisonError::into_inner) = Some(owner);
        Arc::into_raw(self).cast_mut()
    }

    /// Shuts it down, and waits until none of its handlers runs.
    pub(crate) fn close(&self) {
        drop(self.owner.lock().unwrap_or_else(PoisonError::into_inner).take());
        if !self.is_inherited() {
            *self.gate.is_closed.write().unwrap_or_else(PoisonError::into_inner) = true;
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn check_may_close(&self) -> Result<()> {
        let is_built = self.owner.lock().unwrap_or_else(PoisonError::into_inner).is_some();
        let may_block = self.is_inherited() || self.handle.block_on(async {}).is_ok();
        if is_built && may_block && INSIDE.get() != Arc::as_ptr(&self.gate) {
            return Ok(());
        }
        let text = "an engine cannot be freed in a handler, or while it is prepared; use \
                    petasos_engine_shutdown there";
        Err(Error::new(ErrorKind::WrongContext, text))
    }
}

/// Where the engine listens, to give to clients; or "" if it does not. It is lent until the engine
/// is freed.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_addr(
    engine: Option<&Engine>,
    addr: Option<&mut MaybeUninit<*const c_char>>,
) -> Status {
    yield_to(addr, null(), || Ok(need(engine, "engine")?.addr.as_ptr()))
}

/// Writes the engine's address to the file at `path`, atomically.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_addr_file_write(
    path: *const c_char,
    engine: Option<&Engine>,
) -> Status {
    enter(|| {
        // SAFETY: the header's rule for text.
        Ok(addr_file::write(unsafe { file_name(path) }?, need(engine, "engine")?.handle.addr())?)
    })
}

/// A buffer of this size holds any address.
pub const PETASOS_ADDR_SIZE: usize = 2049;

/// Waits until the file at `path` holds an address, by default for 30 s, and copies that to `buffer`.
/// If `size` bytes are too few, it fails with PETASOS_TOO_LARGE. This drives no engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_addr_file_read(
    path: *const c_char,
    timeout_ms: i64,
    buffer: *mut c_char,
    size: usize,
) -> Status {
    enter(|| {
        // SAFETY: the header's rule for text, and the program says how large its buffer is.
        let (path, room) = unsafe { (file_name(path)?.to_owned(), room(buffer.cast(), size)?) };
        let addr =
            addr_file::read(path, duration(timeout_ms).unwrap_or(Limits::default().timeout))?;
        let addr = addr.to_string();
        debug_assert!(addr.len() < PETASOS_ADDR_SIZE);
        Ok(copy_text(&addr, room, None)?)
    })
}

/// Drives the engine until something has happened or the timeout has passed, which by default it never
/// does. A timeout of 0 runs one round. `moved` says whether anything happened, and may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_progress(
    engine: Option<&Engine>,
    timeout_ms: i64,
    moved: Option<&mut MaybeUninit<bool>>,
) -> Status {
    yield_to(Some(moved.unwrap_or(&mut MaybeUninit::uninit())), false, || {
        need(engine, "engine")?.handle.progress(duration(timeout_ms).unwrap_or(Duration::MAX))
    })
}

/// Makes a descriptor for your own event loop, of an engine without a background thread. Whenever it
/// is readable, call petasos_engine_progress with a timeout of 0 until nothing moves. You close it.
/// On failure it is -1.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_descriptor(
    engine: Option<&Engine>,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> Status {
    yield_to(descriptor, -1, || Ok(need(engine, "engine")?.handle.descriptor()?.into_raw_fd()))
}

/// Sends what has been started. Of several operations started in a row, only the first leaves at once;
/// the rest leave together, at the next wait or within about a millisecond.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_flush(engine: Option<&Engine>) -> Status {
    enter(|| Ok(need(engine, "engine")?.handle.flush()))
}

/// Begins to shut down, and returns at once, so a handler may call it. New calls are refused; the
/// others have `grace_ms` to finish, and are then cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_shutdown(engine: Option<&Engine>, grace_ms: u64) -> Status {
    enter(|| Ok(need(engine, "engine")?.handle.shutdown(Duration::from_millis(grace_ms))))
}

/// Has SIGINT or SIGTERM begin such a shutdown, and a second one end the grace period. Petasos
/// handles no signal unless this is called.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_shutdown_on_signals(
    engine: Option<&Engine>,
    grace_ms: u64,
) -> Status {
    let grace = Duration::from_millis(grace_ms);
    enter(|| Ok(need(engine, "engine")?.handle.shutdown_on_signals(grace)?))
}

/// Blocks until the engine has closed, by default for ever. A daemon's main thread waits here.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_closed(engine: Option<&Engine>, timeout_ms: i64) -> Status {
    enter(|| Ok(limited(need(engine, "engine")?.handle.closed(), timeout_ms).wait()?))
}

/// Shuts the engine down, with no grace period unless one has begun, and frees it. This blocks until
/// it has closed and each of its handlers has returned, so their `data` is then yours again. They may
/// use the engine until they return.
///
/// In one of its handlers, or in any that must not block, this fails and does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_free(engine: *mut Engine) -> Status {
    enter(|| {
        // SAFETY: it is null, or an engine that has not been freed.
        let Some(shared) = (unsafe { engine.as_ref() }) else { return Ok(()) };
        shared.check_may_close()?;
        shared.close();
        // SAFETY: it is from `start`, and neither the program nor a handler uses it any more.
        Ok(drop(unsafe { Arc::from_raw(engine) }))
    })
}
