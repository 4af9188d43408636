//! A limit on the calls that hold something at once, and the calls that wait for it.
//!
//! Peers take turns. Those inside may be waiting for a nested call that is outside, so while this
//! engine has nested calls of its own under way, each peer has one place in reserve for each depth.

use std::collections::BTreeSet;

use petasos_bulk::shares::{Position, Shares, Stalled, Tenant};
use petasos_na::provider::Time;

use super::cores::Core;
use super::served::{Parent, Place, Served};
use crate::budget::Allowance;
use crate::session::MAX_DEPTH;

/// The most calls that are inside by a reserve.
const MAX_RESERVED: usize = 1024;

pub(super) struct Gate<T> {
    shares: Shares<(Served, Time, T)>,
    /// This core's part of the limit, which is the capacity of `shares`.
    allowance: Allowance,
    /// The waiters by when they give up.
    patience: BTreeSet<(Time, Position)>,
    /// Those of them that are nested, by depth.
    nested: BTreeSet<(u8, Position)>,
    reserved: BTreeSet<(u8, Tenant)>,
}

fn position(call: &Parent) -> Position {
    (call.tenant, call.serial)
}

impl<T> Gate<T> {
    pub fn new(allowance: Allowance) -> Self {
        let (patience, nested, reserved) = Default::default();
        Self {
            shares: Shares::new(allowance.held() as usize),
            allowance,
            patience,
            nested,
            reserved,
        }
    }

    /// Takes an ordinary place, if there is one and nobody waits.
    #[inline]
    pub fn try_enter(&mut self) -> bool {
        self.shares.try_take() || !self.has_waiters() && self.draw() && self.shares.try_take()
    }

    /// Gets room for one more from the engine's budget, if it has any.
    #[cold]
    fn draw(&mut self) -> bool {
        let drawn = self.allowance.covers(self.shares.taken() as u64 + 1);
        self.shares.set_capacity(self.allowance.held() as usize);
        drawn
    }

    /// Gives other cores the places that are free, and takes its turn with them for up to `most` of
    /// its waiters, which should be let in next.
    pub fn rebalance(&mut self, most: usize, core: &mut Core) {
        if core.count() == 1 {
            return;
        }
        let (used, waiting) = (self.shares.in_use(), self.shares.healthy_waiters().min(most));
        self.allowance.rebalance(used as u64, waiting as u64, |other| core.wake(other));
        self.shares.set_capacity(self.allowance.held() as usize);
        if waiting == 0 && most > 0 && self.has_waiters() {
            // Stalled peers get only what no core waits for.
            self.draw();
        }
    }

    #[inline]
    pub fn leave(&mut self, place: Place, call: &Parent) {
        match place {
            Place::None => {}
            Place::Ordinary => self.shares.give_back(),
            Place::Reserve => self.refill_reserve(call),
        }
    }

    #[cold]
    fn refill_reserve(&mut self, call: &Parent) {
        self.reserved.remove(&(call.depth, call.tenant));
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.shares.waiting().is_empty()
    }

    /// How many are inside, and how many wait.
    pub fn load(&self) -> [u64; 2] {
        [self.shares.taken() + self.reserved.len(), self.shares.waiting().len()].map(|it| it as u64)
    }

    pub fn waiters_of(&self, tenant: Tenant) -> usize {
        self.shares.waiting().range((tenant, 0)..=(tenant, u64::MAX)).count()
    }

    /// Whether `call` could wait for ever: it is too deep to have a reserve of its own, and the call
    /// that has that one may be above it.
    pub fn is_too_deep(&self, call: &Parent) -> bool {
        call.depth == MAX_DEPTH && self.reserved.contains(&(MAX_DEPTH, call.tenant))
    }

    /// Has a call wait, until it gives up at this time.
    pub fn wait(&mut self, served: Served, until: Time, item: T) {
        let position = position(&served.call);
        self.patience.insert((until, position));
        if served.call.depth > 0 {
            self.nested.insert((served.call.depth, position));
        }
        self.shares.wait(position, (served, until, item));
    }

    pub fn withdraw(&mut self, position: Position) -> Option<(Served, T)> {
        self.shares.withdraw(position).map(|waiter| self.forget(waiter))
    }

    fn forget(&mut self, (served, until, item): (Served, Time, T)) -> (Served, T) {
        self.patience.remove(&(until, position(&served.call)));
        self.nested.remove(&(served.call.depth, position(&served.call)));
        (served, item)
    }

    /// When the first waiter gives up.
    pub fn due(&self) -> Time {
        self.patience.first().map_or(Time::NEVER, |(until, _)| *until)
    }

    /// Removes a waiter that has given up by `now`.
    pub fn overdue(&mut self, now: Time) -> Option<(Served, T)> {
        let &(_, position) = self.patience.first().filter(|(until, _)| *until <= now)?;
        self.withdraw(position)
    }

    /// The oldest waiter of some peer and depth whose reserve is free. No call of ours is less deep
    /// than `shallowest`, so none can be waiting for a call that is.
    fn next_by_reserve(&self, shallowest: u8) -> Option<(u8, Position)> {
        let from =
            |depth: u8, tenant: Tenant| self.nested.range((depth, (tenant, 0))..).next().copied();
        let mut heads =
            std::iter::successors(from(shallowest, 0), |(depth, it)| from(*depth, it.0 + 1));
        let room = self.reserved.len() < MAX_RESERVED;
        room.then(|| {
            heads.find(|(depth, (tenant, _))| !self.reserved.contains(&(*depth, *tenant)))
        })?
    }

    pub fn can_admit(&self, shallowest: u8) -> bool {
        self.allowance.may_ask() && self.shares.healthy_waiters() > 0
            || self.shares.next_in_turn().is_some()
            || self.next_by_reserve(shallowest).is_some()
    }

    /// Lets the next waiter in, if one may come.
    pub fn admit(&mut self, shallowest: u8) -> Option<(Place, (Served, T))> {
        if let Some(waiter) = self.shares.serve() {
            return Some((Place::Ordinary, self.forget(waiter)));
        }
        let (depth, position) = self.next_by_reserve(shallowest)?;
        self.reserved.insert((depth, position.0));
        Some((Place::Reserve, self.withdraw(position)?))
    }

    /// Says which peers have stalled, and for how many of their places the others may have stand-ins.
    pub fn set_stalled(&mut self, stalled: &Stalled, stuck: usize) {
        self.shares.set_stalled(stalled, stuck);
    }
}
