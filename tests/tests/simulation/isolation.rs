//! A client that stops, or asks for everything, leaves the others their share.

use std::time::Duration;

use petasos::{Config, ErrorKind, RemoteRead, Rpc, Sim};
use petasos_tests::rig::until;

use crate::service::*;

const LEN: usize = 64 * CHUNK;

/// Has one client stop in `count` calls, and checks that another's is served, within `time`.
fn stop_one(configure: fn(&mut Config), rpc: Rpc<RemoteRead, usize>, count: u64, time: Duration) {
    let sim = Sim::new(1);
    let server = Host::start(&sim, configure).with_workers();
    let [stopped, healthy] = [(); 2].map(|()| server.client(&sim));
    let [stuck, data] = [&stopped, &healthy].map(|it| it.host.engine.expose_read(vec![1; LEN]));
    let (stuck, data) = (stuck.unwrap(), data.unwrap());
    let calls = stopped.stop_in_calls((&sim, &server), rpc, &stuck.handle(), count);

    assert_eq!(healthy.peer.call(rpc, &data.handle()).timeout(time).wait(), Ok(LEN));
    assert!(!calls.iter().any(|call| call.is_finished()));
    sim.heal();
    calls.into_iter().for_each(|call| assert_eq!(call.wait(), Ok(LEN)));
    server.assert_idle();
}

#[test]
fn stopped_client_that_holds_a_pool_does_not_keep_it_from_others() {
    stop_one(|_| {}, READ, 20, SECOND / 2);
}

#[test]
fn stopped_client_that_holds_every_place_does_not_keep_others_out() {
    stop_one(|config| config.limits.max_calls = 2, READ, 20, SECOND / 2);
}

#[test]
fn stopped_client_that_holds_every_worker_does_not_keep_others_out() {
    stop_one(|_| {}, READ_BLOCKING, 6, 20 * SECOND);
}

#[test]
fn client_that_never_answers_a_callback_does_not_keep_the_pool_from_others() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let [mute, healthy] = [(); 2].map(|()| server.client(&sim));
    let _calls = [(); 20].map(|()| mute.peer.call(HOLD, &(HOUR / 2)).start());
    until(&server.engine, || server.pool.available() == 0);
    healthy.peer.call(HOLD, &Duration::ZERO).timeout(SECOND / 2).wait().unwrap();
}

#[test]
fn client_whose_handles_lead_to_a_stopped_engine_does_not_keep_the_pool_from_others() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.bulk.follow_handles = true);
    let [stopped, broker, healthy] = [(); 3].map(|()| server.client(&sim));
    let [stuck, data] = [&stopped, &healthy].map(|it| it.host.engine.expose_read(vec![1; LEN]));
    let (stuck, data) = (stuck.unwrap(), data.unwrap());
    assert_eq!(broker.peer.call(READ, &stuck.handle()).wait(), Ok(LEN));
    sim.partition(&stopped.host.engine, &server.engine).unwrap();
    let calls = [(); 20].map(|()| broker.peer.call(READ, &stuck.handle()).start());
    until(&server.engine, || server.pool.available() == 0);

    assert_eq!(healthy.peer.call(READ, &data.handle()).timeout(SECOND / 2).wait(), Ok(LEN));
    sim.heal();
    calls.into_iter().for_each(|call| assert_eq!(call.wait(), Ok(LEN)));
    server.assert_idle();
}

#[test]
fn stand_ins_take_at_most_a_quarter_of_the_byte_budget() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| {
        (config.limits.max_message_size, config.limits.max_buffered) = (0, 8 * CHUNK as u64);
    });
    let clients = [(); 3].map(|()| server.client(&sim));
    let calls = clients.each_ref().map(|client| {
        let calls = [(); BUFFERS].map(|()| client.peer.call(HOLD, &(HOUR / 2)).start());
        sim.sleep(SECOND).unwrap();
        calls
    });
    assert_eq!(clients.each_ref().map(|client| client.host.serving()), [4, 2, 0]);
    drop(calls);
    server.assert_idle();
}

#[test]
fn call_waits_for_one_turn_of_a_greedy_client_and_not_for_its_queue() {
    let nap = 10 * MILLISECOND;
    for (rpc, max_calls) in [(NAP, 2), (HOLD, 1024)] {
        let sim = Sim::new(1);
        let server = Host::start(&sim, |config| config.limits.max_calls = max_calls);
        let [greedy, modest] = [(); 2].map(|()| server.client(&sim));
        let _calls = [(); 200].map(|()| greedy.peer.call(rpc, &nap).start());
        until(&server.engine, || server.serving() == 200);
        modest.peer.call(rpc, &nap).timeout(4 * nap).wait().unwrap();
    }
}

#[test]
fn notices_for_a_stopped_client_leave_room_for_other_operations() {
    const SUBSCRIBE: Rpc<(), ()> = Rpc::new("isolation.subscribe");
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| config.limits.max_pending = 100);
    let subscribe = async |call: petasos::Call, ()| {
        call.engine().sleep(SECOND).await?;
        (0..1000).for_each(|_| drop(call.peer().notify(NAP, &Duration::ZERO).start()));
        Ok(())
    };
    server.engine.register(SUBSCRIBE, subscribe).unwrap();
    let [stopped, healthy] = [(); 2].map(|()| server.client(&sim));
    let _call = stopped.peer.call(SUBSCRIBE, &()).start();
    until(&server.engine, || server.serving() == 1);
    sim.partition(&stopped.host.engine, &server.engine).unwrap();
    until(&server.engine, || server.engine.stats().counters.one_way_calls_lost > 0);

    let calls = [(); 40].map(|()| healthy.peer.call(NAP, &SECOND).start());
    calls.into_iter().for_each(|call| call.wait().unwrap());
}

#[test]
fn long_requests_of_one_client_leave_bytes_for_another() {
    const KEEP: Rpc<petasos::Bytes, ()> = Rpc::new("isolation.keep");
    let sim = Sim::new(1);
    let server = Host::start(&sim, |config| {
        (config.limits.max_message_size, config.limits.max_buffered) = (64 << 10, 128 << 10);
    });
    server.engine.register(KEEP, async |call, _| call.engine().sleep(SECOND).await).unwrap();
    let [greedy, other, modest] = [(); 3].map(|()| server.client(&sim));
    let flood = |client: &Client| {
        let calls = [(); 8].map(|()| client.peer.call(KEEP, &vec![0; 8 << 10].into()).start());
        sim.sleep(10 * MILLISECOND).unwrap();
        calls
    };
    let (_first, second) = (flood(&greedy), flood(&other));
    modest.peer.call(KEEP, &vec![0; 16 << 10].into()).wait().unwrap();
    let refusal = second.into_iter().find_map(|call| call.wait().err()).unwrap();
    assert_did_not_run(refusal, ErrorKind::Exhausted, "max_buffered");
}
