//! Address files: how a server that picked its own port tells its clients.
//!
//! Such a file is text with the address on one line. Blank lines, `#` comments, a byte-order mark
//! and any line ending are accepted.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use petasos_na::signal::without_signals;
use petasos_na::{Addr, Error, ErrorKind, Result};

const MAX_SIZE: u64 = 64 << 10;
/// A shared file system sends no notice of a new file, so a client looks for it, at most this often.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Writes `addr` to `path`, atomically: a reader sees the old file or the whole new one.
pub fn write(path: impl AsRef<Path>, addr: &Addr) -> Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let path = path.as_ref();
    if addr.is_empty() {
        return Err(about(path, Error::new(ErrorKind::InvalidInput, "the engine does not listen")));
    }
    let mut temporary = path.as_os_str().to_owned();
    temporary.push(format!(
        ".{}-{}.tmp",
        std::process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    ));
    let written = File::create(&temporary).and_then(|mut file| {
        without_signals(|| file.write_all(format!("{addr}\n").as_bytes()))?;
        file.sync_all()?;
        fs::rename(&temporary, path)
    });
    written.map_err(|error| {
        let _ = fs::remove_file(&temporary);
        about(path, error.into())
    })
}

/// Reads the address in `path`, waiting up to `timeout` for the file to exist and to hold one.
///
/// [`read_addr_file`](crate::EngineHandle::read_addr_file) does the same without blocking.
pub fn read(path: impl AsRef<Path>, timeout: Duration) -> Result<Addr> {
    let (path, start, mut pause) = (path.as_ref(), Instant::now(), Duration::from_millis(1));
    loop {
        let missing = match look(path)? {
            Ok(addr) => return Ok(addr),
            Err(missing) => missing,
        };
        let Some(left) = timeout.checked_sub(start.elapsed()) else {
            return Err(overdue(path, missing, timeout));
        };
        std::thread::sleep(pause.min(left));
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

/// The address in `path` now, or else why there is none yet.
pub(crate) fn look(path: &Path) -> Result<Result<Addr, &'static str>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_SIZE + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Err("it does not exist")),
        Err(error) => Err(about(path, error.into())),
        Ok(_) => Ok(parse(&bytes).map_err(|it| about(path, it))?.ok_or("it holds no address")),
    }
}

pub(crate) fn overdue(path: &Path, missing: &str, timeout: Duration) -> Error {
    let text = format!("{missing} after {timeout:?}; has the server started?");
    about(path, Error::new(ErrorKind::TimedOut, text))
}

/// The address that a command-line argument stands for: itself, or for `@FILE` what [`read`] finds.
pub fn resolve(target: &str, timeout: Duration) -> Result<Addr> {
    match target.trim().strip_prefix('@') {
        Some("") => Err(Error::new(ErrorKind::InvalidInput, "\"@\" needs a file's name after it")),
        Some(path) => read(path, timeout),
        None => target.parse(),
    }
}

fn parse(bytes: &[u8]) -> Result<Option<Addr>> {
    let invalid = |reason| Error::new(ErrorKind::InvalidInput, reason);
    if bytes.len() as u64 > MAX_SIZE {
        return Err(invalid("it is too large to be one"));
    }
    if bytes.contains(&0) {
        return Err(invalid("it is UTF-16 or not text; save it as UTF-8"));
    }
    // Only a comment can hold anything but ASCII, so its encoding does not matter.
    let text = String::from_utf8_lossy(bytes);
    let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
    let lines = lines.map(|line| {
        line.split('#')
            .next()
            .unwrap_or(line)
            .trim_matches(|c: char| c.is_whitespace() || matches!(c, ',' | '\x1a'))
    });
    match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [line] => line.parse().map(Some),
        _ => Err(invalid("it has several lines; put one engine's endpoints on one, with commas")),
    }
}

pub(crate) fn about(path: &Path, error: Error) -> Error {
    error.context(format_args!("address file {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_is_read_however_it_was_saved() {
        for text in [
            &b"shm://a,tcp://[::1]:7\n"[..],
            b"\xef\xbb\xbfshm://a,tcp://[::1]:7\r\n",
            b"# caf\xe9\r\r  SHM://a , TCP://[::1]:7  # the store\n\n",
            b",,\nshm://a,tcp://[::1]:7,\n,,\n",
        ] {
            assert_eq!(parse(text).unwrap().unwrap().to_string(), "shm://a,tcp://[::1]:7");
        }
    }

    #[test]
    fn ambiguous_or_foreign_file_is_refused_with_the_cause() {
        assert!(parse(b"shm://a\nshm://b\n").unwrap_err().to_string().contains("several lines"));
        assert!(parse(b"\xff\xfes\0h\0m\0").unwrap_err().to_string().contains("UTF-16"));
    }

    #[test]
    fn reader_waits_for_the_writer_and_finds_nothing_else_left() {
        let folder = tempfile::tempdir().unwrap();
        let (path, addr) = (folder.path().join("addr"), "tcp://127.0.0.1:7".parse().unwrap());
        assert_eq!(read(&path, Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        std::thread::scope(|scope| {
            let reader =
                scope.spawn(|| resolve(&format!("@{}", path.display()), Duration::from_secs(60)));
            write(&path, &addr).unwrap();
            assert_eq!(reader.join().unwrap().unwrap(), addr);
        });
        assert_eq!(fs::read(&path).unwrap(), b"tcp://127.0.0.1:7\n");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
