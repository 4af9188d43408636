//! What a process takes from the host, as `/proc` tells it.

use std::fs;

/// A process's share of the host.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: u64,
    /// Threads.
    pub threads: u64,
    /// Bytes of address space.
    pub mapped: u64,
    /// Bytes in memory.
    pub resident: u64,
    /// Hundredths of a second on a processor.
    pub ticks: u64,
}

impl Usage {
    pub(super) fn of(process: u32) -> Self {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
        // proc(5) counts from 1, and the first two fields were cut off.
        let field = |number: usize| fields[number - 3].parse::<u64>().unwrap();
        Self {
            descriptors: fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as u64,
            threads: field(20),
            mapped: field(23),
            resident: field(24) * rustix::param::page_size() as u64,
            ticks: field(14) + field(15),
        }
    }
}
