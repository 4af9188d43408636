//! Peers that end without a word, or in the midst of their work.

use std::time::Duration;

use petasos::{Error, ErrorKind, RemoteRead, Result};
use petasos_tests::data::{Random, pattern};
use petasos_tests::process::load;
use petasos_tests::process::orders::Order;
use petasos_tests::process::service::{CHECK, ECHO, FILL, SHUT_DOWN, WAIT};
use petasos_tests::rig::{PATIENCE, is_idle, until};

use crate::stage::{Stage, eventually, must};

#[track_caller]
fn assert_lost(error: &Error) {
    assert!(matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Unreachable), "{error:?}");
}

pub fn killed_server_fails_each_call_once(stage: Stage) {
    let stage = stage.impatient();
    let mut server = stage.server();
    let (client, peer) = stage.client_of(&server);
    let (from, into) = (pattern(1, 2 << 20), vec![0; 2 << 20]);
    let (from, into) = (client.expose_read(from).unwrap(), client.expose_write(into).unwrap());
    // There are more of them than credits, so some never leave.
    let calls: Vec<_> = (0..600)
        .map(|index| match index % 3 {
            0 => peer.call(WAIT, &vec![0; index].into()).start(),
            1 => peer.call(CHECK, &(from.handle(), 1)).start(),
            _ => peer.call(FILL, &(into.handle(), 1)).start(),
        })
        .collect();
    until(&client, || calls[1].is_finished());
    server.kill();
    let errors: Vec<Error> =
        calls.into_iter().filter_map(|it| it.wait().err()).map(Into::into).collect();
    errors.iter().for_each(assert_lost);
    assert!(errors.len() >= 200 && errors[0].may_have_run());
    assert_eq!(client.stats().counters.calls_failed, errors.len() as u64);
    into.reclaim().wait().unwrap();
    match from.reclaim().wait() {
        // Nothing there can prove that a read has ended, so memory on loan is never reused.
        Err(error) if stage.scheme() == "ofi+tcp" => {
            assert_eq!(error.kind(), ErrorKind::Quarantined)
        }
        result => until(&client, || result.is_ok() && is_idle(&client)),
    }
}

pub fn server_gets_its_buffers_back_from_killed_clients(stage: Stage) {
    let stage = stage.impatient();
    let (mut server, mut random) = (stage.server(), Random::new(1));
    let mut clients: Vec<_> = (0..6).map(|seed| stage.busy_client_of(&server, seed)).collect();
    clients.iter_mut().for_each(|client| eventually(|| client.status().verified() > 0));
    for mut client in clients {
        std::thread::sleep(Duration::from_micros(random.below(20_000)));
        client.kill();
    }
    eventually(|| server.status().idle);
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
}

pub fn ten_thousand_queued_transfers_end_with_their_peer(stage: Stage) {
    const LEN: usize = 20_000;
    let stage = stage.impatient();
    let mut server = stage.server();
    let from = server.ask::<Result<RemoteRead>>(Order::Expose(LEN)).unwrap();
    let (client, peer) = stage.client_of(&server);
    let pool = client.pool(10_000, LEN).unwrap();
    let pull = || peer.pull(&from, pool.try_get().unwrap());
    pull().wait().unwrap();
    let pulls: Vec<_> = (0..10_000).map(|_| pull().start()).collect();
    client.progress(Duration::ZERO).unwrap();
    server.kill();
    let errors: Vec<_> = pulls.into_iter().filter_map(|pull| pull.wait().err()).collect();
    errors.iter().for_each(assert_lost);
    assert!(errors.len() > 9000, "{}", errors.len());
    until(&client, || is_idle(&client) && pool.available() == pool.count());
}

pub fn killed_server_restarts_at_its_address_and_refuses_old_handles(stage: Stage) {
    let stage = stage.impatient();
    let expose = |server: &mut petasos_tests::process::Child| {
        server.ask::<Result<RemoteRead>>(Order::Expose(100_000)).unwrap()
    };
    let mut first = stage.server();
    let (old, (client, peer)) = (expose(&mut first), stage.client_of(&first));
    load::exercise(&client, &peer).unwrap();
    first.kill();
    let mut second = stage.restart(&first);
    let new = expose(&mut second);
    // The first call may go out on the old link, and is not replayed.
    load::echo(&peer, 0, 1).or_else(|_| load::echo(&peer, 0, 1)).unwrap();
    let error = peer.pull(&old, vec![0; 100_000]).wait().map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Revoked, "{error}");
    assert!(peer.pull(&new, vec![0; 100_000]).wait().unwrap() == pattern(1, 100_000));
    assert_eq!(first.files(), [] as [std::path::PathBuf; 0]);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", second.id())).unwrap();
    assert!(stage.scheme() == "ofi+shm" || !maps.contains("/dev/shm"), "{maps}");
}

pub fn shutdown_from_a_handler_under_load_drains_and_ends(stage: Stage) {
    let stage = stage.impatient();
    let mut server = stage.server();
    let mut busy = stage.busy_client_of(&server, 1);
    eventually(|| busy.status().verified() > 0);
    let (_client, peer) = stage.client_of(&server);
    let (accepted, bytes) = (peer.call(WAIT, &vec![].into()).start(), pattern(1, 5000).into());
    let calls: Vec<_> = (0..100).map(|_| peer.call(ECHO, &bytes).start()).collect();
    peer.call(SHUT_DOWN, &PATIENCE).wait().unwrap();
    calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), bytes));
    assert_eq!(peer.call(ECHO, &bytes).wait().unwrap_err().kind(), Some(ErrorKind::ShutDown));
    must(&mut server, Order::Release(1));
    accepted.wait().unwrap();
    must(&mut server, Order::AwaitClosing);
    assert!(server.finish().success());
    busy.kill();
}

pub fn forked_copy_cannot_use_or_harm_the_engine(stage: Stage) {
    let (server, mut forker) = (stage.server(), stage.server());
    must(&mut forker, Order::Fork(server.addr.to_string()));
    let (client, peer) = stage.client_of(&forker);
    load::exercise(&client, &peer).unwrap();
}
