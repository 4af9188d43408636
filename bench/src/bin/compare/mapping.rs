//! Reaching the memory of another process: through a shared mapping, or through the kernel.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// Makes shared memory that holds `bytes`, for as long as this process lives, and returns its path.
pub fn share(bytes: &[u8]) -> io::Result<String> {
    let file = Box::leak(Box::new(File::from(memfd_create("compare", MemfdFlags::CLOEXEC)?)));
    file.write_all(bytes)?;
    Ok(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()))
}

/// Maps all of what [`share`] made, for as long as this process lives.
pub fn map(path: &str) -> io::Result<&'static [AtomicU64]> {
    let file = File::options().read(true).write(true).open(path)?;
    let len = file.metadata()?.len() as usize;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, aligned, `len` bytes long and never unmapped, and nothing shrinks
    // the file. Atomics allow for the other process's writes.
    unsafe {
        let start = mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0)?;
        Ok(std::slice::from_raw_parts(start.cast(), len / size_of::<u64>()))
    }
}

/// One `memcpy`, from memory that nobody is writing.
pub fn copy(from: &[AtomicU64], into: &mut [u8]) {
    let len = size_of_val(from).min(into.len());
    // SAFETY: both hold `len` bytes, and `into` is exclusive, so they do not overlap.
    unsafe { ptr::copy_nonoverlapping(from.as_ptr().cast(), into.as_mut_ptr(), len) };
}

/// Lets other processes of this user call [`read`] on this one, where Yama would not.
pub fn allow_reading() {
    // This fails where there is no Yama, and so nothing to allow.
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}

/// One `process_vm_readv`.
pub fn read(pid: i32, address: usize, into: &mut [u8]) -> io::Result<()> {
    let iov_len = into.len();
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len };
    let remote = libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len };
    // SAFETY: the kernel writes only within `into`, and checks the remote range itself.
    match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
        -1 => Err(io::Error::last_os_error()),
        read if read as usize == iov_len => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
