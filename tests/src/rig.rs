//! Engines for one transport and one way of making progress.

use std::ops::Deref;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use petasos::{Builder, Config, Counters, Engine, EngineHandle, Peer};
use rustix::event::{PollFd, PollFlags, poll};

/// Longer than any step takes on a busy machine or under emulation.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// How many cores an engine has unless its test says: `PETASOS_TEST_CORES`, or else 1.
pub fn cores() -> usize {
    std::env::var("PETASOS_TEST_CORES").map_or(1, |text| text.parse().unwrap())
}

/// How a rig's engines make progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// By default: whoever waits, or else the background thread.
    Background,
    /// The same, without ever sleeping.
    Spin,
    /// With no background thread: a server's thread calls `progress`, and a client only waits.
    Manual,
    /// The same, with the server's thread in an event loop on the engine's descriptor.
    Descriptor,
    /// On a virtual clock, where any wait runs every engine and no other thread may bring work.
    Virtual,
}

/// What the conformance suite runs on.
pub struct Rig {
    listen: String,
    /// How its engines make progress.
    pub mode: Mode,
    /// Whether the transport gives each server a new address, whatever was asked for.
    pub picks_its_address: bool,
    builder: Box<dyn Fn() -> Builder + Sync>,
}

/// An engine that makes progress by itself.
#[derive(Debug)]
pub struct Server {
    engine: Option<Engine>,
    driver: Option<JoinHandle<()>>,
}

/// A server, a client, and the server as the client's peer.
#[derive(Debug)]
pub struct Pair {
    /// The server as the client sees it.
    pub peer: Peer,
    /// An engine that does not listen.
    pub client: Engine,
    /// An engine that does.
    pub server: Server,
}

impl Rig {
    /// A rig whose servers listen at `listen`.
    pub fn new(listen: impl Into<String>, mode: Mode) -> Self {
        Self {
            listen: listen.into(),
            mode,
            picks_its_address: false,
            builder: Box::new(|| Engine::builder().cores(cores())),
        }
    }

    /// Starts each engine from `builder`.
    #[must_use]
    pub fn with_builder(self, builder: impl Fn() -> Builder + Sync + 'static) -> Self {
        Self { builder: Box::new(builder), ..self }
    }

    /// A builder in this rig's mode.
    pub fn builder(&self) -> Builder {
        let builder = (self.builder)().configure(|config| {
            config.spin = self.mode == Mode::Spin;
            config.limits.timeout = PATIENCE;
            config.limits.connect_timeout = PATIENCE / 4;
        });
        builder.background(matches!(self.mode, Mode::Background | Mode::Spin))
    }

    /// The same, listening.
    pub fn listening(&self) -> Builder {
        self.builder().listen(&self.listen)
    }

    /// A client.
    pub fn client(&self) -> Engine {
        self.builder().build().unwrap()
    }

    /// A server with these settings.
    pub fn server(&self, configure: impl FnOnce(&mut Config)) -> Server {
        self.drive(self.listening().configure(configure))
    }

    /// Builds an engine, and has it make progress in this rig's way.
    pub fn drive(&self, builder: Builder) -> Server {
        let engine = builder.build().unwrap();
        let handle = engine.handle();
        let driver = match self.mode {
            Mode::Manual => Some(thread::spawn(move || while handle.progress(PATIENCE).is_ok() {})),
            Mode::Descriptor => Some(thread::spawn(move || run_event_loop(&handle))),
            _ => None,
        };
        Server { engine: Some(engine), driver }
    }

    /// A pair with the default settings.
    pub fn pair(&self) -> Pair {
        self.pair_with(|_| {})
    }

    /// A pair whose server has these settings.
    pub fn pair_with(&self, configure: impl FnOnce(&mut Config)) -> Pair {
        let (server, client) = (self.server(configure), self.client());
        Pair { peer: client.peer(server.addr()).unwrap(), client, server }
    }
}

impl std::fmt::Debug for Rig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {:?}", self.listen, self.mode)
    }
}

fn run_event_loop(engine: &EngineHandle) {
    let Ok(descriptor) = engine.descriptor() else { return };
    while engine.progress(Duration::ZERO).is_ok() {
        let _ = poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None);
    }
}

impl Deref for Server {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.engine = None;
        self.driver.take().into_iter().for_each(|driver| driver.join().unwrap());
    }
}

impl Pair {
    /// Drives the client until `condition` holds.
    pub fn until(&self, condition: impl FnMut() -> bool) {
        until(&self.client, condition);
    }

    /// Waits until neither side holds anything.
    pub fn assert_idle(&self) {
        self.until(|| is_idle(&self.server) && is_idle(&self.client));
    }
}

/// Drives `engine` until `condition` holds. The watchdog fails a test whose condition never does.
pub fn until(engine: &EngineHandle, mut condition: impl FnMut() -> bool) {
    while !condition() {
        engine.sleep(Duration::from_millis(1)).wait().unwrap();
    }
}

/// Whether every table of `engine` is empty, but for its links.
pub fn is_idle(engine: &EngineHandle) -> bool {
    let Counters { pending, serving, regions, pieces, buffered_bytes, quarantined_bytes, .. } =
        engine.stats().counters;
    [pending, serving, regions, pieces, buffered_bytes, quarantined_bytes] == [0; 6]
}

/// Runs the calling test again in a process of its own, and `test` there.
pub fn alone(test: impl FnOnce()) {
    alone_with(&[], test);
}

/// The same, with these variables in that process's environment.
pub fn alone_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    const MARK: &str = "PETASOS_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return with_watchdog(test);
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
    let output = child.env(MARK, "1").envs(variables.iter().copied()).output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        output.status.success() && said.contains("1 passed"),
        "{}{said}{complained}",
        output.status
    );
}

/// Runs a test, and ends the process with the test's name if it hangs.
pub fn with_watchdog<R>(test: impl FnOnce() -> R) -> R {
    let (_alive, ended) = mpsc::channel::<()>();
    let name = thread::current().name().unwrap_or("a test").to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE + PATIENCE / 4) == Err(mpsc::RecvTimeoutError::Timeout) {
            // The test harness would swallow `eprintln`.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{name} hangs\n").as_bytes(),
            );
            std::process::abort();
        }
    });
    test()
}
