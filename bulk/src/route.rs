//! Finding the owner of a handle.

use std::sync::Arc;

use petasos_na::engine::{Action, Finish, Memory, Node, Parent, Remote, Target, Work};
use petasos_na::provider::Role;
use petasos_na::{Addr, Error, ErrorKind, Operation, PeerInfo, Result};

use crate::Bulk;
use crate::handle::Handle;

/// The peer from which handles came, and the call that work on them is part of.
#[derive(Clone, Debug)]
pub struct Route {
    pub(crate) bulk: Arc<Bulk>,
    target: Target,
    /// The incarnation at `target`, if that is known without asking.
    incarnation: Option<u64>,
    pub(crate) parent: Option<Parent>,
}

impl Route {
    /// For handles from `target`, as part of whatever call this thread is serving.
    pub fn to_peer(bulk: Arc<Bulk>, target: Target) -> Self {
        Self { bulk, target, incarnation: None, parent: Parent::current() }
    }

    /// For handles that came with `call` from `peer`.
    pub fn to_caller(bulk: Arc<Bulk>, peer: &PeerInfo, call: Parent) -> Self {
        let incarnation = Some(Node::incarnation_of(peer));
        Self { bulk, target: Target::link(peer), incarnation, parent: Some(call) }
    }

    /// The way to the owner of `handle`. The engine checks its incarnation once the link is up.
    pub(crate) fn owner(&self, handle: &Handle) -> Result<Target> {
        let node = &self.bulk.node;
        if handle.owner == node.incarnation() {
            return node.dial_self();
        }
        let Some(addr) = handle.addr.as_ref().filter(|_| self.incarnation != Some(handle.owner))
        else {
            return Ok(self.target.clone());
        };
        let peer = node.peer_info(&self.target);
        if peer.as_ref().is_some_and(|peer| Node::incarnation_of(peer) == handle.owner) {
            return Ok(self.target.clone());
        }
        let addr: Addr = addr.parse()?;
        if self.bulk.config.follow_handles {
            return node.dial(&addr, Role::Follow);
        }
        if peer.is_some_and(|peer| *peer.addr() != addr) {
            let text =
                format!("the handle belongs to {addr}; to connect there, set bulk.follow_handles");
            return Err(Error::new(ErrorKind::PermissionDenied, text));
        }
        Ok(self.target.clone())
    }

    pub(crate) fn access(&self, handle: &Handle, action: Action, local: Option<Memory>) -> Work {
        let (target, local) = (self.owner(handle), local.map(Box::new));
        Work::Access(Box::new(Remote {
            target,
            owner: handle.owner,
            key: handle.key,
            action,
            local,
        }))
    }

    pub(crate) fn operation<T>(&self, work: Work, finish: Finish<T, Error>) -> Operation<T> {
        let operation = self.bulk.node.clone().operation(work, finish);
        self.adopt(operation)
    }

    pub(crate) fn adopt<T>(&self, operation: Operation<T>) -> Operation<T> {
        match self.parent {
            Some(parent) => Node::adopt(parent, operation),
            None => operation.detach(),
        }
    }
}
