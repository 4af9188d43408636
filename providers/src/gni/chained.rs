//! The borrower's side of chained GET: posts a plan's fragments, and ends them with one completion.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use petasos_na::provider::{
    Access, ConnId, Direct, Direction, Grant, Mapping, OpId, Provider, Registration, Sink, Span,
};
use petasos_na::{Error, ErrorKind, Result};

use super::layer::{Layer, MAX_OPERATIONS, Operation, closed, one_sided};
use super::plan::{Plan, Rules};
use crate::room::reserve;

/// The most bounce buffers that may be asked for.
const MAX_BUFFERS: usize = 1 << 20;
const FRAGMENTS: u64 = Plan::MAX_FRAGMENTS as u64;

/// Makes GETs of any range out of a carrier's GETs of whole words.
pub(super) struct Chained {
    rules: Rules,
    /// The memory of all bounce buffers.
    _memory: Mapping,
    registration: Registration,
    free: Vec<Span>,
    /// Operations that wait for a bounce buffer or for room on their connection, by connection and
    /// serial number. The engine's limit on operations bounds them.
    waiting: BTreeMap<(ConnId, u64), (Operation, Plan)>,
    /// Those of them that lack only a buffer, oldest first.
    starved: BTreeSet<(u64, ConnId)>,
    /// The connections that have gained room while some of theirs waited.
    relieved: BTreeSet<ConnId>,
    /// By serial number. Numbers are never reused, so a late repeat of a fragment finds nothing.
    posted: HashMap<u64, Posted>,
    next_serial: u64,
    /// How many fragments each connection has in flight.
    load: Vec<usize>,
    /// Operations that ended without being posted.
    failed: Vec<(OpId, Error)>,
}

struct Posted {
    operation: Operation,
    plan: Plan,
    /// Empty if the plan needs none.
    bounce: Span,
    /// A bit for each fragment that has not ended. Unlike a count, it is immune to repeats.
    outstanding: u8,
    /// The first error, if any.
    result: Result<()>,
}

impl Chained {
    /// Registers `buffers` bounce buffers with `carrier`, which the layer must then be put over.
    pub fn new(carrier: &mut dyn Provider, rules: Rules, buffers: usize) -> Result<Self> {
        if !(1..=MAX_BUFFERS).contains(&buffers) {
            let text = format!("transports.gni.bounce_buffers must be from 1 to {MAX_BUFFERS}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let len = rules.bounce_len();
        let (memory, mut free) = (Mapping::anonymous(buffers * len)?, Vec::new());
        reserve(&mut free, buffers)?;
        free.extend((0..buffers).filter_map(|index| memory.span().part(index * len, len)));
        // SAFETY: the layer owns the mapping, and is dropped after its carrier.
        let registration =
            unsafe { one_sided(carrier)?.register(memory.span(), Access::LocalWrite) }
                .map_err(|error| error.context("cannot register the bounce pool"))?;
        Ok(Self {
            rules,
            free,
            _memory: memory,
            registration,
            waiting: BTreeMap::new(),
            starved: BTreeSet::new(),
            relieved: BTreeSet::new(),
            posted: HashMap::new(),
            next_serial: 0,
            load: Vec::new(),
            failed: Vec::new(),
        })
    }

    /// Posts every fragment of a waiting operation, or none if there is no buffer or no room.
    fn try_post(&mut self, below: &mut dyn Provider, key @ (id, serial): (ConnId, u64)) {
        let ConnId(conn) = id;
        if self.load.len() <= conn {
            self.load.resize(conn + 1, 0);
        }
        // Small plans leave room for the largest too, or they could starve it.
        let has_room = self.load[conn] + Plan::MAX_FRAGMENTS <= MAX_OPERATIONS;
        let Some((operation, plan)) = self.waiting.get(&key).filter(|_| has_room).cloned() else {
            return;
        };
        let Some(bounce) = (if plan.bounces() { self.free.pop() } else { Some(Span::empty()) })
        else {
            self.starved.insert((serial, id));
            return;
        };
        self.waiting.remove(&key);
        self.starved.remove(&(serial, id));
        let count = plan.fragments().count();
        self.load[conn] += count;
        let outstanding = (1 << count) - 1;
        let posted = Posted { operation, plan: plan.clone(), bounce, outstanding, result: Ok(()) };
        self.posted.insert(serial, posted);

        for (index, fragment) in (0..).zip(plan.fragments()) {
            let (registration, memory, at) = match fragment.bounce {
                Some(at) => (self.registration, bounce, at),
                None => (operation.registration, operation.local, fragment.fills.start),
            };
            let fragment = Operation {
                registration,
                local: memory.split(at).1.split(fragment.len).0,
                remote: Grant { address: fragment.address, ..operation.remote },
                id: OpId::private(serial * FRAGMENTS + index),
                ..operation
            };
            // SAFETY: a plan's fragments lie apart, inside the destination or the bounce buffer, and
            // neither is given back until every fragment has ended.
            unsafe { fragment.start(below) };
        }
    }
}

/// The keys of a connection's waiting operations.
fn all_of(conn: ConnId) -> std::ops::RangeInclusive<(ConnId, u64)> {
    (conn, 0)..=(conn, u64::MAX)
}

impl Posted {
    /// Copies the wanted bytes out of the bounce buffer.
    ///
    /// # Safety
    ///
    /// Every fragment has ended, and the operation has not.
    unsafe fn copy_ends(&self) {
        for fragment in self.plan.fragments() {
            let Some(at) = fragment.bounce else { continue };
            // SAFETY: the plan keeps both ranges in bounds, and only we touch either now.
            unsafe {
                let to = self.operation.local.as_ptr().add(fragment.fills.start);
                let from = self.bounce.as_ptr().add(at + fragment.skip);
                to.copy_from_nonoverlapping(from, fragment.fills.len());
            }
        }
    }
}

// SAFETY: only an operation's own span and our bounce buffers are touched, and the operation ends
// after the last of its fragments.
unsafe impl Layer for Chained {
    fn direct(&self, below: Option<Direct>) -> Option<Direct> {
        Some(Direct { get_alignment: 1, ..below? })
    }

    fn work(&mut self, below: &mut dyn Provider, above: &mut dyn Sink) {
        for (id, error) in self.failed.drain(..) {
            above.completed(id, Err(error));
        }
        while !self.free.is_empty()
            && let Some((serial, conn)) = self.starved.pop_first()
        {
            self.try_post(below, (conn, serial));
        }
        while let Some(conn) = self.relieved.pop_first() {
            let keys: Vec<_> = self.waiting.range(all_of(conn)).map(|(key, _)| *key).collect();
            keys.into_iter().for_each(|key| self.try_post(below, key));
        }
    }

    fn has_work(&self) -> bool {
        let is_fed = !self.starved.is_empty() && !self.free.is_empty();
        is_fed || !self.relieved.is_empty() || !self.failed.is_empty()
    }

    fn closed(&mut self, conn: ConnId) {
        // Left waiting, they would be posted on the next connection that gets this id.
        for ((_, serial), (operation, _)) in self.waiting.extract_if(all_of(conn), |_, _| true) {
            self.starved.remove(&(serial, conn));
            self.failed.push((operation.id, closed()));
        }
    }

    unsafe fn start(&mut self, below: &mut dyn Provider, operation: Operation) {
        let (address, len) = (operation.remote.address, operation.local.len());
        let plan = match operation.direction {
            Direction::Pull => self.rules.plan(address, len),
            Direction::Push => Some(Plan::whole(address, len)),
        };
        let Some(plan) = plan else {
            let text = "the peer lent a range that passes the end of its address space";
            return self.failed.push((operation.id, Error::new(ErrorKind::Protocol, text)));
        };
        let key = (operation.conn, self.next_serial);
        self.next_serial += 1;
        self.waiting.insert(key, (operation, plan));
        // What came free since the last poll goes to those who waited for it.
        if self.has_work() {
            self.relieved.insert(operation.conn);
        } else {
            self.try_post(below, key);
        }
    }

    fn completed(&mut self, above: &mut dyn Sink, id: OpId, result: Result<()>) {
        let number = id.as_private().unwrap_or(u64::MAX);
        let bit = 1 << (number % FRAGMENTS);
        let mut entry = match self.posted.entry(number / FRAGMENTS) {
            Entry::Occupied(entry) if entry.get().outstanding & bit != 0 => entry,
            // A private id is never the engine's, so it will count this one and drop it.
            _ => return above.completed(OpId::private(number), result),
        };
        let posted = entry.get_mut();
        posted.outstanding &= !bit;
        if posted.result.is_ok() {
            posted.result = result;
        }
        let conn = posted.operation.conn;
        self.load[conn.0] -= 1;
        self.relieved.extend(self.waiting.range(all_of(conn)).next().map(|_| conn));
        if posted.outstanding != 0 {
            return;
        }
        let posted = entry.remove();
        if posted.result.is_ok() {
            // SAFETY: no fragment is outstanding, and the operation ends below.
            unsafe { posted.copy_ends() };
        }
        if posted.plan.bounces() {
            self.free.push(posted.bounce);
        }
        above.completed(posted.operation.id, posted.result);
    }
}
