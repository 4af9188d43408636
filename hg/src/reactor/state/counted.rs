//! A gate that knows how many of those inside are each peer's.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use petasos_bulk::shares::{Stalled, Tenant};

use super::gate::Gate;
use super::served::{Parent, Place, Served};
use crate::budget::Allowance;

/// The most stand-ins for what stalled peers hold of one such gate.
const MAX_STAND_INS: usize = 256;

pub(super) struct Counted<T> {
    gate: Gate<T>,
    inside: BTreeMap<Tenant, usize>,
}

impl<T> Counted<T> {
    pub fn new(allowance: Allowance) -> Self {
        Self { gate: Gate::new(allowance), inside: BTreeMap::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.inside.is_empty() && !self.has_waiters()
    }

    pub fn try_enter(&mut self, call: &Parent) -> bool {
        let entered = self.gate.try_enter();
        if entered {
            *self.inside.entry(call.tenant).or_default() += 1;
        }
        entered
    }

    pub fn admit(&mut self, shallowest: u8) -> Option<(Place, (Served, T))> {
        let admitted = self.gate.admit(shallowest);
        admitted.inspect(|(_, (it, _))| *self.inside.entry(it.call.tenant).or_default() += 1)
    }

    #[inline(never)]
    pub fn leave(&mut self, place: Place, call: &Parent) {
        self.gate.leave(place, call);
        let was_last = |_: &Tenant, count: &mut usize| {
            *count -= 1;
            *count == 0
        };
        self.inside.extract_if(call.tenant..=call.tenant, was_last).for_each(drop);
    }

    pub fn set_stalled(&mut self, stalled: &Stalled) {
        let stuck: usize = stalled.iter().filter_map(|tenant| self.inside.get(tenant)).sum();
        self.gate.set_stalled(stalled, stuck.min(MAX_STAND_INS));
    }
}

impl<T> Deref for Counted<T> {
    type Target = Gate<T>;

    #[inline]
    fn deref(&self) -> &Gate<T> {
        &self.gate
    }
}

impl<T> DerefMut for Counted<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Gate<T> {
        &mut self.gate
    }
}
