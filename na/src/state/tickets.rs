//! The operation table and its completion queue.
//!
//! Every operation has a ticket, and ends by entering the queue once. A round delivers the queue;
//! only then is the result visible, so nothing completes inside the call that posts it.

use std::any::Any;
use std::task::Waker;

use super::State;
use crate::access::{RegionId, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::frame::Payload;
use crate::link::{LinkId, OutgoingCall, ServedId};
use crate::memory::Memory;
use crate::table::{Table, id};
use crate::time::Time;

/// A sweep visits every ticket, so sweeps are this far apart for each: about 2% of the time.
const SWEEP_NANOS_PER_TICKET: u64 = 200;

id!(pub(crate) TicketId);

/// What a successful operation yields.
#[derive(Debug)]
pub enum Outcome {
    /// Nothing.
    Done,
    /// A call's reply, and the link that it came over.
    Reply(Payload, LinkId),
    /// The word that an atomic found.
    Value(u64),
    /// Memory that no peer or device touches any more.
    Memory(Box<Memory>),
    /// What was given to a [`Signal`](crate::engine::Signal).
    Item(Box<dyn Any + Send>),
}

pub(crate) struct Ticket {
    pub job: Job,
    pub deadline: Time,
    /// The call whose cancellation ends this operation too.
    pub parent: Option<ServedId>,
    pub waker: Option<Waker>,
    /// Whether nobody will take the result.
    abandoned: bool,
    /// Whether its result has passed through the completion queue.
    delivered: bool,
}

pub(crate) enum Job {
    Call(OutgoingCall),
    Transfer(Box<Transfer>),
    Reclaim(RegionId),
    Wait(Awaited),
    Ended(Result<Outcome>),
}

/// What a ticket that does nothing itself is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Awaited {
    /// A signal. The text says what for, and what to do if it does not come.
    Item(&'static str),
    Time(Time),
    /// The end of its call, whose deadline this is.
    Cancellation(Time),
    Close,
}

impl Job {
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

pub(crate) struct Tickets {
    pub table: Table<TicketId, Ticket>,
    completions: Vec<TicketId>,
    /// No deadline is earlier. One number in place of a timer for each ticket costs a call nothing.
    pub next_sweep: Time,
}

impl Default for Tickets {
    fn default() -> Self {
        Self { table: Table::default(), completions: Vec::new(), next_sweep: Time::NEVER }
    }
}

impl Tickets {
    #[inline(always)]
    pub fn issue(&mut self, job: Job, deadline: Time, parent: Option<ServedId>) -> TicketId {
        self.next_sweep = self.next_sweep.min(deadline);
        let (abandoned, delivered) = (false, false);
        self.table.insert(Ticket { job, deadline, parent, waker: None, abandoned, delivered })
    }

    #[inline]
    pub fn job(&mut self, id: TicketId) -> Option<&mut Job> {
        self.table.get_mut(id).map(|ticket| &mut ticket.job)
    }

    #[inline]
    pub fn is_delivered(&self, id: TicketId) -> bool {
        self.table.get(id).is_none_or(|ticket| ticket.delivered)
    }

    /// The result, if it is there. That is the end of the ticket.
    #[inline(always)]
    pub fn take(&mut self, id: TicketId) -> Option<Result<Outcome>> {
        match self.table.remove_if(id, |ticket| ticket.delivered)?.job {
            Job::Ended(result) => Some(result),
            _ => None,
        }
    }

    #[inline]
    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Makes the queued results visible, and collects their wakers.
    #[inline]
    pub fn deliver(&mut self, wakers: &mut Vec<Waker>) -> bool {
        if !self.has_completions() {
            return false;
        }
        for id in self.completions.drain(..) {
            let Some(ticket) = self.table.get_mut(id) else { continue };
            ticket.delivered = true;
            if let Some(waker) = ticket.waker.take() {
                wakers.push(waker);
            }
        }
        true
    }
}

impl State {
    /// The one way in which an operation ends. Whatever comes after the first result is dropped.
    #[inline(always)]
    pub fn finish(&mut self, id: TicketId, result: Result<Outcome>) {
        match self.tickets.table.get_mut(id) {
            Some(ticket) if !ticket.job.has_ended() && !ticket.abandoned => {
                ticket.job = Job::Ended(result);
                self.tickets.completions.push(id);
            }
            _ => self.discard(id, result),
        }
    }

    #[cold]
    fn discard(&mut self, id: TicketId, result: Result<Outcome>) {
        self.tickets.table.remove_if(id, |ticket| ticket.abandoned);
        if matches!(result, Ok(Outcome::Memory(_) | Outcome::Item(_))) {
            self.garbage.push(Box::new(result));
        }
    }

    /// Stops an operation, and ends it with `cause` put into an error that names it.
    pub fn abort(&mut self, id: TicketId, cause: Error) {
        let result = match self.tickets.job(id) {
            None | Some(Job::Ended(_)) => return,
            Some(Job::Call(_)) => Err(self.abort_call(id, cause)),
            Some(Job::Transfer(_)) => Err(self.abort_transfer(id, cause)),
            Some(&mut Job::Reclaim(region)) => Err(self.quarantine_error(region, cause)),
            // Its own timeout, or a full table, says nothing about its call.
            Some(Job::Wait(Awaited::Cancellation(deadline)))
                if *deadline <= self.now
                    || !matches!(cause.kind(), ErrorKind::TimedOut | ErrorKind::Exhausted) =>
            {
                Ok(Outcome::Done)
            }
            Some(Job::Wait(Awaited::Time(until))) if *until <= self.now => Ok(Outcome::Done),
            Some(Job::Wait(Awaited::Item(what))) => Err(cause.context(what)),
            Some(Job::Wait(_)) => Err(cause.context("a wait ended early")),
        };
        self.finish(id, result);
    }

    /// Gives up a ticket whose result is not wanted. Returns what to drop outside the lock.
    pub fn abandon(&mut self, id: TicketId) -> (Option<Ticket>, Option<Waker>) {
        let Some(ticket) = self.tickets.table.get_mut(id) else { return (None, None) };
        let waker = ticket.waker.take();
        if ticket.job.has_ended() {
            return (self.tickets.table.remove(id), waker);
        }
        ticket.abandoned = true;
        if !matches!(&ticket.job, Job::Call(call) if call.one_way) {
            self.abort(id, Error::new(ErrorKind::Cancelled, "it was dropped"));
        }
        (None, waker)
    }

    /// Why an operation with this deadline and parent must not go on, if there is a reason.
    #[inline]
    pub fn expiry(&self, deadline: Time, parent: Option<ServedId>) -> Option<Error> {
        if deadline <= self.now {
            return Some(Error::new(ErrorKind::TimedOut, "the deadline passed"));
        }
        self.admission.served.get(parent?)?.cancelled.map(|kind| match kind {
            ErrorKind::ShutDown => super::shutdown::closed(),
            _ => Error::new(ErrorKind::Cancelled, "its caller cancelled it or went away"),
        })
    }

    /// Ends the operations whose deadline has passed or whose parent was cancelled.
    pub fn sweep_tickets(&mut self) {
        let (mut expired, mut next) = (Vec::new(), Time::NEVER);
        for (id, ticket) in self.tickets.table.iter().filter(|(_, it)| !it.job.has_ended()) {
            match self.expiry(ticket.deadline, ticket.parent) {
                Some(cause) => expired.push((id, cause)),
                None => next = next.min(ticket.deadline),
            }
        }
        let pause = self.tickets.table.len() as u64 * SWEEP_NANOS_PER_TICKET;
        self.tickets.next_sweep = next.max(self.now.plus_nanos(pause));
        expired.into_iter().for_each(|(id, cause)| self.abort(id, cause));
    }
}
