//! One end of the link: an engine, the memory that it exposes, and what it has started.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{
    BulkConfig, Device, ExposedAtomics, ExposedRead, ExposedWrite, Limits, Method, Pending,
    Segments, SimFabric, Transfer,
};
use petasos_bulk::{Bulk, Route};
use petasos_fuzz::{Inbox, Input, Strict, assert_printable, raw_engine};
use petasos_na::engine::{Finish, Node, PeerChange, Reply, Target, Work, World};
use petasos_na::provider::Role;
use petasos_providers::sim::{Network, NodeId};

use crate::wiretap::{Tap, Tapped};

pub const TIMEOUT: Duration = Duration::from_secs(1);
/// More than one one-sided operation, and than several frames.
const LEN: usize = 70_000;
/// The bytes at each end of writable memory that no handle covers.
const EDGE: usize = 16;
const UNTOUCHED: u8 = 0xaa;
static BYTES: [u8; LEN] = [1; LEN];

/// An operation, whatever it yields.
trait Started {
    fn end(self: Box<Self>);
}

impl<T> Started for Pending<T> {
    fn end(self: Box<Self>) {
        assert!(self.is_finished(), "an operation has outlived its deadline");
        let _ = self.wait().map_err(assert_printable);
    }
}

struct Exposed {
    heap: (ExposedRead<&'static [u8]>, ExposedWrite<Segments<Vec<u8>>>),
    device: (ExposedRead<Device<Strict>>, ExposedWrite<Device<Strict>>),
    words: ExposedAtomics<u64>,
}

pub struct Side {
    pub id: NodeId,
    pub node: Arc<Node>,
    pub tap: Arc<Mutex<Tap>>,
    bulk: Arc<Bulk>,
    inbox: Arc<Inbox>,
    exposed: Option<Exposed>,
    started: Vec<Box<dyn Started>>,
}

fn segments(len: usize) -> Segments<Vec<u8>> {
    Segments::new([len / 3, len - len / 3].map(|len| vec![UNTOUCHED; len]))
}

fn device(len: usize) -> Device<Strict> {
    Device::new(Strict::new(vec![UNTOUCHED; len]))
}

fn assert_edges(bytes: &[u8]) {
    assert!(bytes[..EDGE].iter().chain(&bytes[LEN - EDGE..]).all(|byte| *byte == UNTOUCHED));
}

impl Side {
    pub fn new(
        (world, network, fabric): (&Arc<World>, &Network, SimFabric),
        name: &str,
        secret: Option<Vec<u8>>,
    ) -> Self {
        // Low enough for a short input to meet each.
        let mut limits = Limits::default();
        (limits.timeout, limits.peer_timeout, limits.connect_timeout) = (TIMEOUT, TIMEOUT, TIMEOUT);
        (limits.max_message_size, limits.max_buffered) = (40_000, 80_000);
        (limits.max_calls_per_peer, limits.max_calls, limits.bulk_window) = (4, 2, 50_000);
        let (id, tap) = (network.new_node(), Arc::default());
        let transports = Tapped::new(network.transports(id, fabric), &tap);
        let (node, inbox) = raw_engine(transports, name, limits, secret, Some(world.clone()));
        let bulk = Bulk::new(node.clone(), BulkConfig::default());
        Self { id, node, tap, bulk, inbox, exposed: None, started: Vec::new() }
    }

    fn exposed(&mut self) -> Option<&Exposed> {
        let bulk = &self.bulk;
        let expose = || {
            Some(Exposed {
                heap: (bulk.expose_read(&BYTES[..]).ok()?, bulk.expose_write(segments(LEN)).ok()?),
                device: (bulk.expose_read(device(LEN)).ok()?, bulk.expose_write(device(LEN)).ok()?),
                words: bulk.expose_atomics([0; 2]).ok()?,
            })
        };
        self.exposed = self.exposed.take().or_else(expose);
        self.exposed.as_ref()
    }

    /// Takes its memory back, and checks that no peer wrote outside what it was given.
    pub fn reclaim(&mut self) {
        if let Some(Exposed { heap, device, .. }) = self.exposed.take() {
            let (heap, device) = (heap.1.reclaim().start(), device.1.reclaim().start());
            assert_edges(&heap.wait().unwrap().as_slice().concat());
            assert_edges(&device.wait().unwrap().get_ref().0.lock().unwrap());
        }
    }

    /// The newest link that is up, whichever side made it, or else a new one to `other`, unless the
    /// engine has closed.
    fn target(&self, other: &Self) -> Option<Target> {
        match self.inbox.changes.lock().unwrap().last() {
            Some(PeerChange { peer, error: None }) if peer.addr() == other.node.addr() => {
                Some(Target::link(peer))
            }
            _ => self.node.dial(other.node.addr(), Role::Connect).ok(),
        }
    }

    fn route(&self, other: &Self) -> Option<Route> {
        Some(Route::to_peer(self.bulk.clone(), self.target(other)?))
    }

    pub fn start_call(&self, other: &Self, len: u16, one_way: bool) -> Option<Pending<()>> {
        let (target, payload) = (self.target(other)?, BYTES[..len.into()].to_vec().into());
        Some(self.start(Work::Call { target, name: "call", one_way, payload }))
    }

    fn start(&self, work: Work) -> Pending<()> {
        self.node.clone().operation(work, Finish::Plain(|_| Ok(()))).start()
    }

    pub fn call(&mut self, other: &Self, input: &mut Input<'_>) {
        let call = self.start_call(other, input.short(), input.pick(&[false, true]));
        self.started.extend(call.map(|call| Box::new(call) as _));
    }

    /// Answers the newest call that it holds. Returns whether there was one.
    pub fn answer(&self, len: u16) -> bool {
        let Some(request) = self.inbox.requests.lock().unwrap().pop() else { return false };
        let reply = BYTES[..len.into()].to_vec().into();
        self.node.answer(Reply::new(request.call, Ok(reply)));
        true
    }

    pub fn atomic(&mut self, other: &mut Self, index: u8) {
        let Some(words) = other.exposed().map(|it| it.words.handle()) else { return };
        let Some(route) = self.route(other) else { return };
        let add = route.word(&words, index.into()).fetch_add(1);
        self.started.push(Box::new(add.start()));
    }

    pub fn transfer(&mut self, other: &mut Self, input: &mut Input<'_>) {
        let (Some(route), choices) = (self.route(other), input.byte()) else { return };
        let [push, local_device, remote_device, checksum] =
            [1, 2, 4, 8].map(|bit| choices & bit != 0);
        let len = (usize::from(input.short()) * 2).min(LEN - 2 * EDGE);
        let range = EDGE as u64..(EDGE + len) as u64;
        let Some(Exposed { heap, device: staged, .. }) = other.exposed() else { return };
        let (from, into) = match remote_device {
            true => (staged.0.handle(), staged.1.handle()),
            false => (heap.0.handle(), heap.1.handle()),
        };
        let (from, into) = (from.slice(range.clone()).unwrap(), into.slice(range).unwrap());
        let method = input.pick(&[None, Some(Method::Messages), Some(Method::Owner)]);
        fn start<B: Send + 'static>(it: Transfer<B>, method: Option<Method>) -> Box<dyn Started> {
            Box::new(method.into_iter().fold(it, Transfer::method).start())
        }
        self.started.push(match (push, local_device) {
            (false, false) => start(route.pull(&from, segments(len)).checksum(checksum), method),
            (false, true) => start(route.pull(&from, device(len)).checksum(checksum), method),
            (true, false) => start(route.push(&BYTES[..len], &into).checksum(checksum), method),
            (true, true) => start(route.push(device(len), &into).checksum(checksum), method),
        });
    }

    pub fn cancel(&mut self, which: u8) {
        if !self.started.is_empty() {
            self.started.remove(usize::from(which) % self.started.len());
        }
    }

    pub fn sleep(&self, duration: Duration) {
        self.start(Work::Sleep(duration)).wait().unwrap();
    }

    /// Checks that everything it started has ended.
    pub fn end_operations(&mut self) {
        self.started.drain(..).for_each(Started::end);
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.node.shut_down(Duration::ZERO);
        self.start(Work::UntilClosed).wait().unwrap();
    }
}
