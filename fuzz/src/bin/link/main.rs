//! The whole link protocol: two engines call, nest, lend, answer, transfer, cancel and reclaim on a
//! simulated network, while the input edits the frames between them, from the handshake on.
//!
//! Every operation must end by its deadline, no byte outside a handle may change, both engines must
//! let go of everything once the link is gone, and they must then serve a newcomer.
#![no_main]

mod side;

use std::time::Duration;

use petasos::{Bytes, Sim, SimFabric};
use petasos_fuzz::wiretap::Edit;
use petasos_fuzz::{FABRICS, Input, assert_at_rest, overlay};

use self::side::{CALL, Side, TIMEOUT};

const MAX_STEPS: usize = 100;

fn step(side: &mut Side, other: &mut Side, clock: &Side, command: u8, input: &mut Input<'_>) {
    match command % 16 {
        0 => side.call(other, input),
        1 => _ = side.answer(input.short()),
        2 | 3 => side.transfer(other, input),
        4 => side.atomic(other, input.byte()),
        5 => side.cancel(input.byte()),
        6 => side.reclaim(),
        7 | 8 => clock.sleep(Duration::from_micros(1 << (input.byte() % 22))),
        9 if input.byte() == 0xff => side.engine.shutdown(input.pick(&[Duration::ZERO, TIMEOUT])),
        9 | 10 => side.tap.lock().unwrap().extra.push(input.bytes().to_vec()),
        11 | 12 => {
            let mut tap = side.tap.lock().unwrap();
            let logged = tap.log.iter().nth_back(input.byte().into());
            let mut frame = logged.cloned().unwrap_or_default();
            overlay(&mut frame, input.byte().into(), input.bytes());
            tap.extra.push(frame);
        }
        13 => side.nest(input),
        14 => side.lend(other, input),
        _ => {
            let edits = &mut side.tap.lock().unwrap().edits;
            edits.extend((0..input.byte() % 8).map(|_| Edit::Pass));
            edits.push_back(match input.byte() {
                0 => Edit::Drop,
                1 => Edit::Cut(input.byte().into()),
                offset => Edit::Overlay(usize::from(offset) - 2, input.bytes().to_vec()),
            });
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Input(input);
    let (fabric, secret) = (input.pick(&FABRICS), input.pick(&[false, true]));
    let (sim, parcels) = (Sim::with_fabric(1, fabric), input.pick(&[true, false]));
    let [mut a, mut b, newcomer] =
        ["sim://a", "sim://b", "sim://c"].map(|name| Side::new(&sim, name, secret, parcels));
    // Where only one hides a feature, that one uses it against a peer that does not expect it.
    for side in [&a, &b] {
        side.tap.lock().unwrap().hidden_features = input.pick(&[0, 0, 0, 0, 0, 1, 2, 4, 8, 15]);
    }
    for _ in 0..MAX_STEPS {
        let Some(command) = input.0.split_off_first() else { break };
        let (side, other) = if command & 1 == 0 { (&mut a, &mut b) } else { (&mut b, &mut a) };
        step(side, other, &newcomer, command >> 1, &mut input);
    }

    newcomer.sleep(TIMEOUT + TIMEOUT / 8);
    for side in [&mut a, &mut b] {
        side.end_operations();
        *side.tap.lock().unwrap() = Default::default();
    }
    // A peer that lies can keep a fragment open for as long as it keeps its link.
    sim.partition(&a.engine, &b.engine).unwrap();
    newcomer.sleep(3 * TIMEOUT);
    for side in [&mut a, &mut b] {
        while side.answer(0) {
            newcomer.sleep(Duration::from_micros(1));
        }
        side.reclaim();
        let counters = side.engine.stats().counters;
        assert_at_rest(&counters);
        assert!(counters.regions == 0 || fabric == SimFabric::Unfenced, "{counters:?}");
        if side.engine.progress(Duration::ZERO).is_ok() {
            let call = newcomer.peer(side).unwrap().call(CALL, &Bytes::default()).start();
            newcomer.sleep(TIMEOUT / 8);
            assert!(side.answer(1) && call.wait().is_ok());
        }
    }
    // Where a borrower's word is the only proof, a lie makes the owner take memory back too soon.
    let violation = sim.audit().violation;
    assert!(violation.is_none_or(|what| what.contains("without a fence")), "{violation:?}");
});
