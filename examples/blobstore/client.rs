//! The client. It exposes a file, which the daemon reads or writes at its own pace.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use petasos::{Engine, Error, FileRange, Result};
use tempfile::NamedTempFile;

use crate::folder::{draft_in, install};
use crate::protocol::{DELETE, GET, LIST, Name, PATIENCE, PROGRESS, PUT, locate};

/// The most that a file can hold.
const LARGEST_FILE: u64 = i64::MAX as u64;

pub fn put(target: &str, name: String, path: &Path) -> Result<()> {
    let name = Name::try_from(name)?;
    let file = regular(path).and_then(File::open).and_then(FileRange::whole);
    let file = file.map_err(about("read", path))?;
    let daemon = locate(target)?;
    // It listens so that the daemon's replica can pull from it too.
    let engine = Engine::builder().listen_facing(&daemon).build()?;
    attend(&engine)?;
    let data = engine.expose_read(file)?;
    Ok(engine.peer(daemon)?.call(PUT, &(name, data.handle())).timeout(PATIENCE).wait()?)
}

pub fn get(target: &str, name: String, path: &Path) -> Result<()> {
    let name = Name::try_from(name)?;
    let (daemon, engine) = (locate(target)?, Engine::new()?);
    attend(&engine)?;
    let (draft, destination) = replacement(path).map_err(about("write", path))?;
    // The file grows as it is written. So there is no need to ask for the size first, and no moment
    // between two calls in which the blob could be replaced.
    let sink =
        engine.expose_write(FileRange::new(draft.as_file().try_clone()?, 0..LARGEST_FILE))?;
    engine.peer(daemon)?.call(GET, &(name, sink.handle())).timeout(PATIENCE).wait()?;
    sink.reclaim().wait()?;
    install(draft, &destination).map_err(about("write", path))
}

pub fn list(target: &str) -> Result<()> {
    let blobs = Engine::new()?.peer(locate(target)?)?.call(LIST, &()).wait()?;
    let mut out = io::stdout().lock();
    match blobs.iter().try_for_each(|(name, size)| writeln!(out, "{}\t{size}", name.as_str())) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn delete(target: &str, name: String) -> Result<()> {
    let (name, engine) = (Name::try_from(name)?, Engine::new()?);
    let existed = engine.peer(locate(target)?)?.call(DELETE, &name).timeout(PATIENCE).wait()?;
    existed.then_some(()).ok_or_else(|| name.not_found())
}

/// Prepares for a long transfer. Ctrl-C fails the call, so that everything is cleaned up, and the
/// daemon's reports draw a bar if standard error is a terminal.
fn attend(engine: &Engine) -> Result<()> {
    engine.shutdown_on_signals(Duration::ZERO)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::no_length().with_style(style.map_err(Error::other)?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    engine.register(PROGRESS, async move |_call, (moved, total)| {
        bar.set_length(total);
        bar.set_position(moved);
        Ok(())
    })
}

/// A draft that can take the place of `path`, and that place: a symbolic link is followed, and an
/// existing file keeps its mode.
fn replacement(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let destination = match regular(path).and_then(fs::canonicalize) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(path)?,
        existing => existing?,
    };
    let draft = draft_in(destination.parent().unwrap_or(&destination))?;
    if let Ok(old) = destination.metadata() {
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok((draft, destination))
}

/// Opening a pipe could wait for ever, and renaming over a device would destroy it.
fn regular(path: &Path) -> io::Result<&Path> {
    let is_file = path.metadata()?.is_file();
    is_file.then_some(path).ok_or_else(|| io::Error::other("it is not a regular file"))
}

fn about(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::from(error).context(format_args!("cannot {verb} {path:?}"))
}
