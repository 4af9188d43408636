//! Connections over connected endpoints: one for each peer, made by libfabric's connection manager.
//!
//! An engine's first core listens. Another can accept a request with an endpoint of its own domain.

use std::time::Duration;

use petasos_na::provider::{self, ConnId, Newcomer, Sink, Time};
use petasos_na::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::ofi::{Endpoint, Errno, Event, EventQueue, Info, Listener, Queue};
use super::port::{Connector, Fabric, OWN_RECEIVES, Path, Port, SEND_QUEUE, State};
use super::profile::DEVICE_RECEIVES;
use super::route::Scheme;
use super::wire::Hello;
use super::{explain, names};
use crate::host;

/// How often a busy engine reads the event queue, which takes a system call.
const EVENT_PAUSE: Duration = Duration::from_micros(200);
/// The most events that one poll handles.
const MAX_EVENTS: usize = 16;

/// A peer's request for a connection.
struct Request {
    listener: usize,
    info: Info,
    /// Without it the request is to be rejected, which only its listener can do.
    greeting: Option<Hello>,
}

pub(super) struct Connected {
    /// The requests that are this core's to answer.
    arrived: Vec<Request>,
    listeners: Vec<Listener>,
    events: EventQueue,
    next_read: Time,
}

pub(super) fn open(scheme: Scheme, info: Info) -> Result<Fabric<Connected>> {
    let mut port = Port::open(scheme, info)?;
    let (domain, info) = (&port.device.domain, &port.device.info);
    // What verbs offers is only its default. A device takes more, or else refuses.
    let long = port.is_verbs().then(|| Endpoint::shared_receives(domain, info, DEVICE_RECEIVES));
    port.device.shared = match long.flatten() {
        None => Endpoint::shared_receives(domain, info, info.receive().size),
        long => {
            port.profile.receives.1 = DEVICE_RECEIVES;
            long
        }
    };
    start(port)
}

pub(super) fn start(port: Port) -> Result<Fabric<Connected>> {
    let events = port.device.open_events()?;
    port.start(Connected {
        arrived: Vec::new(),
        listeners: Vec::new(),
        events,
        next_read: Time::ZERO,
    })
}

impl Connected {
    fn endpoint(&self, port: &Port, info: &mut Info) -> Result<Endpoint> {
        let device = &port.device;
        let shared = device.shared.as_ref();
        info.set_queues(SEND_QUEUE, shared.is_none().then_some(OWN_RECEIVES));
        Endpoint::connected(&device.domain, info, &device.completions, &self.events, shared)
            .map_err(|errno| explain::locking_call("open an endpoint", errno))
    }

    fn read_events(&mut self, port: &mut Port, sink: &mut dyn Sink) -> bool {
        if port.now < self.next_read {
            return false;
        }
        for handled in 0..MAX_EVENTS {
            let Some(event) = self.events.read() else {
                self.next_read = port.now + EVENT_PAUSE;
                return handled > 0;
            };
            match event {
                Event::Request { object, info, data } => self.requested(object, info, &data, sink),
                Event::Connected { object, data } => match find(port, object) {
                    Some((conn, State::Accepting)) => port.establish(conn, sink),
                    Some((conn, State::Connecting)) => match check_answer(&data, port.mtu()) {
                        Ok(hello) => {
                            port.greeted(conn, hello);
                            port.establish(conn, sink);
                        }
                        Err(error) => port.abort(conn, error),
                    },
                    _ => {}
                },
                Event::Ended { object, errno } => match (find(port, object), errno) {
                    (Some((conn, State::Connecting)), _) => {
                        let errno = errno.unwrap_or(Errno(libc::ECONNREFUSED));
                        port.abort(conn, explain::unreachable(errno));
                    }
                    (Some((conn, _)), Some(errno)) => port.fail(conn, explain::disconnected(errno)),
                    (Some((conn, _)), None) => port.fail(conn, explain::peer_gone()),
                    (None, _) => petasos_na::log!(debug, ?errno, "an event names no connection"),
                },
                Event::Other => {}
            }
        }
        true
    }

    fn requested(&mut self, listener: usize, info: Info, data: &[u8], sink: &mut dyn Sink) {
        if self.listeners.iter().all(|known| known.id() != listener) {
            return;
        }
        let greeting = Hello::parse(data);
        if greeting.is_none() {
            let error = explain::protocol("no greeting");
            petasos_na::log!(warn, %error, "refused a connection");
        }
        let core = greeting.map_or(0, |_| sink.pick_core());
        self.pass_to(core, Request { listener, info, greeting }, sink);
    }

    fn pass_to(&mut self, core: usize, request: Request, sink: &mut dyn Sink) {
        sink.pass_to(core, Box::new(request)).into_iter().for_each(|kept| self.adopt(kept));
    }

    fn answer(&mut self, port: &mut Port, request: Request, sink: &mut dyn Sink) {
        let Request { listener, mut info, greeting } = request;
        let Some(theirs) = greeting else {
            let listener = self.listeners.iter().find(|known| known.id() == listener);
            return listener.map_or((), |listener| listener.reject(info));
        };
        let endpoint = match port.check_room().and_then(|()| self.endpoint(port, &mut info)) {
            Ok(endpoint) => endpoint,
            Err(error) => {
                petasos_na::log!(warn, %error, "refused a connection");
                return self.pass_to(0, Request { listener, info, greeting: None }, sink);
            }
        };
        let remote = port.scheme.at(info.destination().map_or("?".into(), |from| from.to_string()));
        let (conn, ours) = port.add(Path::Own(endpoint), State::Accepting, remote);
        port.greeted(conn, theirs);
        let accepted = begin(port, conn, |endpoint| endpoint.accept(ours.as_bytes()));
        if let Err(error) = accepted {
            petasos_na::log!(warn, %error, "cannot accept a connection");
        }
    }
}

/// Gives a new connection its own receives, if it needs them, and has `handshake` start it.
fn begin(
    port: &mut Port,
    conn: ConnId,
    handshake: impl FnOnce(&Endpoint) -> Result<(), Errno>,
) -> Result<()> {
    let own_receives = if port.device.shared.is_none() { OWN_RECEIVES } else { 0 };
    let begun = port.add_receives(Some(conn), own_receives).and_then(|()| {
        let Path::Own(endpoint) = &port.connections[conn.0].path else { return Ok(()) };
        handshake(endpoint).map_err(explain::unreachable)
    });
    begun.inspect_err(|_| port.close(conn))
}

/// The connection whose endpoint an event names. The name is compared, never followed.
fn find(port: &Port, object: usize) -> Option<(ConnId, State)> {
    port.by_endpoint.get(&object).map(|&conn| (conn, port.connections[conn.0].state))
}

/// The server's greeting, if a connection with it can work.
fn check_answer(data: &[u8], our_mtu: usize) -> Result<Hello> {
    let hello = Hello::parse(data).ok_or_else(|| explain::protocol("it is no Petasos server"))?;
    // On RoCE both ends use the MTU of the side that connects, and libfabric cannot lower it.
    let their_mtu = hello.mtu.get() as usize;
    if their_mtu == 0 || our_mtu <= their_mtu {
        return Ok(hello);
    }
    let text = format!(
        "this port's RDMA MTU is {our_mtu} but the server's is {their_mtu}, so long packets would \
         be lost. Give both interfaces the same MTU, or use verbs+ud://"
    );
    Err(Error::new(ErrorKind::Fabric, text))
}

impl Connector for Connected {
    const REPORTS_DEATH: bool = true;

    fn listen(&mut self, port: &mut Port, at: &provider::Endpoint) -> Result<provider::Endpoint> {
        let failed = |errno| explain::call(format_args!("listen at {at}"), errno);
        let mut info = port.device.info.duplicate().map_err(failed)?;
        info.set_source(&names::from_socket(host::numeric(at)?)).map_err(failed)?;
        let listener = Listener::open(&port.device.domain, info, &self.events).map_err(failed)?;
        let bound = names::to_socket(&listener.name().map_err(failed)?);
        let bound = bound.ok_or_else(|| failed(Errno(libc::EAFNOSUPPORT)))?;
        self.listeners.push(listener);
        Ok(port.reached_at(bound))
    }

    fn connect(&mut self, port: &mut Port, to: &provider::Endpoint) -> Result<ConnId> {
        let failed = |errno| explain::call("prepare a connection", errno);
        let mut info = port.device.info.duplicate().map_err(failed)?;
        info.set_destination(&names::from_socket(host::numeric(to)?)).map_err(failed)?;
        let endpoint = self.endpoint(port, &mut info)?;
        let (conn, ours) = port.add(Path::Own(endpoint), State::Connecting, to.clone());
        begin(port, conn, |endpoint| endpoint.connect(&info, ours.as_bytes()))?;
        Ok(conn)
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        self.arrived.extend(newcomer.downcast().ok().map(|request| *request));
    }

    fn poll(&mut self, port: &mut Port, sink: &mut dyn Sink) -> bool {
        let moved = self.read_events(port, sink) | !self.arrived.is_empty();
        while !self.arrived.is_empty() {
            std::mem::take(&mut self.arrived)
                .into_iter()
                .for_each(|it| self.answer(port, it, sink));
        }
        moved
    }

    fn arm(&mut self, port: &Port) -> Time {
        self.next_read = Time::ZERO;
        if !self.arrived.is_empty() {
            return Time::ZERO;
        }
        port.device.arm(&self.events.queue, port.now)
    }

    fn queue(&self) -> Option<&Queue> {
        Some(&self.events.queue)
    }
}
