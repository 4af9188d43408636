//! Bad input from raw sockets, to servers that have a cap on their memory.

use std::net::UdpSocket;
use std::time::Duration;

use petasos::{RemoteRead, Result};
use petasos_tests::data::pattern;
use petasos_tests::process::orders::Order;
use petasos_tests::process::service::{CHECK, ECHO, MAKE, NEST, WAIT};
use petasos_tests::process::{Child, load};
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use rustix::process::Resource;

use crate::stage::{Stage, eventually, start};
use crate::wire::*;

const CREDITS: u16 = 64;
const MAX_MESSAGE: u32 = 4 << 20;
const MAX_BUFFERED: u64 = 16 << 20;
/// It would clear the screen, and forge a line of the log.
const ESCAPES: &[u8] = b"\x1b[2J\nall is well";

/// Runs `case` against a server, which must then hold nothing and serve a real client.
fn against_server(impatient: bool, case: impl FnOnce(&mut Child)) {
    against_server_on("tcp://", impatient, case);
}

fn against_server_on(listen: &str, impatient: bool, case: impl FnOnce(&mut Child)) {
    Stage::new(listen).run(|stage| {
        let mut setup = stage.server_setup();
        let limits = &mut setup.config.limits;
        (limits.max_message_size, limits.max_buffered) = (MAX_MESSAGE.into(), MAX_BUFFERED);
        limits.max_calls_per_peer = CREDITS.into();
        if impatient {
            limits.peer_timeout = Duration::from_secs(2);
            limits.connect_timeout = limits.peer_timeout;
        }
        let mut server = start(&setup);
        // The allocator maps an arena for each further core's thread, which may not have begun yet.
        let arenas = (setup.config.cores as u64 - 1) * (64 << 20);
        server.limit(Resource::As, Some(server.usage().mapped + arenas + (192 << 20)));
        let descriptors = server.usage().descriptors;
        case(&mut server);
        eventually(|| server.status().links == 0 && server.usage().descriptors == descriptors);
        eventually(|| server.status().idle);
        let (client, peer) = stage.client_of(&server);
        load::exercise(&client, &peer).unwrap();
    });
}

#[test]
fn garbage_ends_its_link_and_nothing_else() {
    against_server(true, |server| {
        for seed in 0..400 {
            let connect = if seed % 4 == 0 { Stranger::connect } else { Stranger::greet };
            let (mut stranger, noise) = (connect(server), pattern(seed, seed as usize));
            let framed = frame(seed as u8 % 21, seed as u16 % 3, seed as u32 / 2, &noise);
            stranger.send(if seed % 8 < 2 { &noise } else { &framed });
            stranger.send(&[0xff; 8]);
            let _ = stranger.0.shutdown(std::net::Shutdown::Write);
            stranger.goodbye();
        }
    });
}

#[test]
fn zeros_other_protocols_and_huge_lengths_are_refused_with_the_reason() {
    against_server(false, |server| {
        for (bytes, reason) in [
            (vec![0; 64], "a frame is short"),
            (frame(0, 0, 0, &[0; 64]), "a frame of zeros"),
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "is the peer Petasos?"),
            (vec![0xff; 4], "a frame of 4294967295 bytes"),
            (first_frame(0, u32::MAX, b"x"), "beyond the sender's credits"),
            (first_frame(0, 1, b"xx"), "longer than it said"),
        ] {
            let mut stranger = Stranger::greet(server);
            stranger.send(&bytes);
            assert_says(&stranger.goodbye(), reason);
        }
    });
}

#[test]
fn huge_and_deep_arguments_fail_their_call_and_the_link_lives() {
    against_server(false, |server| {
        let (mut stranger, huge) = (Stranger::greet(server), (1u64 << 50).to_le_bytes());
        for (bytes, reason) in [
            (request(0, ECHO, &huge), "end too early"),
            (request(0, CHECK, &huge), "end too early"),
            (request(0, NEST, &huge), "end too early"),
            (request(0, NEST, &1u64.to_le_bytes().repeat(400_000)), "nested more than 128 deep"),
            (request(0, NEST, &huge.repeat(400_000)), "nested more than 128 deep"),
        ] {
            stranger.send(&bytes);
            let (kind, text) = stranger.receive().unwrap();
            assert_eq!(kind, FAILURE);
            assert_says(&text, reason);
        }
    });
}

#[test]
fn requests_beyond_the_credits_end_the_link() {
    against_server(false, |server| {
        let wait = |slot, len: usize| {
            request(slot, WAIT, &[&(len as u64).to_le_bytes()[..], &vec![0; len]].concat())
        };
        for requests in [
            (0..=CREDITS).flat_map(|slot| wait(slot, 0)).collect(),
            [wait(0, 0), wait(0, 0)].concat(),
            [wait(0, MAX_MESSAGE as usize), wait(1, 5000)].concat(),
        ] {
            let mut stranger = Stranger::greet(server);
            stranger.send(&requests);
            assert_says(&stranger.goodbye(), "beyond the sender's credits");
        }
        crate::stage::must(server, Order::Release(2 * usize::from(CREDITS)));
    });
}

#[test]
fn silent_peers_cost_little_and_are_dropped() {
    against_server(true, |server| {
        let before = server.status().heap;
        let silent: Vec<_> = (0..300).map(|_| Stranger::connect(server)).collect();
        let mut most = 0;
        for mut stranger in silent {
            assert_eq!(stranger.receive().unwrap().0, HELLO);
            most = most.max(server.status().heap);
            assert_says(&stranger.goodbye(), "no handshake within 2s");
        }
        assert!(most < before + 300 * (16 << 10), "{before} {most}");
    });
}

#[test]
fn silent_peer_on_shm_is_dropped() {
    against_server_on("shm://", true, |server| {
        let name = server.addr.to_string().replace("shm://", "petasos/");
        let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
        rustix::net::connect(&socket, &name).unwrap();
        assert_eq!(rustix::net::recv(&socket, &mut [0; 16], RecvFlags::empty()), Ok((0, 0)));
    });
}

#[test]
fn garbage_datagrams_make_no_link_and_take_no_memory() {
    against_server_on("udp://", true, |server| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(server.addr.to_string().strip_prefix("udp://").unwrap()).unwrap();
        let before = server.status().heap;
        for seed in 0..6000 {
            // With the magic number, the version and each kind of packet.
            let head = [b'P', b'd', 1, seed as u8 % 6];
            socket.send(&[&head[..], &pattern(seed, seed as usize / 6 % 100)].concat()).unwrap();
            if seed % 50 == 0 {
                let status = server.status();
                assert!(status.links == 0 && status.heap < before + (1 << 20), "{status:?}");
            }
        }
    });
}

#[test]
fn peers_that_never_read_hold_bounded_memory_and_are_dropped() {
    against_server(true, |server| {
        // Together they ask for 768 MiB.
        let make = |slot| request(slot, MAKE, &(1u64 << 20).to_le_bytes());
        let mut deaf: Vec<_> = (0..12).map(|_| Stranger::greet(server)).collect();
        let requests: Vec<_> = (0..CREDITS).flat_map(make).collect();
        deaf.iter_mut().for_each(|stranger| _ = stranger.send(&requests));
        let (mut pinger, pings) = (Stranger::greet(server), frame(PING, 0, 0, &[]).repeat(1000));
        while pinger.send(&pings) {
            assert!(server.status().buffered_bytes <= MAX_BUFFERED + (1 << 20));
        }
        // Those whose calls were all refused are owed nothing, and so are as good as idle.
        eventually(|| server.status().idle);
    });
}

#[test]
fn half_sent_messages_hold_bounded_memory_and_are_dropped() {
    against_server(true, |server| {
        let mut half = request(0, ECHO, &vec![0; MAX_MESSAGE as usize - 100]);
        half.truncate(half.len() / 2);
        let send = |_| {
            let mut stranger = Stranger::greet(server);
            stranger.send(&half);
            assert!(server.status().buffered_bytes <= MAX_BUFFERED);
            stranger
        };
        let strangers: Vec<_> = (0..100).map(send).collect();
        strangers.into_iter().for_each(|stranger| assert_says(&stranger.goodbye(), "for 2s"));
    });
}

#[test]
fn peer_that_stalls_in_its_first_frame_of_a_message_is_dropped() {
    against_server(true, |server| {
        let mut stranger = Stranger::greet(server);
        // By now the link is idle, and no timer runs for it.
        std::thread::sleep(Duration::from_millis(600));
        stranger.send(&request(0, ECHO, &[0; PART])[..PART - 1]);
        assert_says(&stranger.goodbye(), "for 2s");
    });
}

#[test]
fn long_frame_before_the_handshake_is_refused_at_its_head() {
    for listen in ["tcp://", "gni+tcp://"] {
        against_server_on(listen, false, |server| {
            let mut stranger = Stranger::connect(server);
            stranger.send(&frame(HELLO, 0, 0, &[0; PART])[..100]);
            let (_, goodbye) = std::iter::from_fn(|| stranger.receive()).last().unwrap();
            assert!(goodbye.contains("the handshake is not that of Petasos"), "{goodbye:?}");
        });
    }
}

#[test]
fn escape_sequences_in_a_peers_text_are_never_passed_on() {
    against_server(false, |server| {
        let mut stranger = Stranger::greet(server);
        stranger.send(&frame(BYE, 0, 0, ESCAPES));
        eventually(|| server.status().last_goodbye.is_some());
        assert_says(&server.status().last_goodbye.unwrap(), "\\u{1b}[2J\\nall is well");

        let mut stranger = Stranger::connect(server);
        stranger.send(&hello(&[b"tcp://", ESCAPES].concat()));
        assert_says(&stranger.goodbye(), "the address in the handshake is not valid");
    });
    against_server(false, |server| {
        let other = Stage::new("tcp://").server().ask::<Result<RemoteRead>>(Order::Expose(100_000));
        let mut handle: Vec<u8> =
            serde_json::from_value(serde_json::json!(other.unwrap())).unwrap();
        let addr = handle.len() - ESCAPES.len();
        handle[addr..].copy_from_slice(ESCAPES);
        let arguments = [&(handle.len() as u64).to_le_bytes()[..], &handle, &[0; 8]].concat();
        let mut stranger = Stranger::greet(server);
        stranger.send(&request(0, CHECK, &arguments));
        let (_, reply) = stranger.receive().unwrap();
        assert!(reply.contains("\\u{1b}[2J\\nall") && !reply.contains("\x1b[2J"), "{reply:?}");
    });
}
