//! What the sessions of one reactor share, and what they tell it.

use std::collections::VecDeque;

use petasos_bulk::OperationId;
use petasos_bulk::protocol::Resources;
use petasos_bulk::shares::Tenant;
use petasos_na::provider::Time;
use petasos_na::{Error, Payload};

use super::Inbound;
use super::mercury::Names;
use crate::budget::Allowance;
use crate::codec::Encoding;
use crate::limits::Limits;

pub(crate) struct Context {
    pub limits: Limits,
    /// `limits.timeout` and `limits.max_call_time`, in nanoseconds.
    pub timeout: u64,
    pub(super) max_call_time: u64,
    /// The clock, as the reactor last read it.
    pub now: Time,
    pub intake: Intake,
    pub bulk: Resources,
    /// What has happened, other than what a method returns.
    pub events: VecDeque<Event>,
    /// The bytes of requests and unsent replies.
    pub buffered: u64,
    /// How many of them there may be here.
    pub room: Allowance,
    /// The calls that no handler saw.
    pub refused: u64,
    /// The serial number of the last call that was taken in. None has 0.
    pub serial: u64,
    /// Where the keys of parcels come from. Without it, none is sent.
    pub secrets: Option<blake3::OutputReader>,
    /// The RPCs that Mercury's peers can call, and `transports.mercury.checksums`.
    pub names: Names,
    pub mercury_checksums: bool,
}

/// Whose calls are taken in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intake {
    All,
    /// A running handler may be waiting for its call to its own engine.
    Own,
    None,
}

#[derive(Debug)]
pub(crate) enum Event {
    /// One of our calls that had to wait now has this slot.
    Sent(OperationId, u16),
    /// One of our one-way calls is with the provider, or is the next frame that it takes.
    Left(OperationId),
    /// The last frame of a long reply has come.
    Replied(OperationId, Payload),
    /// One of our calls failed. The flag says whether it may have run.
    Failed(OperationId, Error, bool),
    /// The peer dropped one of our one-way calls, which had left, without running it.
    Dropped(Error),
    /// A call from one of Mercury's peers has come whole, and has its turn.
    Arrived(Tenant, Box<(Inbound, Encoding, Payload)>),
    /// Nobody waits any more for the peer's call with this serial number.
    Cancelled(Tenant, u64),
}

impl Context {
    pub fn new(limits: Limits, bulk: Resources) -> Self {
        let (now, intake, events) = (Time::ZERO, Intake::All, VecDeque::new());
        let [timeout, max_call_time] = [limits.timeout, limits.max_call_time].map(Time::nanos_in);
        Self {
            room: Allowance::whole(limits.max_buffered),
            limits,
            timeout,
            max_call_time,
            now,
            intake,
            bulk,
            events,
            buffered: 0,
            refused: 0,
            serial: 0,
            secrets: None,
            names: Names::default(),
            mercury_checksums: false,
        }
    }

    /// Whether a link that holds `held` bytes in long messages may buffer `len` more. It may hold only
    /// as much as it leaves free, so there is always some room for others.
    #[inline]
    pub(super) fn has_room(&self, held: usize, len: usize) -> bool {
        self.room.covers(self.buffered + (held + len) as u64)
    }
}
