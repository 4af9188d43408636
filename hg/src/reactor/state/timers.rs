//! Finding operations by their deadline and by the call that they belong to.
//!
//! Most operations end long before either matters. So only its slot in the table is noted, and
//! whatever is in that slot is filed when the time of any operation may have come.

use std::collections::BTreeSet;

use petasos_bulk::OperationId;
use petasos_na::provider::Time;
use petasos_na::table::{Id, PAGE};

/// What an operation is filed by.
#[derive(Clone, Copy)]
pub(super) struct Filing {
    pub deadline: Time,
    /// The serial number of the call whose cancellation ends it too, or 0.
    pub parent: u64,
    pub filed: bool,
}

pub(super) struct Timers {
    /// The slots that may have an operation which is not filed, and whether each is among them.
    noted: Vec<u32>,
    is_noted: [bool; PAGE],
    by_deadline: BTreeSet<(Time, OperationId)>,
    by_parent: BTreeSet<(u64, Option<OperationId>)>,
    /// No deadline is earlier.
    pub due: Time,
}

impl Timers {
    pub fn new() -> Self {
        let (by_deadline, by_parent) = Default::default();
        Self {
            noted: Vec::new(),
            is_noted: [false; PAGE],
            by_deadline,
            by_parent,
            due: Time::NEVER,
        }
    }

    #[inline]
    pub fn add(&mut self, id: OperationId, filing: &mut Filing) {
        self.due = self.due.min(filing.deadline);
        if self.is_noted.get(id.slot() as usize) != Some(&true) {
            self.note(id, filing);
        }
    }

    /// Beyond the first page it is filed at once, so that filing the rest never takes long.
    #[cold]
    fn note(&mut self, id: OperationId, filing: &mut Filing) {
        match self.is_noted.get_mut(id.slot() as usize) {
            Some(is_noted) => *is_noted = true,
            None => return self.file(id, filing),
        }
        self.noted.push(id.slot());
    }

    /// A slot whose operation, if it has one, is to be filed now.
    pub fn next_noted(&mut self) -> Option<u32> {
        self.noted.pop().inspect(|slot| self.is_noted[*slot as usize] = false)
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
