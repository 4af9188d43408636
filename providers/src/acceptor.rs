//! Listening sockets that neither spin nor give up when descriptors run out.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use petasos_na::Error;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::{Newcomer, Sink, Time};
use socket2::Socket;

use crate::poller::{Interest, Poller};

/// The poller's token for every listener. No connection has it.
pub(crate) const LISTENER: u64 = u64::MAX;
/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 1 << 16;
/// The most connections taken from one listener in one poll.
const BATCH: usize = 32;
const PAUSE: Duration = Duration::from_millis(100);

/// A peer's connection, which does not block, and where it comes from.
type Accepted = (ParentOnly<Socket>, Option<SocketAddr>);

#[derive(Default)]
pub(crate) struct Acceptor {
    /// What was accepted here or on another core, and is this provider's to set up.
    arrived: Vec<Accepted>,
    listeners: Vec<ParentOnly<Socket>>,
    /// While set, the listeners are out of the poller and newcomers wait in the backlog.
    paused_until: Option<Time>,
    failing: bool,
}

impl Acceptor {
    /// Listens on a socket that is bound and does not block.
    pub fn add(&mut self, poller: &Poller, socket: ParentOnly<Socket>) -> io::Result<()> {
        socket.listen(BACKLOG)?;
        poller.add(&socket, LISTENER, Interest::IN)?;
        self.listeners.push(socket);
        Ok(())
    }

    /// Accepts the connections that are waiting. Those that `sink` does not pass on have arrived.
    pub fn accept(&mut self, poller: &Poller, now: Time, sink: &mut dyn Sink) {
        for accepted in self.take_waiting(poller, now) {
            sink.pass_on(Box::new(accepted)).into_iter().for_each(|kept| self.adopt(kept));
        }
    }

    pub fn adopt(&mut self, newcomer: Newcomer) {
        self.arrived.extend(newcomer.downcast().ok().map(|accepted| *accepted));
    }

    /// Takes the connections that have arrived.
    #[inline]
    pub fn arrivals(&mut self) -> Option<Vec<Accepted>> {
        (!self.arrived.is_empty()).then(|| std::mem::take(&mut self.arrived))
    }

    fn take_waiting(&mut self, poller: &Poller, now: Time) -> Vec<Accepted> {
        let mut accepted = Vec::new();
        for listener in &self.listeners {
            for _ in 0..BATCH {
                let mut remote = None;
                let accept = || {
                    let (socket, from) =
                        listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
                    remote = from.as_socket();
                    io::Result::Ok(socket)
                };
                match ParentOnly::open(accept) {
                    Ok(socket) => accepted.push((socket, remote)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        self.failing = false;
                        break;
                    }
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        if !std::mem::replace(&mut self.failing, true) {
                            let error = Error::from(error);
                            petasos_na::log!(warn, %error, "cannot accept connections for now");
                        }
                        self.pause(poller, now);
                        return accepted;
                    }
                }
            }
        }
        accepted
    }

    /// Leaves newcomers in the backlog for a while.
    pub fn pause(&mut self, poller: &Poller, now: Time) {
        self.listeners.iter().for_each(|listener| poller.remove(listener));
        self.paused_until = Some(now + PAUSE);
    }

    /// Ends a pause that is over, and returns whether there was one.
    #[inline]
    pub fn resume(&mut self, poller: &Poller, now: Time) -> bool {
        let is_over = self.paused_until.take_if(|until| *until <= now).is_some();
        let add = |listener| poller.add(listener, LISTENER, Interest::IN);
        if is_over && self.listeners.iter().try_for_each(add).is_err() {
            self.pause(poller, now);
        }
        is_over
    }

    /// When there are arrivals, or [`resume`](Self::resume) has something to do.
    pub fn due(&self) -> Time {
        if self.arrived.is_empty() { self.paused_until.unwrap_or(Time::NEVER) } else { Time::ZERO }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        // Closing is not enough: the copy of a child that is just starting would go on taking connections.
        self.listeners.iter().for_each(|listener| _ = listener.shutdown(std::net::Shutdown::Both));
    }
}
