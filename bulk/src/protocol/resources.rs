//! What the transfers of all of a reactor's links share.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use petasos_na::log;
use petasos_na::provider::{Arena, Direct, Fence, OpId};
use petasos_na::table::Table;

use super::directory::{Directory, Lease};
use super::events::{Endpoints, Event, Fetches, FragmentId};
use super::regions::{Pin, RegionId, Regions, RegistrationJob};
use super::staging::{Staging, StagingJob};
use crate::ids::{LinkId, OperationId};
use crate::key::{Key, Permission};
use crate::memory::Memory;
use crate::offers::MAX_OFFERS;

/// Whether `memory` has a shape that moves faster in messages. A run that has no advance grant costs
/// an exchange and a registration, so it must be longer to be worth that.
fn is_packed(memory: &Memory, direct: Direct) -> bool {
    let factor = if memory.segments() > MAX_OFFERS { 4 } else { 1 };
    memory.has_runs_under(direct.threshold.max(1024).saturating_mul(factor))
}

/// What transfers have done, and what they hold now. `petasos::Counters` explains each.
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs)]
pub struct Traffic {
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub bytes_direct: u64,
    pub fallbacks: u64,
    pub registrations: u64,
    pub stale_completions: u64,
    pub fragments: u64,
    pub regions: u64,
    pub quarantined_bytes: u64,
}

impl Traffic {
    /// Counts bytes that came into our memory, or left it. A peer may have supplied the number.
    pub(super) fn count(&mut self, received: bool, len: u64) {
        let total = if received { &mut self.bytes_received } else { &mut self.bytes_sent };
        *total = total.saturating_add(len);
    }
}

/// Regions, staging buffers, and the one-sided operations that providers are doing.
pub struct Resources {
    pub(super) regions: Regions,
    pub(super) staging: Staging,
    /// Each pins its memory by itself, since it may outlast its fragment and its link.
    pub(super) in_flight: Table<OpId, (FragmentId, Pin)>,
    pub(super) jobs: Vec<StagingJob>,
    pub(super) fetches: Fetches,
    pub(super) traffic: Traffic,
    /// How many bytes one link may have in messages.
    pub(super) window: u64,
    max_quarantine: u64,
}

impl Resources {
    /// Empty resources, with these limits.
    ///
    /// # Safety
    ///
    /// Providers reach the regions by pointer, so what this and its
    /// [`Transfers`](super::Transfers) are told of them must be true:
    ///
    /// - An endpoint's number always means the same provider, and a [`Path`](super::Path) describes
    ///   the provider and connection that it is used with. A link's transfers get no other
    ///   resources than these.
    /// - [`completed`](Self::completed) repeats a provider's report, and a link's transfers are
    ///   closed only after its connection.
    /// - The providers are dropped before [`close`](Self::close), and before this is.
    /// - An arena is removed only once no region lies in it.
    pub unsafe fn new(window: u64, max_quarantine: u64) -> Self {
        let (regions, staging, in_flight, jobs, fetches, traffic) = Default::default();
        Self { regions, staging, in_flight, jobs, fetches, traffic, window, max_quarantine }
    }

    /// Shares what is exposed from now on with the other cores of `directory`.
    pub fn join(&mut self, directory: Directory) {
        self.regions.join(directory);
    }

    /// Acts on another core's [`Event::Mirrored`].
    pub fn retire_mirror(&mut self, lease: Lease) {
        self.regions.retire_mirror(lease);
    }

    /// Acts on another core's [`Event::MirrorEnded`].
    pub fn end_lease(&mut self, lease: Lease) {
        if lease.stranded {
            self.regions.strand(&lease.pin);
        }
        self.regions.unpin(lease.pin);
    }

    /// Exposes `memory` to whoever is given the key, which has this random secret.
    pub fn expose(
        &mut self,
        memory: Box<Memory>,
        to: Permission,
        secret: [u8; 16],
    ) -> (RegionId, Key) {
        self.regions.expose(memory, to, secret)
    }

    /// Shuts peers out of exposed memory. An [`Event::Released`] follows once nothing touches it.
    pub fn retire(&mut self, region: RegionId, heir: Option<OperationId>) {
        self.regions.retire(region, heir);
    }

    /// The bytes of a region that has not been released.
    pub fn size_of(&self, region: RegionId) -> u64 {
        self.regions.get(region).map_or(0, Memory::size)
    }

    /// Makes a pool's memory known, so that it is registered once and can be shared.
    pub fn add_arena(&mut self, arena: Arc<Arena>) {
        self.regions.registry.add_arena(arena);
    }

    /// Forgets a pool, none of whose memory is in use.
    pub fn remove_arena(&mut self, arena: &Arena, endpoints: &mut impl Endpoints) {
        self.regions.registry.remove_arena(arena, endpoints);
    }

    /// How many things [`next_event`](Self::next_event) has to do.
    #[inline]
    pub fn events_due(&self) -> usize {
        self.regions.events_due()
    }

    /// Ends grants and registrations that are due, up to the next thing for the engine to act on.
    /// Take them all before a connection is closed.
    pub fn next_event(&mut self, endpoints: &mut impl Endpoints) -> Option<Event> {
        self.regions.next_event(endpoints).map(|event| self.fetches.translate(event))
    }

    /// The copies to run outside the lock. Each then goes to its link's
    /// [`staged`](super::Transfers::staged), or else to [`discard`](Self::discard).
    #[inline]
    pub fn jobs(&mut self) -> &mut Vec<StagingJob> {
        &mut self.jobs
    }

    /// Takes in a registration that has run. Each of the links that this returns needs a turn of sending.
    pub fn registered(
        &mut self,
        job: RegistrationJob,
        endpoints: &mut impl Endpoints,
    ) -> BTreeSet<LinkId> {
        self.regions.registered(job, endpoints)
    }

    /// Ends a copy whose link has.
    pub fn discard(&mut self, job: StagingJob) {
        drop(job.backing);
        self.staging.give_back(job.stage, job.fragment.side);
        self.regions.unpin(job.pin);
    }

    /// The fragment that a provider's completion is for, unless its id is stale, repeated or unknown.
    pub fn completed(&mut self, op: OpId) -> Option<FragmentId> {
        let Some((fragment, pin)) = self.in_flight.remove(op) else {
            self.traffic.stale_completions += 1;
            log!(debug, ?op, "dropped a stale, repeated or unknown completion");
            return None;
        };
        self.regions.unpin(pin);
        Some(fragment)
    }

    /// Lets go of what the providers were doing, and of the copies that have not begun.
    pub fn close(&mut self) {
        self.in_flight.ids().into_iter().for_each(|op| _ = self.completed(op));
        std::mem::take(&mut self.jobs).into_iter().for_each(|job| self.discard(job));
    }

    /// The counts as they stand.
    pub fn traffic(&self) -> Traffic {
        let (regions, quarantined_bytes) = self.regions.own();
        let registrations = self.regions.registry.made();
        Traffic { regions, quarantined_bytes, registrations, ..self.traffic }
    }

    pub(super) fn is_quarantine_full(&self) -> bool {
        self.regions.quarantined() > self.max_quarantine
    }

    /// The one-sided access that `memory` may have of a link's, or why it has none.
    pub(super) fn direct_access(
        &self,
        direct: Option<Direct>,
        memory: &Memory,
    ) -> Result<Direct, &'static str> {
        let direct = direct.ok_or("this transport has no one-sided access")?;
        if self.is_quarantine_full() {
            Err(
                "one-sided access is suspended while more than limits.max_quarantine is quarantined",
            )
        } else if direct.fence == Fence::None && memory.is_borrowed() {
            Err("this transport could not be made to let go of borrowed memory")
        } else if is_packed(memory, direct) {
            Err("the runs of this shape are so short that they are packed")
        } else {
            Ok(direct)
        }
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Resources").field(&self.traffic()).finish()
    }
}
