//! What each fabric needs of an engine, beyond the conformance suite.

use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use petasos::{Builder, Call, Engine, ErrorKind, RemoteRead, Rpc};
use petasos_tests::conformance::absence::handler_needs_nothing_of_the_owner;
use petasos_tests::data::{assert_same, pattern};
use petasos_tests::rig::{PATIENCE, alone, alone_with, until};

use crate::provider::controls;
use crate::{CXI, EFA, OPX, VERBS, rig};

const LEN: usize = 1 << 20;
const PING: Rpc<(), ()> = Rpc::new("test.ping");
/// Petasos sets this by itself, except on a host whose only fabric is Slingshot.
pub const NO_CACHE: &[(&str, &str)] = &[("FI_MR_CACHE_MAX_COUNT", "0")];

fn serve(builder: Builder) -> Engine {
    let server = builder.build().unwrap();
    server.register(PING, async |_, ()| Ok(())).unwrap();
    server
}

#[test]
fn pulls_are_one_sided_everywhere_and_pushes_where_closing_a_region_is_a_fence() {
    alone_with(NO_CACHE, || {
        for (listen, writes) in [(VERBS, true), (CXI, true), (EFA, false), (OPX, false)] {
            let (pair, data) = (rig(listen).pair(), pattern(1, LEN));
            let direct = || pair.client.stats().counters.bytes_direct as usize;
            let from = pair.server.expose_read(data.clone()).unwrap();
            let pulled = pair.peer.pull(&from.handle(), vec![0; LEN]).wait().unwrap();
            assert_eq!(direct(), LEN, "{listen}");
            let into = pair.server.expose_write(vec![0; LEN]).unwrap();
            pair.peer.push(pulled, &into.handle()).wait().unwrap();
            assert_eq!(direct(), if writes { 2 * LEN } else { LEN }, "{listen}");
            assert_same(&into.reclaim().wait().unwrap(), &data, listen);
        }
    });
}

#[test]
fn efa_survives_an_error_of_no_operation_and_reads_it() {
    alone(|| {
        let (server, client) = (serve(rig(EFA).listening()), rig(EFA).client());
        let peer = client.peer(server.addr()).unwrap();
        peer.call(PING, &()).wait().unwrap();
        controls::report_stray_errors();
        peer.call(PING, &()).wait().unwrap();
        // An idle core reads its own when it next polls.
        until(&client, || controls::unread_events() == 0);
    });
}

#[test]
fn memory_whose_region_fails_to_close_is_quarantined() {
    alone_with(NO_CACHE, || {
        let (pair, memory) = (rig(VERBS).pair(), Arc::<[u8]>::from(pattern(1, LEN)));
        controls::keep_open(&memory);
        let from = pair.server.expose_read(memory.clone()).unwrap();
        pair.peer.pull(&from.handle(), vec![0; LEN]).wait().unwrap();
        let error = from.reclaim().wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Quarantined, "{error}");
        assert_eq!(pair.server.stats().counters.quarantined_bytes, LEN as u64);
        drop(pair);
        assert_eq!(Arc::strong_count(&memory), 2);
    });
}

#[test]
fn job_steps_on_slingshot_meet_on_the_network_that_they_choose() {
    let job =
        [("SLINGSHOT_VNIS", "5,9"), ("SLINGSHOT_DEVICES", "cxi1"), ("SLINGSHOT_SVC_IDS", "11")];
    alone_with(&job, || {
        // Service 10 of the other card, on network 9.
        let server = serve(rig(CXI).listening().configure(|config| {
            let key = [&10u32.to_ne_bytes()[..], &9u16.to_ne_bytes(), &[0; 2]].concat();
            let key = key.iter().map(|byte| format!("{byte:02x}")).collect();
            config.transports.fabric.auth_key = Some(key);
        }));
        let call = |index| {
            let choose = |config: &mut petasos::Config| config.transports.fabric.vni_index = index;
            let client = rig(CXI).builder().configure(choose).build()?;
            Ok::<_, petasos::Error>(client.peer(server.addr())?.call(PING, &()).wait()?)
        };
        call(Some(1)).unwrap();
        assert!(call(None).is_err() && call(Some(0)).is_err());
        let error = call(Some(2)).unwrap_err();
        assert!(error.to_string().contains("SLINGSHOT_VNIS has no such entry"), "{error}");
    });
}

#[test]
fn addresses_of_clients_that_have_left_are_removed() {
    alone(|| {
        let server = serve(rig(CXI).listening());
        let client = rig(CXI).client();
        let peer = client.peer(server.addr()).unwrap();
        peer.call(PING, &()).wait().unwrap();
        assert_eq!(controls::addresses(), 2);
        drop((peer, client));
        until(&server, || controls::addresses() == 0);
    });
}

#[test]
fn handler_pulls_and_pushes_while_the_owner_computes_on_verbs_and_slingshot() {
    alone_with(NO_CACHE, || {
        for listen in [VERBS, CXI] {
            handler_needs_nothing_of_the_owner(&rig(listen), true);
        }
    });
}

#[test]
fn memory_is_registered_outside_the_lock_on_both_sides() {
    const PULL: Rpc<RemoteRead, ()> = Rpc::new("test.pull");
    alone_with(NO_CACHE, || {
        for listen in [VERBS, CXI, EFA] {
            let pair = rig(listen).pair();
            let pull = async |call: Call, from| call.pull(&from, vec![0; LEN]).await.map(drop);
            pair.server.register(PULL, pull).unwrap();
            let (client, server) = (pair.client.handle(), pair.server.handle());
            let (report, reports) = mpsc::channel();
            // Reading the counters takes the lock, so another thread shows whether that is free.
            controls::before_registering(LEN, move || {
                let (engines, (done, is_done)) =
                    ([client.clone(), server.clone()], mpsc::channel());
                std::thread::spawn(move || done.send(engines.map(|it| it.stats()).len()));
                report.send(is_done.recv_timeout(PATIENCE / 8).is_ok()).unwrap();
            });
            let from = pair.client.expose_read(pattern(1, LEN)).unwrap();
            pair.peer.call(PULL, &from.handle()).wait().unwrap();
            let lock_was_free: Vec<_> = reports.try_iter().collect();
            assert!(!lock_was_free.is_empty() && !lock_was_free.contains(&false), "{listen}");
            assert_eq!(pair.client.stats().counters.registrations, 1, "{listen}");
        }
    });
}

#[test]
fn verbs_handler_that_pulls_after_its_caller_has_reclaimed_is_refused_and_keeps_the_link() {
    const LATE: Rpc<RemoteRead, ()> = Rpc::new("test.late");
    alone_with(NO_CACHE, || {
        let (server, client) = (serve(rig(VERBS).listening()), rig(VERBS).client());
        let (gate, (report, reports)) = (Arc::new(Barrier::new(2)), mpsc::channel());
        let (theirs, pool) = (gate.clone(), server.pool(2, LEN).unwrap());
        let pull = move |call: Call, from: RemoteRead, responder| {
            // It blocks the loop, so the server hears nothing meanwhile.
            (0..2).for_each(|_| _ = theirs.wait());
            std::thread::sleep(Duration::from_millis(1));
            let pull = call.pull(&from, pool.try_get().unwrap()).detach().start();
            report.send((pull, responder)).unwrap();
        };
        server.register_deferred(LATE, pull).unwrap();
        let peer = client.peer(server.addr()).unwrap();
        let from = client.expose_read(pattern(1, LEN)).unwrap();
        // This registers the pool, so that nothing holds up the late pull.
        let call = peer.call(LATE, &from.handle()).start();
        (0..2).for_each(|_| _ = gate.wait());
        let (pull, responder) = reports.recv().unwrap();
        responder.send(pull.wait().map(drop));
        call.wait().unwrap();

        let call = peer.call(LATE, &from.handle()).start();
        gate.wait();
        drop(call);
        from.reclaim().wait().unwrap();
        let other = peer.call(PING, &()).start();
        client.flush();
        gate.wait();
        let (pull, _responder) = reports.recv().unwrap();
        let error = pull.wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Revoked, "{error}");
        other.wait().unwrap();
    });
}

#[test]
fn verbs_peer_that_keeps_a_recalled_grant_bars_only_the_memory_that_it_was_lent() {
    const PULL: Rpc<RemoteRead, ()> = Rpc::new("test.pull");
    alone_with(NO_CACHE, || {
        let (pair, stopped) = (rig(VERBS).pair(), serve(rig(VERBS).listening()));
        let pull = async |call: Call, from| call.pull(&from, vec![0; LEN]).await.map(drop);
        pair.server.register(PULL, pull).unwrap();
        let gate = Arc::new(Barrier::new(2));
        let theirs = gate.clone();
        stopped
            .register(PULL, async move |_, _| Ok((0..2).for_each(|_| _ = theirs.wait())))
            .unwrap();
        let (lent, other) = (pair.client.expose_read(vec![1; LEN]).unwrap(), vec![2; LEN]);
        let _call = pair.client.peer(stopped.addr()).unwrap().call(PULL, &lent.handle()).start();
        gate.wait();
        let registers = [other, lent.reclaim().wait().unwrap()].map(|memory| {
            let count = || pair.client.stats().counters.registrations;
            let (before, from) = (count(), pair.client.expose_read(memory).unwrap());
            pair.peer.call(PULL, &from.handle()).wait().unwrap();
            count() > before
        });
        gate.wait();
        assert_eq!(registers, [true, false]);
    });
}
