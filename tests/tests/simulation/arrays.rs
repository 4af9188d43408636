//! Shapes, scopes, foreign and read-write memory: which way they move, and how they bear faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use petasos::{
    Array, Engine, ErrorKind, Foreign, RemoteRead, RemoteReadWrite, Rpc, Shape, Sim, SimFabric,
    SimFaults,
};
use petasos_tests::data::{Random, View};

use crate::service::{MILLISECOND, SECOND};

const INVERT: Rpc<RemoteReadWrite, ()> = Rpc::new("arrays.invert");
const READ: Rpc<RemoteRead, ()> = Rpc::new("arrays.read");

fn start(sim: &Sim) -> (Engine, Engine) {
    let server = sim.engine().listen("sim://").build().unwrap();
    let invert = async |call: petasos::Call, both: RemoteReadWrite| {
        let mut bytes = call.pull(&both.reader(), vec![0; both.len() as usize]).await?;
        bytes.iter_mut().for_each(|byte| *byte = !*byte);
        call.push(bytes, &both.writer()).await.map(drop)
    };
    server.register(INVERT, invert).unwrap();
    let read = async |call: petasos::Call, from: RemoteRead| {
        call.pull(&from, vec![0; from.len() as usize]).await.map(drop)
    };
    server.register(READ, read).unwrap();
    (server, sim.engine().build().unwrap())
}

/// Up to three axes that do not overlap, in any order and direction.
fn any_view(random: &mut Random) -> View {
    let (mut axes, mut start, mut reach) = (Vec::new(), random.below(9) as usize, 1);
    for most in [[3, 20, 600][random.below(3) as usize], 12, 4] {
        let (count, gap) = (1 + random.below(most) as usize, random.below(4) as usize / 2);
        let (stride, backwards) = (reach + gap, random.below(4) == 0);
        reach += stride * (count - 1);
        start += if backwards { stride * (count - 1) } else { 0 };
        axes.insert(0, (count, if backwards { -(stride as isize) } else { stride as isize }));
    }
    axes.rotate_left(random.below(6).saturating_sub(3) as usize);
    View::new(start, &axes)
}

#[test]
fn faults_never_reach_outside_a_shape_nor_past_the_end_of_its_scope() {
    use SimFabric::*;
    let (mut successes, mut failures) = (0, 0);
    for seed in 0..60 {
        let fabric = [ReadWrite, ReadOnly, FencedByClose, Unfenced, Messages][seed as usize % 5];
        let (sim, mut random) = (Sim::with_fabric(seed, fabric), Random::new(seed));
        let ((server, client), mut faults) = (start(&sim), SimFaults::default());
        (faults.delay, faults.lateness) = (MILLISECOND, 20 * MILLISECOND);
        (faults.broken_links, faults.error_completions) = (0.005, 0.02);
        (faults.late_completions, faults.failed_registrations) = (0.1, 0.1);
        sim.set_faults(faults);
        let peer = client.peer(server.addr()).unwrap();
        for _ in 0..4 {
            let view = any_view(&mut random);
            let indices = view.indices();
            let before = Vec::from_iter(0..*indices.iter().max().unwrap() as u32 + 9);
            let (mut values, forgets) = (before.clone(), random.below(4) == 0);
            let result = client.scope(|scope| {
                let both = scope.expose_read_write(Array::shaped(&mut values, view.shape()))?;
                let call = peer.call(INVERT, &both).timeout(SECOND).start();
                if !forgets {
                    return Ok(call.wait().is_ok());
                }
                std::mem::forget(call);
                sim.sleep(Duration::from_micros(random.below(4000))).map(|()| false)
            });
            let (succeeded, mut ended) = (result.unwrap(), values.clone());
            sim.sleep(2 * SECOND).unwrap();
            assert!(values == ended, "seed {seed}: a late push landed");
            for index in indices {
                assert!(!succeeded || ended[index] == !before[index], "seed {seed}: {view:?}");
                ended[index] = before[index];
            }
            assert!(ended == before, "seed {seed}: {view:?} was overstepped");
            *(if succeeded { &mut successes } else { &mut failures }) += 1;
        }
        assert_eq!(sim.audit().violation, None, "seed {seed}");
    }
    assert!(successes > 50 && failures > 20, "{successes} and {failures}");
}

#[test]
fn long_runs_move_one_sidedly_beyond_their_grants_and_short_ones_are_packed() {
    for (run, direct) in [(4096, true), (2048, false), (512, false)] {
        let sim = Sim::new(1);
        let (server, client) = start(&sim);
        let shape = Shape::block([200, 5000], [0..200, 0..run]).unwrap();
        let from = client.expose_read(Array::shaped(vec![1u8; 200 * 5000], shape)).unwrap();
        client.peer(server.addr()).unwrap().call(READ, &from.handle()).wait().unwrap();
        let moved = server.stats().counters.bytes_direct;
        assert_eq!(moved, if direct { 200 * run as u64 } else { 0 });
        assert_eq!(client.stats().counters.registrations, if direct { 200 } else { 0 });
    }
}

#[test]
fn read_write_handle_brings_a_grant_for_each_direction() {
    let sim = Sim::new(1);
    let (server, client) = start(&sim);
    let (peer, shape) =
        (client.peer(server.addr()).unwrap(), Shape::strided(0, [(4, 5000), (4096, 1)]));
    let both = client.expose_read_write(Array::shaped(vec![0u8; 20_000], shape)).unwrap();
    peer.call(INVERT, &both.handle()).wait().unwrap();
    let before = sim.audit().dialers_frames;
    peer.call(INVERT, &both.handle()).wait().unwrap();
    assert_eq!(sim.audit().dialers_frames - before, 1, "the owner was asked");
    assert_eq!(server.stats().counters.bytes_direct, 4 * 4 * 4096);
}

#[test]
fn foreign_memory_that_a_lost_peer_may_still_read_is_never_released() {
    static BYTES: [u8; 16_384] = [1; 16_384];
    let (sim, released) =
        (Sim::with_fabric(1, SimFabric::Unfenced), Arc::new(AtomicBool::new(false)));
    let ((server, client), flag) = (start(&sim), released.clone());
    let (shape, release) =
        (Shape::strided(0, [(BYTES.len(), 1)]), move || flag.store(true, SeqCst));
    // SAFETY: the bytes are static, and are only read.
    let memory = unsafe { Foreign::new(BYTES.as_ptr().cast_mut(), &shape, release) };
    let from = client.expose_read(memory).unwrap();
    let call = client.peer(server.addr()).unwrap().call(READ, &from.handle()).start();
    while sim.audit().loans == 0 {
        assert!(sim.elapsed() < 10 * MILLISECOND, "it was never lent");
        sim.sleep(Duration::from_micros(1)).unwrap();
    }
    sim.partition(&client, &server).unwrap();
    assert_eq!(from.reclaim().timeout(SECOND).wait().unwrap_err().kind(), ErrorKind::Quarantined);
    drop((call, client, server));
    assert!(!released.load(SeqCst));
}
