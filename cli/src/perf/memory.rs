//! The client's buffers: of a pool, on the heap or in a file, with guard bytes around their data.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use clap::ValueEnum;
use petasos::{Error, ErrorKind, FileRange, PoolBuf, Readable, Result, Writable};
use serde::Serialize;

use super::Plan;
use crate::output::{Size, usage};
use crate::pattern::Pattern;

/// A cache line, so that guards leave the data's alignment to `--offset`.
const GUARD: u64 = 64;
const GUARD_PATTERN: u64 = 40_000;
/// How much of a file is in memory at once.
const PIECE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// Buffers of a pool, which are the fastest
    Pool,
    /// Ordinary memory
    Heap,
    /// Sparse temporary files, in TMPDIR
    File,
}

/// Memory that can hold a pattern. The pattern begins at the start of `range`.
pub trait Buffer: Readable + Writable {
    fn fill(&mut self, range: Range<u64>, pattern: Pattern) -> Result<()>;

    fn check(&self, range: Range<u64>, pattern: Pattern) -> Result<()>;
}

/// Memory that the CPU can address.
pub trait Addressable: AsRef<[u8]> + AsMut<[u8]> + Readable + Writable {}

impl Addressable for Vec<u8> {}
impl Addressable for PoolBuf {}

impl<B: Addressable> Buffer for B {
    fn fill(&mut self, range: Range<u64>, pattern: Pattern) -> Result<()> {
        pattern.fill(0, &mut self.as_mut()[range.start as usize..range.end as usize]);
        Ok(())
    }

    fn check(&self, range: Range<u64>, pattern: Pattern) -> Result<()> {
        pattern.check(0, &self.as_ref()[range.start as usize..range.end as usize])
    }
}

impl Buffer for FileRange {
    fn fill(&mut self, range: Range<u64>, pattern: Pattern) -> Result<()> {
        in_pieces(range.end - range.start, |position, piece| {
            pattern.fill(position, piece);
            self.file().write_all_at(piece, range.start + position).map_err(temporary)
        })
    }

    fn check(&self, range: Range<u64>, pattern: Pattern) -> Result<()> {
        in_pieces(range.end - range.start, |position, piece| {
            self.file().read_exact_at(piece, range.start + position).map_err(temporary)?;
            pattern.check(position, piece)
        })
    }
}

fn in_pieces(len: u64, mut each: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<()> {
    let mut scratch = vec![0; len.min(PIECE as u64) as usize];
    (0..len).step_by(PIECE).try_for_each(|position| {
        each(position, &mut scratch[..(len - position).min(PIECE as u64) as usize])
    })
}

/// Where in a buffer the data lies. Only a verified buffer has guards.
#[derive(Clone, Copy)]
pub struct Layout {
    start: u64,
    end: u64,
    guard: u64,
}

impl Layout {
    pub fn new(plan: &Plan) -> Result<Self> {
        let guard = if plan.verify { GUARD } else { 0 };
        if plan.offset.saturating_add(plan.size) > 1 << 62 {
            return Err(usage("--size and --offset are too large"));
        }
        Ok(Self { start: guard + plan.offset, end: guard + plan.offset + plan.size, guard })
    }

    pub fn total(self) -> u64 {
        self.end + self.guard
    }

    pub fn data(self) -> Range<u64> {
        self.start..self.end
    }

    fn guards(self) -> [(&'static str, Range<u64>); 2] {
        [("before", self.start - self.guard..self.start), ("after", self.end..self.total())]
    }

    pub fn fill(self, buffer: &mut impl Buffer, pattern: Pattern) -> Result<()> {
        for (_, guard) in self.guards() {
            buffer.fill(guard, Pattern::of(GUARD_PATTERN))?;
        }
        buffer.fill(self.data(), pattern)
    }

    pub fn check(self, buffer: &impl Buffer, pattern: Pattern) -> Result<()> {
        for (side, guard) in self.guards() {
            let intact = buffer.check(guard, Pattern::of(GUARD_PATTERN));
            intact.map_err(|error| error.context(format!("the guard bytes {side} the data")))?;
        }
        buffer.check(self.data(), pattern)
    }
}

/// One of `count` buffers of `len` bytes. Its pages are touched: untouched ones would all be the
/// kernel's one page of zeros, which never leaves the cache.
pub fn heap(len: u64, count: usize) -> Result<Vec<u8>> {
    let host = rustix::system::sysinfo();
    let fits = len.saturating_mul(count as u64) / u64::from(host.mem_unit.max(1)) < host.totalram;
    let mut bytes = Vec::new();
    if !fits || bytes.try_reserve_exact(len as usize).is_err() {
        let text = format!(
            "there is no memory for {count} buffers of {}; lower --size or --inflight",
            Size(len)
        );
        return Err(Error::new(ErrorKind::Exhausted, text));
    }
    bytes.resize(len as usize, 1);
    Ok(bytes)
}

/// A sparse file without a name.
pub fn file(len: u64) -> Result<FileRange> {
    let file = tempfile::tempfile().map_err(temporary)?;
    file.set_len(len).map_err(temporary)?;
    Ok(FileRange::new(file, 0..len))
}

fn temporary(error: std::io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::from(error).context(format!("a temporary file in {} (set by TMPDIR)", folder.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::Test;

    fn any_changed_byte_is_found(mut buffer: impl Buffer, layout: Layout) {
        let (data, pattern) = (layout.data(), Pattern::of(3));
        for (at, cause) in
            [(data.start - 1, "before"), (data.end, "after"), (data.end - 1, "byte 99")]
        {
            layout.fill(&mut buffer, pattern).unwrap();
            layout.check(&buffer, pattern).unwrap();
            buffer.fill(at..at + 1, Pattern::of(4)).unwrap();
            let error = layout.check(&buffer, pattern).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn changed_byte_is_found_in_the_data_and_in_both_guards() {
        let plan = Plan { size: 100, offset: 3, verify: true, ..Plan::new(Test::Push) };
        let layout = Layout::new(&plan).unwrap();
        any_changed_byte_is_found(heap(layout.total(), 1).unwrap(), layout);
        any_changed_byte_is_found(file(layout.total()).unwrap(), layout);
    }
}
