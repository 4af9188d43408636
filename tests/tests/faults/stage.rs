//! Servers and clients for one transport.

use std::process::Command;
use std::thread;
use std::time::Duration;

use petasos::{Config, Engine, Peer, Result};
use petasos_tests::process::Child;
use petasos_tests::process::orders::{Order, Setup, Status};
use petasos_tests::rig::{PATIENCE, cores, with_watchdog};

pub const CHILD: &str = env!("CARGO_BIN_EXE_child");
/// Names one more address to listen at, such as `verbs+rc://192.0.2.1`.
pub const OTHER: &str = "PETASOS_TEST_LISTEN";
pub const NOBODY: u32 = 65_534;

#[derive(Clone, Debug)]
pub struct Stage {
    pub listen: String,
    pub config: Config,
}

impl Stage {
    pub fn new(listen: impl Into<String>) -> Self {
        let mut config = Config::default();
        config.cores = cores();
        config.limits.timeout = PATIENCE;
        config.limits.connect_timeout = PATIENCE / 4;
        config.limits.peer_timeout = PATIENCE;
        Self { listen: listen.into(), config }
    }

    /// Runs `case` under the watchdog.
    pub fn run(self, case: impl FnOnce(Self)) {
        with_watchdog(|| case(self));
    }

    pub fn scheme(&self) -> &str {
        self.listen.split(':').next().unwrap()
    }

    /// Has its engines give up on a silent peer soon. Some transports have no other sign of death.
    pub fn impatient(mut self) -> Self {
        let emulated = self.scheme().starts_with("verbs");
        self.config.limits.peer_timeout = Duration::from_secs(if emulated { 15 } else { 3 });
        self
    }

    /// How many bytes libfabric's queue of receive buffers may grow by, if that is in use.
    pub fn receive_queue(&self) -> u64 {
        if self.listen.contains("ofi+tcp") { 256 * (264 << 10) } else { 0 }
    }

    /// Checks that a process holds no more than it did, but for spare buffers and grown tables.
    #[track_caller]
    pub fn assert_no_leak(&self, before: &Status, after: &Status) {
        let bytes = before.heap + (16 << 20) + self.receive_queue();
        assert!(after.heap < bytes && after.blocks < before.blocks + 3000, "{before:?} {after:?}");
    }

    pub fn client_setup(&self) -> Setup {
        Setup { config: self.config.clone(), ..Setup::default() }
    }

    pub fn server_setup(&self) -> Setup {
        Setup { listen: Some(self.listen.clone()), ..self.client_setup() }
    }

    pub fn server(&self) -> Child {
        start(&self.server_setup())
    }

    /// A server at the address that `old` had.
    pub fn restart(&self, old: &Child) -> Child {
        start(&Setup { listen: Some(old.addr.to_string()), ..self.client_setup() })
    }

    /// A client in this process, which only its waits drive.
    pub fn client_of(&self, server: &Child) -> (Engine, Peer) {
        let client =
            Engine::builder().config(self.config.clone()).background(false).build().unwrap();
        let peer = client.peer(&server.addr).unwrap();
        (client, peer)
    }

    /// A client in a process of its own, which keeps `server` busy.
    pub fn busy_client_of(&self, server: &Child, seed: u64) -> Child {
        let mut client = start(&self.client_setup());
        must(&mut client, Order::Load(vec![server.addr.to_string()], seed, Duration::ZERO));
        client
    }
}

pub fn start(setup: &Setup) -> Child {
    Child::start(Command::new(CHILD), setup)
}

/// Gives an order that must succeed.
#[track_caller]
pub fn must(child: &mut Child, order: Order) {
    child.ask::<Result<()>>(order).unwrap();
}

/// Waits for something that needs no engine of this process. The watchdog bounds the wait.
pub fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
