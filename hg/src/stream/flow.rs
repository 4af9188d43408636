//! The state of one end of a stream, and the messages between the two.

use std::collections::VecDeque;

use petasos_na::{Error, Result};
use serde::{Deserialize, Serialize};

use super::share::Share;
use crate::bytes::Bytes;
use crate::rpc::Rpc;

/// An item may be sent while less than this has been sent and not taken.
pub(super) const WINDOW: u64 = 64 << 10;
/// What an item counts beyond its length.
const OVERHEAD: u64 = 48;

/// A random number that the subscriber picks.
pub(super) type StreamId = [u8; 16];

/// The reply to this and to [`TAKEN`] says whether the other end still has the stream.
pub(super) const ITEMS: Rpc<Batch, bool> = Rpc::new("petasos.stream.items");
/// How much the subscriber has taken in all, or `None` if it has left.
pub(super) const TAKEN: Rpc<(StreamId, Option<u64>), bool> = Rpc::new("petasos.stream.taken");

#[derive(Serialize, Deserialize)]
pub(super) struct Batch {
    pub id: StreamId,
    /// Each is encoded as a reply. Only the last of a stream can be an error.
    pub items: VecDeque<Bytes>,
    pub end: Option<Result<()>>,
}

#[derive(Default)]
pub(super) struct Flow {
    /// What has yet to be sent on, or taken.
    pub items: VecDeque<Bytes>,
    /// What the large ones among them hold of the memory for such.
    pub held: Vec<Share>,
    /// What follows them.
    pub end: Option<Result<()>>,
    /// The weight of all items so far, and of those that the subscriber has taken.
    added: u64,
    pub taken: u64,
}

fn weight(item: &Bytes) -> u64 {
    item.len() as u64 + OVERHEAD
}

impl Flow {
    pub fn has_room(&self) -> bool {
        self.added - self.taken < WINDOW
    }

    pub fn add(&mut self, item: Bytes) {
        self.added += weight(&item);
        self.items.push_back(item);
    }

    pub fn take(&mut self) -> Option<Bytes> {
        self.items.pop_front().inspect(|item| self.taken += weight(item))
    }

    /// Whether the sender should hear of what has been taken since `reported`.
    pub fn is_worth_reporting(&self, reported: u64) -> bool {
        self.taken - reported >= WINDOW / 2
    }

    /// Takes the subscriber's word, as far as that is about items which have left.
    pub fn on_taken(&mut self, taken: u64) {
        let sent = self.added - self.items.iter().map(weight).sum::<u64>();
        self.taken = taken.clamp(self.taken, sent);
    }

    /// Only the first end counts.
    pub fn finish(&mut self, end: Result<()>) {
        self.end.get_or_insert(end);
    }

    pub fn fail(&mut self, error: Error) {
        self.finish(Err(error));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subscriber_cannot_make_room_by_claiming_what_has_not_left() {
        let mut flow = Flow::default();
        flow.add(vec![0; WINDOW as usize].into());
        flow.on_taken(u64::MAX);
        assert!(!flow.has_room());
        flow.items.clear();
        flow.on_taken(u64::MAX);
        assert!(flow.has_room());
    }
}
