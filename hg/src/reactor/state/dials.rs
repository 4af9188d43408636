//! Addresses that this engine connects to: on first use, and again after a link ends.

use std::collections::BTreeMap;

use petasos_bulk::LinkId;
use petasos_na::provider::{Endpoint, Time, confirm, is_mercury};
use petasos_na::table::{Table, id};
use petasos_na::{Addr, Error, ErrorKind, Result};

use super::endpoints::{Connection, Endpoints};
use super::life::closed;

id!(pub(crate) DialId);

/// One way to reach an address.
pub(crate) struct Candidate {
    /// The number of our own endpoint to use, or why its transport cannot be used here.
    pub from: Result<usize>,
    pub to: Endpoint,
    /// Whether that could name another engine on each host.
    pub host_local: bool,
}

struct Dial {
    /// Empty for the engine itself.
    addr: Addr,
    /// Fastest first.
    candidates: Vec<Candidate>,
    link: Option<LinkId>,
    users: usize,
    /// For the current link: why each candidate before the one in use failed.
    failures: Vec<Error>,
    /// When the calls that wait for it try again.
    next_attempt: Time,
}

/// A dial lasts while it has a user or a link, and its id is only used for that long.
#[derive(Default)]
pub(crate) struct Dials {
    table: Table<DialId, Dial>,
    by_addr: BTreeMap<String, DialId>,
}

const KEPT: &str = "a user or a link keeps its dial";

impl Dials {
    /// Counts one more user of the dial for `addr`, if there is one.
    pub fn reuse(&mut self, addr: &Addr) -> Option<DialId> {
        let id = *self.by_addr.get(&addr.to_string())?;
        self.dial(id).users += 1;
        Some(id)
    }

    pub fn add(&mut self, addr: &Addr, candidates: Vec<Candidate>) -> DialId {
        self.reuse(addr).unwrap_or_else(|| {
            let dial = Dial {
                addr: addr.clone(),
                candidates,
                link: None,
                users: 1,
                failures: Vec::new(),
                next_attempt: Time::ZERO,
            };
            let id = self.table.insert(dial);
            self.by_addr.insert(addr.to_string(), id);
            id
        })
    }

    fn dial(&mut self, id: DialId) -> &mut Dial {
        self.table.get_mut(id).expect(KEPT)
    }

    #[inline]
    pub(super) fn link(&self, id: DialId) -> Option<LinkId> {
        self.table.get(id)?.link
    }

    pub(super) fn name(&self, id: DialId) -> String {
        let addr = &self.table.get(id).expect(KEPT).addr;
        if addr.is_empty() { "this engine".into() } else { addr.to_string() }
    }

    /// When a call that would try again at `wish` does: with those that already wait, if any do.
    pub(super) fn next_attempt(&mut self, id: DialId, wish: Time, now: Time) -> Time {
        let next = &mut self.dial(id).next_attempt;
        if *next <= now {
            *next = wish;
        }
        *next
    }

    /// The scheme of its best way, if that is one of Mercury's. They then all are.
    pub(super) fn mercury_scheme(&self, id: DialId) -> Option<&str> {
        let best = &self.table.get(id)?.candidates.first()?.to;
        is_mercury(best).then(|| best.scheme())
    }

    pub(super) fn is_unused(&self, id: DialId) -> bool {
        self.table.get(id).expect(KEPT).users == 0
    }

    pub(super) fn set_link(&mut self, id: DialId, link: Option<LinkId>) {
        let dial = self.dial(id);
        (dial.link, dial.failures) = (link, Vec::new());
        self.remove_if_done(id);
    }

    /// Counts one user less, and returns the link, which outlives the last for a while.
    pub(super) fn release(&mut self, id: DialId) -> Option<LinkId> {
        self.dial(id).users -= 1;
        self.remove_if_done(id);
        self.link(id)
    }

    fn remove_if_done(&mut self, id: DialId) {
        if let Dial { users: 0, link: None, addr, .. } = self.dial(id) {
            let addr = addr.to_string();
            self.by_addr.remove(&addr);
            self.table.remove(id);
        }
    }

    /// Connects to the first candidate, or after a `failure` to the next. If none is left, says why
    /// all failed.
    pub(super) fn connect(
        &mut self,
        id: DialId,
        failure: Option<Error>,
        endpoints: &mut Endpoints,
        now: Time,
    ) -> Result<Connection> {
        let Dial { candidates, failures, .. } = self.dial(id);
        failures.extend(failure.filter(|_| failures.len() < candidates.len()));
        while let Some(Candidate { from, to, .. }) = candidates.get(failures.len()) {
            let connected = from.clone().and_then(|endpoint| {
                let conn = endpoints.provider(endpoint).ok_or_else(closed)?.connect(to, now)?;
                Ok(Connection { endpoint, conn })
            });
            match connected {
                Ok(connection) => return Ok(connection),
                Err(error) => failures.push(error),
            }
        }
        Err(summarize(candidates, failures))
    }

    /// Checks that the engine which answered is the one meant, and returns where it was reached.
    pub(super) fn confirm(&mut self, id: DialId, claimed: &Addr) -> Result<Endpoint> {
        let Dial { addr, candidates, failures, .. } = self.dial(id);
        let used = &candidates[failures.len()];
        let global = candidates.iter().filter(|it| used.host_local && !it.host_local);
        confirm(addr, &used.to, &global.map(|it| &it.to).collect::<Vec<_>>(), claimed)?;
        Ok(used.to.clone())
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
            let each = each.map(|(candidate, error)| format!("[{}: {error}]", candidate.to));
            each.collect::<Vec<_>>().join(" ")
        }
    };
    Error::new(kind, format!("cannot connect: {text}"))
}
