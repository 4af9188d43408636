//! The connections that the engine sees, of an endpoint that has none.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;

use petasos_na::fork::ParentOnlyStreams;
use petasos_na::provider::{ConnId, Direction, Grant, OpId, Registration, Span, Time};
use petasos_na::{Error, Result};
use slab::Slab;

use crate::fabric::addresses::{Addresses, Peer};
use crate::fabric::knock::Knock;
use crate::fabric::ofi::Address;
use crate::fabric::{explain, names};

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub op: OpId,
    pub direction: Direction,
    pub registration: Registration,
    pub local: Span,
    pub remote: Grant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// The engine has asked for it, and has yet to hear that it is up.
    New,
    Open,
    /// The engine has heard that it is down.
    Down,
    /// It stays until its operations have ended.
    Closed,
}

pub(super) struct Connection {
    pub state: State,
    pub at: SocketAddr,
    pub peer: Peer,
    /// Whether the peer has ever sent anything.
    pub heard: bool,
    /// How many sends the fabric holds; and how many transfers, with their bytes.
    pub sends: usize,
    pub transfers: (usize, usize),
    pub waiting: VecDeque<Transfer>,
    /// Whether a frame was refused, and the engine has yet to hear of room.
    pub refused: bool,
    /// Since when the provider has taken nothing.
    pub stalled: Option<Time>,
    /// With the time at which it is given up.
    pub knock: Option<(Knock, Time)>,
    pub failure: Option<Error>,
    /// When it needs attention.
    due: Time,
    _streams: Option<ParentOnlyStreams>,
}

#[derive(Default)]
pub(super) struct Peers {
    pub connections: Slab<Connection>,
    /// The open connections with each peer: the one that it made, and any that we made. They are
    /// found by what a request says of its sender, and by what the fabric says of a reply's.
    by_name: HashMap<SocketAddr, Address>,
    by_address: BTreeSet<(Address, ConnId)>,
    agenda: BTreeSet<(Time, ConnId)>,
}

impl Peers {
    pub fn add(
        &mut self,
        at: SocketAddr,
        streams: Option<ParentOnlyStreams>,
        addresses: &mut Addresses,
    ) -> Result<ConnId> {
        let peer = addresses.acquire(&names::from_socket(at)).map_err(explain::unreachable)?;
        let conn = ConnId(self.connections.vacant_key());
        self.by_name.insert(at, peer.address);
        self.by_address.insert((peer.address, conn));
        self.connections.insert(Connection {
            state: State::New,
            at,
            peer,
            heard: false,
            sends: 0,
            transfers: (0, 0),
            waiting: VecDeque::new(),
            refused: false,
            stalled: None,
            knock: None,
            failure: None,
            due: Time::NEVER,
            _streams: streams,
        });
        Ok(conn)
    }

    pub fn named(&self, at: SocketAddr) -> Option<ConnId> {
        self.at(*self.by_name.get(&at)?, ConnId(0))
    }

    /// The first connection to `address`, from this one on.
    pub fn at(&self, address: Address, from: ConnId) -> Option<ConnId> {
        let (found, conn) = self.by_address.range((address, from)..).next()?;
        (*found == address).then_some(*conn)
    }

    /// Has no more messages go to a connection.
    pub fn unlist(&mut self, conn: ConnId, state: State) {
        let connection = &mut self.connections[conn.0];
        let (at, address) = (connection.at, connection.peer.address);
        connection.state = state;
        if self.by_address.remove(&(address, conn)) && self.at(address, ConnId(0)).is_none() {
            self.by_name.remove(&at);
        }
    }

    /// Has a connection looked at by this time.
    pub fn wake(&mut self, conn: ConnId, by: Time) {
        let due = &mut self.connections[conn.0].due;
        if by < *due {
            self.agenda.remove(&(std::mem::replace(due, by), conn));
            self.agenda.insert((by, conn));
        }
    }

    pub fn next_due(&self) -> Time {
        self.agenda.first().map_or(Time::NEVER, |(due, _)| *due)
    }

    /// The connections that are due.
    pub fn take_due(&mut self, now: Time) -> Vec<ConnId> {
        let due = self.agenda.extract_if(..=(now, ConnId(usize::MAX)), |_| true);
        due.map(|(_, conn)| conn).inspect(|it| self.connections[it.0].due = Time::NEVER).collect()
    }
}
