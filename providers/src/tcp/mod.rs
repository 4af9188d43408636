//! `tcp://`: frames over the kernel's TCP.

pub(crate) mod framing;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use petasos_na::provider::{
    Caps, ConnId, ConnInfo, Endpoint, Full, Newcomer, Provider, Sink, Time,
};
use petasos_na::{Error, Result};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use self::framing::MAX_FRAME;
use self::stream::Stream;
use crate::acceptor::{Acceptor, LISTENER};
use crate::host;
use crate::poller::{Interest, Poller};

const READ_BUFFER: usize = 64 << 10;
/// While one connection has all the traffic it is read directly, which saves a system call on each
/// message, and the others are looked at this often.
const POLL_INTERVAL: Duration = Duration::from_micros(10);
/// Being in the poller costs each packet a callback in the kernel. So the connection leaves it after
/// this many such reads with no sleep between them.
const READS_TO_LEAVE: u32 = 64;

pub(crate) struct Tcp {
    poller: Poller,
    acceptor: Acceptor,
    conns: Slab<Conn>,
    /// Connections that have gathered frames since the last flush.
    unflushed: Vec<usize>,
    /// Every connection reads into this, and borrows that to write, so an idle one owns no buffer.
    read_buffer: Box<[u8]>,
    spare: Vec<u8>,
    /// The only connection that was ready at the last poll that found any.
    lone: Option<usize>,
    /// How many direct reads have found something since the last sleep or change of `lone`.
    lone_reads: u32,
    /// The connection that may have left the poller. Each look at the poller reads it too.
    apart: Option<usize>,
    next_poll: Time,
}

struct Conn {
    stream: Stream,
    remote: SocketAddr,
    state: State,
    /// What the poller reports of the socket. It is empty while the poller does not have it.
    watched: Interest,
}

#[derive(PartialEq)]
enum State {
    Connecting,
    Open,
    /// Reported down, and out of the poller.
    Ended,
}

impl Tcp {
    pub fn new() -> Result<Self> {
        Ok(Self {
            poller: Poller::new()?,
            acceptor: Acceptor::default(),
            conns: Slab::new(),
            unflushed: Vec::new(),
            read_buffer: vec![0; READ_BUFFER].into(),
            spare: Vec::new(),
            lone: None,
            lone_reads: 0,
            apart: None,
            next_poll: Time::ZERO,
        })
    }

    fn add(
        &mut self,
        socket: ParentOnly<Socket>,
        remote: SocketAddr,
        state: State,
    ) -> io::Result<ConnId> {
        let (entry, watched) = (self.conns.vacant_entry(), interest(state == State::Connecting));
        let (id, stream) = (entry.key(), Stream::new(socket)?);
        self.poller.add(&stream.socket, id as u64, watched)?;
        entry.insert(Conn { stream, remote, state, watched });
        Ok(ConnId(id))
    }

    /// Sets up the connections that have arrived, and returns whether there were any.
    fn welcome(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(arrivals) = self.acceptor.arrivals() else { return false };
        for (socket, remote) in arrivals {
            // A connection that cannot be set up is closed, which its peer reports.
            if let Some(remote) = remote
                && let Ok(conn) = self.add(socket, remote, State::Open)
            {
                sink.up(conn, self.conns[conn.0].info());
            }
        }
        true
    }

    /// Acts on what the poller says of a connection. Returns whether anything happened.
    #[inline]
    fn serve(&mut self, id: usize, ready: Interest, sink: &mut dyn Sink) -> bool {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.state != State::Ended) else {
            return false;
        };
        let mut result = Ok(ready != Interest::IN);
        if conn.state == State::Connecting {
            match check_connected(&conn.stream.socket, conn.remote) {
                Ok(()) => sink.up(ConnId(id), conn.info()),
                Err(error) => result = Err(Error::from(error)),
            }
            conn.state = State::Open;
        } else if ready.contains(Interest::OUT) {
            conn.stream.write(&[], &mut self.spare);
            if !conn.stream.blocked {
                sink.writable(ConnId(id));
            }
        }
        if ready != Interest::OUT {
            let read =
                |moved| Ok(conn.stream.read(ConnId(id), &mut self.read_buffer, sink)? || moved);
            result = result.and_then(read);
        }
        conn.update_interest(id, &self.poller);
        result.unwrap_or_else(|error| {
            conn.state = State::Ended;
            self.poller.remove(&conn.stream.socket);
            sink.down(ConnId(id), error);
            true
        })
    }

    /// Reads the connection that has all the traffic, without asking the poller.
    #[inline]
    fn read_lone(&mut self, id: usize, sink: &mut dyn Sink) -> bool {
        let moved = self.serve(id, Interest::IN, sink);
        self.lone_reads = self.lone_reads.saturating_add(moved.into());
        if self.lone_reads >= READS_TO_LEAVE
            && self.apart.is_none()
            && let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.watched == Interest::IN)
        {
            self.poller.remove(&conn.stream.socket);
            (conn.watched, self.apart) = (Interest::empty(), Some(id));
        }
        moved
    }

    /// Puts the connection that is `apart` back into the poller.
    fn rejoin(&mut self) {
        self.lone_reads = 0;
        self.apart.take_if(|id| {
            let conn = self.conns.get_mut(*id).filter(|conn| conn.state == State::Open);
            conn.is_none_or(|conn| conn.watch(*id, &self.poller))
        });
    }
}

impl Conn {
    fn info(&self) -> ConnInfo {
        let remote = Endpoint::new("tcp", self.remote);
        ConnInfo { round_trip: self.stream.round_trip(), ..ConnInfo::new(MAX_FRAME, remote) }
    }

    #[inline]
    fn update_interest(&mut self, id: usize, poller: &Poller) {
        if self.stream.blocked != self.watched.contains(Interest::OUT) && self.state != State::Ended
        {
            self.watch(id, poller);
        }
    }

    /// Has the poller report what the connection now waits for, and returns whether it will.
    fn watch(&mut self, id: usize, poller: &Poller) -> bool {
        let (socket, wanted) = (&self.stream.socket, interest(self.stream.blocked));
        if !self.watched.is_empty() {
            // This allocates nothing, and cannot fail.
            let _ = poller.modify(socket, id as u64, wanted);
        } else if let Err(error) = poller.add(socket, id as u64, wanted) {
            petasos_na::log!(warn, %error, "a connection cannot be watched, and is closed");
            // It stays apart, so the next poll reads its end.
            let _ = socket.shutdown(Shutdown::Both);
            return false;
        }
        self.watched = wanted;
        true
    }
}

/// How an attempt to connect has ended.
fn check_connected(socket: &Socket, remote: SocketAddr) -> io::Result<()> {
    socket.take_error()?.map_or(Ok(()), Err)?;
    // If nothing listens on a local port, the kernel may pick it as the source, and join the two.
    if socket.local_addr()?.as_socket() == Some(remote) {
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
    }
    Ok(())
}

fn interest(output: bool) -> Interest {
    if output { Interest::IN | Interest::OUT } else { Interest::IN }
}

fn socket_for(address: SocketAddr) -> io::Result<ParentOnly<Socket>> {
    ParentOnly::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

// SAFETY: it has no one-sided access, and reports no completion.
unsafe impl Provider for Tcp {
    fn caps(&self) -> Caps {
        Caps { reports_death: true }
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        let address = host::numeric(at)?;
        let socket = socket_for(address)?;
        // A restarted server must get its port back while old connections linger.
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        self.acceptor.add(&self.poller, socket)?;
        Ok(Endpoint::new("tcp", bound))
    }

    fn shares_listeners(&self) -> bool {
        true
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        self.acceptor.adopt(newcomer);
    }

    fn connect(&mut self, to: &Endpoint, _now: Time) -> Result<ConnId> {
        let address = host::numeric(to)?;
        let socket = socket_for(address)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error.into()),
            _ => Ok(self.add(socket, address, State::Connecting)?),
        }
    }

    fn close(&mut self, conn: ConnId) {
        self.lone.take_if(|lone| *lone == conn.0);
        self.apart.take_if(|apart| *apart == conn.0);
        if let Some(Conn { stream, .. }) = self.conns.try_remove(conn.0) {
            self.poller.remove(&stream.socket);
            // A child that is just starting has a copy, which must not keep the connection open.
            let _ = stream.socket.shutdown(Shutdown::Both);
        }
    }

    #[inline]
    fn send(&mut self, id: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let Some(conn) = self.conns.get_mut(id.0) else { return Ok(()) };
        if !conn.stream.has_output() && self.unflushed.last() != Some(&id.0) {
            self.unflushed.push(id.0);
        }
        conn.stream.send(head, body, &mut self.spare)?;
        conn.update_interest(id.0, &self.poller);
        Ok(())
    }

    fn flush(&mut self, _now: Time) {
        for id in self.unflushed.drain(..) {
            if let Some(conn) = self.conns.get_mut(id).filter(|conn| !conn.stream.blocked) {
                conn.stream.write(&[], &mut self.spare);
                conn.update_interest(id, &self.poller);
            }
        }
    }

    fn times_its_sends(&self) -> bool {
        false
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.conns.get(conn.0).is_none_or(|conn| conn.stream.is_drained())
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        if let Some(lone) = self.lone.filter(|_| now < self.next_poll) {
            return self.read_lone(lone, sink);
        }
        let moved = self.apart.is_some_and(|apart| self.serve(apart, Interest::IN, sink));
        self.next_poll = now + POLL_INTERVAL;
        self.acceptor.resume(&self.poller, now);
        self.poller.poll();
        let mut events = 0;
        while let Some((token, ready)) = self.poller.pop() {
            events += 1;
            if token == LISTENER {
                self.acceptor.accept(&self.poller, now, sink);
                continue;
            }
            self.serve(token as usize, ready, sink);
            let lone = (events == 1 && ready == Interest::IN).then_some(token as usize);
            if std::mem::replace(&mut self.lone, lone) != lone || self.apart.is_some() {
                self.rejoin();
            }
        }
        self.welcome(sink) || moved || events > 0
    }

    fn arm(&mut self, _now: Time) -> Time {
        self.next_poll = Time::ZERO;
        self.rejoin();
        if self.apart.is_some() { Time::ZERO } else { self.acceptor.due() }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.descriptor())
    }
}
