//! Finding the peers that keep others waiting.
//!
//! A handler that waits for its caller, to move its memory or to answer a call, holds on to its place,
//! its worker and its buffers. While anything waits for one of those, a patrol looks at such callers.
//! One that it finds stalled goes last, and the others get stand-ins for what it holds. So it is with a
//! caller whose handles lead to a third engine that has stalled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::Stock;
use petasos_na::log;
use petasos_na::provider::Time;
use petasos_na::table::Id;

use super::operations::Stage;
use super::parts::Parts;

const INTERVAL: Duration = Duration::from_millis(100);
/// A peer has stalled if this many patrols in a row find that nothing of it has got any further.
const STRIKES: u8 = 2;

pub(super) struct Patrol {
    pub due: Time,
    /// The pools that have had waiters since the last patrol, by the id of their arena.
    pools: BTreeMap<u64, Stock>,
}

impl Patrol {
    pub fn new() -> Self {
        Self { due: Time::NEVER, pools: BTreeMap::new() }
    }

    /// Notes that something waits, perhaps for a buffer of `pool`.
    pub fn summon(&mut self, pool: Option<&Stock>, now: Time) {
        self.due = self.due.min(now + INTERVAL);
        if let Some(pool) = pool {
            self.pools.entry(pool.arena().id()).or_insert_with(|| pool.clone());
        }
    }

    /// Says who has stalled to all that is shared. It returns the pools, which may now be able to
    /// serve some waiters, and which must be dropped outside the lock.
    pub fn run(
        &mut self,
        Parts { links, operations, admission, cx, .. }: &mut Parts,
    ) -> Vec<Stock> {
        let mut stalled = BTreeSet::new();
        links.agenda.awaited.retain(|id| {
            let Some(link) = links.table.get_mut(*id) else { return false };
            let awaited = link.session.serving() > 0 || link.session.accesses().next().is_some();
            let held_up = link.session.is_held_up() && awaited;
            link.strikes = if held_up { link.strikes.saturating_add(1) } else { 0 };
            if link.strikes == STRIKES {
                let peer = link.peer.as_ref().map(ToString::to_string).unwrap_or_default();
                log!(debug, peer, "a peer has stalled, so others get stand-ins for what it holds");
            }
            if link.strikes >= STRIKES {
                stalled.insert(id.slot());
                stalled.extend(link.session.accesses().filter_map(|id| {
                    let Stage::Access(.., tenant) = operations.running(id)?.stage else {
                        return None;
                    };
                    tenant
                }));
            }
            awaited
        });
        let serving = |tenant: &_| Some(links.table.occupant_mut(*tenant)?.1.session.serving());
        let calls = stalled.iter().filter_map(serving).sum();
        let (stalled, pools) = (Arc::new(stalled), self.pools.values().cloned().collect());
        admission.set_stalled(&stalled, calls, cx.limits.max_calls);
        self.pools.retain(|_, pool| {
            pool.set_stalled(&stalled);
            pool.waiters() > 0 || !stalled.is_empty()
        });
        // Without a peer to suspect, the next handler that waits for one brings the patrol back.
        // Only a patrol lets go of a pool.
        let suspects = !links.agenda.awaited.is_empty();
        let needed = !stalled.is_empty() || self.has_waiters(suspects && admission.has_waiters());
        self.due = if needed { cx.now + INTERVAL } else { Time::NEVER };
        pools
    }

    /// Whether anything waits, given whether any call does.
    pub fn has_waiters(&self, calls: bool) -> bool {
        calls || !self.pools.is_empty()
    }

    /// Ends the patrols, and returns what to drop outside the lock.
    pub fn close(&mut self) -> Self {
        std::mem::replace(self, Self::new())
    }
}
