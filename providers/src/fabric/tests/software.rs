//! Tests on libfabric's software providers, which need no device.

use super::*;

const TCP: &str = "ofi+tcp://127.0.0.1:0";
const TCP_MSG: &str = "ofi+tcp+msg://127.0.0.1:0";
const SHM: &str = "ofi+shm://";

#[test]
#[ignore = "needs libfabric"]
fn frames_arrive_whole_and_in_order_before_the_close() {
    for at in [TCP, TCP_MSG, SHM] {
        stream_and_close(&mut connected(at).0);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn providers_with_quirks_of_their_own_carry_frames_too() {
    for at in ["ofi+sockets+msg://", "ofi+sockets://", "ofi+udp://"] {
        stream_and_close(&mut connected(&format!("{at}127.0.0.1")).0);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn endpoints_work_without_a_shared_receive_queue() {
    stream_without_a_shared_queue(TCP_MSG);
}

#[test]
#[ignore = "needs libfabric"]
fn stalled_peers_leave_buffers_for_the_others() {
    [TCP, TCP_MSG, SHM].into_iter().for_each(stalled_peers_starve_no_one);
}

#[test]
#[ignore = "needs libfabric"]
fn lent_memory_is_read_and_never_offered_for_writing() {
    for at in [TCP, TCP_MSG, SHM] {
        let (mut theirs, mut ours) = (vec![7; 3 << 20], vec![0; 3 << 20]);
        let (mut sides, _) = connected(at);
        let Some(direct) = sides[0].direct() else {
            assert!(at != TCP && sides[0].provider.rma().is_none());
            continue;
        };
        let fence = if at == TCP_MSG { Fence::Close } else { Fence::None };
        assert_eq!((direct.fence, direct.put), (fence, false));
        let (_, grant) = sides[1].lend(&mut theirs, Access::RemoteRead);
        transfer(&mut sides, Direction::Pull, &mut ours, grant).unwrap();
        assert!(ours == theirs);
        let rma = sides[1].provider.rma().unwrap();
        // SAFETY: the memory outlives the provider.
        assert!(unsafe { rma.register(Span::of_mut(&mut theirs), Access::RemoteWrite) }.is_err());
    }
}

#[test]
#[ignore = "needs libfabric"]
fn message_waits_behind_no_more_reads_than_the_window_holds() {
    const READS: usize = 16;
    let len = WINDOW as usize / 2;
    let (mut lent, mut copy) = (vec![7; len], vec![0; READS * len]);
    let (mut sides, _) = connected(TCP);
    let (_, grant) = sides[1].lend(&mut lent, Access::RemoteRead);
    for part in copy.chunks_mut(len) {
        sides[0].start(Direction::Pull, part, grant);
    }
    sides[0].poll(Time::now());
    sides[0].send(&[0]).unwrap();
    run(&mut sides[1..], |owner| !owner[0].log.frames.is_empty());
    sides[1].send(&[0]).unwrap();
    run(&mut sides, |sides| !sides[0].log.frames.is_empty());
    // Two were ahead of it, and the two that took their places may have come with it.
    assert!(sides[0].log.completed.len() <= 4, "{}", sides[0].log.completed.len());
    run(&mut sides, |sides| sides[0].log.completed.len() == READS);
    assert!(copy.chunks(len).all(|part| part == lent));
}

#[test]
#[ignore = "needs libfabric 2: scripts/test-fabrics runs it"]
fn on_libfabric_2_closing_in_the_middle_of_a_read_ends_it_once_and_harms_nothing() {
    let (mut theirs, mut ours) = (vec![7; 16 << 20], vec![0; 16 << 20]);
    let (mut sides, address) = connected(TCP_MSG);
    assert!(sides[0].direct().is_some(), "this libfabric is too old");
    let (_, grant) = sides[1].lend(&mut theirs, Access::RemoteRead);
    let op = sides[0].start(Direction::Pull, &mut ours, grant);
    // SAFETY: the provider writes the memory only while it is polled.
    run(&mut sides, |_| unsafe { ours.as_ptr().read_volatile() } == 7);
    sides[0].provider.close(sides[0].conn());
    run(&mut sides[..1], |sides| sides[0].log.completed.contains_key(&op));
    assert_eq!(sides[0].log.completed[&op].as_ref().unwrap_err().kind(), ErrorKind::Disconnected);
    run(&mut sides, |sides| !sides[1].log.downs.is_empty());
    sides.iter_mut().for_each(|side| side.log = Log::default());
    sides[0].provider.connect(&address, Time::now()).unwrap();
    run(&mut sides, all_up);
    stream_and_close(&mut sides);
}

#[test]
#[ignore = "needs libfabric"]
fn restarted_server_resets_the_old_connection() {
    // A process that another test starts would inherit libfabric's listener, and so keep its port.
    if alone(&[]) {
        let ([client, server], address) = connected(TCP);
        drop(server);
        let mut sides = [client, Side::server(&address.to_string()).0];
        run(&mut sides, |sides| {
            let _ = sides[0].send(b"anyone?");
            !sides[0].log.downs.is_empty()
        });
        assert_eq!(sides[0].log.downs[0].1.kind(), ErrorKind::Disconnected);
        assert!(sides[1].log.ups.is_empty() && sides[1].log.frames.is_empty());
    }
}

#[test]
#[ignore = "needs libfabric"]
fn restarted_server_is_reached_although_the_provider_still_has_a_stream_to_the_old_one() {
    // A process that another test starts would inherit libfabric's listener, and so keep its port.
    if alone(&[]) {
        let ([mut client, server], address) = connected(TCP);
        drop(server);
        let server = Side::server(&address.to_string()).0;
        client.log = Log::default();
        client.provider.connect(&address, Time::now()).unwrap();
        client.provider.flush(Time::now());
        let mut sides = [client, server];
        run(&mut sides, all_up);
        stream_and_close(&mut sides);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn slow_server_gets_one_connection_however_often_it_was_asked() {
    for at in [TCP, SHM] {
        let ([mut client, mut server], address) = connected(at);
        client.provider.connect(&address, Time::now()).unwrap();
        // The client's clock runs on while the server does nothing. The last `Open` is only queued.
        let mut now = Time::now();
        for _ in 0..8 {
            (0..3).for_each(|_| _ = client.provider.poll(now, &mut client.log));
            now = now + Duration::from_secs(10);
            client.provider.poll(now, &mut client.log);
        }
        server.provider.poll(Time::now(), &mut server.log);
        server.provider.flush(Time::now());
        let mut sides = [client, server];
        run(&mut sides, |sides| sides[0].log.ups.len() == 2);
        stream_and_close(&mut sides);
        assert_eq!(sides[1].log.ups.len(), 2);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn vanished_server_ends_old_and_new_connections() {
    for at in [TCP, TCP_MSG, SHM] {
        let ([client, server], address) = connected(at);
        drop(server);
        let sides = &mut [client];
        run(sides, |sides| {
            let _ = sides[0].send(b"anyone?");
            !sides[0].log.downs.is_empty()
        });
        let (_, error) = sides[0].log.downs.remove(0);
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
        let error = sides[0].provider.connect(&address, Time::now()).err().unwrap_or_else(|| {
            run(sides, |sides| !sides[0].log.downs.is_empty());
            sides[0].log.downs.remove(0).1
        });
        assert!(error.to_string().contains("is the server running"), "{error}");
    }
}

#[test]
#[ignore = "needs libfabric"]
fn shm_name_is_taken_until_its_server_is_gone_and_then_serves_again() {
    let ([mut client, server], address) = connected(SHM);
    let (mut rival, _) = Side::open(&address, Role::Listen).unwrap();
    assert_eq!(rival.provider.listen(&address).unwrap_err().kind(), ErrorKind::AlreadyExists);
    drop(server);
    client.send(b"into the void").unwrap();
    let refused = client.provider.connect(&address, Time::now()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unreachable);
    rival.provider.listen(&address).unwrap();
    client.provider.close(client.conn());
    client.log = Log::default();
    client.provider.connect(&address, Time::now()).unwrap();
    let mut sides = [client, rival];
    run(&mut sides, all_up);
    stream_and_close(&mut sides);
}

#[test]
#[ignore = "needs libfabric"]
fn shm_server_survives_a_client_that_left_before_it_was_heard() {
    const SERVER: &str = "PETASOS_TEST_SERVER";
    const CLIENT: &str = "PETASOS_TEST_CLIENT";
    if let (Ok(address), Ok(note)) = (std::env::var(SERVER), std::env::var(CLIENT)) {
        let Side { mut provider, mut log, .. } = Side::client(&endpoint(&address));
        provider.poll(Time::now(), &mut log);
        return std::fs::write(note, format!("petasos-ofi-{:08x}-", std::process::id())).unwrap();
    }
    let ((server, address), note) = (Side::server(SHM), tempfile::NamedTempFile::new().unwrap());
    alone(&[(SERVER, &address.to_string()), (CLIENT, note.path().to_str().unwrap())]);
    let mut sides = [Side::client(&address), server];
    run(&mut sides, all_up);
    stream_and_close(&mut sides);
    let prefix = std::fs::read_to_string(note).unwrap();
    let files = std::fs::read_dir("/dev/shm").unwrap().flatten();
    let left = files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix));
    left.for_each(|file| std::fs::remove_file(file.path()).unwrap());
}

#[test]
#[ignore = "needs libfabric"]
fn more_connections_than_shm_has_addresses_come_and_go() {
    let (mut sides, address) = connected(SHM);
    for round in 1..300 {
        sides.iter_mut().for_each(|side| side.provider.close(side.conn()));
        // The first poll ends the farewell, and the next ones free the slot.
        for Side { provider, log, .. } in &mut sides {
            (0..4).for_each(|_| _ = provider.poll(Time::now(), log));
        }
        sides[0].provider.connect(&address, Time::now()).unwrap();
        run(&mut sides, |sides| sides.iter().all(|side| side.log.ups.len() > round));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn wrong_provider_domain_or_key_is_an_error_that_names_it() {
    let setting = |domain: Option<&str>, key: Option<&str>| FabricConfig {
        domain: domain.map(Into::into),
        auth_key: key.map(Into::into),
        ..FabricConfig::default()
    };
    for (at, config, kind, part) in [
        ("ofi+absent://", setting(None, None), ErrorKind::Unsupported, "no \"absent\" provider"),
        (TCP, setting(Some("absent0"), None), ErrorKind::InvalidInput, "named \"absent0\""),
        (TCP, setting(None, Some("xyz")), ErrorKind::InvalidInput, "hexadecimal"),
        (TCP, setting(None, Some("0123")), ErrorKind::InvalidInput, "takes that auth_key"),
    ] {
        let error = resolve(&endpoint(at), Role::Listen, &config).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(part), "{error:?}");
    }
    let config = setting(Some("lo"), None);
    open(
        &resolve(&endpoint(TCP), Role::Listen, &config).unwrap()[0],
        (&config, &Default::default()),
        false,
        u64::MAX,
    )
    .unwrap();
}

#[test]
#[ignore = "needs libfabric"]
fn report_lists_schemes_that_can_be_opened() {
    for at in [TCP, TCP_MSG, SHM] {
        let providers = fabric_report().unwrap().providers;
        assert!(providers.iter().any(|provider| provider.scheme == endpoint(at).scheme()));
    }
}
