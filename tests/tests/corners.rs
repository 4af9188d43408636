//! Corners of the engine that take one transport, or one exact order of events, to reach.

use std::sync::mpsc;
use std::time::Duration;

use petasos::{
    CallError, Engine, ErrorKind, FileRange, Limits, Method, PeerEvent, Rpc, Sim, SimFabric,
    SimFaults,
};
use petasos_tests::rig::{Mode, PATIENCE, Rig, is_idle, until};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[test]
fn empty_push_may_overtake_a_long_one() {
    let pair = Rig::new("shm://", Mode::Background).pair();
    let sink = pair.server.expose_write(vec![0; 2 << 20]).unwrap();
    let push = |len| pair.peer.push(vec![7; len], &sink.handle()).method(Method::Messages).start();
    let (long, empty) = (push(2 << 20), push(0));
    empty.wait().unwrap();
    long.wait().unwrap();
    assert!(sink.reclaim().wait().unwrap() == vec![7; 2 << 20]);
}

#[test]
fn control_frame_that_finds_the_ring_full_leaves_once_there_is_room() {
    const HOLD: Rpc<(), ()> = Rpc::new("hold");
    // One of these counts fills the ring exactly. No heartbeat may come to the rescue.
    for count in 250..=256 {
        let never = Duration::from_secs(3600);
        let builder = || {
            Engine::builder().background(false).configure(|config| {
                (config.limits.peer_timeout, config.limits.connect_timeout) = (never, never);
            })
        };
        let (server, client) = (builder().listen("shm://").build().unwrap(), builder().build());
        let client = client.unwrap();
        server.register(HOLD, async |call, ()| call.cancelled().await).unwrap();
        // With a descriptor, an engine prepares for sleep after each of its rounds.
        let _descriptor = client.descriptor().unwrap();
        let step = |engine: &Engine| engine.progress(Duration::ZERO).unwrap();
        let settle = || while step(&server) | step(&client) | step(&server) | step(&client) {};

        let peer = client.peer(server.addr()).unwrap();
        let mut calls = vec![peer.call(HOLD, &()).start()];
        settle();
        calls.extend((1..count).map(|_| peer.call(HOLD, &()).start()));
        while step(&client) {}
        drop(calls.swap_remove(0));
        settle();
        assert_eq!(server.stats().counters.serving, count - 1);
    }
}

#[test]
fn transfers_into_boundless_files_fail_together() {
    let pair = Rig::new("tcp://", Mode::Manual).pair();
    let source = pair.server.expose_read(vec![7; 100]).unwrap();
    drop(pair.server);
    let boundless = || FileRange::new(tempfile::tempfile().unwrap(), 0..u64::MAX);
    for pull in [(); 2].map(|()| pair.peer.pull(&source.handle(), boundless()).start()) {
        assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Unreachable);
    }
    assert!(is_idle(&pair.client));
}

#[test]
fn stalled_readers_of_a_file_do_not_hold_up_its_owner() {
    let rig = Rig::new("shm://", Mode::Manual);
    let owner = rig.server(|config| config.limits.peer_timeout = 2 * PATIENCE);
    let file = || FileRange::new(tempfile::tempfile().unwrap(), 0..32 << 20);
    let source = file();
    source.file().set_len(source.len()).unwrap();
    let source = owner.expose_read(source).unwrap();

    let reader = rig.builder().configure(|config| config.limits.bulk_window = 32 << 20);
    let reader = reader.build().unwrap();
    let peer = reader.peer(owner.addr()).unwrap();
    peer.pull(&source.handle().slice(..1).unwrap(), vec![0]).wait().unwrap();
    // The reader asks for all of it, and makes no progress from here on.
    let _stalled = peer.pull(&source.handle(), vec![0; 32 << 20]).start();
    reader.flush();
    until(&owner, || owner.stats().counters.pieces == 64);

    let small = owner.expose_read(vec![7; 100]).unwrap();
    let copy = owner.local_peer().unwrap().pull(&small.handle(), file());
    let copy = copy.timeout(Duration::from_secs(20)).wait().unwrap();
    assert_eq!(copy.file().metadata().unwrap().len(), 100);
}

#[test]
fn wait_for_cancellation_that_times_out_is_an_error() {
    const WATCH: Rpc<(), ()> = Rpc::new("watch");
    let pair = Rig::new("tcp://", Mode::Background).pair();
    let brief = Duration::from_millis(1);
    pair.server
        .register(WATCH, async move |call, ()| call.cancelled().timeout(brief).await)
        .unwrap();
    let result = pair.peer.call(WATCH, &()).wait();
    assert!(matches!(result, Err(CallError::App(error)) if error.kind() == ErrorKind::TimedOut));
}

#[test]
fn descriptor_made_after_a_deadline_is_readable_at_once() {
    let engine = Engine::builder().background(false).build().unwrap();
    let nap = Duration::from_millis(50);
    let _overdue = engine.sleep(nap).start();
    std::thread::sleep(nap);
    let descriptor = engine.descriptor().unwrap();
    let watched = &mut [PollFd::new(&descriptor, PollFlags::IN)];
    assert_eq!(poll(watched, Some(&Timespec::default())), Ok(1));
}

#[test]
fn file_open_for_appending_is_not_written_in_the_wrong_place() {
    let pair = Rig::new("tcp://", Mode::Background).pair();
    let source = pair.server.expose_read(*b"new").unwrap();
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, "old").unwrap();
    let file = std::fs::File::options().append(true).open(&path).unwrap();
    let error = pair.peer.pull(&source.handle(), FileRange::new(file, 0..3)).wait().unwrap_err();
    assert!(error.to_string().contains("open for appending"), "{error}");
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
}

#[test]
fn waits_that_gave_up_do_not_pile_up_in_an_empty_pool() {
    let engine = Engine::new().unwrap();
    let pool = engine.pool(1, 64).unwrap();
    let (held, patient) = (pool.try_get().unwrap(), pool.get().start());
    (0..1000).for_each(|_| drop(pool.get().start()));
    let text = format!("{pool:?}");
    let queued = text.split_once("queued: ").unwrap().1.trim_end_matches(" }");
    assert!(queued.parse::<usize>().unwrap() < 50, "{text}");
    drop(held);
    assert_eq!(patient.wait().unwrap().len(), 64);
}

#[test]
fn scope_ends_though_a_live_peer_never_gives_its_loan_back() {
    let sim = Sim::with_fabric(1, SimFabric::FencedByClose);
    let owner = sim.engine().listen("sim://owner").build().unwrap();
    let reader = sim.engine().build().unwrap();
    let mut faults = SimFaults::default();
    (faults.late_completions, faults.lateness) = (1.0, Duration::from_secs(24 * 3600));
    sim.set_faults(faults);

    let pull = owner.with_exposed(&[7; 4096], |handle| {
        let pull = reader.peer(owner.addr()).unwrap().pull(&handle, vec![0; 4096]);
        let pull = pull.timeout(Duration::MAX).start();
        sim.sleep(Duration::from_secs(1)).unwrap();
        assert_eq!(owner.stats().counters.pieces, 1);
        pull
    });
    assert!(sim.elapsed() < 2 * Limits::default().peer_timeout, "{:?}", sim.elapsed());
    let error = pull.unwrap().wait().unwrap_err();
    assert!(error.to_string().contains("did not let go"), "{error}");
}

#[test]
fn push_that_was_given_up_does_not_undo_a_later_one() {
    let rig = Rig::new("shm://", Mode::Manual);
    let (owner, client) = (rig.listening().build().unwrap(), rig.client());
    let sink = owner.expose_write(vec![0; 8 << 20]).unwrap();
    let peer = client.peer(owner.addr()).unwrap();
    let step = |engine: &Engine| engine.progress(Duration::ZERO).unwrap();
    let push = |offset: u64, byte, len| {
        peer.push(vec![byte; len], &sink.handle().slice(offset..).unwrap()).start()
    };
    let finish = |push: petasos::Pending<Vec<u8>>| {
        client.flush();
        while step(&owner) | step(&client) | !push.is_finished() {}
        push.wait().unwrap();
    };
    finish(push(0, 1, 1));

    let given_up = push(0, 2, 8 << 20);
    step(&owner);
    drop(given_up);
    // Here the second piece of that push begins, which the owner has yet to read.
    finish(push(4 << 20, 3, 4096));
    assert!(sink.reclaim().wait().unwrap()[4 << 20..][..4096] == [3; 4096]);
}

#[test]
fn unregistering_drops_the_handler_even_from_inside_it() {
    const LEAVE: Rpc<bool, ()> = Rpc::new("leave");
    let pair = Rig::new("shm://", Mode::Background).pair();
    for from_inside in [false, true] {
        let state = std::sync::Arc::new(());
        let held = state.clone();
        let handler = async move |call: petasos::Call, leave| {
            let _held = held;
            if leave { call.engine().unregister(LEAVE) } else { Ok(()) }
        };
        pair.server.register(LEAVE, handler).unwrap();
        pair.peer.call(LEAVE, &from_inside).wait().unwrap();
        if !from_inside {
            pair.server.unregister(LEAVE).unwrap();
        }
        assert_eq!(std::sync::Arc::strong_count(&state), 1);
        let error = petasos::Error::from(pair.peer.call(LEAVE, &false).wait().unwrap_err());
        assert_eq!(error.kind(), ErrorKind::UnknownRpc);
    }
}

#[test]
fn call_that_comes_while_a_server_is_being_prepared_waits_for_its_handler() {
    const EARLY: Rpc<(), ()> = Rpc::new("corners.early");
    let (client, mut call) = (Engine::new().unwrap(), None);
    let _server = Engine::builder().listen("tcp://").build_with(|server| {
        let peer = client.peer(server.addr())?;
        call = Some(peer.call(EARLY, &()).start());
        let impatient = peer.call(EARLY, &()).timeout(Duration::from_millis(100)).wait();
        assert_eq!(impatient.unwrap_err().kind(), Some(ErrorKind::TimedOut));
        server.register(EARLY, async |_, ()| Ok(()))
    });
    assert_eq!(call.unwrap().wait(), Ok(()));
}

#[test]
fn handler_that_keeps_its_responders_is_dropped_with_its_engine() {
    const KEEP: Rpc<(), ()> = Rpc::new("corners.keep");
    let pair = Rig::new("shm://", Mode::Background).pair();
    let kept = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let watcher = std::sync::Arc::downgrade(&kept);
    let keep = move |_, (), responder| kept.lock().unwrap().push(responder);
    pair.server.register_deferred(KEEP, keep).unwrap();
    let _call = pair.peer.call(KEEP, &()).start();
    pair.until(|| !watcher.upgrade().unwrap().lock().unwrap().is_empty());
    drop(pair);
    assert_eq!(watcher.strong_count(), 0);
}

#[test]
fn engine_cannot_get_both_a_descriptor_and_a_background_thread() {
    let built = Engine::builder().build_with(|engine| engine.descriptor().map(drop));
    assert_eq!(built.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn growing_crowd_on_udp_sheds_the_peer_that_is_silent_and_no_other() {
    const WHO: Rpc<(), ()> = Rpc::new("who");
    let rig = Rig::new("udp://127.0.0.1:0", Mode::Background);
    let server = rig.server(|config| config.limits.peer_timeout = Duration::from_secs(4));
    let ((came, arrivals), (left, departures)) = (mpsc::channel(), mpsc::channel());
    server.register(WHO, async move |call, ()| Ok(_ = came.send(call.caller().id()))).unwrap();
    let observer = move |event| {
        if let PeerEvent::Disconnected { info, .. } = event {
            let _ = left.send(info.id());
        }
    };
    server.on_peer_event(observer).unwrap();
    let join = |background| {
        let engine = rig.builder().background(background).build().unwrap();
        let peer = engine.peer(server.addr()).unwrap();
        peer.call(WHO, &()).wait().unwrap();
        (engine, peer)
    };
    let silent = join(false);
    // Otherwise the reply that it has not acknowledged would give it away, two minutes later.
    silent.0.sleep(Duration::from_millis(10)).wait().unwrap();
    let crowd: Vec<_> = (0..64).map(|_| join(true)).collect();

    assert_eq!(departures.recv_timeout(PATIENCE).ok(), arrivals.recv().ok());
    crowd.iter().for_each(|(_, peer)| peer.call(WHO, &()).wait().unwrap());
    assert_eq!((departures.try_recv().ok(), server.stats().counters.links), (None, 64));
}
