//! Transfers that are given up, lose their memory or lose their link, at every step.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use petasos_na::ErrorKind;
use petasos_na::provider::{Direction, Fence};

use super::pair::{Case, FENCES, Kind, LEN, Node, Outcome, PULL, Pair, pattern};
use crate::memory::{AtomicOp, Memory, Words, for_reading, scope};
use crate::protocol::{Permission, RegionId, frames};
use crate::{Access, OperationId, Selection};

/// Has `test` go on from each step of each case.
fn at_every_step(mut test: impl FnMut(&mut Pair, Case, OperationId, RegionId)) {
    for fence in FENCES {
        for case in Case::all(fence).into_iter().filter(|case| case.local != Kind::Segments) {
            for steps in 0.. {
                let mut pair = Pair::new(fence);
                let (id, region) = pair.begin(case);
                if !pair.steps(steps) {
                    break;
                }
                test(&mut pair, case, id, region);
            }
        }
    }
}

/// Takes a pull to where its GET is in flight.
fn start_reading(pair: &mut Pair) {
    pair.until(|pair| !pair.requester.resources.in_flight.is_empty());
}

#[test]
fn abort_at_any_step_leaves_nothing_and_the_link_works() {
    at_every_step(|pair, case, id, _| {
        pair.requester.abort(id);
        assert_eq!(pair.finish(), 0);
        pair.transfer(case);
    });
}

#[test]
fn reclaim_at_any_step_gives_the_whole_transfer_or_an_error() {
    let mut failures = 0;
    at_every_step(|pair, case, id, region| {
        let reclaim = pair.owner.reclaim(region);
        assert_eq!(pair.finish(), 0);
        let Some(Outcome::Bytes(theirs)) = pair.owner.outcome(reclaim) else { panic!("{case:?}") };
        match pair.requester.outcome(id).unwrap() {
            Outcome::Bytes(ours) => assert!(ours == pattern(LEN) && theirs == ours, "{case:?}"),
            Outcome::Failed(ErrorKind::Revoked | ErrorKind::Fabric, _) => failures += 1,
            other => panic!("{case:?}: {other:?}"),
        }
    });
    assert!(failures > 0);
}

#[test]
fn abort_that_crosses_a_reclaim_leaves_nothing() {
    at_every_step(|pair, _, id, region| {
        pair.requester.abort(id);
        pair.owner.reclaim(region);
        pair.sides(false).into_iter().for_each(|side| _ = side.send());
        assert_eq!(pair.finish(), 0);
    });
}

#[test]
fn lost_link_at_any_step_strands_only_what_was_lent_with_no_fence() {
    let mut stranded = 0;
    at_every_step(|pair, case, id, _| {
        let lenders = pair.sides(false).map(|side| {
            side.close();
            side.nic.grants() > 0 && side.path.direct.unwrap().fence == Fence::None
        });
        assert_eq!(pair.finish(), lenders.map(u64::from).iter().sum(), "{case:?}");
        stranded += usize::from(lenders.contains(&true));
        match pair.requester.outcome(id).unwrap() {
            Outcome::Bytes(bytes) => assert!(bytes == pattern(LEN)),
            other => assert!(matches!(other, Outcome::Failed(ErrorKind::Disconnected, _))),
        }
    });
    assert!(stranded > 0);
}

#[test]
fn reclaim_waits_for_a_reader_unless_revoking_is_a_fence() {
    for fence in [Fence::Revoke, Fence::Close, Fence::None] {
        let mut pair = Pair::new(Some(fence));
        let (_, region) = pair.begin(PULL);
        start_reading(&mut pair);
        let reclaim = pair.owner.reclaim(region);
        pair.owner.settle();
        let waits = fence != Fence::Revoke;
        assert_eq!(pair.owner.outcome(reclaim).is_none(), waits);
        assert_eq!(pair.owner.resources.traffic().quarantined_bytes, u64::from(waits) * LEN as u64);
        assert_eq!(pair.finish(), 0);
    }
}

#[test]
fn operation_in_flight_keeps_its_memory_past_its_transfer_and_its_link() {
    let mut pair = Pair::new(Some(Fence::Revoke));
    let (id, _) = pair.begin(PULL);
    start_reading(&mut pair);
    assert_eq!(pair.requester.abort(id), Some(true));
    pair.sides(false).into_iter().for_each(Node::close);
    pair.requester.settle();
    assert_eq!(pair.requester.resources.traffic().regions, 1);
    assert_eq!(pair.finish(), 0);
}

#[test]
fn stranded_memory_outlives_the_resources_even_if_it_is_never_reclaimed() {
    for reclaims in [true, false] {
        let (mut pair, bytes) = (Pair::new(Some(Fence::None)), Arc::<[u8]>::from(pattern(LEN)));
        let (region, handle) = pair.owner.expose(for_reading(bytes.clone()).0, Permission::Read);
        pair.requester.copy(
            Direction::Pull,
            &handle,
            Kind::Heap.target(LEN),
            &Selection::default(),
        );
        start_reading(&mut pair);
        pair.owner.close();
        if reclaims {
            let reclaim = pair.owner.reclaim(region);
            pair.owner.settle();
            assert_eq!(pair.owner.outcome(reclaim), Some(Outcome::Stranded));
        }
        drop(pair);
        assert!(Arc::strong_count(&bytes) > 1);
    }
}

#[test]
fn borrowed_memory_is_never_lent_with_no_fence() {
    let bytes = pattern(LEN);
    scope(|loans| {
        let memory = loans.for_reading((&bytes).into());
        let mut pair = Pair::new(Some(Fence::None));
        let (region, handle) = pair.owner.expose(memory, Permission::Read);
        let local = Kind::Heap.target(LEN);
        let id = pair.requester.copy(Direction::Pull, &handle, local, &Selection::default());
        assert!(pair.result(PULL, (id, region)) == pattern(LEN));
        assert_eq!(pair.owner.count(frames::GRANT), 0);
    });
}

#[test]
fn reader_of_borrowed_memory_is_overdue_only_once_that_is_wanted_back() {
    let second = Duration::from_secs(1);
    let tick = |side: &mut Node| side.transfers.tick(second, &side.resources);
    let bytes = pattern(LEN);
    scope(|loans| {
        let memory = loans.for_reading((&bytes).into());
        let mut pair = Pair::new(Some(Fence::Close));
        let (region, handle) = pair.owner.expose(memory, Permission::Read);
        pair.requester.copy(
            Direction::Pull,
            &handle,
            Kind::Heap.target(LEN),
            &Selection::default(),
        );
        start_reading(&mut pair);
        assert_eq!(tick(&mut pair.owner), Duration::ZERO);
        pair.owner.reclaim(region);
        pair.owner.settle();
        assert_eq!([(); 2].map(|()| tick(&mut pair.owner)), [second, 2 * second]);
        pair.owner.close();
        pair.owner.settle();
        assert_eq!(pair.owner.resources.traffic().regions, 0);
    });
}

#[test]
fn atomic_may_have_run_only_once_it_has_been_opened() {
    for opened in [false, true] {
        let (mut pair, words) = (Pair::new(None), Words::Wide(Arc::new([AtomicU64::new(0)])));
        let (_, handle) = pair.owner.expose(Memory::words(words.clone()), Permission::Atomic);
        let add = Access::atomic(&handle, AtomicOp::Add, 8, 0, [1, 0]);
        let [aborted, lost] = [(); 2].map(|()| pair.requester.add(add.clone(), None));
        if opened {
            pair.requester.send();
        }
        assert_eq!(pair.requester.abort(aborted), Some(opened));
        pair.requester.close();
        pair.finish();
        let failed = Outcome::Failed(ErrorKind::Disconnected, opened);
        assert_eq!(pair.requester.outcome(lost), Some(failed));
        assert_eq!(words.values::<u64>().unwrap(), [2 * u64::from(opened)]);
    }
}
