//! A soak: servers and clients are killed, stopped and restarted under verified load.

use std::thread;
use std::time::{Duration, Instant};

use petasos::Result;
use petasos_tests::data::Random;
use petasos_tests::process::Child;
use petasos_tests::process::orders::Order;
use petasos_tests::rig::with_watchdog;

use crate::stage::{OTHER, Stage, eventually, must, start};

const BUILT_IN: &str = "tcp://,shm://,udp://,gni+tcp://,gni+shm://";
/// What the allocator may keep of memory that has been freed.
const RESIDENT_SLACK: u64 = 128 << 20;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// The first server and the first client are never killed, so whatever they leak adds up.
struct Cluster {
    stage: Stage,
    servers: [Child; 2],
    clients: [Child; 3],
    random: Random,
}

impl Cluster {
    /// Each server, once for each transport.
    fn endpoints(&self) -> Vec<String> {
        let lists = self.servers.each_ref().map(|server| server.addr.to_string());
        lists.iter().flat_map(|list| list.split(',')).map(Into::into).collect()
    }

    fn load(&mut self, client: usize) {
        let pause = Duration::from_millis(setting("PETASOS_SOAK_PAUSE_MS", 2));
        let mut endpoints = self.endpoints();
        let first = self.random.below(endpoints.len() as u64) as usize;
        endpoints.rotate_left(first);
        must(&mut self.clients[client], Order::Load(endpoints, self.random.below(1 << 32), pause));
    }

    fn pause(&mut self, most_millis: u64) {
        thread::sleep(Duration::from_millis(self.random.below(most_millis)));
    }

    fn strike(&mut self) {
        self.pause(500);
        match self.random.below(8) {
            0..3 => {
                let client = 1 + self.random.below(2) as usize;
                self.clients[client].kill();
                self.clients[client] = start(&self.stage.client_setup());
                self.load(client);
            }
            3 => {
                self.servers[1].kill();
                self.pause(200);
                self.servers[1] = self.stage.restart(&self.servers[1]);
            }
            choice => {
                let victim =
                    self.servers.iter().chain(&self.clients).nth(self.random.below(5) as usize);
                let victim = victim.unwrap();
                // Some stops outlast a deadline, and a few the patience of the victim's peers.
                let most = if choice == 4 { 1500 } else { 400 };
                victim.stop();
                thread::sleep(Duration::from_millis(self.random.below(most)));
                victim.resume();
            }
        }
    }

    /// Has every client use every endpoint, and waits until nobody holds anything.
    fn settle(&mut self) {
        for endpoint in self.endpoints() {
            for client in &mut self.clients {
                eventually(|| {
                    client.ask::<Result<()>>(Order::Exercise(vec![endpoint.clone()])).is_ok()
                });
            }
        }
        for child in self.servers.iter_mut().chain(&mut self.clients) {
            eventually(|| child.status().idle);
        }
    }

    fn survivors(&mut self) -> [&mut Child; 2] {
        [&mut self.servers[0], &mut self.clients[0]]
    }
}

#[test]
fn survivors_of_kills_stops_and_restarts_end_where_they_began() {
    soak(BUILT_IN);
}

/// `ofi+tcp` would not end where it began: it quarantines what a dead peer was reading. Nor would
/// `ofi+shm`, where libfabric waits for ever for a lock that a dead peer holds.
#[test]
#[ignore = "needs libfabric"]
fn survivors_end_where_they_began_with_libfabric_among_their_transports() {
    soak(&std::env::var(OTHER).unwrap_or_else(|_| format!("{BUILT_IN},ofi+tcp+msg://")));
}

fn soak(listen: &str) {
    let mut stage = Stage::new(listen);
    let limits = &mut stage.config.limits;
    limits.timeout = Duration::from_millis(setting("PETASOS_SOAK_TIMEOUT_MS", 500));
    (limits.peer_timeout, limits.connect_timeout) = (2 * limits.timeout, 2 * limits.timeout);
    let seed = setting("PETASOS_SOAK_SEED", 1);
    let (servers, clients) =
        ([(); 2].map(|()| stage.server()), [(); 3].map(|()| start(&stage.client_setup())));
    let mut cluster = Cluster { stage, servers, clients, random: Random::new(seed) };

    with_watchdog(|| cluster.settle());
    let before = cluster.survivors().map(|child| (child.usage(), child.status()));
    (0..3).for_each(|client| cluster.load(client));
    let end = Instant::now() + Duration::from_secs(setting("PETASOS_SOAK_SECONDS", 5));
    let mut strikes = 0;
    while Instant::now() < end {
        with_watchdog(|| cluster.strike());
        strikes += 1;
    }
    with_watchdog(|| {
        eventually(|| cluster.clients[0].status().verified() > 0);
        println!("seed {seed}, {strikes} strikes: {:?}", cluster.clients[0].status().tally);
        cluster.clients.iter_mut().for_each(|client| must(client, Order::Rest));
        cluster.settle();
        let stage = cluster.stage.clone();
        for (child, (usage, first)) in cluster.survivors().into_iter().zip(before) {
            let status = child.status();
            println!("before: {usage:?}, {first:?}\nafter: {:?}, {status:?}", child.usage());
            eventually(|| child.usage().descriptors <= usage.descriptors);
            eventually(|| child.usage().threads == usage.threads);
            stage.assert_no_leak(&first, &status);
            assert!(
                child.usage().resident < usage.resident + RESIDENT_SLACK + stage.receive_queue()
            );
        }
    });
}
