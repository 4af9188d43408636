//! Memory that is lent to one of Mercury's peers, which holds the fabric's own keys to it.
//!
//! Such a peer never says that it has let go, and nothing can make it. So its answer is taken as its
//! word: memory is kept while a call that carried it is unanswered. A peer may also use a handle in
//! a later call, so while it has any that was given up, all that it was lent is kept.

use std::collections::BTreeSet;
use std::task::Poll;

use petasos_na::provider::{Access, Rma, Span, Time};
use petasos_na::{Error, ErrorKind, Payload, Result};

use super::events::Path;
use super::parcel;
use super::regions::{Pin, RegionId};
use super::resources::Resources;
use crate::key::Permission;
use crate::mercury::{self, READ, Run, Wanted};

/// The most runs that one handle may have. Each is registered by itself.
const MAX_RUNS: usize = 1024;

/// What lending needs of the link, and of the engine.
#[expect(missing_debug_implementations)]
pub struct Terms<'a> {
    /// The link's provider.
    pub rma: &'a mut dyn Rma,
    /// The time.
    pub now: Time,
    /// The engine's memory.
    pub bulk: &'a mut Resources,
}

/// Keeps memory from being given back or freed.
#[derive(Debug)]
#[must_use]
pub struct Loan(Pin);

impl Loan {
    /// Ends it, since the peer is done with the memory or has never heard of it.
    pub fn end(self, bulk: &mut Resources) {
        bulk.regions.unpin(self.0);
    }

    /// Ends it with no proof of that. The memory is quarantined for good.
    pub fn write_off(self, bulk: &mut Resources) {
        bulk.regions.strand(&self.0);
        self.end(bulk);
    }
}

/// All that one link has lent.
#[derive(Debug, Default)]
pub struct Loans {
    /// `None` until the link is up.
    path: Option<Path>,
    /// The exposures, some of which have ended since; and how many there were when that was checked.
    lent: BTreeSet<RegionId>,
    checked: usize,
    /// How many calls have been given up and not answered, and what is kept for them.
    given_up: usize,
    kept: Vec<Loan>,
}

fn refused(reason: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("memory cannot be lent to Mercury: {reason}"))
}

impl Loans {
    /// Says that the link is up.
    pub fn establish(&mut self, path: Path) {
        self.path = Some(path);
    }

    /// Lends what is `wanted`, and returns its descriptor. That is bound to `owner` if one is given,
    /// and has a copy of read-only data if it still fits into `room` then.
    pub fn lend(
        &mut self,
        wanted: Wanted,
        (owner, room): (Option<&[u8]>, usize),
        terms: &mut Terms<'_>,
    ) -> Result<(Vec<u8>, Loan)> {
        let (offset, len, permission) =
            (wanted.offset.get(), wanted.len.get(), wanted.permission());
        let range = offset..offset.saturating_add(len);
        let authorized = terms.bulk.regions.authorize(wanted.key, range, permission);
        let (region, _) =
            authorized.map_err(|it| it.context("a handle is not this engine's own"))?;
        let runs = self.register(region, (offset, len), permission, terms)?;
        let loan = Loan(terms.bulk.regions.pin_for_strangers(region));
        let (mut bytes, memory) = (
            mercury::write(&runs, wanted.access, owner, false),
            terms.bulk.regions.memory(&loan.0),
        );
        if !memory.is_writable() && (1..=room.saturating_sub(bytes.len()) as u64).contains(&len) {
            bytes = mercury::write(&runs, READ, owner, true);
            memory.visit(offset, len as usize, |data| bytes.extend_from_slice(data));
        }
        if self.lent.insert(region) && self.lent.len() > 2 * self.checked {
            self.lent.retain(|region| terms.bulk.regions.is_exposed(*region));
            self.checked = self.lent.len();
        }
        Ok((bytes, loan))
    }

    /// The same for the bytes of a long message, which are freed when the loan ends.
    pub fn lend_message(&self, bytes: Payload, terms: &mut Terms<'_>) -> Result<(Vec<u8>, Loan)> {
        let len = bytes.len() as u64;
        let region = terms.bulk.regions.add(parcel::memory_of(bytes));
        let lent = self.register(region, (0, len), Permission::Read, terms).map(|runs| {
            (mercury::write(&runs, READ, None, false), Loan(terms.bulk.regions.pin(region, None)))
        });
        terms.bulk.regions.give_up_when_unpinned(region);
        lent
    }

    /// Registers exactly these bytes, so that the keys open nothing else.
    fn register(
        &self,
        region: RegionId,
        (start, len): (u64, u64),
        permission: Permission,
        Terms { rma, now, bulk }: &mut Terms<'_>,
    ) -> Result<Vec<Run>> {
        let path = self.path.as_ref().ok_or_else(|| refused("the link is not up"))?;
        let memory = bulk.regions.get(region).ok_or_else(super::regions::revoked)?;
        if memory.is_borrowed() {
            return Err(refused(
                "it is borrowed, and a peer could keep it for ever; expose a buffer",
            ));
        } else if bulk.is_quarantine_full() {
            return Err(refused("more than limits.max_quarantine is quarantined"));
        }
        let (mut spans, mut offset) = (Vec::<(u64, Span)>::new(), 0);
        while offset < len {
            let found = memory.locate(start + offset, usize::try_from(len - offset).unwrap_or(!0));
            let (_, span) = found.ok_or_else(|| refused("it is in a file or on a device"))?;
            if spans.len() == MAX_RUNS {
                return Err(refused(&format!("it is in more than {MAX_RUNS} pieces")));
            }
            spans.push((offset, span));
            offset += span.len() as u64;
        }
        let access = match permission {
            Permission::Read => Access::RemoteRead,
            Permission::Write => Access::RemoteWrite,
            _ => Access::RemoteReadWrite,
        };
        let run = |(offset, span): (u64, Span)| {
            let place = (region, start + offset, Some(span.len()));
            let Poll::Ready(it) = bulk.regions.registration(place, access, (path, *rma), *now)
            else {
                return None;
            };
            // SAFETY: the registration is of this span, and lasts until its region is released. The
            // module's rules say how long that is put off.
            let grant = unsafe { rma.lend(path.conn, it?, span, None) }?;
            Some(Run { offset, len: span.len() as u64, grant })
        };
        let runs = spans.into_iter().map(run).collect::<Option<_>>();
        runs.ok_or_else(|| refused("it could not be registered; see the log, and \"ulimit -l\""))
    }

    /// Notes that a call has been given up, and is unanswered.
    pub fn on_given_up(&mut self, bulk: &mut Resources) {
        self.given_up += 1;
        for region in std::mem::take(&mut self.lent) {
            if bulk.regions.is_exposed(region) {
                self.kept.push(Loan(bulk.regions.pin(region, None)));
            }
        }
    }

    /// Notes that such a call has been answered after all.
    pub fn on_late_answer(&mut self, bulk: &mut Resources) {
        self.given_up -= 1;
        if self.given_up == 0 {
            for loan in std::mem::take(&mut self.kept) {
                self.lent.insert(loan.0.region());
                loan.end(bulk);
            }
        }
    }

    /// Ends them, after each call that was unanswered when the link ended has been given up.
    pub fn close(&mut self, bulk: &mut Resources) {
        std::mem::take(self).kept.into_iter().for_each(|loan| loan.write_off(bulk));
    }
}
