//! One peer, or one kind of call, cannot take what the others need.

use std::time::Duration;

use petasos::{Bytes, Engine, ErrorKind, Peer, Rpc};
use petasos_tests::rig::{Mode, Rig, until};

const MAKE: Rpc<usize, Bytes> = Rpc::new("make");
const TAKE: Rpc<Bytes, ()> = Rpc::new("take");

/// A client that runs only while it is waited on, with its link up.
fn connect(rig: &Rig, server: &Engine) -> (Engine, Peer) {
    let client = rig.client();
    let peer = client.peer(server.addr()).unwrap();
    peer.call(MAKE, &0).wait().unwrap();
    (client, peer)
}

#[test]
fn client_that_reads_no_replies_leaves_room_for_the_others() {
    let rig = Rig::new("shm://", Mode::Manual);
    let server = rig.server(|config| {
        (config.limits.max_message_size, config.limits.max_buffered) = (4 << 20, 16 << 20);
    });
    server.register(MAKE, async |_, len| Ok(vec![0; len].into())).unwrap();
    let [(stalled, stalled_peer), (other, peer)] = [(); 2].map(|()| connect(&rig, &server));
    let _unread: Vec<_> = (0..32).map(|_| stalled_peer.call(MAKE, &(1 << 20)).start()).collect();
    stalled.flush();
    until(&other, || server.stats().rpcs[0].calls == 34);
    assert_eq!(peer.call(MAKE, &(4 << 20)).wait().unwrap().len(), 4 << 20);
}

#[test]
fn half_sent_request_is_freed_at_its_deadline() {
    let rig = Rig::new("shm://", Mode::Manual);
    let server = rig.server(|config| {
        config.limits.peer_timeout = Duration::from_secs(3600);
        config.limits.connect_timeout = Duration::from_secs(8);
    });
    server.register(MAKE, async |_, _| Ok(Bytes::default())).unwrap();
    let [(_stalled, peer), (other, _)] = [(); 2].map(|()| connect(&rig, &server));
    // More than the ring holds, and one-way, so that the server does not pull it.
    let call = peer.notify(TAKE, &vec![0; 4 << 20].into()).timeout(Duration::from_secs(3)).start();
    until(&other, || server.stats().counters.buffered_bytes > 0);
    until(&other, || server.stats().counters.buffered_bytes == 0);
    assert_eq!(server.stats().counters.links, 2);
    assert_eq!(call.wait().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn handlers_can_call_their_engine_while_calls_to_it_hold_every_credit() {
    const NEST: Rpc<(u8, Bytes), usize> = Rpc::new("nest");
    let engine = Rig::new("", Mode::Manual).builder().configure(|config| {
        (config.limits.max_calls_per_peer, config.limits.max_message_size) = (4, 64 << 10);
        config.limits.timeout = Duration::from_secs(30);
    });
    let engine = engine.build().unwrap();
    let nest = async |call: petasos::Call, (depth, bytes): (u8, Bytes)| match depth {
        0 => Ok(bytes.len()),
        _ => Ok(call.engine().local_peer()?.call(NEST, &(depth - 1, bytes)).await?),
    };
    engine.register(NEST, nest).unwrap();
    let own = engine.local_peer().unwrap();
    for len in [0, 40 << 10] {
        let calls = [(); 10].map(|()| own.call(NEST, &(3, vec![0; len].into())).start());
        assert_eq!(calls.map(|call| call.wait().unwrap()), [len; 10]);
    }
}

#[test]
fn slow_handlers_in_the_progress_loop_let_another_client_in_between() {
    const GRIND: Rpc<(), ()> = Rpc::new("grind");
    let rig = Rig::new("sim://", Mode::Manual);
    let [server, greedy, modest] = [(); 3].map(|()| rig.listening().build().unwrap());
    server.register(GRIND, async |_, ()| Ok(std::thread::sleep(Duration::from_millis(3)))).unwrap();
    let ground = || server.stats().rpcs[0].calls;
    let call = |client: &Engine| client.peer(server.addr()).unwrap().call(GRIND, &()).start();
    let run_until = |condition: &dyn Fn() -> bool| {
        while !condition() {
            for engine in [&greedy, &modest, &server] {
                engine.progress(Duration::ZERO).unwrap();
            }
        }
    };
    let _first = [&greedy, &modest].map(call);
    run_until(&|| ground() == 2);

    let _flood = [&greedy; 200].map(call);
    run_until(&|| ground() > 2);
    let single = call(&modest);
    run_until(&|| single.is_finished());
    assert!(ground() < 20, "it waited for {} calls", ground());
}
