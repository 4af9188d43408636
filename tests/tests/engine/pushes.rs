//! The order in which pushes to one buffer take effect.

use std::time::Duration;

use petasos::{Engine, Method};
use petasos_tests::rig::{Mode, Rig};

#[test]
fn empty_push_may_overtake_a_long_one() {
    let pair = Rig::new("shm://", Mode::Background).pair();
    let sink = pair.server.expose_write(vec![0; 2 << 20]).unwrap();
    let push = |len| pair.peer.push(vec![7; len], &sink.handle()).method(Method::Messages).start();
    let (long, empty) = (push(2 << 20), push(0));
    empty.wait().unwrap();
    long.wait().unwrap();
    assert!(sink.reclaim().wait().unwrap() == vec![7; 2 << 20]);
}

#[test]
fn push_that_was_given_up_does_not_undo_a_later_one() {
    let rig = Rig::new("shm://", Mode::Manual);
    let (owner, client) = (rig.listening().build().unwrap(), rig.client());
    let sink = owner.expose_write(vec![0; 8 << 20]).unwrap();
    let peer = client.peer(owner.addr()).unwrap();
    let step = |engine: &Engine| engine.progress(Duration::ZERO).unwrap();
    let push = |offset: u64, byte, len| {
        peer.push(vec![byte; len], &sink.handle().slice(offset..).unwrap()).start()
    };
    let finish = |push: petasos::Pending<Vec<u8>>| {
        client.flush();
        while step(&owner) | step(&client) | !push.is_finished() {}
        push.wait().unwrap();
    };
    finish(push(0, 1, 1));

    let given_up = push(0, 2, 8 << 20);
    step(&owner);
    drop(given_up);
    // Here the second piece of that push begins, which the owner has yet to read.
    finish(push(4 << 20, 3, 4096));
    assert!(sink.reclaim().wait().unwrap()[4 << 20..][..4096] == [3; 4096]);
}
