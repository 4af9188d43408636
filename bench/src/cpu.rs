//! The CPU time of any process.

use std::time::Duration;
use std::{fs, io};

/// How long the living threads of a process have run, in the kernel too. For a thread that is
/// running now, that is up to a scheduler tick out of date.
pub fn cpu_time(pid: u32) -> io::Result<Duration> {
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(thread?.path().join("schedstat"))?;
        let nanos = text.split(' ').next().unwrap_or_default().parse();
        nanos.map(Duration::from_nanos).map_err(io::Error::other)
    };
    fs::read_dir(format!("/proc/{pid}/task"))?.map(of_thread).sum()
}
