//! How much each peer holds of something that all streams share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::mutex::lock;
use crate::session::PeerId;

/// What is held in all, and by each peer.
#[derive(Default)]
pub(super) struct Shares(Mutex<(u64, BTreeMap<PeerId, u64>)>);

/// Dropping it gives it back.
pub(super) struct Share(Arc<Shares>, PeerId, u64);

impl Shares {
    /// A peer may have only as much of `limit` as it leaves free.
    pub fn take(self: &Arc<Self>, peer: PeerId, amount: u64, limit: u64) -> Option<Share> {
        let (total, each) = &mut *lock(&self.0);
        (*total + each.get(&peer).unwrap_or(&0) < limit).then(|| {
            *total += amount;
            *each.entry(peer).or_default() += amount;
            Share(self.clone(), peer, amount)
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let (total, each) = &mut *lock(&self.0.0);
        *total -= self.2;
        each.entry(self.1).and_modify(|held| *held -= self.2);
        each.extract_if(self.1..=self.1, |_, held| *held == 0).for_each(drop);
    }
}
