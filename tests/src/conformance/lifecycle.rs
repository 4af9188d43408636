//! Peers that come and go, and shutting down.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{Bytes, ErrorKind, PeerEvent, Rpc};

use super::{ECHO, HOLD, Held, failure, refusal, serve_echo};
use crate::rig::{PATIENCE, Rig, until};

pub fn server_sees_peers_come_and_go_and_can_call_them(rig: &Rig) {
    let (server, client) = (rig.server(|_| {}), rig.drive(rig.builder()));
    let events = Arc::new(Mutex::new(Vec::new()));
    let list = events.clone();
    server.on_peer_event(move |event| list.lock().unwrap().push(event)).unwrap();
    serve_echo(&server);
    serve_echo(&client);
    let to_server = client.peer(server.addr()).unwrap();
    to_server.call(ECHO, &Bytes::default()).wait().unwrap();
    let Some(PeerEvent::Connected { peer, info, .. }) = events.lock().unwrap().pop() else {
        panic!("no event")
    };
    assert!(info.addr().is_empty());
    assert_eq!(peer.call(ECHO, &vec![1].into()).wait().unwrap()[..], [1]);

    drop(client);
    // The call is what tells a transport without connections that the peer has gone.
    assert!(peer.call(ECHO, &Bytes::default()).wait().is_err());
    until(&server, || !events.lock().unwrap().is_empty());
    assert!(
        matches!(&events.lock().unwrap()[..], [PeerEvent::Disconnected { info: gone, .. }] if gone.id() == info.id())
    );
    assert!(
        !failure(
            peer.call(ECHO, &Bytes::default()).wait(),
            ErrorKind::Disconnected,
            "link has ended"
        )
        .may_have_run()
    );
}

pub fn shutdown_refuses_new_calls_and_drains_the_rest(rig: &Rig) {
    let pair = rig.pair();
    let held = Held::serve(&pair.server);
    let running = pair.peer.call(HOLD, &1).start();
    pair.until(|| held.tags() == [1]);
    pair.server.shutdown(PATIENCE);
    assert!(
        !failure(pair.peer.call(HOLD, &2).wait(), ErrorKind::ShutDown, "shutting down")
            .may_have_run()
    );
    held.release();
    assert_eq!(running.wait(), Ok(1));
    pair.server.closed().wait().unwrap();
    refusal(pair.server.expose_read(vec![0]), ErrorKind::ShutDown, "shut down");
}

pub fn shutdown_from_a_handler_cancels_what_outlasts_the_grace_period(rig: &Rig) {
    const STOP: Rpc<(), ()> = Rpc::new("test.stop");
    const STUCK: Rpc<(), ()> = Rpc::new("test.stuck");
    let (pair, resource) = (rig.pair_with(|config| config.limits.linger = PATIENCE), Arc::new(()));
    let owned = resource.clone();
    pair.server
        .register(STUCK, async move |_, ()| {
            let _owned = owned;
            std::future::pending().await
        })
        .unwrap();
    pair.server
        .register(STOP, async |call, ()| Ok(call.engine().shutdown(Duration::from_millis(20))))
        .unwrap();
    let [stuck, stop] = [STUCK, STOP].map(|rpc| pair.peer.call(rpc, &()).start());
    stop.wait().unwrap();
    assert!(failure(stuck.wait(), ErrorKind::ShutDown, "shutting down").may_have_run());
    pair.until(|| Arc::strong_count(&resource) == 1);
}

pub fn dropping_an_engine_ends_its_operations_and_frees_its_memory(rig: &Rig) {
    let crate::rig::Pair { peer, client, server } = rig.pair();
    let held = Held::serve(&server);
    let (call, exposed) = (peer.call(HOLD, &1).start(), client.expose_write(vec![5; 10]).unwrap());
    until(&client, || held.tags() == [1]);
    drop(client);
    assert!(failure(call.wait(), ErrorKind::ShutDown, "dropped").may_have_run());
    assert!(!failure(peer.call(HOLD, &2).wait(), ErrorKind::ShutDown, "dropped").may_have_run());
    assert_eq!(exposed.reclaim().wait().unwrap(), [5; 10]);
}

pub fn old_peer_reaches_a_restarted_server_and_old_handles_do_not(rig: &Rig) {
    let crate::rig::Pair { peer, client: _client, server } = rig.pair();
    let (addr, exposed) = (server.addr().clone(), server.expose_read(vec![1; 100]).unwrap());
    peer.pull(&exposed.handle(), vec![0; 100]).wait().unwrap();
    drop(server);
    if rig.picks_its_address {
        let restarted = rig.builder().listen(&addr).build();
        return drop(refusal(restarted, ErrorKind::InvalidInput, "picks its own address"));
    }
    let server = rig.drive(rig.builder().listen(&addr));
    serve_echo(&server);
    let _same_slot = server.expose_read(vec![2; 100]).unwrap();
    // The first call may go out on the old link, and is not replayed.
    let echo = || peer.call(ECHO, &Bytes::default()).wait();
    echo().or_else(|_| echo()).unwrap();
    refusal(peer.pull(&exposed.handle(), vec![0; 100]).wait(), ErrorKind::Revoked, "restarted");
}

pub fn only_peers_with_the_secret_reach_handlers_or_memory(rig: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let file = |text: &str| {
        let path = folder.path().join(text.len().to_string());
        std::fs::write(&path, text).unwrap();
        Some(path)
    };
    let server = rig.server(|config| config.secret_file = file("correct horse battery"));
    serve_echo(&server);
    let exposed = server.expose_read(vec![1]).unwrap();
    let connect = |secret_file| {
        let client =
            rig.builder().configure(|config| config.secret_file = secret_file).build().unwrap();
        let peer = client.peer(server.addr()).unwrap();
        (peer.call(ECHO, &Bytes::default()).wait(), peer.pull(&exposed.handle(), vec![0]).wait())
    };
    for wrong in [None, file("a guess of sufficient length")] {
        let (call, pull) = connect(wrong);
        assert!(!failure(call, ErrorKind::PermissionDenied, "secret_file").may_have_run());
        refusal(pull, ErrorKind::PermissionDenied, "secret_file");
    }
    assert_eq!(server.stats().rpcs[0].calls, 0);
    assert_eq!(connect(file("correct horse battery\r\n")), (Ok(Bytes::default()), Ok(vec![1])));
}
