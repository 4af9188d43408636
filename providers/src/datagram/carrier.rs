//! What the reliable-datagram protocol needs from the network under it.

use std::hash::Hash;
use std::os::fd::BorrowedFd;

use petasos_na::Result;
use petasos_na::provider::{Endpoint, Newcomer, Time};

/// The least that [`Carrier::mtu`] may be. Handshake packets never exceed it.
pub(crate) const MIN_MTU: usize = 128;

/// One datagram to send: `head` and then `body`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Datagram<'a> {
    pub head: &'a [u8],
    pub body: &'a [u8],
}

impl Datagram<'_> {
    pub fn len(&self) -> usize {
        self.head.len() + self.body.len()
    }
}

/// What a carrier reports about an address.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arrival<'a> {
    /// A datagram came from there, less any header of the carrier's own.
    Datagram(&'a [u8]),
    /// A datagram that began with these bytes found no one there. A carrier need not know this.
    Refused(&'a [u8]),
}

/// A network that may lose, repeat and reorder datagrams, but neither damages nor cuts them.
///
/// No method may block. A carrier that is not told who sent a datagram puts its own name into each
/// one, and leaves room for that in [`mtu`](Self::mtu).
pub(crate) trait Carrier: Send {
    /// A peer's name, as a plain value that holds no resource. The datagrams of one peer always
    /// arrive with equal addresses, though these need not equal what `resolve` returned for it.
    type Address: Clone + Eq + Hash + Send + 'static;

    /// Whether cores that share a listener get the packets of their [lanes](super::lane). If not, each
    /// gets all that some of the senders send.
    const HAS_LANES: bool = false;

    /// Receives at `at`, and returns the endpoint that peers should use.
    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint>;

    /// Shares its listeners between `cores`, and returns the part of each of the others, if it can.
    fn split(&mut self, _cores: usize) -> Result<Vec<Newcomer>> {
        Ok(Vec::new())
    }

    /// Receives at such a part.
    fn join(&mut self, _part: Newcomer) -> Result<()> {
        Ok(())
    }

    /// The address of an endpoint that a peer's `listen` returned.
    fn resolve(&mut self, to: &Endpoint) -> Result<Self::Address>;

    /// Whether a datagram from `address` came in where this carrier listens.
    fn accepts(&self, address: &Self::Address) -> bool;

    /// `address`, for error messages.
    fn describe(&self, address: &Self::Address) -> Endpoint;

    /// Keeps whatever makes sending to `address` cheap, such as an address-vector entry, for one
    /// more connection. An error refuses the connection.
    fn pin(&mut self, _address: &Self::Address) -> Result<()> {
        Ok(())
    }

    /// Undoes one `pin`. Datagrams that `send` has taken must still leave.
    fn release(&mut self, _address: &Self::Address) {}

    /// The longest datagram that this side can exchange with a pinned address: at least
    /// [`MIN_MTU`]. A connection uses the smaller of both sides' answers.
    fn mtu(&mut self, address: &Self::Address) -> usize;

    /// Copies the leading `datagrams` and puts them on their way, and returns how many it took.
    /// Fewer than all means that it is full. One that cannot be sent at all is taken, and lost.
    ///
    /// Strangers get short answers, so `to` may not be pinned. Those must cost a bounded amount
    /// in all, and may be dropped.
    fn send(&mut self, to: &Self::Address, datagrams: &[Datagram<'_>]) -> usize;

    /// Reports a bounded batch of arrivals, and reaps finished sends. Returns whether anything
    /// moved.
    fn receive(&mut self, report: &mut dyn FnMut(&Self::Address, Arrival<'_>)) -> bool;

    /// Prepares for sleep, and returns when to call `receive` if the descriptor stays quiet:
    /// [`Time::ZERO`] if there is work now, and usually [`Time::NEVER`]. The caller has a timer of
    /// its own for trying again after a full `send`.
    fn arm(&mut self, now: Time) -> Time;

    /// The descriptor that becomes readable when an armed carrier has arrivals. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
