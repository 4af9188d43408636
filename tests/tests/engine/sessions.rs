//! Sessions whose transport is full, or whose peer is silent.

use std::sync::mpsc;
use std::time::Duration;

use petasos::{Engine, PeerEvent, Rpc};
use petasos_tests::rig::{Mode, PATIENCE, Rig};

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
