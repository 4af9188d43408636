//! The provider through which one engine reaches a simulated network.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, MutexGuard};

use petasos_na::Result;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::{
    Access, Arena, Caps, ConnId, Direct, Direction, Endpoint, Full, Grant, Landing, OpId, Prepared,
    Provider, Registrar, Registration, Rma, Sink, Span, Time,
};

use super::Network;
use super::faults::{SimFabric, flip};
use super::rma::Operation;
use super::state::{NodeId, Report, State};

pub(super) struct Port {
    network: Network,
    node: NodeId,
    fabric: SimFabric,
    /// An eventfd. On a virtual clock nobody sleeps, and there is none.
    doorbell: Option<Arc<ParentOnly>>,
    reports: Vec<Report>,
}

impl Port {
    pub fn new(
        network: Network,
        node: NodeId,
        fabric: SimFabric,
        doorbell: Option<ParentOnly>,
    ) -> Self {
        let mut state = network.lock();
        state.node(node).fabric = fabric;
        state.node(node).providers += 1;
        drop(state);
        Self { network, node, fabric, doorbell: doorbell.map(Arc::new), reports: Vec::new() }
    }

    fn lock_at(&self, now: Time) -> MutexGuard<'_, State> {
        let mut state = self.network.lock();
        state.now = state.now.max(now);
        state
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut state = self.network.lock();
        state.node(self.node).providers -= 1;
        if state.node(self.node).providers > 0 {
            return;
        }
        state.kill(self.node);
        state.ends.retain(|_, end| end.node != self.node);
        state.nodes.remove(&self.node);
        state.cores.remove(&self.node);
    }
}

// SAFETY: `poll`, `close` and drop keep the promises of its `Rma`.
unsafe impl Provider for Port {
    fn caps(&self) -> Caps {
        Caps { reports_death: true }
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        self.network.lock().listen(self.node, at.location())
    }

    fn shares_listeners(&self) -> bool {
        self.network.lock().cores.values().any(|nodes| nodes.contains(&self.node))
    }

    fn connect(&mut self, to: &Endpoint, now: Time) -> Result<ConnId> {
        self.lock_at(now).connect(self.node, to.location())
    }

    fn close(&mut self, conn: ConnId) {
        self.network.lock().close(self.node, conn);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        self.network.lock().send(self.node, conn, [head, body])
    }

    fn flush(&mut self, now: Time) {
        self.lock_at(now).flush(self.node);
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        let mut state = self.network.lock();
        let end = state.end_of(self.node, conn);
        state.node(self.node).unflushed.iter().all(|&(other, _)| Some(other) != end)
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        let mut reports = std::mem::take(&mut self.reports);
        let moved = {
            let mut state = self.lock_at(now);
            state.node(self.node).sleeper = None;
            state.run(self.node, &mut reports)
        };
        for report in reports.drain(..) {
            deliver(report, sink);
        }
        self.reports = reports;
        moved
    }

    fn arm(&mut self, now: Time) -> Time {
        let mut state = self.lock_at(now);
        if let Some(doorbell) = &self.doorbell {
            // Fails if it has not rung. What it rang for is in the queue, which is checked below.
            let _ = rustix::io::read(doorbell, &mut [0; 8]);
            state.node(self.node).sleeper = Some(doorbell.clone());
        }
        state.next_due(self.node)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.doorbell.as_ref().map(AsFd::as_fd)
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.fabric.direct()?;
        Some(self)
    }
}

/// Has the engine take the way that it does on a device.
struct Postponer;

impl Registrar for Postponer {
    unsafe fn prepare(&self, span: Span, access: Access) -> Result<Prepared> {
        Ok(Box::new((span, access)))
    }
}

fn deliver(report: Report, sink: &mut dyn Sink) {
    match report {
        Report::Up(conn, info) => sink.up(conn, info),
        Report::Down(conn, error) => sink.down(conn, error),
        Report::Writable(conn) => sink.writable(conn),
        Report::Completed(op, result) => sink.completed(op, result),
        Report::Frame { conn, bytes, place, flip: roll } => {
            if place
                && let Some((head, body)) = bytes.split_first_chunk()
                && let Some(destination) = sink.place(conn, head, body.len())
            {
                destination.copy_from_slice(body);
                flip(destination, roll);
                sink.placed(conn, head, body.len());
            } else {
                sink.frame(conn, &bytes);
            }
        }
    }
}

// SAFETY: memory is touched only under the network's lock, between an operation's span and a grant
// that is in the table and allows it. Every way of ending either, the drop included, takes the lock.
unsafe impl Rma for Port {
    fn direct(&self) -> Direct {
        self.fabric.direct().expect("only then is it offered")
    }

    fn reuses_keys(&self) -> bool {
        self.fabric == SimFabric::ReadWrite
    }

    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        self.network.lock().register(self.node, span, access)
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        (self.fabric == SimFabric::ReadWrite).then(|| Arc::new(Postponer) as _)
    }

    unsafe fn adopt(&mut self, prepared: Prepared) -> Result<Registration> {
        let (span, access) = *prepared.downcast().expect("its own registrar has made it");
        self.network.lock().register(self.node, span, access)
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        self.network.lock().deregister(self.node, registration);
    }

    unsafe fn lend(
        &mut self,
        conn: ConnId,
        registration: Registration,
        span: Span,
        _arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        self.network.lock().lend(self.node, conn, registration, span)
    }

    fn recall(&mut self, conn: ConnId, grant: Grant) {
        self.network.lock().recall(self.node, conn, grant.key);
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
        let mut state = self.network.lock();
        let end = state.end_of(self.node, conn).unwrap_or_default();
        state.start(self.node, op, Operation { end, direction, registration, local, remote });
    }
}
