//! Calls, their replies and their errors.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use petasos::{Bytes, CallError, ErrorKind, Rpc};
use serde::{Deserialize, Serialize};

use super::{ECHO, failure, serve_echo};
use crate::data::{assert_same, pattern};
use crate::rig::{Mode, Rig, until};

pub fn arguments_and_replies_of_any_size_arrive_whole(rig: &Rig) {
    let pair = rig.pair();
    serve_echo(&pair.server);
    let near = |size: usize| size - 48..size + 8;
    let sizes =
        (0..130).chain(near(1 << 10)).chain([4060, 4096, 16_384, 65_536, 262_144, (3 << 20) + 1]);
    let calls =
        sizes.map(|size| (size, pair.peer.call(ECHO, &pattern(size as u64, size).into()).start()));
    for (size, call) in calls.collect::<Vec<_>>() {
        assert_same(&call.wait().unwrap(), &pattern(size as u64, size), size);
    }
    pair.assert_idle();
}

pub fn wait_await_and_start_agree(rig: &Rig) {
    let pair = rig.pair();
    serve_echo(&pair.server);
    let bytes = Bytes::from(&b"hello"[..]);
    assert_eq!(pair.peer.call(ECHO, &bytes).wait().unwrap(), bytes);
    let awaited = pair.client.block_on(async { pair.peer.call(ECHO, &bytes).await });
    assert_eq!(awaited.unwrap().unwrap(), bytes);
    let started = pair.peer.call(ECHO, &bytes).start();
    pair.until(|| started.is_finished());
    assert_eq!(started.wait().unwrap(), bytes);

    if matches!(rig.mode, Mode::Background | Mode::Spin) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let task = runtime.spawn(pair.peer.call(ECHO, &bytes).start());
        assert_eq!(runtime.block_on(task).unwrap().unwrap(), bytes);
    }
}

pub fn calls_beyond_the_credits_wait_and_start_in_order(rig: &Rig) {
    const NEXT: Rpc<(), u64> = Rpc::new("test.next");
    let pair = rig.pair_with(|config| config.limits.max_calls_per_peer = 64);
    let counter = Arc::new(AtomicU64::new(0));
    pair.server.register(NEXT, async move |_, ()| Ok(counter.fetch_add(1, SeqCst))).unwrap();
    let calls: Vec<_> = (0..1000).map(|_| pair.peer.call(NEXT, &()).start()).collect();
    assert!(calls.into_iter().map(|call| call.wait().unwrap()).eq(0..1000));
    pair.assert_idle();
}

pub fn application_errors_keep_their_type(rig: &Rig) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Missing(String);
    const FIND: Rpc<String, u64, Missing> = Rpc::new("test.find");
    let pair = rig.pair();
    pair.server.register(FIND, async |_, name| Err(Missing(name))).unwrap();
    assert_eq!(
        pair.peer.call(FIND, &"key".into()).wait(),
        Err(CallError::App(Missing("key".into())))
    );
}

pub fn mismatched_definitions_are_errors_that_name_the_rpc(rig: &Rig) {
    const SQUARE: Rpc<u32, u32> = Rpc::new("test.square").version(2);
    let pair = rig.pair();
    pair.server.register(SQUARE, async |_, number| Ok(number * number)).unwrap();
    let peer = &pair.peer;
    let short = Rpc::<u8, u32>::new("test.square").version(2);
    let long = Rpc::<u64, u32>::new("test.square").version(2);
    for error in [
        failure(
            peer.call(Rpc::<(), ()>::new("test.squares"), &()).wait(),
            ErrorKind::UnknownRpc,
            "no handler",
        ),
        failure(
            peer.call(SQUARE.version(3), &1).wait(),
            ErrorKind::VersionMismatch,
            "version 3 of it, and the peer version 2",
        ),
        failure(peer.call(short, &1).wait(), ErrorKind::Encoding, "end too early"),
        failure(peer.call(long, &1).wait(), ErrorKind::Encoding, "4 bytes are left over"),
    ] {
        assert!(error.to_string().contains("\"test.square") && !error.may_have_run(), "{error}");
    }
    let other_reply = Rpc::<u32, u8>::new("test.square").version(2);
    assert!(
        failure(peer.call(other_reply, &1).wait(), ErrorKind::Encoding, "the reply").may_have_run()
    );
    assert_eq!(peer.call(SQUARE, &7).wait(), Ok(49));
    pair.assert_idle();
}

pub fn messages_over_the_limit_are_refused_and_the_link_lives(rig: &Rig) {
    const MAKE: Rpc<u64, Bytes> = Rpc::new("test.make");
    let server = rig.server(|config| config.limits.max_message_size = 100_000);
    let client =
        rig.builder().configure(|config| config.limits.max_message_size = 50_000).build().unwrap();
    let peer = client.peer(server.addr()).unwrap();
    serve_echo(&server);
    server.register(MAKE, async |_, len| Ok(pattern(0, len as usize).into())).unwrap();
    assert_eq!(peer.call(MAKE, &50_000).wait().unwrap().len(), 50_000);
    let link = peer.info().unwrap().id();
    let request = peer.call(ECHO, &vec![0; 110_000].into()).wait();
    assert!(!failure(request, ErrorKind::TooLarge, "max_message_size").may_have_run());
    assert!(
        failure(peer.call(MAKE, &60_000).wait(), ErrorKind::TooLarge, "the reply").may_have_run()
    );
    assert_eq!(peer.call(MAKE, &1).wait().unwrap().len(), 1);
    assert_eq!(peer.info().unwrap().id(), link);
}

pub fn oversized_one_way_call_arrives_though_it_and_its_engine_are_dropped(rig: &Rig) {
    const STORE: Rpc<Bytes, ()> = Rpc::new("test.store");
    let server = rig.server(|_| {});
    let stored = Arc::new(Mutex::new(Vec::new()));
    let list = stored.clone();
    server.register(STORE, async move |_, bytes| Ok(list.lock().unwrap().push(bytes))).unwrap();
    let client = rig
        .builder()
        .configure(|config| config.limits.linger = crate::rig::PATIENCE)
        .build()
        .unwrap();
    let peer = client.peer(server.addr()).unwrap();
    let sizes = [5 << 20, 3];
    sizes.into_iter().for_each(|size| drop(peer.notify(STORE, &pattern(1, size).into()).start()));
    drop(client);
    until(&server, || stored.lock().unwrap().len() == 2);
    for (bytes, size) in stored.lock().unwrap().iter().zip(sizes) {
        assert_same(bytes, &pattern(1, size), size);
    }
}

pub fn threads_share_an_engine(rig: &Rig) {
    let pair = rig.pair();
    serve_echo(&pair.server);
    thread::scope(|scope| {
        for seed in 0..4 {
            let peer = &pair.peer;
            scope.spawn(move || {
                for size in 0..50 {
                    let bytes = pattern(seed, size).into();
                    assert_eq!(peer.call(ECHO, &bytes).wait().unwrap(), bytes);
                }
            });
        }
    });
    pair.assert_idle();
}

pub fn statistics_count_calls_and_errors(rig: &Rig) {
    const ODD: Rpc<u8, (), ()> = Rpc::new("test.odd");
    let pair = rig.pair();
    pair.server
        .register(ODD, async |_, number| if number % 2 == 1 { Ok(()) } else { Err(()) })
        .unwrap();
    assert_eq!((0..5).filter(|number| pair.peer.call(ODD, number).wait().is_ok()).count(), 2);
    assert!(pair.peer.call(ECHO, &Bytes::default()).wait().is_err());
    let (served, made) = (pair.server.stats(), pair.client.stats().counters);
    let rpcs: Vec<_> = served.rpcs.iter().map(|rpc| (rpc.name, rpc.calls, rpc.errors)).collect();
    assert_eq!(rpcs, [("test.odd", 5, 3)]);
    assert_eq!((made.calls_started, made.calls_failed, served.counters.calls_refused), (6, 1, 1));
}
