//! Mercury's messages and transfers over a reliable-datagram endpoint, as its own `na+ofi` has them.
//!
//! A request is an untagged message that begins with its sender's name, and has its tag as completion
//! data. All else is a tagged message. What the messages say is for the engine's session to read.

mod config;
mod office;
mod peers;
pub(super) mod spelling;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use petasos_na::fork::ParentOnlyStreams;
use petasos_na::provider::{
    Caps, ConnId, ConnInfo, Endpoint, Full, Label, Provider, Rma, Sink, Time,
};
use petasos_na::{Error, ErrorKind, Result, log};
use zerocopy::{FromBytes, IntoBytes};

pub use self::config::MercuryConfig;
use self::office::{Office, Operation, QUOTA};
use self::peers::State;
use super::alarm::Alarm;
use super::device::Device;
use super::knock::{KNOCK_AFTER, Knock, MAX_BACKOFF};
use super::ofi::abi::FI_ETRUNC;
use super::ofi::{Errno, Failure, Info, Origin};
use super::route::Scheme;
use super::{explain, names};
use crate::host;

/// Removing an address ends the stream to that peer, which may be sending. So many are kept.
const IDLE_ADDRESSES: usize = 1 << 16;
/// How long a knock's answer is awaited, and how many may be at once.
const KNOCK_TIME: Duration = Duration::from_millis(200);
const MAX_KNOCKS: usize = 64;

pub(super) struct Carrier {
    office: Office,
    scheme: Scheme,
    at: SocketAddr,
    eager_size: usize,
    is_listening: bool,
    knocks: usize,
    /// The frame that is being reported.
    frame: Vec<u8>,
    has_warned_of_size: bool,
    alarm: Alarm,
    _streams: Option<ParentOnlyStreams>,
}

impl Carrier {
    pub fn open(scheme: Scheme, info: Info, config: &MercuryConfig, window: u64) -> Result<Self> {
        let (domain, eager_size) = (Device::open_domain(&info)?, config.eager_size as usize);
        let mut device = Device::open(domain, info, eager_size, 4 * QUOTA)?;
        let at = names::to_socket(&device.open_unconnected(None, IDLE_ADDRESSES)?);
        let at = at.ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("{scheme} has no IP address here"))
        })?;
        let alarm = Alarm::new([Some(&device.completions.queue), None])?;
        let mut office = Office::new(device, spelling::write_name(at), window)?;
        office.post_receives();
        Ok(Self {
            _streams: office.is_stream.then(|| ParentOnlyStreams::at(at)),
            office,
            scheme,
            at,
            eager_size,
            is_listening: false,
            knocks: 0,
            frame: Vec::new(),
            has_warned_of_size: false,
            alarm,
        })
    }

    fn add(&mut self, at: SocketAddr, streams: Option<ParentOnlyStreams>) -> Result<ConnId> {
        let Office { peers, device, .. } = &mut self.office;
        peers.add(at, streams, device.addresses.as_mut().expect("the endpoint is open"))
    }

    fn report(&mut self, conn: ConnId, label: Label, message: &[u8], sink: &mut dyn Sink) {
        self.frame.clear();
        self.frame.extend_from_slice(label.as_bytes());
        self.frame.extend_from_slice(message);
        sink.frame(conn, &self.frame);
    }

    fn establish(&mut self, conn: ConnId, sink: &mut dyn Sink) {
        let connection = &mut self.office.peers.connections[conn.0];
        if connection.state == State::New {
            connection.state = State::Open;
            let (remote, name) = (self.scheme.at(connection.at), self.office.name.clone());
            let max_frame = size_of::<Label>() + self.eager_size - name.len();
            let label = Label::new(Label::NAME, connection.lane);
            sink.up(conn, ConnInfo::new(max_frame, remote));
            self.report(conn, label, &name, sink);
        }
    }

    fn on_request(&mut self, tag: u32, message: &[u8], sink: &mut dyn Sink) -> Option<()> {
        let (name, message) = message.split_at_checked(self.office.name.len())?;
        let at = spelling::read_name(name).filter(|at| at.is_ipv4() == self.at.is_ipv4())?;
        let conn = match self.office.peers.named(at) {
            None if self.is_listening => self.add(at, None).ok()?,
            known => known?,
        };
        self.establish(conn, sink);
        self.office.peers.connections[conn.0].heard = true;
        Some(self.report(conn, Label::new(Label::UNEXPECTED, tag), message, sink))
    }

    fn on_message(&mut self, expected: bool, from: Origin, message: &[u8], sink: &mut dyn Sink) {
        if !expected {
            if self.on_request(from.data as u32, message, sink).is_none() {
                log!(debug, "dropped a message from no peer that is known or welcome");
            }
            return;
        }
        // Only a session knows its tags.
        let mut next = ConnId(0);
        while let Some(conn) = self.office.peers.at(from.address, next) {
            self.establish(conn, sink);
            self.office.peers.connections[conn.0].heard = true;
            self.report(conn, Label::new(Label::EXPECTED, from.tag as u32), message, sink);
            next = ConnId(conn.0 + 1);
        }
    }

    #[cold]
    fn on_lost_message(&mut self, failure: &Failure) {
        if failure.errno == Errno(FI_ETRUNC)
            && !std::mem::replace(&mut self.has_warned_of_size, true)
        {
            log!(warn, "dropped a peer's message as too long; raise transports.mercury.eager_size");
        }
    }

    fn knock(&mut self, conn: ConnId) {
        let Office { peers, now, is_stream, .. } = &mut self.office;
        let knock = &mut peers.connections[conn.0].knock;
        if *is_stream && knock.is_none() && self.knocks < MAX_KNOCKS {
            (*knock, self.knocks) = (Some((Knock::default(), *now + KNOCK_TIME)), self.knocks + 1);
            peers.wake(conn, Time::ZERO);
        }
    }

    /// Does what a connection is due for.
    fn attend(&mut self, conn: ConnId, sink: &mut dyn Sink) {
        self.establish(conn, sink);
        self.office.post_transfers(conn);
        let now = self.office.now;
        let connection = &mut self.office.peers.connections[conn.0];
        let is_open = connection.state == State::Open;
        let is_gone = is_open
            && connection.knock.as_mut().is_some_and(|it| it.0.is_refused_at(connection.at));
        self.knocks -= connection.knock.take_if(|it| it.1 <= now || !is_open).iter().count();
        if connection.state == State::Closed && connection.sends + connection.transfers.0 == 0 {
            return self.remove(conn);
        } else if !is_open {
            return;
        }
        let failure = match is_gone {
            true if connection.heard => Some(explain::peer_gone()),
            true => Some(explain::unreachable(Errno(libc::ECONNREFUSED))),
            false => connection.failure.take(),
        };
        if let Some(error) = failure {
            self.office.peers.unlist(conn, State::Down);
            if is_gone {
                self.report(conn, Label::new(Label::GONE, 0), &[], sink);
            }
            return sink.down(conn, error);
        }
        if !connection.refused && connection.waiting.is_empty() {
            connection.stalled = None;
        }
        let lasted = connection.stalled.map(|since| now - since);
        let pause = lasted.map(|it| (it / 4).clamp(Duration::from_nanos(1), MAX_BACKOFF));
        let pause = pause.or(connection.knock.as_ref().map(|_| MAX_BACKOFF));
        if std::mem::take(&mut connection.refused) {
            sink.writable(conn);
        }
        if lasted >= Some(KNOCK_AFTER) {
            self.knock(conn);
        }
        pause.into_iter().for_each(|pause| self.office.peers.wake(conn, now + pause));
    }

    fn remove(&mut self, conn: ConnId) {
        let Office { peers, device, .. } = &mut self.office;
        let (peer, addresses) = (peers.connections.remove(conn.0).peer, device.addresses.as_mut());
        // SAFETY: none of its operations is left.
        addresses.into_iter().zip([peer]).for_each(|(it, peer)| unsafe { it.release(peer) });
    }
}

// SAFETY: `poll`, `close` and drop keep the promises of its `Rma`.
unsafe impl Provider for Carrier {
    fn caps(&self) -> Caps {
        Caps { reports_death: false }
    }

    fn listen(&mut self, _: &Endpoint) -> Result<Endpoint> {
        self.is_listening = true;
        Ok(self.scheme.at(self.at))
    }

    fn connect(&mut self, to: &Endpoint, _: Time) -> Result<ConnId> {
        let at = host::numeric(to)?;
        let conn = self.add(at, self.office.is_stream.then(|| ParentOnlyStreams::at(at)))?;
        self.office.peers.wake(conn, Time::ZERO);
        Ok(conn)
    }

    fn close(&mut self, conn: ConnId) {
        self.office.peers.unlist(conn, State::Closed);
        self.office.cancel_transfers(conn);
        self.office.peers.wake(conn, Time::ZERO);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let is_open = self.office.peers.connections[conn.0].state == State::Open;
        match Label::read_from_prefix(head) {
            Ok((label, _)) if is_open && label.kind == Label::KNOCK => Ok(self.knock(conn)),
            Ok((label, head)) if is_open => self.office.send(conn, label, [head, body]),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, now: Time) {
        self.office.now = now;
    }

    fn times_its_sends(&self) -> bool {
        false
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.office.peers.connections[conn.0].sends == 0
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        self.office.now = now;
        // Not at the end of the last poll, where it would have delayed the answers.
        self.office.post_receives();
        let mut moved = self.office.device.completions.read();
        while let Some((context, outcome)) = self.office.device.completions.pop() {
            match (self.office.operations.take(context), outcome) {
                (Some(Operation::Receive { expected, mut buffer }), outcome) => {
                    match outcome {
                        Ok(len) => {
                            // SAFETY: that is what the completion says.
                            unsafe { buffer.set_received(len) };
                            if let Some(from) = self.office.device.completions.origin() {
                                self.on_message(expected, from, buffer.bytes(), sink);
                            }
                        }
                        Err(failure) => self.on_lost_message(&failure),
                    }
                    self.office.unposted.push((expected, buffer));
                }
                (Some(operation), outcome) => {
                    let failure = outcome.err();
                    if let Some(conn) = self.office.finish(operation, failure.as_deref()) {
                        failure.inspect(|_| self.knock(conn));
                        self.office.peers.wake(conn, Time::ZERO);
                    }
                }
                (None, outcome) => log!(debug, ?context, ?outcome, "dropped an unknown completion"),
            }
        }
        if self.office.peers.next_due() <= now {
            self.office.peers.take_due(now).into_iter().for_each(|conn| self.attend(conn, sink));
        }
        moved |= !self.office.finished.is_empty();
        self.office.finished.drain(..).for_each(|(op, result)| sink.completed(op, result));
        if moved {
            (self.office.device.last_active, self.alarm.fruitless) = (now, 0);
        }
        moved
    }

    fn arm(&mut self, now: Time) -> Time {
        self.office.post_receives();
        let Office { device, peers, finished, unposted, .. } = &self.office;
        if peers.next_due() <= now || !finished.is_empty() {
            return Time::ZERO;
        }
        let woken = device.arm(&device.completions.queue, now);
        let is_set = self.alarm.set([Some(&device.completions.queue), None]) && unposted.is_empty();
        peers.next_due().min(if is_set { woken } else { device.next_poll(now) })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.alarm.descriptor())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(&mut self.office)
    }
}
