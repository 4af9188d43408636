//! Connections over a reliable-datagram endpoint, which has none of its own.
//!
//! `Open` and `Accept` exchange tickets. Every message carries its sender's name, because few
//! providers can name a stranger; so a restarted peer can answer any of them with `Reset`.
//!
//! Each core of an engine has an endpoint. The first passes an `Open` on to another if the peer allows,
//! and the peer then talks to whichever answers.

use std::collections::VecDeque;
use std::time::Duration;

use petasos_na::provider::{ConnId, Endpoint, Newcomer, Sink, Time};
use petasos_na::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::addresses::Peer;
use super::ofi::abi::FI_PROTO_SHM;
use super::ofi::{Event, EventQueue, Info};
use super::port::{Connector, Fabric, Path, Port, State, Stranger};
use super::route::Scheme;
use super::wire::{Header, Hello, Kind, Ticket};
use super::{explain, names, shm};
use crate::host;

/// The most connections that may exist only to tell a stranger `Reset`.
const MAX_REFUSALS: usize = 64;
/// How many of the latest `Open`s are remembered with their cores. A repeat of an older one makes a
/// second connection, which ends when its peer does not take it.
const MAX_PLACED: usize = 4096;
/// How often to check that shm peers still exist.
const ROLL_CALL: Duration = Duration::from_millis(500);
/// How many addresses of peers that have left are kept on efa. It numbers the messages between two
/// endpoints, and starts again from zero when an address is removed, though the peer does not. So
/// neither side would hear the other on their next connection.
const EFA_IDLE_ADDRESSES: usize = 8192;

/// What the location in an address is.
enum Naming {
    Ip,
    Shm(shm::Names),
    /// The endpoint's name in hexadecimal.
    Opaque,
}

/// An `Open` that the first core has passed on: its sender's name, and its greeting.
struct Request(Vec<u8>, Hello);

pub(super) struct Unconnected {
    naming: Naming,
    name: Vec<u8>,
    is_listening: bool,
    /// The peers' tickets that went to other cores, oldest first.
    placed: VecDeque<(Ticket, usize)>,
    arrived: Vec<Request>,
    /// Where efa reports the errors that belong to no operation. With no such queue it aborts.
    events: Option<EventQueue>,
    /// Our ticket for each, and the stranger's.
    refusals: Vec<(Ticket, Ticket)>,
    /// The shm peers that we have met. That provider mistakes the next user of a removed address
    /// for the last, so theirs stay for as long as they live.
    roll: Vec<Peer>,
    next_roll_call: Time,
}

pub(super) fn open(scheme: Scheme, mut info: Info) -> Result<Fabric<Unconnected>> {
    let naming = if info.is_ip() {
        Naming::Ip
    } else if info.endpoint().protocol == FI_PROTO_SHM {
        let names = shm::Names::new();
        info.set_source(&names.own()).map_err(|errno| explain::call("name an endpoint", errno))?;
        Naming::Shm(names)
    } else {
        Naming::Opaque
    };
    let mut port = Port::open(scheme, info)?;
    let is_efa = port.device.info.provider_name() == "efa";
    let events = is_efa.then(|| port.device.open_events()).transpose()?;
    let idle_addresses = if is_efa { EFA_IDLE_ADDRESSES } else { 0 };
    let name = port.device.open_unconnected(events.as_ref(), idle_addresses)?;
    port.lead.extend(&name);
    if let (Naming::Ip, Some(address)) = (&naming, names::to_socket(&name)) {
        port.reached_at(address);
    }
    port.start(Unconnected {
        naming,
        name,
        is_listening: false,
        placed: VecDeque::new(),
        arrived: Vec::new(),
        events,
        refusals: Vec::new(),
        roll: Vec::new(),
        next_roll_call: Time::ZERO,
    })
}

impl Unconnected {
    /// The location of the endpoint called `name`, if that is one that we could send to.
    fn locate(&self, name: &[u8]) -> Option<String> {
        if name.len() != self.name.len() {
            return None;
        }
        match &self.naming {
            Naming::Ip => names::to_socket(name).map(|address| address.to_string()),
            Naming::Shm(_) => shm::locate(name),
            Naming::Opaque => Some(names::to_hex(name)),
        }
    }

    fn add(&mut self, port: &mut Port, name: &[u8], state: State) -> Result<(ConnId, Hello)> {
        port.check_room()?;
        let (peer, location) = self.acquire(port, name)?;
        Ok(port.add(Path::Shared(peer), state, port.scheme.at(location)))
    }

    /// The endpoint called `name`, and its location.
    fn acquire(&mut self, port: &mut Port, name: &[u8]) -> Result<(Peer, String)> {
        let name = &match self.naming {
            Naming::Ip => names::localize(name, &self.name),
            _ => name.to_vec(),
        }[..];
        let (location, addresses) =
            self.locate(name).zip(port.device.addresses.as_mut()).ok_or_else(|| {
                Error::new(ErrorKind::Unreachable, "that is no address of a running peer")
            })?;
        let peer = addresses.acquire(name).map_err(explain::unreachable)?;
        if matches!(self.naming, Naming::Shm(_)) && self.roll.iter().all(|met| *met.name != *name) {
            shm::warn_of_hang();
            self.roll.extend(addresses.acquire(name));
        }
        Ok((peer, location))
    }

    /// The core for a peer's connection, which is the same when it asks again.
    fn place(&mut self, theirs: Ticket, sink: &mut dyn Sink) -> usize {
        let known = self.placed.iter().rfind(|(it, _)| *it == theirs).map(|(_, core)| *core);
        known.unwrap_or_else(|| {
            let core = sink.pick_core();
            if self.placed.len() == MAX_PLACED {
                self.placed.pop_front();
            }
            self.placed.extend((core > 0).then_some((theirs, core)));
            core
        })
    }

    fn accept(&mut self, port: &mut Port, name: &[u8], theirs: Hello, sink: &mut dyn Sink) {
        match self.add(port, name, State::Accepting) {
            Ok((conn, ours)) => {
                port.greeted(conn, theirs);
                let hello =
                    if self.is_listening { ours.as_bytes().to_vec() } else { ours.for_any_core() };
                port.queue(conn, Kind::Accept, &hello);
                port.establish(conn, sink);
            }
            Err(error) => petasos_na::log!(warn, %error, "refused a connection"),
        }
    }

    fn refuse(&mut self, port: &mut Port, header: Header, name: &[u8]) {
        let exists = |(ours, _): &(_, _)| port.find(*ours).is_some();
        self.refusals.retain(exists);
        if self.refusals.len() < MAX_REFUSALS
            && !self.refusals.iter().any(|(_, theirs)| *theirs == header.from)
            && let Ok((conn, ours)) = self.add(port, name, State::Broken)
        {
            self.refusals.push((ours.ticket, header.from));
            port.set_theirs(conn, header.from);
            port.close(conn);
        }
    }
}

impl Connector for Unconnected {
    const REPORTS_DEATH: bool = false;

    fn listen(&mut self, port: &mut Port, at: &Endpoint) -> Result<Endpoint> {
        let location = match &mut self.naming {
            Naming::Shm(names) => Some(names.publish(at.location())?),
            Naming::Opaque if !at.location().is_empty() => None,
            _ => self.locate(&self.name),
        };
        let location = location.ok_or_else(|| {
            let (scheme, cure) = (&port.scheme, "the fabric's domain setting picks the device");
            let text = format!("cannot listen at {at}: {scheme}:// picks its own address; {cure}");
            Error::new(ErrorKind::InvalidInput, text)
        })?;
        self.is_listening = true;
        Ok(port.scheme.at(location))
    }

    fn connect(&mut self, port: &mut Port, to: &Endpoint) -> Result<ConnId> {
        let name = match self.naming {
            Naming::Ip => names::from_socket(host::numeric(to)?),
            Naming::Shm(_) => shm::look_up(to.location())?,
            Naming::Opaque => names::from_hex(to.location()).unwrap_or_default(),
        };
        let (conn, _) = self.add(port, &name, State::Connecting)?;
        port.connections[conn.0].remote = to.clone();
        port.ask_to_open(conn);
        Ok(conn)
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        let request = newcomer.downcast().ok().filter(|_| self.arrived.len() < MAX_PLACED);
        self.arrived.extend(request.map(|request| *request));
    }

    fn moved(&mut self, port: &mut Port, conn: ConnId, name: &[u8]) -> Result<()> {
        self.acquire(port, name).map(|(peer, _)| port.redirect(conn, peer))
    }

    fn arm(&mut self, _: &Port) -> Time {
        if self.arrived.is_empty() { Time::NEVER } else { Time::ZERO }
    }

    fn stranger(
        &mut self,
        port: &mut Port,
        (header, name, payload): Stranger<'_>,
        sink: &mut dyn Sink,
    ) {
        match header.kind {
            // An answer to these could go on for ever.
            Kind::Close | Kind::Reset => {}
            Kind::Open if port.knows(header.from) => {}
            Kind::Open
                if self.is_listening
                    && let Some(theirs) = Hello::parse(payload) =>
            {
                match Hello::is_for_any_core(payload).then(|| self.place(header.from, sink)) {
                    None | Some(0) => self.accept(port, name, theirs, sink),
                    Some(core) => _ = sink.pass_to(core, Box::new(Request(name.to_vec(), theirs))),
                }
            }
            _ => self.refuse(port, header, name),
        }
    }

    fn poll(&mut self, port: &mut Port, sink: &mut dyn Sink) -> bool {
        if !self.arrived.is_empty() {
            for Request(name, theirs) in std::mem::take(&mut self.arrived) {
                if !port.knows(theirs.ticket) {
                    self.accept(port, &name, theirs, sink);
                }
            }
            return true;
        }
        if let Some(event) = self.events.as_mut().and_then(EventQueue::read) {
            // It names no peer. A connection that has lost a message ends over the gap.
            if let Event::Ended { errno: Some(errno), .. } = event {
                petasos_na::log!(warn, %errno, "the fabric reported an error of no operation");
            }
            return true;
        }
        // Nothing tells of a shm peer's end, but that provider is polled all the time anyway.
        if self.roll.is_empty() || port.now < self.next_roll_call {
            return false;
        }
        self.next_roll_call = port.now + ROLL_CALL;
        for gone in self.roll.extract_if(.., |peer| shm::locate(&peer.name).is_none()) {
            let theirs = port.connections.iter().filter(|(_, connection)| {
                matches!(&connection.path, Path::Shared(peer) if peer.address == gone.address)
            });
            for slot in theirs.map(|(slot, _)| slot).collect::<Vec<_>>() {
                port.fail(ConnId(slot), explain::peer_gone());
            }
            if let Some(addresses) = &mut port.device.addresses {
                // SAFETY: nothing is posted through an entry of the roll.
                unsafe { addresses.release(gone) };
            }
        }
        false
    }

    fn retire(&mut self, port: &mut Port) {
        if let Naming::Shm(names) = &mut self.naming
            && let Some(endpoint) = port.device.shared.take()
        {
            match port.unanswered {
                0 => names.park(endpoint),
                _ => names.abandon(endpoint),
            }
        }
    }
}
