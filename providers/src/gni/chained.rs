//! The borrower's side of chained GET: posts a plan's pieces, and ends them with one completion.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::mem;

use petasos_na::provider::{
    Access, Caps, ConnId, Direct, Direction, Grant, Mapping, OpId, Provider, Registration, Sink,
    Span,
};
use petasos_na::{Error, ErrorKind, Result};

use super::layer::{Layer, MAX_OPERATIONS, Operation, closed, one_sided};
use super::plan::{Plan, Rules};

/// The most bounce buffers that may be asked for.
const MAX_BUFFERS: usize = 1 << 20;
const PIECES: u64 = Plan::MAX_PIECES as u64;

/// Makes GETs of any range out of a carrier's GETs of whole words.
pub(super) struct Chained {
    rules: Rules,
    /// The memory of all bounce buffers.
    _memory: Mapping,
    registration: Registration,
    free: Vec<Span>,
    /// Operations that wait for a bounce buffer or for room on their connection, oldest first. The
    /// engine's limit on operations bounds them.
    waiting: VecDeque<(Operation, Plan)>,
    /// Whether a buffer or room came free since `waiting` was last tried.
    retry: bool,
    /// By serial number. Numbers are never reused, so a late repeat of a piece finds nothing.
    posted: HashMap<u64, Posted>,
    next_serial: u64,
    /// How many pieces each connection has in flight.
    load: Vec<usize>,
    /// Operations that ended without being posted.
    failed: Vec<(OpId, Error)>,
}

struct Posted {
    operation: Operation,
    plan: Plan,
    /// Empty if the plan needs none.
    bounce: Span,
    /// A bit for each piece that has not ended. Unlike a count, it is immune to repeats.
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
        let (memory, _) = Mapping::create("petasos-bounce", buffers * len)?;
        // SAFETY: the layer owns the mapping, and is dropped after its carrier.
        let registration =
            unsafe { one_sided(carrier)?.register(memory.span(), Access::LocalWrite) }
                .map_err(|error| error.context("cannot register the bounce pool"))?;
        Ok(Self {
            rules,
            free: (0..buffers).filter_map(|index| memory.span().part(index * len, len)).collect(),
            _memory: memory,
            registration,
            waiting: VecDeque::new(),
            retry: false,
            posted: HashMap::new(),
            next_serial: 0,
            load: Vec::new(),
            failed: Vec::new(),
        })
    }

    /// Posts every piece of `plan`, or none if there is no buffer or no room.
    fn try_post(&mut self, below: &mut dyn Provider, operation: Operation, plan: &Plan) -> bool {
        let ConnId(conn) = operation.conn;
        if self.load.len() <= conn {
            self.load.resize(conn + 1, 0);
        }
        // Small plans leave room for the largest too, or they could starve it.
        if self.load[conn] + Plan::MAX_PIECES > MAX_OPERATIONS {
            return false;
        }
        let Some(bounce) = (if plan.bounces() { self.free.pop() } else { Some(Span::empty()) })
        else {
            return false;
        };
        let (serial, count) = (self.next_serial, plan.pieces().count());
        self.next_serial += 1;
        self.load[conn] += count;
        let outstanding = (1 << count) - 1;
        let posted = Posted { operation, plan: plan.clone(), bounce, outstanding, result: Ok(()) };
        self.posted.insert(serial, posted);

        for (index, piece) in (0..).zip(plan.pieces()) {
            let (registration, memory, at) = match piece.bounce {
                Some(at) => (self.registration, bounce, at),
                None => (operation.registration, operation.local, piece.fills.start),
            };
            let piece = Operation {
                registration,
                local: Span::new(memory.as_ptr().wrapping_add(at), piece.len),
                remote: Grant { address: piece.address, ..operation.remote },
                id: OpId::private(serial * PIECES + index),
                ..operation
            };
            // SAFETY: a plan's pieces lie apart, inside the destination or the bounce buffer, and
            // neither is given back until every piece has ended.
            unsafe { piece.start(below) };
        }
        true
    }
}

impl Posted {
    /// Copies the wanted bytes out of the bounce buffer.
    ///
    /// # Safety
    ///
    /// Every piece has ended, and the operation has not.
    unsafe fn copy_ends(&self) {
        for piece in self.plan.pieces() {
            let Some(at) = piece.bounce else { continue };
            // SAFETY: the plan keeps both ranges in bounds, and only we touch either now.
            unsafe {
                let to = self.operation.local.as_ptr().add(piece.fills.start);
                let from = self.bounce.as_ptr().add(at + piece.skip);
                to.copy_from_nonoverlapping(from, piece.fills.len());
            }
        }
    }
}

// SAFETY: only an operation's own span and our bounce buffers are touched, and the operation ends
// after the last of its pieces.
unsafe impl Layer for Chained {
    fn caps(&self, below: Caps) -> Caps {
        Caps { direct: below.direct.map(|direct| Direct { get_alignment: 1, ..direct }), ..below }
    }

    fn work(&mut self, below: &mut dyn Provider, above: &mut dyn Sink) {
        for (id, error) in self.failed.drain(..) {
            above.completed(id, Err(error));
        }
        if mem::take(&mut self.retry) {
            let mut waiting = mem::take(&mut self.waiting);
            waiting.retain(|(operation, plan)| !self.try_post(below, *operation, plan));
            self.waiting = waiting;
        }
    }

    fn has_work(&self) -> bool {
        self.retry || !self.failed.is_empty()
    }

    fn closed(&mut self, conn: ConnId) {
        // Left waiting, they would be posted on the next connection that gets this id.
        self.waiting.retain(|(operation, _)| {
            if operation.conn == conn {
                self.failed.push((operation.id, closed()));
            }
            operation.conn != conn
        });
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
        // What came free since the last poll goes to those who waited for it.
        if self.retry || !self.try_post(below, operation, &plan) {
            self.waiting.push_back((operation, plan));
        }
    }

    fn completed(&mut self, above: &mut dyn Sink, id: OpId, result: Result<()>) {
        let number = id.as_private().unwrap_or(u64::MAX);
        let bit = 1 << (number % PIECES);
        let mut entry = match self.posted.entry(number / PIECES) {
            Entry::Occupied(entry) if entry.get().outstanding & bit != 0 => entry,
            // A private id is never the engine's, so it will count this one and drop it.
            _ => return above.completed(OpId::private(number), result),
        };
        let posted = entry.get_mut();
        posted.outstanding &= !bit;
        if posted.result.is_ok() {
            posted.result = result;
        }
        self.load[posted.operation.conn.0] -= 1;
        self.retry = !self.waiting.is_empty();
        if posted.outstanding != 0 {
            return;
        }
        let posted = entry.remove();
        if posted.result.is_ok() {
            // SAFETY: no piece is outstanding, and the operation ends below.
            unsafe { posted.copy_ends() };
        }
        if posted.plan.bounces() {
            self.free.push(posted.bounce);
        }
        above.completed(posted.operation.id, posted.result);
    }
}
