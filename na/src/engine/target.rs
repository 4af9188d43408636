//! Whom an operation is for.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::Node;
use crate::addr::{Addr, endpoints};
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Candidate, DialId, LinkId, PeerInfo};
use crate::provider::{Direct, Reach, Role, Route};
use crate::state::State;

/// A link that a peer made, or an address that the engine connects to whenever it has to.
#[derive(Clone, Debug)]
pub struct Target(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Link(LinkId),
    Dial(Arc<DialUser>),
    /// A dial that an operation's [`Anchor`] keeps.
    Anchored(DialId),
}

/// An operation's hold on its engine. For a call it is one on the dial as well, which saves a count.
pub(super) struct Anchor(Hold);

enum Hold {
    Node(Arc<Node>),
    Dial(Arc<DialUser>),
}

impl Anchor {
    #[inline]
    pub fn new(node: Arc<Node>) -> Self {
        Self(Hold::Node(node))
    }

    /// The anchor for a call, and the target that is good while it lasts.
    #[inline(always)]
    pub fn with_target(node: &Arc<Node>, target: &Target) -> (Self, Target) {
        match &target.0 {
            Kind::Dial(user) => (Self(Hold::Dial(user.clone())), Target(Kind::Anchored(user.id))),
            _ => (Self::new(node.clone()), target.clone()),
        }
    }
}

impl Deref for Anchor {
    type Target = Arc<Node>;

    #[inline]
    fn deref(&self) -> &Arc<Node> {
        match &self.0 {
            Hold::Node(node) => node,
            Hold::Dial(user) => &user.node,
        }
    }
}

struct DialUser {
    /// Empty for the engine itself.
    addr: Addr,
    node: Arc<Node>,
    id: DialId,
}

impl fmt::Debug for DialUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(f)
    }
}

impl Drop for DialUser {
    fn drop(&mut self) {
        if let Ok(mut state) = self.node.lock() {
            state.read_clock();
            state.release_dial(self.id);
        }
    }
}

impl Target {
    /// The link to `peer`, for as long as it lasts.
    pub fn link(peer: &PeerInfo) -> Self {
        Self(Kind::Link(peer.link))
    }

    fn current(&self, state: &State) -> Option<LinkId> {
        match &self.0 {
            Kind::Link(link) => state.links.get(*link).map(|_| *link),
            Kind::Dial(user) => state.dials.link(user.id),
            Kind::Anchored(dial) => state.dials.link(*dial),
        }
    }

    /// The link to use now, which may be one that has only just been started.
    #[inline(always)]
    pub(super) fn resolve(&self, state: &mut State) -> Result<LinkId> {
        let link = match &self.0 {
            Kind::Link(_) => self.current(state),
            Kind::Dial(user) => state.dial_link(user.id),
            Kind::Anchored(dial) => state.dial_link(*dial),
        };
        link.ok_or_else(|| Error::new(ErrorKind::Disconnected, "the peer's link has ended"))
    }
}

impl Node {
    /// The target for `addr`. This looks names up and opens transports, but connects nothing.
    pub fn dial(self: &Arc<Self>, addr: &Addr, role: Role) -> Result<Target> {
        if addr.is_empty() {
            let text = "the address is empty; an engine has one only if it listens";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if endpoints(addr).iter().all(|endpoint| endpoints(self.addr()).contains(endpoint)) {
            return self.dial_self();
        }
        self.dial_routes(addr, || {
            let (mut routes, mut refused) = (Vec::new(), Vec::new());
            for endpoint in endpoints(addr) {
                match self.transports.resolve(endpoint, role) {
                    Ok(found) => routes.extend(found),
                    Err(error) => {
                        refused.push(Candidate {
                            port: Err(error),
                            endpoint: endpoint.clone(),
                            host_local: true,
                        });
                    }
                }
            }
            routes.sort_by_key(|route| route.reach);
            routes.into_iter().map(|route| self.candidate(route)).chain(refused).collect()
        })
    }

    /// The target for the engine itself.
    pub fn dial_self(self: &Arc<Self>) -> Result<Target> {
        self.dial_routes(&Addr::default(), || vec![self.candidate(self.transports.loopback())])
    }

    fn candidate(&self, route: Route) -> Candidate {
        let (port, host_local) = (self.port_for(&route), route.reach <= Reach::Host);
        Candidate { port, endpoint: route.endpoint, host_local }
    }

    fn dial_routes(
        self: &Arc<Self>,
        addr: &Addr,
        candidates: impl FnOnce() -> Vec<Candidate>,
    ) -> Result<Target> {
        let known = self.lock()?.dials.reuse(addr);
        let id = match known {
            Some(id) => id,
            None => {
                let candidates = candidates();
                if candidates.iter().all(|candidate| candidate.port.is_err()) {
                    candidates.iter().try_for_each(|candidate| candidate.port.clone().map(drop))?;
                }
                self.lock()?.dials.add(addr.clone(), candidates)
            }
        };
        Ok(Target(Kind::Dial(Arc::new(DialUser { addr: addr.clone(), node: self.clone(), id }))))
    }

    /// Who is at the other end of `target`, if a link is up.
    pub fn peer_info(&self, target: &Target) -> Option<Arc<PeerInfo>> {
        let state = self.lock().ok()?;
        state.links.get(target.current(&state)?)?.peer().cloned()
    }

    /// The one-sided access of `target`'s link, if it has a link and that has any.
    pub fn direct_access(&self, target: &Target) -> Option<Direct> {
        let state = self.lock().ok()?;
        state.ports.get(state.links.get(target.current(&state)?)?.port)?.direct
    }

    /// The incarnation of `peer`'s engine.
    pub fn incarnation_of(peer: &PeerInfo) -> u64 {
        peer.incarnation
    }
}
