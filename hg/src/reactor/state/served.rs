//! A peer's call, from when it is taken in until it is answered.

use std::num::NonZeroU32;
use std::time::Duration;

use petasos_bulk::protocol::StagingJob;
use petasos_bulk::shares::Tenant;
use petasos_bulk::{OperationId, Task};
use petasos_na::provider::Time;
use petasos_na::{Payload, Result};

use crate::codec::Encoding;
use crate::rpc::Header;

/// A call that has waited is refused at least this long before its deadline, so that its caller hears.
const NOTICE: Duration = Duration::from_millis(10);

/// A call that is being served, as the operations that it starts inherit it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parent {
    pub deadline: Time,
    /// No other call to its engine has it, and it is never 0.
    pub serial: u64,
    /// The number of that reactor.
    pub reactor: NonZeroU32,
    /// The slot of its link in that reactor's table.
    pub tenant: Tenant,
    /// How many calls it is nested in.
    pub depth: u8,
}

impl Parent {
    /// A name that no other call in this process has.
    #[inline]
    pub fn task(&self) -> Task {
        Task([self.serial, self.reactor.get().into()])
    }
}

/// The duty to answer a call, and all that the call holds until then. Exactly one answer is given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Served {
    pub call: Parent,
    pub one_way: bool,
    /// These two are those of a plain request, until its envelope has been read.
    pub encoding: Encoding,
    pub arguments_at: u8,
    pub(super) slot: u16,
    pub(super) charge: u32,
    /// What it holds of `limits.max_calls`, and of the workers.
    pub(super) place: Place,
    pub(super) worker: Place,
    /// What it holds of its RPC's own limit, and which that is.
    pub(super) turn: Place,
    pub(super) limit: u32,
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

/// What a worker's thread is given.
pub(crate) enum Assignment {
    Job(Served, Job),
    Copy(StagingJob),
}

/// Work for a worker that is no call of its own.
pub(crate) struct Step {
    /// It gets the operation that it is to end, and the call that it is part of.
    pub run: Box<dyn FnOnce(OperationId, Parent) + Send>,
    /// Whether a worker may be waiting for it.
    pub from_worker: bool,
}

impl Served {
    /// Of no call.
    pub(super) const NONE: Self = Self {
        call: Parent {
            deadline: Time::ZERO,
            serial: 0,
            reactor: NonZeroU32::MAX,
            tenant: 0,
            depth: 0,
        },
        one_way: false,
        encoding: Encoding::Positional,
        arguments_at: size_of::<Header>() as u8,
        slot: 0,
        charge: 0,
        place: Place::None,
        worker: Place::None,
        turn: Place::None,
        limit: 0,
    };

    /// Whether its dispatch may be left to a later round. A handler may be waiting for a call from
    /// its own engine, so that cannot queue behind others.
    #[inline]
    pub fn can_wait(&self) -> bool {
        self.place != Place::None
    }

    /// Whether it stands for a [`Step`]. Every call is charged something.
    pub(super) fn is_step(&self) -> bool {
        self.charge == 0
    }

    /// Until when a call that came at `arrived` waits for its turn. Nobody waits to hear of a one-way
    /// call, and its peer has no other call here that could start.
    pub(super) fn patience(&self, arrived: Time) -> Time {
        if self.one_way { Time::NEVER } else { self.last_start(arrived, Duration::ZERO) }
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
