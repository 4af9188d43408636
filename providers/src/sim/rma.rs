//! One-sided access on a simulated network, and the faults of its completions.

use petasos_na::provider::{
    Access, ConnId, Direction, ErrorExt, Fence, Grant, OpId, Registration, Span,
};
use petasos_na::{Error, ErrorKind, Result};

use super::faults::flip;
use super::links::EndId;
use super::state::{Event, NodeId, Report, State};

/// The vendor code of a simulated error completion.
const VENDOR_CODE: i32 = 0x14;
/// The most loans, and the most operations, that a connection may have.
const LIMIT: usize = 128;

pub(super) struct Loan {
    pub owner: NodeId,
    pub end: EndId,
    registration: Registration,
    span: Span,
    access: Access,
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub end: EndId,
    pub direction: Direction,
    pub registration: Registration,
    pub local: Span,
    pub remote: Grant,
}

impl State {
    pub fn register(&mut self, node: NodeId, span: Span, access: Access) -> Result<Registration> {
        if self.dice.chance(self.faults.failed_registrations) {
            let text = "the simulation refused to register the memory";
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        Ok(Registration(self.node(node).registrations.insert((span, access))))
    }

    pub fn deregister(&mut self, node: NodeId, registration: Registration) {
        let owner = self.node(node);
        let busy = owner.operations.values().any(|started| started.registration == registration);
        if owner.registrations.try_remove(registration.0).is_none() || busy {
            self.violated("ended a registration twice, or under an operation");
        }
        self.loans.retain(|_, loan| (loan.owner, loan.registration) != (node, registration));
    }

    /// What `registration` is for, if `span` lies inside it.
    fn access_to(
        &mut self,
        node: NodeId,
        registration: Registration,
        span: Span,
    ) -> Option<Access> {
        let found = self.node(node).registrations.get(registration.0).copied();
        let access = found.and_then(|(whole, access)| whole.offset_of(span).map(|_| access));
        if access.is_none() {
            self.violated("used memory outside its registration");
        }
        access
    }

    pub fn lend(
        &mut self,
        owner: NodeId,
        conn: ConnId,
        registration: Registration,
        span: Span,
    ) -> Option<Grant> {
        let (end, access) = (self.end_of(owner, conn)?, self.access_to(owner, registration, span)?);
        if self.node(owner).killed {
            return None;
        }
        let key = self.serial();
        self.loans.insert(key, Loan { owner, end, registration, span, access });
        // A real address would differ between two runs of one seed.
        Some(Grant { address: 0, key, extra: 0 })
    }

    pub fn start(&mut self, node: NodeId, id: OpId, operation: Operation) {
        self.access_to(node, operation.registration, operation.local);
        let operations = &mut self.node(node).operations;
        let repeated = operations.insert(id, operation).is_some();
        if repeated
            || operations.values().filter(|other| other.end == operation.end).count() > LIMIT
        {
            self.violated("started an operation twice, or too many of them");
        }
        let at = self.within(self.faults.delay);
        self.schedule(node, at, Event::Access(id));
    }

    /// Moves the bytes of an operation, and sends its completion on its way.
    pub fn access(&mut self, node: NodeId, id: OpId) -> Option<Report> {
        let operation = *self.node(node).operations.get(&id)?;
        let result = self.remote_span(operation).and_then(|remote| self.copy(operation, remote));
        let late = self.dice.chance(self.faults.late_completions);
        let at = self.within(if late { self.faults.lateness } else { self.faults.delay });
        self.schedule(node, at, Event::Completion(id, result));
        None
    }

    pub fn complete(&mut self, node: NodeId, id: OpId, result: Result<()>) -> Option<Report> {
        self.node(node).operations.remove(&id);
        if self.dice.chance(self.faults.repeated_completions) {
            let at = self.within(self.faults.lateness);
            self.schedule(node, at, Event::Stray(id));
        }
        if self.dice.chance(self.faults.forged_completions) {
            // Another engine's id is the most convincing forgery.
            let foreign = self.nodes.values().find_map(|other| other.operations.keys().next());
            let forged = foreign.copied().filter(|_| self.dice.chance(0.5));
            let forged = forged.unwrap_or_else(|| OpId::private(self.dice.next()));
            self.schedule(node, self.now, Event::Stray(forged));
        }
        Some(Report::Completed(id, result))
    }

    /// The peer's memory that `operation` names, if the peer has lent it for that.
    fn remote_span(&mut self, operation: Operation) -> Result<Span> {
        let Operation { end, direction, local, remote, .. } = operation;
        let down = || Error::new(ErrorKind::Disconnected, "the link ended during the transfer");
        let peer = self.ends.get(&end).filter(|_| self.is_open(end)).ok_or_else(down)?.peer;
        let owner = self.nodes.get(&peer).filter(|owner| !owner.killed).ok_or_else(down)?;
        let needed = match direction {
            Direction::Pull => Access::RemoteRead,
            Direction::Push => Access::RemoteWrite,
        };
        let loan = self.loans.get(&remote.key);
        let fenced = match owner.fabric.fence() {
            Some(Fence::Close) => !self.ends.contains_key(&end.other()),
            Some(Fence::None) => false,
            Some(Fence::Revoke) | None => true,
        };
        let span = loan
            .filter(|loan| loan.end == end.other() && loan.access == needed)
            .and_then(|loan| loan.span.part(remote.address.try_into().ok()?, local.len()));
        if loan.is_none() && !fenced {
            // A real fabric of this kind would have gone on to read freed memory.
            self.violated("took back lent memory without a fence");
        }
        span.ok_or_else(|| {
            let text = "remote access error. The owner may have reclaimed the memory";
            Error::new(ErrorKind::Revoked, text)
        })
    }

    fn copy(&mut self, operation: Operation, remote: Span) -> Result<()> {
        let (from, to) = match operation.direction {
            Direction::Pull => (remote, operation.local),
            Direction::Push => (operation.local, remote),
        };
        let fails = self.dice.chance(self.faults.error_completions);
        let len = if fails { to.len() / 2 } else { to.len() };
        // SAFETY: the local span is valid until the operation completes, and the lent one while its
        // loan is in the table. Both end under the network's lock, which we hold.
        unsafe { to.as_ptr().copy_from(from.as_ptr(), len) };
        if let roll @ Some(_) = self.dice.flip(self.faults.flipped_bits) {
            // SAFETY: as above.
            flip(unsafe { to.as_mut_slice() }, roll);
        }
        if fails {
            let text = format!("simulated error completion (vendor code {VENDOR_CODE:#x})");
            return Err(Error::new(ErrorKind::Fabric, text).with_vendor_code(VENDOR_CODE));
        }
        Ok(())
    }
}
