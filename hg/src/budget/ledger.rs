//! A budget, and each core's allowance of it.
//!
//! A core draws a batch more than it needs, and keeps what its work gives back. It returns that when
//! it goes to sleep, or when the budget is under pressure. Cores that wait take turns.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use super::sync::atomic::AtomicU32;
use super::sync::{Mutex, MutexGuard};

/// The most that a core draws beyond its need.
const MAX_BATCH: u64 = 1 << 20;

/// How many of an engine's budgets are under pressure. Each round reads it, so it has its own line.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Pressure(AtomicU32);

impl Pressure {
    /// A core that must see a change is woken through its lock, which orders this.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

pub(crate) struct Budget {
    batch: u64,
    /// With less than this free it is under pressure, even if no core waits.
    low: u64,
    pressure: Arc<Pressure>,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    free: u64,
    accounts: Vec<Account>,
    /// The cores that want more, in the order of their turns.
    queue: VecDeque<usize>,
    pressed: bool,
}

#[derive(Clone, Default)]
struct Account {
    /// What the core has, and what has been set aside for it since it last came.
    held: u64,
    granted: u64,
    wanted: u64,
}

impl Budget {
    /// For work that can wait, `low` is 0. Other work is refused at once, so for that the cores must
    /// return what they can spare before the budget runs out.
    pub fn new(total: u64, low: u64, cores: usize, pressure: Arc<Pressure>) -> Arc<Self> {
        let accounts = vec![Account::default(); cores];
        let ledger = Ledger { free: total, accounts, queue: VecDeque::new(), pressed: false };
        let batch = (total / 8 / cores as u64).min(MAX_BATCH);
        Arc::new(Self { batch, low, pressure, ledger: Mutex::new(ledger) })
    }

    /// What it shares with the engine's other budgets.
    pub fn pressure(&self) -> Arc<Pressure> {
        self.pressure.clone()
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether the pressure has just begun.
    fn note_pressure(&self, ledger: &mut Ledger) -> bool {
        let pressed = !ledger.queue.is_empty() || ledger.free < self.low;
        match (std::mem::replace(&mut ledger.pressed, pressed), pressed) {
            (false, true) => _ = self.pressure.0.fetch_add(1, Relaxed),
            (true, false) => _ = self.pressure.0.fetch_sub(1, Relaxed),
            _ => return false,
        }
        pressed
    }
}

impl Ledger {
    /// Sets what is free aside for the cores that wait, and tells `wake` of each.
    fn share_out(&mut self, mut wake: impl FnMut(usize)) {
        while self.free > 0
            && let Some(core) = self.queue.pop_front()
        {
            let account = &mut self.accounts[core];
            let share = (self.free / (self.queue.len() as u64 + 1)).clamp(1, account.wanted);
            if account.granted == 0 {
                wake(core);
            }
            (account.granted, account.wanted) = (account.granted + share, account.wanted - share);
            self.free -= share;
            self.queue.extend((account.wanted > 0).then_some(core));
        }
    }
}

/// What one core may use.
pub(crate) struct Allowance {
    held: Cell<u64>,
    /// The budget and the core, unless this is all there is.
    source: Option<(Arc<Budget>, usize)>,
    /// Whether the core has asked for more than it got, and will be woken for it.
    queued: bool,
}

impl Allowance {
    pub fn whole(total: u64) -> Self {
        Self { held: total.into(), source: None, queued: false }
    }

    pub fn of(budget: &Arc<Budget>, core: usize) -> Self {
        Self { held: 0.into(), source: Some((budget.clone(), core)), queued: false }
    }

    pub fn held(&self) -> u64 {
        self.held.get()
    }

    /// Whether more can be had by [`rebalance`](Self::rebalance), and has not been asked for.
    pub fn may_ask(&self) -> bool {
        self.source.is_some() && !self.queued
    }

    /// Whether the core may use so much in all. It draws more if no other core waits.
    #[inline]
    pub fn covers(&self, amount: u64) -> bool {
        amount <= self.held() || self.draw(amount - self.held())
    }

    #[cold]
    fn draw(&self, need: u64) -> bool {
        let Some((budget, core)) = &self.source else { return false };
        let mut ledger = budget.ledger();
        if ledger.free < need {
            return false;
        }
        let drawn = ledger.free.min(need + budget.batch);
        ledger.free -= drawn;
        ledger.accounts[*core].held += drawn;
        self.held.set(self.held() + drawn);
        budget.note_pressure(&mut ledger);
        true
    }

    /// Returns what the core can spare beyond what it has `used`, and asks for as much as it has
    /// `waiting`, which it should use at once. The cores that `wake` is told of must do the same.
    pub fn rebalance(&mut self, used: u64, waiting: u64, mut wake: impl FnMut(usize)) {
        let Some((budget, core)) = &self.source else { return };
        let (core, spare) = (*core, self.held().saturating_sub(used));
        // Where nothing can wait, no core needs the last of it.
        let kept = if budget.low == 0 && budget.pressure.is_on() { 0 } else { budget.batch };
        if !self.queued && (waiting..=kept).contains(&spare) {
            return;
        }
        let mut ledger = budget.ledger();
        let Ledger { free, accounts, queue, .. } = &mut *ledger;
        let account = &mut accounts[core];
        let (returned, granted) = (spare - spare.min(kept), account.granted.min(waiting));
        *free += returned + account.granted - granted;
        (account.held, account.granted) = (account.held - returned, granted);
        let wanted = waiting.saturating_sub(granted + spare - returned);
        match (std::mem::replace(&mut account.wanted, wanted), wanted) {
            (0, 1..) => queue.push_back(core),
            (1.., 0) => queue.retain(|other| *other != core),
            _ => {}
        }
        let mut wake = |other| {
            if other != core {
                wake(other)
            }
        };
        ledger.share_out(&mut wake);
        let account = &mut ledger.accounts[core];
        account.held += std::mem::take(&mut account.granted);
        self.held.set(account.held);
        self.queued = account.wanted > 0;
        if budget.note_pressure(&mut ledger) {
            let holders = ledger.accounts.iter().enumerate().filter(|(_, it)| it.held > 0);
            holders.for_each(|(other, _)| wake(other));
        }
    }
}
