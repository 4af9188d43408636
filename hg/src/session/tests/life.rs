//! How a session begins, is watched, and ends.

use petasos_na::provider::MIN_FRAME;
use petasos_na::{Error, ErrorKind};

use super::pair::{End, LONG, Pair, State, limits, message};
use crate::limits::Limits;
use crate::session::frames::*;
use crate::session::tick_length;

/// The ticks in `peer_timeout`.
fn patience() -> usize {
    (limits().peer_timeout.as_nanos() / tick_length(&limits()).as_nanos()) as usize
}

/// How many times `tick` succeeds, and the error that it then has.
fn survives(mut tick: impl FnMut() -> Result<bool, ErrorKind>) -> (usize, ErrorKind) {
    (0..100).find_map(|count| Some((count, tick().err()?))).expect("it is never given up")
}

#[test]
fn calls_wait_for_the_handshake_and_its_proofs() {
    for (secret, frames) in
        [(None, &[HELLO, REQUEST][..]), (Some(&b"key"[..]), &[HELLO, PROOF, REQUEST])]
    {
        let mut id = None;
        let mut pair = Pair::connected(|pair| id = Some(pair.client.call(1)), secret);
        assert_eq!(pair.client.state(id.unwrap()), State::Queued);
        pair.finish();
        assert_eq!(pair.client.state(id.unwrap()), State::Replied(message(1)));
        assert_eq!(pair.client.kinds(), frames);
    }
}

#[test]
fn queued_call_survives_a_second_connection() {
    let mut pair = Pair::connected(|_| {}, None);
    let id = pair.client.call(1);
    pair.client.wire.frames.clear();
    pair.client.session.reconnect();
    pair.client.greet(true, None);
    pair.finish();
    assert_eq!(pair.client.state(id), State::Replied(message(1)));
}

#[test]
fn peer_that_grants_no_credits_is_taken_to_grant_one() {
    let none = Limits { max_calls_per_peer: 0, ..limits() };
    let mut pair = Pair::with(|pair| pair.server.cx.limits = none);
    let ids = [1, 1].map(|len| pair.client.call(len));
    assert_eq!(ids.map(|id| pair.client.state(id)), [State::Sent(0), State::Queued]);
}

#[test]
fn only_an_admitted_peer_may_begin_a_long_frame() {
    let mut pair = Pair::connected(|_| {}, None);
    assert!(pair.server.session.on_frame_begun(MIN_FRAME - 8).is_ok());
    assert!(pair.server.session.on_frame_begun(MIN_FRAME - 7).is_err());
    pair.run();
    assert!(pair.server.session.on_frame_begun(MIN_FRAME).is_ok());
}

#[test]
fn handshake_that_never_ends_is_given_up() {
    let mut pair = Pair::connected(|_| {}, None);
    assert_eq!(survives(|| pair.client.tick()), (4, ErrorKind::Unreachable));
}

#[test]
fn idle_link_is_silent_and_needs_no_ticks() {
    let mut pair = Pair::new();
    assert_eq!(pair.client.tick(), Ok(false));
    pair.run();
    assert_eq!(pair.client.kinds(), []);
}

#[test]
fn slow_handler_is_waited_for_as_long_as_its_engine_answers_pings() {
    let mut pair = Pair::new();
    pair.client.call(1);
    for _ in 0..3 * patience() {
        assert_eq!(pair.client.tick(), Ok(true));
        pair.run();
    }
    assert!(pair.client.kinds().contains(&PING) && pair.server.kinds().contains(&PONG));
    pair.client.tick().unwrap();
    let (ticks, kind) = survives(|| pair.client.tick());
    assert!((patience() - 2..patience()).contains(&ticks) && kind == ErrorKind::Disconnected);
}

#[test]
fn probe_ends_with_an_answer_or_with_the_link() {
    for answers in [true, false] {
        let mut pair = Pair::new();
        pair.client.session.probe();
        assert_eq!([(); 2].map(|()| pair.client.tick()), [Ok(true); 2]);
        if answers {
            pair.run();
            assert_eq!((pair.server.kinds(), pair.client.tick()), (vec![PONG], Ok(false)));
        } else {
            assert_eq!(survives(|| pair.client.tick()).1, ErrorKind::Disconnected);
        }
    }
}

#[test]
fn peer_that_talks_is_still_given_up_if_it_neither_reads_nor_finishes_its_message() {
    let talk = |end: &mut End| {
        end.receive(&super::pair::frame(PONG, 0, 0, &[])).unwrap();
        end.tick()
    };
    let mut pair = Pair::new();
    pair.client.wire.room = 1;
    pair.client.call(LONG);
    pair.run();
    for end in [&mut pair.client, &mut pair.server] {
        assert_eq!(survives(|| talk(end)), (patience(), ErrorKind::Disconnected));
    }
}

#[test]
fn unused_link_ends_once_it_has_been_idle_for_the_timeout() {
    let End { mut session, mut cx, .. } = Pair::new().client;
    let tick = || session.tick(true, &mut cx).map_err(|error| error.kind());
    assert_eq!(survives(tick), (patience(), ErrorKind::Disconnected));
}

#[test]
fn goodbye_carries_its_cause_even_from_a_side_that_never_greeted() {
    let (mut client, mut server) = (End::new(limits()), End::new(limits()));
    client.greet(true, None);
    server.session.greet(None, MIN_FRAME);
    server
        .session
        .say_goodbye(&Error::new(ErrorKind::Exhausted, "too many peers"), &mut server.wire);
    assert_eq!(client.receive(&server.wire.frames[0]), Err(ErrorKind::Exhausted));
}

#[test]
fn close_fails_each_call_with_its_fate_and_cancels_those_that_are_waited_for() {
    let mut pair = Pair::with(|pair| pair.server.cx.limits.max_calls_per_peer = 4);
    let (replying, serving, _) = (pair.client.call(1), pair.client.call(1), pair.client.notify(1));
    (pair.client.wire.room, pair.server.wire.room) = (1, 1);
    let ids = [replying, serving, pair.client.call(LONG), pair.client.call(1)];
    pair.run();
    pair.server.answer(0, LONG);
    pair.run();
    for end in [&mut pair.client, &mut pair.server] {
        end.session.close(&Error::new(ErrorKind::Disconnected, "lost"), &mut end.cx);
        end.settle();
    }
    let expected =
        [true, true, false, false].map(|ran| State::Failed(ErrorKind::Disconnected, ran));
    assert_eq!(ids.map(|id| pair.client.state(id)), expected);
    assert_eq!(pair.server.cancelled, [pair.server.requests[0].serial]);
    (0..2).for_each(|_| pair.server.answer(0, LONG));
    assert_eq!(pair.server.cx.buffered, 0);
}

#[test]
fn failing_all_calls_answers_each_once() {
    let mut pair = Pair::new();
    let ids = [1, 1].map(|len| pair.client.call(len));
    pair.run();
    pair.server.session.fail_all(&Error::new(ErrorKind::ShutDown, "going"));
    pair.finish();
    assert_eq!(pair.server.kinds(), [FAILURE; 2]);
    assert_eq!(
        ids.map(|id| pair.client.state(id)),
        [const { State::Failed(ErrorKind::ShutDown, false) }; 2]
    );
}
