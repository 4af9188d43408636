//! How a link comes up and how it goes down.

use std::sync::Arc;

use super::{Greeting, Handshake, Link, LinkId, PeerInfo, Phase};
use crate::engine::PeerChange;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::violation;
use crate::provider::{ConnId, ConnInfo};
use crate::state::{Chore, State};

impl State {
    /// Makes the link for a connection that a peer opened.
    pub fn accept_link(&mut self, port: usize, conn: ConnId) -> LinkId {
        if !self.ports[port].caps.reports_death {
            self.probe_if_crowded();
        }
        let id = self.links.insert(Link::new(port, Some(conn)));
        self.ports[port].bind(conn, Some(id));
        self.expect_handshake(id);
        id
    }

    /// Begins the handshake on a connection that came up.
    pub fn greet(&mut self, id: LinkId, info: ConnInfo) {
        let nonce = self.random_bytes();
        let crowded = self.links.len() > self.limits.max_peers;
        let Some(link) = self.links.get_mut(id) else { return };
        if !matches!(link.phase, Phase::Connecting) {
            return;
        }
        let dialer = link.dialed.is_some();
        let handshake = Handshake::new(&self.identity, &self.limits, dialer, nonce);
        let hello = handshake.hello();
        link.outbox.open(info.max_frame);
        link.phase = Phase::Greeting(Box::new((handshake, info)));
        if crowded && !dialer && !self.ports[link.port].loopback {
            let text = "it has too many peers; raise its limits.max_peers";
            return self.fail_link(id, Error::new(ErrorKind::Exhausted, text));
        }
        self.send_control(id, hello);
    }

    pub(super) fn on_handshake_frame(&mut self, id: LinkId, frame: &[u8]) -> Result<()> {
        let Some(Link { phase: Phase::Greeting(greeting), .. }) = self.links.get_mut(id) else {
            return Err(violation("a frame came before the connection"));
        };
        let (step, info) = (greeting.0.handle(frame)?, greeting.1.clone());
        if let Some(proof) = step.send {
            self.send_control(id, proof);
        }
        step.ready.map_or(Ok(()), |greeting| self.make_ready(id, greeting, info))
    }

    fn make_ready(&mut self, id: LinkId, greeting: Greeting, info: ConnInfo) -> Result<()> {
        let Some(link) = self.links.get_mut(id) else { return Ok(()) };
        let mut remote = info.remote;
        if let Some(attempt) = &link.dialed {
            remote = self.dials.confirm(attempt, &greeting.addr)?.unwrap_or(remote);
        }
        let Greeting { incarnation, addr, credits, max_message } = greeting;
        let credentials = info.credentials;
        let peer = Arc::new(PeerInfo { link: id, incarnation, addr, remote, credentials });
        log!(debug, %peer, "link up");
        link.calls.grant(credits, max_message);
        link.phase = Phase::Ready(peer.clone());
        if !self.ports[link.port].loopback {
            self.batch.changes.push(PeerChange { peer, error: None });
        }
        self.mark_dirty(id);
        Ok(())
    }

    /// Ends a link. Only the first cause counts.
    #[cold]
    pub fn fail_link(&mut self, id: LinkId, cause: Error) {
        if let Some(link) = self.links.get_mut(id).filter(|link| link.failure.is_none()) {
            link.failure = Some(cause);
            self.chores.push_back(Chore::HangUp(id));
        }
    }

    /// Closes a failed link's connection, and then tries its next endpoint or ends its work.
    pub fn hang_up(&mut self, id: LinkId) {
        let Some(cause) = self.links.get(id).and_then(|link| link.failure.clone()) else { return };
        self.say_goodbye(id, &cause);
        let Some(link) = self.links.get_mut(id) else { return };
        if let Some(conn) = link.conn.take() {
            let port = &mut self.ports[link.port];
            port.bind(conn, None);
            port.provider.iter_mut().for_each(|provider| provider.close(conn));
            self.unflushed = true;
        }
        let peer = link.peer().cloned();
        let reported = peer.clone().filter(|_| !self.ports[link.port].loopback);
        let cause = match peer {
            None if link.dialed.is_some() => match self.try_next_endpoint(id, Some(cause)) {
                Ok(()) => return,
                Err(cause) => cause,
            },
            _ => cause,
        };
        log!(debug, peer = self.link_name(id), %cause, "link down");
        self.end_calls(id, &cause);
        self.end_serving(id);
        self.end_transfers(id, &cause);
        self.discard_outbox(id);
        if let Some(attempt) = self.links.remove(id).and_then(|link| link.dialed) {
            self.dials.link_ended(attempt.dial);
        }
        self.batch.changes.extend(reported.map(|peer| PeerChange { peer, error: Some(cause) }));
    }
}
