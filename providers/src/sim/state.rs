//! The state of a simulated network: its nodes, and what is on its way to each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use petasos_na::provider::{ConnId, ConnInfo, OpId, Time};
use petasos_na::{Error, Result};
use slab::Slab;

use super::faults::{Dice, SimFabric, SimFaults};
use super::links::{End, EndId, Packet};
use super::rma::{Lent, Operation, Registered};

/// The most events that one poll takes.
const BATCH: usize = 64;

/// The place of one core of an engine on a simulated network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(super) u64);

/// When an event is due, and a serial number that breaks ties.
type Due = (Time, u64);

// Every map is ordered: a hash map's order would differ between two runs of one seed.
pub(super) struct State {
    /// The latest time that any node was given.
    pub now: Time,
    pub dice: Dice,
    pub faults: SimFaults,
    pub nodes: BTreeMap<NodeId, Node>,
    pub names: BTreeMap<String, NodeId>,
    /// The nodes of each engine that has several, by its first. They take turns at its names.
    pub cores: BTreeMap<NodeId, VecDeque<NodeId>>,
    pub ends: BTreeMap<EndId, End>,
    pub grants: BTreeMap<(EndId, u64), Lent>,
    /// Pairs of nodes, the lower first, between which nothing passes.
    pub partitions: BTreeSet<(NodeId, NodeId)>,
    /// The first breach of the provider interface by an engine.
    pub violation: Option<&'static str>,
    /// Takes in everything that is reported, so that two runs can be compared.
    pub history: DefaultHasher,
    /// The frames that have been sent by the ends that dialed.
    pub dialers_frames: u64,
    serial: u64,
}

#[derive(Default)]
pub(super) struct Node {
    pub fabric: SimFabric,
    /// Two threads may open an engine's provider at once. It then drops one, and lives on.
    pub providers: usize,
    pub killed: bool,
    pub conns: Slab<EndId>,
    pub unflushed: Vec<(EndId, Vec<u8>)>,
    pub registrations: Slab<Registered>,
    /// Operations whose completion has not been reported.
    pub operations: BTreeMap<OpId, Operation>,
    events: BTreeMap<Due, Event>,
    /// Events that came due behind a partition.
    held: Vec<(Due, Event)>,
    /// The eventfd of a node that sleeps on the real clock until its next event.
    pub sleeper: Option<Arc<ParentOnly>>,
}

pub(super) enum Event {
    Packet(EndId, Packet),
    /// An operation reaches the peer's memory.
    Access(OpId),
    Completion(OpId, Result<()>),
    /// A completion that answers to no operation.
    Stray(OpId),
}

/// What a node tells its engine, once the network's lock is released.
pub(super) enum Report {
    Up(ConnId, ConnInfo),
    Down(ConnId, Error),
    Writable(ConnId),
    Frame { conn: ConnId, bytes: Vec<u8>, place: bool, flip: Option<u64> },
    Completed(OpId, Result<()>),
}

impl State {
    pub fn new(seed: u64, faults: SimFaults) -> Self {
        Self {
            now: Time::ZERO,
            dice: Dice(seed),
            faults,
            nodes: BTreeMap::new(),
            names: BTreeMap::new(),
            cores: BTreeMap::new(),
            ends: BTreeMap::new(),
            grants: BTreeMap::new(),
            partitions: BTreeSet::new(),
            violation: None,
            history: DefaultHasher::new(),
            dialers_frames: 0,
            serial: 0,
        }
    }

    /// A number that this network has not given out before.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The node of a provider, which is there from its opening to its drop.
    pub fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.entry(id).or_default()
    }

    pub fn violated(&mut self, how: &'static str) {
        petasos_na::log!(error, "an engine on a simulated network {how}");
        self.violation.get_or_insert(how);
    }

    /// A time from now to `longest` from now.
    pub fn within(&mut self, longest: Duration) -> Time {
        self.now + self.dice.up_to(longest)
    }

    pub fn schedule(&mut self, node: NodeId, at: Time, event: Event) {
        let due = (at, self.serial());
        let Some(node) = self.nodes.get_mut(&node) else { return };
        node.events.insert(due, event);
        if let Some(doorbell) = node.sleeper.take() {
            // It can only fail if the counter is full, and then it is readable already.
            let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
        }
    }

    /// When `node` next has something to do.
    pub fn next_due(&mut self, node: NodeId) -> Time {
        let now = self.now;
        match self.node(node).events.first_key_value() {
            Some((&(at, _), _)) if at <= now => Time::ZERO,
            Some((&(at, _), _)) => at,
            None => Time::NEVER,
        }
    }

    /// Carries out the events of `node` that are due. Returns whether there were any.
    pub fn run(&mut self, node: NodeId, reports: &mut Vec<Report>) -> bool {
        for count in 0..BATCH {
            let now = self.now;
            let first = self.node(node).events.first_entry().filter(|entry| entry.key().0 <= now);
            let Some((due, event)) = first.map(|entry| entry.remove_entry()) else {
                return count > 0;
            };
            if self.is_cut_off(node, &event) {
                self.node(node).held.push((due, event));
                continue;
            }
            (node, due).hash(&mut self.history);
            reports.extend(match event {
                Event::Packet(end, packet) => self.receive(end, packet),
                Event::Access(id) => self.access(node, id),
                Event::Completion(id, result) => self.complete(node, id, result),
                // An id that happens to be in flight would be a lie that no engine can see through.
                Event::Stray(id) if self.node(node).operations.contains_key(&id) => None,
                Event::Stray(id) => Some(Report::Completed(id, Ok(()))),
            });
        }
        true
    }

    fn is_cut_off(&self, node: NodeId, event: &Event) -> bool {
        let end = match event {
            Event::Packet(_, Packet::Broken(_)) | Event::Completion(..) | Event::Stray(_) => None,
            Event::Packet(end, _) => Some(*end),
            Event::Access(id) => self.nodes[&node].operations.get(id).map(|started| started.end),
        };
        let peer = end.and_then(|end| self.ends.get(&end)).map(|end| end.peer);
        peer.is_some_and(|peer| self.partitions.contains(&(node.min(peer), node.max(peer))))
    }

    /// Looks again at what a partition held back from `node`. The events keep their order.
    pub fn release(&mut self, node: NodeId) {
        if let Some(node) = self.nodes.get_mut(&node) {
            node.events.extend(mem::take(&mut node.held));
        }
    }
}
