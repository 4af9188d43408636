//! Memory that the CPU cannot address: files and devices. It moves through staging buffers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use petasos_na::signal::without_signals;
use rustix::fs::{OFlags, fcntl_getfl};

use super::Backing;

/// A range of a file, as one side of a transfer. It is never loaded whole.
///
/// The engine reads and writes it on a thread of its own, at most 512 KiB at a time, and never
/// changes the file's cursor or syncs it. Writing past the end extends the file; reading past the
/// end fails the transfer, as does writing a file that is open for appending.
#[derive(Clone, Debug)]
pub struct FileRange(pub(crate) Window);

#[derive(Clone, Debug)]
pub(crate) struct Window {
    file: Arc<File>,
    range: Range<u64>,
}

impl FileRange {
    /// These bytes of `file`.
    pub fn new(file: impl Into<Arc<File>>, range: Range<u64>) -> Self {
        Self(Window { file: file.into(), range })
    }

    /// All that a regular file holds now.
    pub fn whole(file: impl Into<Arc<File>>) -> io::Result<Self> {
        let file = file.into();
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        Ok(Self::new(file, 0..metadata.len()))
    }

    /// The file.
    pub fn file(&self) -> &File {
        &self.0.file
    }

    /// The number of bytes in the range.
    pub fn len(&self) -> u64 {
        self.0.range.end.saturating_sub(self.0.range.start)
    }

    /// Whether the range is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Backing for Window {
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(into, self.range.start + offset).map_err(|error| {
            match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    io::Error::other("the file is shorter than its range")
                }
                _ => error,
            }
        })
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        if fcntl_getfl(&self.file)?.contains(OFlags::APPEND) {
            let text = "the file is open for appending, which ignores offsets; open it for writing";
            return Err(io::Error::other(text));
        }
        without_signals(|| self.file.write_all_at(from, self.range.start + offset))
    }
}

/// Memory that only its driver can copy in and out, such as a GPU's. Wrap it in a [`Device`].
///
/// The engine calls these on threads of its own, so they may block. Each call is for at most 512 KiB,
/// within the size. One link's calls come one after another, and those of several may come at once.
pub trait DeviceMemory: Send + Sync + 'static {
    /// The number of bytes.
    fn size(&self) -> u64;

    /// Fills `into` from `offset`, and returns once the bytes are there.
    fn copy_to_host(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// Stores `from` at `offset`, and returns once the bytes are there.
    fn copy_from_host(&self, offset: u64, from: &[u8]) -> io::Result<()>;
}

/// [`DeviceMemory`], as one side of a transfer.
#[derive(Debug)]
pub struct Device<D>(pub(crate) Copier<D>);

#[derive(Debug)]
pub(crate) struct Copier<D>(D);

impl<D: DeviceMemory> Device<D> {
    /// All of `memory`.
    pub fn new(memory: D) -> Self {
        Self(Copier(memory))
    }

    /// The memory.
    pub fn get_ref(&self) -> &D {
        &self.0.0
    }

    /// Gives the memory back.
    pub fn into_inner(self) -> D {
        self.0.0
    }
}

impl<D: DeviceMemory> Backing for Copier<D> {
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.copy_to_host(offset, into)
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.0.copy_from_host(offset, from)
    }
}
