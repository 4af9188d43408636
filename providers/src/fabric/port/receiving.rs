//! Keeping receives posted, and handing each message that arrives to its connection.

use petasos_na::Result;
use petasos_na::provider::{ConnId, Sink};

use super::{Connector, Operation, Path, Port, State};
use crate::fabric::buffers::Buffer;
use crate::fabric::explain::{disconnected, protocol};
use crate::fabric::ofi::{Errno, Failure};
use crate::fabric::profile::{MAX_RECEIVES, is_stream};
use crate::fabric::wire::{Header, Hello, Kind};

/// How many receives a connection keeps posted where there is no shared queue.
pub(in crate::fabric) const OWN_RECEIVES: usize = 4;

impl Port {
    /// The length that the shared queue needs for the connections that there are.
    #[inline]
    pub(super) fn least_shared_receives(&self) -> usize {
        self.profile.receives.0 + self.connections.len()
    }

    /// Lengthens the shared queue, if there is one, towards `wanted`.
    pub(super) fn grow_shared_receives(&mut self, wanted: usize) -> Result<()> {
        let wanted = wanted.min(self.profile.receives.1);
        if self.device.shared.is_some() && wanted > self.shared_receives {
            self.add_receives(None, wanted - self.shared_receives)?;
            self.shared_receives = wanted;
        }
        Ok(())
    }

    /// Posts the buffers of the messages just handled again. If one burst took all that the shared
    /// queue had, it doubles: a provider may buffer without bound what finds no receive, and a
    /// device makes its sender pause.
    #[inline]
    pub(super) fn replenish(&mut self) {
        self.burst += self.unposted.len();
        let ran_dry = self.burst >= self.shared_receives;
        if ran_dry || !self.device.completions.has_backlog() || is_stream(&self.device.info) {
            self.burst = 0;
        }
        self.post_receives();
        // Buffers may be locked memory, of which a few peers must not take it all.
        let wanted = (2 * self.shared_receives).min(MAX_RECEIVES + 4 * self.connections.len());
        if ran_dry && let Err(error) = self.grow_shared_receives(wanted) {
            petasos_na::log!(debug, %error, "cannot lengthen the receive queue");
        }
    }

    /// Gives `count` more buffers to a connection's own receive queue, or to the shared one.
    pub fn add_receives(&mut self, conn: Option<ConnId>, count: usize) -> Result<()> {
        let buffers = (0..count).map(|_| Ok((conn, self.device.buffer()?)));
        self.unposted.extend(buffers.collect::<Result<Vec<_>>>()?);
        self.post_receives();
        Ok(())
    }

    #[inline]
    fn post_receives(&mut self) {
        while let Some(&(conn, _)) = self.unposted.last() {
            let endpoint = match conn.map(|conn| &self.connections[conn.0].path) {
                Some(Path::Own(endpoint)) => Some(endpoint),
                Some(_) => None,
                None => self.device.shared.as_ref(),
            };
            let outcome = self.operations.post(|context| {
                let (endpoint, (_, buffer)) =
                    endpoint.zip(self.unposted.last()).ok_or(Errno::OTHER)?;
                // SAFETY: the buffer stays with the context.
                unsafe { endpoint.receive(buffer.whole(), context) }?;
                let (_, buffer) = self.unposted.pop().ok_or(Errno::OTHER)?;
                Ok(Operation::Receive { conn, buffer })
            });
            match (outcome, conn) {
                (Ok(()), Some(conn)) => self.connections[conn.0].posted += 1,
                (Ok(()), None) => {}
                (Err(Errno::AGAIN), _) | (Err(_), None) => return,
                (Err(errno), Some(conn)) => {
                    self.unposted.pop();
                    self.fail(conn, self.explain("receive", self.profile.message, &errno.into()));
                }
            }
        }
    }

    #[inline]
    pub(super) fn received(
        &mut self,
        connector: &mut impl Connector,
        owner: Option<ConnId>,
        mut buffer: Buffer,
        outcome: Result<usize, Box<Failure>>,
        sink: &mut dyn Sink,
    ) {
        if let Some(conn) = owner {
            self.connections[conn.0].posted -= 1;
        }
        match (outcome, owner) {
            (Ok(len), _) => {
                // SAFETY: the completion says so.
                unsafe { buffer.set_received(len) };
                self.dispatch(connector, owner, buffer.bytes(), sink);
            }
            // The event that ended the attempt tells why.
            (Err(_), Some(conn)) if self.connections[conn.0].state == State::Connecting => return,
            (Err(failure), Some(conn)) => {
                return self.fail(conn, self.explain("receive", self.profile.message, &failure));
            }
            // Nothing says whose it was. That connection ends by itself, or over the gap.
            (Err(failure), None) => petasos_na::log!(debug, ?failure, "a receive failed"),
        }
        // Long messages shorten the queue again, since only a short one stays in the cache.
        let is_long = buffer.len() > self.profile.message / 2;
        if is_long && owner.is_none() && self.shared_receives > self.least_shared_receives() {
            self.shared_receives -= 1;
        } else {
            self.unposted.push((owner, buffer));
        }
    }

    #[inline]
    fn dispatch(
        &mut self,
        connector: &mut impl Connector,
        owner: Option<ConnId>,
        message: &[u8],
        sink: &mut dyn Sink,
    ) {
        let Some((header, name, payload)) = Header::split(message, self.lead.len() - Header::LEN)
        else {
            petasos_na::log!(warn, len = message.len(), "a fabric message has no header of ours");
            return owner.into_iter().for_each(|conn| self.fail(conn, protocol("no header")));
        };
        let (conn, sequence) = (header.to.conn(), header.sequence.get());
        let Some(connection) = self.connections.get_mut(conn.0).filter(|it| it.ticket == header.to)
        else {
            return connector.stranger(self, (header, name, payload), sink);
        };
        let is_ready = match (connection.state, header.kind) {
            (State::Connecting | State::Open, Kind::Reset) => return self.reset(conn),
            (State::Open, _) => true,
            (State::Connecting, Kind::Accept) => {
                if Hello::is_for_any_core(payload)
                    && connection.asked.is_none()
                    && let Err(error) = connector.moved(self, conn, name)
                {
                    return self.abort(conn, error);
                }
                true
            }
            (State::Connecting | State::Accepting, _) => false,
            _ => return,
        };
        let connection = &mut self.connections[conn.0];
        if is_ready && connection.order.advance(sequence) {
            self.deliver(conn, header.kind, payload, sink);
            self.deliver_held(conn, sink);
        } else if is_ready && matches!(connection.path, Path::Own(_)) {
            self.abort(conn, protocol("a message was lost or damaged"));
        } else if let Err(error) = connection.order.hold(sequence, header.kind, payload) {
            self.abort(conn, error);
        }
    }

    #[inline]
    pub(super) fn deliver_held(&mut self, conn: ConnId, sink: &mut dyn Sink) {
        while self.connections[conn.0].state == State::Open
            && let Some((kind, payload)) = self.connections[conn.0].order.pop()
        {
            self.deliver(conn, kind, &payload, sink);
        }
    }

    /// Acts on a message whose turn it is.
    #[inline]
    fn deliver(&mut self, conn: ConnId, kind: Kind, payload: &[u8], sink: &mut dyn Sink) {
        let connection = &mut self.connections[conn.0];
        match kind {
            Kind::Data => {
                if let Err(error) = connection.frames.feed(conn, payload, sink) {
                    self.abort(conn, error);
                }
            }
            Kind::Accept
                if connection.state == State::Connecting
                    && matches!(connection.path, Path::Shared(_))
                    && let Some(hello) = Hello::parse(payload) =>
            {
                self.unanswered -= 1;
                self.greeted(conn, hello);
                self.establish(conn, sink);
            }
            Kind::Close => {
                self.set_theirs(conn, Default::default());
                self.abort(conn, disconnected("the peer closed the connection"));
            }
            _ => self.abort(conn, protocol(format_args!("it sent {kind:?} out of turn"))),
        }
    }

    fn reset(&mut self, conn: ConnId) {
        self.set_theirs(conn, Default::default());
        let error = match self.connections[conn.0].state {
            State::Connecting => crate::fabric::explain::unreachable(Errno(libc::ECONNREFUSED)),
            _ => disconnected("the peer no longer knows the connection; it may have restarted"),
        };
        self.fail(conn, error);
    }
}
