//! The table of memory in the engine's care: who may reach it, and when it may be given back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::{Access, Arena, ConnId, Grant, Registration, Rma, Span, Time};
use petasos_na::table::{Id, Table, id};
use petasos_na::{Error, ErrorKind, Result, log};
use slab::Slab;

use super::events::{Endpoints, Event, FragmentId};
use crate::ids::OperationId;
use crate::key::Key;
use crate::memory::Memory;

/// How long memory that could not be registered goes in messages, before it is tried again.
const REGISTRATION_PAUSE: Duration = Duration::from_secs(5);

id! {
    /// Names memory in the engine's care.
    pub RegionId
}

/// What peers may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Pull from it.
    Read,
    /// Push into it.
    Write,
    /// Apply atomics to its words.
    Atomic,
}

/// Keeps a region in the table until it is given to [`Regions::unpin`].
#[derive(Debug)]
#[must_use]
pub(super) struct Pin {
    region: RegionId,
    index: usize,
}

struct Region {
    memory: Box<Memory>,
    life: Life,
    /// What may touch it: each a fragment that can be interrupted, or else something that cannot.
    pins: Slab<Option<FragmentId>>,
    /// Whether it was lent over a link that ended with no proof that the grant did.
    stranded: bool,
    registrations: Registrations,
}

impl Region {
    /// A peer may yet reach it, so it must never be reused, not even after the engine is gone.
    fn strand(&mut self) {
        self.stranded = true;
        self.memory.leak();
    }
}

#[derive(Clone, Copy)]
enum Life {
    /// The local side of a transfer.
    Private,
    Exposed(Key, Permission),
    /// Its user has asked for it back, by this operation, or has given it up.
    Retired(Option<OperationId>),
}

/// By endpoint, address and access: what is registered, or else when to try again.
type Registrations = BTreeMap<(usize, usize, usize, u8), Result<Registration, Time>>;

/// What comes next. A provider is busy while it reports, so steps that need one wait here too.
enum Due {
    Recall(usize, ConnId, Grant),
    Release(RegionId),
    Tell(Event),
}

#[derive(Default)]
pub(super) struct Regions {
    table: Table<RegionId, Region>,
    /// The pools, by address. Memory is found to be in one whatever type owns it.
    arenas: BTreeMap<usize, (Arc<Arena>, Registrations)>,
    due: VecDeque<Due>,
    quarantined: u64,
}

pub(super) fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the owner has reclaimed the memory, or never exposed it")
}

const PINNED: &str = "a pin keeps its region";

impl Regions {
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The host memory of the retired regions.
    pub fn quarantined(&self) -> u64 {
        self.quarantined
    }

    pub fn add(&mut self, memory: Box<Memory>) -> RegionId {
        let (pins, registrations) = Default::default();
        self.table.insert(Region {
            memory,
            life: Life::Private,
            pins,
            stranded: false,
            registrations,
        })
    }

    pub fn expose(
        &mut self,
        memory: Box<Memory>,
        to: Permission,
        secret: [u8; 16],
    ) -> (RegionId, Key) {
        let (len, id) = (memory.size().into(), self.add(memory));
        let key = Key { region: id.slot().into(), start: 0.into(), len, secret };
        self.table.get_mut(id).into_iter().for_each(|it| it.life = Life::Exposed(key, to));
        (id, key)
    }

    pub fn get(&self, id: RegionId) -> Option<&Memory> {
        self.table.get(id).map(|region| &*region.memory)
    }

    /// The owner's check of a peer's key, range and permission.
    pub fn authorize(
        &mut self,
        key: Key,
        range: Range<u64>,
        wanted: Permission,
    ) -> Result<(RegionId, &Memory)> {
        let (id, region) = self.table.occupant_mut(key.region.get()).ok_or_else(revoked)?;
        let Life::Exposed(whole, permission) = region.life else { return Err(revoked()) };
        if !key.comes_from(whole) {
            return Err(revoked());
        }
        if wanted != permission {
            let text = format!("the memory is exposed for {permission:?}, not for {wanted:?}");
            return Err(Error::new(ErrorKind::PermissionDenied, text.to_lowercase()));
        }
        // No exposure reaches the last offset, which is where a range that overflows ends.
        let end = key.start.get().saturating_add(key.len.get()).min(whole.len.get());
        if range.start < key.start.get() || range.end > end.min(u64::MAX - 1) {
            let (len, offset) = (range.end - range.start, range.start);
            let text = format!("{len} bytes at offset {offset} lie outside what was exposed");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        Ok((id, &region.memory))
    }

    /// Pins a region that has not been released.
    pub fn pin(&mut self, region: RegionId, holder: Option<FragmentId>) -> Pin {
        Pin { region, index: self.table.get_mut(region).expect(PINNED).pins.insert(holder) }
    }

    /// Another pin on the same region, for something that cannot be interrupted.
    pub fn share(&mut self, pin: &Pin) -> Pin {
        self.pin(pin.region, None)
    }

    pub fn unpin(&mut self, pin: Pin) {
        let region = self.table.get_mut(pin.region).expect(PINNED);
        region.pins.remove(pin.index);
        if region.pins.is_empty() && matches!(region.life, Life::Retired(_)) {
            self.due.push_back(Due::Release(pin.region));
        }
    }

    pub fn memory(&self, pin: &Pin) -> &Memory {
        self.get(pin.region).expect(PINNED)
    }

    pub fn memory_mut(&mut self, pin: &Pin) -> &mut Memory {
        &mut self.table.get_mut(pin.region).expect(PINNED).memory
    }

    pub fn is_retired(&self, pin: &Pin) -> bool {
        matches!(self.table.get(pin.region).expect(PINNED).life, Life::Retired(_))
    }

    pub fn strand(&mut self, pin: &Pin) {
        self.table.get_mut(pin.region).expect(PINNED).strand();
    }

    /// Shuts peers out of a region, stops what touches it, and then gives its memory to `heir`.
    pub fn retire(&mut self, id: RegionId, heir: Option<OperationId>) {
        let region = self.table.get_mut(id).filter(|it| !matches!(it.life, Life::Retired(_)));
        let Some(region) = region else { return };
        region.life = Life::Retired(heir);
        self.quarantined += region.memory.host_len();
        if region.pins.is_empty() {
            self.due.push_back(Due::Release(id));
        }
        let fragments = region.pins.iter().filter_map(|(_, holder)| *holder);
        self.due.extend(fragments.map(|fragment| Due::Tell(Event::Interrupt(fragment))));
    }

    /// Ends a grant, before any memory that is unpinned after this is released.
    pub fn recall(&mut self, endpoint: usize, conn: ConnId, grant: Grant) {
        self.due.push_back(Due::Recall(endpoint, conn, grant));
    }

    pub fn tell(&mut self, event: Event) {
        self.due.push_back(Due::Tell(event));
    }

    #[inline]
    pub fn events_due(&self) -> usize {
        self.due.len()
    }

    pub fn next_event(&mut self, endpoints: &mut impl Endpoints) -> Option<Event> {
        loop {
            match self.due.pop_front()? {
                Due::Tell(event) => return Some(event),
                Due::Release(id) => return self.release(id, endpoints),
                Due::Recall(endpoint, conn, grant) => {
                    endpoints.rma(endpoint).into_iter().for_each(|rma| rma.recall(conn, grant));
                }
            }
        }
    }

    fn release(&mut self, id: RegionId, endpoints: &mut impl Endpoints) -> Option<Event> {
        let Some(region @ &mut Region { life: Life::Retired(heir), .. }) = self.table.get_mut(id)
        else {
            unreachable!("a region is released once, after it is retired")
        };
        if !region.stranded && !deregister(std::mem::take(&mut region.registrations), endpoints) {
            region.strand();
        }
        if region.stranded {
            return Some(Event::Stranded(heir));
        }
        let region = self.table.remove(id)?;
        self.quarantined -= region.memory.host_len();
        Some(Event::Released(heir, region.memory))
    }

    pub fn add_arena(&mut self, arena: Arc<Arena>) {
        self.arenas.insert(arena.span().as_ptr().addr(), (arena, Registrations::new()));
    }

    /// Forgets a pool that has no buffer left.
    pub fn remove_arena(&mut self, arena: &Arena, endpoints: &mut impl Endpoints) {
        if let Some((_, registrations)) = self.arenas.remove(&arena.span().as_ptr().addr()) {
            deregister(registrations, endpoints);
            (0..endpoints.count())
                .for_each(|it| endpoints.rma(it).into_iter().for_each(|rma| rma.forget(arena)));
        }
    }

    pub fn arena_of(&self, span: Span) -> Option<&Arc<Arena>> {
        let (_, (arena, _)) = self.arenas.range(..=span.as_ptr().addr()).next_back()?;
        arena.span().offset_of(span).map(|_| arena)
    }

    /// The registration that covers `segment` of a region, made on first use.
    ///
    /// As the local side, pool memory uses the pool's one registration. What is lent is always
    /// registered by itself, because ending that registration is what shuts the peer out.
    ///
    /// # Safety
    ///
    /// `segment` is of the pinned region, which is writable if `access` writes.
    pub unsafe fn registration(
        &mut self,
        pin: &Pin,
        (endpoint, rma): (usize, &mut dyn Rma),
        (segment, access): (Span, Access),
        now: Time,
    ) -> Option<Registration> {
        let local = matches!(access, Access::LocalRead | Access::LocalWrite);
        let (known, span, access) =
            match self.arena_of(segment).filter(|_| local).map(|it| it.span()) {
                Some(all) => {
                    (&mut self.arenas.get_mut(&all.as_ptr().addr())?.1, all, Access::LocalWrite)
                }
                None => (&mut self.table.get_mut(pin.region)?.registrations, segment, access),
            };
        let key = (endpoint, span.as_ptr().addr(), span.len(), access as u8);
        let outcome = known.entry(key).or_insert(Err(Time::ZERO));
        if outcome.is_err_and(|retry| retry <= now) {
            // SAFETY: the region or arena keeps the span valid, and deregisters it before letting
            // go. An arena is writable, and the caller promises as much of a region.
            *outcome = unsafe { rma.register(span, access) }.map_err(|error| {
                log!(warn, %error, "memory could not be registered, and goes in messages");
                now + REGISTRATION_PAUSE
            });
        }
        outcome.ok()
    }
}

/// Returns whether every peer is shut out.
fn deregister(registrations: Registrations, endpoints: &mut impl Endpoints) -> bool {
    let mut is_fenced = true;
    for ((endpoint, ..), registration) in registrations {
        if let (Some(rma), Ok(registration)) = (endpoints.rma(endpoint), registration) {
            // SAFETY: this endpoint made it, and nothing pins its memory any more.
            if let Err(error) = unsafe { rma.revoke(registration) } {
                log!(warn, %error, "memory is quarantined, since peers may still reach it");
                is_fenced = false;
            }
        }
    }
    is_fenced
}
