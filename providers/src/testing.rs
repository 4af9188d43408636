//! Driving providers as an engine would, for their tests.

use std::collections::HashMap;
use std::time::Duration;

use petasos_na::provider::*;
use petasos_na::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// What a provider has reported. It gives a place to each frame that begins with an odd byte.
#[derive(Default)]
pub struct Log {
    pub frames: Vec<Vec<u8>>,
    pub ups: Vec<(ConnId, usize)>,
    pub downs: Vec<(ConnId, Error)>,
    pub completed: HashMap<u64, Result<()>>,
    placing: HashMap<ConnId, Vec<u8>>,
    pub writable: usize,
}

impl Sink for Log {
    fn up(&mut self, conn: ConnId, info: ConnInfo) {
        self.ups.push((conn, info.max_frame));
    }

    fn down(&mut self, conn: ConnId, error: Error) {
        self.downs.push((conn, error));
    }

    fn writable(&mut self, _: ConnId) {
        self.writable += 1;
    }

    fn frame(&mut self, _: ConnId, frame: &[u8]) {
        self.frames.push(frame.to_vec());
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        (head[0] % 2 == 1)
            .then(|| &mut self.placing.entry(conn).or_insert_with(|| vec![0; len])[..])
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], _: usize) {
        self.frames.push([&head[..], &self.placing.remove(&conn).unwrap()].concat());
    }

    fn completed(&mut self, op: OpId, result: Result<()>) {
        assert!(self.completed.insert(op.as_private().unwrap(), result).is_none());
    }
}

pub struct Side {
    pub provider: Box<dyn Provider>,
    pub log: Log,
    started: u64,
}

impl Side {
    pub fn new(provider: Box<dyn Provider>) -> Self {
        Self { provider, log: Log::default(), started: 0 }
    }

    pub fn poll(&mut self, now: Time) {
        self.provider.poll(now, &mut self.log);
    }

    /// Its latest connection.
    pub fn conn(&self) -> ConnId {
        self.log.ups.last().unwrap().0
    }

    pub fn send(&mut self, frame: &[u8]) -> Result<(), Full> {
        let (head, body) = frame.split_at(frame.len().div_ceil(3));
        let sent = self.provider.send(self.conn(), head, body);
        self.provider.flush(Time::now());
        sent
    }

    pub fn direct(&mut self) -> Option<Direct> {
        self.provider.rma().map(|rma| rma.direct())
    }

    pub fn register(&mut self, memory: &mut [u8], access: Access) -> Registration {
        // SAFETY: each test declares its memory before its sides, so it outlives them.
        unsafe { self.provider.rma().unwrap().register(Span::of_mut(memory), access) }.unwrap()
    }

    pub fn lend(&mut self, memory: &mut [u8], access: Access) -> (Registration, Grant) {
        let (conn, registration) = (self.conn(), self.register(memory, access));
        let rma = self.provider.rma().unwrap();
        // SAFETY: as in `register`.
        let grant = unsafe { rma.lend(conn, registration, Span::of_mut(memory), None) };
        (registration, grant.unwrap())
    }

    pub fn start(&mut self, direction: Direction, memory: &mut [u8], grant: Grant) -> u64 {
        let (conn, registration) = (self.conn(), self.register(memory, Access::LocalWrite));
        let (rma, op) = (self.provider.rma().unwrap(), self.started);
        self.started += 1;
        let (local, id) = (Span::of_mut(memory), OpId::private(op));
        // SAFETY: as in `register`.
        unsafe { rma.start(conn, direction, registration, local, Landing::Exposed, grant, id) };
        op
    }
}

/// Drives `sides`, sleeping on their descriptors, until `done`.
pub fn run(sides: &mut [Side], mut done: impl FnMut(&mut [Side]) -> bool) {
    let limit = Time::now() + PATIENCE;
    while !done(sides) {
        let now = Time::now();
        let wake = sides.iter_mut().fold(limit, |wake, side| wake.min(side.provider.arm(now)));
        let descriptors = sides.iter().filter_map(|side| side.provider.descriptor());
        let mut set: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut set, Some(&(wake - now).try_into().unwrap()));
        let downs: Vec<_> = sides.iter().map(|side| &side.log.downs).collect();
        assert!(Time::now() < limit, "it never happened; reported down: {downs:?}");
        for side in &mut *sides {
            side.poll(Time::now());
        }
    }
}

pub fn all_up(sides: &mut [Side]) -> bool {
    sides.iter().all(|side| !side.log.ups.is_empty())
}

/// Polls `sides` at the times that `clock` gives until `done`, and never arms them.
pub fn spin(sides: &mut [Side], clock: fn() -> Time, mut done: impl FnMut(&mut [Side]) -> bool) {
    let limit = Time::now() + PATIENCE;
    while !done(sides) {
        assert!(Time::now() < limit, "it never happened");
        sides.iter_mut().for_each(|side| side.poll(clock()));
    }
}

/// A client, the server that it is connected to, and that one's address.
pub fn pair(open: fn() -> Side, at: &Endpoint) -> ([Side; 2], Endpoint) {
    let mut sides = [open(), open()];
    let address = sides[1].provider.listen(at).unwrap();
    sides[0].provider.connect(&address, Time::now()).unwrap();
    run(&mut sides, all_up);
    (sides, address)
}
