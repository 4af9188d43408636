//! Cutting a transfer into fragments.

use petasos_na::Result;
use petasos_na::provider::Direct;
use smallvec::smallvec;

use super::borrower::Borrowed;
use super::frames::{ListedRange, MAX_DIRECT, MAX_IN_MESSAGES, MAX_LISTED};
use super::staging::Ranges;
use crate::access::Extent;
use crate::memory::Memory;
use crate::mercury::Descriptor;
use crate::plan::{Facts, Way};

/// In a transfer of more pieces than this, the short ones go in lists even if they have a grant.
const MAX_SHORT_PIECES: usize = 1024;

/// How far a transfer has been cut.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cutter {
    /// It is planned at the first cut, when the link is known.
    way: Option<Way>,
    /// The extent that the next fragment begins in, and how much of that is already cut off.
    extent: usize,
    done: u64,
}

/// One fragment of a transfer.
pub(super) struct Cut {
    pub way: Way,
    pub len: usize,
    pub local: Ranges,
    /// Where it lies in the owner's memory: at this offset, or else in the ranges of `list`.
    pub remote: u64,
    pub list: Vec<ListedRange>,
    /// The advance grant that it uses, if any.
    pub borrowed: Option<Borrowed>,
}

impl Cutter {
    pub fn has_more(&self, extents: &[Extent]) -> bool {
        self.extent < extents.len()
    }

    /// The next fragment, if it can use the advance grant that `find` has for its offset.
    pub fn cut_borrowed(
        &mut self,
        extents: &[Extent],
        facts: Facts,
        memory: &Memory,
        direct: Direct,
        find: impl FnOnce(u64) -> Option<Borrowed>,
    ) -> Option<Cut> {
        let (whole, method) = (extents.get(self.extent)?, facts.with_advance(direct)?);
        let borrowed = find(whole.remote + self.done)?;
        let longest = MAX_DIRECT.min(direct.max_advance) as u64;
        let limit = (whole.len - self.done).min(borrowed.len).min(longest);
        let len = memory.locate(whole.local + self.done, limit as usize)?.1.len();
        let few = extents.len().max(memory.segments()) <= MAX_SHORT_PIECES;
        if len == 0 || len < direct.threshold && !few {
            return None;
        }
        if (self.extent, self.done) == (0, 0) {
            facts.trace(method, "a grant came with the call");
        }
        Some(Cut { borrowed: Some(borrowed), ..self.take(whole, Way::Ask(0), len) })
    }

    /// The next fragment, if there is one, of a handle that holds its grants.
    pub fn cut_described(
        &mut self,
        extents: &[Extent],
        memory: &Memory,
        direct: Direct,
        descriptor: &Descriptor,
    ) -> Option<Cut> {
        self.extent += extents[self.extent..].iter().take_while(|it| it.len == 0).count();
        let whole = extents.get(self.extent)?;
        let (grant, run) = descriptor.find(whole.remote + self.done)?;
        let limit = (whole.len - self.done).min(run).min(direct.max_advance as u64);
        let len = memory.locate(whole.local + self.done, limit as usize)?.1.len();
        let borrowed = Some(Borrowed { number: u16::MAX, grant, len: run });
        Some(Cut { borrowed, ..self.take(whole, Way::Ask(0), len) })
    }

    /// Cuts `len` bytes off the current extent.
    fn take(&mut self, whole: &Extent, way: Way, len: usize) -> Cut {
        let (local, remote) = (smallvec![(whole.local + self.done, len)], whole.remote + self.done);
        self.done += len as u64;
        if self.done == whole.len {
            (self.extent, self.done) = (self.extent + 1, 0);
        }
        Cut { way, len, local, remote, list: Vec::new(), borrowed: None }
    }

    /// The next fragment, if there is one. With `lists`, short extents share a fragment, so that
    /// their number costs no round trips. It fails if an impossible method is forced. A one-sided
    /// fragment ends where `remote_run` says that the owner's memory may break off.
    pub fn cut(
        &mut self,
        extents: &[Extent],
        facts: Facts,
        memory: &Memory,
        direct: Result<Direct, &'static str>,
        lists: bool,
        remote_run: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<Option<Cut>> {
        let way = self.way.map_or_else(|| facts.way(direct), Ok)?;
        self.way = Some(way);
        let Some(whole) = extents.get(self.extent) else { return Ok(None) };
        let (local, left) = (whole.local + self.done, whole.len - self.done);
        let run = if way == Way::Messages { None } else { remote_run(whole.remote + self.done) };
        let limit = usize::try_from(left.min(run.unwrap_or(left))).unwrap_or(usize::MAX);
        let (way, len) = if let (Way::Ask(threshold) | Way::Offer(threshold), Ok(direct)) =
            (way, direct)
            && let Some((_, run)) = memory.locate(local, limit.min(MAX_DIRECT.min(direct.max_len)))
            && run.len() >= threshold.max(1)
        {
            (way, run.len())
        } else if lists
            && self.done == 0
            && let Some(cut) = self.list(extents, way)
        {
            return Ok(Some(cut));
        } else {
            (Way::Messages, limit.min(MAX_IN_MESSAGES))
        };
        Ok(Some(self.take(whole, way, len)))
    }

    /// The next extents as one fragment, if several fit that are too short for the planned `way`.
    fn list(&mut self, extents: &[Extent], way: Way) -> Option<Cut> {
        let short = if let Way::Ask(threshold) | Way::Offer(threshold) = way {
            threshold as u64
        } else {
            u64::MAX
        };
        let (rest, mut len) = (&extents[self.extent..], 0);
        let fitting = rest.iter().take(MAX_LISTED.0).take_while(|extent| {
            let fits = extent.len < short && extent.len <= (MAX_LISTED.1 - len) as u64;
            len += if fits { extent.len as usize } else { 0 };
            fits
        });
        let listed = &rest[..Some(fitting.count()).filter(|count| *count > 1)?];
        self.extent += listed.len();
        let local = listed.iter().map(|it| (it.local, it.len as usize)).collect();
        let list = listed
            .iter()
            .map(|it| ListedRange { offset: it.remote.into(), len: (it.len as u32).into() });
        Some(Cut {
            way: Way::Messages,
            len,
            local,
            remote: 0,
            list: list.collect(),
            borrowed: None,
        })
    }
}
