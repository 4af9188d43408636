//! Device memory on NVIDIA GPUs, through a driver that is loaded at run time.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaSlice};
use petasos_na::{Error, ErrorKind, Result};

use super::DeviceMemory;

/// Bytes on a GPU. It converts to and from the `CudaSlice<u8>` of `cudarc` 0.19.
#[derive(Debug)]
pub struct CudaMemory(Mutex<CudaSlice<u8>>);

impl CudaMemory {
    /// Allocates `len` zeroed bytes on the GPU with this ordinal.
    pub fn zeroed(ordinal: usize, len: usize) -> Result<Self> {
        // SAFETY: this only tries to load the system's driver library.
        if !unsafe { cudarc::driver::sys::is_culib_present() } {
            let text = "libcuda.so was not found; install NVIDIA's driver";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let allocate = || CudaContext::new(ordinal)?.default_stream().alloc_zeros(len);
        let failed = |error| Error::new(ErrorKind::Io, format!("GPU {ordinal}: {error}"));
        allocate().map(Self::from).map_err(failed)
    }

    fn lock(&self) -> MutexGuard<'_, CudaSlice<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn range(offset: u64, len: usize) -> Range<usize> {
    offset as usize..(offset as usize).saturating_add(len)
}

impl DeviceMemory for CudaMemory {
    fn size(&self) -> u64 {
        self.lock().len() as u64
    }

    fn copy_to_host(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let slice = self.lock();
        let view = slice.try_slice(range(offset, into.len())).ok_or(io::ErrorKind::InvalidInput)?;
        let stream = slice.stream();
        stream
            .memcpy_dtoh(&view, into)
            .and_then(|()| stream.synchronize())
            .map_err(io::Error::other)
    }

    fn copy_from_host(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        let mut slice = self.lock();
        let stream = slice.stream().clone();
        let view = slice.try_slice_mut(range(offset, from.len()));
        let mut view = view.ok_or(io::ErrorKind::InvalidInput)?;
        stream
            .memcpy_htod(from, &mut view)
            .and_then(|()| stream.synchronize())
            .map_err(io::Error::other)
    }
}

impl From<CudaSlice<u8>> for CudaMemory {
    fn from(slice: CudaSlice<u8>) -> Self {
        Self(Mutex::new(slice))
    }
}

impl From<CudaMemory> for CudaSlice<u8> {
    fn from(memory: CudaMemory) -> Self {
        memory.0.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
