//! What the transfer protocol needs from the engine, and what it tells it.

use std::collections::BTreeMap;

use petasos_na::provider::{ConnId, Direct, OpId, Rma};
use petasos_na::table::Id;
use petasos_na::{Error, ErrorKind, Result};

use super::directory::Lease;
use super::frames::Side;
use super::regions::RegistrationJob;
use crate::ids::{LinkId, OperationId};
use crate::memory::{Memory, take_back};

/// The engine's providers, by number.
pub trait Endpoints {
    /// How many there are.
    fn count(&self) -> usize;
    /// The one-sided access of one of them, unless it has none or has been dropped.
    fn rma(&mut self, endpoint: usize) -> Option<&mut dyn Rma>;
}

/// A link that is up, as its transfers see it.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// Its name.
    pub link: LinkId,
    /// The number of its provider.
    pub endpoint: usize,
    /// That provider's name for it.
    pub conn: ConnId,
    /// That provider's one-sided access.
    pub direct: Option<Direct>,
    /// The incarnation of the engine at its far end.
    pub incarnation: u64,
    /// Whether both ends know fragments that are lists of ranges.
    pub lists: bool,
    /// Whether its far end speaks Mercury's protocol, and so none of these frames.
    pub mercury: bool,
}

/// Names one side of a fragment.
#[derive(Clone, Copy, Debug)]
pub struct FragmentId {
    /// The link to hand it back to.
    pub link: LinkId,
    pub(super) side: Side,
    pub(super) slot: u16,
}

/// Something that the engine must act on.
#[derive(Debug)]
pub enum Event {
    /// Nothing touches a retired region any more. Its memory is the result of this operation, if
    /// any: a reclaim, or a transfer that succeeded.
    Released(Option<OperationId>, Box<Memory>),
    /// A retired region is quarantined for good, and this operation will never get it.
    Stranded(Option<OperationId>),
    /// An atomic found this value.
    Value(OperationId, u64),
    /// A transfer or an atomic failed. The flag says whether it may have taken effect.
    Failed(OperationId, Error, bool),
    /// A fragment's region was retired: call [`Transfers::interrupt`](super::Transfers::interrupt).
    Interrupt(FragmentId),
    /// The pull of a parcel on this link has ended. The number is that which it was begun with.
    Fetched(LinkId, u64, Result<Vec<u8>>),
    /// Memory is to be registered, outside the lock.
    Register(RegistrationJob),
    /// This core has a mirror of a region that was retired: call its
    /// [`retire_mirror`](super::Resources::retire_mirror).
    Mirrored(usize, Lease),
    /// Nothing touches a mirror any more. Drop its view, if that is given, and only then call its
    /// home's [`end_lease`](super::Resources::end_lease).
    MirrorEnded(Lease, Option<Box<Memory>>),
}

/// The transfers that pull parcels. They are no operations of the engine's, so they end otherwise.
#[derive(Default)]
pub(super) struct Fetches {
    open: BTreeMap<OperationId, (LinkId, u64)>,
    count: u64,
}

impl Fetches {
    /// An id that the engine never issues.
    pub fn add(&mut self, link: LinkId, number: u64) -> OperationId {
        self.count += 1;
        let id = OperationId::from_raw(OpId::private(self.count).raw());
        self.open.insert(id, (link, number));
        id
    }

    /// Makes the end of one of them an [`Event::Fetched`].
    pub fn translate(&mut self, event: Event) -> Event {
        let (Event::Released(Some(id), _) | Event::Stranded(Some(id)) | Event::Failed(id, ..)) =
            event
        else {
            return event;
        };
        let Some((link, number)) = self.open.remove(&id) else { return event };
        let bytes = match event {
            Event::Released(_, memory) => take_back(memory),
            Event::Failed(_, cause, _) => Err(cause),
            _ => Err(Error::new(ErrorKind::Quarantined, "its buffer could not be deregistered")),
        };
        Event::Fetched(link, number, bytes)
    }
}
