//! Finding operations by their deadline and by the call that they belong to.
//!
//! Most operations end long before either matters. So a new one is only noted in a list, and is filed
//! in order if it is still there when the list fills up or its time may have come.

use std::collections::BTreeSet;

use petasos_bulk::OperationId;
use petasos_na::provider::Time;

/// The most operations that wait to be filed.
const UNFILED: usize = 1024;

/// What an operation is filed by.
#[derive(Clone, Copy)]
pub(super) struct Filing {
    pub deadline: Time,
    /// The serial number of the call whose cancellation ends it too, or 0.
    pub parent: u64,
    pub filed: bool,
}

pub(super) struct Timers {
    /// Some have ended meanwhile.
    pub unfiled: Vec<OperationId>,
    by_deadline: BTreeSet<(Time, OperationId)>,
    by_parent: BTreeSet<(u64, Option<OperationId>)>,
    /// No deadline is earlier.
    pub due: Time,
}

impl Timers {
    pub fn new() -> Self {
        let (by_deadline, by_parent) = Default::default();
        Self { unfiled: Vec::with_capacity(UNFILED), by_deadline, by_parent, due: Time::NEVER }
    }

    /// Notes a new operation, and returns whether the list is full.
    #[inline]
    pub fn note(&mut self, id: OperationId, deadline: Time) -> bool {
        self.due = self.due.min(deadline);
        self.unfiled.push(id);
        self.unfiled.len() == UNFILED
    }

    pub fn is_half_full(&self) -> bool {
        2 * self.unfiled.len() >= UNFILED
    }

    pub fn file(&mut self, id: OperationId, filing: &mut Filing) {
        filing.filed = true;
        self.due = self.due.min(filing.deadline);
        self.by_deadline.insert((filing.deadline, id));
        if filing.parent != 0 {
            self.by_parent.insert((filing.parent, Some(id)));
        }
    }

    #[cold]
    pub fn remove(&mut self, id: OperationId, filing: &mut Filing) {
        filing.filed = false;
        self.by_deadline.remove(&(filing.deadline, id));
        self.by_parent.remove(&(filing.parent, Some(id)));
    }

    /// A filed operation whose deadline has passed. With none unfiled, `due` is exact after this.
    pub fn expired(&mut self, now: Time) -> Option<OperationId> {
        let first = self.by_deadline.first().copied();
        self.due = first.map_or(Time::NEVER, |(deadline, _)| deadline);
        first.filter(|(deadline, _)| *deadline <= now).map(|(_, id)| id)
    }

    /// A filed operation that belongs to `parent`.
    pub fn child_of(&self, parent: u64) -> Option<OperationId> {
        self.by_parent.range((parent, None)..(parent + 1, None)).next()?.1
    }
}
