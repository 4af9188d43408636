//! Retries and address files, on a virtual clock.

use std::sync::{Arc, Mutex};

use petasos::{Engine, Error, ErrorKind, Rpc, Sim, addr_file};
use petasos_tests::rig::PATIENCE;

use crate::{SECOND, stormy};

/// Notes its argument, and answers after a second.
const NOTE: Rpc<u32, ()> = Rpc::new("test.note");
type Notes = Arc<Mutex<Vec<u32>>>;

fn start(sim: &Sim, listen: &str, notes: &Notes) -> Engine {
    let (engine, notes) = (sim.engine().listen(listen).build().unwrap(), notes.clone());
    let note = async move |call: petasos::Call, number| {
        notes.lock().unwrap().push(number);
        call.engine().sleep(SECOND).await
    };
    engine.register(NOTE, note).unwrap();
    engine
}

#[test]
fn call_that_may_have_run_is_repeated_only_if_idempotent() {
    let (sim, notes) = (Sim::new(1), Notes::default());
    let (server, client) = (start(&sim, "sim://a", &notes), sim.engine().build().unwrap());
    let peer = client.peer("sim://a").unwrap().retrying();
    let (once, again) = (peer.call(NOTE, &1).start(), peer.call(NOTE.idempotent(), &2).start());
    let hopeless = peer.call(NOTE.idempotent(), &3).timeout(2 * SECOND).start();
    sim.sleep(SECOND / 2).unwrap();
    sim.kill(server).unwrap();
    let error = Error::from(hopeless.wait().unwrap_err());
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::TimedOut, true), "{error}");
    let _server = start(&sim, "sim://a", &notes);
    assert!(Error::from(once.wait().unwrap_err()).may_have_run());
    again.wait().unwrap();
    assert_eq!(*notes.lock().unwrap(), [1, 2, 3, 2]);
}

#[test]
fn retries_back_off_with_jitter_and_end_at_the_deadline() {
    let attempts = |seed| {
        let sim = Sim::new(seed);
        let client = sim.engine().build().unwrap();
        let call = client.peer("sim://nobody").unwrap().retrying().call(NOTE, &0);
        let error = Error::from(call.timeout(60 * SECOND).wait().unwrap_err());
        assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::TimedOut, false), "{error}");
        assert_eq!(sim.elapsed().as_secs(), 60);
        client.stats().counters.calls_started
    };
    let counts = [1, 2, 3, 4].map(attempts);
    assert!(counts.iter().all(|count| (66..128).contains(count)), "{counts:?}");
    assert!(counts.iter().any(|count| *count != counts[0]), "{counts:?}");
}

#[test]
fn plain_call_connects_at_once_while_others_back_off() {
    let (sim, notes) = (Sim::new(1), Notes::default());
    let client = sim.engine().build().unwrap();
    let peer = client.peer("sim://a").unwrap();
    let dropped = peer.retrying().call(NOTE, &1).start();
    sim.sleep(10 * SECOND).unwrap();
    drop(dropped);
    let (_server, began) = (start(&sim, "sim://a", &notes), sim.elapsed());
    peer.call(NOTE, &2).wait().unwrap();
    assert!(sim.elapsed() - began < SECOND + SECOND / 500);
    sim.sleep(10 * SECOND).unwrap();
    assert_eq!(*notes.lock().unwrap(), [2]);
}

#[test]
fn calls_keep_their_order_and_leave_an_address_that_is_silent() {
    let (sim, notes, folder) = (Sim::new(1), Notes::default(), tempfile::tempdir().unwrap());
    let (path, client) = (folder.path().join("addr"), sim.engine().build().unwrap());
    let (old, new) = (start(&sim, "sim://old", &notes), start(&sim, "sim://new", &notes));
    addr_file::write(&path, old.addr()).unwrap();
    sim.partition(&client, &old).unwrap();
    let peer = client.peer_from_file(&path).unwrap().retrying();
    let calls: Vec<_> = (0..20).map(|number| peer.call(NOTE, &number).start()).collect();
    sim.sleep(SECOND).unwrap();
    addr_file::write(&path, new.addr()).unwrap();
    calls.into_iter().for_each(|call| call.wait().unwrap());
    assert!(sim.elapsed() < 3 * SECOND, "{:?}", sim.elapsed());
    assert_eq!(*notes.lock().unwrap(), Vec::from_iter(0..20));
}

#[test]
fn missing_file_times_out_on_the_engines_clock() {
    let (sim, folder) = (Sim::new(1), tempfile::tempdir().unwrap());
    let client = sim.engine().build().unwrap();
    let error = client.read_addr_file(folder.path().join("addr")).wait().unwrap_err();
    assert!(error.to_string().contains("it does not exist after 30s"), "{error}");
    assert_eq!((error.kind(), sim.elapsed().as_secs()), (ErrorKind::TimedOut, 30));
}

#[test]
fn file_that_hangs_stops_no_other_call() {
    let (folder, engine) = (tempfile::tempdir().unwrap(), Engine::new().unwrap());
    let path = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    engine.register(NOTE, async |_, _| Ok(())).unwrap();
    let read = engine.read_addr_file(&path).start();
    // This returns once the engine has opened it too.
    let mut pipe = std::fs::File::options().write(true).open(&path).unwrap();
    engine.local_peer().unwrap().call(NOTE, &0).wait().unwrap();
    assert!(!read.is_finished());
    std::io::Write::write_all(&mut pipe, b"shm://slow").unwrap();
    drop(pipe);
    assert_eq!(read.wait().unwrap().to_string(), "shm://slow");
}

#[test]
fn no_call_runs_twice_or_against_its_error_while_links_break() {
    let run = |seed| {
        let (sim, notes, folder) = (stormy(seed), Notes::default(), tempfile::tempdir().unwrap());
        let (path, client) = (folder.path().join("addr"), sim.engine().build().unwrap());
        let (peer, mut calls) = (client.peer_from_file(&path).unwrap().retrying(), Vec::new());
        let mut server = None;
        for number in 0..200 {
            if number % 40 == 5 {
                let new = start(&sim, &format!("sim://{number}"), &notes);
                addr_file::write(&path, new.addr()).unwrap();
                server.replace(new).into_iter().for_each(|old| sim.kill(old).unwrap());
            }
            calls.push(
                peer.call(if number % 2 == 0 { NOTE } else { NOTE.idempotent() }, &number).start(),
            );
            sim.sleep(SECOND / 4).unwrap();
        }
        for (number, call) in (0..).zip(calls) {
            let result = call.wait().map_err(Error::from);
            let runs = notes.lock().unwrap().iter().filter(|it| **it == number).count();
            match result {
                Ok(()) => assert!(runs == 1 || runs > 1 && number % 2 == 1, "seed {seed}"),
                Err(it) => {
                    assert!(number % 2 == 0 && it.may_have_run() && runs < 2, "{seed}: {it}")
                }
            }
        }
        sim.audit().history
    };
    assert_eq!([1, 2, 3, 4].map(run), [1, 2, 3, 4].map(run));
}

#[test]
fn handler_that_holds_the_only_worker_can_have_a_file_read() {
    const OUTER: Rpc<(), ()> = Rpc::new("test.outer");
    let builder = Engine::builder().listen("shm://").configure(|config| config.workers = 1);
    let (folder, engine) = (tempfile::tempdir().unwrap(), builder.build().unwrap());
    let path = folder.path().join("addr");
    addr_file::write(&path, engine.addr()).unwrap();
    let peer = engine.peer_from_file(path).unwrap();
    engine.register(NOTE, async |_, _| Ok(())).unwrap();
    engine.register_blocking(OUTER, move |_, ()| Ok(peer.call(NOTE, &0).wait()?)).unwrap();
    engine.local_peer().unwrap().call(OUTER, &()).wait().unwrap();
}

#[test]
fn retries_end_with_their_call_or_their_engine() {
    const OUTER: Rpc<(), ()> = Rpc::new("test.outer");
    let sim = Sim::new(1);
    let engine = sim.engine().build().unwrap();
    let peer = engine.peer("sim://nobody").unwrap().retrying();
    let endless = peer.call(NOTE, &0).timeout(1000 * SECOND).start();
    engine.register(OUTER, async move |_, ()| Ok(peer.call(NOTE, &0).await?)).unwrap();
    let outer = || engine.local_peer().unwrap().call(OUTER, &());
    let (_expired, cancelled) = (outer().timeout(SECOND).start(), outer().start());
    sim.sleep(SECOND / 2).unwrap();
    assert_eq!(engine.stats().counters.serving, 2);
    drop(cancelled);
    sim.sleep(SECOND).unwrap();
    assert_eq!(engine.stats().counters.serving, 0);
    drop(engine);
    assert_eq!(endless.wait().unwrap_err().kind(), Some(ErrorKind::ShutDown));
}

#[test]
fn one_way_call_that_finds_no_address_is_counted_as_lost() {
    let (sim, folder) = (Sim::new(1), tempfile::tempdir().unwrap());
    let client = sim.engine().build().unwrap();
    let peer = client.peer_from_file(folder.path().join("addr")).unwrap();
    assert_eq!(peer.notify(NOTE, &0).wait().unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(client.stats().counters.one_way_calls_lost, 1);
}

#[test]
fn one_way_call_is_sent_although_its_engine_is_dropped_while_the_file_is_read() {
    let (folder, (noted, notes)) = (tempfile::tempdir().unwrap(), std::sync::mpsc::channel());
    let server = Engine::builder().listen("tcp://127.0.0.1:0").build().unwrap();
    server.register(NOTE, async move |_, number| Ok(_ = noted.send(number))).unwrap();
    let path = folder.path().join("addr");
    addr_file::write(&path, server.addr()).unwrap();
    // Nothing drives it before it is dropped.
    let builder = Engine::builder().background(false);
    let client = builder.configure(|it| it.limits.linger = PATIENCE).build().unwrap();
    drop(client.peer_from_file(&path).unwrap().notify(NOTE, &7).start());
    drop(client);
    assert_eq!(notes.recv_timeout(PATIENCE), Ok(7));
}

#[test]
fn transfer_before_the_first_call_says_how_to_find_the_peer() {
    let (sim, folder) = (Sim::new(1), tempfile::tempdir().unwrap());
    let (server, client) =
        (start(&sim, "sim://a", &Notes::default()), sim.engine().build().unwrap());
    addr_file::write(folder.path().join("addr"), server.addr()).unwrap();
    let peer = client.peer_from_file(folder.path().join("addr")).unwrap();
    let data = server.expose_read(b"abc").unwrap();
    let error = peer.pull(&data.handle(), vec![0; 3]).wait().unwrap_err();
    assert!(error.to_string().contains("ping it first"), "{error}");
    peer.ping().wait().unwrap();
    assert_eq!(peer.pull(&data.handle(), vec![0; 3]).wait().unwrap(), b"abc");
}
