//! Device memory for tests: the CPU faults if it touches the bytes other than through the trait.

use std::io;
use std::sync::Mutex;

use petasos::DeviceMemory;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// Pages that are inaccessible except during a copy.
#[derive(Debug)]
pub struct GuardedMemory {
    address: Mutex<usize>,
    len: usize,
}

impl GuardedMemory {
    /// A device that holds `bytes`.
    pub fn new(bytes: &[u8]) -> Self {
        // SAFETY: the kernel picks the address.
        let start = unsafe {
            mm::mmap_anonymous(
                std::ptr::null_mut(),
                bytes.len() + 1,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        };
        let memory = Self { address: Mutex::new(start.unwrap() as usize), len: bytes.len() };
        memory.copy_from_host(0, bytes).unwrap();
        memory
    }

    /// What it holds.
    pub fn to_vec(&self) -> Vec<u8> {
        self.open(|bytes| bytes.to_vec())
    }

    fn open<R>(&self, copy: impl FnOnce(&mut [u8]) -> R) -> R {
        let address = self.address.lock().unwrap();
        let start = *address as *mut u8;
        // SAFETY: the mapping is ours, and the lock keeps everyone else out while it is open.
        unsafe {
            mm::mprotect(start.cast(), self.len, MprotectFlags::READ | MprotectFlags::WRITE)
                .unwrap();
            let result = copy(std::slice::from_raw_parts_mut(start, self.len));
            mm::mprotect(start.cast(), self.len, MprotectFlags::empty()).unwrap();
            result
        }
    }
}

impl DeviceMemory for GuardedMemory {
    fn size(&self) -> u64 {
        self.len as u64
    }

    fn copy_to_host(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.open(|bytes| into.copy_from_slice(&bytes[offset as usize..][..into.len()]));
        Ok(())
    }

    fn copy_from_host(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.open(|bytes| bytes[offset as usize..][..from.len()].copy_from_slice(from));
        Ok(())
    }
}

impl Drop for GuardedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        let _ = unsafe { mm::munmap(*self.address.get_mut().unwrap() as *mut _, self.len + 1) };
    }
}
