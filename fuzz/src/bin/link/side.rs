//! One end of the link: an engine, the memory that it exposes, and what it has started.

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{
    Bytes, Call, Device, Engine, Error, ExposedAtomics, ExposedRead, ExposedWrite, Method, Peer,
    PeerEvent, Pending, RemoteRead, RemoteWrite, Responder, Rpc, Segments, Sim, Transfer,
};
use petasos_fuzz::wiretap::{Tap, tapped};
use petasos_fuzz::{Input, Strict, assert_printable};

pub const CALL: Rpc<Bytes, Bytes> = Rpc::new("call");
/// Its handles bring grants, which the transfers of whoever holds the call then use.
const LEND: Rpc<(RemoteRead, RemoteWrite, Bytes), Bytes> = Rpc::new("lend");
pub const TIMEOUT: Duration = Duration::from_secs(1);
/// More than one one-sided operation, and than several frames.
const LEN: usize = 70_000;
/// The bytes at each end of writable memory that no handle covers.
const EDGE: usize = 16;
const UNTOUCHED: u8 = 0xaa;
/// A message this long is pulled, where the fabric allows.
const PARCEL: usize = 270_000;
static BYTES: [u8; PARCEL] = [1; PARCEL];

/// An operation, whatever it yields.
trait Started {
    fn end(self: Box<Self>);
}

impl<T, E: From<Error> + Display> Started for Pending<T, E> {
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

/// What its engine has handed it.
#[derive(Default)]
struct Inbox {
    calls: Vec<(Call, Responder<Bytes>)>,
    events: Vec<PeerEvent>,
}

pub struct Side {
    pub engine: Engine,
    pub tap: Arc<Mutex<Tap>>,
    inbox: Arc<Mutex<Inbox>>,
    exposed: Option<Exposed>,
    started: Vec<Box<dyn Started>>,
}

fn message(len: u16) -> Bytes {
    BYTES[..if len >= 0xc000 { PARCEL } else { len.into() }].into()
}

fn segments(len: usize) -> Segments<Vec<u8>> {
    Segments::new([len / 3, len - len / 3].map(|len| vec![UNTOUCHED; len]))
}

fn device(len: usize) -> Device<Strict> {
    Device::new(Strict::new(vec![UNTOUCHED; len]))
}

type Ranges = Vec<(Range<u64>, u64)>;

fn start<B: Send + 'static>(
    transfer: Transfer<B>,
    (method, checksum, ranges): (Option<Method>, bool, Option<Ranges>),
) -> Box<dyn Started> {
    let transfer = method.into_iter().fold(transfer.checksum(checksum), Transfer::method);
    Box::new(ranges.into_iter().fold(transfer, Transfer::ranges).start())
}

fn assert_edges(bytes: &[u8]) {
    assert!(bytes[..EDGE].iter().chain(&bytes[LEN - EDGE..]).all(|byte| *byte == UNTOUCHED));
}

impl Side {
    pub fn new(sim: &Sim, name: &str, secret: bool, parcels: bool) -> Self {
        let (engine, tap) = tapped(sim, |builder| {
            builder.listen(name).configure(|config| {
                // Any short file will do.
                let file = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
                config.secret_file = secret.then(|| file.into());
                // Low enough for a short input to meet each.
                let limits = &mut config.limits;
                [limits.timeout, limits.peer_timeout, limits.connect_timeout] = [TIMEOUT; 3];
                (limits.max_message_size, limits.max_buffered) =
                    if parcels { (300_000, 700_000) } else { (40_000, 80_000) };
                (limits.max_calls_per_peer, limits.max_calls, limits.bulk_window) = (4, 2, 50_000);
            })
        });
        let inbox = Arc::<Mutex<Inbox>>::default();
        let (calls, events) = (inbox.clone(), inbox.clone());
        let keep = move |call, _, responder| calls.lock().unwrap().calls.push((call, responder));
        engine.register_deferred(CALL, keep).unwrap();
        let calls = inbox.clone();
        let keep = move |call, _, responder| calls.lock().unwrap().calls.push((call, responder));
        engine.register_deferred(LEND, keep).unwrap();
        engine.on_peer_event(move |event| events.lock().unwrap().events.push(event)).unwrap();
        Self { engine, tap, inbox, exposed: None, started: Vec::new() }
    }

    fn exposed(&mut self) -> Option<&Exposed> {
        let it = &self.engine;
        let expose = || {
            Some(Exposed {
                heap: (it.expose_read(&BYTES[..LEN]).ok()?, it.expose_write(segments(LEN)).ok()?),
                device: (it.expose_read(device(LEN)).ok()?, it.expose_write(device(LEN)).ok()?),
                words: it.expose_atomics([0; 2]).ok()?,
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
    pub fn peer(&self, other: &Self) -> Option<Peer> {
        match self.inbox.lock().unwrap().events.last() {
            Some(PeerEvent::Connected { peer, info, .. }) if info.addr() == other.engine.addr() => {
                Some(peer.clone())
            }
            _ => self.engine.peer(other.engine.addr()).ok(),
        }
    }

    pub fn call(&mut self, other: &Self, input: &mut Input<'_>) {
        let (Some(peer), message) = (self.peer(other), message(input.short())) else { return };
        self.started.push(match input.pick(&[false, true]) {
            true => Box::new(peer.notify(CALL, &message).start()),
            false => Box::new(peer.call(CALL, &message).start()),
        });
    }

    /// Makes a call with handles to its heap.
    pub fn lend(&mut self, other: &Self, input: &mut Input<'_>) {
        let (Some(peer), Some(Exposed { heap, .. })) = (self.peer(other), self.exposed()) else {
            return;
        };
        let into = heap.1.handle().slice(EDGE as u64..(LEN - EDGE) as u64).unwrap();
        let args = (heap.0.handle(), into, message(input.short()));
        self.started.push(match input.pick(&[false, true]) {
            true => Box::new(peer.notify(LEND, &args).start()),
            false => Box::new(peer.call(LEND, &args).start()),
        });
    }

    /// Has the newest call that it holds call its caller back, one level deeper.
    pub fn nest(&mut self, input: &mut Input<'_>) {
        let newest = self.inbox.lock().unwrap().calls.last().map(|(call, _)| call.clone());
        if let Some(call) = newest {
            let nested = call.adopt(call.peer().call(CALL, &message(input.short())));
            self.started.push(Box::new(nested.timeout(TIMEOUT).start()));
        }
    }

    /// Answers the newest call that it holds. Returns whether there was one.
    pub fn answer(&self, len: u16) -> bool {
        let newest = self.inbox.lock().unwrap().calls.pop();
        newest.map(|(_, responder)| responder.send(Ok(message(len)))).is_some()
    }

    pub fn atomic(&mut self, other: &mut Self, index: u8) {
        let Some(words) = other.exposed().map(|it| it.words.handle()) else { return };
        let Some(peer) = self.peer(other) else { return };
        let add = peer.word(&words, index.into()).fetch_add(1);
        self.started.push(Box::new(add.start()));
    }

    pub fn transfer(&mut self, other: &mut Self, input: &mut Input<'_>) {
        let (Some(peer), choices) = (self.peer(other), input.byte()) else { return };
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
        // Every other run of this many bytes, which may go as a list.
        let step = input.pick(&[0, 0, 60, 700, 9000]);
        let starts = (0..len as u64).step_by(2 * step.max(1));
        let runs = starts.map(|at| (at..(at + step as u64).min(len as u64), at));
        let how = (method, checksum, (step > 0).then(|| runs.collect()));
        self.started.push(match (push, local_device) {
            (false, false) => start(peer.pull(&from, segments(len)), how),
            (false, true) => start(peer.pull(&from, device(len)), how),
            (true, false) => start(peer.push(&BYTES[..len], &into), how),
            (true, true) => start(peer.push(device(len), &into), how),
        });
    }

    pub fn cancel(&mut self, which: u8) {
        if !self.started.is_empty() {
            self.started.remove(usize::from(which) % self.started.len());
        }
    }

    pub fn sleep(&self, duration: Duration) {
        self.engine.sleep(duration).timeout(2 * duration).wait().unwrap();
    }

    /// Checks that everything it started has ended.
    pub fn end_operations(&mut self) {
        self.started.drain(..).for_each(Started::end);
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.engine.shutdown(Duration::ZERO);
        self.engine.closed().wait().unwrap();
        let inbox = std::mem::take(&mut *self.inbox.lock().unwrap());
        for event in inbox.events {
            if let PeerEvent::Disconnected { cause, .. } = event {
                assert_printable(cause);
            }
        }
    }
}
