//! A forked child changes nothing for its parent, and keeps nothing of the parent's alive.

use std::io::{BufRead, BufReader, Read, Write, pipe};
use std::panic::{AssertUnwindSafe, catch_unwind};

use petasos::{Addr, Engine, Error, ErrorKind, Rpc};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::{LEN, OWN_TRANSPORTS, alone, holdings, move_pool_memory};

fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the child takes only the allocator's locks, which the C library resets.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        // SAFETY: nothing of the parent's test harness may run here.
        unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into()) }
    })
}

fn exit_status(child: Pid) -> Option<i32> {
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status()
}

#[test]
fn child_finds_zeros_of_its_own_in_a_pool_buffer() {
    alone(|| {
        let engine = Engine::builder().listen("shm://").build().unwrap();
        let pool = engine.pool(3, LEN).unwrap();
        let mut buffer = pool.try_get().unwrap();
        buffer.fill(1);
        let child = fork(|| {
            assert!(buffer[..] == vec![0; LEN]);
            buffer.fill(2);
            assert!(buffer[..] == vec![2; LEN]);
            let own = Engine::builder().listen("shm://").build().unwrap();
            move_pool_memory(&own, &own.pool(2, LEN).unwrap());
        });
        assert_eq!(exit_status(child), Some(0));
        assert!(buffer[..] == vec![1; LEN]);
        move_pool_memory(&engine, &pool);
    });
}

#[test]
fn child_holds_no_ring_pool_or_socket() {
    alone(|| {
        let count = |what| holdings().matches(what).count();
        let sockets = count("socket:");
        for at in OWN_TRANSPORTS {
            let (server, client) =
                (Engine::builder().listen(at).build().unwrap(), Engine::new().unwrap());
            let (pool, peer) = (server.pool(1, LEN).unwrap(), client.peer(server.addr()).unwrap());
            let source = server.expose_read(pool.try_get().unwrap()).unwrap();
            peer.pull(&source.handle(), vec![0; LEN]).wait().unwrap();
            assert!(count("memfd:petasos") > 0 && count("socket:") > sockets);
            let child =
                fork(|| assert_eq!([count("memfd:petasos"), count("socket:")], [0, sockets]));
            assert_eq!(exit_status(child), Some(0), "{at}");
        }
    });
}

#[test]
fn death_of_a_server_shows_and_frees_its_address_though_its_child_lives() {
    outlive_servers(&OWN_TRANSPORTS);
}

#[test]
#[ignore = "needs libfabric"]
fn the_same_holds_for_the_sockets_of_libfabric() {
    outlive_servers(&["ofi+tcp://127.0.0.1:0", "ofi+tcp+msg://127.0.0.1:0"]);
}

fn outlive_servers(transports: &[&str]) {
    const PING: Rpc<(), ()> = Rpc::new("ping");
    alone(|| {
        for &at in transports {
            let ((news, mut tell), (mut orders, order)) = (pipe().unwrap(), pipe().unwrap());
            let mut order = Some(order);
            let server = fork(|| {
                drop(order.take());
                let engine = Engine::builder().listen(at).build().unwrap();
                engine.register(PING, async |_, ()| Ok(())).unwrap();
                writeln!(tell, "{}", engine.addr()).unwrap();
                orders.read_exact(&mut [0]).unwrap();
                // It lives until the test closes the pipe.
                let child = fork(|| {
                    writeln!(tell, "forked").unwrap();
                    assert_eq!(orders.read(&mut [0]).unwrap(), 0);
                    writeln!(tell, "lived").unwrap();
                });
                exit_status(child);
            });
            drop(tell);
            let mut news = BufReader::new(news).lines().map(Result::unwrap);
            let (addr, client): (Addr, _) =
                (news.next().unwrap().parse().unwrap(), Engine::new().unwrap());
            let peer = client.peer(&addr).unwrap();
            peer.call(PING, &()).wait().unwrap();
            order.as_ref().unwrap().write_all(&[0]).unwrap();
            assert_eq!(news.next().unwrap(), "forked");
            peer.call(PING, &()).wait().unwrap();

            kill_process(server, Signal::KILL).unwrap();
            assert_eq!(exit_status(server), None);
            let error = Error::from(peer.call(PING, &()).wait().unwrap_err());
            assert!(
                matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Unreachable),
                "{error}"
            );
            let successor = Engine::builder().listen(addr.to_string()).build().unwrap();
            successor.register(PING, async |_, ()| Ok(())).unwrap();
            peer.call(PING, &()).wait().unwrap();
            drop(order);
            assert_eq!(news.next().unwrap(), "lived");
        }
    });
}
