//! The provider over real sockets, on loopback.

use std::net::UdpSocket;
use std::time::Duration;

use petasos_na::ErrorKind;
use petasos_na::provider::ConnId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;
use crate::datagram::testbed::Recorder;

const PATIENCE: Duration = Duration::from_secs(30);

struct Side {
    provider: Box<dyn Provider>,
    heard: Recorder,
}

impl Side {
    fn new() -> Self {
        Self { provider: open().unwrap(), heard: Recorder::default() }
    }
}

/// Drives `sides` as an engine would, sleeping on their descriptors, until `done`.
fn run(sides: &mut [Side], mut done: impl FnMut(&mut [Side]) -> bool) {
    let limit = Time::now() + PATIENCE;
    while !done(sides) {
        let now = Time::now();
        let wake = sides.iter_mut().fold(limit, |wake, side| wake.min(side.provider.arm(now)));
        let descriptors = sides.iter().filter_map(|side| side.provider.descriptor());
        let mut set: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut set, Some(&Timespec::try_from(wake - now).unwrap())).unwrap();
        assert!(Time::now() < limit, "it never happened");
        for side in &mut *sides {
            side.provider.poll(Time::now(), &mut side.heard);
        }
    }
}

fn connected(at: &str) -> [Side; 2] {
    let [mut client, mut server] = [Side::new(), Side::new()];
    let endpoint = server.provider.listen(&Endpoint::new(SCHEME, at)).unwrap();
    client.provider.connect(&endpoint, Time::now()).unwrap();
    let mut sides = [client, server];
    run(&mut sides, |sides| sides.iter().all(|side| !side.heard.0.is_empty()));
    sides
}

fn frames_of_all_sizes_cross(at: &str) {
    let frames: Vec<_> = (0..200).map(|n| vec![n as u8; 1 + n * n * 7 % 65_000]).collect();
    let mut unsent = frames.iter().peekable();
    let mut sides = connected(at);
    run(&mut sides, |sides| {
        let client = &mut sides[0].provider;
        while unsent.next_if(|frame| client.send(ConnId(0), frame, &[]).is_ok()).is_some() {}
        client.is_drained(ConnId(0))
    });
    assert!(sides[1].heard.0[&ConnId(0)].frames == frames);
}

#[test]
fn frames_of_all_sizes_cross_ipv4() {
    frames_of_all_sizes_cross("127.0.0.1:0");
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn frames_of_all_sizes_cross_ipv6() {
    frames_of_all_sizes_cross("[::1]:0");
}

#[test]
fn closed_port_is_reported_without_a_timeout() {
    let [mut client, server] = connected("127.0.0.1:0");
    drop(server);
    client.provider.send(ConnId(0), b"anyone?", &[]).unwrap();
    let mut sides = [client];
    run(&mut sides, |sides| sides[0].heard.0[&ConnId(0)].down.is_some());
    assert_eq!(sides[0].heard.0[&ConnId(0)].down.as_ref().unwrap().kind(), ErrorKind::Disconnected);
}

#[test]
fn socket_for_connecting_accepts_no_connection() {
    let mut carrier = Udp::new().unwrap();
    let listening = carrier.listen(&Endpoint::new(SCHEME, "127.0.0.1:0")).unwrap();
    let address = carrier.resolve(&listening).unwrap();
    let port = carrier.ports[address.port].socket.bound().unwrap().port();
    let server = Side { provider: Box::new(Reliable::new(carrier)), heard: Recorder::default() };
    let mut sides = [Side::new(), server];
    let target = Endpoint::new(SCHEME, format!("127.0.0.1:{port}"));
    let conn = sides[0].provider.connect(&target, Time::now()).unwrap();
    run(&mut sides, |sides| !sides[0].heard.0.is_empty());
    assert_eq!(sides[0].heard.0[&conn].down.as_ref().unwrap().kind(), ErrorKind::Unreachable);
}

/// Waits for one batch of datagrams.
fn receive(carrier: &mut Udp) -> Vec<(Address, Vec<u8>)> {
    let set = &mut [PollFd::from_borrowed_fd(carrier.poller.descriptor(), PollFlags::IN)];
    assert_eq!(poll(set, Some(&PATIENCE.try_into().unwrap())), Ok(1));
    let mut received = Vec::new();
    carrier.receive(&mut |from, arrival| {
        if let Arrival::Datagram(bytes) = arrival {
            received.push((from.clone(), bytes.to_vec()));
        }
    });
    received
}

#[test]
fn wildcard_socket_answers_from_the_address_that_was_asked() {
    let mut carrier = Udp::new().unwrap();
    let port = carrier.bind(([0; 4], 0).into(), Purpose::Listen).unwrap();
    let asked = (Ipv4Addr::new(127, 0, 0, 9), carrier.ports[port].socket.bound().unwrap().port());
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.send_to(b"question", asked).unwrap();
    let (from, _) = receive(&mut carrier).remove(0);
    carrier.send(&from, &[Datagram { head: b"answer", body: &[] }; 2]);
    assert_eq!(client.recv_from(&mut [0; 16]).unwrap(), (6, asked.into()));
}

#[test]
fn batch_keeps_the_bounds_of_its_datagrams() {
    let mut carrier = Udp::new().unwrap();
    let endpoint = carrier.listen(&Endpoint::new(SCHEME, "127.0.0.1:0")).unwrap();
    let address = carrier.resolve(&endpoint).unwrap();
    let lens = [&[100, 100, 50, 100, 200, 200][..], &[9000; 9], &[7; 70]].concat();
    let sent: Vec<_> = lens.iter().enumerate().map(|(n, len)| vec![n as u8; *len]).collect();
    let batch: Vec<_> = sent.iter().map(|b| Datagram { head: &b[..3], body: &b[3..] }).collect();
    assert_eq!(carrier.send(&address, &batch), batch.len());
    let mut received = Vec::new();
    while received.len() < sent.len() {
        received.extend(receive(&mut carrier).into_iter().map(|(_, bytes)| bytes));
    }
    assert!(received == sent);
}

#[test]
fn kernel_leads_each_packet_to_the_socket_of_its_lane() {
    let mut cores = vec![Udp::new().unwrap()];
    let at = host::numeric(&cores[0].listen(&Endpoint::new(SCHEME, "127.0.0.1:0")).unwrap());
    for part in cores[0].split(18).unwrap() {
        cores.push_mut(Udp::new().unwrap()).join(part).unwrap();
    }
    let (client, at) = (UdpSocket::bind("127.0.0.1:0").unwrap(), at.unwrap());
    for (lane, core) in [(0u32, 0), (1, 1), (17, 17), (18, 0), (257, 0)] {
        let (cookie, slot) = ((!0xfff | lane).to_le_bytes(), (lane << 20 | 0xfffff).to_le_bytes());
        let connect = [&b"Pd\x01\x01"[..], &[0; 24], &cookie, &[255; 4]].concat();
        for packet in [connect, [&b"Pd\x01\x05"[..], &slot, &[255; 20]].concat()] {
            client.send_to(&packet, at).unwrap();
            assert_eq!(receive(&mut cores[core])[0].1, packet);
        }
    }
}
