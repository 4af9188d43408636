//! The provider: it finds each packet's connection, answers strangers, and keeps the timers.
//!
//! Only connections with something to do are visited, so idle ones cost no time.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use petasos_na::provider::{
    Caps, ConnId, ConnInfo, Endpoint, Full, Newcomer, OpId, PLACED_HEAD, Provider, Sink, Time,
};
use petasos_na::{Error, ErrorKind, Result};
use slab::Slab;

use super::buffers::Buffers;
use super::carrier::{Arrival, Carrier, Datagram};
use super::connection::{Change, Connection};
use super::cookie::Secret;
use super::frames::MAX_FRAME;
use super::lane::{self, Lane};
use super::packet::{Body, End, Number, Packet, Reason, Terms};

const MAX_CONNECTIONS: usize = 1 << lane::SLOT_BITS;

/// The most packets without a connection that one poll answers.
const MAX_STRANGERS: usize = 256;

/// The most timers that one poll serves.
const MAX_EXPIRIES: usize = 256;

/// How long to sleep before trying a full carrier again.
const FULL_PAUSE: Duration = Duration::from_micros(100);

/// How long a closed connection goes on sending its last frames, which say why it was closed.
const LINGER: Duration = Duration::from_millis(500);

/// Reliable, ordered connections over `C`.
pub(crate) struct Reliable<C: Carrier> {
    carrier: C,
    table: Table<C::Address>,
    /// The slots of the connections that peers made, by which a repeated request is known.
    accepted: HashMap<(C::Address, End), usize>,
    /// Connection requests to answer, and the resets that other packets without a connection have
    /// drawn, each with the ends of the packet that came.
    strangers: Vec<(C::Address, Packet<'static>)>,
    lane: Lane,
    /// What came to another core, and is for this one.
    strays: Vec<Stray<C::Address>>,
    buffers: Buffers,
    secret: Secret,
    /// The number of each connection's first packet.
    start: Number,
    carrier_is_full: bool,
    /// The latest time that the engine has told.
    now: Time,
}

/// An arrival in the wrong lane. The kernel steers no ICMP error, and a device may join packets.
struct Stray<A> {
    address: A,
    bytes: Vec<u8>,
    refused: bool,
}

/// What another core needs to serve this one's listeners.
struct Part(Newcomer, Lane, Secret);

/// The connections, and which of them need attention when.
struct Table<A> {
    entries: Slab<Entry<A>>,
    /// The slots that may have something to transmit.
    active: VecDeque<usize>,
    /// The slots of which the engine has yet to hear that they have room.
    writable: BTreeSet<usize>,
    timers: BTreeSet<(Time, usize)>,
}

struct Entry<A> {
    connection: Connection,
    address: A,
    /// What the engine asked to connect to, until the connection is up.
    dialed: Option<Box<Endpoint>>,
    is_active: bool,
    /// Its entry in `timers`. That is left alone when the deadline moves away, as it does with
    /// nearly every packet, and so may run out early.
    timer: Time,
    /// Once the engine has closed it, when to give up on what is not acknowledged.
    lingers_until: Option<Time>,
}

/// Where a closed connection reports.
struct Nobody;

impl Sink for Nobody {
    fn up(&mut self, _: ConnId, _: ConnInfo) {}
    fn down(&mut self, _: ConnId, _: Error) {}
    fn writable(&mut self, _: ConnId) {}
    fn frame(&mut self, _: ConnId, _: &[u8]) {}
    fn place(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) -> Option<&mut [u8]> {
        None
    }
    fn placed(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) {}
    fn completed(&mut self, _: OpId, _: Result<()>) {}
}

impl<A> Table<A> {
    /// The connection in `slot`, which will get a turn to transmit.
    fn activate(&mut self, slot: usize) -> Option<&mut Entry<A>> {
        let entry = self.entries.get_mut(slot)?;
        if !std::mem::replace(&mut entry.is_active, true) {
            self.active.push_back(slot);
        }
        Some(entry)
    }

    fn find(&mut self, local: End, remote: End) -> Option<&mut Entry<A>> {
        let slot = lane::slot(local);
        let joins = self.entries.get(slot)?.connection.joins(local, remote);
        if joins { self.activate(slot) } else { None }
    }

    fn next_timer(&self) -> Time {
        self.timers.first().map_or(Time::NEVER, |(time, _)| *time)
    }

    fn remove(&mut self, slot: usize) -> Option<Entry<A>> {
        let entry = self.entries.try_remove(slot)?;
        self.timers.remove(&(entry.timer, slot));
        Some(entry)
    }
}

impl<A> Entry<A> {
    fn report(&mut self, slot: usize, change: Option<Change>, sink: &mut dyn Sink) {
        match change.filter(|_| self.lingers_until.is_none()) {
            Some(Change::Down(error)) => sink.down(ConnId(slot), error),
            Some(Change::Up) => {
                self.dialed.take().into_iter().for_each(|to| sink.up(ConnId(slot), info(*to)));
            }
            None => {}
        }
    }
}

fn info(remote: Endpoint) -> ConnInfo {
    ConnInfo::new(MAX_FRAME, remote)
}

impl<C: Carrier> Reliable<C> {
    pub fn new(carrier: C) -> Self {
        Self::starting_at(carrier, Number(1))
    }

    pub(super) fn starting_at(carrier: C, start: Number) -> Self {
        Self {
            carrier,
            table: Table {
                entries: Slab::new(),
                active: VecDeque::new(),
                writable: BTreeSet::new(),
                timers: BTreeSet::new(),
            },
            accepted: HashMap::new(),
            strangers: Vec::new(),
            lane: Lane::ONLY,
            strays: Vec::new(),
            buffers: Buffers::default(),
            secret: Secret::default(),
            start,
            carrier_is_full: false,
            now: Time::ZERO,
        }
    }

    fn insert(
        &mut self,
        address: C::Address,
        dialed: Option<Box<Endpoint>>,
        connection: impl FnOnce(End, Terms) -> Connection,
    ) -> Result<usize> {
        if self.table.entries.len() >= MAX_CONNECTIONS {
            let text = format!("{MAX_CONNECTIONS} connections are open; close some");
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        self.carrier.pin(&address)?;
        let terms = Terms::new(self.carrier.mtu(&address), self.start);
        let slot = self.table.entries.vacant_key();
        let local = End { slot: self.lane.label(slot), incarnation: self.secret.incarnation() };
        let connection = connection(local, terms);
        self.table.entries.insert(Entry {
            connection,
            address,
            dialed,
            is_active: false,
            timer: Time::NEVER,
            lingers_until: None,
        });
        self.table.activate(slot);
        Ok(slot)
    }

    /// Gives each active connection a turn, until the carrier is full.
    fn transmit(&mut self, now: Time) {
        (self.now, self.carrier_is_full) = (now, false);
        while !self.carrier_is_full
            && let Some(slot) = self.table.active.pop_front()
        {
            let Some(entry) = self.table.entries.get_mut(slot) else { continue };
            let output = |datagrams: &[Datagram<'_>]| self.carrier.send(&entry.address, datagrams);
            self.carrier_is_full = entry.connection.transmit(now, output).is_err();
            match entry.lingers_until {
                Some(until) if now >= until || entry.connection.is_drained() => {
                    self.end(slot);
                    continue;
                }
                None if entry.connection.became_writable() => _ = self.table.writable.insert(slot),
                _ => {}
            }
            entry.is_active = self.carrier_is_full;
            if entry.is_active {
                self.table.active.push_back(slot);
                continue;
            }
            let deadline =
                entry.connection.deadline().min(entry.lingers_until.unwrap_or(Time::NEVER));
            if deadline < entry.timer {
                self.table.timers.remove(&(entry.timer, slot));
                self.table.timers.insert((deadline, slot));
                entry.timer = deadline;
            }
        }
    }

    /// Forgets a closed connection, and tells its peer.
    fn end(&mut self, slot: usize) {
        let Some(Entry { connection, address, .. }) = self.table.remove(slot) else { return };
        let client = (address, connection.remote());
        if let Some(reset) = connection.close(&mut self.buffers) {
            self.send_once(&client.0, reset);
        }
        self.carrier.release(&client.0);
        if self.accepted.get(&client) == Some(&slot) {
            self.accepted.remove(&client);
        }
    }

    fn receive(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        let Self { carrier, table, strangers, buffers, lane: ours, strays, .. } = self;
        let mut misled = Vec::new();
        let mut take = |address: &C::Address, arrival: Arrival<'_>, is_stray: bool| {
            let (Arrival::Datagram(bytes) | Arrival::Refused(bytes)) = arrival;
            let Some(packet @ Packet { to, from, body }) = Packet::parse(bytes) else { return };
            let refused = matches!(arrival, Arrival::Refused(_));
            if ours.count > 1
                && !is_stray
                && let lane = ours.of(&packet, refused)
                && lane != ours.index
            {
                let stray = Stray { address: address.clone(), bytes: bytes.to_vec(), refused };
                misled.push((lane, stray));
            } else if refused {
                if let Some(entry) = table.find(from, to) {
                    let change = entry.connection.refused(buffers);
                    entry.report(lane::slot(from), Some(change), sink);
                }
            } else if let Some(entry) = table.find(to, from) {
                let reader = if entry.lingers_until.is_some() { &mut Nobody } else { &mut *sink };
                let change = entry.connection.receive(packet, now, buffers, reader);
                entry.report(lane::slot(to), change, sink);
            } else if strangers.len() < MAX_STRANGERS {
                let body = match body {
                    // An answer to an answer could go on for ever.
                    Body::Reset(_) | Body::Challenge { .. } => return,
                    Body::Connect { terms, cookie } => Body::Connect { terms, cookie },
                    Body::Foreign => Body::Reset(Reason::Version),
                    _ => Body::Reset(Reason::Unknown),
                };
                strangers.push((address.clone(), Packet { to, from, body }));
            }
        };
        let mut moved = !strays.is_empty();
        while let Some(Stray { address, bytes, refused }) = strays.pop() {
            let arrival = if refused { Arrival::Refused } else { Arrival::Datagram };
            take(&address, arrival(&bytes), true);
        }
        moved |= carrier.receive(&mut |address, arrival| take(address, arrival, false));
        for (lane, stray) in misled {
            // What this core connects from is its own.
            match carrier.accepts(&stray.address) {
                true => drop(sink.pass_to(lane, Box::new(stray))),
                false => strays.push(stray),
            }
        }
        moved
    }

    /// No answer is longer than the packet that drew it, so a forged sender gains nothing.
    fn answer_strangers(&mut self, now: Time, sink: &mut dyn Sink) {
        let mut strangers = std::mem::take(&mut self.strangers);
        for (address, Packet { to, from, body }) in strangers.drain(..) {
            let answer = match body {
                Body::Connect { terms, cookie } => {
                    self.admit((address.clone(), from), terms, cookie, now, sink)
                }
                reset => Some(reset),
            };
            if let Some(body) = answer {
                self.send_once(&address, Packet { to: from, from: to, body });
            }
        }
        self.strangers = strangers;
    }

    /// Takes a connection request. Until it has a good cookie, nothing is kept of it.
    fn admit(
        &mut self,
        client: (C::Address, End),
        theirs: Terms,
        cookie: u64,
        now: Time,
        sink: &mut dyn Sink,
    ) -> Option<Body<'static>> {
        if let Some(slot) = self.accepted.get(&client) {
            self.table.activate(*slot)?.connection.accept_again();
            return None;
        }
        if !self.carrier.accepts(&client.0) {
            return Some(Body::Reset(Reason::Refused));
        }
        if !self.secret.made(cookie, &client, self.lane.index, now) {
            let lane = if self.lane.count > 1 { sink.pick_core() } else { 0 };
            return Some(Body::Challenge { cookie: self.secret.cookie(&client, lane, now) });
        }
        let accept = |local, ours| Connection::accept(local, ours, client.1, theirs);
        match self.insert(client.0.clone(), None, accept) {
            Ok(slot) => {
                sink.up(ConnId(slot), info(self.carrier.describe(&client.0)));
                self.accepted.insert(client, slot);
                None
            }
            Err(error) => {
                petasos_na::log!(debug, %error, "refused a connection");
                Some(Body::Reset(Reason::Refused))
            }
        }
    }

    /// Sends a packet whose loss the peer makes up for by trying again.
    fn send_once(&mut self, to: &C::Address, packet: Packet<'_>) {
        self.carrier.send(to, &[Datagram { head: packet.head().bytes(), body: &[] }]);
    }

    fn expire(&mut self, now: Time, sink: &mut dyn Sink) {
        for _ in 0..MAX_EXPIRIES {
            if self.table.next_timer() > now {
                return;
            }
            if let Some((_, slot)) = self.table.timers.pop_first()
                && let Some(entry) = self.table.activate(slot)
            {
                entry.timer = Time::NEVER;
                let change = entry.connection.expire(now, &mut self.buffers);
                entry.report(slot, change, sink);
            }
        }
    }
}

// SAFETY: it has no one-sided access, and reports no completion.
unsafe impl<C: Carrier> Provider for Reliable<C> {
    fn caps(&self) -> Caps {
        Caps { reports_death: false }
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        self.carrier.listen(at)
    }

    fn shares_listeners(&self) -> bool {
        true
    }

    fn split(&mut self, cores: usize) -> Result<Vec<Newcomer>> {
        let parts = self.carrier.split(cores)?;
        let count = parts.len() + 1;
        let lane = |index| if C::HAS_LANES { Lane { index, count } } else { Lane::ONLY };
        self.lane = lane(0);
        let wrap = |(part, index)| Box::new(Part(part, lane(index), self.secret.for_lane(index)));
        Ok(parts.into_iter().zip(1..).map(|part| wrap(part) as _).collect())
    }

    fn join(&mut self, part: Newcomer) -> Result<()> {
        let Ok(part) = part.downcast::<Part>() else { return Ok(()) };
        (self.lane, self.secret) = (part.1, part.2);
        self.carrier.join(part.0)
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        let stray = newcomer.downcast().ok().filter(|_| self.strays.len() < MAX_STRANGERS);
        self.strays.extend(stray.map(|stray| *stray));
    }

    fn connect(&mut self, to: &Endpoint, now: Time) -> Result<ConnId> {
        let address = self.carrier.resolve(to)?;
        let slot = self.insert(address, Some(Box::new(to.clone())), Connection::connect)?;
        self.transmit(now);
        Ok(ConnId(slot))
    }

    fn close(&mut self, conn: ConnId) {
        let Some(entry) = self.table.activate(conn.0) else { return };
        entry.lingers_until.get_or_insert(self.now + LINGER);
        self.table.writable.remove(&conn.0);
        self.transmit(self.now);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let open = self.table.activate(conn.0).filter(|entry| entry.lingers_until.is_none());
        let Some(entry) = open else { return Ok(()) };
        entry.connection.send(head, body, &mut self.buffers)
    }

    fn flush(&mut self, now: Time) {
        self.transmit(now);
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.table.entries.get(conn.0).is_none_or(|entry| entry.connection.is_drained())
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        // What this poll makes due leaves with the next flush or poll, so that acknowledgements can
        // ride on the replies to its frames.
        self.transmit(now);
        let mut moved = !self.table.writable.is_empty();
        while let Some(slot) = self.table.writable.pop_first() {
            sink.writable(ConnId(slot));
        }
        moved |= self.receive(now, sink);
        if !self.strangers.is_empty() {
            self.answer_strangers(now, sink);
        }
        // Timers come last: after a stall, the answers that they wait for may have just been read.
        self.expire(now, sink);
        moved
    }

    fn arm(&mut self, now: Time) -> Time {
        self.transmit(now);
        if !self.table.writable.is_empty() || !self.strays.is_empty() {
            return Time::ZERO;
        }
        let retry = if self.carrier_is_full { now + FULL_PAUSE } else { Time::NEVER };
        retry.min(self.table.next_timer()).min(self.carrier.arm(now))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.carrier.descriptor()
    }
}
