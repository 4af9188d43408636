//! Who holds a pool's buffers, and who gets the next one.
//!
//! Waiters are served by [`Shares`]. A share beyond the pool's own is given in three cases: for the
//! buffers of a stalled tenant, when every holder waits for one more, and to a nested call that the
//! holders may be waiting for.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use petasos_na::table::Id;

use crate::ids::OperationId;
use crate::shares::{Shares, Stalled, Tenant};

/// The most stand-ins that end a deadlock among holders that ask for single buffers.
pub(super) const OVERDRAFT: usize = 4;

/// Who wants a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// Whom it works for.
    pub tenant: Tenant,
    /// The work that will hold it, if that is known. Older work has lower numbers.
    pub holder: Option<u64>,
    /// How many calls that work is nested in.
    pub depth: u8,
    /// What it is for.
    pub need: Need,
}

/// What a holder does with a buffer, which decides whether a deadlock earns it a stand-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Anything. A lone holder may be using the pool to pace itself, so it has to wait.
    Single,
    /// The only chunk of a stream, which cannot move without it.
    FirstChunk,
    /// Another chunk of a stream. Whoever has the others can give one back.
    FurtherChunk,
}

pub(super) struct Ledger {
    shares: Shares<(OperationId, Claim)>,
    count: usize,
    accounts: BTreeMap<u64, Account>,
    /// The holder of the last buffer that was lent, if that is in no account yet. It mostly comes back
    /// before anything needs to know.
    unbooked: Option<(u64, Tenant)>,
    /// How many holders wait for more, and how many buffers they have.
    blocked: (usize, usize),
    /// The waiters that a deadlock may earn a stand-in, by holder and then by age.
    hopeful: BTreeMap<(u64, u64), Claim>,
    /// The nested holders that wait, by depth and tenant; and who has the reserve of each such pair.
    nested: BTreeSet<(u8, Tenant, u64)>,
    reserved: BTreeMap<(u8, Tenant), u64>,
}

#[derive(Clone, Copy, Default)]
struct Account {
    tenant: Tenant,
    depth: u8,
    held: usize,
    waits: usize,
}

impl Ledger {
    pub fn new(count: usize) -> Self {
        let (accounts, unbooked, blocked, hopeful, nested, reserved) = Default::default();
        Self {
            shares: Shares::new(count),
            count,
            accounts,
            unbooked,
            blocked,
            hopeful,
            nested,
            reserved,
        }
    }

    #[inline]
    pub fn waiters(&self) -> usize {
        self.shares.waiting().len()
    }

    /// Takes a share, if nobody waits and more than `reserve` are free.
    #[inline]
    pub fn try_take(&mut self, claim: Claim, reserve: usize) -> bool {
        let taken = self.shares.in_use() + reserve < self.count && self.shares.try_take();
        if taken {
            self.note_holder(claim);
        }
        taken
    }

    #[inline]
    fn note_holder(&mut self, claim: Claim) {
        self.book();
        self.unbooked = claim.holder.map(|holder| (holder, claim.tenant));
    }

    #[inline]
    pub fn give_back(&mut self, holder: Option<u64>) {
        if self.unbooked.take_if(|(last, _)| Some(*last) == holder).is_none() {
            self.account(holder, |account| account.held -= 1);
        }
        self.shares.give_back();
    }

    pub fn wait(&mut self, operation: OperationId, claim: Claim) {
        self.shares.wait((claim.tenant, operation.generation()), (operation, claim));
        self.account(claim.holder, |it| {
            (it.tenant, it.depth, it.waits) = (claim.tenant, claim.depth, it.waits + 1)
        });
        if let Some(holder) = claim.holder.filter(|_| claim.need != Need::FurtherChunk) {
            self.hopeful.insert((holder, operation.generation()), claim);
        }
    }

    pub fn withdraw(&mut self, operation: OperationId, tenant: Tenant) {
        if let Some((_, claim)) = self.shares.withdraw((tenant, operation.generation())) {
            self.end_wait(operation, claim);
        }
    }

    /// Takes a share for the next waiter that can have one.
    pub fn serve(&mut self, shallowest: u8) -> Option<(OperationId, Claim)> {
        let next = self.shares.serve().or_else(|| self.break_deadlock());
        let (operation, claim) = next.or_else(|| self.use_reserve(shallowest))?;
        // Booked first, so that its account, and with that its reserve, does not lapse in between.
        self.note_holder(claim);
        self.book();
        self.end_wait(operation, claim);
        Some((operation, claim))
    }

    #[cfg(test)]
    pub fn assert_blank(&self) {
        assert_eq!((self.blocked, self.shares.taken(), self.unbooked), ((0, 0), 0, None));
        assert!(self.accounts.is_empty() && self.hopeful.is_empty() && self.reserved.is_empty());
    }

    pub fn set_stalled(&mut self, stalled: &Stalled) {
        self.book();
        let accounts = self.accounts.values().take_while(|_| !stalled.is_empty());
        let stuck = accounts.filter(|it| stalled.contains(&it.tenant)).map(|it| it.held).sum();
        self.shares.set_stalled(stalled, stuck);
    }

    /// Brings the accounts up to date.
    #[inline]
    fn book(&mut self) {
        if let Some((holder, tenant)) = self.unbooked.take() {
            self.account(Some(holder), |it| (it.tenant, it.held) = (tenant, it.held + 1));
        }
    }

    #[inline(never)]
    fn account(&mut self, holder: Option<u64>, change: impl FnOnce(&mut Account)) {
        let Some(holder) = holder else { return };
        let blocked = |it: &Account| if it.waits > 0 { (it.held.min(1), it.held) } else { (0, 0) };
        let mut entry = match self.accounts.entry(holder) {
            Entry::Occupied(entry) => entry,
            vacant => vacant.insert_entry(Account::default()),
        };
        let before = blocked(entry.get());
        change(entry.get_mut());
        let after = blocked(entry.get());
        self.blocked = (self.blocked.0 + after.0 - before.0, self.blocked.1 + after.1 - before.1);
        let Account { tenant, depth, held, waits } = *entry.get();
        if depth > 0 && waits > 0 {
            self.nested.insert((depth, tenant, holder));
        } else if depth > 0 {
            self.nested.remove(&(depth, tenant, holder));
            if held == 0 && self.reserved.get(&(depth, tenant)) == Some(&holder) {
                self.reserved.remove(&(depth, tenant));
            }
        }
        if held + waits == 0 {
            entry.remove();
        }
    }

    fn end_wait(&mut self, operation: OperationId, claim: Claim) {
        self.account(claim.holder, |account| account.waits -= 1);
        self.hopeful.remove(&(claim.holder.unwrap_or(0), operation.generation()));
    }

    /// If no buffer can come back, takes a share beyond `count` for the oldest holder that waits.
    fn break_deadlock(&mut self) -> Option<(OperationId, Claim)> {
        self.book();
        let in_use = self.shares.in_use();
        if self.blocked.1 == 0 || self.blocked.1 < in_use {
            return None;
        }
        let singles = self.blocked.0 > 1 && in_use < self.count + OVERDRAFT;
        let (&(_, age), claim) = self.hopeful.iter().find(|((holder, _), claim)| {
            (singles || claim.need == Need::FirstChunk)
                && (self.blocked.1 >= self.shares.taken() || !self.shares.is_stalled(claim.tenant))
                && self.accounts.get(holder).is_some_and(|account| account.held > 0)
        })?;
        self.shares.withdraw((claim.tenant, age)).inspect(|_| self.shares.overdraw())
    }

    /// Takes a share beyond the pool's by the reserve of some tenant and some depth from
    /// `shallowest` on. A holder keeps that until it has given everything back.
    fn use_reserve(&mut self, shallowest: u8) -> Option<(OperationId, Claim)> {
        let from = |depth: u8, tenant: Tenant| self.nested.range((depth, tenant, 0)..).next();
        let heads = std::iter::successors(from(shallowest, 0), |it| from(it.0, it.1 + 1));
        let (&(holder, age), claim) = heads
            .map(|&(depth, tenant, oldest)| *self.reserved.get(&(depth, tenant)).unwrap_or(&oldest))
            .filter(|holder| self.accounts[holder].held < OVERDRAFT)
            .find_map(|holder| self.hopeful.range((holder, 0)..=(holder, u64::MAX)).next())?;
        self.reserved.insert((claim.depth, claim.tenant), holder);
        self.shares.withdraw((claim.tenant, age)).inspect(|_| self.shares.overdraw())
    }
}
