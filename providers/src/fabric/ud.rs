//! `verbs+ud://`: a datagram endpoint as the carrier of reliable datagrams.
//!
//! A queue pair has no port, and its number changes with each start. So each carrier also has a
//! *door*: a kernel UDP socket, whose address is the one that peers know it by. What passes a door
//! begins with the sender's endpoint name, and what passes the fabric with the sender's door.
//! Handshakes and answers to strangers use the doors, and so cost no address handle. Everything
//! after that uses the fabric alone.
//!
//! The cores of an engine have an endpoint each, and doors at one port. The kernel leads each peer to
//! one of those, so that is the only name that the peer learns.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::{Endpoint, Newcomer, Time};
use petasos_na::{Error, ErrorKind, Result};

use super::addresses::Peer;
use super::buffers::Buffer;
use super::contexts::Contexts;
use super::device::Device;
use super::ofi::abi::FI_MSG_PREFIX;
use super::ofi::{Errno, Info};
use super::route::Scheme;
use crate::datagram::carrier::{Arrival, Carrier, Datagram, MIN_MTU};
use crate::host;
use crate::poller::{Interest, Poller};
use crate::udp::{self, Guard, Inbox, Path, Socket};

/// One page, which is all that each buffer then locks.
const BUFFER: usize = 4096;
const RECEIVES: usize = 384;
const SENDS: usize = 128;
/// An IPv6 address, or an IPv4 one mapped to that, and a port.
const DOOR_LEN: usize = 18;
/// How many polls of a busy engine pass between two looks at the door, which take a system call.
const DOOR_PAUSE: u32 = 32;
/// How long a peer may leave datagrams unanswered before we ask whether its name has changed.
const SILENCE: Duration = Duration::from_millis(250);

/// What the first byte through a door says of the rest, after the name.
const DATAGRAM: u8 = 1;
/// The start of a datagram, only there to be quoted if the door is shut. It draws a [`NAME`].
const KNOCK: u8 = 2;
const NAME: u8 = 3;

enum Operation {
    Receive(Buffer),
    Send(Buffer, Arc<Peer>),
}

#[derive(Default)]
struct Pinned {
    pins: usize,
    /// Sends share it, so that it outlasts them.
    peer: Option<Arc<Peer>>,
    /// When we first sent to it after last hearing from it.
    unanswered: Option<Time>,
}

/// The fields are dropped in this order: the endpoint closes before its buffers are freed.
pub(super) struct Ud {
    device: Device,
    operations: Contexts<Operation>,
    unposted: Vec<Buffer>,
    scheme: Scheme,
    name: Vec<u8>,
    /// What a datagram for the fabric begins with: the provider's prefix, and our door.
    lead: Vec<u8>,
    receive_prefix: usize,
    door: Socket,
    guards: Vec<Guard>,
    address: SocketAddr,
    inbox: Inbox,
    polls_to_door: u32,
    is_listening: bool,
    pinned: HashMap<SocketAddr, Pinned>,
    /// The names that came through the door in the last look, for those that are pinned after it.
    introduced: Vec<(SocketAddr, Vec<u8>)>,
    poller: Poller,
}

impl Ud {
    pub fn open(scheme: Scheme, info: Info, at: SocketAddr) -> Result<Self> {
        let prefix =
            |mode| if mode & FI_MSG_PREFIX == 0 { 0 } else { info.endpoint().msg_prefix_size };
        let (send_prefix, receive_prefix) =
            (prefix(info.transmit().mode), prefix(info.receive().mode));
        let receives = RECEIVES.min(info.receive().size);
        let mut device = Device::open(Device::open_domain(&info)?, info, BUFFER, SENDS)?;
        let name = device.open_unconnected(None, 0)?;
        let door = Socket::bind(at)?;
        let address = door.bound()?;
        let poller = Poller::new()?;
        poller.add(&door, 0, Interest::IN)?;
        let descriptor = device.completions.queue.descriptor();
        descriptor.map_or(Ok(()), |descriptor| poller.add(descriptor, 0, Interest::IN))?;
        let ip = match address {
            SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
            SocketAddr::V6(address) => *address.ip(),
        };
        let mut carrier = Self {
            unposted: (0..receives).map(|_| device.buffer()).collect::<Result<_>>()?,
            device,
            operations: Contexts::new(receives + SENDS),
            scheme,
            name,
            lead: [&vec![0; send_prefix][..], &ip.octets(), &address.port().to_le_bytes()].concat(),
            receive_prefix,
            door,
            guards: Vec::new(),
            address,
            inbox: Inbox::new(),
            polls_to_door: 0,
            is_listening: false,
            pinned: HashMap::new(),
            introduced: Vec::new(),
            poller,
        };
        carrier.device.stock(SENDS / 8)?;
        carrier.post_receives();
        Ok(carrier)
    }

    fn post_receives(&mut self) {
        let Some(endpoint) = &self.device.shared else { return };
        while !self.unposted.is_empty() {
            let posted = self.operations.post(|context| {
                let buffer = self.unposted.last().ok_or(Errno::OTHER)?;
                // SAFETY: the buffer stays with the context.
                unsafe { endpoint.receive(buffer.whole(), context) }?;
                self.unposted.pop().map(Operation::Receive).ok_or(Errno::OTHER)
            });
            if posted.is_err() {
                return;
            }
        }
    }

    fn through_door(&mut self, to: SocketAddr, kind: u8, datagram: Datagram<'_>) {
        let mut bytes = [&[kind][..], &self.name].concat();
        bytes.extend(datagram.head.iter().chain(datagram.body).take(MIN_MTU));
        self.door.send(&Path { remote: to, local: None }, &[Datagram { head: &bytes, body: &[] }]);
    }

    /// False if the send queue is full.
    fn through_fabric(&mut self, peer: &Arc<Peer>, datagram: Datagram<'_>) -> bool {
        if self.device.pool.is_scarce() || self.device.stock(1).is_err() {
            return false;
        }
        let Device { pool, shared: Some(endpoint), .. } = &mut self.device else { return true };
        let mut unsent = pool.take();
        let outcome = self.operations.post(|context| {
            let buffer = unsent.as_mut().ok_or(Errno::OTHER)?;
            for part in [&self.lead, datagram.head, datagram.body] {
                buffer.append(part, BUFFER);
            }
            // SAFETY: the buffer and the address stay with the context.
            unsafe {
                endpoint.send(
                    buffer.filled(),
                    (peer.address, endpoint.usual_mark()),
                    false,
                    context,
                )
            }?;
            unsent.take().map(|buffer| Operation::Send(buffer, peer.clone())).ok_or(Errno::OTHER)
        });
        unsent.into_iter().for_each(|buffer| pool.give(buffer));
        outcome != Err(Errno::AGAIN)
    }

    fn let_go(&mut self, peer: Option<Arc<Peer>>) {
        if let Some((peer, addresses)) =
            peer.and_then(Arc::into_inner).zip(self.device.addresses.as_mut())
        {
            // SAFETY: each send in flight holds the peer, and this was the last holder.
            unsafe { addresses.release(peer) };
        }
    }

    /// Notes the name of the endpoint behind a pinned door.
    fn learn(&mut self, door: SocketAddr, name: &[u8]) -> Result<()> {
        let (Some(pinned), Some(addresses)) =
            (self.pinned.get_mut(&door), &mut self.device.addresses)
        else {
            return Ok(());
        };
        let peer = addresses.acquire(name).map_err(|errno| {
            let text = format!(
                "cannot address {door} over verbs+ud: {errno}. On RoCE, set FI_VERBS_GID_IDX to \
                 the index of this port's GID for {}, which \"petasos doctor\" lists",
                self.address.ip()
            );
            Error::new(ErrorKind::Unreachable, text)
        })?;
        let old = pinned.peer.replace(Arc::new(peer));
        self.let_go(old);
        Ok(())
    }

    fn answer_door(&mut self, report: &mut dyn FnMut(&SocketAddr, Arrival<'_>)) -> bool {
        let (mut introduced, mut knocked) = (Vec::new(), Vec::new());
        let name_len = self.name.len();
        let moved = self.door.receive(&mut self.inbox, |Path { remote, .. }, arrival| {
            let (Arrival::Datagram(bytes) | Arrival::Refused(bytes)) = arrival;
            let Some(([kind, name @ ..], datagram)) = bytes.split_at_checked(1 + name_len) else {
                return;
            };
            match (arrival, *kind) {
                (Arrival::Refused(_), _) => return report(&remote, Arrival::Refused(datagram)),
                (_, DATAGRAM) => report(&remote, Arrival::Datagram(datagram)),
                (_, KNOCK) => knocked.push(remote),
                (_, NAME) => {}
                _ => return,
            }
            introduced.push((remote, name.to_vec()));
        });
        for (door, name) in &introduced {
            if let Err(error) = self.learn(*door, name) {
                petasos_na::log!(warn, %error);
            }
        }
        knocked.into_iter().for_each(|door| self.through_door(door, NAME, Datagram::default()));
        self.introduced = introduced;
        moved
    }

    fn arrived(&mut self, bytes: &[u8], report: &mut dyn FnMut(&SocketAddr, Arrival<'_>)) {
        let parts =
            bytes.get(self.receive_prefix..).and_then(<[u8]>::split_first_chunk::<DOOR_LEN>);
        let Some((&[ip @ .., low, high], datagram)) = parts else { return };
        // A link-local peer has the scope of our own door.
        let mut from = host::with_port(self.address, u16::from_le_bytes([low, high]));
        from.set_ip(Ipv6Addr::from(ip).to_canonical());
        if let Some(pinned) = self.pinned.get_mut(&from) {
            pinned.unanswered = None;
        }
        report(&from, Arrival::Datagram(datagram));
    }
}

impl Carrier for Ud {
    type Address = SocketAddr;

    fn listen(&mut self, _: &Endpoint) -> Result<Endpoint> {
        self.is_listening = true;
        Ok(self.scheme.at(self.address))
    }

    fn split(&mut self, cores: usize) -> Result<Vec<Newcomer>> {
        let (doors, guards) = udp::share(&self.door, cores, None)?;
        self.guards = guards;
        Ok(doors.into_iter().map(|door| Box::new(door) as _).collect())
    }

    fn join(&mut self, part: Newcomer) -> Result<()> {
        let Ok(door) = part.downcast::<Socket>() else { return Ok(()) };
        self.poller.add(&*door, 0, Interest::IN)?;
        self.poller.remove(&self.door);
        (self.address, self.door, self.is_listening) = (door.bound()?, *door, true);
        let port = self.lead.len() - 2;
        Ok(self.lead[port..].copy_from_slice(&self.address.port().to_le_bytes()))
    }

    fn resolve(&mut self, to: &Endpoint) -> Result<SocketAddr> {
        let door = host::numeric(to)?;
        // The server may have restarted, and the new handshake will tell its name.
        let stale = self.pinned.get_mut(&door).and_then(|pinned| pinned.peer.take());
        self.let_go(stale);
        self.introduced.clear();
        Ok(door)
    }

    fn accepts(&self, _: &SocketAddr) -> bool {
        self.is_listening
    }

    fn describe(&self, address: &SocketAddr) -> Endpoint {
        self.scheme.at(address)
    }

    fn pin(&mut self, door: &SocketAddr) -> Result<()> {
        self.pinned.entry(*door).or_default().pins += 1;
        let name =
            self.introduced.iter().rfind(|(from, _)| from == door).map(|(_, name)| name.clone());
        name.map_or(Ok(()), |name| self.learn(*door, &name)).inspect_err(|_| self.release(door))
    }

    fn release(&mut self, door: &SocketAddr) {
        match self.pinned.get_mut(door) {
            Some(Pinned { pins: pins @ 2.., .. }) => *pins -= 1,
            _ => {
                let peer = self.pinned.remove(door).and_then(|pinned| pinned.peer);
                self.let_go(peer);
            }
        }
    }

    fn mtu(&mut self, _: &SocketAddr) -> usize {
        let longest = self.device.info.endpoint().max_msg_size.min(BUFFER - self.receive_prefix);
        longest.saturating_sub(self.lead.len()).max(MIN_MTU)
    }

    fn send(&mut self, to: &SocketAddr, datagrams: &[Datagram<'_>]) -> usize {
        let Some(Pinned { peer: Some(peer), unanswered, .. }) = self.pinned.get_mut(to) else {
            // Only the fabric carries data: the door must not hide that it is broken.
            for &datagram in datagrams.iter().take(4) {
                let kind = if datagram.len() <= MIN_MTU { DATAGRAM } else { KNOCK };
                self.through_door(*to, kind, datagram);
            }
            self.polls_to_door = 0;
            return datagrams.len();
        };
        let (peer, now) = (peer.clone(), Time::now());
        if let Some(&first) = datagrams.first()
            && now - *unanswered.get_or_insert(now) >= SILENCE
        {
            *unanswered = Some(now);
            self.through_door(*to, KNOCK, first);
        }
        datagrams.iter().take_while(|&&datagram| self.through_fabric(&peer, datagram)).count()
    }

    fn receive(&mut self, report: &mut dyn FnMut(&SocketAddr, Arrival<'_>)) -> bool {
        let mut moved = self.device.completions.read();
        while let Some((context, outcome)) = self.device.completions.pop() {
            if let Err(failure) = &outcome {
                petasos_na::log!(debug, ?failure, "a datagram was lost");
            }
            match self.operations.take(context) {
                Some(Operation::Receive(mut buffer)) => {
                    // SAFETY: the completion says so.
                    unsafe { buffer.set_received(outcome.unwrap_or(0)) };
                    self.arrived(buffer.bytes(), report);
                    self.unposted.push(buffer);
                }
                Some(Operation::Send(buffer, peer)) => {
                    self.device.pool.give(buffer);
                    self.let_go(Some(peer));
                }
                None => petasos_na::log!(debug, ?context, "dropped an unknown completion"),
            }
        }
        self.post_receives();
        self.polls_to_door = match self.polls_to_door.checked_sub(1) {
            Some(left) => left,
            None if self.answer_door(report) => {
                moved = true;
                0
            }
            None => DOOR_PAUSE,
        };
        moved
    }

    fn arm(&mut self, now: Time) -> Time {
        self.polls_to_door = 0;
        self.device.arm(&self.device.completions.queue, now)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.descriptor())
    }
}
