//! What a peer may not do: a bad key fails its transfer, and a frame out of turn ends its link.

use petasos_na::ErrorKind;
use petasos_na::frame::Head;
use petasos_na::provider::{Direction, Fence};
use zerocopy::IntoBytes;

use super::fabric::MAX_LEN;
use super::pair::{Case, Kind, LEN, Node, Outcome, PULL, PUSH, Pair};
use crate::protocol::frames::*;
use crate::protocol::{Permission, Transfers};
use crate::{Handle, Key, Selection};

fn frame(kind: u8, flag: u8, slot: u16, len: usize, body: &[u8]) -> Vec<u8> {
    Head::new(kind, flag, slot, len as u32).with(&[body]).to_vec()
}

fn place(key: Key, offset: u64) -> Vec<u8> {
    Place { key, offset: offset.into() }.as_bytes().to_vec()
}

fn list(key: Key, ranges: &[(u64, u32)]) -> Vec<u8> {
    let len = ranges.iter().map(|it| it.1 as usize).sum();
    let ranges: Vec<_> =
        ranges.iter().map(|it| ListedRange { offset: it.0.into(), len: it.1.into() }).collect();
    frame(OPEN, flags::LIST, 0, len, &[&place(key, 0), ranges.as_bytes()].concat())
}

#[track_caller]
fn assert_violation(side: &mut Node, frame: &[u8]) {
    assert_eq!(side.receive(frame).map_err(|it| it.kind()), Err(ErrorKind::Protocol), "{frame:?}");
}

/// The error with which the owner answers `frame`.
fn refusal(owner: &mut Node, frame: &[u8]) -> ErrorKind {
    owner.receive(frame).unwrap();
    owner.send();
    let head = owner.sent.pop().unwrap();
    assert!(head.kind == DONE && head.flag != 0 && !owner.transfers.is_busy(), "{frame:?}");
    head.read_error(&[]).kind()
}

#[test]
fn owner_checks_the_key_the_range_and_the_permission() {
    let Pair { mut owner, .. } = Pair::new(None);
    let key = owner.expose(Kind::Heap.source(LEN), Permission::Read).1.key();
    let (part, end) = (key.narrow(100, 100), LEN as u64);
    let refused = [
        (Key { secret: [9; 16], ..key }, 0, 0, ErrorKind::Revoked),
        (Key { region: u32::MAX.into(), ..key }, 0, 0, ErrorKind::Revoked),
        (Key { len: 200.into(), ..part }, 0, 100, ErrorKind::Revoked),
        (key, flags::PUSH, 0, ErrorKind::PermissionDenied),
        (key, 0, end - 9, ErrorKind::OutOfRange),
        (key, 0, u64::MAX - 4, ErrorKind::OutOfRange),
        (key.narrow(0, u64::MAX), 0, end, ErrorKind::OutOfRange),
        (part, 0, 99, ErrorKind::OutOfRange),
        (part, 0, 191, ErrorKind::OutOfRange),
    ];
    for (key, flag, offset, kind) in refused {
        assert_eq!(refusal(&mut owner, &frame(OPEN, flag, 0, 10, &place(key, offset))), kind);
    }
    for stray in [(99, 1), (200, 1), (201, 0), (u64::MAX, 2)] {
        let open = list(part, &[(100, 1), stray, (199, 1)]);
        assert_eq!(refusal(&mut owner, &open), ErrorKind::OutOfRange);
    }
    let atomic = frame(ATOMIC, 1, 0, 8, &[place(key, 0), vec![0; 16]].concat());
    assert_eq!(refusal(&mut owner, &atomic), ErrorKind::PermissionDenied);
}

#[test]
fn old_key_does_not_open_the_next_region_in_its_place() {
    let mut pair = Pair::new(None);
    let (region, old) = pair.owner.expose(Kind::Heap.source(LEN), Permission::Read);
    pair.owner.reclaim(region);
    pair.owner.settle();
    let (_, new) = pair.owner.expose(Kind::Heap.source(LEN), Permission::Read);
    assert_eq!(old.key().region, new.key().region);
    // Nor is a handle sent to an engine other than its owner.
    let foreign = Handle::new(7, "", new.key(), new.kind(), Permission::Read);
    let part = Selection::default();
    let ids = [old, foreign]
        .map(|it| pair.requester.copy(Direction::Pull, &it, Kind::Heap.target(LEN), &part));
    pair.finish();
    let revoked = Some(Outcome::Failed(ErrorKind::Revoked, false));
    assert_eq!(ids.map(|id| pair.requester.outcome(id)), [revoked.clone(), revoked]);
    assert_eq!(pair.requester.count(OPEN), 1);
}

#[test]
fn malformed_open_or_atomic_ends_the_link() {
    let Pair { mut owner, .. } = Pair::new(Some(Fence::Revoke));
    let key = owner.expose(Kind::Device.source(MAX_DIRECT), Permission::Read).1.key();
    let (at, mut uneven) = (place(key, 0), list(key, &[(0, 1), (1, 1)]));
    uneven[4] += 1;
    let frames = [
        frame(OPEN, 0, 0, 1, &at[1..]),
        frame(OPEN, flags::OFFER, 0, 1, &at),
        frame(OPEN, 0, MAX_FRAGMENTS as u16, 1, &at),
        frame(OPEN, 0, 0, MAX_DIRECT + 1, &at),
        frame(OPEN, 0, 0, MAX_IN_MESSAGES + 1, &at),
        uneven,
        [list(key, &[(0, 1)]), vec![0]].concat(),
        list(key, &[(0, 1); MAX_LISTED.0 + 1]),
        list(key, &[(0, MAX_LISTED.1 as u32), (0, 1)]),
        list(key, &[(0, u32::MAX), (0, 2)]),
        frame(ATOMIC, 1, 0, 8, &at),
        frame(ATOMIC, 8, 0, 8, &[&at[..], &[0; 16]].concat()),
        frame(ATOMIC + 1, 0, 0, 0, &[]),
    ];
    frames.iter().for_each(|frame| assert_violation(&mut owner, frame));
    assert!(!owner.transfers.is_busy());

    let open = frame(OPEN, 0, 0, 1, &at);
    owner.receive(&open).unwrap();
    assert_violation(&mut owner, &open);
    owner.transfers = Transfers::default();
    assert_violation(&mut owner, &open);
}

#[test]
fn frame_about_no_fragment_ends_the_link_unless_it_may_have_crossed_another() {
    let Pair { mut owner, .. } = Pair::new(None);
    for slot in [0, u16::MAX] {
        for (kind, flag) in [(GRANT, 0), (DECLINE, 0), (DECLINE, 1), (RELEASE, 0), (DONE, 0)] {
            assert_violation(&mut owner, &frame(kind, flag, slot, 0, &[0; 24]));
        }
        for (kind, flag) in [(ABORT, 0), (DATA, 0), (DATA, 1)] {
            owner.receive(&frame(kind, flag, slot, 0, &[0; 24])).unwrap();
        }
    }
    assert_violation(&mut owner, &frame(DATA, 2, 0, 0, &[]));
    assert!(!owner.send());
}

#[test]
fn frame_out_of_turn_for_a_fragment_in_messages_ends_the_link() {
    for (case, at_owner) in [(PULL, false), (PUSH, true)] {
        let mut pair = Pair::new(None);
        pair.begin(case);
        pair.steps(2);
        let (receiver, sender) = (&mut pair.sides(at_owner)[0], u8::from(!at_owner));
        assert_violation(receiver, &frame(DATA, sender, 0, 1, &[0]));
        assert_violation(receiver, &frame(DATA, sender, 0, 0, &[0; LEN + 1]));
        for (kind, flag) in [(GRANT, 0), (DECLINE, 1), (DONE, 0)] {
            assert_violation(&mut pair.requester, &frame(kind, flag, 0, 0, &[0; 24]));
        }
        for kind in [RELEASE, DECLINE] {
            assert_violation(&mut pair.owner, &frame(kind, 0, 0, 0, &[]));
        }
    }
}

#[test]
fn owner_cannot_end_a_fragment_whose_read_is_in_flight() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    let (id, _) = pair.begin(Case { len: MAX_LEN, ..PULL });
    pair.until(|pair| !pair.requester.resources.in_flight.is_empty());
    let (side, failure) = (&mut pair.requester, frame(DONE, 17, 0, 0, &[]));
    assert_violation(side, &frame(DONE, 0, 0, 0, &[0; 8]));
    side.receive(&failure).unwrap();
    assert_violation(side, &failure);
    side.settle();
    assert_eq!(side.outcome(id), Some(Outcome::Failed(ErrorKind::Revoked, false)));
    assert_eq!((side.resources.traffic().fragments, side.resources.traffic().regions), (1, 1));
    assert!(side.complete() && side.settle());
    assert_eq!((side.resources.traffic().fragments, side.resources.traffic().regions), (0, 0));
}

#[test]
fn peer_that_reopens_one_slot_for_ever_does_not_grow_the_queue_of_senders() {
    let Pair { mut owner, .. } = Pair::new(None);
    let key = owner.expose(Kind::Heap.source(LEN), Permission::Read).1.key();
    for _ in 0..1000 {
        owner.receive(&frame(OPEN, 0, 0, LEN, &place(key, 0))).unwrap();
        while owner.send() && owner.sent.last().unwrap().kind != DATA {}
        owner.receive(&frame(ABORT, 0, 0, 0, &[])).unwrap();
    }
    assert!(owner.transfers.queues.sending.is_empty());
}
