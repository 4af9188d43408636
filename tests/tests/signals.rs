//! Shutting down on signals. It has a process to itself, as it signals that process.

use std::sync::mpsc;
use std::time::Duration;

use petasos::{ErrorKind, Rpc};
use petasos_tests::rig::{Mode, Rig, with_watchdog};
use rustix::process::{Signal, getpid, kill_process};

const HOLD: Rpc<(), u8> = Rpc::new("test.hold");
const PROBE: Rpc<(), ()> = Rpc::new("test.probe");

#[test]
fn first_signal_drains_and_second_cancels() {
    for listen in ["tcp://", "shm://"] {
        with_watchdog(|| {
            let (pair, (hold, held)) = (Rig::new(listen, Mode::Background).pair(), mpsc::channel());
            pair.server.register_deferred(HOLD, move |_, (), it| hold.send(it).unwrap()).unwrap();
            pair.server.register(PROBE, async |_, ()| Ok(())).unwrap();
            pair.server.shutdown_on_signals(Duration::from_secs(3600)).unwrap();
            let [(finishing, reply), (stuck, _never)] =
                [(); 2].map(|()| (pair.peer.call(HOLD, &()).start(), held.recv().unwrap()));

            kill_process(getpid(), Signal::TERM).unwrap();
            let refusal = std::iter::repeat_with(|| pair.peer.call(PROBE, &()).wait());
            let refusal = refusal.filter_map(Result::err).next().unwrap();
            assert_eq!(refusal.kind(), Some(ErrorKind::ShutDown));
            reply.send(Ok(7));
            assert_eq!((finishing.wait(), stuck.is_finished()), (Ok(7), false));

            kill_process(getpid(), Signal::INT).unwrap();
            assert_eq!(stuck.wait().unwrap_err().kind(), Some(ErrorKind::ShutDown));
            pair.server.closed().wait().unwrap();
        });
    }
}
