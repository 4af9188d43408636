//! SIGPIPE and SIGXFSZ at their default action, which ends the process.

use std::io::Write;
use std::time::Duration;

use petasos::{Bytes, Engine, Error, FileRange, Rpc, addr_file};
use petasos_na::signal::without_signals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{LEN, OWN_TRANSPORTS, alone, move_pool_memory};

/// What this thread blocks and has pending, and what the process ignores.
fn signal_state() -> Vec<String> {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let is_wanted =
        |line: &&str| ["SigBlk", "SigPnd", "SigIgn"].iter().any(|it| line.starts_with(it));
    status.lines().filter(is_wanted).map(String::from).collect()
}

fn with_default_actions(test: impl FnOnce()) {
    alone(|| {
        // A shell's background job starts with SIGINT ignored.
        for signal in [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGINT, libc::SIGTERM] {
            // SAFETY: the default action runs no code of ours.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        let before = signal_state();
        test();
        assert_eq!(signal_state(), before);
    });
}

fn limit_files_to(bytes: u64) {
    setrlimit(Resource::Fsize, Rlimit { current: Some(bytes), ..getrlimit(Resource::Fsize) })
        .unwrap();
}

#[track_caller]
fn assert_names_the_limit(error: impl Into<Error>) {
    let text = error.into().to_string();
    assert!(text.contains("ulimit -f") || text.contains("File too large"), "{text}");
}

#[test]
fn pool_larger_than_the_file_limit_works() {
    with_default_actions(|| {
        limit_files_to(LEN as u64 / 2);
        for at in OWN_TRANSPORTS {
            let owner = Engine::builder().listen(at).build().unwrap();
            move_pool_memory(&owner, &owner.pool(2, LEN).unwrap());
        }
    });
}

#[test]
fn what_needs_a_file_past_the_limit_fails() {
    with_default_actions(|| {
        limit_files_to(0);
        let server = Engine::builder().listen("shm://").build().unwrap();
        let client = Engine::new().unwrap();
        let call = client.peer(server.addr()).unwrap().call(Rpc::<(), ()>::new("any"), &());
        assert_names_the_limit(call.wait().unwrap_err());
        let folder = tempfile::tempdir().unwrap();
        assert_names_the_limit(
            addr_file::write(folder.path().join("addr"), server.addr()).unwrap_err(),
        );

        let server = Engine::builder().listen("tcp://127.0.0.1:0").build().unwrap();
        let source = server.expose_read(vec![1; LEN]).unwrap();
        let file = FileRange::new(tempfile::tempfile().unwrap(), 0..LEN as u64);
        let pull = client.peer(server.addr()).unwrap().pull(&source.handle(), file);
        assert_names_the_limit(pull.wait().unwrap_err());
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_raises_no_signal_past_the_file_limit() {
    with_default_actions(|| {
        limit_files_to(0);
        // Whether it opens depends on the library's version. The signals must not.
        drop(Engine::builder().listen("ofi+shm://").build());
    });
}

#[test]
fn sending_to_a_peer_that_has_gone_is_an_error() {
    const TAKE: Rpc<Bytes, ()> = Rpc::new("take");
    with_default_actions(|| {
        for at in OWN_TRANSPORTS {
            let server = Engine::builder().listen(at).build().unwrap();
            server.register(TAKE, async |_, _| Ok(())).unwrap();
            // With no background thread, the client learns nothing until it sends again.
            let client = Engine::builder().background(false).build().unwrap();
            let (peer, bytes) = (client.peer(server.addr()).unwrap(), Bytes::from(vec![0; LEN]));
            peer.call(TAKE, &bytes).wait().unwrap();
            drop(server);
            let calls = [(); 8].map(|()| peer.call(TAKE, &bytes).start());
            assert!(calls.into_iter().all(|call| call.wait().is_err()));
        }
    });
}

#[test]
fn dropping_an_engine_that_watches_signals_raises_none() {
    with_default_actions(|| {
        for _ in 0..2000 {
            let engine = Engine::builder().background(false).build().unwrap();
            engine.shutdown_on_signals(Duration::ZERO).unwrap();
        }
    });
}

#[test]
fn our_signal_is_discarded_and_one_that_was_pending_stays() {
    alone(|| {
        let (_, mut closed) = std::io::pipe().unwrap();
        // SAFETY: zeros are an empty set, and the default action runs no code of ours.
        let pipe = unsafe {
            let mut pipe = std::mem::zeroed();
            libc::sigaddset(&mut pipe, libc::SIGPIPE);
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            pipe
        };
        assert!(without_signals(|| closed.write(&[0])).is_err());
        // SAFETY: it only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, std::ptr::null_mut()) };
        assert!(closed.write(&[0]).is_err());
        let pending = signal_state();
        without_signals(|| {});
        assert_eq!(signal_state(), pending);
    });
}
