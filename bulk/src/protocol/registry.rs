//! Registering memory with providers: once for each use, outside the lock, and with no key that a
//! late peer still has.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::{Access, Arena, Prepared, Registrar, Registration, Rma, Span, Time};
use petasos_na::{Result, log};
use slab::Slab;

use super::events::{Endpoints, Path};
use crate::ids::LinkId;

/// How long memory that could not be registered goes in messages, before it is tried again.
const PAUSE: Duration = Duration::from_secs(5);
/// The most registrations that a pool keeps for buffers that are not exposed now.
const MAX_KEPT: usize = 4096;
const READ: u8 = Access::RemoteRead as u8;

/// An endpoint, an address, a length and an access.
type Use = (usize, usize, usize, u8);

#[derive(Clone, Copy)]
enum Entry {
    Made(Registration),
    /// A [`Job`] is making it.
    Awaited,
    /// It may be tried at this time.
    Missing(Time),
}

/// Those of one region or one pool.
#[derive(Default)]
pub(super) struct Registrations(BTreeMap<Use, Entry>);

/// A grant that was taken back, and that a peer may still try to use.
#[derive(Debug)]
#[must_use]
pub(super) struct DeadKey(usize);

/// What comes of asking for a registration.
pub(super) enum Lookup {
    Made(Registration),
    /// The memory goes in messages.
    None,
    /// The link gets another turn once it is known. The job, if any, has yet to be run.
    Awaited(Option<Box<Job>>),
}

/// The slow part of one registration.
pub(super) struct Job {
    registrar: Arc<dyn Registrar>,
    endpoint: usize,
    span: Span,
    access: Access,
    began: Time,
    prepared: Option<Result<Prepared>>,
}

impl Job {
    /// # Safety
    ///
    /// Its memory is pinned, from when it was looked up until this job is dropped.
    pub unsafe fn run(&mut self) {
        // SAFETY: the promise made to `Registry::look_up`, and the caller's.
        self.prepared = Some(unsafe { self.registrar.prepare(self.span, self.access) });
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("span", &self.span).finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(super) struct Registry {
    /// The pools, by address. Memory is found to be in one whatever type owns it.
    arenas: BTreeMap<usize, (Arc<Arena>, Registrations)>,
    /// The endpoint of each, and the addresses that its region had registered.
    dead_keys: Slab<(usize, Range<usize>)>,
    /// The links that wait for a job.
    waiting: BTreeSet<LinkId>,
    made: u64,
}

fn name(endpoint: usize, span: Span, access: Access) -> Use {
    (endpoint, span.as_ptr().addr(), span.len(), access as u8)
}

/// The pool that holds the byte at `address`.
fn pool_at(
    arenas: &mut BTreeMap<usize, (Arc<Arena>, Registrations)>,
    address: usize,
) -> Option<(Span, &mut Registrations)> {
    let (start, (arena, known)) = arenas.range_mut(..=address).next_back()?;
    (address - start < arena.span().len()).then(|| (arena.span(), known))
}

impl Registry {
    /// How many registrations have been made.
    pub fn made(&self) -> u64 {
        self.made
    }

    pub fn add_arena(&mut self, arena: Arc<Arena>) {
        self.arenas.insert(arena.span().as_ptr().addr(), (arena, Registrations::default()));
    }

    /// Forgets a pool that has no buffer left.
    pub fn remove_arena(&mut self, arena: &Arena, endpoints: &mut impl Endpoints) {
        if let Some((_, registrations)) = self.arenas.remove(&arena.span().as_ptr().addr()) {
            deregister(registrations.0, endpoints);
            (0..endpoints.count())
                .for_each(|it| endpoints.rma(it).into_iter().for_each(|rma| rma.forget(arena)));
        }
    }

    pub fn arena_of(&self, span: Span) -> Option<&Arc<Arena>> {
        let (_, (arena, _)) = self.arenas.range(..=span.as_ptr().addr()).next_back()?;
        arena.span().offset_of(span).map(|_| arena)
    }

    /// Notes that a grant ends without its borrower's word. No other memory may get its key.
    pub fn add_dead_key(&mut self, endpoint: usize, own: &Registrations) -> DeadKey {
        let all = own.0.keys().map(|&(_, address, len, _)| address..address + len);
        let hull = all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        DeadKey(self.dead_keys.insert((endpoint, hull.unwrap_or(0..usize::MAX))))
    }

    /// Notes that the borrower has let go after all, or that its link has ended.
    pub fn forget_dead_key(&mut self, DeadKey(key): DeadKey) {
        self.dead_keys.remove(key);
    }

    /// The registration that covers `segment` of the region that has `own`, made on first use.
    ///
    /// As the local side, pool memory uses the pool's one registration. What is lent is always
    /// registered by itself, because ending that registration is what shuts the peer out.
    ///
    /// # Safety
    ///
    /// The region keeps `segment` valid for `access` until `own` is given to [`end`](Self::end).
    pub unsafe fn look_up(
        &mut self,
        own: &mut Registrations,
        (path, rma): (&Path, &mut dyn Rma),
        (segment, access): (Span, Access),
        now: Time,
    ) -> Lookup {
        let (endpoint, local) = (path.endpoint, !access.is_remote());
        let (known, span, access, pool) = match pool_at(&mut self.arenas, segment.as_ptr().addr()) {
            Some((all, known)) if local && all.offset_of(segment).is_some() => {
                (known, all, Access::LocalWrite, None)
            }
            pool => (own, segment, access, pool),
        };
        let name = name(endpoint, span, access);
        let kept =
            || pool.and_then(|it| it.1.0.remove(&name)).unwrap_or(Entry::Missing(Time::ZERO));
        let (entry, mut job) = (known.0.entry(name).or_insert_with(kept), None);
        // The device could give this memory a key that a late peer is about to use.
        let is_at_risk = |(_, (at, dead)): (_, &(usize, Range<usize>))| {
            let overlaps = dead.start < name.1 + name.2 && name.1 < dead.end;
            *at == endpoint && (overlaps || !rma.checks_addresses())
        };
        let barred = || !local && rma.reuses_keys() && self.dead_keys.iter().any(is_at_risk);
        if matches!(*entry, Entry::Missing(retry) if retry <= now) && !barred() {
            *entry = match rma.registrar() {
                Some(registrar) => {
                    let (began, prepared) = (now, None);
                    job =
                        Some(Box::new(Job { registrar, endpoint, span, access, began, prepared }));
                    Entry::Awaited
                }
                // SAFETY: the caller's promise. An arena is writable, and deregisters before it goes.
                None => note(unsafe { rma.register(span, access) }, now, &mut self.made),
            };
        }
        match *entry {
            Entry::Made(registration) => Lookup::Made(registration),
            Entry::Missing(_) => Lookup::None,
            Entry::Awaited => {
                self.waiting.insert(path.link);
                Lookup::Awaited(job)
            }
        }
    }

    /// Takes in what a job has made for the region that has `own`, and returns the links that waited.
    pub fn finish(
        &mut self,
        own: &mut Registrations,
        Job { endpoint, span, access, began, prepared, .. }: Job,
        endpoints: &mut impl Endpoints,
    ) -> BTreeSet<LinkId> {
        let name = name(endpoint, span, access);
        let pool = pool_at(&mut self.arenas, name.1).filter(|it| it.1.0.contains_key(&name));
        let known = pool.filter(|_| !access.is_remote()).map_or(own, |it| it.1);
        let entry = endpoints.rma(endpoint).zip(prepared).map(|(rma, prepared)| {
            // SAFETY: this endpoint's registrar made it, for memory that `known` answers for.
            note(prepared.and_then(|it| unsafe { rma.adopt(it) }), began, &mut self.made)
        });
        known.0.insert(name, entry.unwrap_or(Entry::Missing(began + PAUSE)));
        std::mem::take(&mut self.waiting)
    }

    /// Ends a region's registrations, and returns whether every peer is shut out.
    ///
    /// If each peer has `returned` its grants, a pool's buffer keeps the one by which it was read for
    /// its next exposure, in place of any that it had with another length.
    pub fn end(
        &mut self,
        Registrations(mut ending): Registrations,
        returned: bool,
        endpoints: &mut impl Endpoints,
    ) -> bool {
        ending.retain(|&name @ (endpoint, address, _, access), entry| {
            let keeps = returned && access == READ && matches!(entry, Entry::Made(_));
            let pool = pool_at(&mut self.arenas, address).map(|it| &mut it.1.0);
            let Some(kept) = pool.filter(|kept| keeps && kept.len() < MAX_KEPT) else {
                return true;
            };
            let same_buffer = (endpoint, address, 0, 0)..(endpoint, address + 1, 0, 0);
            deregister(kept.extract_if(same_buffer, |name, _| name.3 == READ), endpoints);
            kept.insert(name, *entry);
            false
        });
        deregister(ending, endpoints)
    }
}

fn note(outcome: Result<Registration>, now: Time, made: &mut u64) -> Entry {
    *made += u64::from(outcome.is_ok());
    outcome.map(Entry::Made).unwrap_or_else(|error| {
        log!(warn, %error, "memory could not be registered, and goes in messages");
        Entry::Missing(now + PAUSE)
    })
}

/// Returns whether every peer is shut out.
fn deregister(all: impl IntoIterator<Item = (Use, Entry)>, endpoints: &mut impl Endpoints) -> bool {
    let mut is_fenced = true;
    for ((endpoint, ..), entry) in all {
        if let (Some(rma), Entry::Made(registration)) = (endpoints.rma(endpoint), entry) {
            // SAFETY: this endpoint made it, and nothing pins its memory any more.
            if let Err(error) = unsafe { rma.revoke(registration) } {
                log!(warn, %error, "memory is quarantined, since peers may still reach it");
                is_fenced = false;
            }
        }
    }
    is_fenced
}
