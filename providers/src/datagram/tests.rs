//! The protocol, between providers on a virtual clock.

use std::collections::VecDeque;
use std::time::Duration;

use petasos_na::ErrorKind;
use petasos_na::provider::{ConnId, Full, Provider};
use proptest::collection::vec;
use proptest::prelude::*;

use super::carrier::MIN_MTU;
use super::congestion::ACK_DELAY;
use super::frames::MAX_FRAME;
use super::fuzz::fuzz_datagrams;
use super::packet::{Body, End, Number, Packet, Receipt};
use super::testbed::{Faults, Flight, Heard, LATENCY, Testbed, seeded};

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// The first connection of either host.
const CONN: ConnId = ConnId(0);

impl Testbed {
    fn connected() -> Self {
        let mut testbed = Self::new(&[1000, 1000], 1);
        testbed.connect(CLIENT, SERVER);
        testbed.settle();
        testbed
    }

    fn send(&mut self, host: usize, frame: &[u8]) {
        self.hosts[host].provider.send(CONN, frame, &[]).unwrap();
    }

    fn flush(&mut self, host: usize) {
        let now = self.network().now;
        self.hosts[host].provider.flush(now);
    }

    fn heard(&self, host: usize) -> &Heard {
        &self.hosts[host].heard.0[&CONN]
    }

    fn failure(&self, host: usize) -> (ErrorKind, String) {
        let error = self.heard(host).down.as_ref().expect("the connection is still up");
        (error.kind(), error.to_string())
    }

    fn take_log(&self) -> Vec<Flight> {
        std::mem::take(&mut self.network().log)
    }

    /// Steps until `host` has `frames` frames, and returns how long that took.
    fn wait_for(&mut self, host: usize, frames: usize) -> Duration {
        let start = self.network().now;
        while self.heard(host).frames.len() < frames {
            assert!(self.step(), "the frames never came");
        }
        self.network().now - start
    }

    /// Takes the `index`th of the packets on their way off the network.
    fn intercept(&self, index: usize) -> Flight {
        let mut network = self.network();
        let key = *network.flights.keys().nth(index).unwrap();
        network.flights.remove(&key).unwrap()
    }
}

impl Flight {
    fn packet(&self) -> Packet<'_> {
        Packet::parse(&self.bytes).unwrap()
    }

    /// A packet between the same ends, with another body.
    fn with(&self, body: Body<'_>, tail: &[u8]) -> Self {
        Self { bytes: [Packet { body, ..self.packet() }.head().bytes(), tail].concat(), ..*self }
    }
}

#[test]
fn connect_request_1_is_harmless_when_the_receiver_is_at_3() {
    let mut testbed = Testbed::connected();
    let mut requests = testbed.take_log();
    requests.retain(
        |sent| matches!(sent.packet().body, Body::Connect { terms, .. } if terms.start.0 == 1),
    );
    assert_eq!(requests.len(), 2, "one without the cookie, and one with it");
    testbed.send(CLIENT, b"two");
    testbed.settle();
    let ack = testbed.take_log().pop().unwrap();
    assert!(matches!(ack.packet().body, Body::Ack { receipt, .. } if receipt.next.0 == 3));

    requests.into_iter().for_each(|request| testbed.network().launch(request, LATENCY));
    testbed.settle();
    let [answer] = &testbed.take_log()[..] else { panic!("not exactly one answer") };
    assert!(matches!(answer.packet().body, Body::Accept(_)));

    testbed.send(CLIENT, b"three");
    testbed.send(SERVER, b"reply");
    testbed.settle();
    assert_eq!(testbed.hosts[SERVER].heard.0.len(), 1);
    assert_eq!(testbed.heard(SERVER).frames, [&b"two"[..], b"three"]);
    assert_eq!(testbed.heard(CLIENT).frames, [b"reply"]);
}

#[test]
fn data_may_overtake_the_acceptance() {
    let mut testbed = Testbed::new(&[1000, 1000], 1);
    testbed.connect(CLIENT, SERVER);
    while testbed.hosts[SERVER].heard.0.is_empty() {
        assert!(testbed.step());
    }
    testbed.send(SERVER, b"eager");
    testbed.flush(SERVER);
    let accept = testbed.intercept(0);
    assert!(matches!(accept.packet().body, Body::Accept(_)));
    testbed.network().launch(accept, 2 * LATENCY);
    testbed.settle();
    assert_eq!(testbed.heard(CLIENT).frames, [b"eager"]);
}

#[test]
fn unanswered_handshake_reserves_nothing() {
    let mut testbed = Testbed::new(&[1000, 1000], 1);
    let conn = testbed.connect(CLIENT, SERVER);
    testbed.hosts[CLIENT].close(conn);
    testbed.settle();
    let [request, answer] = &testbed.take_log()[..] else { panic!("more than one exchange") };
    assert!(answer.bytes.len() <= request.bytes.len());
    assert!(testbed.hosts[SERVER].heard.0.is_empty());
    assert_eq!(testbed.network().pins, 0);
}

#[test]
fn stranger_draws_one_answer_at_most_and_never_a_longer_one() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, b"x");
    testbed.settle();
    testbed.hosts[CLIENT].close(CONN);
    let samples = testbed.take_log();
    assert_eq!(samples.len(), 7, "every kind of packet");
    for (sample, version) in samples.iter().flat_map(|sample| [(sample, 1), (sample, 2)]) {
        for len in 3..=sample.bytes.len() {
            let mut testbed = Testbed::new(&[1000, 1000], 1);
            let mut bytes = sample.bytes[..len].to_vec();
            bytes[2] = version;
            testbed.network().launch(Flight { bytes, ..*sample }, LATENCY);
            testbed.settle();
            let answers = testbed.take_log();
            assert!(answers.len() <= 1 && answers.iter().all(|answer| answer.bytes.len() <= len));
        }
    }
}

#[test]
fn replayed_connection_delivers_nothing_twice() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, b"once");
    testbed.settle();
    let recording = testbed.take_log();
    testbed.hosts[SERVER].close(CONN);
    // The client is cut off, so that it cannot object.
    testbed.network().faults.loss = 100;
    for (delay, flight) in (1..).zip(recording) {
        testbed.network().launch(flight, delay * LATENCY);
    }
    testbed.settle();
    assert!(testbed.heard(SERVER).frames.is_empty());
}

#[test]
fn restarted_peer_is_noticed_in_one_round_trip() {
    let mut testbed = Testbed::new(&[1000; 3], 1);
    testbed.connect(CLIENT, SERVER);
    testbed.settle();
    testbed.hosts[SERVER] = testbed.boot(SERVER, 1000, 1);
    // Another client gets the same slot.
    testbed.connect(2, SERVER);
    testbed.settle();
    testbed.send(CLIENT, b"for the old one");
    assert!(testbed.step() && testbed.step());
    assert!(testbed.failure(CLIENT).1.contains("restarted"));
    assert!(testbed.heard(SERVER).frames.is_empty());
}

#[test]
fn closing_delivers_what_was_sent_and_then_tells_the_peer() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, b"last words");
    testbed.hosts[CLIENT].close(CONN);
    testbed.settle();
    assert_eq!(testbed.heard(SERVER).frames, [b"last words"]);
    assert_eq!(testbed.failure(SERVER).1, "the peer closed the connection");
    testbed.hosts[SERVER].close(CONN);
    assert_eq!(testbed.network().pins, 0);
}

#[test]
fn last_frames_outlive_a_loss_but_not_for_long() {
    for (loss, heard) in [(0, 1), (100, 0)] {
        let mut testbed = Testbed::connected();
        let start = testbed.network().now;
        testbed.network().faults.loss = 100;
        testbed.send(CLIENT, b"the reason");
        testbed.hosts[CLIENT].close(CONN);
        testbed.network().faults.loss = loss;
        testbed.settle();
        assert_eq!((testbed.heard(SERVER).frames.len(), testbed.network().pins), (heard, 1));
        assert!(testbed.network().now - start < Duration::from_secs(1));
    }
}

#[test]
fn other_version_is_told_so() {
    let mut testbed = Testbed::new(&[1000, 1000], 1);
    testbed.connect(CLIENT, SERVER);
    let mut request = testbed.intercept(0);
    request.bytes[2] = 2;
    testbed.network().launch(request, LATENCY);
    testbed.settle();
    assert_eq!(testbed.failure(CLIENT).0, ErrorKind::VersionMismatch);
}

#[test]
fn silent_peer_is_given_up_after_two_minutes_of_few_packets() {
    let mut testbed = Testbed::connected();
    testbed.network().faults.loss = 100;
    testbed.send(CLIENT, b"anyone?");
    testbed.settle();
    assert_eq!(testbed.failure(CLIENT).0, ErrorKind::Disconnected);
    assert!(testbed.take_log().len() < 140);
    assert_eq!((testbed.network().now - Default::default()).as_secs() / 60, 2);
}

#[test]
fn acknowledgement_of_what_was_never_sent_is_ignored() {
    let mut testbed = Testbed::connected();
    let accept = testbed.take_log().pop().unwrap();
    testbed.send(CLIENT, b"lost at first");
    testbed.flush(CLIENT);
    testbed.intercept(0);
    for (next, echo) in [(4, 2), (3, 3), (1 << 31, 1), (0, 0)] {
        let receipt = Receipt { next: Number(next), echo: Number(echo) };
        let ack = accept.with(Body::Ack { receipt, held: &[] }, &[0xff; 200]);
        testbed.network().launch(ack, LATENCY);
    }
    testbed.settle();
    assert_eq!(testbed.heard(SERVER).frames, [b"lost at first"]);
}

#[test]
fn packet_beyond_the_window_is_not_kept() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, b"x");
    testbed.flush(CLIENT);
    let data = testbed.intercept(0);
    let Body::Data { receipt, sequence, serial, payload } = data.packet().body else { panic!() };
    let far = Body::Data { receipt, sequence: sequence.plus(1024), serial, payload };
    testbed.network().launch(data.with(far, payload), LATENCY);
    assert!(testbed.step() && testbed.step());
    assert!(matches!(testbed.take_log().pop().unwrap().packet().body, Body::Ack { held: [], .. }));
}

#[test]
fn frame_of_an_impossible_length_ends_the_connection() {
    for len in [0, MAX_FRAME as u32 + 1] {
        let mut testbed = Testbed::connected();
        testbed.send(CLIENT, &[7; 100]);
        testbed.flush(CLIENT);
        let mut data = testbed.intercept(0);
        data.bytes[36..40].copy_from_slice(&len.to_le_bytes());
        testbed.network().launch(data, LATENCY);
        testbed.settle();
        assert_eq!(testbed.failure(SERVER).0, ErrorKind::Protocol);
    }
}

#[test]
fn small_frames_share_a_packet_and_acknowledgements_ride_on_replies() {
    let mut testbed = Testbed::connected();
    testbed.take_log();
    for round in 1..=10 {
        (0..20).for_each(|_| testbed.send(CLIENT, b"request"));
        testbed.wait_for(SERVER, 20 * round);
        testbed.send(SERVER, b"replies");
        testbed.wait_for(CLIENT, round);
    }
    assert_eq!(testbed.take_log().len(), 20);
    assert!(!testbed.hosts[SERVER].provider.is_drained(CONN));
    testbed.settle();
    assert_eq!(testbed.take_log().len(), 1, "the last reply is acknowledged by itself");
    assert!(testbed.hosts[SERVER].provider.is_drained(CONN));
}

#[test]
fn lost_packet_alone_is_repeated_without_a_timeout() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, &[2; 9500]);
    testbed.flush(CLIENT);
    testbed.intercept(2);
    testbed.take_log();
    assert_eq!(testbed.wait_for(SERVER, 1), 3 * LATENCY);
    testbed.settle();
    assert_eq!(testbed.take_log().iter().filter(|sent| sent.from == CLIENT).count(), 1);
}

#[test]
fn lost_last_packet_is_repeated_after_the_measured_timeout() {
    let mut testbed = Testbed::connected();
    testbed.send(CLIENT, &[2; 5000]);
    testbed.settle();
    testbed.send(CLIENT, b"tail");
    testbed.flush(CLIENT);
    testbed.intercept(0);
    assert!((ACK_DELAY..2 * ACK_DELAY).contains(&testbed.wait_for(SERVER, 2)));
}

#[test]
fn sender_is_pushed_back_until_the_peer_answers() {
    let mut testbed = Testbed::connected();
    let client = &mut testbed.hosts[CLIENT].provider;
    let taken = (0..100).take_while(|_| client.send(CONN, &[2], &[0; 60_000]).is_ok()).count();
    assert_eq!(taken, 5);
    testbed.settle();
    assert_eq!((testbed.heard(CLIENT).writable, testbed.heard(SERVER).frames.len()), (1, 5));
}

#[test]
fn reset_for_another_incarnation_is_ignored() {
    let mut testbed = Testbed::connected();
    let accept = testbed.take_log().pop().unwrap();
    let Packet { to, from, .. } = accept.packet();
    let other = |end: End| End { incarnation: !end.incarnation, ..end };
    for (to, from) in [(other(to), from), (to, other(from))] {
        let reset = Packet { to, from, body: Body::Reset(super::packet::Reason::Closed) };
        let bytes = reset.head().bytes().to_vec();
        testbed.network().launch(Flight { bytes, ..accept }, LATENCY);
    }
    testbed.settle();
    assert!(testbed.heard(CLIENT).down.is_none());
}

/// Frame `index` of those that `origin` sends. Odd frames are placed, and even ones collected.
fn frame(origin: u8, index: usize, len: usize) -> Vec<u8> {
    let pattern: Vec<u8> = [index as u8, origin].into_iter().chain(0..251).collect();
    let mut frame = pattern.repeat(len.div_ceil(pattern.len()));
    frame.truncate(len);
    frame
}

/// One direction of a connection.
struct Stream {
    host: usize,
    conn: ConnId,
    origin: u8,
    unsent: VecDeque<Vec<u8>>,
    /// How often the connection had been reported writable when it was last full.
    full_at: Option<usize>,
}

/// Both hosts connect to each other at once, and every connection sends frames of `lens` both ways.
/// Host 1 restarts at step `restart`.
fn exchange(mut testbed: Testbed, lens: &[usize], restart: Option<usize>) {
    let frames = |origin| lens.iter().enumerate().map(move |(n, len)| frame(origin, n, *len));
    let dialed = [testbed.connect(0, 1), testbed.connect(1, 0)];
    let mut streams: Vec<Stream> = Vec::new();
    let mut has_restarted = false;
    for step in 0.. {
        assert!(step < 1_000_000, "the network never falls silent");
        if restart == Some(step) {
            testbed.hosts[1] = testbed.boot(1, 500, 1);
            streams.retain(|stream| stream.host == 0);
            assert_eq!(testbed.connect(1, 0), dialed[1]);
            has_restarted = true;
        }
        for (index, host) in testbed.hosts.iter_mut().enumerate() {
            for (&conn, heard) in host.heard.0.iter().filter(|(_, heard)| heard.is_up) {
                let known = streams.iter().position(|s| (s.host, s.conn) == (index, conn));
                let at = known.unwrap_or(streams.len());
                if known.is_none() {
                    let origin = at as u8 + 100 * u8::from(has_restarted);
                    let unsent = frames(origin).collect();
                    streams.push(Stream { host: index, conn, origin, unsent, full_at: None });
                }
                let stream = &mut streams[at];
                // Odd steps send one frame, so that many packets leave partly filled.
                for _ in 0..if step % 2 == 1 { 1 } else { step % 32 + 1 } {
                    let Some(frame) = stream.unsent.front() else { break };
                    if stream.full_at == Some(heard.writable) {
                        break;
                    }
                    let (head, body) = frame.split_at(frame.len().min(1 + step % 20));
                    match host.provider.send(conn, head, body) {
                        Ok(()) => drop(stream.unsent.pop_front()),
                        Err(Full) => stream.full_at = Some(heard.writable),
                    }
                }
            }
        }
        if !testbed.step() {
            break;
        }
    }

    // A peer that has restarted is noticed only by sending to it, as the engine's heartbeats do.
    for stream in &streams {
        let _ = testbed.hosts[stream.host].provider.send(stream.conn, b"still there?", &[]);
    }
    testbed.settle();
    let mut complete = 0;
    for Stream { host, conn, origin: own, .. } in streams {
        let heard = &testbed.hosts[host].heard.0[&conn];
        let origin = heard.frames.first().map_or(own + 1, |first| first[1]);
        let expected: Vec<_> = frames(origin).chain([b"still there?".to_vec()]).collect();
        assert!(origin != own && expected.starts_with(&heard.frames), "frames differ");
        if heard.down.is_none() {
            assert_eq!(heard.frames.len(), expected.len());
            assert!(testbed.hosts[host].provider.is_drained(conn));
            complete += 1;
        }
    }
    // The connection that the new process made always works.
    assert!(if has_restarted { complete >= 2 } else { complete == 4 }, "{complete} ends work");
}

fn testbeds() -> impl Strategy<Value = ([usize; 2], u32, Faults, u64)> {
    let mtu = || prop_oneof![Just(MIN_MTU), MIN_MTU..2000, Just(4096), Just(65_000)];
    let start = prop_oneof![Just(1), u32::MAX - 100.., (1u32 << 31) - 100..1 << 31];
    let rate = || prop_oneof![Just(0), 0..30u64, Just(30)];
    let faults =
        [rate(), rate(), rate(), rate()].prop_map(|[loss, duplication, reordering, full]| Faults {
            loss,
            duplication,
            reordering,
            full,
        });
    ([mtu(), mtu()], start, faults, any::<u64>())
}

fn build((mtus, start, faults, seed): ([usize; 2], u32, Faults, u64)) -> Testbed {
    let testbed = Testbed::new(&mtus, start);
    testbed.network().faults = faults;
    testbed.network().seed = seed;
    testbed
}

fn lens() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![20 => 2..40usize, 10 => 40..5000usize, 1 => Just(MAX_FRAME)], 1..40)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_frame_arrives_once_and_in_order(testbed in testbeds(), lens in lens()) {
        exchange(build(testbed), &lens, None);
    }

    #[test]
    fn after_a_restart_frames_arrive_in_order_or_the_link_goes_down(
        testbed in testbeds(),
        lens in lens(),
        restart in prop_oneof![0..12usize, 0..100usize],
    ) {
        exchange(build(testbed), &lens, Some(restart));
    }

    #[test]
    fn no_packet_causes_a_panic(
        steps in vec((any::<u8>(), vec(prop_oneof![4 => Just(0), 1 => any::<u8>()], 0..40)), 0..80),
    ) {
        let encode = |(command, bytes): (u8, Vec<u8>)| [vec![command, bytes.len() as u8], bytes];
        fuzz_datagrams(&steps.into_iter().flat_map(encode).flatten().collect::<Vec<_>>());
    }
}
