//! The limits that single RPCs have on their calls at once.
//!
//! A call passes its RPC's gate before it asks for a place or a worker, so one that waits here holds
//! neither.

use std::collections::{BTreeMap, BTreeSet};

use petasos_bulk::shares::{Position, Stalled};
use petasos_na::provider::Time;
use slab::Slab;
use zerocopy::FromBytes;

use super::cores::Core;
use super::counted::Counted;
use super::gate::Gate;
use super::served::{Place, Served};
use crate::budget::Allowance;
use crate::rpc::Header;

pub(super) struct RpcLimits<T> {
    /// Each with whether its RPC still has it. If not, it is dropped once it is found idle.
    gates: Slab<(Counted<T>, bool)>,
    by_header: BTreeMap<Header, u32>,
    /// Those that have waiters.
    crowded: BTreeSet<u32>,
}

impl<T> RpcLimits<T> {
    pub fn new() -> Self {
        Self { gates: Slab::new(), by_header: BTreeMap::new(), crowded: BTreeSet::new() }
    }

    /// Gives an RPC this core's part of a limit, or with `None` takes its limit away.
    pub fn set(&mut self, header: Header, allowance: Option<Allowance>, core: &Core) {
        self.by_header
            .remove(&header)
            .into_iter()
            .for_each(|old| self.gates[old as usize].1 = false);
        // Under pressure, other cores may be waiting for what an idle gate has.
        self.gates.retain(|_, (gate, in_force)| *in_force || !gate.is_idle() || core.is_pressed());
        let new = allowance.map(|it| self.gates.insert((Counted::new(it), true)) as u32);
        self.by_header.extend(new.map(|new| (header, new)));
    }

    #[inline]
    pub fn are_set(&self) -> bool {
        !self.by_header.is_empty()
    }

    #[inline]
    pub fn have_waiters(&self) -> bool {
        !self.crowded.is_empty()
    }

    /// The gates that have waiters.
    pub fn crowded(&self) -> impl Iterator<Item = &Gate<T>> {
        self.crowded.iter().map(|limit| &*self.gates[*limit as usize].0)
    }

    /// Returns whether a call may go on now. If not, it must [`wait`](Self::wait).
    pub fn try_pass(&mut self, served: &mut Served, request: &[u8]) -> bool {
        let Ok((header, _)) = Header::read_from_prefix(request) else { return true };
        let limit =
            [header, header.flipped()].iter().find_map(|it| self.by_header.get(it).copied());
        let Some(limit) = limit else { return true };
        let passed = self.gates[limit as usize].0.try_enter(&served.call);
        (served.limit, served.turn) = (limit, if passed { Place::Ordinary } else { Place::None });
        passed
    }

    /// Has it wait until this time, unless it could wait for ever. Returns whether it does.
    pub fn wait(&mut self, served: Served, until: Time, item: T) -> bool {
        let gate = &mut self.gates[served.limit as usize].0;
        let may = !gate.is_too_deep(&served.call);
        if may {
            gate.wait(served, until, item);
            self.crowded.insert(served.limit);
        }
        may
    }

    /// Takes back the turn of a call that had one.
    #[inline(never)]
    pub fn leave(&mut self, served: &Served) {
        self.gates[served.limit as usize].0.leave(served.turn, &served.call);
    }

    /// Removes the first waiter that `pick` finds at a gate.
    fn remove(
        &mut self,
        mut pick: impl FnMut(&mut Counted<T>) -> Option<(Served, T)>,
    ) -> Option<(Served, T)> {
        let waiter = self.crowded.iter().find_map(|limit| pick(&mut self.gates[*limit as usize].0));
        let limit = waiter.as_ref()?.0.limit;
        if !self.gates[limit as usize].0.has_waiters() {
            self.crowded.remove(&limit);
        }
        waiter
    }

    pub fn withdraw(&mut self, position: Position) -> Option<(Served, T)> {
        self.remove(|gate| gate.withdraw(position))
    }

    pub fn overdue(&mut self, now: Time) -> Option<(Served, T)> {
        self.remove(|gate| gate.overdue(now))
    }

    /// The next waiter that may go on, with its turn.
    pub fn admit(&mut self, shallowest: u8) -> Option<(Served, T)> {
        self.remove(|gate| {
            gate.admit(shallowest).map(|(turn, (it, item))| (Served { turn, ..it }, item))
        })
    }

    /// Has the gates that have waiters ask other cores for turns.
    pub fn ask_for_turns(&mut self, core: &mut Core) {
        for limit in &self.crowded {
            self.gates[*limit as usize].0.rebalance(usize::MAX, core);
        }
    }

    pub fn give_up_spares(&mut self, core: &mut Core) {
        self.gates.iter_mut().for_each(|(_, (gate, _))| gate.give_up_spares(core));
    }

    pub fn set_stalled(&mut self, stalled: &Stalled) {
        self.gates.iter_mut().for_each(|(_, (gate, _))| gate.set_stalled(stalled));
    }
}
