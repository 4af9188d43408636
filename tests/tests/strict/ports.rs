//! The provider for libfabric by itself, on a clock that the test holds.

use std::time::Duration;

use petasos_na::provider::*;
use petasos_na::{Addr, Error, Result};
use petasos_providers::{Table, TransportConfig};
use petasos_tests::rig::{alone_with, with_watchdog};

use crate::engines::NO_CACHE;
use crate::provider::controls;
use crate::{CXI, EFA, OPX, VERBS};

#[derive(Default)]
struct Heard {
    ups: Vec<ConnId>,
    downs: Vec<ConnId>,
    frames: usize,
    completed: usize,
    failed: usize,
}

impl Sink for Heard {
    fn up(&mut self, conn: ConnId, _: ConnInfo) {
        self.ups.push(conn);
    }
    fn down(&mut self, conn: ConnId, _: Error) {
        self.downs.push(conn);
    }
    fn writable(&mut self, _: ConnId) {}
    fn frame(&mut self, _: ConnId, _: &[u8]) {
        self.frames += 1;
    }
    fn place(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) -> Option<&mut [u8]> {
        None
    }
    fn placed(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) {}
    fn completed(&mut self, _: OpId, result: Result<()>) {
        *if result.is_ok() { &mut self.completed } else { &mut self.failed } += 1;
    }
}

struct Side {
    provider: Box<dyn Provider>,
    heard: Heard,
}

struct Pair {
    client: Side,
    server: Side,
    address: Endpoint,
    now: Time,
}

impl Pair {
    fn connected(listen: &str, connections: usize) -> Self {
        let table = Table::new(TransportConfig::default(), false, u64::MAX);
        let open = |at: &Endpoint, role| {
            let route = table.resolve(at, role).unwrap().remove(0);
            (
                Side { provider: table.open(&route).unwrap(), heard: Heard::default() },
                route.endpoint,
            )
        };
        let (mut server, at) = open(&endpoints(&listen.parse::<Addr>().unwrap())[0], Role::Listen);
        let (client, address) = open(&server.provider.listen(&at).unwrap(), Role::Connect);
        let mut pair = Self { client, server, address, now: Time::now() };
        (0..connections).for_each(|_| pair.connect());
        pair
    }

    fn connect(&mut self) {
        let before = self.client.heard.ups.len();
        self.client.provider.connect(&self.address, self.now).unwrap();
        self.settle();
        assert_eq!([&self.client, &self.server].map(|it| it.heard.ups.len()), [before + 1; 2]);
    }

    /// Polls until nothing has moved for a few rounds.
    fn settle(&mut self) {
        let mut quiet = 0;
        while quiet < 4 {
            self.now = self.now + Duration::from_millis(1);
            quiet += 1;
            for Side { provider, heard } in [&mut self.client, &mut self.server] {
                provider.flush(self.now);
                if provider.poll(self.now, heard) {
                    quiet = 0;
                }
            }
        }
    }

    /// Has the client send `frame` that often on each connection, each time in a message of its own.
    fn send(&mut self, frame: &[u8], count: usize) {
        let Side { provider, heard } = &mut self.client;
        for &conn in heard.ups.iter().cycle().take(count * heard.ups.len()) {
            provider.send(conn, frame, &[]).unwrap();
            provider.flush(self.now);
        }
    }

    fn lend(&mut self, memory: &[u8]) -> Grant {
        let (rma, span) = (self.server.provider.rma().unwrap(), Span::of(memory));
        // SAFETY: each test's memory outlives its pair.
        unsafe {
            let registration = rma.register(span, Access::RemoteRead).unwrap();
            rma.lend(self.server.heard.ups[0], registration, span, None).unwrap()
        }
    }
}

#[test]
fn efa_peers_meet_again_after_one_of_them_has_closed_its_connection() {
    with_watchdog(|| {
        let mut pair = Pair::connected(EFA, 1);
        pair.client.provider.close(pair.client.heard.ups[0]);
        pair.settle();
        assert_eq!(pair.server.heard.downs.len(), 1);
        pair.connect();
    });
}

#[test]
fn efa_reads_while_the_owner_makes_no_progress() {
    let (theirs, mut ours) = (vec![7; 1 << 16], vec![0; 1 << 16]);
    let mut pair = Pair::connected(EFA, 1);
    let (grant, local) = (pair.lend(&theirs), Span::of_mut(&mut ours));
    let Side { provider, heard } = &mut pair.client;
    let (rma, conn, op) = (provider.rma().unwrap(), heard.ups[0], OpId::private(0));
    // SAFETY: the memory outlives the pair, and is not read before the transfer has ended.
    unsafe {
        let registration = rma.register(local, Access::LocalWrite).unwrap();
        rma.start(conn, Direction::Pull, registration, local, Landing::Private, grant, op);
    }
    provider.poll(pair.now, heard);
    assert!(heard.completed == 1 && ours == theirs);
}

#[test]
fn owner_with_no_descriptor_takes_short_sleeps_for_as_long_as_a_grant_is_out() {
    let (memory, short) = ([0; 64], Duration::from_micros(50));
    let mut pair = Pair::connected(OPX, 1);
    let conn = pair.server.heard.ups[0];
    let sleep = |pair: &mut Pair| {
        let later = pair.now + Duration::from_secs(1);
        pair.server.provider.arm(later) - later
    };
    let grants = [pair.lend(&memory), pair.lend(&memory)];
    for grant in grants {
        assert_eq!(sleep(&mut pair), short);
        pair.server.provider.rma().unwrap().recall(conn, grant);
    }
    assert!(sleep(&mut pair) > short);
    pair.lend(&memory);
    pair.server.provider.close(conn);
    pair.settle();
    assert!(sleep(&mut pair) > short);
}

#[test]
fn verbs_keeps_a_receive_and_a_registered_send_buffer_for_each_of_many_peers() {
    alone_with(NO_CACHE, || {
        let mut pair = Pair::connected(VERBS, 500);
        assert!(controls::most_receives() > 500, "{}", controls::most_receives());
        let registered = [(); 2].map(|()| {
            let before = controls::registrations();
            pair.send(&[0; 1024], 1);
            let made = controls::registrations() - before;
            pair.settle();
            made
        });
        assert!(registered[0] > 0 && registered[1] == 0, "{registered:?}");
        assert_eq!(pair.server.heard.frames, 1000);
    });
}

#[test]
fn verbs_receives_double_when_a_burst_takes_them_all() {
    alone_with(NO_CACHE, || {
        let mut pair = Pair::connected(VERBS, 40);
        let before = controls::most_receives();
        pair.send(&[0], 10);
        pair.settle();
        assert_eq!(pair.server.heard.frames, 400);
        assert!(controls::most_receives() >= 2 * before, "{}", controls::most_receives());
    });
}

#[test]
fn damaged_headers_end_at_most_their_connections() {
    alone_with(NO_CACHE, || {
        for (listen, seed) in
            [VERBS, CXI, EFA, OPX].into_iter().flat_map(|it| (0..20).map(move |n| (it, n)))
        {
            let (mut pair, mut state) = (Pair::connected(listen, 4), seed);
            let mut random = move |below: usize| {
                state = u64::wrapping_mul(state, 6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) as usize % below
            };
            controls::set_damage(Some(Box::new(move |message| {
                let at = random(message.len());
                match random(8) {
                    0 => message.truncate(at),
                    // The kind, and the low byte of the sequence number.
                    1 | 2 => message[at % 2] = random(7) as u8,
                    3 => message[at] ^= 1 << random(8),
                    _ => {}
                }
            })));
            for _ in 0..8 {
                pair.client.provider.connect(&pair.address, pair.now).unwrap();
                pair.send(&[0; 8], 2);
                pair.settle();
            }
            controls::set_damage(None);
            // An `Open` that was lost is repeated within this time.
            pair.now = pair.now + Duration::from_secs(10);
            pair.settle();
            (pair.client.heard, pair.server.heard) = Default::default();
            pair.connect();
            pair.send(&[0; 8], 1);
            pair.settle();
            assert_eq!(pair.server.heard.frames, 1, "{listen} with seed {seed}");
        }
    });
}

/// The device may give the new memory the very key that the peer was lent.
#[test]
fn verbs_peer_of_a_closed_connection_cannot_reach_memory_that_is_registered_afterwards() {
    alone_with(NO_CACHE, || {
        let (old, new, mut ours) = (vec![1; 1 << 16], vec![7; 1 << 16], vec![0; 1 << 16]);
        let mut pair = Pair::connected(VERBS, 2);
        pair.lend(&old);
        pair.server.provider.close(pair.server.heard.ups.remove(0));
        let (grant, local) = (pair.lend(&new), Span::of_mut(&mut ours));
        let Side { provider, heard } = &mut pair.client;
        let (rma, conn, op) = (provider.rma().unwrap(), heard.ups[0], OpId::private(0));
        // SAFETY: the memory outlives the pair, and is not read before the transfer has ended.
        unsafe {
            let registration = rma.register(local, Access::LocalWrite).unwrap();
            rma.start(conn, Direction::Pull, registration, local, Landing::Private, grant, op);
        }
        with_watchdog(|| {
            while heard.completed + heard.failed == 0 {
                provider.poll(pair.now, heard);
            }
        });
        assert!(heard.failed == 1 && !ours.contains(&7));
    });
}
