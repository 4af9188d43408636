//! Calls that wait for each other, with too few credits, places, workers or buffers to go round.

use std::time::Duration;

use petasos::{Call, CallError, Config, Error, ErrorKind, Peer, Rpc, Sim};
use petasos_tests::data::pattern;

use crate::service::*;

/// Calls its caller back, until this many calls are nested in it.
const BOUNCE: Rpc<u32, ()> = Rpc::new("deadlocks.bounce");
/// Passes itself on to the other host, if it is told to.
const PUT: Rpc<bool, ()> = Rpc::new("deadlocks.put");
/// Ample, even where real threads set the pace.
const DEADLINE: Duration = Duration::from_secs(20);

/// What a handler holds while it waits for its nested call.
#[derive(Clone, Copy)]
enum Holding {
    Place,
    Buffer,
    Worker,
}

/// Registers a handler that makes the call that `next` names, if any.
fn relay<A>(
    host: &Host,
    rpc: Rpc<A, ()>,
    holding: Holding,
    next: impl Fn(&Call, A) -> Option<(Peer, A)> + Clone + Send + Sync + 'static,
) where
    A: serde::Serialize + serde::de::DeserializeOwned + Send + 'static,
{
    let nested = move |call: &Call, args| next(call, args).map(|(to, args)| to.call(rpc, &args));
    let pool = host.pool.clone();
    let registered = match holding {
        Holding::Worker => host.engine.register_blocking(rpc, move |call, args| {
            nested(&call, args).map_or(Ok(()), |nested| Ok(nested.wait()?))
        }),
        _ => host.engine.register(rpc, async move |call, args| {
            let _buffer = match holding {
                Holding::Buffer => Some(pool.get().await?),
                _ => None,
            };
            let Some(nested) = nested(&call, args) else { return Ok(()) };
            Ok(nested.await?)
        }),
    };
    registered.unwrap();
}

fn bounce(configure: fn(&mut Config), holding: Holding, count: usize, depth: u32) -> Vec<Error> {
    let sim = Sim::new(1);
    let hosts = [(); 2].map(|()| Host::start(&sim, configure));
    for host in &hosts {
        relay(host, BOUNCE, holding, |call, left| Some((call.peer(), left.checked_sub(1)?)));
    }
    let peer = hosts[0].engine.peer(hosts[1].engine.addr()).unwrap();
    let calls: Vec<_> =
        (0..count).map(|_| peer.call(BOUNCE, &depth).timeout(DEADLINE).start()).collect();
    let errors = calls.into_iter().filter_map(|call| call.wait().err()).map(Error::from).collect();
    hosts.iter().for_each(Host::assert_idle);
    errors
}

#[track_caller]
fn callbacks_finish(configure: fn(&mut Config), holding: Holding) {
    for (count, depth) in [(1, 40), (30, 2), (8, 8)] {
        assert_eq!(bounce(configure, holding, count, depth), [], "{count} calls, {depth} deep");
    }
}

#[test]
fn callbacks_finish_though_their_callers_hold_every_credit() {
    callbacks_finish(|config| config.limits.max_calls_per_peer = 2, Holding::Place);
}

#[test]
fn callbacks_finish_though_their_callers_hold_every_place() {
    callbacks_finish(|config| config.limits.max_calls = 2, Holding::Place);
}

#[test]
fn callbacks_finish_though_their_callers_hold_every_worker() {
    callbacks_finish(|_| {}, Holding::Worker);
}

#[test]
fn callbacks_finish_though_their_callers_hold_every_buffer() {
    callbacks_finish(|_| {}, Holding::Buffer);
}

#[test]
fn callback_too_deep_for_a_reserve_fails_at_once_and_names_the_limit() {
    let credits = bounce(|config| config.limits.max_calls_per_peer = 2, Holding::Place, 1, 200);
    let places = bounce(|config| config.limits.max_calls = 2, Holding::Place, 1, 200);
    for (errors, limit) in [(credits, "limits.max_calls_per_peer"), (places, "limits.max_calls")] {
        assert_eq!(errors[0].kind(), ErrorKind::Exhausted);
        assert!(errors[0].to_string().contains(limit), "{}", errors[0]);
    }
}

#[test]
fn servers_that_replicate_to_each_other_finish_every_put() {
    for holding in [Holding::Place, Holding::Buffer, Holding::Worker] {
        let sim = Sim::new(1);
        let servers = [(); 2].map(|()| {
            Host::start(&sim, |it| (it.limits.max_calls, it.limits.max_calls_per_peer) = (8, 16))
        });
        for (server, other) in servers.iter().zip(servers.iter().rev()) {
            let replica = server.engine.peer(other.engine.addr()).unwrap();
            relay(server, PUT, holding, move |_, first| first.then(|| (replica.clone(), false)));
        }
        let clients = servers.each_ref().map(|server| server.client(&sim));
        let put = |client: &Client| client.peer.call(PUT, &true).timeout(DEADLINE).start();
        let puts: Vec<_> = clients.iter().cycle().take(200).map(put).collect();
        puts.into_iter().try_for_each(|put| put.wait()).unwrap();
        servers.iter().for_each(Host::assert_idle);
    }
}

#[test]
fn two_streams_of_each_call_share_one_pool() {
    let bytes = pattern(1, 20 * CHUNK + 1);
    for count in [1, 2, BUFFERS, 5 * BUFFERS] {
        let sim = Sim::new(1);
        let server = Host::start(&sim, |_| {});
        let Client { host: Host { engine, .. }, peer } = server.client(&sim);
        let source = engine.expose_read(bytes.clone()).unwrap();
        let copy = |_| {
            let sink = engine.expose_write(vec![0; bytes.len()]).unwrap();
            (peer.call(COPY, &(source.handle(), sink.handle())).timeout(DEADLINE).start(), sink)
        };
        for (call, sink) in (0..count).map(copy).collect::<Vec<_>>() {
            call.wait().unwrap();
            assert!(sink.reclaim().wait().unwrap() == bytes);
        }
        server.assert_idle();
    }
}

#[test]
fn two_streams_share_a_pool_though_their_caller_is_slow_to_answer_a_callback() {
    const ASK: Rpc<(), ()> = Rpc::new("deadlocks.ask");
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    server.engine.register(ASK, async |call, ()| Ok(call.peer().call(NAP, &HOUR).await?)).unwrap();
    let Client { host: Host { engine, .. }, peer } = server.client(&sim);
    let source = engine.expose_read(vec![1; 20 * CHUNK]).unwrap();
    let sink = engine.expose_write(vec![0; 20 * CHUNK]).unwrap();
    let copy = || peer.call(COPY, &(source.handle(), sink.handle())).timeout(DEADLINE).start();

    // The patrol comes only while something waits.
    let (_slow, held) =
        (peer.call(ASK, &()).start(), [(); BUFFERS].map(|()| server.pool.try_get()));
    let copies = [(); BUFFERS].map(|()| copy());
    sim.sleep(SECOND).unwrap();
    drop(held);
    copies.into_iter().try_for_each(|copy| copy.wait()).unwrap();
}

#[test]
fn stream_leaves_a_quarter_of_its_pool_when_it_reads_ahead() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let Client { host, peer } = server.client(&sim);
    let source = server.engine.expose_read(vec![0; 20 * CHUNK]).unwrap();
    let mut chunks = peer.pull_chunks(&source.handle(), &host.pool).window(100);
    let _first = chunks.next().wait().unwrap();
    assert_eq!(host.pool.available(), BUFFERS / 4);
}

#[test]
fn calls_that_each_hold_a_buffer_and_want_another_finish() {
    const PAIR: Rpc<(), ()> = Rpc::new("deadlocks.pair");
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let pool = server.pool.clone();
    let pair = async move |call: Call, ()| {
        let _first = pool.get().await?;
        call.engine().sleep(MILLISECOND).await?;
        pool.get().await.map(drop)
    };
    server.engine.register(PAIR, pair).unwrap();
    let client = server.client(&sim);
    let calls = [(); 30].map(|()| client.peer.call(PAIR, &()).timeout(DEADLINE).start());
    assert_eq!(calls.into_iter().try_for_each(|call| call.wait()), Ok::<_, CallError>(()));
}
