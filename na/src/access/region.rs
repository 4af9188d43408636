//! The table of memory in the engine's care: who may reach it, and when it may be given back.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::frame::{Key, Place};
use crate::memory::{Arena, Memory, Span};
use crate::provider::{Access, OpId, Registration};
use crate::state::{Chore, Outcome, State, TicketId};
use crate::table::{Id, Table, id};
use crate::time::Time;

/// How long memory that could not be registered goes in messages, before it is tried again.
const REGISTRATION_PAUSE: Duration = Duration::from_secs(5);

id!(pub(crate) RegionId);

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

pub(crate) struct Region {
    pub memory: Box<Memory>,
    /// The key to all of it, while it is exposed.
    exposure: Option<(Key, Permission)>,
    /// The pieces that may touch it.
    pub pins: SmallVec<[OpId; 2]>,
    /// Whether it was on loan over a link that ended with no proof that the loan did.
    pub stranded: bool,
    /// Once its user has asked for it back or given it up: who gets it.
    retired: Option<Option<TicketId>>,
    registrations: Registrations,
}

/// What has been registered; and what could not be, with the time to try again.
type Registrations = Vec<((usize, Span, Access), Result<Registration, Time>)>;

#[derive(Default)]
pub(crate) struct Regions {
    pub table: Table<RegionId, Region>,
    /// The pools. Memory is found to be in one by its address, whatever type owns it.
    arenas: Vec<(Arc<Arena>, Registrations)>,
}

impl Regions {
    pub fn add_arena(&mut self, arena: Arc<Arena>) {
        self.arenas.push((arena, Vec::new()));
    }

    pub(super) fn arena_of(&self, span: Span) -> Option<&Arc<Arena>> {
        let mut arenas = self.arenas.iter().map(|(arena, _)| arena);
        arenas.find(|arena| arena.span().offset_of(span).is_some())
    }
}

impl Key {
    /// The key as it is stored in a handle.
    pub fn to_bytes(self) -> [u8; 36] {
        zerocopy::transmute!(self)
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 36]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// From the key to a whole region, the key to a part of it, from which the whole cannot be had.
    #[must_use]
    pub fn narrow(self, start: u64, len: u64) -> Self {
        let mut key = Self { start: start.into(), len: len.into(), ..self };
        if key != self {
            let hash = blake3::hash(key.as_bytes());
            key.secret.copy_from_slice(&hash.as_bytes()[..16]);
        }
        key
    }

    /// Compares the secrets as two numbers, so the time says nothing of where they differ.
    fn has_secret_of(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.secret) == u128::from_ne_bytes(other.secret)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("region", &self.region.get()).finish_non_exhaustive()
    }
}

pub(super) fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the owner has reclaimed the memory, or never exposed it")
}

impl State {
    pub fn add_region(&mut self, memory: Box<Memory>) -> RegionId {
        self.regions.table.insert(Region {
            memory,
            exposure: None,
            pins: SmallVec::new(),
            stranded: false,
            retired: None,
            registrations: Vec::new(),
        })
    }

    pub fn expose(&mut self, memory: Box<Memory>, permission: Permission) -> (RegionId, Key) {
        let (len, secret) = (memory.len().into(), self.random_bytes());
        let id = self.add_region(memory);
        let key = Key { region: id.raw().slot.into(), start: 0.into(), len, secret };
        self.regions
            .table
            .get_mut(id)
            .into_iter()
            .for_each(|it| it.exposure = Some((key, permission)));
        (id, key)
    }

    /// The owner's check of a peer's key, range and permission.
    pub(super) fn authorize(
        &self,
        place: &Place,
        len: u32,
        wanted: Permission,
    ) -> Result<RegionId> {
        let (key, offset) = (place.key, place.offset.get());
        let (id, region) = self.regions.table.occupant(key.region.get()).ok_or_else(revoked)?;
        let (whole, permission) = region.exposure.ok_or_else(revoked)?;
        if !key.has_secret_of(&whole.narrow(key.start.get(), key.len.get())) {
            return Err(revoked());
        }
        if wanted != permission {
            let text = format!("the memory is exposed for {permission:?}, not for {wanted:?}");
            return Err(Error::new(ErrorKind::PermissionDenied, text.to_lowercase()));
        }
        let end = key.start.get().saturating_add(key.len.get()).min(whole.len.get());
        if offset < key.start.get() || offset.checked_add(len.into()).is_none_or(|last| last > end)
        {
            let text = format!("{len} bytes at offset {offset} lie outside what was exposed");
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        Ok(id)
    }

    /// Shuts peers out of a region, stops what touches it, and then gives its memory to `heir`.
    pub fn retire(&mut self, id: RegionId, heir: Option<TicketId>) {
        let Some(region) = self.regions.table.get_mut(id).filter(|it| it.retired.is_none()) else {
            return;
        };
        (region.exposure, region.retired) = (None, Some(heir));
        self.counters.quarantined_bytes += region.memory.host_len();
        if region.pins.is_empty() {
            self.chores.push_back(Chore::Release(id));
        }
        for piece in region.pins.clone() {
            self.interrupt_piece(piece, revoked());
        }
    }

    pub(super) fn unpin(&mut self, id: RegionId, piece: OpId) {
        let Some(region) = self.regions.table.get_mut(id) else { return };
        region.pins.retain(|pin| *pin != piece);
        if region.pins.is_empty() && region.retired.is_some() {
            self.chores.push_back(Chore::Release(id));
        }
    }

    /// Deregisters a retired region that nothing pins, and hands its memory on.
    pub fn release_region(&mut self, id: RegionId) {
        if let Some(Region { stranded: true, retired, .. }) = self.regions.table.get(id) {
            let cause = "the link to a peer that was reading it ended, and this transport has no \
                         way to stop such a read";
            let heir = retired.flatten();
            return heir.into_iter().for_each(|heir| self.abort(heir, Error::other(cause)));
        }
        let Some(region) = self.regions.table.remove(id) else { return };
        self.deregister(region.registrations);
        self.counters.quarantined_bytes -= region.memory.host_len();
        match region.retired.flatten() {
            Some(heir) => self.finish(heir, Ok(Outcome::Memory(region.memory))),
            None => self.garbage.push(region.memory),
        }
    }

    /// The error of a reclaim that gave up waiting.
    pub fn quarantine_error(&self, id: RegionId, cause: Error) -> Error {
        let len = self.regions.table.get(id).map_or(0, |region| region.memory.len());
        let what =
            format!("reclaim failed, and {len} bytes are quarantined until nothing can touch them");
        cause.with_kind(ErrorKind::Quarantined).context(what)
    }

    /// Memory that a peer may yet read must never be reused, not even after the engine is gone.
    pub fn leak_stranded_regions(&mut self) {
        for (_, region) in self.regions.table.iter().filter(|(_, region)| region.stranded) {
            region.memory.leak();
        }
    }

    /// The registration that covers `segment` of a region, made on first use.
    ///
    /// As the local side, pool memory uses the pool's one registration. What is lent is always
    /// registered by itself, because ending that registration is what shuts the peer out.
    pub(super) fn registration(
        &mut self,
        id: RegionId,
        port: usize,
        segment: Span,
        access: Access,
    ) -> Option<Registration> {
        let local = matches!(access, Access::LocalRead | Access::LocalWrite);
        let mut arenas = self.regions.arenas.iter_mut();
        let (known, what) = match arenas
            .find(|it| local && it.0.span().offset_of(segment).is_some())
        {
            Some((arena, known)) => (known, (port, arena.span(), Access::LocalWrite)),
            None => (&mut self.regions.table.get_mut(id)?.registrations, (port, segment, access)),
        };
        if let Some(index) = known.iter().rposition(|(other, _)| *other == what) {
            match known[index].1 {
                Err(retry) if retry <= self.now => _ = known.swap_remove(index),
                outcome => return outcome.ok(),
            }
        }
        let rma = self.ports.get_mut(port)?.provider.as_mut()?.rma()?;
        // SAFETY: the region or arena keeps the span valid, and deregisters it before letting go.
        // Callers ask for write access only to writable memory, which an arena is.
        let result = unsafe { rma.register(what.1, what.2) };
        let outcome = result.map_err(|error| {
            log!(warn, %error, "memory could not be registered, and goes in messages");
            self.now + REGISTRATION_PAUSE
        });
        known.push((what, outcome));
        outcome.ok()
    }

    fn deregister(&mut self, registrations: Registrations) {
        for ((port, ..), registration) in registrations {
            let rma = self.ports.get_mut(port).and_then(|port| port.provider.as_mut()?.rma());
            if let (Some(rma), Ok(registration)) = (rma, registration) {
                // SAFETY: nothing pins the memory any more.
                unsafe { rma.deregister(registration) };
            }
        }
    }

    /// Forgets a pool that has no buffer left.
    pub fn remove_arena(&mut self, arena: &Arena) {
        let found = self.regions.arenas.iter().position(|(other, _)| other.id() == arena.id());
        if let Some(index) = found {
            let (_, registrations) = self.regions.arenas.swap_remove(index);
            self.deregister(registrations);
            self.providers()
                .filter_map(|provider| provider.rma())
                .for_each(|rma| rma.forget(arena));
        }
    }
}
