//! A peer's call, from when it is taken in until it is answered.

use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::Task;
use petasos_bulk::shares::Tenant;
use petasos_na::provider::Time;
use petasos_na::{Payload, Result};

use crate::session::PeerInfo;

/// A call that has waited is refused at least this long before its deadline, so that its caller hears.
const NOTICE: Duration = Duration::from_millis(10);

/// A call that is being served, as the operations that it starts inherit it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parent {
    pub deadline: Time,
    /// No other call to its engine has it, and it is never 0.
    pub serial: u64,
    /// The number of that reactor.
    pub reactor: std::num::NonZeroU32,
    /// The slot of its link in that reactor's table.
    pub tenant: Tenant,
    /// How many calls it is nested in.
    pub depth: u8,
}

impl Parent {
    /// A name that no other call in this process has.
    #[inline]
    pub fn task(&self) -> Task {
        Task::from(self.reactor.get()) << 64 | Task::from(self.serial)
    }
}

/// The duty to answer a call, and all that the call holds until then. Exactly one answer is given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Served {
    pub call: Parent,
    pub one_way: bool,
    pub(super) slot: u16,
    pub(super) charge: u32,
    /// What it holds of `limits.max_calls`, and of the workers.
    pub(super) place: Place,
    pub(super) worker: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    None,
    Ordinary,
    /// The one that is kept for calls of its peer and its depth.
    Reserve,
}

/// Whether a handler succeeded, with its encoded reply or error beside this; or why there is neither.
pub(crate) type Verdict = Result<bool>;

/// The run of a blocking handler.
pub(crate) type Job = Box<dyn FnOnce() -> (Verdict, Payload) + Send>;

/// A call on its way to its handler, and back.
pub(crate) struct Request {
    pub served: Served,
    pub arrived: Time,
    /// What the peer sent; and then the reply, if there is one at once.
    pub payload: Payload,
    pub fate: Fate,
    /// Its sender's index in the batch.
    sender: u32,
}

/// What the dispatch made of a request.
pub(crate) enum Fate {
    /// Nothing. It is dispatched again later.
    Unserved,
    Answered(Verdict),
    /// Something else has taken on its [`Served`].
    Deferred,
    /// It needs a worker, for about this long.
    Blocking(Box<(Job, Duration)>),
}

impl Served {
    /// Whether its dispatch may be left to a later round. A handler may be waiting for a call from
    /// its own engine, so that cannot queue behind others.
    #[inline]
    pub fn can_wait(&self) -> bool {
        self.place != Place::None
    }

    /// The time by which a call that came at `arrived` must begin, if it takes as long as `estimate`.
    /// It may wait for a tenth of its time in any case, since its caller may know better. Nobody
    /// waits for the end of a one-way call.
    pub fn last_start(&self, arrived: Time, estimate: Duration) -> Time {
        let time = self.call.deadline - arrived;
        let margin = if self.one_way { Duration::ZERO } else { estimate.min(time - time / 10) };
        arrived + (time - margin.max(NOTICE.min(time / 10)))
    }
}

/// The requests that a round starts. Those in a row from one peer share one count of its `Arc`.
#[derive(Default)]
pub(crate) struct Requests {
    pub(super) list: Vec<Request>,
    senders: Vec<Arc<PeerInfo>>,
}

impl Requests {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Each request, and who sent it.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Arc<PeerInfo>, &mut Request)> {
        self.list.iter_mut().map(|request| (&self.senders[request.sender as usize], request))
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        served: Served,
        arrived: Time,
        payload: Payload,
        sender: &Arc<PeerInfo>,
    ) {
        if !self.senders.last().is_some_and(|last| Arc::ptr_eq(last, sender)) {
            self.senders.push(sender.clone());
        }
        let sender = self.senders.len() as u32 - 1;
        self.list.push(Request { served, arrived, payload, fate: Fate::Unserved, sender });
    }

    /// Takes over `request` for another core, and leaves it deferred.
    pub fn lend(request: &mut Request, sender: &Arc<PeerInfo>) -> Self {
        let mut lent = Self::default();
        lent.push(request.served, request.arrived, std::mem::take(&mut request.payload), sender);
        request.fate = Fate::Deferred;
        lent
    }

    /// Empties it. The last sender stays, since it mostly sends the next request too.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.list.clear();
        if let Some(others @ 1..) = self.senders.len().checked_sub(1) {
            self.senders.drain(..others);
        }
    }
}
