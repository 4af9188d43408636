//! Petasos in both roles.

use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use petasos::mercury::{self, Bound};
use petasos::{Call, Engine, Error, ErrorKind, Peer, RemoteRead, RemoteWrite, Responder, Rpc};

use crate::service::{self, ADD, ECHO, FAIL, FILL, SHUTDOWN, SUM, SUM_BOUND, builder, server};

const SOON: Duration = Duration::from_millis(100);

fn peer(client: &Engine, server: &Engine) -> Peer {
    client.peer(mercury::from_text(&mercury::to_text(server.addr()).unwrap()).unwrap()).unwrap()
}

fn failure<T: std::fmt::Debug>(result: Result<T, impl Into<Error> + std::fmt::Debug>) -> Error {
    result.map_err(Into::into).unwrap_err()
}

/// Has the calls of `rpc` come out of a channel, unanswered.
fn hold<A: serde::de::DeserializeOwned + Send + 'static>(
    engine: &Engine,
    rpc: Rpc<A, ()>,
) -> mpsc::Receiver<(Call, A, Responder<()>)> {
    let (sender, calls) = mpsc::channel();
    engine
        .register_deferred(rpc, move |call, args, reply| _ = sender.send((call, args, reply)))
        .unwrap();
    calls
}

#[test]
#[ignore = "needs libfabric"]
fn each_dialect_works_and_the_same_handlers_serve_petasos() {
    for (is_mercury, cores) in [(true, 1), (true, 3), (false, 1)] {
        let (server, client) =
            (server(builder().listen("tcp://").cores(cores)), Engine::new().unwrap());
        // A client that is given both addresses keeps to Petasos's own protocol.
        let peer =
            if is_mercury { peer(&client, &server) } else { client.peer(server.addr()).unwrap() };
        service::check_plain(&client, &peer);
        service::check_thallium(&client, &peer);
        service::check_margo(&client, &peer);
        assert_eq!(peer.info().unwrap().transport().starts_with("mercury+"), is_mercury);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn handlers_error_is_a_code_and_never_says_that_it_did_not_run() {
    const NESTED: Rpc<(), ()> = Rpc::new("nested");
    let (server, client) = (server(builder()), Engine::new().unwrap());
    server.register(NESTED, async |_, ()| Err(Error::new(ErrorKind::UnknownRpc, "inner"))).unwrap();
    for (rpc, kind) in [(FAIL, ErrorKind::PermissionDenied), (NESTED, ErrorKind::HandlerFailed)] {
        let error = failure(peer(&client, &server).call(rpc, &()).wait());
        assert_eq!((error.kind(), error.may_have_run()), (kind, true), "{error}");
    }
    let short = Rpc::<u8, i32>::new("add").service(7);
    assert_eq!(failure(peer(&client, &server).call(short, &1).wait()).kind(), ErrorKind::Encoding);
    server.unregister(ADD).unwrap();
    assert_eq!(
        failure(peer(&client, &server).call(ADD, &(1, 2)).wait()).kind(),
        ErrorKind::UnknownRpc
    );
}

#[test]
#[ignore = "needs libfabric"]
fn remote_shutdown_is_off_unless_it_is_asked_for() {
    let (server, client) = (server(builder()), Engine::new().unwrap());
    assert_eq!(peer(&client, &server).call(SHUTDOWN, &()).wait().unwrap(), -1);
    assert_eq!(peer(&client, &server).call(ADD, &(1, 2)).wait().unwrap(), 3);
    let server =
        self::server(builder().configure(|it| it.transports.mercury.remote_shutdown = true));
    assert_eq!(peer(&client, &server).call(SHUTDOWN, &()).wait().unwrap(), 0);
    server.closed().wait().unwrap();
}

#[test]
#[ignore = "needs libfabric"]
fn engine_with_a_secret_neither_listens_nor_calls_unless_that_is_meant() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "sixteen bytes and more").unwrap();
    let secret = |config: &mut petasos::Config| config.secret_file = Some(file.path().into());
    let error = builder().configure(secret).build().unwrap_err();
    assert!(error.to_string().contains("transports.mercury.without_secret"), "{error}");
    let open = server(
        builder().configure(secret).configure(|it| it.transports.mercury.without_secret = true),
    );
    let guarded = Engine::builder().configure(secret).build().unwrap();
    assert_eq!(guarded.peer(open.addr()).unwrap_err().kind(), ErrorKind::PermissionDenied);
    let stranger = Engine::new().unwrap();
    assert_eq!(peer(&stranger, &open).call(ADD, &(1, 2)).wait().unwrap(), 3);
    // With a secret, a status would list the engine's clients.
    let status = Rpc::<(), ()>::new("petasos.engine.status");
    assert_eq!(
        failure(peer(&stranger, &open).call(status, &()).wait()).kind(),
        ErrorKind::UnknownRpc
    );
}

#[test]
#[ignore = "needs libfabric"]
fn memory_of_a_call_that_timed_out_is_quarantined_until_its_answer() {
    const PUT: Rpc<RemoteWrite, ()> = Rpc::new("put");
    let (server, client) = (server(builder()), Engine::new().unwrap());
    let (calls, exposed) = (hold(&server, PUT), client.expose_write(vec![0; 100_000]).unwrap());
    let pending = peer(&client, &server).call(PUT, &exposed.handle()).start();
    let (call, handle, reply) = calls.recv().unwrap();
    drop(pending);
    let reclaiming = exposed.reclaim().start();
    call.push(vec![1; 100_000], &handle).wait().unwrap();
    assert!(!reclaiming.is_finished());
    assert_eq!(client.stats().counters.quarantined_bytes, 100_000);
    reply.send(Ok(()));
    assert_eq!(reclaiming.wait().unwrap(), vec![1; 100_000]);
    assert_eq!(client.stats().counters.quarantined_bytes, 0);
    // Its key has died with it.
    assert!(call.push(vec![2; 100_000], &handle).timeout(10 * SOON).wait().is_err());
}

#[test]
#[ignore = "needs libfabric"]
fn handle_from_an_earlier_call_is_quarantined_while_a_later_one_is_unanswered() {
    const WORK: Rpc<(), ()> = Rpc::new("work");
    let (server, client) = (server(builder()), Engine::new().unwrap());
    let (calls, peer) = (hold(&server, WORK), peer(&client, &server));
    let [first, second] = [(); 2].map(|()| client.expose_write(vec![0; 10]).unwrap());
    [&first, &second].iter().for_each(|it| peer.call(FILL, &(0, 10, it.handle())).wait().unwrap());
    let pending = peer.call(WORK, &()).start();
    let (.., reply) = calls.recv().unwrap();
    drop(pending);
    assert_eq!(first.reclaim().timeout(SOON).wait().unwrap_err().kind(), ErrorKind::Quarantined);
    reply.send(Ok(()));
    assert_eq!(second.reclaim().wait().unwrap(), [1; 10]);
}

#[test]
#[ignore = "needs libfabric"]
fn memory_of_a_call_whose_link_ended_stays_quarantined() {
    const GET: Rpc<RemoteRead, ()> = Rpc::new("get");
    let server = server(builder());
    let client = Engine::builder().configure(|it| it.limits.peer_timeout = SOON).build().unwrap();
    let (calls, exposed) = (hold(&server, GET), client.expose_read(vec![7; 100_000]).unwrap());
    let pending = peer(&client, &server).call(GET, &exposed.handle()).start();
    let (call, handle, _reply) = calls.recv().unwrap();
    drop(pending);
    assert_eq!(exposed.reclaim().wait().unwrap_err().kind(), ErrorKind::Quarantined);
    assert_eq!(client.stats().counters.links, 0);
    assert_eq!(call.pull(&handle, vec![0; 100_000]).wait().unwrap(), vec![7; 100_000]);
}

#[test]
#[ignore = "needs libfabric"]
fn key_of_a_pools_buffer_dies_with_its_exposure() {
    const KEEP: Rpc<RemoteRead, ()> = Rpc::new("keep");
    let (server, client) = (server(builder()), Engine::new().unwrap());
    let (calls, pool) = (hold(&server, KEEP), client.pool(1, 100_000).unwrap());
    let exposed = client.expose_read(pool.get().wait().unwrap()).unwrap();
    let pending = peer(&client, &server).call(KEEP, &exposed.handle()).start();
    let (call, handle, reply) = calls.recv().unwrap();
    reply.send(Ok(()));
    pending.wait().unwrap();
    call.peer().pull(&handle, vec![0; 100_000]).wait().unwrap();
    exposed.reclaim().wait().unwrap();
    assert!(call.peer().pull(&handle, vec![0; 100_000]).timeout(10 * SOON).wait().is_err());
}

#[test]
#[ignore = "needs libfabric"]
fn calls_beyond_a_peers_limit_wait_and_another_peer_is_served() {
    const SLOW: Rpc<(), ()> = Rpc::new("slow");
    let server = server(builder().configure(|it| it.limits.max_calls_per_peer = 3));
    let [greedy, modest] = [(); 2].map(|()| Engine::new().unwrap());
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (seen, (release, gate)) = (most.clone(), tokio::sync::watch::channel(false));
    let handler = async move |_, ()| {
        most.fetch_max(running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        gate.clone().wait_for(|open| *open).await.map_err(Error::other)?;
        Ok(_ = running.fetch_sub(1, Ordering::SeqCst))
    };
    server.register(SLOW, handler).unwrap();
    let to_server = peer(&greedy, &server);
    let calls: Vec<_> = (0..500).map(|_| to_server.call(SLOW, &()).start()).collect();
    // An unknown RPC is refused at once, so all those have arrived by then.
    to_server.ping().wait().unwrap();
    assert_eq!(peer(&modest, &server).call(ADD, &(1, 2)).wait().unwrap(), 3);
    release.send(true).unwrap();
    calls.into_iter().for_each(|call| call.wait().unwrap());
    assert_eq!(seen.load(Ordering::SeqCst), 3);
}

#[test]
#[ignore = "needs libfabric"]
fn message_over_the_limit_is_refused_before_it_is_pulled() {
    let server = server(builder().configure(|it| it.limits.max_message_size = 10_000));
    let client = Engine::new().unwrap();
    let error = failure(peer(&client, &server).call(ECHO, &Some(service::letters(20_000))).wait());
    assert_eq!(error.kind(), ErrorKind::TooLarge, "{error}");
    assert_eq!(client.stats().counters.regions, 0);
}

#[test]
#[ignore = "needs libfabric"]
fn bound_handle_is_followed_only_if_that_is_allowed() {
    const RELAY: Rpc<RemoteRead, u64> = Rpc::new("relay");
    const SEND: Rpc<Bound<RemoteRead>, u64> = Rpc::new("relay");
    for follow in [false, true] {
        let owner = builder().build().unwrap();
        let store = server(builder().configure(|it| it.bulk.follow_handles = follow));
        let relay = builder().build().unwrap();
        let onward = peer(&relay, &store);
        relay
            .register(RELAY, async move |_, it| Ok(onward.call(SUM_BOUND, &Bound(it)).await?))
            .unwrap();
        let exposed = owner.expose_read(vec![2; 30_000]).unwrap();
        let result = peer(&owner, &relay).call(SEND, &Bound(exposed.handle())).wait();
        let expected = if follow { Ok(60_000) } else { Err(ErrorKind::PermissionDenied) };
        assert_eq!(result.map_err(|it| Error::from(it).kind()), expected);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn what_that_wire_cannot_do_is_an_error_that_says_so() {
    let (server, client) = (server(builder().listen("tcp://")), Engine::new().unwrap());
    let peer = peer(&client, &server);
    let says = |error: Error, words: &str| {
        assert!(error.to_string().contains(words) && !error.may_have_run(), "{error}")
    };
    let call = |handle| failure(peer.call(SUM, &(0, 1, handle)).wait());
    says(client.with_exposed(&[1; 100], call).unwrap(), "it is borrowed");
    says(call(server.expose_read(vec![1]).unwrap().handle()), "not this engine's own");
    says(failure(peer.call(Rpc::<char, ()>::new("x"), &'c').wait()), "char has no layout");

    let lent = peer.call(Rpc::<u8, RemoteRead>::new("lend"), &0).wait().unwrap();
    let native = client.peer(server.addr()).unwrap();
    says(failure(native.call(SUM, &(0, 1, lent.clone())).wait()), "only at a mercury+ address");
    says(native.pull(&lent, vec![0; 50_000]).wait().unwrap_err(), "not this peer's");
    says(peer.pull(&lent, vec![0; 50_000]).checksum(true).wait().unwrap_err(), "no checksum");
    let forged = peer.call(Rpc::<u8, RemoteWrite>::new("lend"), &0).wait().unwrap();
    says(peer.push(vec![0; 10], &forged).wait().unwrap_err(), "not exposed for write");

    let file = tempfile::NamedTempFile::new().unwrap();
    petasos::addr_file::write(&file, peer.info().unwrap().addr()).unwrap();
    says(
        failure(client.peer_from_file(&file).unwrap().call(ADD, &(1, 2)).wait()),
        "an address file",
    );
    says(client.peer("mercury+na+sm://7-0").unwrap_err(), "only over libfabric");
}

#[test]
#[ignore = "needs libfabric"]
fn server_that_is_silent_or_absent_is_an_error_that_names_the_likely_cause() {
    let client =
        Engine::builder().configure(|it| it.limits.connect_timeout = 5 * SOON).build().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer =
        client.peer(format!("mercury+ofi+tcp://{}", listener.local_addr().unwrap())).unwrap();
    let error = failure(peer.call(ADD, &(1, 2)).wait());
    assert!(
        error.to_string().contains("tcp against tcp;ofi_rxm") && !error.may_have_run(),
        "{error}"
    );
    drop(listener);
    let error = failure(peer.call(ADD, &(1, 2)).wait());
    assert!(
        error.to_string().contains("is the server running") && !error.may_have_run(),
        "{error}"
    );
}

#[test]
#[ignore = "needs libfabric"]
fn mercury_and_petasos_share_a_process_though_their_eager_limits_differ() {
    let (server, client) = (server(builder().listen("ofi+tcp://")), Engine::new().unwrap());
    for peer in [client.peer(server.addr()).unwrap(), peer(&client, &server)] {
        assert_eq!(peer.call(ADD, &(1, 2)).wait().unwrap(), 3);
    }
}
