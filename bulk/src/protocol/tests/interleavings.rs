//! Many transfers in both directions, whose steps and mishaps come in an order drawn from a seed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use petasos_na::ErrorKind;
use petasos_na::provider::{Direction, Fence};

use super::pair::{Case, FENCES, LEN, Node, Outcome, Pair, pattern};
use crate::Access;
use crate::memory::{AtomicOp, Memory, Words};
use crate::protocol::{self, Permission};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        (!choices.is_empty()).then(|| choices[self.below(choices.len())])
    }
}

/// Names the seed if the test fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("with seed {}", self.0);
        }
    }
}

fn begin(
    case: Case,
    sides: [&mut Node; 2],
    random: &mut Random,
) -> (crate::OperationId, protocol::RegionId) {
    let step = random.pick(&[0, 0, 500, 3000]).unwrap();
    let cuts = (0..LEN as u64).step_by(step.max(1));
    let ranges = cuts.map(|at| (at..(at + step as u64).min(LEN as u64), at));
    case.begin(sides, (step > 0).then(|| ranges.collect()))
}

#[test]
fn each_operation_ends_once_and_no_pin_is_left() {
    let (mut moved, mut failed) = (0, 0);
    for seed in (0..400).map(Seed) {
        let (mut random, fence) = (Random(seed.0), FENCES[seed.0 as usize % 4]);
        let (mut pair, cases, loses_link) = (Pair::new(fence), Case::all(fence), seed.0 % 3 == 0);
        pair.requester.resources.window = 2 * LEN as u64;
        let (mut transfers, mut reclaims) = (Vec::new(), std::collections::BTreeMap::new());
        for _ in 0..300 {
            let swapped = random.below(2) == 0;
            let [side, other] = pair.sides(swapped);
            match random.below(40) {
                0..=2 if !side.closed => {
                    let case = random.pick(&cases).unwrap();
                    transfers.push((swapped, case, begin(case, [side, other], &mut random)));
                }
                3 if !side.closed => {
                    let words = Memory::words(Words::Wide(Arc::new([AtomicU64::new(5)])));
                    let (_, handle) = other.expose(words, Permission::Atomic);
                    side.add(Access::atomic(&handle, AtomicOp::Add, 8, 0, [1, 0]), None);
                }
                4 => {
                    let ours = random.pick(&transfers).filter(|it| it.0 == swapped);
                    ours.into_iter().for_each(|(.., (id, _))| _ = side.abort(id));
                }
                5 => {
                    let regions: Vec<_> = side.exposed.keys().copied().collect();
                    reclaims
                        .extend(random.pick(&regions).map(|it| ((swapped, it), side.reclaim(it))));
                }
                6 => {
                    let faults =
                        [None, None, Some(ErrorKind::Unsupported), Some(ErrorKind::Fabric)];
                    side.nic.fails = random.pick(&faults).unwrap();
                    side.nic.refuses_to_register = random.below(4) == 0;
                }
                7 if loses_link && random.below(6) == 0 => side.close(),
                8..=11 => _ = side.complete(),
                12..=14 => _ = side.stage(),
                15 => _ = side.settle(),
                16..=25 => _ = side.send(),
                _ => _ = pair.deliver(swapped),
            }
        }
        if pair.requester.closed || pair.owner.closed {
            pair.sides(false).into_iter().for_each(Node::close);
        }
        pair.run();
        for (swapped, _, (_, region)) in &transfers {
            let [_, owner] = pair.sides(*swapped);
            reclaims.entry((!swapped, *region)).or_insert_with(|| owner.reclaim(*region));
        }
        pair.finish();
        for (swapped, case, (id, region)) in transfers {
            let [requester, owner] = pair.sides(swapped);
            let Some(Outcome::Bytes(ours)) = requester.outcome(id) else {
                failed += 1;
                continue;
            };
            moved += 1;
            assert!(ours == pattern(LEN), "{case:?}");
            if case.direction == Direction::Push {
                assert!(owner.outcome(reclaims[&(!swapped, region)]) == Some(Outcome::Bytes(ours)));
            }
        }
    }
    assert!(moved > 1000 && failed > 1000, "{moved} moved and {failed} failed");
}

#[test]
fn any_frames_at_any_step_leave_nothing_once_the_link_has_ended() {
    let mut accepted = 0;
    for seed in (0..2000).map(Seed) {
        let (mut random, mut pair) = (Random(seed.0), Pair::new(Some(Fence::Revoke)));
        let cases = Case::all(Some(Fence::Revoke));
        let case = random.pick(&cases).unwrap();
        begin(case, pair.sides(false), &mut random);
        pair.steps(random.below(16));
        // The other side is gone, so that only this one's answers to the frames are judged.
        let [side, other] = pair.sides(random.below(2) == 0);
        other.close();
        for _ in 0..20 {
            let kind = protocol::KINDS.start() + random.below(protocol::KINDS.len()) as u8;
            let mut frame = vec![kind, random.below(3) as u8, random.below(2) as u8];
            frame.resize(8 + random.pick(&[0, 8, 24, 60]).unwrap(), 0);
            accepted += usize::from(side.receive(&frame).is_ok());
            let _ = match random.below(4) {
                0 => side.complete(),
                1 => side.stage(),
                _ => side.send(),
            };
        }
        side.close();
        assert_eq!(pair.finish(), 0);
    }
    assert!(accepted > 2000);
}
