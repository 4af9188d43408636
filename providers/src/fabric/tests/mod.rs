//! The providers by themselves, driven as an engine would drive them.
//!
//! Those on verbs run where Soft-RoCE is, which `scripts/test-fabrics` arranges.

mod software;
mod verbs;

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use petasos_na::provider::*;
use rustix::event::{PollFd, PollFlags, poll};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// Says what a test could not do. In CI nothing may be left out.
pub(super) fn left_out(what: &str) {
    use std::io::Write as _;
    assert!(std::env::var_os("CI").is_none(), "CI must not leave out {what}");
    // The harness hides what `eprintln!` prints in a test that passes.
    let _ = writeln!(std::io::stderr(), "left out: {what}");
}

pub(super) fn has_library() -> bool {
    Library::get().inspect_err(|error| left_out(&format!("a test of libfabric ({error})"))).is_ok()
}

/// Runs the calling test again in a process of its own, with `variables`. True only there.
pub(super) fn alone(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "PETASOS_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1");
    let output = child.envs(variables.iter().copied()).output().unwrap();
    let [said, complained] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{complained}");
    false
}

/// What a provider has reported. It gives a place to each frame that begins with an odd byte.
#[derive(Default)]
pub(super) struct Log {
    pub frames: Vec<Vec<u8>>,
    ups: Vec<(ConnId, usize)>,
    downs: Vec<(ConnId, Error)>,
    completed: HashMap<u64, Result<()>>,
    placing: HashMap<ConnId, Vec<u8>>,
    writable: usize,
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

pub(super) struct Side {
    provider: Box<dyn Provider>,
    log: Log,
}

impl Side {
    fn open(at: &Endpoint, role: Role) -> Result<(Self, Endpoint)> {
        let route = resolve(at, role, &FabricConfig::default())?.remove(0);
        let provider = open(&route, &FabricConfig::default(), false, u64::MAX)?;
        Ok((Self { provider, log: Log::default() }, route.endpoint))
    }

    pub fn server(at: &str) -> (Self, Endpoint) {
        let (mut side, at) = Self::open(&endpoint(at), Role::Listen).unwrap();
        let address = side.provider.listen(&at).unwrap();
        (side, address)
    }

    fn client(to: &Endpoint) -> Self {
        let (mut side, to) = Self::open(to, Role::Connect).unwrap();
        side.provider.connect(&to, Time::now()).unwrap();
        side
    }

    /// Its latest connection.
    fn conn(&self) -> ConnId {
        self.log.ups.last().unwrap().0
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), Full> {
        let (head, body) = frame.split_at(frame.len().div_ceil(3));
        let sent = self.provider.send(self.conn(), head, body);
        self.provider.flush(Time::now());
        sent
    }

    fn register(&mut self, memory: &mut [u8], access: Access) -> Registration {
        // SAFETY: each test declares its memory before its sides, so it outlives them.
        unsafe { self.provider.rma().unwrap().register(Span::of_mut(memory), access) }.unwrap()
    }

    fn lend(&mut self, memory: &mut [u8], access: Access) -> (Registration, Grant) {
        let (conn, registration) = (self.conn(), self.register(memory, access));
        let grant = self.provider.rma().unwrap().lend(conn, registration, Span::of(memory), None);
        (registration, grant.unwrap())
    }

    fn start(&mut self, direction: Direction, memory: &mut [u8], grant: Grant) -> u64 {
        let (conn, registration) = (self.conn(), self.register(memory, Access::LocalWrite));
        let (rma, op) = (self.provider.rma().unwrap(), self.log.completed.len() as u64);
        // SAFETY: as in `register`.
        unsafe {
            rma.start(conn, direction, registration, Span::of_mut(memory), grant, OpId::private(op))
        };
        op
    }
}

fn endpoint(text: &str) -> Endpoint {
    endpoints(&text.parse().unwrap())[0].clone()
}

/// Drives `sides`, sleeping on their descriptors, until `done`.
fn run(sides: &mut [Side], mut done: impl FnMut(&mut [Side]) -> bool) {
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
            side.provider.poll(Time::now(), &mut side.log);
        }
    }
}

fn all_up(sides: &mut [Side]) -> bool {
    sides.iter().all(|side| !side.log.ups.is_empty())
}

/// A client and a server.
fn connected(at: &str) -> ([Side; 2], Endpoint) {
    let (server, address) = Side::server(at);
    let mut sides = [Side::client(&address), server];
    run(&mut sides, all_up);
    (sides, address)
}

fn transfer(
    sides: &mut [Side],
    direction: Direction,
    memory: &mut [u8],
    grant: Grant,
) -> Result<()> {
    let op = sides[0].start(direction, memory, grant);
    run(sides, |sides| sides[0].log.completed.contains_key(&op));
    sides[0].log.completed[&op].clone()
}

/// Sends frames of many sizes from the first side to the second, and closes at once after the last.
fn stream_and_close(sides: &mut [Side]) {
    let most = sides[0].log.ups.last().unwrap().1;
    let lens = (0..150).map(|n| 1 + n * n * n * 31 % most).chain([most; 12]).chain(1..200);
    let frames: Vec<Vec<u8>> = lens.map(|len| vec![len as u8; len]).collect();
    let mut unsent = frames.iter().peekable();
    run(sides, |sides| {
        while unsent.next_if(|frame| sides[0].send(frame).is_ok()).is_some() {}
        unsent.peek().is_none() && sides[0].provider.is_drained(sides[0].conn())
    });
    sides[0].provider.close(sides[0].conn());
    run(sides, |sides| !sides[1].log.downs.is_empty());
    assert!(sides[1].log.frames == frames);
    assert_eq!(sides[1].log.downs[0].1.kind(), ErrorKind::Disconnected);
}

/// The same over connected endpoints that each have their own receive queue.
fn stream_without_a_shared_queue(at: &str) {
    let route = resolve(&endpoint(at), Role::Listen, &FabricConfig::default()).unwrap().remove(0);
    let mut sides = [(); 2].map(|()| {
        let site = Site::of(&route).unwrap();
        let info = site.offer(&FabricConfig::default()).unwrap();
        let provider = connected::start(port::Port::open(site.scheme, info).unwrap()).unwrap();
        Side { provider: Box::new(provider), log: Log::default() }
    });
    let address = sides[1].provider.listen(&route.endpoint).unwrap();
    sides[0].provider.connect(&address, Time::now()).unwrap();
    run(&mut sides, all_up);
    stream_and_close(&mut sides);
}

/// More peers stall than there are shared buffers for, and a newcomer still gets its frames.
fn stalled_peers_starve_no_one(at: &str) {
    let (server, address) = Side::server(at);
    let mut sides = vec![server, Side::client(&address)];
    (1..12).for_each(|_| _ = sides[1].provider.connect(&address, Time::now()).unwrap());
    run(&mut sides, |sides| sides.iter().all(|side| side.log.ups.len() == 12));
    let _stalled = sides.pop();
    for (conn, most) in sides[0].log.ups.clone() {
        let frame = vec![0; most];
        // Until the network's own buffers are full, completions make room again.
        while sides[0].provider.send(conn, &frame, &[]).is_ok() {
            let Side { provider, log } = &mut sides[0];
            provider.poll(Time::now(), log);
            assert!(log.downs.is_empty(), "{:?}", log.downs);
        }
    }
    sides.push(Side::client(&address));
    run(&mut sides, |sides| all_up(sides) && sides[0].log.ups.len() == 13);
    stream_and_close(&mut sides);
}
