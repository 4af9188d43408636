//! Posting messages, receives and transfers to the endpoint, and taking them back as they end.

use std::sync::Arc;

use petasos_na::provider::{
    Access, Arena, ConnId, Direct, Direction, Fence, Full, Grant, Label, Landing, OpId,
    Registration, Rma, Span, Time,
};
use petasos_na::{Error, ErrorKind, Result};
use slab::Slab;

use super::peers::{Peers, State, Transfer};
use crate::fabric::buffers::Buffer;
use crate::fabric::contexts::Contexts;
use crate::fabric::device::{Device, MAX_OPERATIONS};
use crate::fabric::explain::{self, disconnected};
use crate::fabric::ofi::abi::{FI_MR_ENDPOINT, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR};
use crate::fabric::ofi::{Errno, Failure, Local, Mark, Remote};
use crate::fabric::profile::{self, MAX_INJECT, MAX_STREAM_TRANSFER, MAX_TRANSFER};
use crate::fabric::registered::Registered;

/// The most sends, and the most transfers, that one connection has posted.
pub(super) const QUOTA: usize = 64;

/// What the fabric holds.
pub(super) enum Operation {
    Receive { expected: bool, buffer: Buffer },
    Send { conn: ConnId, is_request: bool, buffer: Buffer },
    Transfer { conn: ConnId, transfer: Transfer },
}

/// The fields are dropped in this order: the endpoint closes before the memory that it uses is freed.
pub(super) struct Office {
    pub device: Device,
    regions: Slab<Registered>,
    pub operations: Contexts<Operation>,
    /// Receive buffers that the provider has yet to take, with whether each is for expected messages.
    pub unposted: Vec<(bool, Buffer)>,
    pub peers: Peers,
    /// Transfers that have ended, until the next poll.
    pub finished: Vec<(OpId, Result<()>)>,
    /// What each of our requests begins with.
    pub name: Vec<u8>,
    pub is_stream: bool,
    /// Whether a key dies when its registration ends.
    can_lend: bool,
    /// How many bytes of transfers one connection may have posted.
    window: usize,
    pub now: Time,
}

impl Office {
    pub fn new(device: Device, name: Vec<u8>, window: u64) -> Result<Self> {
        debug_assert!(!device.info.needs(FI_MR_ENDPOINT), "regions would keep the endpoint open");
        let is_stream = profile::is_stream(&device.info);
        let (regions, peers, finished) = Default::default();
        // Peers' messages wait inside the provider while none of these is free.
        let receives = if is_stream { 128 } else { 48 };
        let unposted = (0..2 * receives).map(|it| Ok((it < receives, device.buffer()?)));
        Ok(Self {
            unposted: unposted.collect::<Result<_>>()?,
            can_lend: !device.info.needs(FI_MR_PROV_KEY) || !device.caches_registrations()?,
            window: if is_stream { window.try_into().unwrap_or(usize::MAX) } else { usize::MAX },
            operations: Contexts::new(MAX_OPERATIONS),
            now: Time::ZERO,
            device,
            regions,
            peers,
            finished,
            name,
            is_stream,
        })
    }

    pub fn post_receives(&mut self) {
        while let Some((expected, buffer)) = self.unposted.pop() {
            let (mut buffer, any_tag) = (Some(buffer), expected.then_some(u32::MAX.into()));
            let _ = self.operations.post(|context| {
                let (endpoint, room) =
                    self.device.shared.as_ref().zip(buffer.as_ref()).ok_or(Errno::OTHER)?;
                // SAFETY: the buffer goes with the context, which outlasts the endpoint.
                unsafe { endpoint.receive_among(room.whole(), any_tag, context) }?;
                Ok(Operation::Receive { expected, buffer: buffer.take().ok_or(Errno::OTHER)? })
            });
            if let Some(buffer) = buffer {
                return self.unposted.push((expected, buffer));
            }
        }
    }

    /// Sends the message that is made of `parts`.
    pub fn send(&mut self, conn: ConnId, label: Label, parts: [&[u8]; 2]) -> Result<(), Full> {
        let is_request = label.kind == Label::UNEXPECTED;
        let outcome = self.post_send(conn, is_request, label.tag.get(), parts);
        match self.note_stall(conn, outcome) {
            Err(Errno::AGAIN) => {
                self.peers.connections[conn.0].refused = true;
                return Err(Full);
            }
            Err(errno) => self.send_failed(conn, is_request, parts[1].len(), &errno.into()),
            Ok(()) => {}
        }
        Ok(())
    }

    fn post_send(
        &mut self,
        conn: ConnId,
        is_request: bool,
        tag: u32,
        parts: [&[u8]; 2],
    ) -> Result<(), Errno> {
        let connection = &mut self.peers.connections[conn.0];
        let is_scarce = self.device.pool.is_scarce() || self.operations.are_scarce();
        if connection.sends >= if is_scarce { 1 } else { QUOTA } {
            return Err(Errno::AGAIN);
        }
        self.device.stock(1).map_err(|_| Errno::AGAIN)?;
        let mut buffer = self.device.pool.take().ok_or(Errno::AGAIN)?;
        let name = if is_request { &self.name[..] } else { &[] };
        let fits = [name, parts[0], parts[1]].map(|it| buffer.append(it, usize::MAX).is_empty());
        let mark = if is_request { Mark::Data(tag.into()) } else { Mark::Tag(tag.into()) };
        let inject = self.device.info.transmit().inject_size.min(MAX_INJECT);
        let (to, silent) = (connection.peer.address, self.is_stream && buffer.len() <= inject);
        let mut held = Some(buffer);
        let outcome = match (&self.device.shared, &mut held) {
            _ if fits != [true; 3] => Err(Errno(libc::EMSGSIZE)),
            // SAFETY: the connection keeps its address, and the message is short enough.
            (Some(endpoint), Some(it)) if silent => unsafe {
                endpoint.inject(it.bytes(), to, mark)
            },
            (endpoint, held) => self.operations.post(|context| {
                let (endpoint, buffer) =
                    endpoint.as_ref().zip(held.as_ref()).ok_or(Errno::OTHER)?;
                // SAFETY: the connection keeps its address until its sends have ended, and the
                // buffer goes with the context.
                unsafe { endpoint.send(buffer.filled(), (to, mark), false, context) }?;
                connection.sends += 1;
                Ok(Operation::Send { conn, is_request, buffer: held.take().ok_or(Errno::OTHER)? })
            }),
        };
        held.into_iter().for_each(|buffer| self.device.pool.give(buffer));
        outcome
    }

    /// A lost request ends its connection, so that its call fails. A lost reply must not: the peer
    /// would never hear of its other calls.
    #[cold]
    fn send_failed(&mut self, conn: ConnId, is_request: bool, len: usize, failure: &Failure) {
        let error = explain::completion("send", len, failure, !self.is_stream);
        let connection = &mut self.peers.connections[conn.0];
        petasos_na::log!(debug, peer = %connection.at, %error, "a message was lost");
        connection.failure = connection.failure.take().or(is_request.then_some(error));
        self.peers.wake(conn, Time::ZERO);
    }

    fn note_stall(&mut self, conn: ConnId, outcome: Result<(), Errno>) -> Result<(), Errno> {
        let stalled = &mut self.peers.connections[conn.0].stalled;
        if outcome != Err(Errno::AGAIN) {
            *stalled = None;
        } else if stalled.is_none() {
            *stalled = Some(self.now);
            self.peers.wake(conn, Time::ZERO);
        }
        outcome
    }

    pub fn post_transfers(&mut self, conn: ConnId) {
        while let connection = &mut self.peers.connections[conn.0]
            && let Some(&transfer @ Transfer { local: span, remote, .. }) =
                connection.waiting.front()
            && let (count, bytes) = connection.transfers
            && (count == 0
                || count < QUOTA
                    && bytes + span.len() <= self.window
                    && !self.operations.are_scarce())
        {
            // Mercury's handles give a virtual address, and in `extra` that of the region's start.
            let origin = if self.device.info.needs(FI_MR_VIRT_ADDR) { 0 } else { remote.extra };
            let (peer, address) = (connection.peer.address, remote.address.wrapping_sub(origin));
            let target = self.device.shared.as_ref().zip(self.regions.get(transfer.registration.0));
            let outcome = self.operations.post(|context| {
                let (endpoint, registered) = target.ok_or(Errno(libc::EINVAL))?;
                let local = Local { span, region: registered.region.as_ref() };
                let remote = Remote { peer, address, key: remote.key };
                // SAFETY: `start` was promised the memory until the transfer is reported.
                unsafe { endpoint.transfer(transfer.direction, local, remote, context) }?;
                connection.transfers = (count + 1, bytes + span.len());
                Ok(Operation::Transfer { conn, transfer })
            });
            if self.note_stall(conn, outcome) == Err(Errno::AGAIN) {
                return;
            }
            self.peers.connections[conn.0].waiting.pop_front();
            if let Err(errno) = outcome {
                self.end_transfer(&transfer, Some(&errno.into()));
            }
        }
    }

    fn end_transfer(&mut self, transfer: &Transfer, failure: Option<&Failure>) {
        let pull = transfer.direction == Direction::Pull;
        let operation = if pull { "one-sided read" } else { "one-sided write" };
        let explain =
            |it| explain::completion(operation, transfer.local.len(), it, !self.is_stream);
        self.finished.push((transfer.op, failure.map(explain).map_or(Ok(()), Err)));
    }

    /// Ends a send or a transfer, and returns its connection.
    pub fn finish(&mut self, operation: Operation, failure: Option<&Failure>) -> Option<ConnId> {
        match operation {
            Operation::Receive { .. } => None,
            Operation::Send { conn, is_request, buffer } => {
                self.peers.connections[conn.0].sends -= 1;
                failure.inspect(|it| self.send_failed(conn, is_request, buffer.len(), it));
                self.device.pool.give(buffer);
                Some(conn)
            }
            Operation::Transfer { conn, transfer } => {
                let (count, bytes) = &mut self.peers.connections[conn.0].transfers;
                (*count, *bytes) = (*count - 1, *bytes - transfer.local.len());
                self.end_transfer(&transfer, failure);
                Some(conn)
            }
        }
    }

    /// Ends the transfers of a connection that were never posted.
    pub fn cancel_transfers(&mut self, conn: ConnId) {
        let waiting = self.peers.connections[conn.0].waiting.drain(..);
        self.finished.extend(waiting.map(|transfer| (transfer.op, Err(ended()))));
    }
}

fn ended() -> Error {
    disconnected("the connection has ended")
}

// SAFETY: a transfer is reported only once the provider has completed it, or has never been given it.
// A region allows its `Access` alone, since none comes from a cache. No fence is claimed.
unsafe impl Rma for Office {
    fn direct(&self) -> Direct {
        let longest = if self.is_stream { MAX_STREAM_TRANSFER } else { MAX_TRANSFER };
        let max_len = longest.min(self.device.info.endpoint().max_msg_size);
        // A peer that is shut out connects again by itself, and tries its keys on whatever has them.
        let fence = Fence::None;
        Direct { fence, put: true, threshold: 1, max_len, max_advance: max_len, get_alignment: 1 }
    }

    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        if access.is_remote() && !self.can_lend {
            let text = "libfabric was started with its registration cache on; set \
                        FI_MR_CACHE_MAX_COUNT=0";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        // SAFETY: the caller's promise.
        let registered = unsafe { Registered::new(&self.device, span, access) }?;
        Ok(Registration(self.regions.insert(registered)))
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        self.regions.try_remove(registration.0);
    }

    unsafe fn revoke(&mut self, registration: Registration) -> Result<()> {
        self.regions.try_remove(registration.0).map_or(Ok(()), Registered::revoke)
    }

    unsafe fn lend(
        &mut self,
        _: ConnId,
        registration: Registration,
        span: Span,
        _: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        self.regions.get(registration.0)?.grant(span, &self.device.info)
    }

    unsafe fn start(
        &mut self,
        conn: ConnId,
        direction: Direction,
        registration: Registration,
        local: Span,
        _: Landing,
        remote: Grant,
        op: OpId,
    ) {
        match self.peers.connections.get_mut(conn.0).filter(|it| it.state == State::Open) {
            Some(it) => {
                it.waiting.push_back(Transfer { op, direction, registration, local, remote });
                self.post_transfers(conn);
            }
            None => self.finished.push((op, Err(ended()))),
        }
    }
}
