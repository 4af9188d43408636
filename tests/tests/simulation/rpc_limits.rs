//! An RPC's own limit on its calls at once.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use petasos::{Call, Engine, ErrorKind, RemoteRead, Rpc, Sim, SimFaults};
use petasos_tests::rig::{is_idle, until};

/// Takes a second, after it has called itself this often.
const SLOW: Rpc<u8, ()> = Rpc::new("slow");
const SECOND: Duration = Duration::from_secs(1);

/// Returns the most calls that have run at once.
fn serve(server: &Engine, limit: usize) -> Arc<AtomicUsize> {
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    let handler = async move |call: Call, depth: u8| {
        most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        let result = match depth {
            0 => call.engine().sleep(SECOND).await,
            _ => call.engine().local_peer()?.call(SLOW, &(depth - 1)).await.map_err(Into::into),
        };
        running.fetch_sub(1, SeqCst);
        result
    };
    server.register(SLOW.max_calls(limit), handler).unwrap();
    seen
}

fn start(sim: &Sim, cores: usize) -> Engine {
    sim.engine().cores(cores).listen("sim://").build().unwrap()
}

#[test]
fn limit_is_that_of_all_cores_together_and_a_newcomer_gets_the_next_turn() {
    for cores in [1, 3] {
        let sim = Sim::new(1);
        let (server, clients) = (start(&sim, cores), [(); 3].map(|()| start(&sim, 1)));
        let most = serve(&server, 2);
        let peers = clients.each_ref().map(|it| it.peer(server.addr()).unwrap());
        let backlog: Vec<_> = (0..20).map(|it| peers[it % 2].call(SLOW, &0).start()).collect();
        server.sleep(SECOND / 2).wait().unwrap();
        peers[2].call(SLOW, &0).timeout(3 * SECOND).wait().unwrap();
        let rest = async {
            Ok::<_, petasos::Error>(for call in backlog {
                call.await?
            })
        };
        server.block_on(rest).unwrap().unwrap();
        assert_eq!(most.load(SeqCst), 2);
    }
}

#[test]
fn call_that_waits_too_long_or_is_dropped_never_runs() {
    let sim = Sim::new(1);
    let (server, client) = (start(&sim, 1), start(&sim, 1));
    let (_, peer) = (serve(&server, 1), client.peer(server.addr()).unwrap());
    let [first, dropped] = [(); 2].map(|()| peer.call(SLOW, &0).start());
    let error = petasos::Error::from(peer.call(SLOW, &0).timeout(SECOND / 2).wait().unwrap_err());
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::TimedOut, false));
    assert!(error.to_string().contains("max_calls for this RPC"), "{error}");
    drop(dropped);
    first.wait().unwrap();
    until(&client, || is_idle(&server));
    assert_eq!(server.stats().rpcs[0].calls, 1);
}

#[test]
fn handler_can_call_its_own_rpc_at_the_limit() {
    let sim = Sim::new(1);
    let server = start(&sim, 1);
    serve(&server, 1);
    server.local_peer().unwrap().call(SLOW, &3).timeout(2 * SECOND).wait().unwrap();
}

#[test]
fn limit_ends_with_its_handler_and_cannot_be_zero() {
    let sim = Sim::new(1);
    let server = start(&sim, 2);
    let error = server.register(SLOW.max_calls(0), async |_, _| Ok(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    for limit in [1, 3, 2] {
        let (most, peer) = (serve(&server, limit), server.local_peer().unwrap());
        [(); 4].map(|()| peer.call(SLOW, &0).start()).into_iter().for_each(|it| it.wait().unwrap());
        assert_eq!(most.load(SeqCst), limit);
        server.unregister(SLOW).unwrap();
    }
}

#[test]
fn stopped_client_that_holds_the_limit_does_not_keep_others_out() {
    const READ: Rpc<RemoteRead, usize> = Rpc::new("read").max_calls(1);
    let sim = Sim::new(1);
    let [server, stopped, healthy] = [(); 3].map(|()| start(&sim, 1));
    let read = async |call: Call, from: RemoteRead| {
        call.engine().sleep(SECOND).await?;
        let pull = call.pull(&from, vec![0; 1 << 16]).method(petasos::Method::Messages);
        Ok(pull.await?.len())
    };
    server.register(READ, read).unwrap();
    let [stuck, data] = [&stopped, &healthy].map(|it| it.expose_read(vec![1; 1 << 16]).unwrap());
    let _call = stopped.peer(server.addr()).unwrap().call(READ, &stuck.handle()).start();
    until(&server, || server.stats().counters.serving == 1);
    sim.partition(&stopped, &server).unwrap();
    let call = healthy.peer(server.addr()).unwrap().call(READ, &data.handle());
    assert_eq!(call.timeout(3 * SECOND).wait(), Ok(1 << 16));
}

#[test]
fn limit_holds_and_nothing_is_left_whatever_is_cut_or_given_up() {
    for seed in 0..20 {
        let sim = Sim::new(seed);
        let (server, client) = (start(&sim, 1 + seed as usize % 3), start(&sim, 1));
        let (most, peer) = (serve(&server, 2), client.peer(server.addr()).unwrap());
        let mut faults = SimFaults::default();
        faults.broken_links = 0.05;
        sim.set_faults(faults);
        for round in 1..8 {
            let call = |number: u32| peer.call(SLOW, &0).timeout(SECOND * number / round).start();
            let mut calls: Vec<_> = (1..10).map(call).collect();
            let _ = calls.swap_remove((seed + u64::from(round)) as usize % 9).wait();
        }
        until(&client, || is_idle(&server));
        assert_eq!((most.load(SeqCst), server.status().queues.waiting_for_place), (2, 0));
    }
}
