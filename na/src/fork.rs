//! Keeping a forked child apart from its parent's engines.
//!
//! A child has none of its parent's threads, so it must neither use an inherited engine nor close
//! it. It must not keep the parent's sockets and shared memory alive either. So before `fork`
//! returns there, each is replaced by a blank of the same number or address, which is safe to touch
//! and to drop.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::net::{SocketAddrAny, SocketType, getpeername, getsockname, sockopt};
use rustix::process::{Resource, getrlimit};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Shared while something is made or ended and its record changed, and exclusive during a fork.
static GATE: RwLock<()> = RwLock::new(());
/// Locked only behind [`GATE`], so no child inherits it held.
static RECORDS: Mutex<Records> = Mutex::new(Records {
    descriptors: BTreeSet::new(),
    streams: BTreeMap::new(),
    mappings: BTreeMap::new(),
});

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// What a child must not keep.
pub(crate) struct Records {
    descriptors: BTreeSet<RawFd>,
    /// How many [`ParentOnlyStreams`] there are for each address.
    streams: BTreeMap<SocketAddr, usize>,
    /// Each one's length and protection, by its address.
    pub mappings: BTreeMap<usize, (usize, ProtFlags)>,
}

/// No thread forks while this lives. A thread must not hold two.
pub(crate) struct NoFork(
    #[expect(dead_code, reason = "it is only held")] RwLockReadGuard<'static, ()>,
);

impl NoFork {
    pub fn new() -> Self {
        install_hooks();
        Self(GATE.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn install_hooks() {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // SAFETY: the child's hook allocates nothing, and takes no lock that can be held.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
    });
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(GATE.write().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn after() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let records = RECORDS.lock().unwrap_or_else(PoisonError::into_inner);
    blank_descriptors(&records);
    for (&address, &(len, protection)) in &records.mappings {
        let start = std::ptr::without_provenance_mut(address);
        // SAFETY: the range is a mapping of ours, and stays one. Only the first kind of memory
        // counts against `ulimit -d`. With neither, a fault is better than a write to the parent's.
        unsafe {
            let flags = MapFlags::FIXED | MapFlags::NORESERVE;
            let blank = |kind| mm::mmap_anonymous(start, len, protection, flags | kind).is_ok();
            if !blank(MapFlags::PRIVATE) && !blank(MapFlags::SHARED) {
                let _ = mm::mprotect(start, len, MprotectFlags::empty());
            }
        }
    }
    drop(records);
    after();
}

fn blank_descriptors(Records { descriptors, streams, .. }: &Records) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let Some(&lowest) = descriptors.first().filter(|fd| (**fd as u64) < limit) else { return };
    // SAFETY: each number belongs to a `ParentOnly` or a `ParentOnlyStreams`, and is open again when this returns. Closing
    // one first leaves room for the blank in a process that is out of descriptors.
    unsafe {
        libc::close(lowest);
        let blank = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        let replace = |fd| _ = libc::dup3(blank, fd, libc::O_CLOEXEC);
        descriptors.iter().copied().for_each(replace);
        if !streams.is_empty() {
            find_streams(streams, replace);
        }
        if blank != lowest {
            libc::close(blank);
        }
    }
}

/// Reports each stream socket that has one of `addresses` at either end.
fn find_streams(addresses: &BTreeMap<SocketAddr, usize>, found: impl Fn(RawFd)) -> Option<()> {
    let folder = rustix::fs::open(c"/proc/self/fd", OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut space = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(folder, &mut space);
    let is_listed = |end: SocketAddrAny| end.try_into().is_ok_and(|it| addresses.contains_key(&it));
    loop {
        let Ok(fd) = entries.next()?.ok()?.file_name().to_str().ok()?.parse() else { continue };
        // SAFETY: it is open, and there is no other thread to close it.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        let ends = [getsockname(socket).ok(), getpeername(socket).ok().flatten()];
        if sockopt::socket_type(socket) == Ok(SocketType::STREAM)
            && ends.into_iter().flatten().any(is_listed)
        {
            found(fd);
        }
    }
}

/// Remembers the process in which it was made.
#[derive(Clone, Copy, Debug)]
pub struct Birthplace(u32);

impl Birthplace {
    /// This process.
    pub fn here() -> Self {
        install_hooks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is still that process. It takes no system call.
    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A descriptor that a forked child does not keep. There it is an eventfd that leads nowhere.
#[derive(Debug)]
pub struct ParentOnly<T: AsFd = OwnedFd>(ManuallyDrop<T>);

impl<T: AsFd + Into<OwnedFd>> ParentOnly<T> {
    /// The descriptor that `open` makes. No fork comes between, so `open` must not block, nor make
    /// or drop another `ParentOnly` or a `Mapping`.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Self> {
        let no_fork = NoFork::new();
        let opened = open().map_err(Into::into)?;
        no_fork.records().descriptors.insert(opened.as_fd().as_raw_fd());
        Ok(Self(ManuallyDrop::new(opened)))
    }
}

impl<T: AsFd> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        let no_fork = NoFork::new();
        no_fork.records().descriptors.remove(&self.as_fd().as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

impl<T: AsFd> Deref for ParentOnly<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for ParentOnly<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// While it lives, a forked child keeps no TCP socket with this address at either end. It is for
/// the sockets of a library, which does not tell their descriptors.
#[derive(Debug)]
pub struct ParentOnlyStreams(SocketAddr);

impl ParentOnlyStreams {
    /// The sockets at or to `address`.
    pub fn at(address: SocketAddr) -> Self {
        *NoFork::new().records().streams.entry(address).or_default() += 1;
        Self(address)
    }
}

impl Drop for ParentOnlyStreams {
    fn drop(&mut self) {
        let no_fork = NoFork::new();
        let streams = &mut no_fork.records().streams;
        let others = streams.remove(&self.0).filter(|count| *count > 1);
        streams.extend(others.map(|count| (self.0, count - 1)));
    }
}
