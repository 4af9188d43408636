//! The state machine of one connection: packets and the time go in, packets and frames come out.

use petasos_na::provider::{ConnId, Full, Sink, Time};
use petasos_na::{Error, ErrorKind};

use super::buffers::Buffers;
use super::carrier::{Datagram, MIN_MTU};
use super::congestion::{FIRST_TIMEOUT, MAX_TIMEOUTS, backed_off};
use super::frames::Assembler;
use super::lane;
use super::packet::{Body, DATA_HEAD, End, Number, Packet, Reason, Terms, VERSION};
use super::receiver::{MAX_WINDOW, Receiver};
use super::sender::{Sender, Silent};

/// The longest packet. Longer ones gain nothing over segmentation offload.
const MAX_MTU: usize = 9000;

/// The most bytes in a window.
const WINDOW_BYTES: usize = 2 << 20;

impl Terms {
    /// What to offer over a carrier with this MTU.
    pub fn new(mtu: usize, start: Number) -> Self {
        let mtu = mtu.clamp(MIN_MTU, MAX_MTU);
        Self { mtu: mtu as u16, window: (WINDOW_BYTES / mtu).min(MAX_WINDOW) as u16, start }
    }
}

/// A change that the engine has to hear of.
pub(super) enum Change {
    Up,
    Down(Error),
}

pub(super) struct Connection {
    local: End,
    /// All zeros until the peer has accepted.
    remote: End,
    terms: Terms,
    state: State,
}

#[expect(clippy::large_enum_variant, reason = "nearly every connection is open")]
enum State {
    Connecting {
        cookie: u64,
        attempts: u32,
        due: Time,
    },
    Open(Open),
    /// A frame found no memory, and the engine has yet to hear of it.
    Failed(Error),
    Down,
}

struct Open {
    max_payload: usize,
    sender: Sender,
    receiver: Receiver,
    assembler: Assembler,
    owes_accept: bool,
    /// Whether a frame was refused, and the engine waits to hear of room.
    was_full: bool,
}

impl Open {
    fn new(ours: Terms, theirs: Terms) -> Self {
        let max_payload = usize::from(ours.mtu.min(theirs.mtu)) - DATA_HEAD;
        // The bitmap of a whole window has to fit into one acknowledgement.
        let window = usize::from(ours.window.min(theirs.window)).min(8 * max_payload);
        Self {
            max_payload,
            sender: Sender::new(ours.start, max_payload, window),
            receiver: Receiver::new(theirs.start, window),
            assembler: Assembler::default(),
            owes_accept: false,
            was_full: false,
        }
    }
}

impl Connection {
    pub fn connect(local: End, terms: Terms) -> Self {
        let state = State::Connecting { cookie: 0, attempts: 0, due: Time::ZERO };
        Self { local, remote: End::default(), terms, state }
    }

    pub fn accept(local: End, terms: Terms, remote: End, theirs: Terms) -> Self {
        let state = State::Open(Open { owes_accept: true, ..Open::new(terms, theirs) });
        Self { local, remote, terms, state }
    }

    pub fn remote(&self) -> End {
        self.remote
    }

    /// Whether a packet between these ends belongs to this connection.
    pub fn joins(&self, local: End, remote: End) -> bool {
        match self.state {
            State::Connecting { .. } => local == self.local,
            State::Open(_) => local == self.local && remote == self.remote,
            State::Failed(_) | State::Down => false,
        }
    }

    /// The request that made this connection came again, so the answer may have been lost.
    pub fn accept_again(&mut self) {
        if let State::Open(open) = &mut self.state {
            open.owes_accept = true;
        }
    }

    /// Takes a packet that [`joins`](Self::joins) has admitted, and gives its frames to `sink`.
    pub fn receive(
        &mut self,
        packet: Packet<'_>,
        now: Time,
        buffers: &mut Buffers,
        sink: &mut dyn Sink,
    ) -> Option<Change> {
        match (&mut self.state, packet.body) {
            (_, Body::Reset(reason)) => return Some(self.fail(self.explain(reason), buffers)),
            (State::Connecting { cookie, attempts, due }, Body::Challenge { cookie: asked }) => {
                // Only the first challenge is answered at once, so that none can start a loop.
                if *cookie == 0 {
                    (*attempts, *due) = (0, Time::ZERO);
                }
                *cookie = asked;
            }
            (State::Connecting { .. }, Body::Accept(theirs)) => {
                self.remote = packet.from;
                self.state = State::Open(Open::new(self.terms, theirs));
                return Some(Change::Up);
            }
            (State::Open(open), Body::Ack { receipt, held }) => {
                open.sender.acknowledge(receipt, held, now, &mut buffers.packets);
            }
            (State::Open(open), Body::Data { receipt, sequence, serial, payload })
                if (1..=open.max_payload).contains(&payload.len()) =>
            {
                open.sender.acknowledge(receipt, &[], now, &mut buffers.packets);
                let conn = ConnId(lane::slot(self.local));
                let deliver = |payload: &[u8], spares: &mut _| {
                    open.assembler.feed(payload, conn, spares, sink)
                };
                let fed = open.receiver.receive((sequence, serial), payload, now, buffers, deliver);
                return fed.err().map(|error| self.fail(error, buffers));
            }
            // A handshake packet that comes late changes nothing. Data that has overtaken the
            // acceptance will be sent again.
            _ => {}
        }
        None
    }

    /// The network says that nothing listens where the peer was.
    pub fn refused(&mut self, buffers: &mut Buffers) -> Change {
        let error = match self.state {
            State::Connecting { .. } => {
                self.lost("nothing listens at that port; is the server running?")
            }
            _ => self.lost("the peer's port has closed; its process has probably ended"),
        };
        self.fail(error, buffers)
    }

    fn explain(&self, reason: Reason) -> Error {
        match reason {
            Reason::Closed => self.lost("the peer closed the connection"),
            Reason::Unknown => {
                self.lost("the peer does not know the connection; it closed it, or has restarted")
            }
            Reason::Refused => self.lost(
                "the peer refused the connection; it does not listen there, or has no room for more",
            ),
            Reason::Version => Error::new(
                ErrorKind::VersionMismatch,
                format!(
                    "the peer does not speak version {VERSION} of the datagram protocol; run the \
                     same release of Petasos on both sides"
                ),
            ),
        }
    }

    fn lost(&self, text: &str) -> Error {
        match self.state {
            State::Connecting { .. } => Error::new(ErrorKind::Unreachable, text),
            _ => Error::new(ErrorKind::Disconnected, text),
        }
    }

    fn fail(&mut self, error: Error, buffers: &mut Buffers) -> Change {
        self.discard(buffers);
        Change::Down(error)
    }

    fn discard(&mut self, buffers: &mut Buffers) {
        if let State::Open(open) = std::mem::replace(&mut self.state, State::Down) {
            open.receiver.discard(buffers);
        }
    }

    /// Ends the connection, and returns the packet that says so. If that is lost, the peer's next
    /// packet draws another reset.
    pub fn close(mut self, buffers: &mut Buffers) -> Option<Packet<'static>> {
        self.discard(buffers);
        let body = Body::Reset(Reason::Closed);
        (self.remote != End::default()).then_some(Packet {
            to: self.remote,
            from: self.local,
            body,
        })
    }

    pub fn send(&mut self, head: &[u8], body: &[u8], buffers: &mut Buffers) -> Result<(), Full> {
        let State::Open(open) = &mut self.state else { return Ok(()) };
        if !open.sender.has_room() {
            open.was_full = true;
            return Err(Full);
        }
        if let Err(error) = open.sender.push(head, body, &mut buffers.packets) {
            self.discard(buffers);
            self.state = State::Failed(error);
        }
        Ok(())
    }

    /// Whether there is room again after a frame was refused. It says so once.
    pub fn became_writable(&mut self) -> bool {
        let State::Open(open) = &mut self.state else { return false };
        open.sender.has_room() && std::mem::take(&mut open.was_full)
    }

    pub fn is_drained(&self) -> bool {
        match &self.state {
            State::Open(open) => open.sender.is_drained(),
            _ => true,
        }
    }

    /// Gives `output` every packet that is due. It returns how many of them it took.
    pub fn transmit(
        &mut self,
        now: Time,
        mut output: impl FnMut(&[Datagram<'_>]) -> usize,
    ) -> Result<(), Full> {
        let (to, from) = (self.remote, self.local);
        let head = |body: Body<'_>| Packet { to, from, body }.head();
        let send_one =
            |output: &mut dyn FnMut(&[Datagram<'_>]) -> usize, body: Body, tail: &[u8]| {
                let taken = output(&[Datagram { head: head(body).bytes(), body: tail }]);
                if taken == 0 { Err(Full) } else { Ok(()) }
            };
        match &mut self.state {
            State::Connecting { cookie, attempts, due } if now >= *due => {
                send_one(&mut output, Body::Connect { terms: self.terms, cookie: *cookie }, &[])?;
                *due = now + backed_off(FIRST_TIMEOUT, *attempts);
                *attempts += 1;
            }
            State::Open(Open { sender, receiver, owes_accept, .. }) => {
                if *owes_accept {
                    send_one(&mut output, Body::Accept(self.terms), &[])?;
                    *owes_accept = false;
                }
                let receipt = receiver.receipt();
                let data =
                    |sequence, serial| head(Body::Data { receipt, sequence, serial, payload: &[] });
                sender.transmit(now, data, |datagrams| {
                    let taken = output(datagrams);
                    if taken > 0 {
                        receiver.receipt_sent();
                    }
                    taken
                })?;
                if now >= receiver.ack_due() {
                    let mut bitmap = [0; MAX_WINDOW / 8];
                    let (receipt, held) = receiver.ack(&mut bitmap);
                    send_one(&mut output, Body::Ack { receipt, held }, held)?;
                    receiver.ack_sent();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// When to call [`expire`](Self::expire), and then [`transmit`](Self::transmit).
    pub fn deadline(&self) -> Time {
        match &self.state {
            State::Connecting { due, .. } => *due,
            State::Open(open) => open.sender.deadline().min(open.receiver.ack_due()),
            State::Failed(_) => Time::ZERO,
            State::Down => Time::NEVER,
        }
    }

    /// Acts on the time. Calling it early does no harm.
    pub fn expire(&mut self, now: Time, buffers: &mut Buffers) -> Option<Change> {
        let heard = match &mut self.state {
            State::Connecting { attempts, .. } if *attempts > MAX_TIMEOUTS => Err(Silent),
            State::Open(open) => {
                open.sender.trim();
                open.sender.expire(now)
            }
            State::Failed(error) => {
                let error = error.clone();
                return Some(self.fail(error, buffers));
            }
            State::Connecting { .. } | State::Down => Ok(()),
        };
        heard.err().map(|Silent| {
            let text = "the peer has not answered for two minutes; check that it runs, and that \
                        no firewall drops its datagrams";
            self.fail(self.lost(text), buffers)
        })
    }
}
