//! An operation's hold on its reactor, and on the address that it goes to.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use petasos_na::provider::{Reach, Role, Route, endpoints};
use petasos_na::{Addr, Error, ErrorKind, Result};

use super::Reactor;
use super::state::{Candidate, DialId, Target};

/// It keeps both alive, so that a call counts one reference.
pub(crate) struct Anchor {
    reactor: Arc<Reactor>,
    /// With its address, which is empty for the engine itself.
    dial: Option<(DialId, Addr)>,
}

impl Anchor {
    pub fn new(reactor: Arc<Reactor>) -> Arc<Self> {
        Arc::new(Self { reactor, dial: None })
    }

    /// The way to `addr`. This looks names up and opens transports, but connects nothing.
    pub fn dial(&self, addr: &Addr, role: Role) -> Result<(Arc<Self>, Target)> {
        if addr.is_empty() {
            let text = "the address is empty; an engine has one only if it listens";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if endpoints(addr).iter().all(|it| endpoints(&self.settings.addr).contains(it)) {
            return self.dial_self();
        }
        self.dial_routes(addr, || {
            let (mut routes, mut refused) = (Vec::new(), Vec::new());
            for to in endpoints(addr) {
                match self.settings.transports.resolve(to, role) {
                    Ok(found) => routes.extend(found),
                    Err(error) => refused.push(Candidate {
                        from: Err(error),
                        to: to.clone(),
                        host_local: true,
                    }),
                }
            }
            routes.sort_by_key(|route| route.reach);
            routes.into_iter().map(|route| self.candidate(route)).chain(refused).collect()
        })
    }

    /// The way to the engine itself.
    pub fn dial_self(&self) -> Result<(Arc<Self>, Target)> {
        self.dial_routes(&Addr::default(), || {
            vec![self.candidate(self.settings.transports.loopback())]
        })
    }

    fn candidate(&self, route: Route) -> Candidate {
        let (from, host_local) = (self.endpoint_for(&route), route.reach <= Reach::Host);
        Candidate { from, to: route.endpoint, host_local }
    }

    fn dial_routes(
        &self,
        addr: &Addr,
        candidates: impl FnOnce() -> Vec<Candidate>,
    ) -> Result<(Arc<Self>, Target)> {
        let known = self.lock()?.state.links().dials.reuse(addr);
        let id = match known {
            Some(id) => id,
            None => {
                let candidates = candidates();
                if candidates.iter().all(|candidate| candidate.from.is_err()) {
                    candidates.iter().try_for_each(|candidate| candidate.from.clone().map(drop))?;
                }
                self.lock()?.state.links().dials.add(addr, candidates)
            }
        };
        let anchor = Self { reactor: self.reactor.clone(), dial: Some((id, addr.clone())) };
        Ok((Arc::new(anchor), Target::Dial(id)))
    }
}

impl Deref for Anchor {
    type Target = Arc<Reactor>;

    #[inline]
    fn deref(&self) -> &Arc<Reactor> {
        &self.reactor
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        if let Some((dial, _)) = self.dial
            && let Ok(mut locked) = self.reactor.lock()
        {
            let now = locked.state.read_clock();
            locked.state.links().release_dial(dial, now);
        }
    }
}

impl fmt::Debug for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Anchor").field("to", &self.dial.as_ref().map(|(_, addr)| addr)).finish()
    }
}
