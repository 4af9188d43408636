//! One-sided access on a simulated network, and the faults of its completions.

use std::collections::BTreeSet;

use petasos_na::provider::{
    Access, ConnId, Direction, ErrorExt, Fence, Grant, OpId, Registration, Span,
};
use petasos_na::{Error, ErrorKind, Result};

use super::faults::flip;
use super::links::EndId;
use super::state::{Event, NodeId, Report, State};

/// The vendor code of a simulated error completion.
const VENDOR_CODE: i32 = 0x14;
/// The most grants, and the most operations, that a connection may have.
const LIMIT: usize = 128;

pub(super) struct Registered {
    span: Span,
    access: Access,
    operations: usize,
    /// Where its grants are in the network's table, if they have not ended with their link.
    grants: BTreeSet<(EndId, u64)>,
}

pub(super) struct Lent {
    pub owner: NodeId,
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
        let registered = Registered { span, access, operations: 0, grants: BTreeSet::new() };
        Ok(Registration(self.node(node).registrations.insert(registered)))
    }

    pub fn deregister(&mut self, node: NodeId, registration: Registration) {
        let ended = self.node(node).registrations.try_remove(registration.0);
        if ended.as_ref().is_none_or(|ended| ended.operations > 0) {
            self.violated("ended a registration twice, or under an operation");
        }
        ended.iter().flat_map(|ended| &ended.grants).for_each(|key| _ = self.grants.remove(key));
    }

    pub fn recall(&mut self, node: NodeId, conn: ConnId, key: u64) {
        if let Some(&end) = self.node(node).conns.get(conn.0)
            && let Some(lent) = self.grants.remove(&(end, key))
        {
            self.node(node).registrations[lent.registration.0].grants.remove(&(end, key));
        }
    }

    /// Counts an operation in or out. Returns how many its link then has.
    fn count(&mut self, node: NodeId, operation: Operation, change: isize) -> usize {
        if let Some(registered) = self.node(node).registrations.get_mut(operation.registration.0) {
            registered.operations = registered.operations.saturating_add_signed(change);
        }
        let Some(end) = self.ends.get_mut(&operation.end) else { return 0 };
        end.operations = end.operations.saturating_add_signed(change);
        end.operations
    }

    /// What `registration` is for, if `span` lies inside it.
    fn access_to(
        &mut self,
        node: NodeId,
        registration: Registration,
        span: Span,
    ) -> Option<Access> {
        let found = self.node(node).registrations.get(registration.0);
        let access = found.and_then(|whole| whole.span.offset_of(span).map(|_| whole.access));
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
        self.grants.insert((end, key), Lent { owner, registration, span, access });
        self.node(owner).registrations[registration.0].grants.insert((end, key));
        // A real address would differ between two runs of one seed.
        Some(Grant { address: 0, key, extra: 0 })
    }

    pub fn start(&mut self, node: NodeId, id: OpId, operation: Operation) {
        self.access_to(node, operation.registration, operation.local);
        let repeated = self.node(node).operations.insert(id, operation).is_some();
        if repeated || self.count(node, operation, 1) > LIMIT {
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
        if let Some(operation) = self.node(node).operations.remove(&id) {
            self.count(node, operation, -1);
        }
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
        let grant = self.grants.get(&(end.other(), remote.key));
        let fenced = match owner.fabric.fence() {
            Some(Fence::Close) => !self.ends.contains_key(&end.other()),
            Some(Fence::None) => false,
            Some(Fence::Revoke) | None => true,
        };
        let span = grant
            .filter(|grant| grant.access == needed)
            .and_then(|grant| grant.span.part(remote.address.try_into().ok()?, local.len()));
        if grant.is_none() && !fenced {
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
        // grant is in the table. Both end under the network's lock, which we hold.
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
