//! Grants that ride on a request: what they save, and how they end when something goes wrong.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{
    Bytes, Counters, Engine, ErrorKind, Method, Peer, Pending, RemoteRead, RemoteWrite, Rpc,
    Segments, Sim, SimFabric, SimFaults,
};
use petasos_tests::data::pattern;
use petasos_tests::rig::is_idle;

use crate::service::{MILLISECOND, SECOND};

/// Each first sleeps for so long.
const PULL: Rpc<(Duration, RemoteRead, Bytes), ()> = Rpc::new("advances.pull");
const PUSH: Rpc<(Duration, RemoteWrite), ()> = Rpc::new("advances.push");
/// Pulls all of it in chunks, a slice of it, and ranges of it.
const PARTS: Rpc<RemoteRead, ()> = Rpc::new("advances.parts");
/// Starts a pull, and replies once that is under way.
const DETACH: Rpc<RemoteRead, ()> = Rpc::new("advances.detach");

const ECHO: Rpc<Bytes, Bytes> = Rpc::new("advances.echo");

const LEN: usize = 64 << 10;
const NOW: Duration = Duration::ZERO;

struct Pair {
    sim: Sim,
    server: Engine,
    client: Engine,
    peer: Peer,
    pulled: Arc<Mutex<Vec<Vec<u8>>>>,
    detached: Arc<Mutex<Option<Pending<Vec<u8>>>>>,
}

impl Pair {
    fn new(seed: u64, fabric: SimFabric) -> Self {
        let sim = Sim::with_fabric(seed, fabric);
        let server = sim.engine().listen("sim://").build().unwrap();
        let (pulled, detached) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<Mutex<_>>::default());
        let (wholes, parts, slot) = (pulled.clone(), pulled.clone(), detached.clone());
        let pool = server.pool(4, 5000).unwrap();
        let served = [
            server.register(ECHO, async |_, bytes| Ok(bytes)),
            server.register(PULL, async move |call, (pause, from, _)| {
                call.engine().sleep(pause).await?;
                let bytes = call.pull(&from, vec![0; from.len() as usize]).await?;
                Ok(wholes.lock().unwrap().push(bytes))
            }),
            server.register(PUSH, async |call, (pause, into)| {
                call.engine().sleep(pause).await?;
                call.push(vec![7; into.len() as usize], &into).await.map(drop)
            }),
            server.register(PARTS, async move |call, from| {
                let (mut chunks, mut whole) = (call.pull_chunks(&from, &pool), Vec::new());
                while let Some(chunk) = chunks.next().await? {
                    whole.extend_from_slice(&chunk);
                }
                let slice = call.pull(&from.slice(3..9)?, vec![0; 6]).await?;
                let ranges = call.pull(&from, vec![0; 5]).ranges([(7..9, 0), (1..4, 2)]).await?;
                Ok(parts.lock().unwrap().extend([whole, slice, ranges]))
            }),
            server.register(DETACH, async move |call, from| {
                *slot.lock().unwrap() = Some(call.pull(&from, vec![0; LEN]).detach().start());
                call.engine().sleep(MILLISECOND).await
            }),
        ];
        served.into_iter().for_each(Result::unwrap);
        let client = sim.engine().build().unwrap();
        let peer = client.peer(server.addr()).unwrap();
        let empty = client.expose_write(Vec::new()).unwrap();
        peer.call(PUSH, &(NOW, empty.handle())).wait().unwrap();
        Self { sim, server, client, peer, pulled, detached }
    }

    fn set_faults(&self, change: impl FnOnce(&mut SimFaults)) {
        let mut faults = SimFaults::default();
        change(&mut faults);
        self.sim.set_faults(faults);
    }

    fn pull(&self, pause: Duration, from: RemoteRead) -> Pending<(), petasos::CallError> {
        self.peer.call(PULL, &(pause, from, Bytes::default())).start()
    }

    fn pulled(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.pulled.lock().unwrap())
    }

    fn counters(&self) -> Counters {
        self.client.stats().counters
    }

    /// How many frames the client sends during `work`.
    fn frames(&self, work: impl FnOnce()) -> u64 {
        let before = self.sim.audit().dialers_frames;
        work();
        self.sim.audit().dialers_frames - before
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        self.sim.heal();
        self.sim.sleep(100 * SECOND).unwrap();
        let audit = self.sim.audit();
        assert_eq!((audit.violation, audit.loans, audit.operations), (None, 0, 0));
        assert!(is_idle(&self.client) && is_idle(&self.server));
    }
}

#[test]
fn call_that_pulls_or_pushes_takes_two_round_trips_and_one_frame_of_the_owner() {
    let delay = 10 * MILLISECOND;
    for (fabric, pushes, len) in [
        (SimFabric::ReadWrite, true, LEN),
        (SimFabric::ReadWrite, true, 64 << 20),
        (SimFabric::ReadOnly, false, LEN),
        (SimFabric::ReadOnly, false, 64 << 20),
    ] {
        let pair = Pair::new(1, fabric);
        pair.set_faults(|it| it.delay = delay);
        let assert_one_trip = |work: &dyn Fn()| {
            let began = pair.sim.elapsed();
            assert_eq!(pair.frames(work), 1, "{fabric:?} {len}");
            assert!(pair.sim.elapsed() - began <= 4 * delay, "{fabric:?} {len}");
        };
        let source = pair.client.expose_read(pattern(1, 4099).repeat(len / 4099 + 1)).unwrap();
        let part = source.handle().slice(..len as u64).unwrap();
        assert_one_trip(&|| pair.pull(NOW, part.clone()).wait().unwrap());
        assert!(pair.pulled() == [&source[..len]]);
        if pushes {
            let sink = pair.client.expose_write(vec![0; len]).unwrap();
            assert_one_trip(&|| pair.peer.call(PUSH, &(NOW, sink.handle())).wait().unwrap());
            assert!(sink.reclaim().wait().unwrap() == vec![7; len]);
        }
        let (counters, len) = (pair.counters(), len as u64);
        let pushed = if pushes { len } else { 0 };
        let counted = [counters.bytes_sent, counters.bytes_received, counters.bytes_direct];
        assert_eq!(counted, [len, pushed, len + pushed]);
    }
}

#[test]
fn segments_chunks_slices_and_ranges_need_no_frame_of_the_owner() {
    let (pair, bytes) = (Pair::new(1, SimFabric::ReadOnly), pattern(2, LEN));
    let segments = [&bytes[..5], &bytes[5..20_001], &bytes[20_001..]].map(<[u8]>::to_vec);
    let source = pair.client.expose_read(Segments::from_iter(segments)).unwrap();
    let (from, bytes) = (source.handle().slice(1..60_000).unwrap(), &bytes[1..60_000]);
    assert_eq!(pair.frames(|| pair.peer.call(PARTS, &from).wait().unwrap()), 1);
    assert!(pair.pulled() == [bytes, &bytes[3..9], &[&bytes[7..9], &bytes[1..4]].concat()]);
}

#[test]
fn long_request_brings_its_grants_too() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    let source = pair.client.expose_read(pattern(3, LEN)).unwrap();
    let frames = |from: RemoteRead| {
        let args = (NOW, from, Bytes::from(vec![0; 200_000]));
        pair.frames(|| pair.peer.call(PULL, &args).wait().unwrap())
    };
    let inline = frames(source.handle().slice(..0).unwrap());
    assert!(frames(source.handle()) <= inline);
    assert!(pair.pulled()[1] == *source);
}

#[test]
fn exposure_is_registered_once_and_a_pool_buffer_once_for_all_its_exposures() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    let (heap, pool) =
        (pair.client.expose_read(pattern(4, LEN)).unwrap(), pair.client.pool(1, LEN));
    let pool = pool.unwrap();
    for _ in 0..5 {
        let pooled = pair.client.expose_read(pool.try_get().unwrap()).unwrap();
        pair.pull(NOW, heap.handle()).wait().unwrap();
        pair.pull(NOW, pooled.handle()).wait().unwrap();
        pooled.reclaim().wait().unwrap();
    }
    assert_eq!(pair.counters().registrations, 2);

    // Only the end of its registration shuts out a peer that has not returned its grant.
    let pooled = pair.client.expose_read(pool.try_get().unwrap()).unwrap();
    let (_late, before) = (pair.pull(SECOND, pooled.handle()), pair.sim.audit().registrations);
    pooled.reclaim().wait().unwrap();
    assert_eq!(pair.sim.audit().registrations, before - 1);
}

#[test]
fn calls_beyond_a_links_grants_ask_the_owner() {
    let pair = Pair::new(1, SimFabric::ReadOnly);
    let sources: Vec<_> =
        (0..100).map(|it| pair.client.expose_read(pattern(it, 9000)).unwrap()).collect();
    let calls: Vec<_> = sources.iter().map(|it| pair.pull(SECOND, it.handle())).collect();
    pair.sim.sleep(SECOND / 2).unwrap();
    assert_eq!(pair.sim.audit().loans, 64);
    calls.into_iter().for_each(|call| call.wait().unwrap());
    let pulled = pair.pulled();
    assert!(sources.iter().all(|source| pulled.contains(source)));
}

#[test]
fn reclaim_does_not_wait_for_a_stopped_server_that_has_not_begun_on_any_fabric() {
    use SimFabric::{FencedByClose, ReadOnly, ReadWrite, Unfenced};
    for fabric in [ReadWrite, ReadOnly, FencedByClose, Unfenced] {
        let pair = Pair::new(1, fabric);
        let source = pair.client.expose_read(pattern(5, LEN)).unwrap();
        let sink = pair.client.expose_write(vec![0; LEN]).unwrap();
        let pull = pair.pull(SECOND, source.handle());
        let push = pair.peer.call(PUSH, &(SECOND, sink.handle())).start();
        pair.sim.sleep(MILLISECOND).unwrap();
        pair.sim.partition(&pair.client, &pair.server).unwrap();
        let before = pair.sim.elapsed();
        source.reclaim().wait().unwrap();
        let untouched = sink.reclaim().wait().unwrap();
        assert_eq!(pair.sim.elapsed(), before, "{fabric:?}");

        // The server goes on without having heard of that.
        pair.sim.sleep(2 * SECOND).unwrap();
        pair.sim.heal();
        for call in [pull, push] {
            let error = petasos::Error::from(call.wait().unwrap_err());
            assert_eq!(error.kind(), ErrorKind::Revoked, "{fabric:?}: {error}");
        }
        assert!(pair.pulled().is_empty() && untouched == vec![0; LEN]);
        pair.assert_nothing_is_left();
    }
}

#[test]
fn recalled_grant_is_not_used_and_no_memory_can_get_its_key_until_it_is_returned() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    let third = pair.sim.engine().listen("sim://").build().unwrap();
    let pull =
        async |call: petasos::Call, (_, from, _)| call.pull(&from, vec![0; LEN]).await.map(drop);
    third.register(PULL, pull).unwrap();
    let registers = || {
        let (fresh, before) = (pair.client.expose_read(vec![0; LEN]).unwrap(), pair.counters());
        let args = (NOW, fresh.handle(), Bytes::default());
        pair.client.peer(third.addr()).unwrap().call(PULL, &args).wait().unwrap();
        pair.counters().registrations > before.registrations
    };
    let source = pair.client.expose_read(pattern(6, LEN)).unwrap();
    let late = pair.pull(SECOND, source.handle());
    pair.sim.sleep(MILLISECOND).unwrap();
    pair.sim.partition(&pair.client, &pair.server).unwrap();
    assert!(registers());
    drop(source);
    assert!(!registers());
    pair.sim.heal();
    pair.sim.sleep(MILLISECOND).unwrap();
    assert!(registers());
    // The owner's refusal, not the fabric's, which on verbs would have ended the link.
    let error = late.wait().unwrap_err().to_string();
    assert!(error.contains("or never exposed it"), "{error}");
}

#[test]
fn grant_that_is_lost_with_its_link_or_its_borrower_gives_the_memory_back() {
    for kills in [false, true] {
        let pair = Pair::new(1, SimFabric::ReadWrite);
        let source = pair.client.expose_read(pattern(7, LEN)).unwrap();
        pair.set_faults(|it| it.broken_links = if kills { 0.0 } else { 1.0 });
        let call = pair.pull(SECOND, source.handle());
        if kills {
            pair.sim.sleep(MILLISECOND).unwrap();
            assert_eq!(pair.sim.audit().loans, 1);
            pair.sim.kill(pair.server).unwrap();
        }
        assert_eq!(call.wait().unwrap_err().kind(), Some(ErrorKind::Disconnected));
        source.reclaim().wait().unwrap();
        assert!(is_idle(&pair.client) && pair.sim.audit().loans == 0);
    }
}

#[test]
fn detached_pull_keeps_its_grant_beyond_the_reply() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    pair.set_faults(|it| (it.late_completions, it.lateness) = (1.0, 10 * SECOND));
    let source = pair.client.expose_read(pattern(8, LEN)).unwrap();
    assert_eq!(pair.frames(|| pair.peer.call(DETACH, &source.handle()).wait().unwrap()), 1);
    assert_eq!(pair.sim.audit().loans, 1);
    let pull = pair.detached.lock().unwrap().take().unwrap();
    assert!(pull.wait().unwrap() == *source);
    pair.sim.sleep(MILLISECOND).unwrap();
    assert_eq!((pair.sim.audit().loans, pair.counters().bytes_direct), (0, LEN as u64));
}

#[test]
fn grant_is_returned_however_its_call_ends() {
    const UNKNOWN: Rpc<RemoteRead, ()> = Rpc::new("advances.unknown");
    let pair = Pair::new(1, SimFabric::ReadWrite);
    let source = pair.client.expose_read(pattern(9, LEN)).unwrap();
    let args = |padding| (SECOND, source.handle(), Bytes::from(vec![0; padding]));
    let endings: [&dyn Fn(); 6] = [
        &|| _ = pair.peer.call(UNKNOWN, &source.handle()).wait().unwrap_err(),
        &|| _ = pair.peer.call(PULL, &args(0)).timeout(MILLISECOND).wait().unwrap_err(),
        &|| drop(pair.peer.call(PULL, &args(0)).start()),
        &|| drop(pair.peer.call(PULL, &args(8 << 20)).start()),
        &|| {
            _ = pair.peer.notify(PULL, &args(8 << 20)).timeout(MILLISECOND / 20).wait().unwrap_err()
        },
        &|| pair.peer.notify(PULL, &args(0)).wait().unwrap(),
    ];
    for (index, ending) in endings.iter().enumerate() {
        ending();
        pair.sim.sleep(2 * SECOND).unwrap();
        assert_eq!(pair.sim.audit().loans, 0, "ending {index}");
    }
    assert_eq!((pair.pulled().len(), pair.counters().links), (1, 1));
}

#[test]
fn same_handle_in_many_calls_is_exact_under_faults_of_completions_and_registrations() {
    for seed in 0..20 {
        let pair = Pair::new(seed, SimFabric::ReadWrite);
        pair.set_faults(|it| {
            (it.repeated_completions, it.late_completions, it.lateness) = (0.5, 0.5, MILLISECOND);
            it.failed_registrations = 0.3;
        });
        let source = pair.client.expose_read(pattern(seed, LEN)).unwrap();
        let calls = [0, 1, 0, 2, 0, 1].map(|it| pair.pull(it * MILLISECOND, source.handle()));
        calls.into_iter().for_each(|call| call.wait().unwrap());
        assert!(pair.pulled() == vec![source.reclaim().wait().unwrap(); 6]);
        assert_eq!(pair.counters().bytes_sent, 6 * LEN as u64);
        pair.assert_nothing_is_left();
    }
}

#[test]
fn owner_that_forces_messages_grants_nothing() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    let wary =
        pair.sim.engine().configure(|config| config.bulk.pull_method = Some(Method::Messages));
    let wary = wary.build().unwrap();
    let source = wary.expose_read(pattern(1, LEN)).unwrap();
    let args = (SECOND, source.handle(), Bytes::default());
    let _call = wary.peer(pair.server.addr()).unwrap().call(PULL, &args).start();
    pair.sim.sleep(SECOND / 2).unwrap();
    assert_eq!((pair.server.stats().counters.serving, pair.sim.audit().loans), (1, 0));
}

#[test]
fn long_arguments_and_replies_are_pulled_in_one_trip_each() {
    let delay = 10 * MILLISECOND;
    for (fabric, len) in [(SimFabric::ReadWrite, 48 << 20), (SimFabric::ReadOnly, 300_000)] {
        let (pair, bytes) =
            (Pair::new(1, fabric), Bytes::from(pattern(1, 3000).repeat(len / 3000)));
        pair.set_faults(|it| it.delay = delay);
        let began = pair.sim.elapsed();
        let frames = pair.frames(|| assert!(pair.peer.call(ECHO, &bytes).wait().unwrap() == bytes));
        // The request; and for the reply, the return of its grant and the word that it is taken.
        assert!(frames <= 3 && pair.sim.elapsed() - began <= 6 * delay, "{frames} frames");
        assert_eq!(pair.counters().bytes_sent + pair.counters().bytes_received, 0);
        pair.assert_nothing_is_left();
    }
}

#[test]
fn long_messages_end_once_under_faults_and_leave_nothing() {
    let (bytes, mut outcomes) = (Bytes::from(pattern(2, 300_000)), [0; 2]);
    for seed in 0..60 {
        let pair = Pair::new(seed, [SimFabric::ReadWrite, SimFabric::ReadOnly][seed as usize % 2]);
        pair.set_faults(|it| {
            (it.repeated_completions, it.late_completions, it.lateness) = (0.3, 0.3, MILLISECOND);
            (it.failed_registrations, it.error_completions) = (0.2, 0.1);
            it.broken_links = if seed % 3 == 0 { 0.03 } else { 0.0 };
        });
        let call =
            |micros| pair.peer.call(ECHO, &bytes).timeout(Duration::from_micros(micros)).start();
        for call in [10 * seed, 1_000_000, 40 * seed, 1_000_000].map(call) {
            let reply = call.wait();
            outcomes[usize::from(reply.is_ok())] += 1;
            match reply {
                Ok(reply) => assert!(reply == bytes, "seed {seed}"),
                Err(error) => {
                    assert_ne!(error.kind(), Some(ErrorKind::Protocol), "{seed}: {error}")
                }
            }
        }
        pair.set_faults(|_| {});
        pair.assert_nothing_is_left();
        assert!(pair.peer.call(ECHO, &bytes).wait().unwrap() == bytes, "seed {seed}");
    }
    assert!(outcomes.iter().all(|count| *count > 40), "{outcomes:?}");
}

#[test]
fn live_peer_that_keeps_a_recalled_grant_is_dropped() {
    let pair = Pair::new(1, SimFabric::ReadWrite);
    pair.set_faults(|it| (it.late_completions, it.lateness) = (1.0, 1_000_000 * SECOND));
    let source = pair.client.expose_read(pattern(1, LEN)).unwrap();
    pair.peer.call(DETACH, &source.handle()).wait().unwrap();
    pair.sim.sleep(100 * SECOND).unwrap();
    assert_eq!(pair.counters().links, 1);
    drop(source);
    pair.sim.sleep(100 * SECOND).unwrap();
    assert_eq!(pair.counters().links, 0);
}

#[test]
fn long_message_may_outlast_peer_timeout_for_as_long_as_its_pull_gets_further() {
    const SWAP: Rpc<(Bytes, usize), Bytes> = Rpc::new("advances.swap");
    for (request, reply) in [(60 << 20, 0), (0, 60 << 20)] {
        let sim = Sim::with_fabric(1, SimFabric::ReadOnly);
        let engine = || sim.engine().configure(|config| config.limits.peer_timeout = SECOND);
        let (server, client) =
            (engine().listen("sim://").build().unwrap(), engine().build().unwrap());
        server.register(SWAP, async |_, (_, len)| Ok(vec![0; len].into())).unwrap();
        let (peer, args) = (client.peer(server.addr()).unwrap(), (vec![0; request].into(), reply));
        // The pull has 15 fragments, which end at any time within `lateness`.
        let call = |lateness| {
            let mut faults = SimFaults::default();
            (faults.late_completions, faults.lateness) = (1.0, lateness);
            sim.set_faults(faults);
            let began = sim.elapsed();
            (peer.call(SWAP, &args).wait().map(|it| it.len()), sim.elapsed() - began)
        };
        let (slow, took) = call(3 * SECOND);
        assert_eq!(slow.unwrap(), reply);
        assert!(took > 2 * SECOND, "{took:?}");
        let (stuck, took) = call(1_000_000 * SECOND);
        assert_eq!(stuck.unwrap_err().kind(), Some(ErrorKind::Disconnected));
        assert!(took < 2 * SECOND, "{took:?}");
    }
}
