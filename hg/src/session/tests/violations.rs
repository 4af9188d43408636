//! Frames that end a link.

use petasos_bulk::protocol::KINDS;
use petasos_na::ErrorKind;

use super::pair::{End, LONG, Pair, frame, limits, request};
use crate::session::frames::*;

/// Checks that `end` takes all of `frames` but the last.
#[track_caller]
fn assert_violation(mut end: End, frames: &[Vec<u8>]) {
    let (last, others) = frames.split_last().unwrap();
    others.iter().for_each(|frame| end.receive(frame).unwrap());
    assert_eq!(end.receive(last), Err(ErrorKind::Protocol), "{:?}", &last[..last.len().min(8)]);
}

#[test]
fn nothing_but_a_goodbye_comes_before_the_handshake() {
    for kind in (0..=KINDS.end() + 1).filter(|kind| *kind != BYE) {
        let early = [frame(kind, 0, 0, &[0; 8])];
        assert_violation(End::new(limits()), &early);
        assert_violation(Pair::connected(|_| {}, None).server, &early);
    }
}

#[test]
fn short_unknown_and_unprompted_frames_end_the_link() {
    let kinds =
        [0, HELLO, PROOF, REQUEST, REQUEST_MORE, REPLY, REPLY_MORE, FAILURE, KINDS.end() + 1];
    for frame in kinds.map(|kind| frame(kind, 0, 0, &[])).into_iter().chain([vec![], vec![PING; 7]])
    {
        assert_violation(Pair::new().server, &[frame]);
    }
}

#[test]
fn request_out_of_turn_or_beyond_the_credits_ends_the_link() {
    let (most, whole) = (limits().max_message(), |slot, len| request(0, slot, len, len));
    let cases: [&[_]; 10] = [
        &[whole(1, 1), request(0, 0, 2, 1), whole(0, 1)],
        &[whole(0, 1), whole(0, 1)],
        &[whole(2 + u16::from(MAX_DEPTH), 1)],
        &[request(0, 0, 1, 2)],
        &[request(0, 0, most + 1, 1)],
        &[request(1, 0, most + 1, 1)],
        &[request(1, 0, u32::MAX as usize, 1)],
        &[whole(0, most), request(0, 1, LONG, 1)],
        &[request(0, 0, 2, 1), whole(1, 1)],
        &[request(0, 0, 2, 1), frame(REQUEST_MORE, 0, 0, &[0; 2])],
    ];
    for frames in cases {
        assert_violation(Pair::new().server, frames);
        assert_violation(Pair::without_features().server, frames);
    }
}

#[test]
fn depth_earns_nothing_without_the_feature() {
    let most = limits().max_message();
    assert_violation(Pair::without_features().server, &[request(1, 2, 1, 1)]);
    let heavy = [request(1, 0, most, most), request(2, 1, LONG, 1)];
    assert_violation(Pair::without_features().server, &heavy);

    let mut server = Pair::without_features().server;
    server.receive(&request(1, 0, 1, 1)).unwrap();
    assert_eq!(server.depths(), [0]);
}

#[test]
fn reply_out_of_turn_or_over_the_limit_ends_the_link() {
    let cases: [&[_]; 7] = [
        &[frame(REPLY, 0, 0, &[]), frame(FAILURE, 0, 0, &[])],
        &[frame(REPLY, 2, 9, &[0])],
        &[frame(REPLY, 0, 1, &[0; 2])],
        &[frame(REPLY, 0, limits().max_message() + 1, &[0])],
        &[frame(REPLY, 0, 9, &[0]), frame(REPLY, 0, 9, &[0])],
        &[frame(REPLY, 0, 2, &[0]), frame(REPLY_MORE, 0, 0, &[0; 2])],
        // This request has not all left.
        &[frame(REPLY, 1, 0, &[])],
    ];
    for frames in cases {
        let Pair { mut client, .. } = Pair::new();
        [1, LONG].into_iter().for_each(|len| _ = client.call(len));
        client.open_wire(1);
        assert_violation(client, frames);
    }
}

#[test]
fn peer_that_asks_without_reading_ends_the_link() {
    let Pair { mut server, .. } = Pair::new();
    server.wire.room = 0;
    let error = (0..2000).find_map(|_| {
        server.receive(&frame(PING, 0, 0, &[])).unwrap();
        server.session.send(&mut server.wire, &mut server.cx).err()
    });
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Protocol));
}
