//! Deadlines and cancellation, and how they travel.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{Bytes, ErrorKind, Rpc};

use super::{ECHO, HOLD, Held, failure, serve_echo};
use crate::rig::{Rig, is_idle};

const SHORT: Duration = Duration::from_millis(30);
const HOUR: Duration = Duration::from_secs(3600);

pub fn deadline_ends_the_wait_and_says_whether_the_call_left(rig: &Rig) {
    let pair = rig.pair_with(|config| config.limits.max_calls_per_peer = 1);
    let held = Held::serve(&pair.server);
    serve_echo(&pair.server);
    pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
    let [sent, queued] =
        [1, 2].map(|tag| pair.peer.call(HOLD, &tag).timeout(10 * SHORT / tag as u32).start());
    let error = failure(queued.wait(), ErrorKind::TimedOut, "call \"test.hold\" to ");
    assert!(!error.may_have_run());
    assert!(failure(sent.wait(), ErrorKind::TimedOut, "it may have run").may_have_run());
    pair.until(|| {
        assert!(!held.tags().contains(&2));
        held.release();
        is_idle(&pair.server)
    });
    pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
}

pub fn nested_calls_inherit_the_deadline_unless_detached(rig: &Rig) {
    const LEFT: Rpc<(), Duration> = Rpc::new("test.left");
    const NESTED: Rpc<(), [Duration; 3]> = Rpc::new("test.nested");
    let pair = rig.pair();
    pair.client.register(LEFT, async |call, ()| Ok(call.remaining())).unwrap();
    pair.server
        .register(NESTED, async |call, ()| {
            let ask = || call.peer().call(LEFT, &());
            Ok([
                ask().await?,
                ask().timeout(3 * HOUR).await?,
                ask().detach().timeout(3 * HOUR).await?,
            ])
        })
        .unwrap();
    let [inherited, capped, detached] = pair.peer.call(NESTED, &()).timeout(HOUR).wait().unwrap();
    for left in [inherited, capped] {
        assert!(HOUR / 2 < left && left <= HOUR, "{left:?}");
    }
    assert!(detached > 2 * HOUR);
}

pub fn dropping_a_call_cancels_it_all_the_way_down(rig: &Rig) {
    const CHAIN: Rpc<u8, ()> = Rpc::new("test.chain");
    let (pair, seen) = (rig.pair(), Arc::new(Mutex::new(Vec::new())));
    for engine in [&*pair.server, &pair.client] {
        let seen = seen.clone();
        engine
            .register(CHAIN, async move |call, depth| {
                match depth {
                    0 => call.cancelled().await?,
                    _ => drop(call.peer().call(CHAIN, &(depth - 1)).await),
                }
                seen.lock().unwrap().push(call.check().map_err(|error| error.kind()));
                Ok(())
            })
            .unwrap();
    }
    let call = pair.peer.call(CHAIN, &2).timeout(HOUR).start();
    pair.until(|| {
        pair.server.stats().counters.serving == 2 && pair.server.stats().counters.pending == 2
    });
    drop(call);
    pair.assert_idle();
    assert_eq!(*seen.lock().unwrap(), [Err(ErrorKind::Cancelled); 3]);
}

pub fn expired_work_is_never_started(rig: &Rig) {
    const COUNT: Rpc<(), ()> = Rpc::new("test.count");
    let pair = rig.pair_with(|config| config.limits.max_calls = 1);
    let (held, runs) = (Held::serve(&pair.server), Arc::new(AtomicU64::new(0)));
    let counter = runs.clone();
    pair.server.register(COUNT, async move |_, ()| Ok(_ = counter.fetch_add(1, SeqCst))).unwrap();
    let blocker = pair.peer.call(HOLD, &0).start();
    pair.until(|| held.tags() == [0]);
    // Nobody cancels a one-way call, so only the server's own clock can stop this one.
    pair.peer.notify(COUNT, &()).timeout(SHORT).wait().unwrap();
    pair.until(|| pair.server.stats().counters.serving == 2);
    failure(pair.peer.call(COUNT, &()).timeout(SHORT).wait(), ErrorKind::TimedOut, "test.count");
    pair.until(|| pair.server.stats().counters.calls_refused == 1);
    held.release();
    blocker.wait().unwrap();
    pair.assert_idle();
    assert_eq!((runs.load(SeqCst), pair.server.stats().counters.calls_refused), (0, 2));
}

pub fn racing_reply_cancel_and_drop_leave_nothing_behind(rig: &Rig) {
    let pair = rig.pair();
    serve_echo(&pair.server);
    pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
    for round in 0..20u8 {
        let bytes = Bytes::from(vec![round; if round % 5 == 0 { 70_000 } else { 8 }]);
        let start =
            |micros| pair.peer.call(ECHO, &bytes).timeout(Duration::from_micros(micros)).start();
        for (index, call) in (0..30)
            .map(|index| start(index * index * 5))
            .collect::<Vec<_>>()
            .into_iter()
            .enumerate()
        {
            match (index % 3 != 0).then(|| call.wait()) {
                Some(Ok(reply)) => assert_eq!(reply, bytes),
                Some(result) => drop(failure(result, ErrorKind::TimedOut, "deadline")),
                None => {}
            }
        }
    }
    let link = pair.peer.info().unwrap().id();
    pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
    assert_eq!(pair.peer.info().unwrap().id(), link);
    pair.assert_idle();
}
