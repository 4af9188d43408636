//! The slot that each depth of nesting has in reserve.

use petasos_na::ErrorKind;

use super::pair::{LONG, Pair, State};
use crate::session::MAX_DEPTH;

/// With every credit taken by calls of depth 0.
fn crowded(mut pair: Pair) -> Pair {
    (0..2).for_each(|_| _ = pair.client.call(1));
    pair
}

#[test]
fn each_depth_has_one_slot_in_reserve() {
    let mut pair = crowded(Pair::new());
    [0, 1, 1, 3, 2, 3].into_iter().for_each(|depth| _ = pair.client.nested(1, depth));
    pair.run();
    assert_eq!(pair.server.depths(), [0, 0, 1, 2, 3]);

    // A reserve goes to the next call of its depth, and not to an older one of another.
    pair.server.answer(4, 1);
    pair.run();
    assert_eq!(pair.server.depths(), [0, 0, 1, 2, 3]);
    pair.server.answer(0, 1);
    pair.run();
    assert_eq!(pair.server.depths(), [0, 1, 2, 3, 0]);
    pair.finish();
    assert_eq!(pair.client.session.caller.credits(), 2);
}

#[test]
fn long_nested_call_passes_those_that_hold_all_the_bytes() {
    let mut pair = Pair::with(|pair| pair.server.cx.limits.max_calls_per_peer = 8);
    [0, 0, 0, 1, 1].into_iter().for_each(|depth| _ = pair.client.nested(LONG, depth));
    pair.run();
    assert_eq!(pair.server.depths(), [0, 0, 1]);
    pair.finish();
}

#[test]
fn every_reserve_can_be_in_use_and_a_call_beyond_the_deepest_fails() {
    let mut pair = crowded(Pair::new());
    (1..=MAX_DEPTH).for_each(|depth| _ = pair.client.nested(1, depth));
    let beyond = pair.client.nested(1, MAX_DEPTH);
    pair.run();
    assert_eq!(pair.server.session.serving(), 2 + usize::from(MAX_DEPTH));
    assert_eq!(pair.client.state(beyond), State::Failed(ErrorKind::Exhausted, false));
    pair.finish();
}

#[test]
fn nested_call_that_is_given_up_in_the_queue_takes_no_reserve() {
    let mut pair = crowded(Pair::new());
    let [first, second] = [1, 2].map(|len| pair.client.nested(len, 1));
    assert!(!pair.client.abort(first));
    pair.run();
    assert_eq!(pair.client.state(second), State::Sent(2));
    pair.finish();
}

#[test]
fn peer_without_the_feature_gets_no_depth_and_no_call_beyond_its_credits() {
    let mut pair = crowded(Pair::without_features());
    let id = pair.client.nested(1, 1);
    pair.run();
    assert_eq!(pair.client.state(id), State::Queued);
    pair.finish();
    assert_eq!(pair.client.wire.log.iter().map(|head| head.flag).collect::<Vec<_>>(), [0; 3]);
}

#[test]
fn nested_calls_to_oneself_need_no_credit() {
    let mut pair = crowded(Pair::with(|pair| (pair.client.own, pair.server.own) = (true, true)));
    [0, 1, 1, 1].into_iter().for_each(|depth| _ = pair.client.nested(1, depth));
    pair.run();
    assert_eq!(pair.server.depths(), [0, 0, 1, 1, 1]);
    pair.finish();
}

#[test]
fn link_is_held_up_only_by_a_nested_call_while_nothing_is_answered() {
    let mut pair = crowded(Pair::new());
    assert!(!pair.client.session.is_held_up());
    pair.client.nested(1, 1);
    pair.run();
    assert!(pair.client.session.is_held_up());
    pair.server.answer(0, 1);
    pair.run();
    assert_eq!([(); 2].map(|()| pair.client.session.is_held_up()), [false, true]);
}
