//! Finding out whether a peer's process has ended, by connecting to its port.
//!
//! An unconnected endpoint over kernel streams never says so itself.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use socket2::{Domain, Socket, Type};

/// The longest pause between tries at a connection whose provider takes nothing.
pub(super) const MAX_BACKOFF: Duration = Duration::from_millis(20);
/// Longer than connecting to a peer that is making progress takes.
pub(super) const KNOCK_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Knock(Option<ParentOnly<Socket>>);

impl Knock {
    /// Knocks the first time, and later looks for the answer.
    pub fn is_refused_at(&mut self, address: SocketAddr) -> bool {
        let outcome = match &self.0 {
            Some(socket) => socket.take_error().ok().flatten(),
            None => ParentOnly::open(|| {
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
            })
            .ok()
            .and_then(|socket| self.0.insert(socket).connect(&address.into()).err()),
        };
        // A reset comes from a listener that ended with the knock still in its queue.
        use io::ErrorKind::{ConnectionRefused, ConnectionReset};
        outcome.is_some_and(|error| matches!(error.kind(), ConnectionRefused | ConnectionReset))
    }
}
