//! Named fields, traces and status.

use std::time::Duration;

use petasos::{Call, CallError, ErrorKind, RemoteRead, Rpc, TraceContext};
use serde::{Deserialize, Serialize};

use super::{HOLD, Held, failure};
use crate::rig::{Mode, Rig};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Old {
    name: String,
    retired: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct New {
    #[serde(default)]
    added: u8,
    name: String,
}

pub fn every_kind_of_handler_answers_old_and_new_callers_as_it_was_called(rig: &Rig) {
    fn serve(New { added, name }: New) -> Result<New, New> {
        let reply = New { added: added + 1, name };
        if reply.name == "bad" { Err(reply) } else { Ok(reply) }
    }
    let pair = rig.pair();
    let rpc = |service| Rpc::<New, New, New>::new("test.evolve").service(service);
    let later = async |call: Call, new| {
        call.engine().sleep(Duration::from_millis(1)).await.unwrap();
        serve(new)
    };
    pair.server.register(rpc(0), async |_, new| serve(new)).unwrap();
    pair.server.register(rpc(1), later).unwrap();
    pair.server.register_blocking(rpc(2), |_, new| serve(new)).unwrap();
    pair.server.register_deferred(rpc(3), |_, new, reply| reply.send(serve(new))).unwrap();

    for (service, name) in (0..4).flat_map(|it| [(it, "a".to_owned()), (it, "b".repeat(100_000))]) {
        let old = |name: &str, retired| Old { name: name.into(), retired };
        let new = |added| New { added, name: name.clone() };
        let old_rpc = Rpc::<Old, Old, Old>::new("test.evolve").service(service);
        // They are in flight together, so that one batch has both encodings.
        let named = pair.peer.call(old_rpc.named(), &old(&name, Some(7))).start();
        let positional = pair.peer.call(rpc(service), &new(1)).start();
        let failing = pair.peer.call(old_rpc.named(), &old("bad", None)).start();
        assert_eq!(pair.peer.call(rpc(service).named(), &new(2)).wait(), Ok(new(3)));
        assert_eq!(named.wait(), Ok(old(&name, None)));
        assert_eq!(positional.wait(), Ok(new(2)));
        assert_eq!(failing.wait(), Err(CallError::App(old("bad", None))));
    }
    let wrong = Rpc::<u8, New, New>::new("test.evolve").named();
    failure(pair.peer.call(wrong, &1).wait(), ErrorKind::Encoding, "expected struct New");
    failure(pair.peer.call(wrong.version(2), &1).wait(), ErrorKind::VersionMismatch, "version 1");
    failure(pair.peer.call(wrong.service(9), &1).wait(), ErrorKind::UnknownRpc, "service 9");
    pair.assert_idle();
}

pub fn handles_travel_with_named_fields(rig: &Rig) {
    const FETCH: Rpc<Vec<RemoteRead>, Vec<u8>> = Rpc::new("test.fetch").named();
    let pair = rig.pair();
    let fetch = async |call: Call, from: Vec<RemoteRead>| {
        call.pull(&from[0], vec![0; from[0].len() as usize]).await
    };
    pair.server.register(FETCH, fetch).unwrap();
    for len in [10, 100_000] {
        let bytes: Vec<_> = (0..len).map(|it| (it % 251) as u8).collect();
        let exposed = pair.client.expose_read(bytes.clone()).unwrap();
        assert!(pair.peer.call(FETCH, &vec![exposed.handle()]).wait().unwrap() == bytes);
    }
}

pub fn trace_goes_down_a_chain_of_calls_and_to_no_other(rig: &Rig) {
    /// The trace that each handler was in, the last one's first.
    const CHAIN: Rpc<u8, Vec<Option<String>>> = Rpc::new("test.chain");
    let here = || TraceContext::current().map(|it| it.to_string());
    let pair = rig.pair();
    let waiting = async move |call: Call, left: u8| {
        call.engine().sleep(Duration::from_millis(1)).await?;
        Ok([call.peer().call(CHAIN, &(left - 1)).await?, vec![here()]].concat())
    };
    pair.server.register(CHAIN, waiting).unwrap();
    let last = move |call: Call, left: u8| match left {
        0 => Ok(vec![here()]),
        _ => Ok([call.peer().call(CHAIN, &(left - 1)).wait()?, vec![here()]].concat()),
    };
    match rig.mode {
        // No worker may wait on a virtual clock.
        Mode::Virtual => pair.client.register(CHAIN, async move |_, _| Ok(vec![here()])).unwrap(),
        _ => pair.client.register_blocking(CHAIN, last).unwrap(),
    }
    let (root, hops) = (TraceContext::random(), if rig.mode == Mode::Virtual { 1 } else { 3 });

    let untraced = pair.peer.call(CHAIN, &hops).start();
    // This thread serves the other chain while it waits in the scope.
    let (untraced, traced) = root.in_scope(|| {
        let traced = pair.peer.call(CHAIN, &hops).start();
        (untraced.wait().unwrap(), traced.wait().unwrap())
    });
    assert_eq!(untraced, vec![None; usize::from(hops) + 1]);
    let traced = traced.iter().map(|it| it.as_ref().unwrap().parse::<TraceContext>().unwrap());
    let spans = traced.inspect(|it| assert_eq!(it.trace_id(), root.trace_id())).chain([root]);
    let spans: std::collections::BTreeSet<_> = spans.map(|it| it.span_id()).collect();
    assert_eq!(spans.len(), usize::from(hops) + 2);
}

pub fn status_shows_what_holds_a_server_up_though_no_place_is_free(rig: &Rig) {
    let pair = rig.pair_with(|config| {
        config.limits.max_calls = 2;
        config.status_audience = Some(petasos::status::Audience::Everyone);
    });
    let held = Held::serve(&pair.server);
    let (pool, _gone) = (pair.server.pool(4, 512).unwrap(), drop(pair.server.pool(1, 64)));
    let _buffer = pool.try_get().unwrap();
    let calls = [0, 1, 2].map(|tag| pair.peer.call(HOLD, &tag).start());
    pair.until(|| held.tags().len() == 2 && pair.server.stats().counters.serving == 3);

    let asker = rig.client();
    let server = asker.peer(pair.server.addr()).unwrap();
    let status = server.status().wait().unwrap();
    let queues = &status.queues;
    assert_eq!((queues.places, queues.places_used, queues.waiting_for_place), (2, 2, 1));
    let pools = status.pools.iter().map(|it| (it.buffer_size, it.count, it.available));
    assert_eq!(Vec::from_iter(pools), [(512, 4, 3)]);
    assert_eq!(Vec::from_iter(status.rpcs.iter().map(|it| &it.name)), ["test.hold"]);
    let (peers, oldest) = (status.peers.unwrap(), status.calls.unwrap());
    assert_eq!(Vec::from_iter(peers.iter().map(|it| it.serving)), [3, 1]);
    assert!(oldest.len() == 2 && oldest[0].age_seconds >= oldest[1].age_seconds);
    assert!(oldest.iter().all(|it| it.rpc == "test.hold" && it.remote == peers[0].remote));

    pair.until(|| {
        held.release();
        calls.iter().all(|call| call.is_finished())
    });
    server.ping().wait().unwrap();
    let status = server.status().wait().unwrap();
    assert_eq!(
        (status.rpcs[0].calls, status.calls, status.counters.calls_refused),
        (3, Some(vec![]), 0)
    );
}
