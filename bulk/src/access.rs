//! What is to be done with a peer's memory: a transfer or an atomic, checked and ready to start.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use petasos_na::provider::{Direct, Direction};
use petasos_na::{Error, ErrorKind, Result, Size};
use smallvec::{SmallVec, smallvec};

use crate::handle::Handle;
use crate::inline::Task;
use crate::key::Key;
use crate::memory::{AtomicOp, Memory, MemoryKind};
use crate::mercury::{self, Descriptor};
use crate::plan::{Facts, Method};

/// One contiguous part of a transfer: its offset on each side, and its length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub local: u64,
    pub remote: u64,
    pub len: u64,
}

/// Which bytes of a handle a transfer moves, and how.
#[derive(Debug, Default)]
pub struct Selection {
    /// Where it begins in the local memory.
    pub at: u64,
    /// Ranges of the handle, each with its local offset. By default it moves all of its source.
    pub ranges: Option<Vec<(Range<u64>, u64)>>,
    /// The method, if that is not left to the planner.
    pub method: Option<Method>,
    /// Whether to compare checksums of both ends.
    pub checksum: bool,
}

/// A transfer or an atomic.
#[derive(Clone, Debug)]
pub struct Access {
    /// The incarnation of the engine that the handle is from.
    pub(crate) owner: u64,
    pub(crate) key: Key,
    pub(crate) action: Action,
    /// In place of those two, if the handle is one of Mercury's.
    pub(crate) descriptor: Option<Arc<Descriptor>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// An empty list does nothing; an empty extent only checks the key.
    Copy {
        extents: SmallVec<[Extent; 1]>,
        checksum: bool,
        facts: Facts,
    },
    Atomic {
        op: AtomicOp,
        width: u32,
        offset: u64,
        operands: [u64; 2],
    },
}

/// Displays an access as the start of its error.
#[derive(Clone, Copy, Debug)]
pub enum Summary {
    /// A transfer of this many bytes.
    Copy(Direction, u64),
    /// An atomic.
    Atomic,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Copy(Direction::Pull, len) => write!(f, "pull of {} from", Size(len)),
            Self::Copy(Direction::Push, len) => write!(f, "push of {} to", Size(len)),
            Self::Atomic => f.write_str("atomic at"),
        }
    }
}

impl Access {
    /// Applies `op`, with its operand and comparand, to the word of `width` bytes at `offset`. The
    /// owner checks that offset, as it must anyway.
    pub fn atomic(
        handle: &Handle,
        op: AtomicOp,
        width: u32,
        offset: u64,
        operands: [u64; 2],
    ) -> Self {
        let action = Action::Atomic { op, width, offset, operands };
        Self { owner: handle.owner(), key: handle.key(), action, descriptor: None }
    }

    /// Moves bytes between `handle` and `local`. Each range is checked against both.
    #[inline]
    pub fn copy(
        direction: Direction,
        handle: &Handle,
        local: &Memory,
        part: &Selection,
    ) -> Result<Self> {
        let checked = || {
            local.check()?;
            handle
                .descriptor()
                .map_or(Ok(()), |it| check_for_mercury(it, direction, local, part))?;
            let mut extents = extents(direction, handle, local.size(), part)?;
            if local.element() > 1 {
                check_whole(&mut extents, local.element())?;
            }
            let len = extents.iter().fold(0, |sum, extent| extent.len.saturating_add(sum));
            Ok::<_, Error>((extents, len))
        };
        let (extents, len) = checked().map_err(|error| {
            error.context(if direction == Direction::Pull { "pull failed" } else { "push failed" })
        })?;
        let (local, remote) = (local.kind(), handle.kind());
        let facts = Facts { direction, len, local, remote, carried: false, forced: part.method };
        let action = Action::Copy { extents, checksum: part.checksum, facts };
        let descriptor = handle.descriptor().cloned();
        Ok(Self { owner: handle.owner(), key: handle.key(), action, descriptor })
    }

    /// Does a pull here and now, if its bytes came with `handle` for `task` and the plan for a link
    /// with this one-sided access is to use them. Returns whether it did.
    pub fn pull_inline(
        &self,
        handle: &Handle,
        task: Task,
        direct: impl FnOnce() -> Option<Direct>,
        local: &mut Memory,
    ) -> bool {
        if let Action::Copy { extents, checksum: false, facts } = &self.action
            && let Some(bytes) = handle.carried(task)
            && let Ok((start, _)) = handle.locate(..)
            && let facts @ Facts { direction: Direction::Pull, .. } =
                (Facts { carried: true, ..*facts })
            && let Ok((Method::Inline, reason)) = facts.plan(direct().ok_or(""))
        {
            facts.trace(Method::Inline, reason);
            for Extent { local: offset, remote, len } in extents {
                local.write(*offset, &bytes[(remote - start) as usize..][..*len as usize]);
            }
            return true;
        }
        false
    }

    /// What to call it in an error.
    pub fn summary(&self) -> Summary {
        match self.action {
            Action::Copy { facts, .. } => Summary::Copy(facts.direction, facts.len),
            Action::Atomic { .. } => Summary::Atomic,
        }
    }
}

#[inline]
fn extents(
    direction: Direction,
    handle: &Handle,
    size: u64,
    part: &Selection,
) -> Result<SmallVec<[Extent; 1]>> {
    let extent = |range: Range<u64>, offset: u64| {
        let (remote, len) = handle.locate(range)?;
        let local = offset.saturating_add(part.at);
        if local.checked_add(len).is_none_or(|end| end > size) {
            let text = format!("{len} bytes at offset {local} do not fit a local buffer of {size}");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        Ok(Extent { local, remote, len })
    };
    let Some(ranges) = &part.ranges else {
        let len =
            if direction == Direction::Pull { handle.size() } else { size.saturating_sub(part.at) };
        return Ok(smallvec![extent(0..len, 0)?]);
    };
    let mut all = SmallVec::new();
    all.try_reserve_exact(ranges.len())
        .map_err(|_| petasos_na::out_of_memory(size_of_val(&ranges[..])))?;
    for (range, offset) in ranges {
        all.push(extent(range.clone(), *offset)?);
    }
    if direction == Direction::Pull {
        check_disjoint(&mut all)?;
    }
    Ok(all)
}

/// The owner takes no part in such a transfer, so the fabric must be able to do all of it.
#[cold]
fn check_for_mercury(
    descriptor: &Descriptor,
    direction: Direction,
    local: &Memory,
    part: &Selection,
) -> Result<()> {
    let pull = direction == Direction::Pull;
    let one_sided = if pull { Method::DirectGet } else { Method::DirectPut };
    let lacks = if !descriptor.allows(mercury::needed_for(direction)) {
        let text = format!("the memory is not exposed for {}", if pull { "read" } else { "write" });
        return Err(Error::new(ErrorKind::PermissionDenied, text));
    } else if local.kind() != MemoryKind::Host {
        "cannot reach a file or a device; go through a pool, with pull_chunks or push_chunks"
    } else if part.checksum {
        "have no checksum"
    } else if part.method.is_some_and(|forced| forced != one_sided) {
        "are one-sided, and another method is forced"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Unsupported, format!("transfers with Mercury's handles {lacks}")))
}

/// Extents may share an element, as its fields do, if they leave none of it out. This then sorts them.
fn check_whole(extents: &mut [Extent], element: u64) -> Result<()> {
    let is_whole = |at: u64, len: u64| at.is_multiple_of(element) && len.is_multiple_of(element);
    if extents.iter().all(|extent| is_whole(extent.local, extent.len)) {
        return Ok(());
    }
    extents.sort_unstable_by_key(|extent| extent.local);
    let mut rest = extents.iter().filter(|extent| extent.len > 0).peekable();
    while let Some(&Extent { local: at, mut len, .. }) = rest.next() {
        while let Some(next) = rest.next_if(|next| next.local <= at + len) {
            len = len.max(next.local + next.len - at);
        }
        if !is_whole(at, len) {
            let text =
                format!("{len} bytes at offset {at} are not whole elements of {element} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
    }
    Ok(())
}

/// Two reads into the same bytes would race, and leave a mixture. This sorts the extents.
fn check_disjoint(extents: &mut [Extent]) -> Result<()> {
    extents.sort_unstable_by_key(|extent| extent.local);
    let mut end = 0;
    for &Extent { local, len, .. } in extents.iter().filter(|extent| extent.len > 0) {
        if local < end {
            let text = format!("two ranges overlap at offset {local} of the local buffer");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        end = local + len;
    }
    Ok(())
}
