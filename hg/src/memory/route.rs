//! Finding the owner of a handle.

use std::sync::Arc;

use petasos_bulk::Handle;
use petasos_na::provider::{Endpoint, Role, addr_of};
use petasos_na::{Addr, Error, ErrorKind, Result};
use petasos_providers::read_mercury_name;

use crate::reactor::Anchor;
use crate::reactor::state::{Parent, Target};
use crate::session::PeerInfo;

/// The peer from which handles came, and the call that work on them is part of.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub anchor: Arc<Anchor>,
    /// `None` if no call has found its address yet.
    pub target: Option<Target>,
    /// The incarnation at `target`, if that is known without asking.
    pub incarnation: Option<u64>,
    pub parent: Option<Parent>,
    /// Whether it is known that the planner takes the bytes that came with `parent`, if there are any.
    pub takes_carried: bool,
}

impl Route {
    /// The way to the owner of `handle`, with what keeps that alive if it is another than this one.
    /// The session checks the owner's incarnation once the link is up.
    #[inline]
    pub(super) fn owner(&self, handle: &Handle) -> Result<(Option<Arc<Anchor>>, Target)> {
        let target = self.target.ok_or_else(not_found)?;
        let other = if let Some(descriptor) = handle.descriptor() {
            descriptor.owner().map_or(Ok(None), |name| self.bound_owner(target, name))?
        } else if handle.owner() == self.anchor.settings.incarnation {
            Some(self.anchor.dial_self()?)
        } else {
            match handle.addr().filter(|_| self.incarnation != Some(handle.owner())) {
                Some(addr) => self.third_engine(target, handle.owner(), addr)?,
                None => None,
            }
        };
        Ok(other.map_or((None, target), |(anchor, target)| (Some(anchor), target)))
    }

    /// The way to an owner that listens at `addr`, unless that is or may be this route's peer.
    fn third_engine(
        &self,
        target: Target,
        owner: u64,
        addr: &str,
    ) -> Result<Option<(Arc<Anchor>, Target)>> {
        let peer = self.anchor.peek()?.state.links().peer(target).cloned();
        if peer.as_ref().is_some_and(|peer| peer.incarnation == owner) {
            return Ok(None);
        }
        let addr: Addr = addr.parse()?;
        self.follow(&addr, peer.as_deref())
    }

    /// The same for a handle of Mercury's that is bound to the endpoint called `name`.
    #[cold]
    fn bound_owner(&self, target: Target, name: &[u8]) -> Result<Option<(Arc<Anchor>, Target)>> {
        let (peer, scheme) = {
            let mut guard = self.anchor.peek()?;
            let links = guard.state.links();
            (links.peer(target).cloned(), links.mercury_scheme(target))
        };
        // Any other link refuses the handle.
        let Some(scheme) = scheme else { return Ok(None) };
        let text = "the address that the handle is bound to is damaged";
        let at = read_mercury_name(name).ok_or_else(|| Error::new(ErrorKind::Protocol, text))?;
        let addr = addr_of([Endpoint::new(scheme, at)])?;
        match peer.as_deref() {
            Some(peer) if *peer.addr() == addr => Ok(None),
            // That wire does not check who the owner is, so this must not guess.
            None if !self.anchor.bulk_config().follow_handles => Err(not_followed(&addr)),
            peer => self.follow(&addr, peer),
        }
    }

    fn follow(
        &self,
        addr: &Addr,
        peer: Option<&PeerInfo>,
    ) -> Result<Option<(Arc<Anchor>, Target)>> {
        if self.anchor.bulk_config().follow_handles {
            return self.anchor.dial(addr, Role::Follow).map(Some);
        }
        if peer.is_some_and(|peer| peer.addr() != addr) {
            Err(not_followed(addr))
        } else {
            Ok(None)
        }
    }
}

fn not_followed(addr: &Addr) -> Error {
    let text = format!("the handle belongs to {addr}; to connect there, set bulk.follow_handles");
    Error::new(ErrorKind::PermissionDenied, text)
}

#[cold]
fn not_found() -> Error {
    let text =
        "the peer's address has not been found, since only a call looks for it; ping it first";
    Error::new(ErrorKind::Unreachable, text)
}
