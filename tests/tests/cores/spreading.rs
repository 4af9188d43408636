//! Which core gets a link.

use std::collections::{HashMap, HashSet};
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use petasos::{Engine, ErrorKind, Peer, Rpc};
use petasos_tests::data::pattern;
use petasos_tests::rig::{PATIENCE, alone, until, with_watchdog};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use crate::CORES;

const THREAD: Rpc<(), String> = Rpc::new("thread");

/// A client, and the thread that serves it. Nobody else may wait on the server.
pub struct Visitor {
    pub peer: Peer,
    pub thread: String,
    _client: Engine,
}

pub fn serve(listen: &str, cores: usize) -> Engine {
    let server = Engine::builder().listen(listen).cores(cores).build().unwrap();
    server.register(THREAD, async |_, ()| Ok(format!("{:?}", thread::current().id()))).unwrap();
    server
}

pub fn visit(server: &Engine) -> Visitor {
    let client = Engine::builder().configure(|it| it.limits.timeout = PATIENCE).build().unwrap();
    let peer = client.peer(server.addr()).unwrap();
    Visitor { thread: peer.call(THREAD, &()).wait().unwrap(), peer, _client: client }
}

/// A client on each core, from at most `tries`.
fn one_on_each(server: &Engine, tries: usize) -> Vec<Visitor> {
    let (mut found, mut others) = (HashMap::new(), Vec::new());
    while found.len() < CORES {
        assert!(found.len() + others.len() < tries, "they are all on {:?}", found.keys());
        let visitor = visit(server);
        others.extend(found.insert(visitor.thread.clone(), visitor));
    }
    found.into_values().collect()
}

fn spreads(listen: &str, tries: usize) {
    with_watchdog(|| {
        let (server, bytes) = (serve(listen, CORES), pattern(1, 300_000));
        let data = server.expose_read(bytes.clone()).unwrap();
        for Visitor { peer, thread, .. } in &one_on_each(&server, tries) {
            assert!(peer.pull(&data.handle(), vec![0; bytes.len()]).wait().unwrap() == bytes);
            assert_eq!(peer.call(THREAD, &()).wait().unwrap(), *thread);
        }
    });
}

/// A repeated request may use up a core's turn.
const FEW: usize = 4 * CORES;

#[test]
fn udp_links_reach_every_core() {
    ["udp://", "udp://0.0.0.0:0"].into_iter().for_each(|listen| spreads(listen, FEW));
}

#[test]
fn udp_links_reach_every_core_over_ipv6() {
    if UdpSocket::bind("[::1]:0").is_err() {
        return eprintln!("this host has no IPv6");
    }
    spreads("udp://[::1]:0", FEW);
    let server = serve("udp://[::]:0", CORES);
    for host in ["[::1]", "127.0.0.1"] {
        let at = format!("udp://{host}:{}", port_of(&server));
        let clients = [0; FEW].map(|_| Engine::new().unwrap());
        let thread = |it: &Engine| it.peer(&at).unwrap().call(THREAD, &()).wait().unwrap();
        assert_eq!(clients.iter().map(thread).collect::<HashSet<_>>().len(), CORES, "{at}");
        let second = Engine::builder().listen(&at).cores(CORES).build();
        assert_eq!(second.unwrap_err().kind(), ErrorKind::AlreadyExists, "{at}");
    }
}

/// Has that option fail as it does in a sandbox, in this thread and those that it starts.
fn refuse_steering() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_setsockopt as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, if cfg!(target_endian = "big") { 36 } else { 32 }, 0),
        step(BPF_JMP | BPF_JEQ, libc::SO_ATTACH_REUSEPORT_CBPF as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which lives until then.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}

#[test]
fn udp_links_reach_every_core_though_the_kernel_will_not_steer() {
    alone(|| {
        refuse_steering();
        spreads("udp://", FEW);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_links_reach_every_core() {
    ["ofi+tcp://", "ofi+tcp+msg://", "ofi+shm://"].into_iter().for_each(|it| spreads(it, CORES));
}

mod verbs_rc {
    #[test]
    #[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
    fn links_reach_every_core() {
        super::spreads("verbs+rc://", crate::CORES);
    }
}

mod verbs_ud {
    #[test]
    #[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
    fn links_reach_every_core() {
        // The kernel picks at random.
        super::spreads("verbs+ud://", 64);
    }
}

fn port_of(server: &Engine) -> u16 {
    server.addr().to_string().rsplit(':').next().unwrap().parse().unwrap()
}

#[test]
fn udp_port_of_several_cores_is_still_the_engines_alone() {
    for listen in ["udp://127.0.0.1:0", "udp://0.0.0.0:0"] {
        let server = serve(listen, CORES);
        for ip in [[127, 0, 0, 1], [0; 4]] {
            let at = SocketAddr::from((ip, port_of(&server)));
            let second = Engine::builder().listen(format!("udp://{at}")).cores(CORES).build();
            assert_eq!(second.unwrap_err().kind(), ErrorKind::AlreadyExists);
            let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
            sockopt::set_socket_reuseport(&socket, true).unwrap();
            sockopt::set_socket_reuseaddr(&socket, true).unwrap();
            assert_eq!(net::bind(&socket, &at), Err(rustix::io::Errno::ADDRINUSE), "{listen} {at}");
        }
    }
}

/// The kernel gives an ICMP error to any of the sockets at a port.
#[test]
fn closed_udp_port_ends_its_link_on_whichever_core_that_is() {
    with_watchdog(|| {
        let server = Engine::builder().listen("udp://").cores(CORES);
        let server = server.configure(|config| {
            (config.limits.connect_timeout, config.limits.peer_timeout) =
                (2 * PATIENCE, 2 * PATIENCE);
        });
        let (server, clock) = (server.build().unwrap(), Engine::new().unwrap());
        let connect = |_| {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.connect(("127.0.0.1", port_of(&server))).unwrap();
            let head = b"Pd\x01\x01\0\0\0\0\0\0\0\0\0\0\0\0mine\xc0\x05\0\x04\x01\0\0\0";
            let mut answer = [0; 64];
            for _ in ["challenge", "accept"] {
                socket.send(&[head, &answer[20..28]].concat()).unwrap();
                socket.recv(&mut answer).unwrap();
            }
            assert_eq!(answer[3], 3);
            socket
        };
        // Nothing acknowledges the server's greeting, so it sends that again.
        let sockets = [0; 12].map(connect);
        assert_eq!(server.stats().counters.links, 12);
        drop(sockets);
        let began = Instant::now();
        until(&clock, || server.stats().counters.links == 0);
        // It would give up by itself after two minutes.
        assert!(began.elapsed() < PATIENCE / 4);
    });
}

#[test]
fn new_link_avoids_a_busy_core_though_that_has_the_fewest() {
    with_watchdog(|| {
        let server = serve("tcp://", 2);
        let (heavy, stop) = (visit(&server), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    heavy.peer.call(THREAD, &()).wait().unwrap();
                }
            });
            // By their number alone, no three in a row would get the same core.
            let (clock, mut others) = (Engine::new().unwrap(), Vec::new());
            while others.len() < 3 {
                // Faster, they would be a crowd.
                clock.sleep(Duration::from_millis(200)).wait().unwrap();
                let visitor = visit(&server);
                if visitor.thread == heavy.thread { others.clear() } else { others.push(visitor) }
            }
            stop.store(true, SeqCst);
        });
    });
}
