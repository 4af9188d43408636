//! An operation's hold on its reactor, and on the address that it goes to.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use petasos_na::provider::{Reach, Role, Route, endpoints, is_mercury};
use petasos_na::{Addr, Error, ErrorKind, Result};

use super::state::{Candidate, DialId, Target};
use super::{Reactor, context};

/// It keeps both alive, so that a call counts one reference.
#[repr(align(128))]
pub(crate) struct Anchor {
    reactor: Arc<Reactor>,
    /// All of the engine's, which may have mirrors of what this one has exposed.
    all: Arc<[Arc<Reactor>]>,
    /// Whether its waiters drive the first core instead, as that has no thread and this one has.
    pub(super) drives_first: bool,
    /// With its address, which is empty for the engine itself.
    dial: Option<(DialId, Addr)>,
}

/// An anchor on each of an engine's reactors.
#[derive(Clone)]
pub(crate) struct Anchors {
    list: Arc<[Arc<Anchor>]>,
    /// The ordinal of the thread that has the first core, unless all of the program's threads do.
    origin: Option<usize>,
}

impl Anchors {
    /// With `spread`, the program's threads get a core each in turn, beginning with this one.
    pub fn new(all: Arc<[Arc<Reactor>]>, spread: bool) -> Self {
        let anchor = |it: &Arc<Reactor>| {
            let drives_first = !spread && it.world.is_none() && it.number != all[0].number;
            Anchor { reactor: it.clone(), all: all.clone(), drives_first, dial: None }
        };
        let origin = (spread && all.len() > 1).then(context::ordinal);
        Self { list: all.iter().map(anchor).map(Arc::new).collect(), origin }
    }

    /// The core for what this thread starts: that of the call that it serves, or else its own.
    #[inline]
    pub fn here(&self) -> usize {
        let [first, _, ..] = &self.list[..] else { return 0 };
        let within = context::parent().map(|call| call.reactor).or_else(|| context::role().driving);
        within.and_then(|reactor| first.commons.core_with(reactor)).unwrap_or_else(|| {
            self.origin.map_or(0, |origin| context::ordinal().wrapping_sub(origin) % self.len())
        })
    }

    #[inline]
    pub fn local(&self) -> &Arc<Anchor> {
        &self.list[self.here()]
    }
}

impl Deref for Anchors {
    type Target = [Arc<Anchor>];

    #[inline]
    fn deref(&self) -> &[Arc<Anchor>] {
        &self.list
    }
}

impl Anchor {
    /// The reactor that a thread drives while it waits for an operation of this one.
    #[inline]
    pub fn driven(&self) -> &Reactor {
        if self.drives_first { &self.all[0] } else { &self.reactor }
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
            // A call is encoded before its link is made, so one dial cannot have both protocols.
            for to in endpoints(addr).iter().filter(|it| is_mercury(it) == is_all_mercury(addr)) {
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

    /// Whether its address is one at which Mercury's protocol is spoken.
    pub fn leads_to_mercury(&self) -> bool {
        self.dial.as_ref().is_some_and(|(_, addr)| is_all_mercury(addr))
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
        let (reactor, all) = (self.reactor.clone(), self.all.clone());
        let anchor = Self { reactor, all, dial: Some((id, addr.clone())), ..*self };
        Ok((Arc::new(anchor), Target::Dial(id)))
    }
}

fn is_all_mercury(addr: &Addr) -> bool {
    !addr.is_empty() && endpoints(addr).iter().all(is_mercury)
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
