//! Sealed memory files: the memory behind pools and shared rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::Span;
use crate::fork::{NoFork, ParentOnly};
use crate::signal::without_signals;

/// A shared mapping of memory that cannot shrink, so no access to it can fault. A forked child
/// finds zeros of its own there.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    /// Makes a zeroed memory file of a fixed size, which is in no file system, and maps it.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, ParentOnly)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = ParentOnly::open(|| fs::memfd_create(name, flags))?;
        without_signals(|| fs::ftruncate(&file, len as u64))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok((Self::open(file.as_fd(), true, len as u64)?, file))
    }

    /// Maps a file, which may come from a peer: it is refused unless it is sealed against shrinking,
    /// and has at most `max_len` bytes.
    pub fn open(file: BorrowedFd<'_>, writable: bool, max_len: u64) -> io::Result<Self> {
        // A file of huge pages can be sealed too, and still faults when those run out.
        let ordinary = fs::fstatfs(file)?.f_type as u64 == libc::TMPFS_MAGIC as u64;
        if !ordinary || !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared memory is not a sealed memory file"));
        }
        let len = usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)?;
        if len as u64 > max_len {
            return Err(io::Error::other("the shared memory is too large"));
        }
        let write = if writable { ProtFlags::WRITE } else { ProtFlags::empty() };
        Self::map(Some(file), len, ProtFlags::READ | write)
    }

    /// Maps zeroed memory that has no file, so that no peer can be given it.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::map(None, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map(file: Option<BorrowedFd<'_>>, len: usize, protection: ProtFlags) -> io::Result<Self> {
        let (no_fork, flags) = (NoFork::new(), MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so no existing memory changes.
        let span = unsafe {
            let start = match file {
                Some(file) => mm::mmap(ptr::null_mut(), len, protection, flags, file, 0),
                None => mm::mmap_anonymous(ptr::null_mut(), len, protection, flags),
            };
            Span::new(start?.cast(), len)
        };
        no_fork.records().mappings.insert(span.as_ptr().addr(), (len, protection));
        Ok(Self(span))
    }

    /// The mapped bytes, which are page-aligned and valid while `self` lives.
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let no_fork = NoFork::new();
        no_fork.records().mappings.remove(&self.0.as_ptr().addr());
        // SAFETY: this is the range that `map` mapped, and its span is valid only until now.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

/// The memory of a pool. Only this mapping can write it; a peer that gets the file can only read.
#[derive(Debug)]
pub struct Arena {
    id: u64,
    mapping: Mapping,
    file: Option<ParentOnly>,
}

impl Arena {
    /// Makes `len` zeroed bytes. Pages are committed as they are first touched.
    pub fn new(len: usize) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        // The kernel would grant any size, and kill the process once too much of it is touched.
        let host = rustix::system::sysinfo();
        if len as u64 / u64::from(host.mem_unit.max(1)) > host.totalram + host.totalswap {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let sealed = Mapping::create("petasos-pool", len).and_then(|(mapping, file)| {
            fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE | SealFlags::SEAL)?;
            Ok((mapping, Some(file)))
        });
        let (mapping, file) = sealed.or_else(|error| match error.raw_os_error() {
            Some(libc::EINVAL | libc::EFBIG | libc::EPERM | libc::ENOSYS) => {
                log!(debug, %error, "a pool has no sealed file, so shm peers cannot map it");
                Ok((Mapping::anonymous(len)?, None))
            }
            _ => Err(error),
        })?;
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), mapping, file })
    }

    /// A number that no other arena of this process has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The bytes, which are valid while `self` lives.
    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// The memory file. There is none where it could not be sealed against peers' writes, as before
    /// Linux 5.1, or would pass `ulimit -f`.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_can_read_an_arena_but_not_write_or_shrink_it() {
        let arena = Arena::new(8192).unwrap();
        assert_eq!(Mapping::open(arena.file().unwrap(), false, 8192).unwrap().span().len(), 8192);
        assert!(Mapping::open(arena.file().unwrap(), true, 8192).is_err());
        assert!(fs::ftruncate(arena.file().unwrap(), 0).is_err());
        assert!(rustix::io::pwrite(arena.file().unwrap(), b"x", 0).is_err());
    }

    #[test]
    fn file_that_could_shrink_is_not_mapped() {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, 4096).unwrap();
        assert!(Mapping::open(file.as_fd(), false, 4096).is_err());
    }
}
