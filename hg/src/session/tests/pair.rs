//! Two sessions, each driven as a reactor would drive it.

use std::collections::VecDeque;

use petasos_bulk::protocol::{Path, Resources};
use petasos_bulk::{LinkId, OperationId};
use petasos_na::frame::{Head, take};
use petasos_na::provider::{ConnId, Full, MIN_FRAME, Rma};
use petasos_na::table::Table;
use petasos_na::{ErrorKind, Payload, Result};

use crate::limits::Limits;
use crate::session::frames::{HELLO, REQUEST};
use crate::session::{
    Arrival, Context, Event, Handshake, Identity, Inbound, Outbound, Session, Wire,
};

/// A message of three frames, which counts against a link's bytes.
pub const LONG: usize = 10_000;

/// Two calls at once, and two long messages but not three.
pub fn limits() -> Limits {
    Limits { max_calls_per_peer: 2, max_message_size: 2 * LONG as u64, ..Limits::default() }
}

pub fn message(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub struct Queue {
    pub frames: VecDeque<Vec<u8>>,
    /// How many more frames it takes.
    pub room: usize,
    /// The heads of all that it has taken.
    pub log: Vec<Head>,
}

impl Wire for Queue {
    fn send(&mut self, head: &[u8], body: &[u8]) -> Result<(), Full> {
        assert!(head.len() + body.len() <= MIN_FRAME);
        self.room = self.room.checked_sub(1).ok_or(Full)?;
        self.log.push(take(&mut &head[..]).unwrap());
        Ok(self.frames.push_back([head, body].concat()))
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }
}

/// How far one of our calls has got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Queued,
    Sent(u16),
    Left,
    Replied(Vec<u8>),
    Failed(ErrorKind, bool),
    Aborted,
}

pub struct End {
    pub session: Session,
    pub cx: Context,
    pub wire: Queue,
    /// Whether its peer is to be taken for its own engine.
    pub own: bool,
    /// The peer's calls that it has yet to answer.
    pub requests: VecDeque<Inbound>,
    /// The length of the last one.
    pub received: usize,
    /// The serial numbers of those that were cancelled.
    pub cancelled: Vec<u64>,
    /// Why the peer dropped its one-way calls.
    pub dropped: Vec<ErrorKind>,
    calls: Table<OperationId, State>,
}

impl End {
    pub fn new(limits: Limits) -> Self {
        // SAFETY: there is no provider.
        #[expect(unsafe_code)]
        let bulk = unsafe { Resources::new(limits.bulk_window, limits.max_quarantine) };
        let (requests, cancelled, dropped, calls, own) = Default::default();
        let wire = Queue { frames: VecDeque::new(), room: usize::MAX, log: Vec::new() };
        let (session, cx) = (Session::new(0), Context::new(limits, bulk));
        Self { session, cx, wire, own, requests, received: 0, cancelled, dropped, calls }
    }

    /// Says that its connection is up.
    pub fn greet(&mut self, dialer: bool, secret: Option<&[u8]>) {
        let identity = Identity::new(dialer.into(), secret);
        let handshake = Handshake::new(&identity, &self.cx.limits, dialer, [dialer.into(); 16]);
        self.session.greet(Some(handshake), MIN_FRAME);
        self.send();
    }

    fn start(&mut self, len: usize, depth: u8, one_way: bool) -> OperationId {
        let id = self.calls.insert(State::Queued);
        let call = Outbound { id, deadline: None, one_way, enveloped: false, depth };
        if self.session.can_call_at_once(len, false) {
            let slot = self.session.call_at_once(&call, &message(len), &mut self.wire, &self.cx);
            self.update(id, if one_way { State::Left } else { State::Sent(slot) });
        } else {
            self.session.call(call, message(len).into(), Default::default());
        }
        id
    }

    pub fn call(&mut self, len: usize) -> OperationId {
        self.start(len, 0, false)
    }

    pub fn nested(&mut self, len: usize, depth: u8) -> OperationId {
        self.start(len, depth, false)
    }

    pub fn notify(&mut self, len: usize) -> OperationId {
        self.start(len, 0, true)
    }

    /// Gives a call up, and returns whether it may have run.
    pub fn abort(&mut self, id: OperationId) -> bool {
        let slot = if let State::Sent(slot) = self.state(id) { Some(slot) } else { None };
        self.update(id, State::Aborted);
        self.session.abort_call(id, slot)
    }

    pub fn state(&self, id: OperationId) -> State {
        self.calls.get(id).unwrap().clone()
    }

    /// As in a reactor, a call that has ended stays as it ended.
    fn update(&mut self, id: OperationId, new: State) {
        match self.calls.get_mut(id).unwrap() {
            state @ (State::Queued | State::Sent(_)) => *state = new,
            state => assert!(matches!(state, State::Left | State::Aborted), "it ended twice"),
        }
    }

    /// Answers the peer's call at `index` with `len` bytes.
    pub fn answer(&mut self, index: usize, len: usize) {
        let Inbound { slot, serial, charge, .. } = self.requests.remove(index).unwrap();
        self.cx.buffered -= u64::from(charge);
        let mut payload = Payload::from(message(len));
        self.session.reply((slot, serial), &mut payload, &mut self.wire, &mut self.cx);
    }

    pub fn settle(&mut self) {
        while let Some(event) = self.cx.events.pop_front() {
            match event {
                Event::Sent(id, slot) => self.update(id, State::Sent(slot)),
                Event::Left(id) => self.update(id, State::Left),
                Event::Replied(id, bytes) => self.update(id, State::Replied(bytes.to_vec())),
                Event::Failed(id, error, ran) => self.update(id, State::Failed(error.kind(), ran)),
                Event::Dropped(error) => self.dropped.push(error.kind()),
                Event::Cancelled(_, serial) => self.cancelled.push(serial),
                Event::Arrived(..) => unreachable!("only Mercury's sessions say that"),
            }
        }
    }

    pub fn send(&mut self) {
        while self.session.send(&mut self.wire, &mut self.cx).unwrap().unfinished {}
        self.settle();
    }

    /// Lets its wire take that many more frames, and sends them.
    pub fn open_wire(&mut self, room: usize) {
        self.wire.room = room;
        self.session.on_writable();
        self.send();
    }

    pub fn receive(&mut self, frame: &[u8]) -> Result<(), ErrorKind> {
        if let Some((id, bytes)) = self.session.short_reply(frame) {
            return Ok(self.update(id, State::Replied(bytes.to_vec())));
        }
        let arrival = match self.session.short_request(frame, &mut self.cx) {
            Some((call, bytes)) => Some(Arrival::Request(call, Payload::from_slice(bytes))),
            None => self.session.handle_frame(frame, &mut self.cx).map_err(|error| error.kind())?,
        };
        match arrival {
            Some(Arrival::Request(call, bytes)) => {
                assert!(bytes[..] == message(bytes.len()));
                self.received = bytes.len();
                self.requests.push_back(call);
            }
            Some(Arrival::Greeting(greeting)) => {
                let (link, conn) = (Table::<LinkId, ()>::default().insert(()), ConnId(0));
                let path = Path {
                    link,
                    endpoint: 0,
                    conn,
                    direct: None,
                    incarnation: 0,
                    lists: false,
                    mercury: false,
                };
                self.session.establish(&greeting, self.own, path);
            }
            None => {}
        }
        Ok(self.settle())
    }

    /// Returns whether it needs another tick.
    pub fn tick(&mut self) -> Result<bool, ErrorKind> {
        self.session.tick(false, &mut self.cx).map_err(|error| error.kind())
    }

    /// The kinds of frame that it has sent since this was last asked.
    pub fn kinds(&mut self) -> Vec<u8> {
        self.wire.log.drain(..).map(|head| head.kind).collect()
    }

    pub fn depths(&self) -> Vec<u8> {
        self.requests.iter().map(|call| call.depth).collect()
    }
}

pub struct Pair {
    pub client: End,
    pub server: End,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    /// A pair that is changed before it connects.
    pub fn with(change: impl FnOnce(&mut Self)) -> Self {
        let mut pair = Self::connected(change, None);
        pair.run();
        assert_eq!([pair.client.kinds()[0], pair.server.kinds()[0]], [HELLO; 2]);
        pair
    }

    /// A pair whose hellos end as those of release 0.1 do, with no features.
    pub fn without_features() -> Self {
        let mut pair = Self::connected(|_| {}, None);
        for end in [&mut pair.client, &mut pair.server] {
            let hello = &mut end.wire.frames[0];
            hello.truncate(hello.len() - 8);
            end.wire.log.clear();
        }
        pair.run();
        pair
    }

    /// A pair whose hellos are on their way.
    pub fn connected(change: impl FnOnce(&mut Self), secret: Option<&[u8]>) -> Self {
        let mut pair = Self { client: End::new(limits()), server: End::new(limits()) };
        change(&mut pair);
        pair.client.greet(true, secret);
        pair.server.greet(false, secret);
        pair
    }

    /// Sends and delivers frames until there are none. Neither side may break the protocol.
    pub fn run(&mut self) {
        let turn = |from: &mut End, to: &mut End| {
            from.send();
            from.wire.frames.drain(..).map(|frame| to.receive(&frame).unwrap()).count()
        };
        while turn(&mut self.client, &mut self.server) + turn(&mut self.server, &mut self.client)
            > 0
        {}
    }

    /// Answers everything with one byte, and checks that nothing is then held.
    pub fn finish(&mut self) {
        [&mut self.client, &mut self.server].into_iter().for_each(|end| end.open_wire(usize::MAX));
        self.run();
        while !self.server.requests.is_empty() {
            self.server.answer(0, 1);
            self.run();
        }
        for End { session, cx, calls, .. } in [&self.client, &self.server] {
            assert!(!session.is_busy() && !session.has_unsent() && cx.buffered == 0);
            assert!(calls.iter().all(|(_, it)| !matches!(it, State::Queued | State::Sent(_))));
        }
    }
}

pub fn frame(kind: u8, slot: u16, len: usize, body: &[u8]) -> Vec<u8> {
    Head::new(kind, 0, slot, len as u32).with(&[body]).to_vec()
}

/// The first frame of a request of `len` bytes, with `part` of them and all the time in the world.
pub fn request(depth: u8, slot: u16, len: usize, part: usize) -> Vec<u8> {
    Head::new(REQUEST, depth << 1, slot, len as u32).with(&[&[255; 8], &message(part)]).to_vec()
}
