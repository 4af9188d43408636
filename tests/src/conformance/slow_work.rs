//! Steps for the workers, and the limits of single RPCs.

use std::sync::{Arc, Mutex, mpsc};

use petasos::{Bytes, Call, ErrorKind, Rpc};

use super::{ECHO, HOLD, Held, failure, serve_echo};
use crate::rig::Rig;

pub fn offloaded_step_leaves_the_loop_free_and_its_panic_fails_it_alone(rig: &Rig) {
    const STEP: Rpc<u64, u64> = Rpc::new("test.step");
    let (pair, (release, released)) = (rig.pair(), mpsc::channel::<u64>());
    let released = Arc::new(Mutex::new(released));
    let handler = async move |call: Call, divisor| {
        call.engine()
            .offload(move || released.lock().map(|it| it.recv().unwrap()).unwrap() / divisor)
            .await
    };
    pair.server.register(STEP, handler).unwrap();
    serve_echo(&pair.server);

    let blocked = pair.peer.call(STEP, &2).start();
    pair.until(|| pair.server.status().queues.workers_used == 1);
    pair.peer.call(ECHO, &Bytes::default()).wait().unwrap();
    assert!(!blocked.is_finished());
    [6, 6].into_iter().for_each(|number| release.send(number).unwrap());
    assert_eq!(blocked.wait(), Ok(3));
    let panicking = pair.server.offload(|| panic!("in a step")).wait();
    failure::<(), ()>(panicking.map_err(Into::into), ErrorKind::HandlerFailed, "in a step");
    assert_eq!(pair.peer.call(STEP, &3).wait(), Ok(2));
    pair.assert_idle();
}

pub fn limit_of_one_rpc_holds_up_no_other(rig: &Rig) {
    let pair = rig.pair_with(|config| config.limits.max_calls = 3);
    let held = Held::serve_as(&pair.server, HOLD.max_calls(2));
    serve_echo(&pair.server);
    let other = rig.client();
    let peers = [
        pair.peer.clone(),
        other.peer(pair.server.addr()).unwrap(),
        pair.server.local_peer().unwrap(),
    ];
    let rpcs = [HOLD, HOLD.named()];
    let calls: Vec<_> =
        (0..9).map(|tag| peers[tag % 3].call(rpcs[tag % 2], &(tag as u64)).start()).collect();
    let mut answered = 0;
    while answered < calls.len() {
        let running = 2.min(calls.len() - answered);
        pair.until(|| {
            peers[1].call(ECHO, &Bytes::default()).wait().unwrap();
            let waiting = pair.server.status().queues.waiting_for_place as usize;
            assert!(held.tags().len() <= 2);
            (held.tags().len(), waiting) == (running, calls.len() - answered - running)
        });
        held.release();
        answered += running;
    }
    (0..).zip(calls).for_each(|(tag, call)| assert_eq!(call.wait(), Ok(tag)));
    pair.assert_idle();
}
