//! The ways in which bytes move, when nobody gives up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use petasos_na::ErrorKind;
use petasos_na::frame::take;
use petasos_na::provider::{Direction, Fence, OpId};

use super::fabric::{MAX_LEN, THRESHOLD};
use super::pair::{Case, Disk, FENCES, Kind, LEN, Outcome, PULL, PUSH, Pair, WINDOW, pattern};
use crate::memory::{AtomicOp, Device, Memory, Words, for_reading, for_writing};
use crate::protocol::frames::*;
use crate::protocol::{Path, Permission, Transfers};
use crate::{Access, Method, Selection};

const ONE: Case = Case { len: MAX_LEN, ..PULL };
const OFFER: Case = Case { method: Some(Method::Owner), direction: Direction::Push, ..ONE };

#[test]
fn every_way_moves_the_bytes_between_every_kind_of_memory() {
    for fence in FENCES {
        for case in Case::all(fence) {
            let mut pair = Pair::new(fence);
            pair.transfer(case);
            let [ours, theirs] = pair.sides(false).map(|side| side.resources.traffic());
            assert_eq!(ours.bytes_sent + ours.bytes_received, LEN as u64);
            assert_eq!(
                (ours.bytes_sent, ours.bytes_received, ours.bytes_direct),
                (theirs.bytes_received, theirs.bytes_sent, theirs.bytes_direct)
            );
        }
    }
}

#[test]
fn each_way_has_its_own_frames() {
    let revoke = Some(Fence::Revoke);
    let frames: [(_, _, &[u8], &[u8]); 9] = [
        (None, ONE, &[OPEN], &[DATA, DONE]),
        (None, PUSH, &[OPEN, DATA], &[DONE]),
        (None, Case { len: 0, ..PUSH }, &[OPEN], &[DONE]),
        (revoke, Case { len: 0, ..PULL }, &[OPEN], &[DONE]),
        (revoke, Case { len: THRESHOLD - 1, ..PULL }, &[OPEN], &[DATA, DONE]),
        (revoke, ONE, &[OPEN, RELEASE], &[GRANT]),
        (revoke, Case { checksum: true, ..ONE }, &[OPEN, RELEASE], &[GRANT, DONE]),
        (revoke, Case { len: MAX_LEN, ..PUSH }, &[OPEN, RELEASE], &[GRANT]),
        (Some(Fence::Close), OFFER, &[OPEN], &[DONE]),
    ];
    for (fence, case, ours, theirs) in frames {
        let mut pair = Pair::new(fence);
        pair.transfer(case);
        assert_eq!([pair.requester.kinds(), pair.owner.kinds()], [ours, theirs], "{case:?}");
    }
}

#[test]
fn side_that_cannot_register_declines() {
    let frames: [(_, _, &[u8], &[u8]); 4] = [
        (ONE, false, &[OPEN, DECLINE], &[GRANT, DATA, DONE]),
        (ONE, true, &[OPEN], &[DECLINE, DATA, DONE]),
        (OFFER, false, &[OPEN, DATA], &[DONE]),
        (OFFER, true, &[OPEN, DATA], &[DECLINE, DONE]),
    ];
    for (case, owner, ours, theirs) in frames {
        let mut pair = Pair::new(Some(Fence::Revoke));
        pair.sides(owner)[0].nic.refuses_to_register = true;
        pair.transfer(case);
        assert_eq!([pair.requester.kinds(), pair.owner.kinds()], [ours, theirs], "{case:?}");
        assert_eq!(pair.requester.resources.traffic().fallbacks, 1);
    }
}

#[test]
fn unsupported_operation_goes_in_messages_and_any_other_failure_fails() {
    for (case, owner) in [(ONE, false), (OFFER, true)] {
        let mut pair = Pair::new(Some(Fence::Close));
        pair.sides(owner)[0].nic.fails = Some(ErrorKind::Unsupported);
        pair.transfer(case);
        assert_eq!(pair.sides(owner)[0].count(DECLINE), 1);

        pair.sides(owner)[0].nic.fails = Some(ErrorKind::Fabric);
        let (id, _) = pair.begin(case);
        pair.finish();
        assert!(matches!(pair.requester.outcome(id), Some(Outcome::Failed(ErrorKind::Fabric, _))));
    }
}

#[test]
fn owner_never_lends_for_writing_where_revoking_is_no_fence() {
    let mut pair = Pair::new(Some(Fence::Close));
    let (case, mut path) = (Case { len: MAX_LEN, ..PUSH }, pair.requester.path);
    path.direct = Some(super::fabric::direct(Fence::Revoke));
    pair.requester.transfers.establish(path);
    pair.transfer(case);
    assert_eq!(pair.owner.kinds(), [DECLINE, DONE]);
}

#[test]
fn memory_is_registered_once_however_many_fragments_it_has() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    pair.transfer(Case { len: 10 * MAX_LEN, ..PULL });
    assert_eq!((pair.requester.count(OPEN), pair.requester.nic.made), (10, 1));
}

#[test]
fn short_ranges_share_a_fragment_only_if_both_sides_know_lists() {
    // Every other 4 bytes, packed in reverse.
    let ranges: Vec<_> = (0..700).map(|it| (8 * it..8 * it + 4, 4 * (699 - it))).collect();
    for (lists, opens) in [(true, 700_usize.div_ceil(MAX_LISTED.0)), (false, 700)] {
        for case in Case::all(None) {
            let mut pair = Pair::new(Some(Fence::Revoke));
            for side in pair.sides(false) {
                side.path.lists = lists;
                side.transfers.establish(side.path);
            }
            let (mut expected, source) = (vec![0; LEN], pattern(LEN));
            for (remote, local) in ranges.iter().map(|it| (it.0.start as usize, it.1 as usize)) {
                let pull = case.direction == Direction::Pull;
                let (from, to) = if pull { (remote, local) } else { (local, remote) };
                expected[to..][..4].copy_from_slice(&source[from..][..4]);
            }
            let begun = case.begin(pair.sides(false), Some(ranges.clone()));
            assert!(pair.result(case, begun) == expected, "{case:?}");
            assert_eq!((pair.requester.count(OPEN), pair.finish()), (opens, 0));
        }
    }
}

#[test]
fn long_range_among_short_ones_still_moves_one_sidedly() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    let ranges =
        [0..1, 1..1, 1..2, 2..5002, 5002..5003, 5003..5004].map(|it| (it.clone(), it.start));
    let begun = PULL.begin(pair.sides(false), Some(ranges.into()));
    assert!(pair.result(PULL, begun)[..5004] == pattern(5004));
    let flags: Vec<_> = pair.requester.sent[..3].iter().map(|head| head.flag).collect();
    assert_eq!(flags, [flags::LIST, flags::ASK, flags::LIST]);
}

#[test]
fn transfer_of_no_ranges_ends_with_no_frame() {
    let mut pair = Pair::new(None);
    let begun = PULL.begin(pair.sides(false), Some(Vec::new()));
    assert!(pair.result(PULL, begun) == [0; LEN] && pair.requester.sent.is_empty());
}

#[test]
fn no_more_than_the_window_is_in_messages_and_transfers_take_turns() {
    let mut pair = Pair::new(None);
    let (long, _) = pair.begin(Case { len: 4 * MAX_IN_MESSAGES, ..PULL });
    let (short, _) = pair.begin(PULL);
    pair.requester.send();
    let lens: Vec<_> = pair.requester.sent.iter().map(|head| head.len.get() as usize).collect();
    assert_eq!(lens, [MAX_IN_MESSAGES, LEN]);
    assert!((2 * MAX_IN_MESSAGES + LEN) as u64 > WINDOW);
    pair.until(|pair| pair.requester.outcome(short).is_some());
    assert!(pair.requester.outcome(long).is_none());
    pair.finish();
}

#[test]
fn distant_link_has_a_window_for_each_quarter_of_a_millisecond() {
    for (micros, windows) in [(0, 1), (249, 1), (250, 2), (1000, 5)] {
        let mut pair = Pair::new(None);
        let round_trip = std::time::Duration::from_micros(micros);
        pair.requester.transfers.establish(Path { round_trip, ..pair.requester.path });
        pair.begin(Case { len: 8 * WINDOW as usize, ..PULL });
        pair.requester.send();
        let asked: u64 = pair.requester.sent.iter().map(|head| u64::from(head.len.get())).sum();
        assert_eq!(asked, windows * WINDOW);
    }
}

#[test]
fn fragment_longer_than_the_window_goes_alone() {
    let mut pair = Pair::new(None);
    pair.requester.resources.window = 1;
    (0..2).for_each(|_| _ = pair.begin(PULL));
    pair.requester.send();
    assert_eq!(pair.requester.count(OPEN), 1);
    pair.finish();
    assert_eq!(pair.requester.resources.traffic().bytes_received, 2 * LEN as u64);
}

#[test]
fn no_more_than_the_most_fragments_are_open() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    let case = Case { len: (MAX_FRAGMENTS + 5) * MAX_LEN, ..PULL };
    let begun = pair.begin(case);
    pair.requester.send();
    assert_eq!(pair.requester.count(OPEN), MAX_FRAGMENTS);
    assert!(pair.result(case, begun) == pattern(case.len));
}

#[test]
fn transfer_waits_for_its_link_and_fails_if_that_never_comes_up() {
    let mut pair = Pair::new(None);
    pair.requester.transfers = Transfers::default();
    let (id, _) = pair.begin(PULL);
    pair.run();
    assert!(pair.requester.sent.is_empty() && pair.requester.outcome(id).is_none());
    pair.requester.close();
    pair.finish();
    assert_eq!(pair.requester.outcome(id), Some(Outcome::Failed(ErrorKind::Disconnected, false)));
}

#[test]
fn checksum_catches_a_changed_byte() {
    for case in Case::all(None).into_iter().filter(|case| case.checksum) {
        let mut pair = Pair::new(None);
        let ((id, _), from_owner) = (pair.begin(case), case.direction == Direction::Pull);
        while pair.sides(from_owner)[0].wire.front().is_none_or(|frame| frame[0] != DATA) {
            assert!(pair.step());
        }
        pair.sides(from_owner)[0].wire[0][100] ^= 1;
        pair.finish();
        assert_eq!(pair.requester.outcome(id), Some(Outcome::Failed(ErrorKind::Corrupted, true)));
    }
}

#[test]
fn data_is_placed_whatever_its_memory() {
    for local in [Kind::Heap, Kind::Device, Kind::Segments] {
        let (mut pair, case, mut placed) = (Pair::new(None), Case { local, ..PULL }, 0);
        let begun = pair.begin(case);
        pair.until(|pair| !pair.owner.wire.is_empty());
        while pair.owner.send() {}
        let side = &mut pair.requester;
        for frame in pair.owner.wire.drain(..) {
            let mut data = &frame[..];
            let head = take(&mut data).unwrap();
            if let Some(place) = side.transfers.place(head, data.len(), &mut side.resources) {
                place.copy_from_slice(data);
                side.transfers.placed(head, data.len(), &mut side.resources).unwrap();
                placed += 1;
            } else {
                side.receive(&frame).unwrap();
            }
        }
        assert!(pair.result(case, begun) == pattern(LEN));
        assert_eq!(placed, 3, "{local:?}");
    }
}

#[test]
fn device_that_fails_on_either_side_fails_the_transfer() {
    let broken = || Device::new(Disk(Vec::new().into()));
    let sides = [
        (Direction::Pull, for_writing(broken()), Kind::Heap.source(LEN), Permission::Read),
        (Direction::Pull, Kind::Heap.target(LEN), for_reading(broken()).0, Permission::Read),
        (Direction::Push, for_reading(broken()).0, Kind::Heap.target(LEN), Permission::Write),
        (Direction::Push, Kind::Heap.source(LEN), for_writing(broken()), Permission::Write),
    ];
    for (direction, local, remote, permission) in sides {
        let mut pair = Pair::new(None);
        let (_, handle) = pair.owner.expose(remote, permission);
        let id = pair.requester.copy(direction, &handle, local, &Selection::default());
        pair.finish();
        assert!(matches!(pair.requester.outcome(id), Some(Outcome::Failed(ErrorKind::Io, _))));
    }
}

#[test]
fn atomics_apply_in_order_and_yield_what_was_there() {
    let steps = [
        (AtomicOp::Swap, [12, 0], 0),
        (AtomicOp::Add, [3, 0], 12),
        (AtomicOp::And, [6, 0], 15),
        (AtomicOp::Or, [8, 0], 6),
        (AtomicOp::Xor, [3, 0], 14),
        (AtomicOp::CompareSwap, [1, 2], 13),
        (AtomicOp::CompareSwap, [1, 13], 13),
        (AtomicOp::Load, [0, 0], 1),
    ];
    let narrow = Words::Narrow(Arc::new([0, 0].map(AtomicU32::new)));
    for (words, width) in [(narrow, 4), (Words::Wide(Arc::new([0, 0].map(AtomicU64::new))), 8)] {
        let mut pair = Pair::new(None);
        let (_, handle) = pair.owner.expose(Memory::words(words), Permission::Atomic);
        let mut add = |op, width, offset, operands| {
            pair.requester.add(Access::atomic(&handle, op, width, offset, operands), None)
        };
        let ids = steps.map(|(op, operands, _)| add(op, width, width.into(), operands));
        let strays = [(width, 1), (width, 16), (width, u64::MAX), (12 - width, 0), (0, 0)]
            .map(|(width, offset)| add(AtomicOp::Add, width, offset, [1, 0]));
        pair.finish();
        let outcome = |id| pair.requester.outcome(id).unwrap();
        assert_eq!(ids.map(outcome), steps.map(|step| Outcome::Value(step.2)));
        assert_eq!(
            strays.map(outcome),
            [const { Outcome::Failed(ErrorKind::OutOfRange, false) }; 5]
        );
    }
}

#[test]
fn stale_repeated_and_unknown_completions_are_counted_and_dropped() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    pair.begin(ONE);
    pair.until(|pair| !pair.requester.resources.in_flight.is_empty());
    let old = pair.requester.resources.in_flight.ids()[0];
    pair.run();
    assert!(pair.requester.resources.completed(old).is_none());

    // This one has the same slot.
    let begun = pair.begin(ONE);
    pair.until(|pair| !pair.requester.resources.in_flight.is_empty());
    for stale in [old, OpId::private(1)] {
        assert!(pair.requester.resources.completed(stale).is_none());
    }
    assert!(pair.result(ONE, begun) == pattern(ONE.len));
    assert_eq!(pair.requester.resources.traffic().stale_completions, 3);
}
