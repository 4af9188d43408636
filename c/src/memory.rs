//! The program's memory: lending it to an engine, and getting it back.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use petasos::{
    EngineHandle, Error, ErrorKind, ExposedRead, ExposedReadWrite, ExposedWrite, Foreign, Limits,
    PoolBuf, Result, Shape,
};

use crate::boundary::{
    PETASOS_DEFAULT_TIMEOUT, array, array_start, duration, enter, invalid, make, need, yield_to,
};
use crate::engine::Engine;
use crate::handle::{Access, Handle, PETASOS_READ, PETASOS_READ_WRITE, PETASOS_WRITE, no_access};
use crate::loan::{Claim, Loan};
use crate::pending::block_until;
use crate::status::Status;

/// Bytes of yours, or a pool's buffer, to expose, pull into or push. It serves one exposure or one
/// transfer at a time.
///
/// From the start of either, the bytes are in use: they must stay valid, nothing may write them, and
/// if Petasos may write them nothing may read them. They are yours again when the transfer has
/// succeeded, or when petasos_memory_reclaim has. An error or a timeout alone does not give them back.
pub struct Memory {
    origin: *mut u8,
    /// In bytes.
    shape: Shape,
    loan: Arc<Loan>,
    /// The one that had it last.
    engine: Option<EngineHandle>,
    exposure: Option<Exposure>,
    /// That of the last exposure.
    handle: Option<Arc<Handle>>,
}

enum Exposure {
    Read(ExposedRead<Foreign>),
    Write(ExposedWrite<Foreign>),
    ReadWrite(ExposedReadWrite<Foreign>),
}

impl Memory {
    fn new(origin: *mut u8, shape: Shape, loan: Arc<Loan>) -> Self {
        Self { origin, shape, loan, engine: None, exposure: None, handle: None }
    }

    fn contiguous(bytes: *mut [u8], loan: Arc<Loan>) -> Self {
        Self::new(bytes.cast(), Shape::strided(0, [(bytes.len(), 1)]), loan)
    }

    pub(crate) fn pooled(buffer: PoolBuf) -> Self {
        let loan = Arc::<Loan>::default();
        Self::contiguous(loan.keep(buffer), loan)
    }

    pub(crate) fn len(&self) -> u64 {
        self.shape.len() as u64
    }

    fn lend(&mut self, engine: &EngineHandle) -> Result<Foreign> {
        if self.loan.is_out() || self.loan.is_claimed() {
            return Err(invalid(
                "the memory is still in use; wait for its transfer, or call petasos_memory_reclaim",
            ));
        }
        self.engine = Some(engine.clone());
        // SAFETY: the header makes this the program's promise until the loan has ended, and there is no
        // other. A pool's buffer is kept by the loan.
        Ok(unsafe { Foreign::new(self.origin, &self.shape, self.loan.begin()) })
    }

    pub(crate) fn lend_to_transfer(&mut self, engine: &EngineHandle) -> Result<(Foreign, Claim)> {
        Ok((self.lend(engine)?, self.loan.claim()))
    }

    fn expose(&mut self, engine: &EngineHandle, access: Access) -> Result<*const Handle> {
        let bytes = self.lend(engine)?;
        let exposure = match access {
            PETASOS_READ => Exposure::Read(engine.expose_read(bytes)?),
            PETASOS_WRITE => Exposure::Write(engine.expose_write(bytes)?),
            PETASOS_READ_WRITE => Exposure::ReadWrite(engine.expose_read_write(bytes)?),
            _ => return Err(no_access(access)),
        };
        let handle = match self.exposure.insert(exposure) {
            Exposure::Read(it) => Handle::Read(it.handle()),
            Exposure::Write(it) => Handle::Write(it.handle()),
            Exposure::ReadWrite(it) => Handle::ReadWrite(it.handle()),
        };
        Ok(Arc::as_ptr(self.handle.insert(Arc::new(handle))))
    }

    /// Only the end of the loan counts as success, whatever the engine's operations yield.
    fn reclaim(&mut self, timeout_ms: i64) -> Result<()> {
        if self.loan.is_claimed() {
            return Err(invalid("a transfer has the memory; wait for that, or cancel it, first"));
        }
        let Some(engine) = self.engine.as_ref().filter(|_| self.loan.is_out()) else {
            return Ok(());
        };
        let timeout = duration(timeout_ms).unwrap_or(Limits::default().timeout);
        let reclaim = self.exposure.take().map(|exposure| match exposure {
            Exposure::Read(it) => it.reclaim(),
            Exposure::Write(it) => it.reclaim(),
            Exposure::ReadWrite(it) => it.reclaim(),
        });
        let waited = match reclaim {
            Some(reclaim) => reclaim.timeout(timeout).wait().map(drop),
            None => block_until(engine, Some(timeout), |it| self.loan.poll_end(it)).map(drop),
        };
        match waited {
            _ if !self.loan.is_out() => Ok(()),
            Err(error) if error.kind() == ErrorKind::Quarantined => Err(error),
            waited => {
                let cause = waited.err().unwrap_or_else(|| Error::other("the timeout passed"));
                let text = format_args!(
                    "reclaim failed, and {} bytes are quarantined until nothing can touch them: {cause}",
                    self.len()
                );
                Err(Error::new(ErrorKind::Quarantined, text))
            }
        }
    }
}

/// Describes `len` bytes of yours. Nothing touches them yet. They may be constant if they are only
/// ever pushed or exposed for reading.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_memory_new(
    bytes: *mut c_void,
    len: usize,
    memory: Option<&mut MaybeUninit<*mut Memory>>,
) -> Status {
    make(memory, || {
        let start = array_start(bytes.cast::<u8>(), len, "bytes")?.cast_mut();
        Ok(Memory::contiguous(std::ptr::slice_from_raw_parts_mut(start, len), Arc::default()))
    })
}

/// Describes a column, a block or any regular view of an array of yours, whose first element is at
/// `first`. Each of the `axes` has a count, and a stride in bytes, which may be negative.
///
/// The elements travel end to end, the last axis varying fastest, and offsets count those bytes. The
/// bytes between them stay yours. A view that may overlap itself can only be read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_memory_new_strided(
    first: *mut c_void,
    element_size: usize,
    axes: usize,
    counts: *const usize,
    strides: *const isize,
    memory: Option<&mut MaybeUninit<*mut Memory>>,
) -> Status {
    make(memory, || {
        // SAFETY: the program says how many there are.
        let (counts, strides) =
            unsafe { (array(counts, axes, "counts")?, array(strides, axes, "strides")?) };
        let axes = counts.iter().copied().zip(strides.iter().copied());
        let shape = Shape::strided(0, axes.chain([(element_size, 1)]));
        let first = array_start(first.cast::<u8>(), shape.len(), "first")?.cast_mut();
        Ok(Memory::new(first, shape, Arc::default()))
    })
}

/// Where its first byte is, and how many it has. Either result may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_memory_data(
    memory: Option<&Memory>,
    bytes: Option<&mut MaybeUninit<*mut c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> Status {
    bytes.map(|bytes| bytes.write(memory.map_or(null_mut(), |it| it.origin.cast())));
    len.map(|len| len.write(memory.map_or(0, |it| it.shape.len())));
    enter(|| Ok(need(memory, "memory").map(drop)?))
}

/// Gives whoever gets `handle` this access to the memory, until it is reclaimed. The handle is lent
/// until the memory is exposed again or freed.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_engine_expose(
    engine: Option<&Engine>,
    memory: Option<&mut Memory>,
    access: Access,
    handle: Option<&mut MaybeUninit<*const Handle>>,
) -> Status {
    yield_to(handle, null(), || {
        need(memory, "memory")?.expose(&need(engine, "engine")?.handle, access)
    })
}

/// Shuts peers out, and blocks until nothing can touch the bytes, by default for at most 30 s. Call it
/// after an exposure, and after a transfer that failed or was cancelled; it is harmless otherwise.
///
/// PETASOS_OK means that the bytes are yours again: no peer changes them, however late it is. With any
/// other status they are not, and must be neither freed nor reused. PETASOS_QUARANTINED means that a
/// peer or a device may still touch them: ask again later. If the proof never comes they stay so for
/// good, even once the engine is gone.
///
/// A handler that must not block may call this. It then gets the answer without a wait.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_memory_reclaim(memory: Option<&mut Memory>, timeout_ms: i64) -> Status {
    enter(|| Ok(need(memory, "memory")?.reclaim(timeout_ms)?))
}

/// Frees the description, in any case, and never the bytes. If they are yours, it first reclaims them
/// with the default timeout, and returns that status.
///
/// For a pool's buffer it neither blocks nor fails. That goes back to its pool once nothing can touch it.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_memory_free(memory: Option<Box<Memory>>) -> Status {
    enter(|| match memory {
        Some(mut memory) if !memory.loan.is_pooled() => {
            Ok(memory.reclaim(PETASOS_DEFAULT_TIMEOUT)?)
        }
        _ => Ok(()),
    })
}
