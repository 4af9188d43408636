//! Taking frames, and posting the messages that they fill.

use petasos_na::Result;
use petasos_na::provider::{ConnId, Full};
use zerocopy::IntoBytes;

use super::{Connection, Operation, Port, Stall, State};
use crate::fabric::ofi::Errno;
use crate::fabric::outbox::{Message, WINDOW};
use crate::fabric::wire::{Header, Kind, Ticket};
use crate::tcp::framing::PREFIX;

impl Connection {
    #[inline]
    fn is_usable(&self) -> bool {
        self.state == State::Open && self.failure.is_none()
    }
}

impl Port {
    #[inline]
    pub(super) fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        if !self.connections.get(conn.0).is_some_and(Connection::is_usable) {
            return Ok(());
        }
        let len = head.len() + body.len();
        self.wake(conn);
        if !self.make_room(conn, PREFIX + len) {
            self.connections[conn.0].refused = Some(PREFIX + len);
            return Err(Full);
        }
        let outbox = &mut self.connections[conn.0].outbox;
        for part in [&(len as u32).to_le_bytes(), head, body] {
            outbox.write(part, &self.lead, &mut self.device.pool);
        }
        // Full messages leave at once, so that the peer works on them while we fill the next.
        if outbox.queue.len() > 1 {
            self.post_messages(conn, 1);
        }
        Ok(())
    }

    /// Whether `len` more bytes of stream can be taken. If so, the pool has the buffers for them.
    #[inline]
    pub(super) fn make_room(&mut self, conn: ConnId, len: usize) -> bool {
        let outbox = &self.connections[conn.0].outbox;
        let (held, needed) = (outbox.held(), outbox.needs(len, self.lead.len()));
        let has_enough = held + needed > self.profile.quota || self.device.pool.is_scarce();
        if needed > 0 && held > 0 && has_enough {
            return false;
        }
        let Err(error) = self.device.stock(needed) else { return true };
        // Buffers that are out will come back. With none out, waiting would be for ever.
        if self.device.pool.is_idle() {
            self.fail(conn, error);
        }
        false
    }

    /// Queues a message of the connection layer.
    pub fn queue(&mut self, conn: ConnId, kind: Kind, payload: &[u8]) {
        if let Err(error) = self.device.stock(1) {
            return self.fail(conn, error);
        }
        let outbox = &mut self.connections[conn.0].outbox;
        if let Some(buffer) = outbox.begin(kind, &self.lead, &mut self.device.pool) {
            buffer.append(payload, usize::MAX);
        }
        self.wake(conn);
    }

    pub(super) fn flush(&mut self) {
        for index in 0..self.agenda.len() {
            self.post_messages(self.agenda[index], 0);
        }
    }

    pub(super) fn is_drained(&mut self, conn: ConnId) -> bool {
        let Some(connection) = self.connections.get_mut(conn.0).filter(|it| it.is_usable()) else {
            return true;
        };
        let outbox = &mut connection.outbox;
        if outbox.queue.is_empty() && outbox.silent > 0 {
            // Only the completion of a later message shows that those have left.
            outbox.silent = u8::MAX;
            self.queue(conn, Kind::Data, &[]);
            return false;
        }
        outbox.queue.is_empty() && outbox.awaited() == 0
    }

    /// Posts what the window allows of all but the last `keep` messages.
    #[inline]
    pub(super) fn post_messages(&mut self, conn: ConnId, keep: usize) {
        loop {
            let connection = &self.connections[conn.0];
            let window = if self.operations.are_scarce() { 1 } else { WINDOW };
            if connection.outbox.queue.len() <= keep || connection.outbox.awaited() >= window {
                return;
            }
            let len = connection.outbox.queue[0].buffer.len();
            let outcome = self.post_message(conn);
            match self.note_stall(conn, outcome) {
                Ok(()) => {}
                Err(Errno::AGAIN) => return,
                Err(errno) => return self.fail(conn, self.explain("send", len, &errno.into())),
            }
        }
    }

    #[inline]
    pub(super) fn note_stall(
        &mut self,
        conn: ConnId,
        outcome: Result<(), Errno>,
    ) -> Result<(), Errno> {
        let stalled = &mut self.connections[conn.0].stalled;
        *stalled = (outcome == Err(Errno::AGAIN))
            .then(|| stalled.take().unwrap_or_else(|| Stall::new(self.now)));
        outcome
    }

    #[inline]
    fn post_message(&mut self, conn: ConnId) -> Result<(), Errno> {
        let Connection { path, outbox, ticket, theirs, posted, .. } = &mut self.connections[conn.0];
        let (endpoint, peer) = path.target(&self.device.shared).ok_or(Errno(libc::ENOTCONN))?;
        let (sequence, place, may_be_silent) =
            (outbox.sequence, outbox.next_place(), outbox.may_be_silent());
        let Message { kind, buffer } = &mut outbox.queue[0];
        let (kind, len) = (*kind, buffer.len());
        // A repeated `Open` may leave after its answer has come, and is still for no connection.
        let to = if kind == Kind::Open { Ticket::default() } else { *theirs };
        let header = Header { kind, sequence: sequence.into(), to, from: *ticket };
        buffer.bytes()[..Header::LEN].copy_from_slice(header.as_bytes());
        let inject = len < self.profile.inject;
        if inject && self.profile.silent && may_be_silent && kind == Kind::Data {
            // SAFETY: the peer is this endpoint's, and the message is short enough.
            unsafe { endpoint.inject(buffer.bytes(), peer, endpoint.usual_mark()) }?;
            outbox.silent += 1;
        } else {
            self.operations.post(|context| {
                // SAFETY: unless the message is injected, its buffer stays with the context.
                unsafe {
                    endpoint.send(
                        outbox.queue[0].buffer.filled(),
                        (peer, endpoint.usual_mark()),
                        inject,
                        context,
                    )
                }?;
                let buffer = outbox.queue.pop_front_if(|_| !inject).map(|message| message.buffer);
                Ok(Operation::Send { conn, place, len, buffer })
            })?;
            outbox.posted(!inject);
            *posted += 1;
        }
        if let Some(message) = outbox.queue.pop_front_if(|_| inject) {
            self.device.pool.give(message.buffer);
        }
        outbox.sequence = sequence.wrapping_add((kind != Kind::Open).into());
        Ok(())
    }
}
