//! Running out of descriptors and memory: a clear error, no spinning, and recovery.

use std::time::Duration;

use petasos::{Error, ErrorKind, Result};
use petasos_tests::process::load;
use petasos_tests::process::orders::{Order, Setup};
use petasos_tests::process::service::ECHO;
use rustix::process::Resource;

use crate::stage::{NOBODY, Stage, eventually, is_root, must, start};

/// A child has at least this many open.
const NO_DESCRIPTORS: Option<u64> = Some(6);

#[track_caller]
fn assert_exhausted<T>(result: Result<T>, words: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains(words), "{error:?}");
}

pub fn server_without_descriptors_serves_its_peers_and_later_the_newcomers(stage: Stage) {
    let mut server = stage.server();
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
    server.limit(Resource::Nofile, NO_DESCRIPTORS);
    assert_exhausted(server.ask::<Result<()>>(Order::Pool(1)), "ulimit -n");

    let (newcomer, waiting) = stage.client_of(&server);
    let before = server.usage().ticks;
    let call = waiting.call(ECHO, &vec![1].into()).timeout(Duration::from_secs(1)).wait();
    assert!(!Error::from(call.unwrap_err()).may_have_run());
    let ticks = server.usage().ticks - before;
    assert!(ticks < 20, "the server spun for {ticks} hundredths of that second");
    load::exercise(&client, &peer).unwrap();

    server.limit(Resource::Nofile, None);
    load::exercise(&newcomer, &waiting).unwrap();
}

pub fn client_without_descriptors_is_told_so_and_connects_later(stage: Stage) {
    let (server, mut client) = (stage.server(), start(&stage.client_setup()));
    let exercise = || Order::Exercise(vec![server.addr.to_string()]);
    client.limit(Resource::Nofile, NO_DESCRIPTORS);
    assert_exhausted(client.ask::<Result<()>>(exercise()), "ulimit -n");
    client.limit(Resource::Nofile, None);
    must(&mut client, exercise());
}

/// A link over shm takes a second descriptor for a moment, which may be the one that is missing.
pub fn server_with_one_descriptor_left_lets_a_newcomer_wait(stage: Stage) {
    let server = stage.server();
    server.limit(Resource::Nofile, Some(server.usage().descriptors + 1));
    let (client, peer) = stage.client_of(&server);
    let call = peer.call(ECHO, &vec![1].into()).timeout(Duration::from_secs(1)).wait();
    assert_eq!(Error::from(call.unwrap_err()).kind(), ErrorKind::TimedOut);
    server.limit(Resource::Nofile, None);
    load::exercise(&client, &peer).unwrap();
}

pub fn server_without_memory_refuses_pools_and_long_calls_until_it_has_some(mut stage: Stage) {
    // The allocator holds up to 64 MiB of address space in reserve.
    const LEN: usize = 100 << 20;
    stage.config.limits.max_message_size = 2 * LEN as u64;
    let mut server = stage.server();
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
    server.limit(Resource::As, Some(server.usage().mapped + (16 << 20)));
    assert_exhausted(server.ask::<Result<()>>(Order::Pool(LEN)), "out of memory");
    assert_exhausted(load::echo(&peer, 0, LEN), "out of memory");
    load::exercise(&client, &peer).unwrap();
    server.limit(Resource::As, None);
    must(&mut server, Order::Pool(LEN));
    load::echo(&peer, 0, LEN).unwrap();
    eventually(|| server.status().idle);
}

pub fn transfers_go_in_messages_while_no_memory_can_be_locked(stage: Stage) {
    // Root may lock any amount.
    let user = is_root().then_some(NOBODY);
    let (server, mut client) = (stage.server(), start(&Setup { user, ..stage.client_setup() }));
    let mut fallbacks_at = |limit| {
        client.limit(Resource::Memlock, limit);
        let before = client.status().fallbacks;
        must(&mut client, Order::Exercise(vec![server.addr.to_string()]));
        client.status().fallbacks - before
    };
    let fallbacks = [None, Some(0), None].map(&mut fallbacks_at);
    assert!(stage.scheme() != "verbs+rc" || matches!(fallbacks, [0, (1..), 0]), "{fallbacks:?}");
}
