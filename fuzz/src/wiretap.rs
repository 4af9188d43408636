//! A transport that changes, drops, repeats and makes up the frames that an engine sends.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use petasos::{Builder, Engine, Sim};
use petasos_na::Result;
use petasos_na::provider::{
    Caps, ConnId, Endpoint, Full, MIN_FRAME, Provider, Rma, Role, Route, Sink, Time, Transports,
};

use crate::overlay;

const HELLO: u8 = 1;
pub const REQUEST: u8 = 6;
pub const REPLY: u8 = 8;

/// Builds an engine in `sim`, with a tap on what it sends.
pub fn tapped(sim: &Sim, configure: impl FnOnce(Builder) -> Builder) -> (Engine, Arc<Mutex<Tap>>) {
    thread_local!(static TAP: RefCell<Arc<Mutex<Tap>>> = RefCell::default());
    let sim =
        sim.clone().wrapping(|transports| TAP.with_borrow(|tap| Tapped::new(transports, tap)));
    (configure(sim.engine()).build().unwrap(), TAP.take())
}

/// What happens to a frame.
pub enum Edit {
    Pass,
    Drop,
    Cut(usize),
    Overlay(usize, Vec<u8>),
}

#[derive(Default)]
pub struct Tap {
    /// One for each of the next frames.
    pub edits: VecDeque<Edit>,
    /// What takes the place of the next request or reply, which must fit one frame.
    pub message: Option<Vec<u8>>,
    /// The features that are taken out of each `Hello`.
    pub hidden_features: u8,
    /// Frames to send at the next poll, on the connection that was last used.
    pub extra: Vec<Vec<u8>>,
    /// The beginning of each frame that the engine has sent.
    pub log: Vec<Vec<u8>>,
}

/// Transports or a provider, with a tap on what is sent.
struct Tapped<T> {
    inner: T,
    tap: Arc<Mutex<Tap>>,
    last: Option<ConnId>,
}

impl<T> Tapped<T> {
    fn new(inner: T, tap: &Arc<Mutex<Tap>>) -> Box<Self> {
        Box::new(Self { inner, tap: tap.clone(), last: None })
    }
}

impl Transports for Tapped<Box<dyn Transports>> {
    fn resolve(&self, endpoint: &Endpoint, role: Role) -> Result<Vec<Route>> {
        self.inner.resolve(endpoint, role)
    }

    fn open(&self, route: &Route) -> Result<Box<dyn Provider>> {
        Ok(Tapped::new(self.inner.open(route)?, &self.tap))
    }

    fn loopback(&self) -> Route {
        self.inner.loopback()
    }
}

// SAFETY: it changes only frames. Everything else goes to the carrier, and comes from it.
unsafe impl Provider for Tapped<Box<dyn Provider>> {
    fn send(&mut self, conn: ConnId, head: &[u8], body: &[u8]) -> Result<(), Full> {
        let (mut tap, mut frame) = (self.tap.lock().unwrap(), [head, body].concat());
        let (kind, len) = (frame[0], frame.len());
        if kind == HELLO {
            frame[len - 8] &= !tap.hidden_features;
        } else if let Some(message) = tap.message.take_if(|_| [REQUEST, REPLY].contains(&kind)) {
            frame[4..8].copy_from_slice(&(message.len() as u32).to_le_bytes());
            frame.splice(if kind == REQUEST { 16 } else { 8 }.., message);
        }
        tap.log.push(frame[..frame.len().min(MIN_FRAME)].to_vec());
        self.last = Some(conn);
        match tap.edits.pop_front() {
            None | Some(Edit::Pass) => {}
            Some(Edit::Drop) => return Ok(()),
            Some(Edit::Cut(len)) => frame.truncate(1 + len),
            Some(Edit::Overlay(offset, mask)) => overlay(&mut frame, offset, &mask),
        }
        self.inner.send(conn, &frame, &[])
    }

    fn poll(&mut self, now: Time, sink: &mut dyn Sink) -> bool {
        if let Some(conn) = self.last {
            for frame in self.tap.lock().unwrap().extra.drain(..).filter(|it| !it.is_empty()) {
                let _ = self.inner.send(conn, &frame, &[]);
                self.inner.flush(now);
            }
        }
        self.inner.poll(now, sink)
    }

    fn close(&mut self, conn: ConnId) {
        self.last.take_if(|last| *last == conn);
        self.inner.close(conn);
    }

    fn caps(&self) -> Caps {
        self.inner.caps()
    }

    fn listen(&mut self, at: &Endpoint) -> Result<Endpoint> {
        self.inner.listen(at)
    }

    fn connect(&mut self, to: &Endpoint, now: Time) -> Result<ConnId> {
        self.inner.connect(to, now)
    }

    fn flush(&mut self, now: Time) {
        self.inner.flush(now);
    }

    fn is_drained(&mut self, conn: ConnId) -> bool {
        self.inner.is_drained(conn)
    }

    fn arm(&mut self, now: Time) -> Time {
        self.inner.arm(now)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.inner.rma()
    }
}
