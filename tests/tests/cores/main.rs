//! An engine with several cores is one engine. The conformance suite runs with them too.

mod spreading;
mod threads;

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use petasos::{
    Builder, Bytes, Config, Engine, ErrorKind, Peer, PeerEvent, RemoteRead, Responder, Rpc, Sim,
};
use petasos_tests::data::pattern;
use petasos_tests::rig::{PATIENCE, is_idle, until, with_watchdog};
use rustix::thread::{CpuSet, sched_getaffinity};

const CORES: usize = 3;
const PING: Rpc<(), ()> = Rpc::new("ping");
const HOLD: Rpc<usize, ()> = Rpc::new("hold");

/// A call of [`HOLD`], with its tag.
type Held = (usize, Responder<()>);

/// A server, and a client on each of its cores.
struct Cluster {
    peers: Vec<Peer>,
    clients: Vec<Engine>,
    server: Engine,
}

impl Cluster {
    fn new(listen: &str, configure: impl FnOnce(&mut Config)) -> Self {
        Self::with(Engine::builder, listen, configure)
    }

    fn simulated(configure: impl FnOnce(&mut Config)) -> Self {
        let sim = Sim::new(1);
        Self::with(|| sim.engine(), "sim://", configure)
    }

    fn with(
        builder: impl Fn() -> Builder,
        listen: &str,
        configure: impl FnOnce(&mut Config),
    ) -> Self {
        let builder = || builder().configure(|config| config.limits.timeout = PATIENCE);
        let server = builder().listen(listen).cores(CORES).configure(configure).build().unwrap();
        server.register(PING, async |_, ()| Ok(())).unwrap();
        let clients: Vec<_> = (0..CORES).map(|_| builder().build().unwrap()).collect();
        let connect = |client: &Engine| {
            let peer = client.peer(server.addr()).unwrap();
            peer.call(PING, &()).wait().unwrap();
            peer
        };
        Self { peers: clients.iter().map(connect).collect(), clients, server }
    }

    fn until(&self, condition: impl FnMut() -> bool) {
        until(&self.clients[0], condition);
    }

    /// Serves [`HOLD`], whose calls stay in the list until the test answers them.
    fn hold(&self) -> Arc<Mutex<Vec<Held>>> {
        let held = Arc::<Mutex<Vec<_>>>::default();
        let list = held.clone();
        let hold = move |_, tag, responder| list.lock().unwrap().push((tag, responder));
        self.server.register_deferred(HOLD, hold).unwrap();
        held
    }
}

#[test]
fn handlers_of_different_links_run_at_once_and_are_counted_together() {
    const MEET: Rpc<(), String> = Rpc::new("meet");
    for listen in ["shm://", "tcp://", "gni+shm://", "gni+tcp://"] {
        with_watchdog(|| {
            let Cluster { peers, server, .. } = &Cluster::new(listen, |_| {});
            let meeting = Arc::new(Barrier::new(CORES));
            let meet = async move |call: petasos::Call, ()| {
                meeting.wait();
                Ok(call.caller().id().to_string())
            };
            server.register(MEET, meet).unwrap();
            let calls: Vec<_> = peers.iter().map(|peer| peer.call(MEET, &()).start()).collect();
            let ids: HashSet<_> = calls.into_iter().map(|call| call.wait().unwrap()).collect();
            let stats = server.stats();
            let rpcs: Vec<_> = stats.rpcs.iter().map(|rpc| (rpc.name, rpc.calls)).collect();
            assert_eq!((ids.len(), stats.counters.links), (CORES, 3));
            assert_eq!(rpcs, [("meet", 3), ("ping", 3)]);
        });
    }
}

#[test]
fn slow_calls_on_one_cores_links_are_lent_to_idle_cores_and_keep_their_order() {
    const WORK: Rpc<(usize, u64), ()> = Rpc::new("work");
    with_watchdog(|| {
        let server = spreading::serve("udp://", CORES);
        let (first, mut others) = (spreading::visit(&server), Vec::new());
        let mut peers = vec![first.peer.clone()];
        while peers.len() < CORES {
            let other = spreading::visit(&server);
            peers.extend((other.thread == first.thread).then(|| other.peer.clone()));
            others.push(other);
        }
        let next = Arc::<[AtomicU64; CORES]>::default();
        let (running, overlapped) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let overlap = overlapped.clone();
        let work = async move |_, (peer, number): (usize, u64)| {
            overlap.fetch_or(running.fetch_add(1, SeqCst) > 0, SeqCst);
            let in_turn = next[peer].load(SeqCst) == number;
            thread::sleep(Duration::from_micros(200));
            next[peer].store(number + 1, SeqCst);
            running.fetch_sub(1, SeqCst);
            if in_turn { Ok(()) } else { Err(petasos::Error::other("out of turn")) }
        };
        server.register(WORK, work).unwrap();
        let mut first = 0;
        while !overlapped.load(SeqCst) || first < 320 {
            let all = (first..first + 32).flat_map(|it| (0..CORES).map(move |peer| (peer, it)));
            let calls: Vec<_> = all.map(|args| peers[args.0].call(WORK, &args).start()).collect();
            calls.into_iter().for_each(|call| call.wait().unwrap());
            first += 32;
        }
        assert_eq!(server.stats().rpcs[1].calls, first * CORES as u64);
    });
}

#[test]
fn threads_of_one_client_have_a_link_each_and_share_its_memory() {
    const FETCH: Rpc<RemoteRead, Bytes> = Rpc::new("fetch");
    with_watchdog(|| {
        let server = Engine::builder().listen("shm://").build().unwrap();
        let fetch = async |call: petasos::Call, from: RemoteRead| {
            Ok(call.pull(&from, vec![0; from.len() as usize]).await?.into())
        };
        server.register(FETCH, fetch).unwrap();
        // Other tests' threads take turns at the cores too.
        let client = Engine::builder().cores(CORES).build().unwrap();
        let (peer, bytes) = (client.peer(server.addr()).unwrap(), pattern(1, 300_000));
        let data = client.expose_read(bytes.clone()).unwrap();
        while server.stats().counters.links < CORES as u64 {
            let fetch = || assert_eq!(*peer.call(FETCH, &data.handle()).wait().unwrap(), bytes[..]);
            thread::scope(|scope| _ = scope.spawn(fetch));
        }
        assert_eq!(data.reclaim().wait().unwrap(), bytes);
        until(&client, || is_idle(&client));
    });
}

#[test]
fn exposed_memory_is_reached_through_every_core_until_it_is_reclaimed() {
    let real = |listen| move || Cluster::new(listen, |_| {});
    let simulated = || Cluster::simulated(|_| {});
    for cluster in [&real("shm://") as &dyn Fn() -> Cluster, &real("tcp://"), &simulated] {
        with_watchdog(|| {
            let cluster = cluster();
            let (server, bytes, part) = (&cluster.server, pattern(2, 3 << 18), 1 << 18);
            let source = server.expose_read(bytes.clone()).unwrap();
            let sink = server.expose_write(vec![0; bytes.len()]).unwrap();
            let words = server.expose_atomics([0u64]).unwrap();
            let (from, into, word) = (source.handle(), sink.handle(), words.handle());
            for (peer, at) in cluster.peers.iter().zip((0..).step_by(part)) {
                let range = at..at + part as u64;
                let pulled = peer.pull(&from.slice(range.clone()).unwrap(), vec![0; part]).wait();
                peer.push(pulled.unwrap(), &into.slice(range).unwrap()).wait().unwrap();
                peer.word(&word, 0).fetch_add(1).wait().unwrap();
            }
            assert_eq!(server.stats().counters.regions, 3);
            assert!(sink.reclaim().wait().unwrap() == bytes);
            assert_eq!(words.reclaim().wait().unwrap(), [3]);
            drop(source);
            for peer in &cluster.peers {
                let errors = [
                    peer.pull(&from, vec![0; bytes.len()]).wait().unwrap_err(),
                    peer.push(vec![0], &into).wait().unwrap_err(),
                    peer.word(&word, 0).load().wait().unwrap_err(),
                ];
                assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Revoked; 3]);
            }
            cluster.until(|| is_idle(server));
        });
    }
}

#[test]
fn max_calls_bounds_all_cores_together_and_they_take_turns() {
    with_watchdog(|| {
        let cluster = Cluster::simulated(|config| config.limits.max_calls = 4);
        let (held, mut calls) = (cluster.hold(), Vec::new());
        for (tag, peer) in cluster.peers.iter().enumerate() {
            calls.extend((0..20).map(|_| peer.call(HOLD, &tag).start()));
            cluster.until(|| cluster.server.stats().counters.serving == calls.len() as u64);
        }
        let mut order = Vec::new();
        for left in (1..=calls.len()).rev() {
            cluster.clients[0].sleep(Duration::from_millis(1)).wait().unwrap();
            assert_eq!(held.lock().unwrap().len(), left.min(4));
            let (tag, responder) = held.lock().unwrap().remove(0);
            order.push(tag);
            responder.send(Ok(()));
        }
        assert_eq!(BTreeSet::from_iter(&order[4..7]).len(), CORES, "{order:?}");
        calls.into_iter().for_each(|call| call.wait().unwrap());
    });
}

#[test]
fn one_core_can_use_every_worker_and_all_together_no_more() {
    const BLOCK: Rpc<(), u64> = Rpc::new("block");
    with_watchdog(|| {
        let Cluster { peers, server, .. } = &Cluster::new("tcp://", |config| config.workers = 4);
        let (meeting, running) = (Barrier::new(4), AtomicU64::new(0));
        let block = move |_, ()| {
            let count = running.fetch_add(1, SeqCst) + 1;
            meeting.wait();
            running.fetch_sub(1, SeqCst);
            Ok(count)
        };
        server.register_blocking(BLOCK, block).unwrap();
        for peers in [&peers[..1], &peers[1..2], peers] {
            let calls =
                peers.iter().flat_map(|peer| [(); 40].map(|()| peer.call(BLOCK, &()).start()));
            let counts = calls.collect::<Vec<_>>().into_iter().map(|call| call.wait().unwrap());
            assert_eq!(counts.max(), Some(4));
        }
    });
}

#[test]
fn max_buffered_and_max_peers_bound_all_cores_together() {
    const KEEP: Rpc<Bytes, ()> = Rpc::new("keep");
    with_watchdog(|| {
        let sim = Sim::new(1);
        let cluster = Cluster::with(
            || sim.engine(),
            "sim://",
            |config| {
                (config.limits.max_message_size, config.limits.max_buffered) = (1 << 20, 5 << 19);
                config.limits.max_peers = CORES;
            },
        );
        cluster.server.register(KEEP, async |call, _| call.cancelled().await).unwrap();
        let keep = |peer: &Peer| {
            let call = peer.call(KEEP, &vec![0; 1 << 20].into()).start();
            sim.sleep(Duration::from_millis(100)).unwrap();
            call
        };
        let [first, second, third] = [0, 1, 2].map(|it| keep(&cluster.peers[it]));
        assert_eq!(third.wait().unwrap_err().kind(), Some(ErrorKind::Exhausted));
        drop(first);
        sim.sleep(Duration::from_millis(100)).unwrap();
        assert!(!keep(&cluster.peers[2]).is_finished() && !second.is_finished());

        let newcomer = sim.engine().build().unwrap();
        let refused = newcomer.peer(cluster.server.addr()).unwrap().call(PING, &()).wait();
        assert!(refused.unwrap_err().to_string().contains("max_peers"));
    });
}

#[test]
fn pool_serves_the_waiters_of_every_core_and_a_stalled_peer_elsewhere_holds_none_up() {
    const PULL: Rpc<RemoteRead, ()> = Rpc::new("pull");
    with_watchdog(|| {
        let sim = Sim::new(1);
        let cluster = Cluster::with(|| sim.engine(), "sim://", |_| {});
        let pool = cluster.server.pool(1, 1 << 20).unwrap();
        let buffers = pool.clone();
        let pull = async move |call: petasos::Call, from| {
            call.pull(&from, buffers.get().await?).await.map(drop)
        };
        cluster.server.register(PULL, pull).unwrap();
        let expose = |client: &Engine| client.expose_read(vec![0; 1 << 20]).unwrap();
        let data: Vec<_> = cluster.clients.iter().map(expose).collect();
        let start = |it: usize| cluster.peers[it].call(PULL, &data[it].handle()).start();
        [0, 1, 2, 0, 1, 2].map(start).into_iter().for_each(|call| call.wait().unwrap());

        let _stalled = start(1);
        while pool.available() > 0 {
            sim.sleep(Duration::from_micros(10)).unwrap();
        }
        sim.partition(&cluster.clients[1], &cluster.server).unwrap();
        let before = sim.elapsed();
        start(2).wait().unwrap();
        let waited = (sim.elapsed() - before).as_millis();
        assert!((100..1000).contains(&waited), "{waited} ms");
    });
}

#[test]
fn cancellation_and_the_grace_period_reach_a_nested_call_on_another_core() {
    const RELAY: Rpc<(), ()> = Rpc::new("relay");
    with_watchdog(|| {
        let sim = Sim::new(1);
        let cluster = Cluster::with(|| sim.engine(), "sim://", |_| {});
        let (server, others) = (&cluster.server, Arc::new(Mutex::new(Vec::new())));
        let list = others.clone();
        let observer = move |event| {
            if let PeerEvent::Connected { peer, .. } = event {
                list.lock().unwrap().push(peer);
            }
        };
        server.on_peer_event(observer).unwrap();
        // This link is on the first core, and the caller's on the second.
        let callee = sim.engine().build().unwrap();
        callee.peer(server.addr()).unwrap().call(PING, &()).wait().unwrap();
        let nap = async |call: petasos::Call, ()| call.engine().sleep(PATIENCE / 100).await;
        callee.register(PING, nap).unwrap();
        let other: Peer = others.lock().unwrap().pop().unwrap();
        server.register(RELAY, async move |_, ()| Ok(other.call(PING, &()).await?)).unwrap();
        let relay = || {
            let call = cluster.peers[1].call(RELAY, &()).start();
            cluster.until(|| callee.stats().counters.serving == 1);
            call
        };

        drop(relay());
        sim.sleep(Duration::from_millis(10)).unwrap();
        assert!(is_idle(&callee) && is_idle(server));

        let call = relay();
        server.shutdown(PATIENCE);
        call.wait().unwrap();
        server.closed().timeout(Duration::from_secs(1)).wait().unwrap();
        assert_eq!(server.stats().counters.links, 0);
    });
}

fn allowed_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect()
}

#[test]
fn cores_are_pinned_within_the_mask_and_workers_are_not() {
    const WHERE: Rpc<(), Vec<usize>> = Rpc::new("where");
    with_watchdog(|| {
        let all = allowed_cpus();
        let cpus = vec![all[all.len() - 1], all[0]];
        let cluster = Cluster::new("shm://", |config| config.cpus = cpus.clone());
        let server = &cluster.server;
        server.register(WHERE, async |_, ()| Ok(allowed_cpus())).unwrap();
        // A pinned thread starts the workers.
        let hire = async |call: petasos::Call, ()| {
            call.engine().register_blocking(WHERE.service(1), |_, ()| Ok(allowed_cpus()))
        };
        server.register(PING.service(1), hire).unwrap();
        cluster.peers[1].call(PING.service(1), &()).wait().unwrap();
        // This thread waits on the server, and must leave the handlers to the pinned ones.
        let ask = |rpc, peer: &Peer| server.block_on(peer.call(rpc, &())).unwrap().unwrap();
        let each = cluster.peers.iter().zip(cpus.iter().cycle());
        for (peer, cpu) in each.cycle().take(20 * CORES) {
            assert_eq!((ask(WHERE, peer), ask(WHERE.service(1), peer)), (vec![*cpu], all.clone()));
        }
    });
}

#[test]
fn impossible_cores_and_cpus_are_refused() {
    let refusal = |builder: Builder| builder.build().unwrap_err().to_string();
    assert!(refusal(Engine::builder().cores(0)).contains("cores must be from 1 to 512"));
    let outside = Engine::builder().configure(|config| config.cpus = vec![usize::MAX]);
    assert!(refusal(outside).contains("this process may only use"));
}

#[test]
fn handler_that_blocks_its_core_is_counted_at_any_step() {
    const BLOCK: Rpc<(bool, u64), ()> = Rpc::new("block");
    with_watchdog(|| {
        let Cluster { peers, server, .. } = &Cluster::new("shm://", |_| {});
        let block = async |call: petasos::Call, (waits, millis)| {
            if waits {
                call.engine().sleep(Duration::from_millis(1)).await?;
            }
            Ok(thread::sleep(Duration::from_millis(millis)))
        };
        server.register(BLOCK, block).unwrap();
        for waits in [false, true] {
            let before = server.stats().counters.handlers_blocked;
            peers[1].call(BLOCK, &(waits, 0)).wait().unwrap();
            peers[1].call(BLOCK, &(waits, 120)).wait().unwrap();
            assert!(server.stats().counters.handlers_blocked > before);
        }
    });
}

#[test]
fn pool_waiters_that_serve_no_call_take_turns_across_cores() {
    const QUEUE: Rpc<(), ()> = Rpc::new("queue");
    with_watchdog(|| {
        let Cluster { peers, server, .. } = &Cluster::simulated(|_| {});
        let (pool, (sender, waiters)) = (server.pool(1, 64).unwrap(), mpsc::channel());
        let (held, buffers) = (pool.try_get().unwrap(), pool.clone());
        let queue = async move |_, ()| Ok(sender.send(buffers.get().detach().start()).unwrap());
        server.register(QUEUE, queue).unwrap();
        peers[1].call(QUEUE, &()).wait().unwrap();
        let later = pool.get().start();
        drop(held);
        let buffer = waiters.recv().unwrap().wait().unwrap();
        assert!(!later.is_finished());
        drop(buffer);
        later.wait().unwrap();
    });
}

#[test]
fn blocked_core_keeps_no_free_worker_from_the_others() {
    const WORK: Rpc<bool, ()> = Rpc::new("work");
    const BLOCK: Rpc<(), ()> = Rpc::new("block");
    for asked_first in [false, true] {
        with_watchdog(|| {
            let cluster = Cluster::new("tcp://", |config| config.workers = 1);
            let Cluster { peers, server, .. } = &cluster;
            let [worker, core] = [(); 2].map(|()| Arc::new(Barrier::new(2)));
            let stop = |at: &Barrier| _ = (at.wait(), at.wait());
            let (in_worker, in_core) = (worker.clone(), core.clone());
            let work = move |_, stops: bool| Ok(_ = stops.then(|| stop(&in_worker)));
            server.register_blocking(WORK, work).unwrap();
            server.register(BLOCK, async move |_, ()| Ok(stop(&in_core))).unwrap();
            let serving = |calls| cluster.until(|| server.stats().counters.serving == calls);

            let first = peers[1].call(WORK, &true).start();
            worker.wait();
            let blocked = peers[1].call(BLOCK, &()).start();
            core.wait();
            let early = asked_first.then(|| peers[2].call(WORK, &false).start());
            serving(2 + u64::from(asked_first));
            worker.wait();
            serving(1);
            early.unwrap_or_else(|| peers[2].call(WORK, &false).start()).wait().unwrap();
            core.wait();
            [first, blocked].into_iter().for_each(|call| call.wait().unwrap());
        });
    }
}

#[test]
fn wait_for_another_cores_operation_drives_a_first_core_that_has_no_thread() {
    const RELAY: Rpc<(), ()> = Rpc::new("relay");
    with_watchdog(|| {
        let server = Engine::builder().listen("tcp://").cores(2).background(false).build().unwrap();
        server.register(PING, async |_, ()| Ok(())).unwrap();
        let (sender, events) = mpsc::channel();
        server.on_peer_event(move |event| _ = sender.send(event)).unwrap();
        let clients = [(); 2].map(|()| Engine::new().unwrap());
        let [on_first, _on_second] = clients.each_ref().map(|client| {
            let peer = client.peer(server.addr()).unwrap();
            server.block_on(peer.call(PING, &())).unwrap().unwrap();
            peer
        });
        clients[1].register(RELAY, async move |_, ()| Ok(on_first.call(PING, &()).await?)).unwrap();
        let Some(PeerEvent::Connected { peer, .. }) = events.iter().nth(1) else { panic!() };
        assert_eq!(peer.call(RELAY, &()).wait(), Ok(()));
    });
}

#[test]
fn memory_that_other_cores_served_is_reclaimed_after_the_engine_has_closed() {
    with_watchdog(|| {
        let Cluster { peers, server, .. } = &Cluster::new("shm://", |_| {});
        let (mut borrowed, owned) = ([0; CORES], server.expose_write(vec![0; CORES]).unwrap());
        let fill_and_close = |lent: petasos::RemoteWrite| {
            for (peer, at) in peers.iter().zip(0..) {
                for into in [&lent, &owned.handle()] {
                    peer.push(vec![1], &into.slice(at..at + 1).unwrap()).wait().unwrap();
                }
            }
            server.shutdown(Duration::ZERO);
            server.closed().wait().unwrap();
        };
        server.with_exposed_mut(&mut borrowed, fill_and_close).unwrap();
        assert_eq!((borrowed, owned.reclaim().wait().unwrap()), ([1; CORES], vec![1; CORES]));
    });
}
