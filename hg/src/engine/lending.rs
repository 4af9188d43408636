//! Lending peers' calls to idle cores, while handlers are slow.
//!
//! A link stays on its core. But if that has slow calls from several peers, it lends some of those
//! peers to cores that have none. A peer's calls then go to one queue until all of them have been
//! dispatched, so they are still handed out in order.

use std::collections::{BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use petasos_bulk::LinkId;
use petasos_na::catch;
use petasos_na::provider::Time;

use super::dispatch::{Dispatcher, SLICE};
use super::lock;
use crate::reactor::state::{Fate, PeerChange, Request, Requests, Service};

/// A handler that computes for this long is worth waking another core for.
const SLOW: Duration = Duration::from_micros(20);

/// What a core tells the others of its work. It writes this only around slow calls.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Load {
    /// Whether it has a loan, or takes none.
    taken: AtomicBool,
    /// The nanosecond until which it counts as busy with its own peers.
    busy_until: AtomicU64,
}

impl Load {
    /// A core that has no thread of its own is not `available`.
    pub fn new(available: bool) -> Self {
        Self { taken: (!available).into(), ..Self::default() }
    }

    fn set_busy(&self, until: Time) {
        self.busy_until.store(until.nanos_since(Time::ZERO), Relaxed);
    }

    fn try_take(&self, now: Time) -> bool {
        self.busy_until.load(Relaxed) <= now.nanos_since(Time::ZERO)
            && !self.taken.load(Relaxed)
            && !self.taken.swap(true, Relaxed)
    }
}

/// The requests that wait for a borrower. `None` once that has dispatched them all, and ended.
type Queue = Arc<Mutex<Option<VecDeque<Requests>>>>;

/// The service of one of several cores.
#[repr(align(128))]
pub(super) struct Lender {
    dispatcher: Dispatcher,
    core: usize,
    loads: Arc<[Load]>,
    /// Whether the last calls that ran here were slow.
    slow: bool,
    loans: Vec<(BTreeSet<LinkId>, Queue)>,
}

fn may_be_lent(request: &Request) -> bool {
    matches!(request.fate, Fate::Unserved) && request.served.can_wait()
}

/// Moves the requests from these links to the queue.
fn lend(requests: &mut Requests, links: &BTreeSet<LinkId>, queue: &mut VecDeque<Requests>) {
    let lent = requests.iter_mut().filter(|(by, it)| may_be_lent(it) && links.contains(&by.link));
    queue.extend(lent.map(|(sender, request)| Requests::lend(request, sender)));
}

impl Lender {
    pub fn new(dispatcher: Dispatcher, core: usize, loads: Arc<[Load]>) -> Self {
        Self { dispatcher, core, loads, slow: false, loans: Vec::new() }
    }

    /// Deals the peers that have requests out, between this core and those that are idle.
    fn find_borrowers(&mut self, requests: &mut Requests, now: Time) {
        let waiting = requests.iter_mut().filter(|(_, request)| may_be_lent(request));
        let links: BTreeSet<_> = waiting.map(|(sender, _)| sender.link).collect();
        let idle =
            (0..self.loads.len()).filter(|it| *it != self.core && self.loads[*it].try_take(now));
        let idle: Vec<_> = idle.take(links.len().saturating_sub(1)).collect();
        for (turn, &core) in idle.iter().enumerate() {
            let links = links.iter().copied().skip(turn + 1).step_by(idle.len() + 1).collect();
            let mut queue = VecDeque::new();
            lend(requests, &links, &mut queue);
            let (dispatcher, queue) =
                (self.dispatcher.for_core(core), Arc::new(Some(queue).into()));
            self.loans.push((links, Arc::clone(&queue)));
            let borrower = Borrower { dispatcher, queue, core, loads: self.loads.clone() };
            self.dispatcher.engine.0.anchors[core].spawn(Box::new(borrower));
        }
    }

    #[cold]
    fn share(&mut self, requests: &mut Requests, now: Time) {
        self.loans.retain(|(links, queue)| {
            lock(queue).as_mut().map(|queue| lend(requests, links, queue)).is_some()
        });
        if self.slow {
            self.loads[self.core].set_busy(Time::NEVER);
            self.find_borrowers(requests, now);
        }
    }

    #[cold]
    fn judge(&mut self, requests: &mut Requests, began: Time, lent: usize) {
        let (ran, now) = (dispatched(requests) - lent, self.dispatcher.now);
        if ran > 0 {
            self.slow = now - began >= SLOW * ran as u32;
        }
        self.loads[self.core].set_busy(if self.slow { now + SLICE } else { Time::ZERO });
    }
}

fn dispatched(requests: &mut Requests) -> usize {
    requests.iter_mut().filter(|(_, request)| !matches!(request.fate, Fate::Unserved)).count()
}

impl Service for Lender {
    fn serve(&mut self, requests: &mut Requests, now: Time) {
        let mut lent = 0;
        if self.slow || !self.loans.is_empty() {
            self.share(requests, now);
            lent = dispatched(requests);
        }
        self.dispatcher.serve(requests, now);
        if self.slow || self.dispatcher.now >= now + SLOW {
            self.judge(requests, now, lent);
        }
    }

    fn peer_changed(&mut self, change: PeerChange) {
        self.dispatcher.peer_changed(change);
    }
}

/// The task that dispatches a loan's requests on another core.
struct Borrower {
    dispatcher: Dispatcher,
    queue: Queue,
    core: usize,
    loads: Arc<[Load]>,
}

impl Borrower {
    /// Each is asked for only once the last has been dispatched, so the loan cannot end before that.
    fn next(&self) -> Option<Requests> {
        let mut queue = lock(&self.queue);
        let next = queue.as_mut()?.pop_front();
        queue.take_if(|_| next.is_none());
        next
    }

    /// Tells a request's own core what came of it.
    fn give_back(&self, mut lent: Requests) {
        if let Ok(mut locked) = self.dispatcher.engine.0.anchor.lock() {
            locked.state.absorb_lent(&mut lent);
        }
    }
}

impl Future for Borrower {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let home = self.dispatcher.engine.0.anchor.clone();
        let end = home.now() + SLICE;
        while let Some(mut lent) = self.next() {
            for (_, request) in lent.iter_mut() {
                if let Err(error) = home.check(&request.served.call) {
                    request.fate = Fate::Answered(Err(error));
                }
            }
            let _ = catch(|| self.dispatcher.serve(&mut lent, home.now()));
            self.give_back(lent);
            if self.dispatcher.now >= end {
                // This core's own links get their turn.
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
        self.loads[self.core].taken.store(false, Relaxed);
    }
}
