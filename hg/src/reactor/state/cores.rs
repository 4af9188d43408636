//! A reactor's place among the cores of its engine: what they share, and how they reach each other.
//!
//! No thread holds two reactors' locks. A reactor that needs something of another leaves an *errand*,
//! which the same thread runs under the other's lock once it has released the first.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use petasos_bulk::protocol::Directory;
use petasos_bulk::shares::{Stalled, Tenant};
use petasos_na::provider::Time;

use super::State;
use super::placement::{Activity, Placement};
use crate::budget::{Allowance, Budget, Pressure};
use crate::limits::Limits;

pub(crate) const MAX_CORES: usize = 512;
/// The serial numbers of calls and the generations of ids have their core from this bit up.
const SERIAL_SHIFT: u32 = 54;
/// So do the tenants of a pool.
const TENANT_SHIFT: u32 = 22;

pub(crate) type Errand = Box<dyn FnOnce(&mut State) + Send>;
type Runner = Box<dyn Fn(usize, Errand) + Send + Sync>;

/// The core that gave out a serial number or a generation.
#[inline]
pub(super) fn core_of(serial: u64) -> usize {
    (serial >> SERIAL_SHIFT) as usize
}

/// What a pool, which all cores share, calls a tenant of this core.
#[inline]
pub(super) fn pool_tenant(core: usize, tenant: Tenant) -> Tenant {
    (core as Tenant) << TENANT_SHIFT | tenant
}

/// What the cores share. A small call writes nothing in it.
#[repr(align(128))]
pub(crate) struct Commons {
    /// The number of the first core's reactor. The others follow.
    first: NonZeroU32,
    notices: Box<[Notice]>,
    /// For `limits.max_calls`, `workers` and `limits.max_buffered`.
    budgets: [(u64, Arc<Budget>); 3],
    links: AtomicUsize,
    /// The cores that have not yet run out of calls during a shutdown, and those that have not closed.
    draining: AtomicUsize,
    open: AtomicUsize,
    placement: Mutex<Placement>,
    stalled: Mutex<BTreeSet<Tenant>>,
    runner: OnceLock<Runner>,
}

/// What one core tells the others.
#[repr(align(128))]
struct Notice {
    links: AtomicUsize,
    activity: Activity,
    /// The least depth of its nested calls.
    shallowest: AtomicU8,
}

impl Commons {
    /// The cores of an engine, whose reactors have numbers from `first` on.
    pub fn cores(count: usize, first: NonZeroU32, limits: &Limits, workers: usize) -> Vec<Core> {
        let pressure = Arc::<Pressure>::default();
        let budget = |total, low| (total, Budget::new(total, low, count, pressure.clone()));
        let notice = |_| Notice {
            links: 0.into(),
            activity: Activity::default(),
            shallowest: u8::MAX.into(),
        };
        let commons = Arc::new(Self {
            first,
            notices: (0..count).map(notice).collect(),
            budgets: [
                budget(limits.max_calls as u64, 0),
                budget(workers as u64, 0),
                budget(limits.max_buffered, limits.max_buffered / 2),
            ],
            links: 0.into(),
            draining: count.into(),
            open: count.into(),
            placement: Mutex::default(),
            stalled: Mutex::default(),
            runner: OnceLock::new(),
        });
        let core = |(index, directory)| Core {
            index,
            commons: commons.clone(),
            pressure: pressure.clone(),
            directory: (count > 1).then_some(directory),
            errands: Vec::new(),
            drained: false,
            adopters: BTreeSet::new(),
        };
        Directory::for_cores(count).enumerate().map(core).collect()
    }

    /// Each core's part of a further limit, for work that can wait.
    pub fn share(&self, total: u64) -> Vec<Allowance> {
        let (count, pressure) = (self.notices.len(), self.budgets[0].1.pressure());
        let budget = Budget::new(total, 0, count, pressure);
        let part =
            |core| if count == 1 { Allowance::whole(total) } else { Allowance::of(&budget, core) };
        (0..count).map(part).collect()
    }

    /// Says how an errand gets to a core.
    pub fn connect(&self, runner: impl Fn(usize, Errand) + Send + Sync + 'static) {
        self.runner.get_or_init(|| Box::new(runner));
    }

    /// Notes that a round of the reactor with this number had work.
    pub fn note_work(&self, reactor: NonZeroU32, now: Time) {
        self.core_with(reactor).into_iter().for_each(|core| self.notices[core].activity.note(now));
    }

    /// Which core has the reactor with this number, if any does.
    #[inline]
    pub fn core_with(&self, reactor: NonZeroU32) -> Option<usize> {
        let core = reactor.get().wrapping_sub(self.first.get()) as usize;
        (core < self.notices.len()).then_some(core)
    }
}

/// Runs its errand when it is dropped.
struct Courier(Arc<Commons>, usize, Option<Errand>);

impl Drop for Courier {
    fn drop(&mut self) {
        if let (Some(run), Some(errand)) = (self.0.runner.get(), self.2.take()) {
            run(self.1, errand);
        }
    }
}

pub(crate) struct Core {
    pub index: usize,
    pub commons: Arc<Commons>,
    pressure: Arc<Pressure>,
    pub(super) directory: Option<Directory>,
    /// To be dropped once the lock is released, which runs them.
    pub(super) errands: Vec<Box<dyn Send>>,
    drained: bool,
    /// The cores that have had operations which are part of this one's calls.
    pub(super) adopters: BTreeSet<usize>,
}

impl Core {
    pub fn number(&self) -> NonZeroU32 {
        self.commons.first.saturating_add(self.index as u32)
    }

    pub(super) fn count(&self) -> usize {
        self.commons.notices.len()
    }

    /// Its serial numbers and generations are above this.
    pub(super) fn floor(&self) -> u64 {
        (self.index as u64) << SERIAL_SHIFT
    }

    /// Its parts of `limits.max_calls`, `workers` and `limits.max_buffered`.
    pub(super) fn allowances(&self) -> [Allowance; 3] {
        self.commons.budgets.each_ref().map(|(total, budget)| match self.count() {
            1 => Allowance::whole(*total),
            _ => Allowance::of(budget, self.index),
        })
    }

    /// Whether some core is short of something that this one may have to spare.
    #[inline]
    pub(super) fn is_pressed(&self) -> bool {
        self.pressure.is_on()
    }

    pub(super) fn send(&mut self, to: usize, errand: impl FnOnce(&mut State) + Send + 'static) {
        self.errands.push(Box::new(Courier(self.commons.clone(), to, Some(Box::new(errand)))));
    }

    pub(super) fn broadcast(&mut self, errand: impl FnOnce(&mut State) + Clone + Send + 'static) {
        let this = self.index;
        (0..self.count()).filter(|it| *it != this).for_each(|to| self.send(to, errand.clone()));
    }

    /// Has another core give back what it can spare, even if a handler has blocked it, and run a round.
    pub(super) fn wake(&mut self, other: usize) {
        self.send(other, |state| {
            state.parts.give_up_spares();
            state.endpoints.unflushed = true;
        });
    }

    pub(super) fn census(&self) -> Census {
        Census(self.commons.clone(), self.index)
    }

    /// Picks the core for a new connection.
    pub(super) fn place(&self, now: Time) -> usize {
        let Commons { notices, placement, .. } = &*self.commons;
        let cores = notices.iter().map(|it| (it.activity.is_busy(now), it.links.load(Relaxed)));
        placement.lock().unwrap_or_else(PoisonError::into_inner).pick(cores, now)
    }

    /// Says how shallow this core's nested calls are. That comes before they leave, and so before
    /// any call that they cause arrives at another core.
    #[inline]
    pub(super) fn publish_depth(&self, shallowest: u8) {
        // Other cores read it, and it seldom changes.
        let published = &self.commons.notices[self.index].shallowest;
        if published.load(Relaxed) != shallowest {
            published.store(shallowest, Relaxed);
        }
    }

    /// The least depth of the whole engine's nested calls, given this core's.
    pub(super) fn shallowest(&self, own: u8) -> u8 {
        let others = self.commons.notices.iter().enumerate().filter(|(it, _)| *it != self.index);
        others.map(|(_, it)| it.shallowest.load(Relaxed)).fold(own, u8::min)
    }

    /// Says which of this core's tenants have stalled, and tells `pools` of the whole engine's.
    pub(super) fn share_stalled(&self, own: &Stalled, pools: impl FnOnce(&Stalled)) {
        let mut all = self.commons.stalled.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|tenant| (tenant >> TENANT_SHIFT) as usize != self.index);
        all.extend(own.iter().map(|tenant| pool_tenant(self.index, *tenant)));
        pools(&Arc::new(all.clone()));
    }

    /// During a shutdown, whether any core has calls left, given whether this one is `busy`. A handler
    /// may need the links and the memory of any core, so all of them go on until then.
    pub(super) fn has_calls_left(&mut self, busy: bool) -> bool {
        if !busy
            && !std::mem::replace(&mut self.drained, true)
            && self.commons.draining.fetch_sub(1, AcqRel) == 1
        {
            self.broadcast(|state| state.endpoints.unflushed = true);
        }
        busy || self.commons.draining.load(Acquire) > 0
    }

    /// The first core closes last, so that its end is the engine's.
    pub(super) fn may_close(&self) -> bool {
        self.index > 0 || self.commons.open.load(Acquire) == 1
    }

    pub(super) fn on_closed(&mut self) {
        self.has_calls_left(false);
        self.commons.open.fetch_sub(1, AcqRel);
    }
}

/// A core's count of its links.
pub(super) struct Census(Arc<Commons>, usize);

impl Census {
    /// Counts a link, and returns how many the engine had before.
    pub fn enter(&self) -> usize {
        self.0.notices[self.1].links.fetch_add(1, Relaxed);
        self.0.links.fetch_add(1, Relaxed)
    }

    pub fn leave(&self) {
        self.0.notices[self.1].links.fetch_sub(1, Relaxed);
        self.0.links.fetch_sub(1, Relaxed);
    }

    pub fn total(&self) -> usize {
        self.0.links.load(Relaxed)
    }
}
