//! Reliable, ordered links between the nodes of a simulated network.

use std::hash::Hasher;
use std::mem;

use petasos_na::provider::{ConnId, ConnInfo, Endpoint, ErrorExt, Fence, Full, Time};
use petasos_na::{Error, ErrorKind, Result};

use super::SCHEME;
use super::state::{Event, NodeId, Report, State};

const MAX_FRAME: usize = 16 << 10;
/// How many bytes may be on their way in one direction before the link is full.
const WINDOW: usize = 128 << 10;

/// One end of a link. It is never reused, and differs from the other end in its lowest bit.
/// The default belongs to no link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EndId(u64);

impl EndId {
    pub fn other(self) -> Self {
        Self(self.0 ^ 1)
    }
}

pub(super) struct End {
    pub node: NodeId,
    pub peer: NodeId,
    phase: Phase,
    /// When the last packet from this end arrives. No later one may overtake it.
    last_arrival: Time,
    in_flight: usize,
    /// How many one-sided operations it has in flight.
    pub operations: usize,
    full: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The listener has not seen the link yet.
    Unaccepted,
    Open(ConnId),
    /// Reported down, and waiting for the engine to close it.
    Down,
}

pub(super) enum Packet {
    /// A request to connect, or its answer, with the name that was asked for.
    Hello(String),
    Frame(Vec<u8>),
    /// The peer has taken enough frames for this end to send again.
    Room,
    /// The peer closed the link.
    Closed,
    /// The link failed at this end, which no partition can hide.
    Broken(Error),
}

fn killed() -> Error {
    Error::new(ErrorKind::Unreachable, "the simulation has killed this engine")
}

impl State {
    pub fn listen(&mut self, node: NodeId, name: &str) -> Result<Endpoint> {
        if self.node(node).killed {
            return Err(killed());
        }
        let mut chosen = name.to_owned();
        while name.is_empty() && (chosen.is_empty() || self.names.contains_key(&chosen)) {
            chosen = format!("engine-{}", self.serial());
        }
        if self.names.contains_key(&chosen) {
            let text = format!("{SCHEME}://{chosen} is taken; pick another name");
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        self.names.insert(chosen.clone(), node);
        Ok(Endpoint::new(SCHEME, chosen))
    }

    pub fn connect(&mut self, node: NodeId, name: &str) -> Result<ConnId> {
        if self.node(node).killed {
            return Err(killed());
        }
        let id = EndId(self.serial() << 1);
        let conn = ConnId(self.node(node).conns.insert(id));
        let listener = self.names.get(name).copied().map(|first| self.next_core(first));
        let end = |node, peer, phase| End {
            node,
            peer,
            phase,
            last_arrival: Time::ZERO,
            in_flight: 0,
            operations: 0,
            full: false,
        };
        self.ends.insert(id, end(node, listener.unwrap_or(node), Phase::Open(conn)));
        if let Some(listener) = listener {
            self.ends.insert(id.other(), end(listener, node, Phase::Unaccepted));
            self.transmit(id, Packet::Hello(name.to_owned()));
        } else {
            let text = "no engine listens on that name; is the server running?";
            self.fail(id, Error::new(ErrorKind::Unreachable, text));
        }
        Ok(conn)
    }

    /// Which node of the engine that listens at `first` gets a new link.
    fn next_core(&mut self, first: NodeId) -> NodeId {
        let Some(nodes) = self.cores.get_mut(&first) else { return first };
        nodes.rotate_left(1);
        nodes.back().copied().filter(|node| self.nodes.contains_key(node)).unwrap_or(first)
    }

    pub fn end_of(&mut self, node: NodeId, conn: ConnId) -> Option<EndId> {
        let end = self.node(node).conns.get(conn.0).copied();
        if end.is_none() {
            self.violated("used a connection that it had closed");
        }
        end
    }

    pub fn close(&mut self, node: NodeId, conn: ConnId) {
        let Some(id) = self.end_of(node, conn) else { return };
        self.node(node).conns.remove(conn.0);
        self.node(node).unflushed.retain(|&(end, _)| end != id);
        self.transmit(id, Packet::Closed);
        self.ends.remove(&id);
        if self.node(node).fabric.fence() != Some(Fence::None) {
            self.grants.extract_if((id, 0)..=(id, u64::MAX), |_, _| true).for_each(drop);
        }
        // Operations that a partition held back must still complete.
        self.release(node);
    }

    /// Takes `node` off the network, as the death of its process would.
    pub fn kill(&mut self, node: NodeId) {
        let dead = self.node(node);
        dead.killed = true;
        dead.unflushed.clear();
        self.names.retain(|_, listener| *listener != node);
        self.grants.retain(|_, grant| grant.owner != node);
        let ends = self.ends.iter().filter(|(_, end)| end.node == node);
        for (id, phase) in ends.map(|(&id, end)| (id, end.phase)).collect::<Vec<_>>() {
            self.transmit(id, Packet::Closed);
            if phase == Phase::Unaccepted {
                self.ends.remove(&id);
            } else {
                self.fail(id, killed().with_kind(ErrorKind::Disconnected));
            }
        }
    }

    pub fn send(&mut self, node: NodeId, conn: ConnId, parts: [&[u8]; 2]) -> Result<(), Full> {
        let len = parts[0].len() + parts[1].len();
        if len > MAX_FRAME || parts[0].is_empty() {
            self.violated("sent a frame that was too long or had no head");
        }
        let Some(id) = self.end_of(node, conn) else { return Ok(()) };
        let Some(end) = self.ends.get_mut(&id) else { return Ok(()) };
        if end.in_flight + len > WINDOW {
            end.full = true;
            return Err(Full);
        }
        end.in_flight += len;
        self.dialers_frames += u64::from(id.0 & 1 == 0);
        self.node(node).unflushed.push((id, parts.concat()));
        Ok(())
    }

    pub fn flush(&mut self, node: NodeId) {
        for (id, bytes) in mem::take(&mut self.node(node).unflushed) {
            if self.dice.chance(self.faults.broken_links) {
                self.transmit(id, Packet::Closed);
                self.fail(id, Error::new(ErrorKind::Disconnected, "the simulation broke the link"));
            } else {
                self.transmit(id, Packet::Frame(bytes));
            }
        }
    }

    /// Whether the end is there and knows of no failure.
    pub fn is_open(&self, id: EndId) -> bool {
        self.ends.get(&id).is_some_and(|end| matches!(end.phase, Phase::Open(_)))
    }

    /// Sends `packet` from the end `from` to the other.
    fn transmit(&mut self, from: EndId, packet: Packet) {
        let arrival = self.within(self.faults.delay);
        let Some(end) = self.ends.get_mut(&from) else { return };
        end.last_arrival = end.last_arrival.max(arrival);
        let (peer, arrival) = (end.peer, end.last_arrival);
        self.schedule(peer, arrival, Event::Packet(from.other(), packet));
    }

    fn fail(&mut self, id: EndId, error: Error) {
        if let Some(end) = self.ends.get(&id) {
            self.schedule(end.node, self.now, Event::Packet(id, Packet::Broken(error)));
        }
    }

    pub fn receive(&mut self, id: EndId, packet: Packet) -> Option<Report> {
        let end = self.ends.get_mut(&id)?;
        let up = |conn, name| {
            let remote = Endpoint::new(SCHEME, name);
            Report::Up(conn, ConnInfo::new(MAX_FRAME, remote))
        };
        Some(match (end.phase, packet) {
            (Phase::Unaccepted, Packet::Hello(name)) => {
                let conn = ConnId(self.nodes.get_mut(&end.node)?.conns.insert(id));
                end.phase = Phase::Open(conn);
                let client = format!("node-{}", end.peer.0);
                self.transmit(id, Packet::Hello(name));
                up(conn, client)
            }
            (Phase::Unaccepted | Phase::Down, _) => return None,
            (Phase::Open(conn), Packet::Hello(name)) => up(conn, name),
            (Phase::Open(conn), Packet::Room) => Report::Writable(conn),
            (Phase::Open(conn), Packet::Closed) => {
                end.phase = Phase::Down;
                Report::Down(conn, Error::new(ErrorKind::Disconnected, "the peer closed the link"))
            }
            (Phase::Open(conn), Packet::Broken(error)) => {
                end.phase = Phase::Down;
                Report::Down(conn, error)
            }
            (Phase::Open(conn), Packet::Frame(bytes)) => {
                self.history.write(&bytes[..bytes.len().min(64)]);
                if let Some(sender) = self.ends.get_mut(&id.other()) {
                    sender.in_flight -= bytes.len();
                    if sender.in_flight <= WINDOW / 2 && mem::take(&mut sender.full) {
                        self.transmit(id, Packet::Room);
                    }
                }
                // A provider may deliver a frame either way, so the simulation does both.
                let flip = self.dice.flip(self.faults.flipped_bits);
                Report::Frame { conn, bytes, place: flip.is_some() || self.dice.chance(0.5), flip }
            }
        })
    }
}
