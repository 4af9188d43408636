//! One-sided access between two sides, which panics if the protocol breaks its promises to `Rma`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use petasos_na::provider::{
    Access, Arena, ConnId, Direct, Direction, Fence, Grant, Landing, OpId, Registration, Rma, Span,
};
use petasos_na::{Error, ErrorKind, Result};

use crate::protocol::Endpoints;

pub const THRESHOLD: usize = 1024;
pub const MAX_LEN: usize = 8192;

pub fn direct(fence: Fence) -> Direct {
    let put = fence == Fence::Revoke;
    Direct {
        fence,
        put,
        threshold: THRESHOLD,
        max_len: MAX_LEN,
        max_advance: MAX_LEN,
        get_alignment: 1,
    }
}

/// What both sides have lent, by key.
pub type Grants = Rc<RefCell<BTreeMap<u64, Lent>>>;

pub struct Lent {
    side: usize,
    registration: Registration,
    span: Span,
    access: Access,
    /// Whether the peer has an operation in flight with it.
    in_use: bool,
}

struct Started {
    op: OpId,
    direction: Direction,
    registration: Registration,
    local: Span,
    key: u64,
}

/// One side's device.
pub struct Nic {
    side: usize,
    direct: Option<Direct>,
    grants: Grants,
    started: VecDeque<Started>,
    pub registrations: BTreeMap<usize, (Span, Access)>,
    /// How many registrations and grants it has made.
    pub made: usize,
    pub refuses_to_register: bool,
    /// What its operations fail with, if they do.
    pub fails: Option<ErrorKind>,
}

impl Nic {
    pub fn new(side: usize, direct: Option<Direct>, grants: &Grants) -> Self {
        let (started, registrations, made, refuses_to_register, fails) = Default::default();
        let grants = grants.clone();
        Self { side, direct, grants, started, registrations, made, refuses_to_register, fails }
    }

    fn has_fence(&self, fence: Fence) -> bool {
        self.direct.is_some_and(|direct| direct.fence == fence)
    }

    /// Does its oldest operation.
    pub fn complete(&mut self) -> Option<(OpId, Result<()>)> {
        let Started { op, direction, local, key, .. } = self.started.pop_front()?;
        let mut grants = self.grants.borrow_mut();
        let Some(lent) = grants.get_mut(&key) else {
            return Some((op, Err(Error::new(ErrorKind::Fabric, "remote access error"))));
        };
        lent.in_use = false;
        if let Some(kind) = self.fails {
            return Some((op, Err(Error::new(kind, "the device failed"))));
        }
        let (from, to, access) = match direction {
            Direction::Pull => (lent.span, local, Access::RemoteRead),
            Direction::Push => (local, lent.span, Access::RemoteWrite),
        };
        assert_eq!((from.len(), lent.access), (to.len(), access));
        // SAFETY: both are still registered, and registered memory is valid for its access.
        unsafe { to.as_mut_slice().copy_from_slice(from.as_slice()) };
        Some((op, Ok(())))
    }

    /// Closes its connection, which ends its grants only if that is its fence.
    pub fn close(&mut self) {
        if self.has_fence(Fence::Close) {
            self.grants.borrow_mut().retain(|_, lent| lent.side != self.side);
        }
    }

    pub fn grants(&self) -> usize {
        self.grants.borrow().values().filter(|lent| lent.side == self.side).count()
    }
}

// SAFETY: only `complete` touches memory, and only that of a live registration.
unsafe impl Rma for Nic {
    fn direct(&self) -> Direct {
        self.direct.unwrap()
    }

    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        if self.refuses_to_register {
            return Err(Error::new(ErrorKind::Exhausted, "no memory can be locked"));
        }
        self.made += 1;
        self.registrations.insert(self.made, (span, access));
        Ok(Registration(self.made))
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        assert!(self.registrations.remove(&registration.0).is_some(), "deregistered twice");
        assert!(self.started.iter().all(|it| it.registration != registration), "still in flight");
        self.grants.borrow_mut().retain(|_, lent| {
            let ours = (lent.side, lent.registration) == (self.side, registration);
            assert!(!ours || self.has_fence(Fence::Revoke), "still lent, with no fence");
            !ours
        });
    }

    unsafe fn lend(
        &mut self,
        _: ConnId,
        registration: Registration,
        span: Span,
        _: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        let (whole, access) = self.registrations[&registration.0];
        assert!(whole.offset_of(span).is_some());
        assert!(access == Access::RemoteRead || self.has_fence(Fence::Revoke));
        self.made += 1;
        let (side, key) = (self.side, (2 * self.made + self.side) as u64);
        let lent = Lent { side, registration, span, access, in_use: false };
        self.grants.borrow_mut().insert(key, lent);
        Some(Grant { key, ..Grant::default() })
    }

    fn recall(&mut self, _: ConnId, grant: Grant) {
        let lent = self.grants.borrow_mut().remove(&grant.key).expect("recalled twice");
        assert!(!lent.in_use || self.has_fence(Fence::Revoke), "still in use, with no fence");
    }

    unsafe fn start(
        &mut self,
        _: ConnId,
        direction: Direction,
        registration: Registration,
        local: Span,
        _: Landing,
        Grant { key, .. }: Grant,
        op: OpId,
    ) {
        let (whole, access) = self.registrations[&registration.0];
        assert!(whole.offset_of(local).is_some() && (1..=MAX_LEN).contains(&local.len()));
        assert!(access == Access::LocalWrite || direction == Direction::Push);
        self.grants.borrow_mut().entry(key).and_modify(|lent| lent.in_use = true);
        self.started.push_back(Started { op, direction, registration, local, key });
    }
}

impl Endpoints for Nic {
    fn count(&self) -> usize {
        1
    }

    fn rma(&mut self, _: usize) -> Option<&mut dyn Rma> {
        self.direct.map(|_| self as _)
    }
}
