//! Members that are killed, and come back at another address.

use std::process::{Child, Command, Stdio};

use petasos::{Engine, Group};
use petasos_tests::process::member::{IDLE, RANK, RANKS};
use petasos_tests::rig::{PATIENCE, with_watchdog};

struct Member(Child);

impl Drop for Member {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn killed_member_is_named_and_found_again(listen: &str) {
    let folder = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
        command.arg(folder.path()).args([&rank.to_string(), "5", listen]);
        Member(command.stdin(Stdio::piped()).spawn().unwrap())
    };
    let client = Engine::builder().configure(|it| it.limits.timeout = PATIENCE).build().unwrap();
    let group = Group::from_folder(&client, &folder, 5).unwrap();
    let mut members: Vec<_> = (0..5).map(start).collect();
    group.ready().wait().unwrap();
    let peer = group.member(0).unwrap();
    let (old, mut stream) = (peer.info().unwrap(), peer.subscribe(IDLE, &()).wait().unwrap());
    assert_eq!(stream.next().wait(), Ok(Some(0)));

    drop(members.remove(0));
    let reduced = group.broadcast(RANKS, &()).wait().unwrap();
    assert_eq!(reduced.value, Some(vec![1, 2, 3, 4]));
    assert!(matches!(reduced.failures[..], [(0, _)]));
    stream.next().wait().unwrap_err();

    let waiting = peer.retrying().call(RANK, &()).start();
    members.push(start(0));
    assert_eq!(waiting.wait(), Ok(vec![0]));
    assert_ne!(peer.info().unwrap().addr(), old.addr());
    assert_eq!(group.broadcast(RANKS, &()).wait().unwrap().complete(), Ok(vec![0, 1, 2, 3, 4]));
}

#[test]
fn killed_member_is_named_and_found_again_on_shm() {
    with_watchdog(|| killed_member_is_named_and_found_again("shm://"));
}

#[test]
fn killed_member_is_named_and_found_again_on_tcp() {
    with_watchdog(|| killed_member_is_named_and_found_again("tcp://"));
}

#[test]
fn killed_member_is_named_and_found_again_on_udp() {
    with_watchdog(|| killed_member_is_named_and_found_again("udp://"));
}
