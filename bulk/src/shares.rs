//! Sharing a fixed number of things among tenants, so that none can keep the others waiting.
//!
//! Tenants that wait take turns. One that has stalled goes last, and what it holds stops counting
//! against the others, who get stand-ins for it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

/// A small number for whoever holds or wants a share: in an engine, a peer.
pub type Tenant = u32;

/// The tenants that hold things up.
pub type Stalled = Arc<BTreeSet<Tenant>>;

/// A waiter's tenant, and its place among that tenant's waiters.
pub type Position = (Tenant, u64);

/// The count of what is taken, and the waiters of type `T`.
#[derive(Debug)]
pub struct Shares<T> {
    capacity: usize,
    taken: usize,
    /// How much of that the stalled tenants hold.
    stuck: usize,
    stalled: Stalled,
    waiting: BTreeMap<Position, T>,
    /// Who had the last turn.
    last: Tenant,
}

impl<T> Shares<T> {
    /// The shares of `capacity` things.
    pub fn new(capacity: usize) -> Self {
        let (stalled, waiting) = Default::default();
        Self { capacity, taken: 0, stuck: 0, stalled, waiting, last: Tenant::MAX }
    }

    /// Takes one, if there is one and nobody waits.
    #[inline]
    pub fn try_take(&mut self) -> bool {
        let free = self.taken < self.capacity && self.waiting.is_empty();
        if free {
            self.taken += 1;
        }
        free
    }

    /// Changes how many may be in use. What is taken stays so.
    pub fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
    }

    /// How many are taken.
    pub fn taken(&self) -> usize {
        self.taken
    }

    /// How many waiters are not those of stalled tenants.
    pub fn healthy_waiters(&self) -> usize {
        if self.stalled.is_empty() {
            return self.waiting.len();
        }
        let of = |tenant: &Tenant| self.waiting.range((*tenant, 0)..=(*tenant, u64::MAX)).count();
        self.waiting.len() - self.stalled.iter().map(of).sum::<usize>()
    }

    /// Takes one beyond the capacity.
    pub fn overdraw(&mut self) {
        self.taken += 1;
    }

    /// Gives one back.
    #[inline]
    pub fn give_back(&mut self) {
        self.taken -= 1;
    }

    /// How many are taken, but for those of stalled tenants.
    pub fn in_use(&self) -> usize {
        self.taken.saturating_sub(self.stuck)
    }

    /// Adds a waiter.
    pub fn wait(&mut self, position: Position, waiter: T) {
        self.waiting.insert(position, waiter);
    }

    /// Removes a waiter, if it is there.
    pub fn withdraw(&mut self, position: Position) -> Option<T> {
        self.waiting.remove(&position)
    }

    /// The waiters.
    #[inline]
    pub fn waiting(&self) -> &BTreeMap<Position, T> {
        &self.waiting
    }

    /// The waiter whose turn it is, if there is one for it.
    pub fn next_in_turn(&self) -> Option<Position> {
        if self.in_use() >= self.capacity {
            return None;
        }
        let after = |tenant| {
            let later = self.waiting.range((Bound::Excluded((tenant, u64::MAX)), Bound::Unbounded));
            later.chain(&self.waiting).next().map(|(position, _)| *position)
        };
        let turns = std::iter::successors(after(self.last), |(tenant, _)| after(*tenant));
        let healthy = turns.take(self.stalled.len() + 1).find(|it| !self.is_stalled(it.0));
        healthy.or_else(|| after(self.last).filter(|_| self.taken < self.capacity))
    }

    /// Takes one for that waiter, and removes it.
    pub fn serve(&mut self) -> Option<T> {
        let position = self.next_in_turn()?;
        (self.taken, self.last) = (self.taken + 1, position.0);
        self.withdraw(position)
    }

    /// Says who has stalled, and for how many of their things the others may have stand-ins.
    pub fn set_stalled(&mut self, stalled: &Stalled, stuck: usize) {
        (self.stalled, self.stuck) = (stalled.clone(), stuck);
    }

    /// Whether `tenant` is among them.
    pub fn is_stalled(&self, tenant: Tenant) -> bool {
        self.stalled.contains(&tenant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full(waiters: &[Position]) -> Shares<Position> {
        let mut shares = Shares::new(2);
        assert!(shares.try_take() && shares.try_take() && !shares.try_take());
        waiters.iter().for_each(|position| shares.wait(*position, *position));
        shares
    }

    #[test]
    fn tenants_take_turns_however_many_waiters_each_has() {
        let mut shares = full(&[(1, 1), (1, 2), (1, 3), (2, 4), (3, 5)]);
        assert_eq!(shares.serve(), None);
        let served = std::iter::from_fn(|| {
            shares.give_back();
            shares.serve()
        });
        assert_eq!(served.map(|(_, number)| number).collect::<Vec<_>>(), [1, 4, 5, 2, 3]);
    }

    #[test]
    fn stand_ins_for_a_stalled_tenant_go_only_to_the_others() {
        let mut shares = full(&[(1, 1), (2, 2), (2, 3), (2, 4)]);
        shares.set_stalled(&Arc::new([1].into()), 2);
        assert_eq!([(); 3].map(|()| shares.serve()), [Some((2, 2)), Some((2, 3)), None]);
        shares.give_back();
        assert_eq!(shares.serve(), Some((2, 4)));
        (0..2).for_each(|_| shares.give_back());
        assert_eq!(shares.serve(), None);
        shares.give_back();
        assert_eq!(shares.serve(), Some((1, 1)));
    }
}
