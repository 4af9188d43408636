//! Corners of the engine that take one transport, or one exact order of events, to reach.

use petasos::Method;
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
