//! Calls: credits, long messages, cancellation, a full wire, and limits.

use std::time::Duration;

use petasos_na::provider::{ErrorExt, MIN_FRAME, Time};
use petasos_na::{Error, ErrorKind};

use super::pair::{LONG, Pair, State, limits, message, request};
use crate::session::Intake;
use crate::session::frames::*;

#[test]
fn messages_of_every_length_arrive_whole_both_ways() {
    let (mut pair, edges) = (Pair::new(), [1024, MIN_FRAME - 16, MIN_FRAME - 8, MIN_FRAME]);
    let most = limits().max_message();
    for len in edges.into_iter().flat_map(|it| [it, it + 1]).chain([0, 1, LONG, most]) {
        let id = pair.client.call(len);
        pair.run();
        assert_eq!(pair.server.received, len);
        pair.server.answer(0, len);
        pair.finish();
        assert!(pair.client.state(id) == State::Replied(message(len)), "{len}");
    }
}

#[test]
fn small_call_and_its_reply_leave_at_once_in_one_frame_each() {
    let mut pair = Pair::new();
    let id = pair.client.call(10);
    assert_eq!((pair.client.state(id), pair.client.kinds()), (State::Sent(0), vec![REQUEST]));
    pair.run();
    pair.server.answer(0, 10);
    assert_eq!(pair.server.kinds(), [REPLY]);
}

#[test]
fn handler_gets_the_time_that_remains_up_to_its_own_limit() {
    let mut pair = Pair::new();
    pair.client.call(0);
    pair.run();
    // The first request in a slot takes the long way, and later ones the short.
    for slot in [2, 1] {
        pair.server.receive(&request(0, slot, 0, 0)).unwrap();
    }
    let remaining: Vec<_> =
        pair.server.requests.iter().map(|call| Duration::from_nanos(call.remaining)).collect();
    assert_eq!(remaining, [limits().timeout, limits().max_call_time, limits().max_call_time]);
}

#[test]
fn calls_beyond_the_credits_wait_in_order() {
    let mut pair = Pair::new();
    let ids = [1, 2, 3, 4].map(|len| pair.client.call(len));
    pair.run();
    assert_eq!((pair.server.session.serving(), pair.client.session.queued_calls()), (2, 2));
    pair.server.answer(1, 5);
    pair.run();
    let expected = [State::Sent(0), State::Replied(message(5)), State::Sent(1), State::Queued];
    assert_eq!(ids.map(|id| pair.client.state(id)), expected);
    pair.finish();
}

#[test]
fn long_requests_add_up_to_at_most_the_longest_message() {
    let mut pair = Pair::with(|pair| pair.server.cx.limits.max_calls_per_peer = 8);
    let ids = [LONG, LONG, LONG, 1].map(|len| pair.client.call(len));
    pair.run();
    let expected = [State::Sent(0), State::Sent(1), State::Queued, State::Queued];
    assert_eq!(ids.map(|id| pair.client.state(id)), expected);
    pair.finish();
}

#[test]
fn one_way_call_has_left_with_its_last_frame_and_holds_its_slot_until_answered() {
    let mut pair = Pair::new();
    pair.client.wire.room = 2;
    let ids = [pair.client.notify(1), pair.client.notify(LONG), pair.client.notify(1)];
    pair.run();
    assert_eq!(ids.map(|id| pair.client.state(id)), [State::Left, State::Sent(1), State::Queued]);
    pair.client.open_wire(usize::MAX);
    pair.run();
    assert_eq!(ids.map(|id| pair.client.state(id)), [State::Left, State::Left, State::Queued]);
    assert!(pair.server.requests.iter().all(|call| call.one_way));
    pair.finish();
}

#[test]
fn failure_keeps_its_kind_and_fate_and_a_second_answer_is_dropped() {
    let (mut pair, error) = (Pair::new(), Error::new(ErrorKind::HandlerFailed, "oops"));
    let failed = pair.client.call(1);
    pair.run();
    let call = &pair.server.requests[0];
    pair.server.session.fail((call.slot, call.serial), &error.mark_as_run());
    pair.run();
    assert_eq!(pair.client.state(failed), State::Failed(ErrorKind::HandlerFailed, true));

    // The late reply names the slot that this call now has.
    let next = pair.client.call(1);
    pair.run();
    pair.server.answer(0, 9);
    pair.run();
    assert_eq!(pair.client.state(next), State::Sent(0));
    pair.finish();
}

#[test]
fn call_that_is_cancelled_before_it_has_all_left_has_not_run() {
    let (first, cancel) = (vec![REQUEST, CANCEL], vec![REQUEST, REQUEST_MORE, CANCEL]);
    for (room, frames) in [(0, vec![]), (1, first), (2, cancel)] {
        let mut pair = Pair::new();
        pair.client.wire.room = room;
        let id = pair.client.call(LONG);
        pair.run();
        assert!(!pair.client.abort(id));
        pair.finish();
        assert_eq!((pair.client.kinds(), pair.server.cx.serial), (frames, 0));
    }
}

#[test]
fn cancelled_call_holds_its_slot_until_its_handler_answers() {
    let mut pair = Pair::new();
    let ids = [1, 1, 1].map(|len| pair.client.call(len));
    assert!(pair.client.abort(ids[1]));
    pair.run();
    assert_eq!(pair.server.cancelled, [pair.server.requests[1].serial]);
    assert_eq!(pair.client.state(ids[2]), State::Queued);
    pair.finish();
}

#[test]
fn cancel_that_crosses_a_short_reply_does_not_reach_the_next_call() {
    let mut pair = Pair::new();
    let id = pair.client.call(1);
    pair.run();
    pair.server.answer(0, 1);
    assert!(pair.client.abort(id));
    pair.run();
    let next = pair.client.call(1);
    // Nor does an abort that comes after its slot has passed on.
    assert!(pair.client.session.abort_call(id, Some(0)));
    pair.run();
    assert_eq!((pair.client.state(next), pair.server.cancelled.len()), (State::Sent(0), 0));
}

#[test]
fn cancel_drops_a_long_reply_only_if_that_has_not_begun() {
    for (room, frames) in [(0, vec![FAILURE]), (1, vec![REPLY, REPLY_MORE, REPLY_MORE])] {
        let mut pair = Pair::new();
        let id = pair.client.call(1);
        pair.run();
        pair.server.wire.room = room;
        pair.server.answer(0, LONG);
        pair.run();
        assert!(pair.client.abort(id));
        pair.run();
        pair.finish();
        assert_eq!(pair.server.kinds(), frames);
    }
}

#[test]
fn full_wire_holds_everything_back_and_short_answers_then_pass_a_long_reply() {
    let mut pair = Pair::new();
    let ids = [1, 1].map(|len| pair.client.call(len));
    pair.run();
    pair.server.wire.room = 1;
    pair.server.answer(0, LONG);
    pair.run();
    pair.server.answer(0, 1);
    // Room alone is not enough: the provider must say so.
    pair.server.wire.room = usize::MAX;
    pair.run();
    assert!(pair.server.session.is_full() && pair.server.session.has_unsent());
    assert_eq!(pair.server.kinds(), [REPLY]);
    pair.server.open_wire(1);
    pair.run();
    assert_eq!(ids.map(|id| pair.client.state(id)), [State::Sent(0), State::Replied(message(1))]);
    pair.finish();
    assert!(pair.client.state(ids[0]) == State::Replied(message(LONG)));
}

#[test]
fn short_call_that_finds_the_wire_full_is_kept_ahead_of_its_cancel() {
    let mut pair = Pair::new();
    pair.client.wire.room = 0;
    let ids = [1, 2].map(|len| pair.client.call(len));
    assert_eq!(ids.map(|id| pair.client.state(id)), [State::Sent(0), State::Queued]);
    assert!(pair.client.abort(ids[0]) && pair.client.session.has_unsent());
    pair.finish();
    assert_eq!(pair.client.kinds(), [REQUEST, CANCEL, REQUEST]);
}

#[test]
fn message_over_the_limit_fails_only_its_call() {
    let (mut pair, over) = (Pair::new(), limits().max_message() + 1);
    let ids = [over, 1, 1].map(|len| pair.client.call(len));
    pair.run();
    pair.server.answer(0, over);
    pair.finish();
    let too_large = |ran| State::Failed(ErrorKind::TooLarge, ran);
    let expected = [too_large(false), too_large(true), State::Replied(message(1))];
    assert_eq!(ids.map(|id| pair.client.state(id)), expected);
}

#[test]
fn server_that_holds_too_much_refuses_calls_and_long_replies() {
    let mut pair = Pair::new();
    let first = pair.client.call(1);
    pair.run();
    pair.server.cx.room = crate::budget::Allowance::whole(100);
    let ids = [first, pair.client.call(1), pair.client.call(LONG)];
    pair.client.notify(1);
    pair.run();
    assert_eq!(
        (pair.server.cx.refused, &pair.client.dropped[..]),
        (3, &[ErrorKind::Exhausted][..])
    );
    pair.server.answer(0, LONG);
    pair.finish();
    let expected = [true, false, false].map(|ran| State::Failed(ErrorKind::Exhausted, ran));
    assert_eq!(ids.map(|id| pair.client.state(id)), expected);
}

#[test]
fn draining_server_takes_only_its_own_calls() {
    let cases =
        [(Intake::Own, true, true), (Intake::Own, false, false), (Intake::None, true, false)];
    for (intake, own, taken) in cases {
        let mut pair = Pair::with(|pair| (pair.server.own, pair.server.cx.intake) = (own, intake));
        let id = pair.client.call(1);
        pair.finish();
        // This one finds its slot made.
        let again = pair.client.call(1);
        pair.finish();
        assert_eq!(pair.client.state(id), pair.client.state(again));
        let refused = State::Failed(ErrorKind::ShutDown, false);
        assert_eq!(pair.client.state(id), if taken { State::Replied(message(1)) } else { refused });
    }
}

#[test]
fn long_request_takes_memory_only_as_it_arrives_and_until_its_deadline() {
    let mut pair = Pair::with(|pair| pair.server.cx.limits.max_message_size = 64 << 20);
    pair.client.wire.room = 1;
    let id = pair.client.call(100 * LONG);
    pair.run();
    assert!((1..=4 * MIN_FRAME as u64).contains(&pair.server.cx.buffered));
    pair.server.cx.now = Time::ZERO + limits().timeout;
    assert_eq!((pair.server.tick(), pair.server.cx.buffered), (Ok(true), 0));
    pair.finish();
    assert_eq!(pair.client.state(id), State::Failed(ErrorKind::TimedOut, false));
}
