//! What the fast path does not do, shown by counting allocations and system calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use petasos::{Bytes, Engine, Peer, Rpc};
use rustix::event::{PollFd, PollFlags, poll};

const ECHO: Rpc<Bytes, Bytes> = Rpc::new("test.echo");

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every request to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A client and a server that only this thread drives, so that it sees all that either does.
struct Both {
    peer: Peer,
    client: Engine,
    server: Engine,
}

impl Both {
    fn new(listen: &str) -> Self {
        let builder = || {
            Engine::builder().background(false).configure(|config| {
                config.spin = true;
                // No heartbeat may fall into what is counted.
                config.limits.peer_timeout = Duration::from_secs(3600);
                config.limits.connect_timeout = Duration::from_secs(3600);
            })
        };
        let (server, client) =
            (builder().listen(listen).build().unwrap(), builder().build().unwrap());
        server.register(ECHO, async |_, bytes| Ok(bytes)).unwrap();
        let both = Self { peer: client.peer(server.addr()).unwrap(), client, server };
        both.echo::<64>();
        both.echo::<64>();
        both
    }

    /// Posts `N` calls together, and takes their replies.
    fn echo<const N: usize>(&self) {
        let bytes = Bytes::from(&b"8 bytes."[..]);
        let calls = [(); N].map(|()| self.peer.call(ECHO, &bytes).start());
        while !calls.iter().all(|call| call.is_finished()) {
            self.client.progress(Duration::ZERO).unwrap();
            self.server.progress(Duration::ZERO).unwrap();
        }
        calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), bytes));
    }
}

/// Runs `work` on a thread whose every system call the kernel first reports to this one, and
/// returns how many it made of each number.
fn system_calls(work: impl FnOnce() + Send) -> BTreeMap<i64, u64> {
    // The calls before the first of these, and after the second, are the thread's own business.
    const MARK: i64 = libc::SYS_getppid;
    let (send, listeners) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        scope.spawn(move || {
            send.send(report_system_calls()).unwrap();
            let _ = rustix::process::getppid();
            work();
            let _ = rustix::process::getppid();
        });
        // Blocking here would need the thread to wake us, by a call that we have yet to allow.
        let listener = loop {
            match listeners.try_recv() {
                Ok(listener) => break listener,
                Err(error) => assert_eq!(error, mpsc::TryRecvError::Empty),
            }
        };
        let (mut counts, mut marks) = (BTreeMap::new(), 0);
        while let Some(number) = allow_next(&listener) {
            match number {
                MARK => marks += 1,
                _ if marks == 1 => *counts.entry(number).or_default() += 1,
                _ => {}
            }
        }
        counts
    })
}

fn report_system_calls() -> OwnedFd {
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut rule = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &raw mut rule };
    // SAFETY: the program is valid for the call, which returns a new descriptor.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let fd = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        assert!(fd >= 0, "seccomp: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd as i32)
    }
}

/// Lets the thread's next system call go ahead, and returns its number; `None` at its exit.
fn allow_next(listener: &OwnedFd) -> Option<i64> {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], None).unwrap();
    // SAFETY: zeros are a valid notice, and each request gets the structure that it is named for.
    unsafe {
        let mut notice: libc::seccomp_notif = std::mem::zeroed();
        assert_eq!(
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice),
            0
        );
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut answer = libc::seccomp_notif_resp { id: notice.id, val: 0, error: 0, flags };
        assert_eq!(
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer),
            0
        );
        Some(notice.data.nr.into()).filter(|number| *number != libc::SYS_exit)
    }
}

#[test]
fn small_call_in_steady_state_allocates_nothing_on_either_side() {
    for listen in ["shm://", "tcp://"] {
        let both = Both::new(listen);
        let before = ALLOCATIONS.get();
        (0..100).for_each(|_| both.echo::<1>());
        (0..100).for_each(|_| both.echo::<32>());
        assert_eq!(ALLOCATIONS.get() - before, 0, "{listen}");
    }
}

#[test]
fn blocking_call_in_steady_state_allocates_nothing() {
    let server = Engine::builder().listen("shm://").build().unwrap();
    server.register(ECHO, async |_, bytes| Ok(bytes)).unwrap();
    let client = Engine::builder().background(false).build().unwrap();
    let peer = client.peer(server.addr()).unwrap();
    let allocations = |_| {
        let before = ALLOCATIONS.get();
        (0..200).for_each(|_| drop(peer.call(ECHO, &Bytes::default()).wait().unwrap()));
        ALLOCATIONS.get() - before
    };
    // A batch may hold the first use of a table, or a heartbeat; one for each call would be in all.
    assert_eq!((0..4).map(allocations).min(), Some(0));
}

#[test]
fn spinning_shm_round_trip_makes_no_system_call_of_its_own() {
    let both = Both::new("shm://");
    let mut counts = system_calls(|| (0..1000).for_each(|_| both.echo::<1>()));
    // The look for newcomers goes by the clock, and not by the calls.
    counts.remove(&libc::SYS_epoll_pwait);
    assert_eq!(counts, BTreeMap::new());
}

#[test]
fn tcp_calls_posted_together_leave_in_a_few_writes() {
    let both = Both::new("tcp://");
    let counts = system_calls(|| both.echo::<64>());
    let writes = [libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_write, libc::SYS_writev];
    let writes: u64 = writes.iter().filter_map(|number| counts.get(number)).sum();
    // The first call leaves at once and the other 63 together; so at worst do their replies.
    assert!((3..=4).contains(&writes), "{counts:?}");
}
