//! The kinds of work that an engine does, and how each is entered into its operation table.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Action, Exposure, Key, Memory, Node, Outcome, Parent, Payload, Target};
use crate::access::Transfer;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{OutgoingCall, ServedId};
use crate::state::{Awaited, Job, Life, State, TicketId, closed};
use crate::table::Id;
use crate::time::Time;

/// A default timeout this long may be counted from the last tick of the clock.
const LONG: Duration = Duration::from_secs(10);

/// What an operation does once it is started.
pub enum Work {
    /// Sends a request. Yields the reply; or nothing, once a one-way request has left.
    Call {
        /// To whom.
        target: Target,
        /// What to call it in errors.
        name: &'static str,
        /// Whether the reply is unwanted. Such a call goes on when it is dropped.
        one_way: bool,
        /// The request.
        payload: Payload,
    },
    /// Reaches into a peer's memory. Yields the local memory, or an atomic's value.
    Access(Box<Remote>),
    /// Shuts peers out of exposed memory, and yields it. It inherits nothing from a call.
    Reclaim(Exposure),
    /// Hands a signal to the function, and yields what is given to it. The text is for errors.
    Signalled(&'static str, Box<dyn FnOnce(Signal) + Send + Sync>),
    /// Lets time pass.
    Sleep(Duration),
    /// Ends when the call that it belongs to is cancelled or runs out of time.
    UntilCancelled,
    /// Ends when the engine has closed.
    UntilClosed,
    /// Has been done already, and only passes through the completion queue.
    Done(Result<()>),
}

/// A transfer or an atomic.
#[derive(Debug)]
pub struct Remote {
    /// The way to the owner, or why there is none.
    pub target: Result<Target>,
    /// The owner's incarnation.
    pub owner: u64,
    /// The key to its memory.
    pub key: Key,
    /// What to do.
    pub action: Action,
    /// This side of a transfer. It holds every extent, and is writable if this is a pull.
    pub local: Option<Box<Memory>>,
}

/// Completes an operation from outside the engine.
#[derive(Clone, Debug)]
pub struct Signal {
    node: Arc<Node>,
    ticket: TicketId,
}

impl Signal {
    /// A number that no other signal of its engine has.
    pub fn number(&self) -> u64 {
        self.ticket.raw().generation.get()
    }

    /// Whether the operation still waits.
    pub fn is_awaited(&self) -> bool {
        self.node.lock().is_ok_and(|mut state| self.waits(&mut state))
    }

    fn waits(&self, state: &mut State) -> bool {
        state.tickets.job(self.ticket).is_some_and(|job| !job.has_ended())
    }

    /// Ends the operation with `item`, or gives that back if it has ended already.
    pub fn complete<T: Any + Send>(self, item: T) -> Result<(), T> {
        let Ok(mut state) = self.node.lock() else { return Err(item) };
        if !self.waits(&mut state) {
            return Err(item);
        }
        state.finish(self.ticket, Ok(Outcome::Item(Box::new(item))));
        Ok(())
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Work")
    }
}

impl Node {
    /// Starts `work`, unless this is a forked child. What must be dropped outside the lock stays in
    /// `work`. The arguments come by reference, since copying what was just written stalls the processor.
    pub(super) fn post(
        self: &Arc<Self>,
        work: &mut Work,
        timeout: Option<Duration>,
        &parent: &Option<Parent>,
    ) -> Option<TicketId> {
        match work {
            Work::Call { target, name, one_way, payload } => {
                self.post_call(target, name, *one_way, std::mem::take(payload), timeout, parent)
            }
            _ => self.post_other(work, timeout, parent),
        }
    }

    #[inline(always)]
    fn post_call(
        &self,
        target: &Target,
        name: &'static str,
        one_way: bool,
        payload: Payload,
        timeout: Option<Duration>,
        parent: Option<Parent>,
    ) -> Option<TicketId> {
        let mut locked = self.lock().ok()?;
        let state = &mut *locked;
        if timeout.is_none() && parent.is_none() && state.limits.timeout >= LONG {
            state.glance_at_clock();
        } else {
            state.read_clock();
        }
        let (deadline, served) = (state.deadline(timeout, parent), self.own_call(parent));
        let link = match state.refusal(deadline, served) {
            None => target.resolve(state),
            Some(error) => Err(error),
        };
        let id = link.as_ref().ok().copied();
        let reentrant = served.is_some() && id.is_some_and(|id| state.is_loopback(id));
        let call = OutgoingCall { name, link: id, one_way, reentrant, payload, slot: None };
        let ticket = state.tickets.issue(Job::Call(call), deadline, served.filter(|_| !one_way));
        state.counters.calls_started += 1;
        match link {
            Ok(link) => state.post_call(link, ticket),
            Err(error) => state.abort(ticket, error),
        }
        Some(ticket)
    }

    /// Only this engine's calls can cancel its operations.
    #[inline]
    fn own_call(&self, parent: Option<Parent>) -> Option<ServedId> {
        parent.filter(|parent| parent.node == self.number()).map(|parent| parent.served)
    }

    #[inline(never)]
    fn post_other(
        self: &Arc<Self>,
        work: &mut Work,
        timeout: Option<Duration>,
        parent: Option<Parent>,
    ) -> Option<TicketId> {
        let mut state = self.lock().ok()?;
        let now = state.read_clock();
        let (deadline, served) = (state.deadline(timeout, parent), self.own_call(parent));
        let inherited = parent.map(|parent| parent.deadline);
        let open_ended = timeout.map_or(inherited.unwrap_or(Time::NEVER), |_| deadline);
        Some(match work {
            Work::Call { .. } => unreachable!("`post` starts calls itself"),
            Work::Access(remote) => {
                let refusal = state.refusal(deadline, served);
                let target = remote.target.as_ref().map_err(Error::clone);
                let link = refusal.map_or_else(|| target?.resolve(&mut state), Err);
                let local = remote.local.take().map(|memory| state.add_region(memory));
                let action = std::mem::replace(&mut remote.action, Action::NOTHING);
                let transfer = Box::new(Transfer::new(remote.owner, remote.key, action, local));
                let ticket = state.tickets.issue(Job::Transfer(transfer), deadline, served);
                match link {
                    Ok(link) => state.post_transfer(link, ticket),
                    Err(error) => state.abort(ticket, error),
                }
                ticket
            }
            Work::Reclaim(exposure) => {
                let deadline = now + timeout.unwrap_or(state.limits.timeout);
                let ticket = state.tickets.issue(Job::Reclaim(exposure.region), deadline, None);
                state.retire(exposure.region, Some(ticket));
                ticket
            }
            Work::Signalled(what, _) => {
                let ticket = state.post_wait(Awaited::Item(what), deadline, served);
                drop(state);
                if let Work::Signalled(_, start) = std::mem::replace(work, Work::UntilClosed) {
                    start(Signal { node: self.clone(), ticket });
                }
                ticket
            }
            Work::Sleep(duration) => {
                let until = now + *duration;
                state.post_wait(Awaited::Time(until), until.min(open_ended), served)
            }
            Work::UntilCancelled => {
                let awaited = Awaited::Cancellation(inherited.unwrap_or(Time::NEVER));
                state.post_wait(awaited, open_ended, served)
            }
            Work::UntilClosed => {
                let ticket = state.tickets.issue(Job::Wait(Awaited::Close), open_ended, None);
                if state.life == Life::Closed {
                    state.finish(ticket, Ok(Outcome::Done));
                }
                ticket
            }
            Work::Done(result) => {
                let ticket = state.post_wait(Awaited::Item("a transfer failed"), deadline, served);
                state.finish(ticket, std::mem::replace(result, Ok(())).map(|()| Outcome::Done));
                ticket
            }
        })
    }
}

impl State {
    #[inline]
    fn deadline(&self, timeout: Option<Duration>, parent: Option<Parent>) -> Time {
        match (timeout, parent) {
            (None, None) => self.now + self.limits.timeout,
            (None, Some(parent)) => parent.deadline,
            (Some(timeout), _) => {
                (self.now + timeout).min(parent.map_or(Time::NEVER, Parent::deadline))
            }
        }
    }

    /// Why a new operation must not start, if there is a reason.
    #[inline]
    fn refusal(&self, deadline: Time, parent: Option<ServedId>) -> Option<Error> {
        if !self.life.is_working() {
            return Some(closed());
        }
        if self.tickets.table.len() >= self.limits.max_pending {
            let text =
                "too many operations are pending; wait for some, or raise limits.max_pending";
            return Some(Error::new(ErrorKind::Exhausted, text));
        }
        self.expiry(deadline, parent)
    }

    fn post_wait(
        &mut self,
        awaited: Awaited,
        deadline: Time,
        parent: Option<ServedId>,
    ) -> TicketId {
        let refusal = self.refusal(deadline, parent);
        let ticket = self.tickets.issue(Job::Wait(awaited), deadline, parent);
        refusal.into_iter().for_each(|cause| self.abort(ticket, cause));
        ticket
    }
}
