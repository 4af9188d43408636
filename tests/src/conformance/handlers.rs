//! The kinds of handler, and what they can do.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use petasos::{Bytes, CallError, ErrorKind, Rpc};

use super::{ECHO, HOLD, Held, failure, refusal, serve_echo};
use crate::rig::{Mode, Rig};

const RUN: Rpc<u64, u64> = Rpc::new("test.run");

/// Panics without the noise of the panic hook.
fn give_up() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

pub fn panicking_handler_fails_its_call_and_the_server_goes_on(rig: &Rig) {
    let pair = rig.pair();
    pair.server
        .register(RUN, async |call, waits| {
            for _ in 0..waits {
                call.engine().sleep(Duration::ZERO).await?;
            }
            give_up()
        })
        .unwrap();
    pair.server.register_blocking(RUN.service(1), |_, _| give_up()).unwrap();
    pair.server.register_deferred(RUN.service(2), |_, _, _responder| give_up()).unwrap();
    serve_echo(&pair.server);
    for (service, waits) in [(0, 0), (0, 2), (0, 0), (1, 0), (2, 0)] {
        let result = pair.peer.call(RUN.service(service), &waits).wait();
        assert!(failure(result, ErrorKind::HandlerFailed, "panicked").may_have_run());
        pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
    }
    pair.assert_idle();
}

pub fn blocking_handlers_share_a_bounded_pool_and_may_wait(rig: &Rig) {
    let pair = rig.pair_with(|config| config.workers = 2);
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = threads.clone();
    pair.client.register(RUN, async |_, number| Ok(number + 1)).unwrap();
    pair.server
        .register_blocking(RUN, move |call, number| {
            seen.lock().unwrap().insert(thread::current().id());
            Ok(call.peer().call(RUN, &number).wait()? * 2)
        })
        .unwrap();
    let calls: Vec<_> = (0..20).map(|number| pair.peer.call(RUN, &number).start()).collect();
    assert!(calls.into_iter().map(|call| call.wait().unwrap()).eq((0..20).map(|n| (n + 1) * 2)));
    assert!(threads.lock().unwrap().len() <= 2);
    pair.assert_idle();
}

pub fn waiting_inside_an_async_handler_is_an_error_and_not_a_hang(rig: &Rig) {
    let pair = rig.pair();
    pair.server.register(RUN, async |call, _| Ok(call.peer().call(RUN, &0).wait()?)).unwrap();
    let Err(CallError::App(error)) = pair.peer.call(RUN, &0).wait() else { panic!("it waited") };
    assert_eq!(error.kind(), ErrorKind::WrongContext);
}

pub fn deferred_reply_comes_from_another_thread_and_a_dropped_one_is_an_error(rig: &Rig) {
    let pair = rig.pair();
    let held = Held::serve(&pair.server);
    let call = pair.peer.call(HOLD, &7).start();
    pair.until(|| held.tags() == [7]);
    thread::scope(|scope| drop(scope.spawn(|| held.release())));
    assert_eq!(call.wait(), Ok(7));

    pair.server.register_deferred(RUN, |_, _, responder| drop(responder)).unwrap();
    failure(pair.peer.call(RUN, &0).wait(), ErrorKind::HandlerFailed, "without a reply");
    pair.assert_idle();
}

pub fn services_are_separate_and_can_be_unregistered(rig: &Rig) {
    let pair = rig.pair();
    for id in [1, 2] {
        pair.server.register(RUN.service(id), async move |_, _| Ok(id.into())).unwrap();
    }
    refusal(
        pair.server.register(RUN.service(1), async |_, _| Ok(0)),
        ErrorKind::AlreadyExists,
        "test.run",
    );
    assert_eq!([1, 2].map(|id| pair.peer.call(RUN.service(id), &0).wait()), [Ok(1), Ok(2)]);
    pair.server.unregister(RUN.service(1)).unwrap();
    failure(pair.peer.call(RUN.service(1), &0).wait(), ErrorKind::UnknownRpc, "in service 1");
    pair.server.register(RUN.service(1), async |_, _| Ok(3)).unwrap();
    assert_eq!([1, 2].map(|id| pair.peer.call(RUN.service(id), &0).wait()), [Ok(3), Ok(2)]);
}

pub fn two_names_with_one_hash_cannot_both_be_served(rig: &Rig) {
    let [first, second] = ["8yn0iYCKYHlIj4-BwPqk", "GReLUrM4wMqfg9yzV3KQ"].map(Rpc::<(), u8>::new);
    assert_eq!(first.id(), second.id());
    let pair = rig.pair();
    pair.server.register(first, async |_, ()| Ok(1)).unwrap();
    for rpc in [second, second.service(1), second.version(2)] {
        let both = format!("\"{}\" and \"{}\" have the same hash", second.name(), first.name());
        refusal(pair.server.register(rpc, async |_, ()| Ok(2)), ErrorKind::AlreadyExists, &both);
    }
    refusal(pair.server.unregister(second), ErrorKind::UnknownRpc, "is not registered");
    assert_eq!(pair.peer.call(first, &()).wait(), Ok(1));
}

pub fn handler_calls_its_own_engine_even_at_the_limit(rig: &Rig) {
    let pair = rig.pair_with(|config| config.limits.max_calls = 1);
    pair.server
        .register(RUN, async |call, depth| {
            let own = call.engine().peer(call.engine().addr())?;
            match depth {
                0 => Ok(u64::from(call.caller().transport() == "self")),
                _ => Ok(own.call(RUN, &(depth - 1)).await? + 1),
            }
        })
        .unwrap();
    assert_eq!(pair.peer.call(RUN, &10).wait(), Ok(11));
    pair.assert_idle();
}

pub fn handlers_run_on_the_programs_executor(rig: &Rig) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_time()
        .build()
        .unwrap();
    let (executor, simulated) = (runtime.handle().clone(), rig.mode == Mode::Virtual);
    let client = rig.builder().spawner(move |task| drop(executor.spawn(task))).build().unwrap();
    client
        .register(RUN, async |call, number| {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok(call.peer().call(RUN.service(1), &number).await? + 1)
        })
        .unwrap();
    let server = rig.server(|_| {});
    server.register(RUN, async |call, number| Ok(call.peer().call(RUN, &number).await?)).unwrap();
    server.register(RUN.service(1), async |_, number| Ok(number * 2)).unwrap();
    // A blocking handler keeps a virtual clock from outrunning tokio's thread.
    let peer = client.peer(server.addr()).unwrap();
    client
        .register_blocking(RUN.service(2), move |_, number| Ok(peer.call(RUN, &number).wait()?))
        .unwrap();
    let (entry, rpc) = if simulated {
        (client.local_peer(), RUN.service(2))
    } else {
        (client.peer(server.addr()), RUN)
    };
    assert_eq!(entry.unwrap().call(rpc, &20).wait(), Ok(41));
}

pub fn limits_hold_and_a_newcomer_is_served_before_the_backlog(rig: &Rig) {
    let pair = rig
        .pair_with(|config| (config.limits.max_calls, config.limits.max_calls_per_peer) = (2, 8));
    let held = Held::serve(&pair.server);
    let flood: Vec<_> = (0..30).map(|tag| pair.peer.call(HOLD, &tag).start()).collect();
    pair.until(|| pair.server.stats().counters.serving == 8 && held.tags().len() == 2);
    let newcomer = rig.drive(rig.builder());
    let late = newcomer.peer(pair.server.addr()).unwrap().call(HOLD, &100).start();
    pair.until(|| pair.server.stats().counters.serving == 9);
    assert_eq!(held.tags(), [0, 1]);

    held.release();
    pair.until(|| held.tags().len() == 2);
    // Two threads may each start one of them.
    assert!(matches!(held.tags()[..], [2, 100] | [100, 2]), "{:?}", held.tags());
    pair.until(|| {
        assert!(held.tags().len() <= 2 && pair.server.stats().counters.serving <= 9);
        held.release();
        flood.iter().all(|call| call.is_finished())
    });
    assert_eq!(late.wait(), Ok(100));
    assert!(flood.into_iter().map(|call| call.wait().unwrap()).eq(0..30));
}
