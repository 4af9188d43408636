//! Puts a layer on top of a carrier, and forwards whatever the layer leaves alone.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use petasos_na::provider::{
    Access, Arena, Caps, ConnId, ConnInfo, Direct, Direction, Endpoint, Full, Grant, Landing,
    Newcomer, OpId, PLACED_HEAD, Provider, Registration, Rma, Sink, Span, Time,
};
use petasos_na::{Error, ErrorKind, Result};

/// The most one-sided operations that a connection may have at a time.
pub(super) const MAX_OPERATIONS: usize = 128;

/// The arguments of [`Rma::start`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Operation {
    pub conn: ConnId,
    pub direction: Direction,
    pub registration: Registration,
    pub local: Span,
    pub landing: Landing,
    pub remote: Grant,
    pub id: OpId,
}

impl Operation {
    /// Hands the operation to a carrier.
    ///
    /// # Safety
    ///
    /// As for [`Rma::start`].
    pub unsafe fn start(self, below: &mut dyn Provider) {
        let Self { conn, direction, registration, local, landing, remote, id } = self;
        // A carrier without one-sided access has refused the registration that this would need.
        if let Some(rma) = below.rma() {
            // SAFETY: the caller's promise.
            unsafe { rma.start(conn, direction, registration, local, landing, remote, id) }
        }
    }
}

/// The error of an operation whose connection ended under it.
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection closed during the transfer")
}

/// What a wrapper changes about the carrier `below` it, and about the reports that go to the sink
/// `above`. Methods are named after those of [`Provider`], [`Rma`] and [`Sink`] that they replace.
///
/// # Safety
///
/// Together with its carrier, a layer keeps the promises of [`Rma`].
pub(super) unsafe trait Layer: Send {
    fn direct(&self, below: Option<Direct>) -> Option<Direct> {
        below
    }

    /// Runs before a poll of the carrier, if [`has_work`](Self::has_work).
    fn work(&mut self, _below: &mut dyn Provider, _above: &mut dyn Sink) {}

    fn has_work(&self) -> bool {
        false
    }

    /// Runs after the carrier has closed `conn`.
    fn closed(&mut self, _conn: ConnId) {}

    fn send(
        &mut self,
        below: &mut dyn Provider,
        conn: ConnId,
        head: &[u8],
        body: &[u8],
    ) -> Result<(), Full> {
        below.send(conn, head, body)
    }

    unsafe fn register(
        &mut self,
        below: &mut dyn Provider,
        span: Span,
        access: Access,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { one_sided(below)?.register(span, access) }
    }

    unsafe fn lend(
        &mut self,
        below: &mut dyn Provider,
        conn: ConnId,
        registration: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        // SAFETY: the caller's promise.
        unsafe { below.rma()?.lend(conn, registration, span, arena) }
    }

    fn recall(&mut self, below: &mut dyn Provider, conn: ConnId, grant: Grant) {
        if let Some(rma) = below.rma() {
            rma.recall(conn, grant);
        }
    }

    unsafe fn start(&mut self, below: &mut dyn Provider, operation: Operation) {
        // SAFETY: the caller's promise.
        unsafe { operation.start(below) }
    }

    fn up(&mut self, above: &mut dyn Sink, conn: ConnId, info: ConnInfo) {
        above.up(conn, info);
    }

    /// Runs before the sink hears that `conn` has room.
    fn writable(&mut self, _conn: ConnId) {}

    fn frame(&mut self, above: &mut dyn Sink, conn: ConnId, frame: &[u8]) {
        above.frame(conn, frame);
    }

    /// Whether the carrier's frames are the sink's, so that the sink can place them.
    fn passes_frames(&self) -> bool {
        true
    }

    fn completed(&mut self, above: &mut dyn Sink, op: OpId, result: Result<()>) {
        above.completed(op, result);
    }

    /// The provider made of this layer and `carrier`.
    fn over(self, mut carrier: Box<dyn Provider>) -> Box<dyn Provider>
    where
        Self: Sized + 'static,
    {
        let direct = self.direct(carrier.rma().map(|rma| rma.direct()));
        Box::new(Stack { carrier, layer: self, direct })
    }
}

/// The carrier's one-sided access, or an error if it has none.
pub(super) fn one_sided(carrier: &mut dyn Provider) -> Result<&mut dyn Rma> {
    let none = || Error::new(ErrorKind::Unsupported, "the carrier has no one-sided access");
    carrier.rma().ok_or_else(none)
}

struct Stack<L> {
    // Dropped first, because it may be writing into memory that the layer owns.
    carrier: Box<dyn Provider>,
    layer: L,
    direct: Option<Direct>,
}

// SAFETY: it passes `poll`, `close` and drop on to its carrier, as its `Layer` promises.
unsafe impl<L: Layer> Provider for Stack<L> {
    fn caps(&self) -> Caps {
        self.carrier.caps()
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        // A carrier may answer with its own scheme, and peers need ours.
        Ok(Endpoint::new(at.scheme(), self.carrier.listen(at)?.location()))
    }

    fn shares_listeners(&self) -> bool {
        self.carrier.shares_listeners()
    }

    fn adopt(&mut self, newcomer: Newcomer) {
        self.carrier.adopt(newcomer);
    }

    fn connect(&mut self, to: &Endpoint, now: Time) -> Result<ConnId> {
        self.carrier.connect(to, now)
    }

    fn close(&mut self, conn: ConnId) {
        self.carrier.close(conn);
        self.layer.closed(conn);
    }

    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        self.layer.send(&mut *self.carrier, conn, head, body)
    }

    fn flush(&mut self, now: Time) {
        self.carrier.flush(now);
    }

    fn rest(&mut self, conn: ConnId) {
        self.carrier.rest(conn);
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.carrier.is_drained(conn)
    }

    fn poll(&mut self, now: Time, above: &mut dyn Sink) -> bool {
        let worked = self.layer.has_work();
        if worked {
            self.layer.work(&mut *self.carrier, above);
            self.carrier.flush(now);
        }
        self.carrier.poll(now, &mut Reports { layer: &mut self.layer, above }) || worked
    }

    fn arm(&mut self, now: Time) -> Time {
        if self.layer.has_work() { Time::ZERO } else { self.carrier.arm(now) }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.carrier.descriptor()
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.direct?;
        Some(self)
    }
}

// SAFETY: every call goes to the layer or the carrier, which together keep these promises.
unsafe impl<L: Layer> Rma for Stack<L> {
    fn direct(&self) -> Direct {
        self.direct.expect("only then is it offered")
    }

    unsafe fn register(&mut self, span: Span, access: Access) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.layer.register(&mut *self.carrier, span, access) }
    }

    unsafe fn deregister(&mut self, registration: Registration) {
        if let Some(rma) = self.carrier.rma() {
            // SAFETY: the caller's promise.
            unsafe { rma.deregister(registration) };
        }
    }

    unsafe fn lend(
        &mut self,
        conn: ConnId,
        registration: Registration,
        span: Span,
        arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        // SAFETY: the caller's promise.
        unsafe { self.layer.lend(&mut *self.carrier, conn, registration, span, arena) }
    }

    fn recall(&mut self, conn: ConnId, grant: Grant) {
        self.layer.recall(&mut *self.carrier, conn, grant);
    }

    fn forget(&mut self, arena: &Arena) {
        if let Some(rma) = self.carrier.rma() {
            rma.forget(arena);
        }
    }

    unsafe fn start(
        &mut self,
        conn: ConnId,
        direction: Direction,
        registration: Registration,
        local: Span,
        landing: Landing,
        remote: Grant,
        id: OpId,
    ) {
        let operation = Operation { conn, direction, registration, local, landing, remote, id };
        // SAFETY: the caller's promise.
        unsafe { self.layer.start(&mut *self.carrier, operation) }
    }
}

/// The sink that the carrier sees.
struct Reports<'a, L> {
    layer: &'a mut L,
    above: &'a mut dyn Sink,
}

impl<L: Layer> Sink for Reports<'_, L> {
    fn pass_on(&mut self, newcomer: Newcomer) -> Option<Newcomer> {
        self.above.pass_on(newcomer)
    }

    fn up(&mut self, conn: ConnId, info: ConnInfo) {
        self.layer.up(self.above, conn, info);
    }

    fn down(&mut self, conn: ConnId, error: Error) {
        self.above.down(conn, error);
    }

    fn writable(&mut self, conn: ConnId) {
        self.layer.writable(conn);
        self.above.writable(conn);
    }

    fn frame(&mut self, conn: ConnId, frame: &[u8]) {
        self.layer.frame(self.above, conn, frame);
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        // Zeros are no head and get no place, but the engine must hear that a frame has begun.
        let head = if self.layer.passes_frames() { head } else { &[0; PLACED_HEAD] };
        self.above.place(conn, head, len).filter(|_| self.layer.passes_frames())
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) {
        self.above.placed(conn, head, len);
    }

    fn completed(&mut self, op: OpId, result: Result<()>) {
        self.layer.completed(self.above, op, result);
    }
}
