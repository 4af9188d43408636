//! Typed, strided, borrowed, foreign and read-write memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytemuck::{Pod, Zeroable};
use petasos::{Array, ErrorKind, Foreign, RemoteRead, RemoteReadWrite, RemoteWrite, Rpc, Shape};

use super::refusal;
use crate::data::View;
use crate::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 3],
    id: u32,
}

/// Pulls numbers from one handle, and pushes them into the other.
const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("arrays.copy");

fn serve_copy(engine: &petasos::EngineHandle) {
    let copy = async |call: petasos::Call, (from, into): (RemoteRead, RemoteWrite)| {
        let values = call.pull(&from, Array::new(vec![0u32; from.len() as usize / 4])).await?;
        call.push(values, &into).await.map(drop)
    };
    engine.register(COPY, copy).unwrap();
}

pub fn records_move_in_place_and_shared_ones_stay_readable(rig: &Rig) {
    let pair = rig.pair();
    serve_copy(&pair.server);
    for count in [0, 1, 20_000] {
        let particle = |id| Particle { position: [id as f32, 0.5, -1.0], id };
        let (shared, blank): (Arc<[_]>, _) =
            ((0..count).map(particle).collect(), vec![Particle::zeroed(); count as usize]);
        let (place, from) = (blank.as_ptr(), pair.client.expose_read(Array::new(shared.clone())));
        let (from, into) = (from.unwrap(), pair.client.expose_write(Array::new(blank)).unwrap());
        pair.peer.call(COPY, &(from.handle(), into.handle())).wait().unwrap();
        let copy = into.reclaim().wait().unwrap().into_inner();
        assert!(copy.as_ptr() == place && copy[..] == shared[..] && copy[..] == from[..]);
    }
    pair.assert_idle();
}

pub fn shapes_on_either_side_agree_with_their_indices(rig: &Rig) {
    let pair = rig.pair();
    serve_copy(&pair.server);
    // Each has 72,000 elements, in runs from one element to 96,000 bytes.
    let views = [
        View::new(1, &[(72_000, 2)]),
        View::new(150_000, &[(12_000, -7), (6, 1)]),
        View::new(5, &[(40, 1), (30, 40), (60, 1201)]),
        View::new(0, &[(72, 1003), (1000, 1)]),
        View::new(3, &[(3, 24_001), (24_000, 1)]),
    ];
    let source: Arc<Vec<u32>> = Arc::new((1..=View::ROOM as u32).collect());
    for (round, (one, other)) in views.iter().zip(views.iter().cycle().skip(1)).enumerate() {
        let (from, expected) = (Array::shaped(source.clone(), one.shape()), one.copied_to(other));
        let blank = || Array::shaped(vec![0u32; View::ROOM], other.shape());
        let (checksum, theirs) = (round == 3, pair.server.expose_read(from.clone()).unwrap());
        let pulled = pair.peer.pull(&theirs.handle(), blank()).checksum(checksum).wait().unwrap();
        assert!(*pulled == expected, "pull {round}");

        let theirs = pair.server.expose_write(blank()).unwrap();
        pair.peer.push(from.clone(), &theirs.handle()).checksum(checksum).wait().unwrap();
        assert!(*theirs.reclaim().wait().unwrap() == expected, "push {round}");

        let (from, into) = (pair.client.expose_read(from), pair.client.expose_write(blank()));
        let (from, into) = (from.unwrap(), into.unwrap());
        pair.peer.call(COPY, &(from.handle(), into.handle())).wait().unwrap();
        assert!(*into.reclaim().wait().unwrap() == expected, "call {round}");
    }
    pair.assert_idle();
}

pub fn parts_of_a_shape_and_a_shape_of_a_plain_handle_are_exact(rig: &Rig) {
    let (pair, values) = (rig.pair(), (0..24).collect::<Vec<u8>>());
    let block = Shape::block([2, 3, 4], [0..2, 1..3, 1..4]).unwrap();
    let shaped = pair.server.expose_read(Array::shaped(values.clone(), block.clone())).unwrap();
    let part = pair.peer.pull(&shaped.handle().slice(2..8).unwrap(), [0; 6]).wait();
    assert_eq!(part, Ok([7, 9, 10, 11, 17, 18]));

    let plain = pair.server.expose_read(values).unwrap();
    let pull = pair.peer.pull(&plain.handle(), [0; 12]).ranges(block.ranges::<u8>().unwrap());
    assert_eq!(pull.wait(), Ok([5, 6, 7, 9, 10, 11, 17, 18, 19, 21, 22, 23]));
}

pub fn wrong_shapes_and_sizes_are_errors_that_name_both(rig: &Rig) {
    use ErrorKind::{InvalidInput, OutOfRange};
    let (pair, zeros) = (rig.pair(), || vec![0.0f64; 12]);
    let source = pair.server.expose_read(vec![0; 20]).unwrap();
    let pull = |into| pair.peer.pull(&source.handle(), into);
    let shaped = |start, axis| Array::shaped(zeros(), Shape::strided(start, [axis]));
    let words = "20 bytes at offset 0 are not whole elements of 8 bytes";
    refusal(pull(Array::new(zeros())).wait(), InvalidInput, words);
    let split = pull(Array::new(zeros())).at(4).ranges([(0..8, 0)]);
    refusal(split.wait(), InvalidInput, "8 bytes at offset 4");
    let words = "the handle has 20 bytes, but the shape [3] with strides [2] from 0 has 24";
    refusal(pull(shaped(0, (3, 2))).wait(), InvalidInput, words);
    let words = "[7] with strides [2] from 0 does not fit a buffer of 12 elements";
    refusal(pull(shaped(0, (7, 2))).wait(), OutOfRange, words);
    refusal(pair.client.expose_read(shaped(1, (3, -1))), OutOfRange, "buffer of 12");
    refusal(pair.client.expose_read(shaped(0, (3, isize::MAX))), OutOfRange, "larger than");

    let words = "[0..3, 2..5] is not a block of an array of [3, 4]";
    refusal(Shape::block([3, 4], [0..3, 2..5]), OutOfRange, words);
    let other = Array::shaped(zeros(), Shape::block([2, 5], [0..1, 0..2]).unwrap());
    refusal(pair.client.expose_read(other), OutOfRange, "[2, 5] does not fit a buffer of 12");

    for axes in [[(3, 0), (2, 1)], [(3, 2), (3, 1)]] {
        let repeating = || Array::shaped(zeros(), Shape::strided(0, axes));
        refusal(pair.client.expose_write(repeating()), InvalidInput, "may overlap itself");
        refusal(pull(repeating()).wait(), InvalidInput, "may overlap itself");
        drop(pair.client.expose_read(repeating()).unwrap());
    }
    drop(source);
    pair.assert_idle();
}

pub fn shape_is_filled_in_parts_from_offset_zero_on(rig: &Rig) {
    let pair = rig.pair();
    let source = pair.server.expose_read(Array::new([1u32, 2])).unwrap();
    let mut evens = Array::shaped([0u32; 8], Shape::strided(0, [(4, 2)]));
    for offset in [0, 8] {
        evens = pair.peer.pull(&source.handle(), evens).at(offset).wait().unwrap();
    }
    assert_eq!(*evens, [1, 0, 2, 0, 1, 0, 2, 0]);
}

pub fn ranges_move_whole_elements_however_they_cut_them(rig: &Rig) {
    let (pair, pairs) = (rig.pair(), || Array::new([[1u8, 2], [3, 4]]));
    let both = pair.server.expose_read_write([5, 6, 7, 8]).unwrap();
    let pull = || pair.peer.pull(&both.handle().reader(), pairs());
    let push = || pair.peer.push(pairs(), &both.handle().writer());
    for halves in [vec![(0..1, 0), (1..2, 2)], vec![(0..2, 1)], vec![(0..1, 0), (1..2, 3)]] {
        for transfer in [pull(), push()] {
            let split = transfer.ranges(halves.clone()).wait();
            refusal(split, ErrorKind::InvalidInput, "are not whole elements of 2 bytes");
        }
    }
    let by_field = || [(0..1, 0), (1..2, 2), (2..3, 1), (3..4, 3)];
    assert_eq!(*pull().ranges(by_field()).wait().unwrap(), [[5, 7], [6, 8]]);
    assert_eq!(*pull().at(1).ranges([(0..2, 1)]).wait().unwrap(), [[1, 2], [5, 6]]);
    push().ranges(by_field()).wait().unwrap();
    assert_eq!(both.reclaim().wait(), Ok([1, 3, 2, 4]));
}

pub fn shape_with_more_runs_than_memory_could_list_is_refused_at_once(rig: &Rig) {
    let pair = rig.pair();
    let source = pair.server.expose_read([0; 8]).unwrap();
    let runs = Shape::strided(0, [(1 << 60, 2)]).ranges::<u8>().unwrap();
    let runs = runs.inspect(|run| assert!(run.1 < 1000, "this would take all of the memory"));
    let refused = pair.peer.pull(&source.handle(), [0; 8]).ranges(runs).wait();
    refusal(refused, ErrorKind::Exhausted, "memory");
}

pub fn scope_lends_several_pieces_and_outlasts_forgetting_and_a_panic(rig: &Rig) {
    let pair = rig.pair();
    serve_copy(&pair.server);
    let (source, mut sink) = ((0..60_000).collect::<Vec<u32>>(), vec![0u32; 60_000]);
    let (low, high) = sink.split_at_mut(20_000);
    let evens = || Shape::strided(0, [(20_000, 2)]);
    let sum = pair.client.scope(|scope| {
        let first = (scope.expose_read(Array::shaped(&source, evens()))?, scope.expose_write(low)?);
        let second = (
            scope.expose_read(&source[40_000..])?,
            scope.expose_write(Array::shaped(high, evens()))?,
        );
        let calls = [first, second].map(|it| pair.peer.call(COPY, &it).start());
        let sum: u32 = source.iter().sum();
        calls.into_iter().try_for_each(|call| call.wait())?;
        Ok(sum)
    });
    assert_eq!(sum, Ok(30_000 * 59_999));
    assert!(sink[..20_000].iter().eq(source[..40_000].iter().step_by(2)));
    assert!(sink[20_000..].chunks(2).eq(&(40_000..60_000).map(|it| [it, 0]).collect::<Vec<_>>()));

    for panics in [false, true] {
        let mut escaped = None;
        let ended = catch_unwind(AssertUnwindSafe(|| {
            pair.client.scope(|scope| {
                let both = (scope.expose_read(&source)?, scope.expose_write(&mut sink)?);
                let call = pair.peer.call(COPY, &both).start();
                escaped = Some((both, call));
                Ok(assert!(!panics, "on purpose"))
            })
        }));
        assert_eq!((ended.is_err(), pair.client.stats().counters.regions), (panics, 0));
        // As far as the scope could tell, this call was forgotten.
        let (both, call) = escaped.unwrap();
        sink.fill(7);
        drop(call.wait());
        let late = pair.peer.call(COPY, &both).wait().map_err(Into::into);
        refusal(late, ErrorKind::Revoked, "reclaimed");
        assert!(sink.iter().all(|it| *it == 7));
    }
    pair.assert_idle();
}

pub fn foreign_memory_is_released_once_however_its_use_ends(rig: &Rig) {
    let (pair, released) = (rig.pair(), Arc::new(AtomicUsize::new(0)));
    serve_copy(&pair.server);
    let mut theirs: Vec<u32> = (0..20_000).collect();
    let base = theirs.as_mut_ptr();
    let foreign = |first: usize, stride| {
        let (shape, released) = (Shape::strided(0, [(10_000, stride), (4, 1)]), released.clone());
        let release = move || _ = released.fetch_add(1, SeqCst);
        // SAFETY: each is every other element of `theirs`, which nothing else uses until its release.
        unsafe { Foreign::new(base.wrapping_add(first).cast(), &shape, release) }
    };
    let odd_backwards = pair.client.expose_read(foreign(19_999, -8)).unwrap();
    let even = pair.client.expose_write(foreign(0, 8)).unwrap();
    pair.peer.call(COPY, &(odd_backwards.handle(), even.handle())).wait().unwrap();
    let (stale, even) = (odd_backwards.handle(), even.reclaim().wait().unwrap());
    assert_eq!(released.load(SeqCst), 0);
    drop(odd_backwards);
    pair.until(|| released.load(SeqCst) == 1);
    let failed = pair.client.local_peer().unwrap().pull(&stale, even).wait();
    refusal(failed, ErrorKind::Revoked, "reclaimed");
    pair.until(|| released.load(SeqCst) == 2);
    assert!(theirs.chunks(2).all(|pair| pair[0] == 20_000 - pair[1]));
    pair.assert_idle();
}

pub fn read_write_handle_is_read_modified_and_written_in_one_call(rig: &Rig) {
    const DOUBLE: Rpc<RemoteReadWrite, ()> = Rpc::new("arrays.double");
    let pair = rig.pair();
    let double = async |call: petasos::Call, both: RemoteReadWrite| {
        // The second pull must see the first push, and no copy that came with the call.
        for _ in 0..2 {
            let blank = Array::new(vec![0u32; both.len() as usize / 4]);
            let mut values = call.pull(&both.reader(), blank).await?.into_inner();
            values.iter_mut().for_each(|it| *it *= 2);
            call.push(Array::new(values), &both.writer()).await?;
        }
        Ok(())
    };
    pair.server.register(DOUBLE, double).unwrap();
    for count in [3, 50_000] {
        let both = pair.client.expose_read_write(Array::new(Vec::from_iter(0..count))).unwrap();
        pair.peer.call(DOUBLE, &both.handle()).wait().unwrap();
        let mut values: Vec<u32> = both.reclaim().wait().unwrap().into_inner();
        let again = pair.client.scope(|scope| {
            Ok(pair.peer.call(DOUBLE, &scope.expose_read_write(&mut values)?).wait()?)
        });
        assert!(again.is_ok() && values.into_iter().eq((0..count).map(|it| 16 * it)));
    }
    pair.assert_idle();
}
