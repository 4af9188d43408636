//! What an error says of its call, and what becomes of one-way calls.

use std::time::Duration;

use petasos::{Call, CallError, Error, ErrorKind, Rpc, Sim};
use petasos_tests::rig::until;

use crate::service::*;

const RELAY: Rpc<(), ()> = Rpc::new("errors.relay");

#[test]
fn handler_that_passes_on_the_error_of_a_call_that_did_not_run_has_run() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let relay =
        async |call: Call, ()| Ok(call.engine().peer("sim://gone")?.call(RELAY, &()).await?);
    server.engine.register(RELAY, relay).unwrap();
    let client = server.client(&sim);
    let Err(CallError::App(error)) = client.peer.call(RELAY, &()).wait() else { panic!() };
    assert!(error.may_have_run() && !error.to_string().contains("did not run"), "{error}");
}

#[test]
fn expired_call_is_a_timeout_whatever_its_handler_makes_of_that() {
    const OWN: Rpc<(), (), String> = Rpc::new("errors.own");
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.max_call_time = SECOND);
    let own = async |call: Call, ()| call.engine().sleep(HOUR).await.map_err(|_| String::new());
    server.engine.register(OWN, own).unwrap();
    let client = server.client(&sim);
    // The first two end at the server, since it allows less time than the caller does.
    for timeout in [HOUR, 2 * SECOND, SECOND, 3 * MILLISECOND] {
        let own = client.peer.call(OWN, &()).timeout(timeout).wait();
        assert_eq!(own.unwrap_err().kind(), Some(ErrorKind::TimedOut));
        for rpc in [NAP, HOLD] {
            let error = client.peer.call(rpc, &HOUR).timeout(timeout).wait().unwrap_err();
            assert_eq!(error.kind(), Some(ErrorKind::TimedOut), "{error}");
            assert!(Error::from(error).may_have_run());
        }
    }
}

#[test]
fn call_whose_nested_call_is_refused_just_before_their_deadline_is_a_timeout() {
    let sim = Sim::new(1);
    let (server, client) =
        (Host::start(&sim, |_| {}), Host::start(&sim, |it| it.limits.max_calls = 1));
    let other = client.client(&sim);
    let _busy = other.peer.call(NAP, &HOUR).start();
    let peer = client.engine.peer(server.engine.addr()).unwrap();
    peer.call(NAP, &SECOND).wait().unwrap();
    let error = peer.call(HOLD, &Duration::ZERO).timeout(8 * MILLISECOND).wait().unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::TimedOut), "{error}");
}

#[test]
fn one_way_calls_outlive_the_handler_that_started_them_and_its_deadline() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.timeout = SECOND);
    let listener = Host::start(&sim, |config| config.limits.max_calls_per_peer = 2);
    let peer = server.engine.peer(listener.engine.addr()).unwrap();
    let announce = async move |call: Call, ()| {
        let send = || (0..50).for_each(|_| drop(peer.notify(NAP, &(SECOND / 10)).start()));
        send();
        call.cancelled().await?;
        Ok(send())
    };
    server.engine.register(RELAY, announce).unwrap();
    let client = server.client(&sim);
    client.peer.call(RELAY, &()).timeout(10 * MILLISECOND).wait().unwrap_err();

    sim.sleep(10 * SECOND).unwrap();
    let naps = listener.engine.stats().rpcs.into_iter().find(|it| it.name == NAP.name()).unwrap();
    assert_eq!((naps.calls, naps.errors), (100, 0));
    assert_eq!(server.engine.stats().counters.one_way_calls_lost, 0);
}

#[test]
fn one_way_calls_that_did_not_run_are_counted() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.max_calls_per_peer = 1);
    let Client { host: Host { engine, .. }, peer } = server.client(&sim);
    let lost = || {
        sim.sleep(SECOND).unwrap();
        engine.stats().counters.one_way_calls_lost
    };
    peer.notify(NAP, &Duration::ZERO).wait().unwrap();
    assert_eq!(lost(), 0);
    peer.notify(RELAY, &()).wait().unwrap();
    assert_eq!(lost(), 1, "it has no handler");

    peer.notify(NAP, &HOUR).wait().unwrap();
    drop(peer.notify(NAP, &HOUR).timeout(MILLISECOND).start());
    assert_eq!(lost(), 2, "its own timeout passed while it waited for credit");

    (0..3).for_each(|_| drop(peer.notify(NAP, &HOUR).start()));
    sim.kill(server.engine).unwrap();
    until(&engine, || engine.stats().counters.pending == 0);
    assert_eq!(lost(), 5, "their link ended");
}
