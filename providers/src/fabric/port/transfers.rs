//! One-sided access: registering memory, lending it, and posting reads and writes.

use std::collections::VecDeque;
use std::sync::Arc;

use petasos_na::provider::{
    Access, Arena, ConnId, Direct, Direction, Grant, Landing, OpId, Prepared, Registrar,
    Registration, Rma, Sink, Span,
};
use petasos_na::{Error, ErrorKind, Result};

use super::{Operation, Port, State};
use crate::fabric::explain::{self, disconnected};
use crate::fabric::ofi::abi::*;
use crate::fabric::ofi::{Domain, Errno, Failure, Local, Remote};
use crate::fabric::registered::{Registered, flags};

/// The most transfers that one connection has posted.
pub(super) const MAX_TRANSFERS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    op: OpId,
    direction: Direction,
    registration: Registration,
    local: Span,
    remote: Grant,
}

/// A connection's transfers.
#[derive(Default)]
pub(super) struct Transfers {
    pub waiting: VecDeque<Transfer>,
    posted: usize,
    posted_bytes: usize,
    /// How many of our grants the peer holds.
    grants: usize,
    pub has_lent: bool,
}

impl Transfers {
    /// One may always be in flight. More must fit the window, and wait while operations are `scarce`.
    fn may_post(&self, transfer: &Transfer, window: usize, scarce: bool) -> bool {
        let fits =
            self.posted < MAX_TRANSFERS && self.posted_bytes + transfer.local.len() <= window;
        self.posted == 0 || fits && !scarce
    }

    pub fn completed(&mut self, transfer: &Transfer) {
        self.posted -= 1;
        self.posted_bytes -= transfer.local.len();
    }
}

/// Registers memory while the port goes on.
struct Pinner {
    domain: Domain,
    name: String,
    pins_local: bool,
}

impl Registrar for Pinner {
    unsafe fn prepare(&self, span: Span, access: Access) -> Result<Prepared> {
        // SAFETY: the caller's promise.
        let register = |flags| unsafe { self.domain.register(span, flags, 0, None) };
        let region = flags(access, self.pins_local).map(register).transpose().map_err(|errno| {
            let (len, domain) = (span.len(), &self.name);
            explain::locking_call(format_args!("register {len} bytes with {domain}"), errno)
        })?;
        Ok(Box::new(Registered { span, access, region }))
    }
}

// SAFETY: a transfer is reported only once the provider has completed it, has never been given it,
// or has closed its endpoint. A region allows its `Access` alone, since none comes from a cache,
// and `Profile::direct` claims only the fence that the endpoint's protocol gives.
unsafe impl Rma for Port {
    fn direct(&self) -> Direct {
        self.profile.direct.expect("only then is it offered")
    }

    fn reuses_keys(&self) -> bool {
        // A verbs device has 32 bits, of which it changes only 8 when it uses an entry again.
        self.is_verbs()
    }

    fn checks_addresses(&self) -> bool {
        self.device.info.needs(FI_MR_VIRT_ADDR)
    }

    fn backlog(&self) -> Option<u64> {
        self.is_verbs().then(|| self.backlog.mark())?
    }

    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        if matches!(access, Access::RemoteWrite | Access::RemoteReadWrite) && !self.direct().put {
            let text = format!("{} cannot take back memory that peers write", self.scheme);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.end_partings();
        // SAFETY: the caller's promise.
        let registered = unsafe { Registered::new(&self.device, span, access) }?;
        Ok(Registration(self.regions.insert(registered)))
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        let info = &self.device.info;
        // Keys that are ours to pick may collide, and `Device::register` tries again for those.
        // Only `register` can end partings.
        let may_share = info.needs(FI_MR_PROV_KEY) && self.parting.is_empty();
        let domain = self.device.domain.share().filter(|_| may_share)?;
        Some(Arc::new(Pinner {
            domain,
            name: info.domain_name(),
            pins_local: info.needs(FI_MR_LOCAL),
        }))
    }

    unsafe fn adopt(&mut self, prepared: Prepared) -> Result<Registration> {
        let Registered { span, access, region } =
            *prepared.downcast().expect("its own registrar has made it");
        let endpoint =
            self.device.shared.as_ref().filter(|_| self.device.info.needs(FI_MR_ENDPOINT));
        let region = region.map(|region| region.bound_to(endpoint)).transpose();
        let region = region.map_err(|errno| explain::call("bind registered memory", errno))?;
        Ok(Registration(self.regions.insert(Registered { span, access, region })))
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        self.regions.try_remove(registration.0);
    }

    unsafe fn revoke(&mut self, registration: Registration) -> Result<()> {
        self.regions.try_remove(registration.0).map_or(Ok(()), Registered::revoke)
    }

    unsafe fn lend(
        &mut self,
        conn: ConnId,
        registration: Registration,
        span: Span,
        _: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        let grant = self.regions.get(registration.0)?.grant(span, &self.device.info)?;
        let transfers = &mut self.connections.get_mut(conn.0)?.transfers;
        (transfers.grants, transfers.has_lent) = (transfers.grants + 1, true);
        self.device.grants += 1;
        Some(grant)
    }

    fn recall(&mut self, conn: ConnId, _: Grant) {
        self.end_grants(conn, 1);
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
        match self.connections.get_mut(conn.0).filter(|connection| connection.state == State::Open)
        {
            Some(connection) => {
                connection.transfers.waiting.push_back(Transfer {
                    op,
                    direction,
                    registration,
                    local,
                    remote,
                });
                self.post_transfers(conn);
                self.wake(conn);
            }
            None => self.finished.push((op, Err(disconnected("the connection has ended")))),
        }
    }
}

impl Port {
    #[inline]
    pub(super) fn post_transfers(&mut self, conn: ConnId) {
        while let connection = &mut self.connections[conn.0]
            && let Some(&transfer) = connection.transfers.waiting.front()
            && connection.failure.is_none()
            && connection.transfers.may_post(&transfer, self.window, self.operations.are_scarce())
        {
            let Transfer { direction, registration, local: span, remote, .. } = transfer;
            let target = connection.path.target(&self.device.shared);
            let registered = self.regions.get(registration.0);
            let outcome = self.operations.post(|context| {
                let ((endpoint, peer), registered) =
                    target.zip(registered).ok_or(Errno(libc::EINVAL))?;
                let local = Local { span, region: registered.region.as_ref() };
                let remote = Remote { peer, address: remote.address, key: remote.key };
                // SAFETY: `start` was promised the memory until the transfer is reported.
                unsafe { endpoint.transfer(direction, local, remote, context) }?;
                Ok(Operation::Transfer { conn, transfer })
            });
            if self.note_stall(conn, outcome) == Err(Errno::AGAIN) {
                return;
            }
            let connection = &mut self.connections[conn.0];
            connection.transfers.waiting.pop_front();
            match outcome {
                Ok(()) => {
                    connection.transfers.posted += 1;
                    connection.transfers.posted_bytes += span.len();
                    connection.posted += 1;
                }
                Err(errno) => self.end_transfer(conn, &transfer, Some(&errno.into())),
            }
        }
    }

    /// A failed transfer takes its connection with it, as it does a queue pair.
    pub(super) fn end_transfer(
        &mut self,
        conn: ConnId,
        transfer: &Transfer,
        failure: Option<&Failure>,
    ) {
        let operation = match transfer.direction {
            Direction::Pull => "one-sided read",
            Direction::Push => "one-sided write",
        };
        let error = failure.map(|failure| self.explain(operation, transfer.local.len(), failure));
        if let Some(error) = &error {
            self.fail(conn, error.clone());
        }
        self.finished.push((transfer.op, error.map_or(Ok(()), Err)));
    }

    fn end_grants(&mut self, conn: ConnId, most: usize) {
        let Some(connection) = self.connections.get_mut(conn.0) else { return };
        let ended = connection.transfers.grants.min(most);
        connection.transfers.grants -= ended;
        self.device.grants -= ended;
    }

    /// Ends the grants, and the transfers that were never posted.
    pub(super) fn cancel_transfers(&mut self, conn: ConnId) {
        self.end_grants(conn, usize::MAX);
        let waiting = self.connections[conn.0].transfers.waiting.drain(..);
        let ended = || Err(disconnected("the connection has ended"));
        self.finished.extend(waiting.map(|transfer| (transfer.op, ended())));
    }

    #[inline]
    pub(super) fn report_transfers(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.finished.is_empty();
        self.finished.drain(..).for_each(|(op, result)| sink.completed(op, result));
        any
    }
}
