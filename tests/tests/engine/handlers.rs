//! When a handler begins to serve, how it waits, and when it is dropped.

use std::time::Duration;

use petasos::{CallError, Engine, ErrorKind, Rpc};
use petasos_tests::rig::{Mode, Rig};

#[test]
fn call_that_comes_while_a_server_is_being_prepared_waits_for_its_handler() {
    const EARLY: Rpc<(), ()> = Rpc::new("test.early");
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
fn handler_that_keeps_its_responders_is_dropped_with_its_engine() {
    const KEEP: Rpc<(), ()> = Rpc::new("test.keep");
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
fn status_lists_blocking_calls_that_run_and_that_wait() {
    const BLOCK: Rpc<(), ()> = Rpc::new("test.block");
    let pair = Rig::new("shm://", Mode::Background).pair_with(|config| config.workers = 1);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    pair.server
        .register_blocking(BLOCK, move |_, ()| Ok(_ = released.lock().unwrap().recv()))
        .unwrap();
    let calls = [(); 2].map(|()| pair.peer.call(BLOCK, &()).start());
    pair.until(|| pair.server.status().queues.waiting_for_worker == 1);
    let status = pair.server.status();
    assert_eq!((status.queues.workers_used, status.calls.unwrap().len()), (1, 2));
    drop(release);
    calls.into_iter().for_each(|call| call.wait().unwrap());
    assert_eq!(pair.server.status().calls, Some(vec![]));
}
