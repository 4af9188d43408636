//! `shm://`: rings in shared memory, between the processes of one host.
//!
//! A name is an abstract Unix socket and the memory is sealed memory files, so nothing is in the
//! file system and a crash leaves nothing behind. Only connections with recent traffic are polled;
//! the others have asked for a doorbell.

pub(crate) mod conn;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
#[cfg(test)]
mod golden;
mod grants;
#[cfg(test)]
mod model;
mod notice;
mod pools;
mod ring;
pub(crate) mod segment;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use petasos_na::provider::{
    Caps, ConnId, ConnInfo, Endpoint, Full, Newcomer, Provider, Rma, Role, Sink, Time,
};
use petasos_na::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use slab::Slab;
use socket2::{Domain, SockAddr, Socket, Type};

use self::conn::{Conn, Notices, Rings, ring, wrong_user};
use self::ring::Memory;
use self::segment::{Half, MAX_GRANTS};
use crate::acceptor::{Acceptor, LISTENER};
use crate::poller::{Interest, Poller};
use crate::random::random;

/// While some rings are polled, how often the sockets are looked at too: at most and at least. That
/// takes a system call, so in between it is done at one poll in `POLLS_PER_LOOK`.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(1));
const POLLS_PER_LOOK: u64 = 16;
/// How long, and how often, a ring is polled after its last frame. The count keeps a ring hot
/// while this thread is not running.
const COOL_AFTER: (Duration, u64) = (Duration::from_millis(2), 64);
/// The frames taken from one ring in one poll. They are answered while the peer sends more.
const FRAME_TURN: usize = 32;
const MAX_NAME: usize = 80;

/// The settings of `shm://`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ShmConfig {
    /// Whether to talk to other users' processes. Both sides need it, except a client of root's server.
    pub allow_other_users: bool,
}

/// A connection's slot and serial number. It finds nothing once that has closed, so closing need
/// not search the lists that name it.
#[derive(Clone, Copy)]
struct ConnKey(usize, u64);

impl ConnKey {
    fn find(self, conns: &mut Slab<Conn>) -> Option<&mut Conn> {
        conns.get_mut(self.0).filter(|conn| conn.serial == self.1)
    }
}

pub(crate) struct Shm {
    user: u32,
    only_user: Option<u32>,
    /// Whether the engine has a core to itself. It then copies its heap into the ring, which with
    /// the reader's copy beside it is faster than the kernel's.
    spinning: bool,
    poller: Poller,
    acceptor: Acceptor,
    conns: Slab<Conn>,
    /// How many connections there have been.
    serial: u64,
    hot: Vec<ConnKey>,
    /// Connections that we made, and have not yet reported.
    opened: Vec<(ConnKey, Endpoint)>,
    /// Newcomers that are out of the poller until there is a descriptor for their segment.
    starved: Vec<ConnKey>,
    unflushed: Vec<usize>,
    /// The id of each of our pools, with each connection whose peer has it.
    sharers: BTreeSet<(u64, usize)>,
    reads: VecDeque<grants::Read>,
    /// Whether the last poll left its share of `reads` to the next.
    copy_put_off: bool,
    /// The last grant key. It starts at random, and its low bits are free for the grant's index.
    next_key: u64,
    scratch: Box<[u8]>,
    next_poll: (Time, Time),
    polls: u64,
}

/// The canonical form of a name: lower case, and made up if a listener gave none.
pub(crate) fn name(endpoint: &Endpoint, role: Role) -> Result<String> {
    match endpoint.location() {
        "" if role == Role::Listen => Ok(format!("{:016x}", random())),
        name if (1..=MAX_NAME).contains(&name.len()) => Ok(name.to_ascii_lowercase()),
        _ => {
            let text = format!(
                "\"{endpoint}\" is not an address: it needs a name of up to {MAX_NAME} characters"
            );
            Err(Error::new(ErrorKind::InvalidInput, text))
        }
    }
}

fn socket_for(endpoint: &Endpoint) -> io::Result<(ParentOnly<Socket>, SockAddr)> {
    let socket =
        ParentOnly::open(|| Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None))?;
    Ok((socket, SockAddr::unix(format!("\0petasos/{}", endpoint.location()))?))
}

impl Shm {
    pub fn new(config: &ShmConfig) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        Ok(Self {
            user,
            only_user: (!config.allow_other_users).then_some(user),
            spinning: false,
            poller: Poller::new()?,
            acceptor: Acceptor::default(),
            conns: Slab::new(),
            serial: 0,
            sharers: BTreeSet::new(),
            hot: Vec::new(),
            opened: Vec::new(),
            starved: Vec::new(),
            unflushed: Vec::new(),
            reads: VecDeque::new(),
            copy_put_off: false,
            next_key: random().wrapping_mul(MAX_GRANTS as u64),
            scratch: vec![0; grants::BOUNCE.max(Half::MAX_FRAME)].into(),
            next_poll: Default::default(),
            polls: 0,
        })
    }

    pub fn spinning(self, spinning: bool) -> Self {
        Self { spinning, ..self }
    }

    fn add(&mut self, conn: Conn) -> io::Result<usize> {
        self.poller.add(&conn.socket, self.conns.vacant_key() as u64, Interest::IN)?;
        self.serial += 1;
        Ok(self.conns.insert(Conn { serial: self.serial, ..conn }))
    }

    fn report_up(&mut self, id: usize, remote: Endpoint, sink: &mut dyn Sink) {
        let credentials = self.conns.get(id).map(|conn| conn.peer);
        sink.up(ConnId(id), ConnInfo { credentials, ..ConnInfo::new(Half::MAX_FRAME, remote) });
    }

    /// A connection, which the next flush will attend to.
    #[inline]
    fn for_sending(&mut self, id: usize) -> Option<&mut Conn> {
        let conn = self.conns.get_mut(id)?;
        if !conn.unflushed {
            conn.unflushed = true;
            self.unflushed.push(id);
        }
        Some(conn)
    }

    /// Has a connection's rings polled each round.
    fn warm(&mut self, id: usize, now: Time) {
        if let Some(conn) = self.conns.get_mut(id)
            && conn.warm((now, self.polls))
        {
            self.hot.push(ConnKey(id, conn.serial));
        }
    }

    /// Has the connections without traffic since `idle_since` ask for doorbells instead.
    fn cool(&mut self, idle_since: impl Fn((Time, u64)) -> bool) {
        self.hot.retain(|key| {
            let Some(Conn { rings: Some(rings), hot, full, .. }) = key.find(&mut self.conns) else {
                return false;
            };
            let asleep = hot.is_none_or(&idle_since)
                && rings.reader.sleep()
                && (!*full || rings.writer.sleep());
            hot.take_if(|_| asleep);
            !asleep
        });
    }

    #[inline(never)]
    fn poll_sockets(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        self.next_poll = (now + POLL_INTERVAL.0, now + POLL_INTERVAL.1);
        let mut moved = !self.opened.is_empty();
        for (key, remote) in std::mem::take(&mut self.opened) {
            if key.find(&mut self.conns).is_some() {
                self.report_up(key.0, remote, sink);
                self.warm(key.0, now);
            }
        }
        if self.acceptor.resume(&self.poller, now) {
            for key in self.starved.drain(..) {
                if let Some(conn) = key.find(&mut self.conns)
                    && let Err(error) = self.poller.add(&conn.socket, key.0 as u64, Interest::IN)
                {
                    sink.down(ConnId(key.0), error.into());
                }
            }
        }
        self.poller.poll();
        while let Some((token, _)) = self.poller.pop() {
            moved = true;
            if token == LISTENER {
                self.accept(now, sink);
                continue;
            }
            let id = token as usize;
            match self.conns.get_mut(id).map(|conn| conn.read_notices(self.only_user)) {
                Some(Err(error)) => {
                    // What the peer wrote before it went is still delivered.
                    self.conns[id].receive(
                        ConnId(id),
                        Half::SLOTS as usize,
                        &mut self.scratch,
                        sink,
                    );
                    sink.down(ConnId(id), error);
                }
                Some(Ok(Notices::Starved)) => {
                    self.poller.remove(&self.conns[id].socket);
                    self.starved.push(ConnKey(id, self.conns[id].serial));
                    self.acceptor.pause(&self.poller, now);
                }
                _ => self.warm(id, now),
            }
        }
        moved |= self.welcome(sink);
        let polls = self.polls;
        self.cool(|(time, poll)| time + COOL_AFTER.0 <= now && poll + COOL_AFTER.1 <= polls);
        moved
    }

    fn accept(&mut self, now: Time, sink: &mut dyn Sink) {
        // A crowd must leave one descriptor free, or none of it could hand over its segment.
        let _kept_free = ParentOnly::open(|| self.poller.descriptor().try_clone_to_owned());
        self.acceptor.accept(&self.poller, now, sink);
    }

    /// Sets up the connections that have arrived, and returns whether there were any. Each is
    /// reported before its segment comes, so that the engine times its silence.
    fn welcome(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(arrivals) = self.acceptor.arrivals() else { return false };
        for (socket, _) in arrivals {
            // A connection that cannot be set up is closed, which its peer reports.
            if let Ok(id) = Conn::new(socket).and_then(|conn| self.add(conn)) {
                let remote = Endpoint::new("shm", format_args!("pid-{}", self.conns[id].peer.pid));
                self.report_up(id, remote, sink);
            }
        }
        true
    }
}

// SAFETY: `poll`, `close` and drop keep the promises of its `Rma`.
unsafe impl Provider for Shm {
    fn caps(&self) -> Caps {
        Caps { reports_death: true }
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        let (socket, address) = socket_for(at)?;
        socket.bind(&address)?;
        self.acceptor.add(&self.poller, socket)?;
        Ok(at.clone())
    }

    fn shares_listeners(&self) -> bool {
        true
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        self.acceptor.adopt(newcomer);
    }

    fn connect(&mut self, to: &Endpoint, _now: Time) -> Result<ConnId> {
        let (socket, address) = socket_for(to)?;
        socket.connect(&address).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                Error::new(ErrorKind::Exhausted, "the server's backlog is full")
            }
            _ => error.into(),
        })?;
        let mut conn = Conn::new(socket)?;
        // Anyone can take a free name, so the dialer checks the user too.
        if conn.peer.uid != 0 && self.only_user.is_some_and(|user| user != conn.peer.uid) {
            return Err(wrong_user(conn.peer.uid.into()));
        }
        let (halves, file) = segment::create()?;
        notice::send(&conn.socket, notice::SEGMENT, notice::VERSION, Some(file.as_fd()))?;
        conn.rings = Some(Rings::new(halves));
        let id = self.add(conn)?;
        self.opened.push((ConnKey(id, self.serial), to.clone()));
        self.next_poll = Default::default();
        Ok(ConnId(id))
    }

    fn close(&mut self, ConnId(id): ConnId) {
        let Some(mut conn) = self.conns.try_remove(id) else { return };
        while conn.grants != 0 {
            conn.end_grant(conn.grants.trailing_zeros().into());
        }
        conn.shared_pools.iter().for_each(|pool| _ = self.sharers.remove(&(*pool, id)));
        self.poller.remove(&conn.socket);
        // A child that is just starting has a copy, which must not keep the connection open.
        let _ = conn.socket.shutdown(Shutdown::Both);
    }

    #[inline]
    fn send(&mut self, ConnId(id): ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let Some(conn) = self.for_sending(id) else { return Ok(()) };
        if conn.rings.as_mut().is_some_and(|rings| rings.writer.push(head, body)) {
            return Ok(());
        }
        conn.full = true;
        Err(Full)
    }

    fn reserve(&mut self, ConnId(id): ConnId, len: usize) -> Option<&mut [u8]> {
        self.for_sending(id)?.rings.as_mut()?.writer.reserve(len)
    }

    #[inline]
    fn flush(&mut self, now: Time) {
        while let Some(id) = self.unflushed.pop() {
            let Some(conn) = self.conns.get_mut(id) else { continue };
            conn.unflushed = false;
            if conn.rings.as_mut().is_some_and(|rings| rings.writer.flush()) {
                ring(&conn.socket);
            }
            if conn.warm((now, self.polls)) {
                self.hot.push(ConnKey(id, conn.serial));
            }
        }
    }

    fn times_its_sends(&self) -> bool {
        false
    }

    fn rest(&mut self, ConnId(id): ConnId) {
        if let Some(Rings { writer, .. }) = self.conns.get_mut(id).and_then(|it| it.rings.as_mut())
            && writer.has_spent_bytes()
        {
            writer.memory.free_bytes();
        }
    }

    fn is_drained(&mut self, _conn: ConnId) -> bool {
        true
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        self.polls += 1;
        let due = if self.polls.is_multiple_of(POLLS_PER_LOOK) {
            self.next_poll.0
        } else {
            self.next_poll.1
        };
        if now >= due || self.hot.is_empty() {
            moved = self.poll_sockets(now, sink);
        }
        for key in &self.hot {
            if let Some(conn) = key.find(&mut self.conns)
                && conn.receive(ConnId(key.0), FRAME_TURN, &mut self.scratch, sink)
            {
                (conn.hot, moved) = (Some((now, self.polls)), true);
            }
        }
        if !self.reads.is_empty() {
            // What has just come is answered before the next copy, but never twice in a row.
            self.copy_put_off = moved && !self.copy_put_off;
            if !self.copy_put_off {
                self.copy(sink);
            }
            moved = true;
        }
        moved
    }

    fn arm(&mut self, _now: Time) -> Time {
        self.next_poll = Default::default();
        self.cool(|_| true);
        let idle = self.hot.is_empty() && self.reads.is_empty() && self.opened.is_empty();
        if idle { self.acceptor.due() } else { Time::ZERO }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.descriptor())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}
