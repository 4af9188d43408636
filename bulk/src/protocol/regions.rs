//! The table of memory in the engine's care: who may reach it, and when it may be given back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Poll;

use petasos_na::provider::{Access, ConnId, Grant, Registration, Rma, Time};
use petasos_na::table::{Id, Table, id};
use petasos_na::{Error, ErrorKind, Result};
use slab::Slab;

use super::directory::{Directory, Lease};
use super::events::{Endpoints, Event, FragmentId, Path};
use super::registry::{DeadKey, Job, Lookup, Registrations, Registry};
use crate::ids::{LinkId, OperationId};
use crate::key::{Key, Permission};
use crate::memory::Memory;

id! {
    /// Names memory in the engine's care.
    pub RegionId
}

/// Keeps a region in the table until it is given to [`Regions::unpin`].
#[derive(Debug)]
#[must_use]
pub(super) struct Pin {
    region: RegionId,
    index: usize,
}

impl Pin {
    pub fn region(&self) -> RegionId {
        self.region
    }
}

struct Region {
    memory: Box<Memory>,
    life: Life,
    /// What may touch it: each a fragment that can be interrupted, or else something that cannot.
    pins: Slab<Option<FragmentId>>,
    /// Whether it was lent over a link that ended with no proof that the grant did.
    stranded: bool,
    /// Whether a grant of it ended without its borrower's word, so that its keys must die with it.
    recalled: bool,
    registrations: Registrations,
}

impl Region {
    fn new(memory: Box<Memory>, life: Life) -> Self {
        let (pins, registrations) = Default::default();
        Self { memory, life, pins, stranded: false, recalled: false, registrations }
    }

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
    /// A message that lasts as long as its pins.
    Lent,
    /// Its user has asked for it back, by this operation, or has given it up.
    Retired(Option<OperationId>),
}

/// A registration to make outside the lock. It then goes to
/// [`registered`](super::Resources::registered), and its memory is pinned until then.
#[derive(Debug)]
#[must_use]
pub struct RegistrationJob {
    // Dropped first, as what it has prepared must not outlast the memory.
    job: Box<Job>,
    _memory: Box<Memory>,
    pin: Pin,
}

impl RegistrationJob {
    /// Does the work, which may take long.
    pub fn run(&mut self) {
        // SAFETY: this keeps the memory from being freed, or given back.
        unsafe { self.job.run() }
    }
}

/// What comes next. A provider is busy while it reports, so steps that need one wait here too.
enum Due {
    Recall(usize, ConnId, Grant),
    Release(RegionId),
    Tell(Event),
}

#[derive(Default)]
pub(super) struct Regions {
    table: Table<RegionId, Region>,
    pub registry: Registry,
    due: VecDeque<Due>,
    quarantined: u64,
    /// In an engine with several cores.
    directory: Option<Directory>,
    /// The mirrors of other cores' regions: by the number in their keys, and once they are retired.
    mirrors: BTreeMap<u32, RegionId>,
    leases: BTreeMap<RegionId, Lease>,
    /// How many mirrors there are in all, and their part of `quarantined`.
    mirrored: (u64, u64),
}

pub(super) fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the owner has reclaimed the memory, or never exposed it")
}

const PINNED: &str = "a pin keeps its region";

impl Regions {
    /// The number of regions and their quarantined bytes. Mirrors are counted at their homes.
    pub fn own(&self) -> (u64, u64) {
        (self.table.len() as u64 - self.mirrored.0, self.quarantined - self.mirrored.1)
    }

    pub fn join(&mut self, directory: Directory) {
        self.directory = Some(directory);
    }

    /// The host memory of the retired regions.
    pub fn quarantined(&self) -> u64 {
        self.quarantined
    }

    pub fn add(&mut self, memory: Box<Memory>) -> RegionId {
        self.table.insert(Region::new(memory, Life::Private))
    }

    pub fn expose(
        &mut self,
        memory: Box<Memory>,
        to: Permission,
        secret: [u8; 16],
    ) -> (RegionId, Key) {
        let (len, id) = (memory.size().into(), self.add(memory));
        let number = self.directory.as_ref().map_or(id.slot(), |it| it.number(id.slot()));
        let key = Key { region: number.into(), start: 0.into(), len, secret };
        if let Some(region) = self.table.get_mut(id) {
            region.life = Life::Exposed(key, to);
            self.directory.iter().for_each(|it| it.publish(key, to, &region.memory));
        }
        (id, key)
    }

    /// The slot of the region that `key` claims to open. Another core's gets a mirror here.
    fn find(&mut self, key: Key) -> Option<u32> {
        let number = key.region.get();
        let Some(directory) = &self.directory else { return Some(number) };
        let known = directory.slot(number).or_else(|| Some(self.mirrors.get(&number)?.slot()));
        known.or_else(|| {
            let mirror = directory.mirror(key, |memory, whole, to| {
                self.table.insert(Region::new(memory, Life::Exposed(whole, to)))
            })?;
            self.mirrors.insert(number, mirror);
            self.mirrored.0 += 1;
            Some(mirror.slot())
        })
    }

    pub fn retire_mirror(&mut self, lease: Lease) {
        let id = lease.mirror;
        if let Some(Region { life: Life::Exposed(key, _), memory, .. }) = self.table.get(id) {
            self.mirrors.remove(&key.region.get());
            self.mirrored.1 += memory.host_len();
        }
        self.leases.insert(id, lease);
        self.retire(id, None);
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
        let slot = self.find(key).ok_or_else(revoked)?;
        let (id, region) = self.table.occupant_mut(slot).ok_or_else(revoked)?;
        let Life::Exposed(whole, permission) = region.life else { return Err(revoked()) };
        if !key.comes_from(whole) {
            return Err(revoked());
        }
        if !permission.allows(wanted) {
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

    /// Pins a region for a peer that may keep its keys, which must therefore die with it.
    pub fn pin_for_strangers(&mut self, region: RegionId) -> Pin {
        self.table.get_mut(region).expect(PINNED).recalled = true;
        self.pin(region, None)
    }

    /// Has a private region retired as soon as it has no pin.
    pub fn give_up_when_unpinned(&mut self, id: RegionId) {
        match self.table.get_mut(id) {
            Some(region) if !region.pins.is_empty() => region.life = Life::Lent,
            _ => self.retire(id, None),
        }
    }

    pub fn is_exposed(&self, id: RegionId) -> bool {
        self.table.get(id).is_some_and(|region| matches!(region.life, Life::Exposed(..)))
    }

    /// Another pin on the same region, for something that cannot be interrupted.
    pub fn share(&mut self, pin: &Pin) -> Pin {
        self.pin(pin.region, None)
    }

    pub fn unpin(&mut self, pin: Pin) {
        let region = self.table.get_mut(pin.region).expect(PINNED);
        region.pins.remove(pin.index);
        match region.life {
            _ if !region.pins.is_empty() => {}
            Life::Retired(_) => self.due.push_back(Due::Release(pin.region)),
            Life::Lent => self.retire(pin.region, None),
            Life::Private | Life::Exposed(..) => {}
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
        if let (Life::Exposed(key, _), Some(directory)) = (region.life, &self.directory)
            && directory.slot(key.region.get()).is_some()
        {
            for (core, mirror) in directory.withdraw(key) {
                let pin = Pin { region: id, index: region.pins.insert(None) };
                let lease = Lease { home: directory.core(), pin, mirror, stranded: false };
                self.due.push_back(Due::Tell(Event::Mirrored(core, lease)));
            }
        }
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

    /// Notes that a grant ends without its borrower's word, until the registry forgets that key.
    pub fn kill_key(&mut self, pin: &Pin, endpoint: usize) -> DeadKey {
        let region = self.table.get_mut(pin.region).expect(PINNED);
        region.recalled = true;
        self.registry.add_dead_key(endpoint, &region.registrations)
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
        if !region.stranded
            && !self.registry.end(
                std::mem::take(&mut region.registrations),
                !region.recalled,
                endpoints,
            )
        {
            region.strand();
        }
        let stranded = region.stranded;
        let lease = self.leases.remove(&id).map(|lease| Lease { stranded, ..lease });
        if stranded {
            return Some(lease.map_or(Event::Stranded(heir), |it| Event::MirrorEnded(it, None)));
        }
        let region = self.table.remove(id)?;
        let len = region.memory.host_len();
        self.quarantined -= len;
        let Some(lease) = lease else { return Some(Event::Released(heir, region.memory)) };
        self.mirrored = (self.mirrored.0 - 1, self.mirrored.1 - len);
        Some(Event::MirrorEnded(lease, Some(region.memory)))
    }

    /// The registration that covers the segment at `offset` of a region, or only `len` bytes of that,
    /// if it can have one. If that is pending, the link gets another turn once it is known.
    pub fn registration(
        &mut self,
        (id, offset, len): (RegionId, u64, Option<usize>),
        access: Access,
        (path, rma): (&Path, &mut dyn Rma),
        now: Time,
    ) -> Poll<Option<Registration>> {
        let writes = !matches!(access, Access::LocalRead | Access::RemoteRead);
        let region = self.table.get_mut(id).filter(|it| !writes || it.memory.is_writable());
        let found = region.and_then(|it| Some((it.memory.locate(offset, len.unwrap_or(0))?, it)));
        let Some(((whole, part), region)) = found else { return Poll::Ready(None) };
        let segment = if len.is_some() { part } else { whole };
        let own = &mut region.registrations;
        // SAFETY: the segment is the region's, writable if need be, and `release` ends `own` first.
        match unsafe { self.registry.look_up(own, (path, rma), (segment, access), now) } {
            Lookup::Made(registration) => Poll::Ready(Some(registration)),
            Lookup::None => Poll::Ready(None),
            Lookup::Awaited(None) => Poll::Pending,
            Lookup::Awaited(Some(job)) => {
                // SAFETY: nothing goes through this view. It only keeps the bytes alive.
                let _memory = unsafe { region.memory.mirror() };
                let pin = self.pin(id, None);
                self.tell(Event::Register(RegistrationJob { job, _memory, pin }));
                Poll::Pending
            }
        }
    }

    /// Takes in a job that has run, and returns the links that waited for one.
    pub fn registered(
        &mut self,
        RegistrationJob { job, _memory, pin }: RegistrationJob,
        endpoints: &mut impl Endpoints,
    ) -> BTreeSet<LinkId> {
        let own = &mut self.table.get_mut(pin.region).expect(PINNED).registrations;
        let links = self.registry.finish(own, *job, endpoints);
        self.unpin(pin);
        links
    }
}
