//! The copies to and from files and devices, on their way to threads that may wait for those.
//!
//! A link has one copy under way at a time, so its copies keep their order, and a slow disk ties up
//! one thread for each link that uses it. They need no worker, as every worker may be waiting for them.

use std::collections::{BTreeMap, VecDeque};

use petasos_bulk::LinkId;
use petasos_bulk::protocol::StagingJob;

/// The most that one core has under way. Further links take turns.
const MAX_RUNNING: usize = 64;

#[derive(Default)]
pub(super) struct Copies {
    /// Each link that has one under way or in line, with those that have not begun.
    waiting: BTreeMap<LinkId, VecDeque<StagingJob>>,
    /// The links that have none under way, in the order of their turns.
    line: VecDeque<LinkId>,
}

impl Copies {
    pub fn add(&mut self, job: StagingJob) {
        let link = job.fragment.link;
        let queue = self.waiting.entry(link).or_insert_with(|| {
            self.line.push_back(link);
            VecDeque::new()
        });
        queue.push_back(job);
    }

    /// A copy that may begin now.
    pub fn next(&mut self) -> Option<StagingJob> {
        let running = self.waiting.len() - self.line.len();
        let link = self.line.pop_front_if(|_| running < MAX_RUNNING)?;
        self.waiting.get_mut(&link)?.pop_front()
    }

    /// Notes that the copy of `link` has ended.
    pub fn done(&mut self, link: LinkId) {
        match self.waiting.get(&link) {
            Some(queue) if !queue.is_empty() => self.line.push_back(link),
            _ => _ = self.waiting.remove(&link),
        }
    }
}
