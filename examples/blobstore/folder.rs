//! The blobs on disk. Every later release must open a folder in this format:
//!
//! | path | holds |
//! |---|---|
//! | `DIR/NAME` | A blob: a regular file with its bytes and nothing else. It is replaced by renaming, and never changed in place. |
//! | `DIR/.incoming/` | Blobs that are being written. They were never acknowledged, and are deleted at each start. |
//! | `DIR/.lock` | Nothing. The daemon holds an exclusive `flock` on it. |
//!
//! A NAME is 1 to 255 bytes of UTF-8, with no leading dot, no slash and no control character.
//! Anything else in DIR, a symbolic link included, is no blob: it is not listed, read or deleted.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::protocol::Name;

pub struct Folder {
    path: PathBuf,
    incoming: PathBuf,
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be, locks it, and clears away what a crash has left.
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let created = path.ancestors().take_while(|folder| !folder.exists()).count();
        let incoming = path.join(".incoming");
        fs::create_dir_all(&incoming)?;
        path.ancestors().take(created + 1).try_for_each(sync)?;

        let lock = File::options().create(true).append(true).open(path.join(".lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another daemon is serving it"),
            TryLockError::Error(error) => error,
        })?;
        fs::remove_dir_all(&incoming)?;
        fs::create_dir(&incoming)?;
        Ok(Self { path, incoming, _lock: lock })
    }

    /// An empty file, to fill and then to [`commit`](Self::commit).
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        draft_in(&self.incoming)
    }

    pub fn commit(&self, draft: NamedTempFile, name: &Name) -> io::Result<()> {
        install(draft, &self.path.join(name.as_str()))
    }

    /// The blob as it is now, whatever happens to its name later.
    pub fn read(&self, name: &Name) -> io::Result<Option<File>> {
        self.with_blob(name, |path| File::open(path))
    }

    /// Returns whether there was such a blob.
    pub fn delete(&self, name: &Name) -> io::Result<bool> {
        let deleted = self.with_blob(name, |path| fs::remove_file(path))?;
        sync(&self.path)?;
        Ok(deleted.is_some())
    }

    pub fn list(&self) -> io::Result<Vec<(Name, u64)>> {
        let mut blobs = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let text = entry?.file_name().into_string().unwrap_or_default();
            if let Ok(name) = Name::try_from(text)
                && let Some(metadata) = self.with_blob(&name, Path::metadata)?
            {
                blobs.push((name, metadata.len()));
            }
        }
        blobs.sort();
        Ok(blobs)
    }

    /// Applies `action` to the blob's path, unless there is no such blob.
    fn with_blob<T>(
        &self,
        name: &Name,
        action: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let path = self.path.join(name.as_str());
        let found = path.symlink_metadata();
        match found.and_then(|found| found.is_file().then(|| action(&path)).transpose()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result,
        }
    }
}

/// A hidden file in `folder`, which is deleted when it is dropped. The umask decides its mode.
pub fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    let mode = Permissions::from_mode(0o666);
    tempfile::Builder::new().prefix(".blobstore-").permissions(mode).tempfile_in(folder)
}

/// Puts `draft` at the absolute `path`. A crash leaves the old file there, or all of the new one.
pub fn install(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    path.parent().map_or(Ok(()), sync)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
