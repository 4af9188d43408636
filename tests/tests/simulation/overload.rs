//! More calls than a server can do: what it does is still wanted, and the rest are told early.

use std::time::Duration;

use petasos::{ErrorKind, Rpc, Sim};
use petasos_tests::rig::until;

use crate::service::*;

/// Has calls wait behind two that never end, and checks that nothing is left of them once their
/// caller has lost interest, by a deadline or by a drop.
fn unwanted_calls_leave(rpc: Rpc<Duration, ()>, max_calls: usize, limit: &str) {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.max_calls = max_calls).with_workers();
    let [patient, client] = [(); 2].map(|()| server.client(&sim));
    let _busy = [(); 2].map(|()| patient.peer.call(rpc, &(HOUR / 2)).start());
    until(&server.engine, || server.serving() == 2);

    let dropped = [(); 100].map(|()| client.peer.call(rpc, &HOUR).start());
    until(&server.engine, || server.serving() == 102);
    drop(dropped);
    sim.sleep(10 * MILLISECOND).unwrap();
    assert_eq!(server.serving(), 2);

    let expiring = [(); 100].map(|()| client.peer.call(rpc, &HOUR).timeout(SECOND / 5).start());
    for call in expiring {
        assert_did_not_run(call.wait().unwrap_err(), ErrorKind::TimedOut, limit);
    }
    assert_eq!((server.serving(), server.engine.stats().counters.calls_refused), (2, 200));
}

#[test]
fn unwanted_calls_stop_waiting_for_a_place() {
    unwanted_calls_leave(NAP, 2, "max_calls");
}

#[test]
fn unwanted_calls_stop_waiting_for_a_worker() {
    unwanted_calls_leave(NAP_BLOCKING, 1024, "workers");
}

#[test]
fn calls_that_wait_for_a_worker_hold_no_place() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.max_calls = 4).with_workers();
    let client = server.client(&sim);
    let _calls = [(); 50].map(|()| client.peer.call(NAP_BLOCKING, &(HOUR / 2)).start());
    client.peer.call(NAP, &Duration::ZERO).timeout(SECOND).wait().unwrap();
}

#[test]
fn overloaded_server_does_useful_work_and_refuses_the_rest_in_time() {
    const PLACES: u32 = 8;
    const CALLS: u32 = 1000;
    let (work, deadline) = (100 * MILLISECOND, 500 * MILLISECOND);
    for (load, count) in [(1.2, 1), (2.5, 1), (2.5, 5), (10.0, 3)] {
        let sim = Sim::new(1);
        let server = Host::start(&sim, |config| config.limits.max_calls = PLACES as usize);
        let clients: Vec<_> = (0..count).map(|_| server.client(&sim)).collect();
        let start = |client: &Client| {
            sim.sleep((work / PLACES).div_f64(load)).unwrap();
            client.peer.call(NAP, &work).timeout(deadline).start()
        };
        let calls: Vec<_> = clients.iter().cycle().take(CALLS as usize).map(start).collect();
        let errors: Vec<_> = calls.into_iter().filter_map(|call| call.wait().err()).collect();

        let (answered, capacity) = (CALLS as usize - errors.len(), f64::from(CALLS) / load);
        assert!(answered as f64 > 0.95 * capacity, "{answered} answered at {load} times capacity");
        errors.into_iter().for_each(|it| assert_did_not_run(it, ErrorKind::TimedOut, "max_calls"));
    }
}

#[test]
fn idle_server_starts_a_call_that_allows_less_than_its_handler_mostly_takes() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let client = server.client(&sim);
    (0..20).for_each(|_| client.peer.call(NAP, &(60 * SECOND)).wait().unwrap());
    client.peer.call(NAP, &MILLISECOND).timeout(5 * MILLISECOND).wait().unwrap();
}
