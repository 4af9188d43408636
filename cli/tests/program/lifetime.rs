//! How the program ends: by a signal, a closed pipe, or the loss of its server.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::support::{Run, Server, petasos};

/// A client that has had an answer, and would go on for ever.
fn busy_client(server: &Server) -> Child {
    let mut command = server.client("ping --count 1000000000000");
    let mut client = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    std::thread::spawn(|| lines.count());
    client
}

#[test]
fn signal_ends_an_idle_server_cleanly() {
    for (signal, args) in
        [(Signal::INT, "tcp://"), (Signal::TERM, "shm://"), (Signal::TERM, "udp:// --spin")]
    {
        let mut server = Server::start(args);
        server.signal(signal);
        assert_eq!(server.status(), Some(0), "{signal:?} {args}");
    }
}

#[test]
fn client_fails_with_the_cause_when_its_server_ends() {
    for (signal, status) in [(Signal::TERM, Some(0)), (Signal::KILL, None)] {
        let mut server = Server::start("shm://");
        let client = busy_client(&server);
        server.signal(signal);
        assert_eq!(server.status(), status);
        let output = client.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains(&server.addr));
    }
}

#[test]
fn stopped_server_is_a_timeout() {
    let server = Server::start("tcp://");
    server.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&server.process)), WaitOptions::UNTRACED).unwrap();
    let report = &server.client("perf push --timeout 50ms --json").ends_with(1).json()[0];
    assert!(report["ops"] == 0 && report["errors"] == 1, "{report}");
    assert!(report["error"].as_str().unwrap().contains("deadline passed"), "{report}");
}

#[test]
fn server_can_be_tied_to_its_parent() {
    let mut server = Server::start("shm://");
    drop(server.process.stdin.take());
    assert_eq!(server.status(), Some(0));
}

#[test]
fn second_server_at_one_address_fails() {
    let server = Server::start("shm://");
    petasos(&format!("serve {}", server.addr)).ends_with(1).complains("another port or name");
}

#[test]
fn closed_pipe_ends_every_command_quietly() {
    let server = Server::start("shm://");
    let clients = ["ping --count 1000000000000", "perf rate --count 1 --json"];
    let others = ["demo", "info", "doctor", "serve shm:// --until-stdin-ends", "--help"];
    for mut command in clients.map(|it| server.client(it)).into_iter().chain(others.map(petasos)) {
        let (_, writer) = std::io::pipe().unwrap();
        assert_eq!(command.stdout(writer).ends_with(0).err, "");
    }
}

#[test]
fn full_disk_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    petasos("info").stdout(full).ends_with(1).complains("cannot write to standard output");
}
