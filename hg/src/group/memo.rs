//! A member's own answers to recent broadcasts, so that one which comes twice runs once.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use petasos_na::Result;

use crate::bytes::Bytes;
use crate::task::Watch;

const MAX_ANSWERS: usize = 4096;
const MAX_BYTES: usize = 16 << 20;
const MAX_ROOTS: usize = 1 << 16;

type Name = (u128, u64);
/// Empty while the handler runs.
pub(super) type Slot = Arc<Watch<Option<Result<Bytes>>>>;

pub(super) enum Recall {
    New(Slot),
    Known(Slot),
    /// It may have run.
    Forgotten,
}

#[derive(Default)]
pub(super) struct Memo {
    /// Each with its length; and their names, oldest first.
    answers: BTreeMap<Name, (Slot, usize)>,
    order: VecDeque<Name>,
    bytes: usize,
    /// For each root, the highest number that has been forgotten; and the roots, oldest first.
    floors: BTreeMap<u128, u64>,
    roots: VecDeque<u128>,
}

impl Memo {
    pub fn recall(&mut self, name @ (root, number): Name) -> Recall {
        if let Some((slot, _)) = self.answers.get(&name) {
            return Recall::Known(slot.clone());
        }
        if self.floors.get(&root).is_some_and(|floor| number <= *floor) {
            return Recall::Forgotten;
        }
        let slot = Arc::new(Watch::new(None));
        self.answers.insert(name, (slot.clone(), 0));
        self.order.push_back(name);
        self.trim();
        Recall::New(slot)
    }

    /// Notes how long an answer has turned out to be.
    pub fn weigh(&mut self, name: Name, len: usize) {
        if let Some((_, weight)) = self.answers.get_mut(&name) {
            (*weight, self.bytes) = (len, self.bytes + len);
            self.trim();
        }
    }

    fn trim(&mut self) {
        while (self.order.len() > MAX_ANSWERS || self.bytes > MAX_BYTES)
            && let Some(name @ (root, number)) = self.order.pop_front()
        {
            self.bytes -= self.answers.remove(&name).map_or(0, |(_, len)| len);
            let floor = self.floors.entry(root).or_insert_with(|| {
                self.roots.push_back(root);
                number
            });
            *floor = number.max(*floor);
            if self.roots.len() > MAX_ROOTS {
                self.roots.pop_front().and_then(|root| self.floors.remove(&root));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_dropped_for_room_is_never_taken_for_new() {
        let mut memo = Memo::default();
        for number in 0..=MAX_ANSWERS as u64 {
            assert!(matches!(memo.recall((1, number)), Recall::New(_)));
        }
        assert!(matches!(memo.recall((1, 0)), Recall::Forgotten));
        assert!(matches!(memo.recall((1, 1)), Recall::Known(_)));
        memo.weigh((1, 2), MAX_BYTES + 1);
        assert!(matches!(memo.recall((1, 2)), Recall::Forgotten));
        assert!(matches!(memo.recall((2, 0)), Recall::New(_)));
        assert_eq!(memo.bytes, 0);
    }
}
