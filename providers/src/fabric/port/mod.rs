//! What connected and unconnected endpoints share: the connections and their [`Provider`].

mod backlog;
mod lifecycle;
mod opening;
mod receiving;
mod sending;
mod stall;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;

use petasos_na::fork::ParentOnlyStreams;
use petasos_na::provider::{
    self, Caps, ConnId, ConnInfo, Full, Newcomer, OpId, Provider, Rma, Sink, Time,
};
use petasos_na::{Error, ErrorKind, Result};
use slab::Slab;

use self::backlog::Backlog;
pub(super) use self::lifecycle::State;
use self::opening::Opening;
pub(super) use self::receiving::OWN_RECEIVES;
use self::stall::Stall;
use self::transfers::{MAX_TRANSFERS, Transfer, Transfers};
use super::addresses::Peer;
use super::alarm::Alarm;
use super::buffers::Buffer;
use super::contexts::Contexts;
use super::device::{Device, MAX_OPERATIONS};
use super::ofi::abi::{FI_MR_ENDPOINT, FI_MR_PROV_KEY, FI_PROTO_IWARP, FI_PROTO_RDMA_CM_IB_RC};
use super::ofi::{Address, Endpoint, Failure, Info, Queue};
use super::order::Order;
use super::outbox::{Outbox, WINDOW};
use super::profile::{MAX_FRAME, Profile, is_stream};
use super::registered::Registered;
use super::route::Scheme;
use super::wire::{Header, Hello, MAX_CONNECTIONS, MIN_MESSAGE, Ticket};
use super::{explain, slingshot};
use crate::host;
use crate::tcp::framing::Framing;

/// The most operations that one connection has in its send queue.
pub(super) const SEND_QUEUE: usize = WINDOW + MAX_TRANSFERS;

/// How one kind of endpoint makes connections.
pub(super) trait Connector: Send {
    /// See [`Caps::reports_death`].
    const REPORTS_DEATH: bool;

    fn listen(&mut self, port: &mut Port, at: &provider::Endpoint) -> Result<provider::Endpoint>;

    fn connect(&mut self, port: &mut Port, to: &provider::Endpoint) -> Result<ConnId>;

    /// See [`Provider::adopt`].
    fn adopt(&mut self, newcomer: Newcomer);

    /// Handles news of connections, and returns whether there was any.
    fn poll(&mut self, _port: &mut Port, _sink: &mut dyn Sink) -> bool {
        false
    }

    /// Handles a message that belongs to no connection.
    fn stranger(&mut self, _port: &mut Port, _message: Stranger<'_>, _sink: &mut dyn Sink) {}

    /// Another of a server's cores, whose endpoint has this name, has accepted `conn`.
    fn moved(&mut self, _port: &mut Port, _conn: ConnId, _name: &[u8]) -> Result<()> {
        Ok(())
    }

    /// As [`Provider::arm`], for its own queue.
    fn arm(&mut self, _port: &Port) -> Time {
        Time::NEVER
    }

    /// That queue, if it has one.
    fn queue(&self) -> Option<&Queue> {
        None
    }

    /// The provider is about to be dropped.
    fn retire(&mut self, _port: &mut Port) {}
}

/// A message's header, its sender's name and its payload.
pub(super) type Stranger<'a> = (Header, &'a [u8], &'a [u8]);

/// How a connection's operations reach its peer.
pub(super) enum Path {
    Own(Endpoint),
    Shared(Peer),
    /// Its own endpoint has closed.
    Gone,
}

impl Path {
    #[inline]
    fn target<'a>(&'a self, shared: &'a Option<Endpoint>) -> Option<(&'a Endpoint, Address)> {
        match self {
            Self::Own(endpoint) => Some((endpoint, Address::NONE)),
            Self::Shared(peer) => Some((shared.as_ref()?, peer.address)),
            Self::Gone => None,
        }
    }
}

pub(super) struct Connection {
    pub path: Path,
    /// Where it sent `Open`, if another of the peer's cores answered. That may still be in flight.
    asked: Option<Peer>,
    pub state: State,
    pub ticket: Ticket,
    /// The peer's ticket, once it is known.
    theirs: Ticket,
    pub remote: provider::Endpoint,
    /// Why it broke, and the value of [`Port::drained`] from which to report that.
    failure: Option<(Error, u64)>,
    opening: Option<Opening>,
    outbox: Outbox,
    order: Order,
    frames: Framing,
    transfers: Transfers,
    /// How many operations the fabric holds.
    posted: usize,
    /// The stream bytes of the frame that was refused, until the engine hears of room.
    refused: Option<usize>,
    /// Since when the provider has taken nothing.
    stalled: Option<Stall>,
    /// When it needs attention. If that is now it is in [`Port::agenda`], and if later in
    /// [`Port::timers`].
    due: Time,
    _streams: Option<ParentOnlyStreams>,
}

/// What the fabric holds.
enum Operation {
    /// `conn` is given where a connection has a receive queue of its own.
    Receive {
        conn: Option<ConnId>,
        buffer: Buffer,
    },
    Send {
        conn: ConnId,
        place: u32,
        len: usize,
        buffer: Option<Buffer>,
    },
    Transfer {
        conn: ConnId,
        transfer: Transfer,
    },
}

impl Operation {
    fn conn(&self) -> Option<ConnId> {
        match self {
            Self::Receive { conn, .. } => *conn,
            Self::Send { conn, .. } | Self::Transfer { conn, .. } => Some(*conn),
        }
    }
}

/// The fields are dropped in this order: endpoints close before the memory that they use is freed.
pub(super) struct Port {
    pub connections: Slab<Connection>,
    pub device: Device,
    regions: Slab<Registered>,
    operations: Contexts<Operation>,
    /// Receive buffers that the provider has yet to take.
    unposted: Vec<(Option<ConnId>, Buffer)>,
    shared_receives: usize,
    /// How many of those have been used since the completion queue last had no backlog.
    burst: usize,
    pub scheme: Scheme,
    pub profile: Profile,
    /// How many bytes of transfers one connection may have posted.
    window: usize,
    /// What every message begins with: room for the header, and our name if it has to be told.
    pub lead: Vec<u8>,
    /// How many of the connections that we asked for with `Open` were never granted.
    pub unanswered: usize,
    agenda: Vec<ConnId>,
    timers: BTreeSet<(Time, ConnId)>,
    /// The connections that have an endpoint of their own, by its id.
    pub by_endpoint: BTreeMap<usize, ConnId>,
    /// The connections by their peer's ticket.
    by_peer: BTreeSet<(Ticket, ConnId)>,
    /// Transfers that have ended, until the next poll.
    finished: Vec<(OpId, Result<()>)>,
    /// Grows by [`DRAINED`] once every completion that was in the queue has been handled.
    drained: u64,
    backlog: Backlog,
    /// The closing connections over which a late peer could still use a key that it was lent.
    parting: BTreeSet<ConnId>,
    pub now: Time,
    /// The kernel's sockets at our own addresses.
    streams: Vec<ParentOnlyStreams>,
}

/// Finding the completion queue empty counts this much. A read counts 1, and this many are more
/// than the queue holds.
const DRAINED: u64 = 256;

impl Port {
    pub fn open(scheme: Scheme, info: Info) -> Result<Self> {
        let domain = Device::open_domain(&info)?;
        let profile = Profile::of(&info, slingshot::make_revocable(&domain, &info));
        if profile.message < MIN_MESSAGE {
            let text = format!("{scheme} takes no message longer than {} bytes", profile.message);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(Self {
            connections: Slab::new(),
            device: Device::open(domain, info, profile.message, 4 * profile.quota)?,
            regions: Slab::new(),
            operations: Contexts::new(MAX_OPERATIONS),
            unposted: Vec::new(),
            shared_receives: 0,
            burst: 0,
            scheme,
            profile,
            window: usize::MAX,
            lead: vec![0; Header::LEN],
            unanswered: 0,
            agenda: Vec::new(),
            timers: BTreeSet::new(),
            by_endpoint: BTreeMap::new(),
            by_peer: BTreeSet::new(),
            finished: Vec::new(),
            drained: 0,
            backlog: Backlog::default(),
            parting: BTreeSet::new(),
            now: Time::ZERO,
            streams: Vec::new(),
        })
    }

    /// Gets ready for traffic, once the connector has opened what all peers share.
    pub fn start<C: Connector>(mut self, connector: C) -> Result<Fabric<C>> {
        if self.profile.direct.is_some()
            && self.device.info.needs(FI_MR_PROV_KEY)
            && self.device.caches_registrations()?
        {
            petasos_na::log!(
                warn,
                "libfabric was started with its registration cache on, so bulk data goes in \
                 messages; set FI_MR_CACHE_MAX_COUNT=0"
            );
            self.profile.direct = None;
        }
        self.grow_shared_receives(self.least_shared_receives())?;
        // Messages are the way out when no more memory can be locked, so they must not need any.
        self.device.stock(self.profile.quota)?;
        let alarm = Alarm::new([Some(&self.device.completions.queue), connector.queue()])?;
        Ok(Fabric { connector, port: self, alarm })
    }

    /// Whether another connection may be added.
    pub fn check_room(&self) -> Result<()> {
        if self.connections.len() < MAX_CONNECTIONS {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Exhausted, format!("{MAX_CONNECTIONS} connections are open")))
    }

    /// Adds a connection, and returns it with the greeting for its peer.
    pub fn add(&mut self, path: Path, state: State, remote: provider::Endpoint) -> (ConnId, Hello) {
        let conn = ConnId(self.connections.vacant_key());
        let ticket = Ticket::new(conn);
        if let Path::Own(endpoint) = &path {
            self.by_endpoint.insert(endpoint.id(), conn);
        }
        self.connections.insert(Connection {
            // A stranger may claim any address, and our own covers its socket.
            _streams: self.streams_at(&remote).filter(|_| state == State::Connecting),
            path,
            asked: None,
            state,
            ticket,
            theirs: Ticket::default(),
            remote,
            failure: None,
            opening: None,
            outbox: Outbox::new(self.profile.message),
            order: Order::default(),
            frames: Framing::default(),
            transfers: Transfers::default(),
            posted: 0,
            refused: None,
            stalled: None,
            due: Time::NEVER,
        });
        self.count_connections();
        if let Err(error) = self.grow_shared_receives(self.least_shared_receives()) {
            petasos_na::log!(debug, %error, "a connection got no receive buffer of its own");
        }
        (conn, self.hello(conn))
    }

    /// Keeps the provider's kernel sockets at or to `address`, if it has any, from forked children.
    fn streams_at(&self, address: &provider::Endpoint) -> Option<ParentOnlyStreams> {
        is_stream(&self.device.info)
            .then(|| host::numeric(address).ok())?
            .map(ParentOnlyStreams::at)
    }

    /// Notes an address at which peers reach us, and returns it.
    pub fn reached_at(&mut self, location: impl std::fmt::Display) -> provider::Endpoint {
        let address = self.scheme.at(location);
        self.streams.extend(self.streams_at(&address));
        address
    }

    fn hello(&self, conn: ConnId) -> Hello {
        Hello::new(self.connections[conn.0].ticket, self.profile.message, self.mtu())
    }

    pub fn find(&self, ticket: Ticket) -> Option<&Connection> {
        self.connections.get(ticket.conn().0).filter(|connection| connection.ticket == ticket)
    }

    /// The MTU that limits connections. InfiniBand finds a path's own, and iWARP runs over TCP.
    pub fn mtu(&self) -> usize {
        let info = &self.device.info;
        let is_rc = info.endpoint().protocol == FI_PROTO_RDMA_CM_IB_RC;
        info.ethernet_mtu().filter(|_| is_rc).unwrap_or(0)
    }

    /// Notes what the peer said of itself.
    pub fn greeted(&mut self, conn: ConnId, hello: Hello) {
        self.set_theirs(conn, hello.ticket);
        self.connections[conn.0].outbox.limit =
            self.profile.message.min(hello.message.get() as usize);
    }

    /// Notes the peer's ticket, or with the default forgets it.
    pub fn set_theirs(&mut self, conn: ConnId, theirs: Ticket) {
        let old = std::mem::replace(&mut self.connections[conn.0].theirs, theirs);
        self.by_peer.remove(&(old, conn));
        self.by_peer.extend((theirs != Ticket::default()).then_some((theirs, conn)));
    }

    /// Whether a connection's peer has that ticket.
    pub fn knows(&self, theirs: Ticket) -> bool {
        self.by_peer.range((theirs, ConnId(0))..).next().is_some_and(|(it, _)| *it == theirs)
    }

    /// Reports a connection up, and then what arrived on it meanwhile.
    pub fn establish(&mut self, conn: ConnId, sink: &mut dyn Sink) {
        let connection = &mut self.connections[conn.0];
        connection.state = State::Open;
        // A frame may span messages, but should leave room in the quota for another.
        let max_frame = (self.profile.quota / 4 * connection.outbox.limit).min(MAX_FRAME);
        let max_frame = max_frame.max(provider::MIN_FRAME);
        sink.up(conn, ConnInfo { max_frame, remote: connection.remote.clone(), credentials: None });
        self.deliver_held(conn, sink);
    }

    /// Has a connection looked at by the next flush or poll.
    #[inline]
    fn wake(&mut self, conn: ConnId) {
        match std::mem::replace(&mut self.connections[conn.0].due, Time::ZERO) {
            Time::ZERO => return,
            Time::NEVER => {}
            due => _ = self.timers.remove(&(due, conn)),
        }
        self.agenda.push(conn);
    }

    fn explain(&self, operation: &str, len: usize, failure: &Failure) -> Error {
        explain::completion(operation, len, failure, self.is_verbs())
    }

    pub fn is_verbs(&self) -> bool {
        matches!(self.device.info.endpoint().protocol, FI_PROTO_RDMA_CM_IB_RC | FI_PROTO_IWARP)
    }

    /// Ends a send or a transfer.
    fn finish(&mut self, operation: Operation, outcome: Result<usize, Box<Failure>>) {
        let Some(conn) = operation.conn() else { return };
        let connection = &mut self.connections[conn.0];
        connection.posted -= 1;
        match operation {
            Operation::Receive { .. } => {}
            Operation::Send { place, len, buffer, .. } => {
                connection.outbox.completed(place, buffer.is_some());
                buffer.into_iter().for_each(|buffer| self.device.pool.give(buffer));
                if let Err(failure) = outcome {
                    self.send_failed(conn, self.explain("send", len, &failure));
                }
            }
            Operation::Transfer { transfer, .. } => {
                connection.transfers.completed(&transfer);
                self.end_transfer(conn, &transfer, outcome.err().as_deref());
            }
        }
        self.wake(conn);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // A region that is bound to the endpoint keeps it open, so it cannot wait its turn.
        if self.device.info.needs(FI_MR_ENDPOINT) {
            self.regions.clear();
            self.unposted.clear();
            for operation in self.operations.iter_mut() {
                if let Operation::Receive { buffer, .. }
                | Operation::Send { buffer: Some(buffer), .. } = operation
                {
                    buffer.region = None;
                }
            }
        }
    }
}

/// The provider: a port, and its way of making connections.
pub(super) struct Fabric<C: Connector> {
    connector: C,
    pub port: Port,
    alarm: Alarm,
}

impl<C: Connector> Fabric<C> {
    /// On a kernel stream, messages wait behind the transfers that are posted. So there the engine's
    /// window holds for those too.
    pub fn with_window(mut self, window: u64) -> Self {
        if is_stream(&self.port.device.info) {
            self.port.window = usize::try_from(window).unwrap_or(usize::MAX);
        }
        self
    }
}

// SAFETY: `poll`, `close` and drop keep the promises of its `Rma`.
unsafe impl<C: Connector> Provider for Fabric<C> {
    fn caps(&self) -> Caps {
        Caps { reports_death: C::REPORTS_DEATH }
    }

    fn listen(&mut self, at: &provider::Endpoint) -> Result<provider::Endpoint> {
        self.connector.listen(&mut self.port, at)
    }

    fn shares_listeners(&self) -> bool {
        true
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        self.connector.adopt(newcomer);
    }

    fn connect(&mut self, to: &provider::Endpoint, now: Time) -> Result<ConnId> {
        self.port.now = now;
        self.port.check_room()?;
        self.connector.connect(&mut self.port, to)
    }

    fn close(&mut self, conn: ConnId) {
        // The engine may have slept since it last told the time.
        self.port.now = Time::now();
        self.port.close(conn);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        self.port.send(conn, head, body)
    }

    fn flush(&mut self, now: Time) {
        self.port.now = now;
        self.port.flush();
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.port.is_drained(conn)
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        let Self { connector, port, alarm } = self;
        port.now = now;
        let mut moved = port.device.completions.read();
        while let Some((context, outcome)) = port.device.completions.pop() {
            match port.operations.take(context) {
                Some(Operation::Receive { conn, buffer }) => {
                    port.received(connector, conn, buffer, outcome, sink);
                }
                Some(operation) => port.finish(operation, outcome),
                None => {
                    petasos_na::log!(debug, ?context, ?outcome, "dropped an unknown completion")
                }
            }
        }
        port.drained += if moved { 1 } else { DRAINED };
        port.backlog.on_read(port.device.completions.has_backlog(), now);
        port.replenish();
        moved |= connector.poll(port, sink);
        moved |= port.attend(sink);
        if moved {
            (port.device.last_active, alarm.fruitless) = (now, 0);
        }
        moved
    }

    fn arm(&mut self, now: Time) -> Time {
        self.port.now = now;
        match self.port.next_due() {
            due if due <= now => Time::ZERO,
            due => {
                let (device, queue) = (&self.port.device, &self.port.device.completions.queue);
                let woken = self.connector.arm(&self.port).min(device.arm(queue, now));
                let is_set = self.alarm.set([Some(queue), self.connector.queue()]);
                due.min(if is_set { woken } else { device.next_poll(now) })
            }
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.alarm.descriptor())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.port.profile.direct.is_some().then_some(&mut self.port)
    }
}

impl<C: Connector> Drop for Fabric<C> {
    fn drop(&mut self) {
        self.connector.retire(&mut self.port);
    }
}
