//! The limits on peers, pending operations and time: a clear refusal, and then service again.

use std::time::Duration;

use petasos::{Engine, ErrorKind, Limits, Rpc, Sim};

/// Returns the time that the call has left.
const REMAINING: Rpc<(), Duration> = Rpc::new("simulation.remaining");

fn engine(sim: &Sim, limit: impl FnOnce(&mut Limits)) -> Engine {
    let engine =
        sim.engine().listen("sim://").configure(|it| limit(&mut it.limits)).build().unwrap();
    engine.register(REMAINING, async |call, ()| Ok(call.remaining())).unwrap();
    engine
}

#[test]
fn peer_beyond_the_limit_is_refused_until_another_leaves() {
    let sim = Sim::new(1);
    let server = engine(&sim, |limits| limits.max_peers = 2);
    let clients = [(); 3].map(|()| engine(&sim, |_| {}));
    let peers = clients.each_ref().map(|client| client.peer(server.addr()).unwrap());
    let [first, second, third] = peers.each_ref().map(|peer| peer.call(REMAINING, &()).wait());
    assert!(first.is_ok() && second.is_ok());
    let error = third.unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::Exhausted));
    assert!(error.to_string().contains("max_peers"), "{error}");
    clients[0].shutdown(Duration::ZERO);
    sim.sleep(Duration::from_secs(1)).unwrap();
    peers[2].call(REMAINING, &()).wait().unwrap();
}

#[test]
fn operation_beyond_the_limit_is_refused_until_another_ends() {
    let sim = Sim::new(1);
    let (server, client) = (engine(&sim, |_| {}), engine(&sim, |limits| limits.max_pending = 2));
    let peer = client.peer(server.addr()).unwrap();
    let [first, second, third] = [(); 3].map(|()| peer.call(REMAINING, &()).start());
    let error = third.wait().unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::Exhausted));
    assert!(error.to_string().contains("max_pending"), "{error}");
    assert!(first.wait().is_ok() && second.wait().is_ok());
    peer.call(REMAINING, &()).wait().unwrap();
}

#[test]
fn caller_cannot_give_a_handler_more_time_than_the_server_allows() {
    let (sim, most) = (Sim::new(1), Duration::from_secs(60));
    let (server, client) = (engine(&sim, |it| it.max_call_time = most), engine(&sim, |_| {}));
    let call = client.peer(server.addr()).unwrap().call(REMAINING, &());
    assert_eq!(call.timeout(Duration::MAX).wait(), Ok(most));
}
