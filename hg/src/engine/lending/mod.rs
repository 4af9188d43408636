//! Lending peers' calls to idle cores, while handlers are slow.
//!
//! A link stays on its core. But if that has slow calls from several links, it lends some of those
//! links to cores that have none. A link's calls then go to one queue, with one task that dispatches
//! them, until that has run dry; so they are still handed out in order.

mod loan;
#[cfg(test)]
mod model;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{self, Arc};
use std::task::{Context, Poll};

use petasos_bulk::LinkId;
use petasos_na::catch;
use petasos_na::provider::Time;

use self::loan::Loan;
use super::dispatch::Dispatcher;
use super::run::SLICE;
use crate::reactor::state::{Fate, PeerChange, Request, Service};

/// A handler that computes for this many nanoseconds is worth waking another core for.
const SLOW: u64 = 20_000;

/// What a core tells the others of its work. It writes this only around slow calls.
#[repr(align(128))]
pub(super) struct Load {
    /// How many links it has borrowed.
    borrowed: AtomicUsize,
    /// The nanosecond until which it counts as busy with its own.
    busy_until: AtomicU64,
}

impl Load {
    /// A core that has no thread of its own is not `available`, and never seems idle.
    pub fn new(available: bool) -> Self {
        Self { borrowed: usize::from(!available).into(), busy_until: 0.into() }
    }

    fn set_busy(&self, until: Time) {
        self.busy_until.store(until.nanos_since(Time::ZERO), Relaxed);
    }

    /// How many links it has borrowed, and one more if its own have slow calls.
    fn tasks(&self, now: Time) -> usize {
        let busy = self.busy_until.load(Relaxed) > now.nanos_since(Time::ZERO);
        self.borrowed.load(Relaxed) + usize::from(busy)
    }
}

/// The cores that have no slow calls. Two lenders may pick the same, and a loan then moves on.
fn idle_cores(loads: &[Load], now: Time) -> impl Iterator<Item = usize> {
    (0..loads.len()).filter(move |core| loads[*core].tasks(now) == 0)
}

/// A link's requests that wait for its borrower.
type Queue = Arc<Loan<Request>>;

/// The service of one of several cores.
#[repr(align(128))]
pub(super) struct Lender {
    dispatcher: Dispatcher,
    core: usize,
    loads: Arc<[Load]>,
    /// Whether the last calls that ran here were slow.
    slow: bool,
    loans: BTreeMap<LinkId, Queue>,
}

/// The link of a request that may be lent.
fn lendable(request: &Request) -> Option<LinkId> {
    let may = request.fate == Fate::Unserved && request.served.can_wait();
    request.sender.as_ref().filter(|_| may).map(|sender| sender.link)
}

fn dispatched(requests: &[Request]) -> usize {
    requests.iter().filter(|request| request.fate != Fate::Unserved).count()
}

impl Lender {
    pub fn new(dispatcher: Dispatcher, core: usize, loads: Arc<[Load]>) -> Self {
        Self { dispatcher, core, loads, slow: false, loans: BTreeMap::new() }
    }

    /// Moves the requests of the links that are lent to their queues.
    fn feed_loans(&mut self, requests: &mut [Request]) {
        for request in requests {
            if let Some(queue) = lendable(request).and_then(|link| self.loans.get(&link)) {
                queue.feed(|| request.lend());
            }
        }
        self.loans.retain(|_, queue| !queue.is_over());
    }

    /// Deals the other links that have requests out, between this core and those that are idle.
    fn make_loans(&mut self, requests: &mut [Request], now: Time) {
        let links: BTreeSet<_> = requests.iter().filter_map(lendable).collect();
        let others = idle_cores(&self.loads, now).take(links.len().saturating_sub(1));
        let cores: Vec<_> = std::iter::once(self.core).chain(others).collect();
        let dealt = links.into_iter().zip(cores.iter().cycle());
        let loans: Vec<_> = dealt.filter(|(_, core)| **core != self.core).collect();
        let queues = loans.iter().map(|(link, _)| (*link, Arc::new(Loan::new())));
        let queues: Vec<(_, Queue)> = queues.collect();
        self.loans.extend(queues.iter().cloned());
        self.feed_loans(requests);
        for ((_, queue), (_, &core)) in queues.into_iter().zip(loans) {
            Borrower::start(&self.dispatcher, queue, core, &self.loads);
        }
    }

    /// Lends what it can, and returns how many requests are then not to be dispatched here.
    #[cold]
    fn share(&mut self, requests: &mut [Request], now: Time) -> usize {
        if !self.loans.is_empty() {
            self.feed_loans(requests);
        }
        if self.slow {
            self.loads[self.core].set_busy(Time::NEVER);
            if requests.windows(2).any(|pair| lendable(&pair[0]) != lendable(&pair[1])) {
                self.make_loans(requests, now);
            }
        }
        dispatched(requests)
    }

    #[cold]
    fn judge(&mut self, ran: usize, began: Time, now: Time) {
        if ran > 0 {
            self.slow = now.nanos_since(began) >= SLOW * ran as u64;
        }
        self.loads[self.core].set_busy(if self.slow && ran > 0 { now + SLICE } else { Time::ZERO });
    }
}

impl Service for Lender {
    fn serve(&mut self, requests: &mut [Request], now: Time) {
        let lent = if self.slow || !self.loans.is_empty() { self.share(requests, now) } else { 0 };
        let ended = self.dispatcher.dispatch(requests, now);
        if self.slow || ended.nanos_since(now) >= SLOW {
            self.judge(dispatched(requests) - lent, now, ended);
        }
    }

    fn peer_changed(&mut self, change: PeerChange) {
        self.dispatcher.peer_changed(change);
    }
}

/// The task that dispatches a link's requests on another core.
struct Borrower {
    dispatcher: Dispatcher,
    /// `None` once it has passed that on.
    queue: Option<Queue>,
    core: usize,
    loads: Arc<[Load]>,
}

impl Borrower {
    fn start(lender: &Dispatcher, queue: Queue, core: usize, loads: &Arc<[Load]>) {
        loads[core].borrowed.fetch_add(1, Relaxed);
        let (dispatcher, queue, loads) = (lender.for_core(core), Some(queue), loads.clone());
        lender.engine.0.anchors[core].spawn(Box::new(Self { dispatcher, queue, core, loads }));
    }

    fn next(&self) -> Option<Request> {
        self.queue.as_ref()?.next()
    }

    /// Tells a request's own core what came of it.
    fn give_back(&self, mut lent: Request) {
        if let Ok(mut locked) = self.dispatcher.engine.0.anchor.lock() {
            locked.state.absorb_lent(&mut lent);
        }
    }

    /// Moves to an idle core, if there is one and this has other work. Returns whether it did.
    fn move_on(&mut self, now: Time) -> bool {
        let crowded = self.loads[self.core].tasks(now) > 1;
        let idle = crowded.then(|| idle_cores(&self.loads, now).next()).flatten();
        let moved = idle.and_then(|core| Some((core, self.queue.take()?)));
        moved.map(|(core, queue)| Self::start(&self.dispatcher, queue, core, &self.loads)).is_some()
    }
}

impl Future for Borrower {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let home = self.dispatcher.engine.0.anchor.clone();
        let end = home.now() + SLICE;
        while let Some(mut lent) = self.next() {
            match home.check(&lent.served.call) {
                Ok(()) => {
                    _ = catch(|| self.dispatcher.serve(std::slice::from_mut(&mut lent), home.now()))
                }
                Err(error) => lent.fail(error),
            }
            self.give_back(lent);
            let now = home.now();
            if now >= end && !self.move_on(now) {
                // This core's other work gets its turn.
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Borrower {
    /// If its core has closed, the rest are refused.
    fn drop(&mut self) {
        std::iter::from_fn(|| self.next()).for_each(|lent| self.give_back(lent));
        self.loads[self.core].borrowed.fetch_sub(1, Relaxed);
    }
}
