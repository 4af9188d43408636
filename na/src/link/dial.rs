//! Addresses that this engine connects to: on first use, and again after a link ends.

use std::collections::HashMap;

use super::{Link, LinkId, Outbox, Phase};
use crate::addr::{Addr, Endpoint, confirm};
use crate::error::{Error, ErrorKind, Result};
use crate::state::State;
use crate::table::{Table, id};

id!(pub(crate) DialId);

/// One endpoint to try.
pub(crate) struct Candidate {
    /// The port to use, or why its transport cannot be used here.
    pub port: Result<usize>,
    pub endpoint: Endpoint,
    /// Whether the same endpoint could name another engine on each host.
    pub host_local: bool,
}

struct Dial {
    /// Empty for the engine itself.
    addr: Addr,
    /// Fastest first.
    candidates: Vec<Candidate>,
    link: Option<LinkId>,
    users: usize,
}

/// How a link's search through its dial's candidates stands.
pub(super) struct Attempt {
    pub dial: DialId,
    /// How many candidates have been started.
    tried: usize,
    failures: Vec<Error>,
}

#[derive(Default)]
pub(crate) struct Dials {
    table: Table<DialId, Dial>,
    by_addr: HashMap<Addr, DialId>,
}

impl Dials {
    /// Counts one more user of the dial for `addr`, if there is one.
    pub fn reuse(&mut self, addr: &Addr) -> Option<DialId> {
        let id = *self.by_addr.get(addr)?;
        self.table.get_mut(id)?.users += 1;
        Some(id)
    }

    pub fn add(&mut self, addr: Addr, candidates: Vec<Candidate>) -> DialId {
        self.reuse(&addr).unwrap_or_else(|| {
            let id =
                self.table.insert(Dial { addr: addr.clone(), candidates, link: None, users: 1 });
            self.by_addr.insert(addr, id);
            id
        })
    }

    #[inline]
    pub fn link(&self, id: DialId) -> Option<LinkId> {
        self.table.get(id)?.link
    }

    pub fn name(&self, id: DialId) -> String {
        let addr = self.table.get(id).map(|dial| &dial.addr).filter(|addr| !addr.is_empty());
        addr.map_or_else(|| "this engine".into(), Addr::to_string)
    }

    pub(super) fn is_unused(&self, id: DialId) -> bool {
        self.table.get(id).is_none_or(|dial| dial.users == 0)
    }

    pub(super) fn link_ended(&mut self, id: DialId) {
        if let Some(dial) = self.table.get_mut(id) {
            dial.link = None;
        }
        self.remove_if_done(id);
    }

    fn remove_if_done(&mut self, id: DialId) {
        if self.is_unused(id)
            && self.link(id).is_none()
            && let Some(dial) = self.table.remove(id)
        {
            self.by_addr.remove(&dial.addr);
        }
    }

    /// Checks that the engine which answered is the one meant, and returns the endpoint used.
    pub(super) fn confirm(&self, attempt: &Attempt, claimed: &Addr) -> Result<Option<Endpoint>> {
        let Some(dial) = self.table.get(attempt.dial) else { return Ok(None) };
        let Some(used) = dial.candidates.get(attempt.tried.wrapping_sub(1)) else {
            return Ok(None);
        };
        let global = dial.candidates.iter().filter(|it| used.host_local && !it.host_local);
        let global: Vec<_> = global.map(|it| &it.endpoint).collect();
        confirm(&dial.addr, &used.endpoint, &global, claimed)?;
        Ok(Some(used.endpoint.clone()))
    }
}

impl State {
    /// The dial's link. If it has none, one is started, and a failure ends it a little later.
    #[inline]
    pub fn dial_link(&mut self, dial: DialId) -> Option<LinkId> {
        match self.dials.link(dial) {
            None => self.start_link(dial),
            link => link,
        }
    }

    #[cold]
    fn start_link(&mut self, dial: DialId) -> Option<LinkId> {
        let entry = self.dials.table.get_mut(dial)?;
        let attempt = Attempt { dial, tried: 0, failures: Vec::new() };
        let id = self.links.insert(Link { dialed: Some(Box::new(attempt)), ..Link::new(0, None) });
        entry.link = Some(id);
        if let Err(error) = self.try_next_endpoint(id, None) {
            self.fail_link(id, error);
        }
        Some(id)
    }

    /// Connects to the next candidate after a `failure`. If none is left, says why all failed.
    pub(super) fn try_next_endpoint(&mut self, id: LinkId, failure: Option<Error>) -> Result<()> {
        let gone = || failure.clone().unwrap_or_else(crate::state::closed);
        let closed = self.life == crate::state::Life::Closed;
        let link = self.links.get_mut(id).filter(|_| !closed).ok_or_else(gone)?;
        let attempt = link.dialed.as_mut().ok_or_else(gone)?;
        let candidates = &self.dials.table.get(attempt.dial).ok_or_else(gone)?.candidates;
        if attempt.failures.len() < attempt.tried {
            attempt.failures.extend(failure);
        }
        while let Some(Candidate { port, endpoint, .. }) = candidates.get(attempt.tried) {
            attempt.tried += 1;
            let connected = port.clone().and_then(|port| {
                let provider =
                    self.ports[port].provider.as_mut().ok_or_else(crate::state::closed)?;
                Ok((port, provider.connect(endpoint, self.now)?))
            });
            match connected {
                Ok((port, conn)) => {
                    (link.port, link.conn, link.failure) = (port, Some(conn), None);
                    (link.phase, link.outbox) = (Phase::Connecting, Outbox::default());
                    self.ports[port].bind(conn, Some(id));
                    self.ports[port].last_active = self.now;
                    self.unflushed = true;
                    self.expect_handshake(id);
                    return Ok(());
                }
                Err(error) => attempt.failures.push(error),
            }
        }
        Err(summarize(candidates, &attempt.failures))
    }

    /// Counts one user less. The link outlives the last until it has been idle for a while.
    pub fn release_dial(&mut self, id: DialId) {
        let Some(dial) = self.dials.table.get_mut(id) else { return };
        dial.users -= 1;
        match dial.link {
            Some(link) => self.watch_link(link),
            None => self.dials.remove_if_done(id),
        }
    }
}

/// One error for a dial's failures. A refusal by the peer says more than not reaching it.
fn summarize(candidates: &[Candidate], failures: &[Error]) -> Error {
    use ErrorKind::{Disconnected, Io, TimedOut, Unreachable, Unsupported};
    let vague =
        |kind: &ErrorKind| matches!(kind, Unreachable | Disconnected | TimedOut | Io | Unsupported);
    let kind = failures.iter().map(Error::kind).rfind(|kind| !vague(kind)).unwrap_or(Unreachable);
    let text = match failures {
        [only] => only.to_string(),
        _ => {
            let each = candidates.iter().zip(failures);
            let each = each.map(|(candidate, error)| format!("[{}: {error}]", candidate.endpoint));
            each.collect::<Vec<_>>().join(" ")
        }
    };
    Error::new(kind, format!("cannot connect: {text}"))
}
