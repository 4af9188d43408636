//! Two sides of a link, each driven as an engine would drive it, one step at a time.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Mutex;

use petasos_na::frame::{Head, take};
use petasos_na::provider::{ConnId, Direction, Fence, MIN_FRAME, Time};
use petasos_na::table::Table;
use petasos_na::{Error, ErrorKind, Result};

use super::fabric::{Grants, Nic, direct};
use crate::memory::{Device, DeviceMemory, Memory, Segments, for_reading, for_writing};
use crate::protocol::{Endpoints, Event, Path, Permission, RegionId, Resources, Transfers, frames};
use crate::{Access, Handle, LinkId, Method, OperationId, Selection};

/// Several frames, and two one-sided operations.
pub const LEN: usize = 10_000;
pub const WINDOW: u64 = 1 << 20;
pub const FENCES: [Option<Fence>; 4] =
    [None, Some(Fence::Revoke), Some(Fence::Close), Some(Fence::None)];

/// Bytes that are never 0, and differ from their neighbours.
pub fn pattern(len: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(len.div_ceil(251))[..len].to_vec()
}

/// A device. One with no bytes claims to have some, and fails.
pub struct Disk(pub Mutex<Vec<u8>>);

impl Disk {
    fn with(&self, offset: u64, len: usize, copy: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut bytes = self.0.lock().unwrap();
        bytes
            .get_mut(offset as usize..offset as usize + len)
            .map(copy)
            .ok_or(io::Error::other("bad"))
    }
}

impl DeviceMemory for Disk {
    fn size(&self) -> u64 {
        Some(self.0.lock().unwrap().len()).filter(|len| *len > 0).unwrap_or(LEN) as u64
    }

    fn copy_to_host(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.with(offset, into.len(), |bytes| into.copy_from_slice(bytes))
    }

    fn copy_from_host(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.with(offset, from.len(), |bytes| bytes.copy_from_slice(from))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Heap,
    Segments,
    Device,
}

pub const KINDS: [Kind; 3] = [Kind::Heap, Kind::Segments, Kind::Device];

impl Kind {
    /// Read-only memory with the [`pattern`].
    pub fn source(self, len: usize) -> Box<Memory> {
        let bytes = pattern(len);
        match self {
            Self::Heap => for_reading(bytes).0,
            Self::Segments => for_reading(Self::split(&bytes)).0,
            Self::Device => for_reading(Device::new(Disk(bytes.into()))).0,
        }
    }

    /// Writable zeros.
    pub fn target(self, len: usize) -> Box<Memory> {
        let bytes = vec![0; len];
        match self {
            Self::Heap => for_writing(bytes),
            Self::Segments => for_writing(Self::split(&bytes)),
            Self::Device => for_writing(Device::new(Disk(bytes.into()))),
        }
    }

    fn split(bytes: &[u8]) -> Segments<Vec<u8>> {
        let (first, second) = bytes.split_at(bytes.len() / 3);
        Segments::new([first.to_vec(), Vec::new(), second.to_vec()])
    }
}

fn contents(memory: &Memory) -> Vec<u8> {
    let Some(backing) = memory.backing() else { return memory.copy().unwrap_or_default().to_vec() };
    let mut bytes = vec![0; memory.size() as usize];
    backing.read(0, &mut bytes).map_or(Vec::new(), |()| bytes)
}

/// How an operation ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With its memory, which held these bytes.
    Bytes(Vec<u8>),
    Value(u64),
    Failed(ErrorKind, bool),
    Aborted,
    Stranded,
}

pub struct Node {
    pub transfers: Transfers,
    pub resources: Resources,
    pub nic: Nic,
    pub path: Path,
    /// The frames on their way to the peer.
    pub wire: VecDeque<Vec<u8>>,
    /// The heads of all that it has sent.
    pub sent: Vec<Head>,
    /// Every operation, and how it ended if it has.
    pub operations: Table<OperationId, Option<Outcome>>,
    pub exposed: BTreeMap<RegionId, Handle>,
    pub closed: bool,
    incarnation: u64,
}

impl Node {
    fn new(side: usize, fence: Option<Fence>, grants: &Grants) -> Self {
        let (link, direct) = (Table::<LinkId, ()>::default().insert(()), fence.map(direct));
        let (incarnation, conn) = (side as u64, ConnId(0));
        let path = Path {
            link,
            endpoint: 0,
            conn,
            direct,
            incarnation: 1 - incarnation,
            lists: true,
            mercury: false,
        };
        // SAFETY: there is one provider, `nic`, which touches memory only in `complete`.
        let resources = unsafe { Resources::new(WINDOW, u64::MAX) };
        let (mut transfers, nic) = (Transfers::default(), Nic::new(side, direct, grants));
        transfers.establish(path);
        let (wire, sent, operations, exposed, closed) = Default::default();
        Self {
            transfers,
            resources,
            nic,
            path,
            wire,
            sent,
            operations,
            exposed,
            closed,
            incarnation,
        }
    }

    pub fn expose(&mut self, memory: Box<Memory>, to: Permission) -> (RegionId, Handle) {
        // Each secret differs, as each id does.
        let (kind, serial) = (memory.kind(), self.operations.insert(Some(Outcome::Aborted)));
        let secret = u128::from(petasos_na::table::Id::generation(serial)).to_le_bytes();
        let (region, key) = self.resources.expose(memory, to, secret);
        let handle = Handle::new(self.incarnation, "", key, kind, to);
        self.exposed.insert(region, handle.clone());
        (region, handle)
    }

    pub fn reclaim(&mut self, region: RegionId) -> OperationId {
        let id = self.operations.insert(None);
        self.exposed.remove(&region);
        self.resources.retire(region, Some(id));
        id
    }

    pub fn add(&mut self, access: Access, local: Option<Box<Memory>>) -> OperationId {
        let id = self.operations.insert(None);
        self.transfers.add(id, access, local, &mut self.resources);
        id
    }

    pub fn copy(
        &mut self,
        direction: Direction,
        handle: &Handle,
        local: Box<Memory>,
        part: &Selection,
    ) -> OperationId {
        self.add(Access::copy(direction, handle, &local, part).unwrap(), Some(local))
    }

    /// Gives an operation up unless it has ended, and returns whether it was under way.
    pub fn abort(&mut self, id: OperationId) -> Option<bool> {
        self.settle();
        self.outcome(id).is_none().then(|| {
            self.end(id, Outcome::Aborted);
            self.transfers.abort(id, &mut self.resources)
        })
    }

    pub fn outcome(&self, id: OperationId) -> Option<Outcome> {
        self.operations.get(id).unwrap().clone()
    }

    fn end(&mut self, id: OperationId, outcome: Outcome) {
        assert_eq!(self.operations.get_mut(id).unwrap().replace(outcome), None, "it ended twice");
    }

    /// Acts on its events. Returns whether there were any.
    pub fn settle(&mut self) -> bool {
        let had_events = self.resources.events_due() > 0;
        while let Some(event) = self.resources.next_event(&mut self.nic) {
            match event {
                Event::Released(heir, memory) => {
                    let first = memory.locate(0, 1).map(|(segment, _)| segment);
                    assert!(self.nic.registrations.values().all(|(span, _)| Some(*span) != first));
                    heir.into_iter().for_each(|id| self.end(id, Outcome::Bytes(contents(&memory))));
                }
                Event::Stranded(heir) => {
                    heir.into_iter().for_each(|id| self.end(id, Outcome::Stranded))
                }
                Event::Value(id, value) => self.end(id, Outcome::Value(value)),
                Event::Failed(id, error, ran) => self.end(id, Outcome::Failed(error.kind(), ran)),
                Event::Interrupt(id) => self.transfers.interrupt(id, &mut self.resources),
                Event::Register(_) | Event::Fetched(..) => {
                    panic!("there is no registrar or parcel")
                }
                Event::Mirrored(..) | Event::MirrorEnded(..) => panic!("a side has one core"),
            }
        }
        had_events
    }

    /// Sends its control frames, or else one frame of data. Returns whether anything was done.
    pub fn send(&mut self) -> bool {
        let (settled, before) = (self.settle(), self.wire.len());
        let starting = !self.closed && !self.transfers.queues.starting.is_empty();
        if !self.closed {
            self.transfers.advance(self.nic.rma(0), Time::ZERO, &mut self.resources);
            self.wire.extend(self.transfers.control_frames().drain(..).map(|it| it.to_vec()));
        }
        if !self.closed && self.wire.len() == before {
            self.transfers.send_data(&mut self.resources, |head, body| {
                let part = &body[..body.len().min(MIN_FRAME - head.len())];
                self.wire.push_back([head, part].concat());
                Some(part.len())
            });
        }
        for frame in self.wire.range(before..) {
            assert!(frame.len() <= MIN_FRAME);
            self.sent.push(take(&mut &frame[..]).unwrap());
        }
        settled | starting | (self.resources.events_due() > 0) | (self.wire.len() > before)
    }

    pub fn receive(&mut self, mut frame: &[u8]) -> Result<()> {
        let head = take(&mut frame)?;
        self.transfers.handle_frame(head, frame, &mut self.resources)
    }

    /// Has its device do one operation, if it has one.
    pub fn complete(&mut self) -> bool {
        let Some((op, result)) = self.nic.complete() else { return false };
        let id = self.resources.completed(op).unwrap();
        if !self.closed {
            self.transfers.completed(id, result, &mut self.resources);
        }
        true
    }

    /// Runs one copy to or from a device, if it has one.
    pub fn stage(&mut self) -> bool {
        let Some(mut job) = self.resources.jobs().pop() else { return false };
        job.run();
        match self.closed {
            false => self.transfers.staged(job, &mut self.resources),
            true => self.resources.discard(job),
        }
        true
    }

    pub fn close(&mut self) {
        self.settle();
        if !std::mem::replace(&mut self.closed, true) {
            self.nic.close();
            self.transfers.close(&Error::new(ErrorKind::Disconnected, "lost"), &mut self.resources);
        }
    }

    /// The kinds of frame that it has sent, with each run of data as one.
    pub fn kinds(&self) -> Vec<u8> {
        let mut kinds: Vec<_> = self.sent.iter().map(|head| head.kind).collect();
        kinds.dedup_by(|one, other| [*one, *other] == [frames::DATA; 2]);
        kinds
    }

    pub fn count(&self, kind: u8) -> usize {
        self.sent.iter().filter(|head| head.kind == kind).count()
    }
}

/// A transfer of `len` bytes between the two sides.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub direction: Direction,
    pub local: Kind,
    pub remote: Kind,
    pub method: Option<Method>,
    pub checksum: bool,
    pub len: usize,
}

pub const PULL: Case = Case {
    direction: Direction::Pull,
    local: Kind::Heap,
    remote: Kind::Heap,
    method: None,
    checksum: false,
    len: LEN,
};
pub const PUSH: Case = Case { direction: Direction::Push, ..PULL };

impl Case {
    /// Every way that a link with `fence` has, between every two kinds of memory.
    pub fn all(fence: Option<Fence>) -> Vec<Self> {
        let mut all = Vec::new();
        for (case, checksum) in [(PULL, false), (PULL, true), (PUSH, false), (PUSH, true)] {
            for (local, remote) in KINDS.into_iter().flat_map(|one| KINDS.map(|other| (one, other)))
            {
                let case = Self { local, remote, checksum, ..case };
                all.push(case);
                let offers = fence == Some(Fence::Revoke) || case.direction == Direction::Push;
                if fence.is_some() && offers && ![local, remote].contains(&Kind::Device) {
                    all.push(Self { method: Some(Method::Owner), ..case });
                }
            }
        }
        all
    }

    /// Exposes the owner's memory, and adds the transfer of these `ranges`, or of everything.
    pub fn begin(
        self,
        [requester, owner]: [&mut Node; 2],
        ranges: Option<Vec<(std::ops::Range<u64>, u64)>>,
    ) -> (OperationId, RegionId) {
        let Self { direction, local, remote, method, checksum, len } = self;
        let (local, (region, handle)) = match direction {
            Direction::Pull => {
                (local.target(len), owner.expose(remote.source(len), Permission::Read))
            }
            Direction::Push => {
                (local.source(len), owner.expose(remote.target(len), Permission::Write))
            }
        };
        let part = Selection { at: 0, ranges, method, checksum };
        (requester.copy(direction, &handle, local, &part), region)
    }
}

/// Either side can play either role; the names are those that most tests give them.
pub struct Pair {
    pub requester: Node,
    pub owner: Node,
}

impl Pair {
    pub fn new(fence: Option<Fence>) -> Self {
        let grants = Grants::default();
        Self { requester: Node::new(0, fence, &grants), owner: Node::new(1, fence, &grants) }
    }

    /// One side, and then the other.
    pub fn sides(&mut self, swapped: bool) -> [&mut Node; 2] {
        let Self { requester, owner } = self;
        if swapped { [owner, requester] } else { [requester, owner] }
    }

    pub fn begin(&mut self, case: Case) -> (OperationId, RegionId) {
        case.begin(self.sides(false), None)
    }

    /// Delivers a side's next frame, if it has sent one. Neither side may break the protocol.
    pub fn deliver(&mut self, swapped: bool) -> bool {
        let [from, to] = self.sides(swapped);
        let Some(frame) = from.wire.pop_front() else { return false };
        if !to.closed {
            to.receive(&frame).unwrap();
        }
        true
    }

    /// Takes one step, if there is one. Devices come last, so that frames overtake them.
    pub fn step(&mut self) -> bool {
        self.deliver(false)
            || self.deliver(true)
            || self.sides(false).into_iter().any(Node::send)
            || self.sides(false).into_iter().any(|side| side.complete() || side.stage())
    }

    /// Takes that many steps, and returns whether there were so many.
    pub fn steps(&mut self, count: usize) -> bool {
        (0..count).all(|_| self.step())
    }

    pub fn run(&mut self) {
        assert!(!self.steps(1_000_000), "it never comes to rest");
    }

    /// Runs until `condition` holds.
    pub fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            assert!(self.step(), "it came to rest first");
        }
    }

    /// Runs a transfer to its end, and returns the bytes of the side that was written.
    pub fn result(&mut self, case: Case, (id, region): (OperationId, RegionId)) -> Vec<u8> {
        self.run();
        let reclaim = self.owner.reclaim(region);
        self.run();
        match (self.requester.outcome(id), self.owner.outcome(reclaim), case.direction) {
            (Some(Outcome::Bytes(bytes)), Some(Outcome::Bytes(_)), Direction::Pull)
            | (Some(Outcome::Bytes(_)), Some(Outcome::Bytes(bytes)), Direction::Push) => bytes,
            other => panic!("{case:?}: {:.200}", format!("{other:?}")),
        }
    }

    /// Runs a whole transfer, and checks its bytes.
    pub fn transfer(&mut self, case: Case) {
        let begun = self.begin(case);
        assert!(self.result(case, begun) == pattern(case.len), "{case:?}");
        assert_eq!(self.finish(), 0);
    }

    /// Reclaims everything, and checks that each operation has ended and that nothing is held.
    /// Returns how many regions are stranded, which only a lost link with no fence may cause.
    pub fn finish(&mut self) -> u64 {
        self.run();
        for side in self.sides(false) {
            std::mem::take(&mut side.exposed).into_keys().for_each(|it| _ = side.reclaim(it));
        }
        self.run();
        let stranded = self.sides(false).map(|side| {
            let traffic = side.resources.traffic();
            assert!(
                side.operations.iter().all(|(_, outcome)| outcome.is_some()),
                "one never ended"
            );
            assert!(!side.transfers.is_busy() && side.resources.in_flight.is_empty());
            assert_eq!((traffic.fragments, side.resources.staging.ours()), (0, 0));
            if traffic.regions > 0 {
                assert!(
                    side.closed && side.path.direct.unwrap().fence == Fence::None,
                    "a pin is left"
                );
            } else {
                assert_eq!(traffic.quarantined_bytes, 0);
                assert_eq!((side.nic.registrations.len(), side.nic.grants()), (0, 0));
            }
            traffic.regions
        });
        stranded.iter().sum()
    }
}
