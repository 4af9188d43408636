//! Pulls and pushes.

use petasos::{ErrorKind, Method, RemoteRead, RemoteWrite, Rpc, Segments};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::refusal;
use crate::data::{assert_same, pattern};
use crate::rig::Rig;

/// Pulls the first handle, and pushes what it got into the second.
const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("test.copy");

pub fn server_pulls_and_pushes_heap_and_pool_memory(rig: &Rig) {
    const LARGEST: usize = (1 << 20) + 1;
    let pair = rig.pair();
    let (theirs, ours) =
        (pair.server.pool(1, LARGEST).unwrap(), pair.client.pool(2, LARGEST).unwrap());
    pair.server
        .register(COPY, async move |call, (from, into)| {
            let mut buffer = theirs.get().await?;
            buffer.set_len(from.len() as usize);
            call.push(call.pull(&from, buffer).await?, &into).await.map(drop)
        })
        .unwrap();
    let mut moved = 0;
    for size in [0, 1, 4097, 16_384, 70_001, LARGEST] {
        let data = pattern(size as u64, size);
        let from = pair.client.expose_read(data.clone()).unwrap();
        let into = pair.client.expose_write(vec![0; size]).unwrap();
        pair.peer.call(COPY, &(from.handle(), into.handle())).wait().unwrap();
        assert_same(&into.reclaim().wait().unwrap(), &from, ("heap", size));

        let [mut from, mut into] = [(); 2].map(|()| ours.get().wait().unwrap());
        [&mut from, &mut into].into_iter().for_each(|buffer| buffer.set_len(size));
        from.copy_from_slice(&data);
        into.fill(0);
        let (from, into) =
            (pair.client.expose_read(from).unwrap(), pair.client.expose_write(into).unwrap());
        pair.peer.call(COPY, &(from.handle(), into.handle())).wait().unwrap();
        assert_same(&into.reclaim().wait().unwrap(), &data, ("pool", size));
        moved += 2 * size as u64;
    }
    pair.assert_idle();
    assert_eq!(
        (pair.server.stats().counters.bytes_sent, pair.client.stats().counters.bytes_received),
        (moved, moved)
    );
}

pub fn transfer_of_many_pieces_is_exact_with_a_checksum(rig: &Rig) {
    let (pair, data) = (rig.pair(), pattern(1, (9 << 20) + 5));
    let from = pair.server.expose_read(data.clone()).unwrap();
    let into = pair.server.expose_write(vec![0; data.len()]).unwrap();
    let pulled = pair.peer.pull(&from.handle(), vec![0; data.len()]).checksum(true).wait().unwrap();
    pair.peer.push(pulled, &into.handle()).checksum(true).wait().unwrap();
    assert_same(&into.reclaim().wait().unwrap(), &data, "both ways");
}

pub fn segments_slices_and_ranges_agree_with_a_byte_array(rig: &Rig) {
    let pair = rig.pair();
    let lengths = || vec(prop_oneof![Just(0), 1..100usize, 10_000..90_000usize], 0..6);
    let cases =
        (lengths(), lengths(), any::<[u32; 2]>(), vec(any::<[u32; 3]>(), 0..5), any::<bool>());
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let segments = |seed, lengths: &[usize]| {
        Segments::new(
            lengths.iter().enumerate().map(|(index, len)| pattern(seed + index as u64, *len)),
        )
    };
    let run = TestRunner::new(config).run(&cases, |(remote, local, slice, picks, checksum)| {
        let (remote, local) = (segments(10, &remote), segments(20, &local));
        let (remote_model, local_model) = (remote.as_slice().concat(), local.as_slice().concat());
        let within = |pick: u32, limit: usize| pick as usize % (limit + 1);
        let start = within(slice[0], remote_model.len());
        let len = within(slice[1], remote_model.len() - start);
        // Each range keeps to its own share of both sides, so that their order does not matter.
        let (remote_share, local_share) =
            (len / picks.len().max(1), local_model.len() / picks.len().max(1));
        let parts = picks.iter().enumerate().map(|(index, [size, there, here])| {
            let size = within(*size, remote_share.min(local_share));
            let here = (picks.len() - 1 - index) * local_share + within(*here, local_share - size);
            (index * remote_share + within(*there, remote_share - size), here, size)
        });
        let (mut pulled, mut pushed) = (local_model.clone(), remote_model.clone());
        for (there, here, size) in parts.clone() {
            pulled[here..][..size].copy_from_slice(&remote_model[start + there..][..size]);
            pushed[start + there..][..size].copy_from_slice(&local_model[here..][..size]);
        }
        let ranges =
            parts.map(|(there, here, size)| (there as u64..(there + size) as u64, here as u64));
        let window = start as u64..(start + len) as u64;

        let from = pair.server.expose_read(remote.clone()).unwrap();
        let pull = pair.peer.pull(&from.handle().slice(window.clone()).unwrap(), local.clone());
        let got = pull.ranges(ranges.clone()).checksum(checksum).wait().unwrap();
        assert_same(&got.as_slice().concat(), &pulled, "pull");

        let into = pair.server.expose_write(remote).unwrap();
        let push = pair.peer.push(local, &into.handle().slice(window).unwrap());
        push.ranges(ranges).checksum(checksum).wait().unwrap();
        assert_same(&into.reclaim().wait().unwrap().as_slice().concat(), &pushed, "push");
        Ok(())
    });
    run.unwrap();
    pair.assert_idle();
}

pub fn offsets_are_kept_and_what_does_not_fit_is_refused(rig: &Rig) {
    let pair = rig.pair();
    let from = pair.server.expose_read(*b"abcdefgh").unwrap();
    let part = from.handle().slice(2..7).unwrap().slice(1..=3).unwrap();
    assert_eq!(&pair.peer.pull(&part, *b"......").at(2).wait().unwrap(), b"..def.");
    refusal(pair.peer.pull(&part, [0; 4]).at(2).wait(), ErrorKind::OutOfRange, "do not fit");
    refusal(part.slice(1..4), ErrorKind::OutOfRange, "1..4");
    let into = pair.server.expose_write(*b"....").unwrap();
    refusal(pair.peer.push(*b"12345", &into.handle()).wait(), ErrorKind::OutOfRange, "push failed");
    pair.peer.push(*b"12345", &into.handle().slice(1..).unwrap()).at(3).wait().unwrap();
    assert_eq!(&into.reclaim().wait().unwrap(), b".45.");
}

pub fn forced_method_works_or_fails_before_any_byte_moves(rig: &Rig) {
    let (pair, data) = (rig.pair(), pattern(2, 100_003));
    let from = pair.server.expose_read(data.clone()).unwrap();
    use Method::{DirectGet, DirectPut, Inline, Messages, Owner, Staged};
    for method in [Inline, DirectGet, DirectPut, Owner, Messages, Staged] {
        match pair.peer.pull(&from.handle(), vec![0; data.len()]).method(method).wait() {
            Ok(got) if !matches!(method, Inline | DirectPut | Staged) => {
                assert_same(&got, &data, method)
            }
            result => {
                assert_ne!(method, Messages);
                refusal(result, ErrorKind::Unsupported, "is forced, but");
            }
        }
        let into = pair.server.expose_write(vec![0; data.len()]).unwrap();
        let result = pair.peer.push(data.clone(), &into.handle()).method(method).wait();
        let got = into.reclaim().wait().unwrap();
        if result.is_ok() && !matches!(method, Inline | DirectGet | Staged) {
            assert_same(&got, &data, method);
        } else {
            assert_ne!(method, Messages);
            refusal(result, ErrorKind::Unsupported, "is forced, but");
            assert_same(&got, &vec![0; data.len()], method);
        }
    }
}

pub fn servers_write_disjoint_parts_of_one_buffer(rig: &Rig) {
    const FILL: Rpc<(u64, RemoteWrite), ()> = Rpc::new("test.fill");
    const PART: usize = 100_001;
    let (servers, client) = ([(); 3].map(|()| rig.server(|_| {})), rig.client());
    let whole = client.expose_write(vec![0; 3 * PART]).unwrap();
    let calls = servers.iter().zip(0..).map(|(server, index)| {
        server
            .register(FILL, async |call, (seed, into)| {
                call.push(pattern(seed, PART), &into).await.map(drop)
            })
            .unwrap();
        let part = whole.handle().slice(index * PART as u64..(index + 1) * PART as u64).unwrap();
        client.peer(server.addr()).unwrap().call(FILL, &(index, part)).start()
    });
    calls.collect::<Vec<_>>().into_iter().for_each(|call| call.wait().unwrap());
    assert_same(
        &whole.reclaim().wait().unwrap(),
        &[0, 1, 2].map(|seed| pattern(seed, PART)).concat(),
        "parts",
    );
}

pub fn third_server_pulls_from_the_client_only_if_it_opted_in(rig: &Rig) {
    const FETCH: Rpc<RemoteRead, petasos::Bytes> = Rpc::new("test.fetch");
    for (follow, size) in [(false, 10), (true, 10), (true, 300_000)] {
        let (front, back) =
            (rig.server(|_| {}), rig.server(|config| config.bulk.follow_handles = follow));
        back.register(FETCH, async |call, from| {
            Ok(call.pull(&from, vec![0; from.len() as usize]).await?.into())
        })
        .unwrap();
        let next = front.peer(back.addr()).unwrap();
        front.register(FETCH, async move |_, from| Ok(next.call(FETCH, &from).await?)).unwrap();
        let client = rig.builder().listen_facing(front.addr()).build().unwrap();
        let data = client.expose_read(pattern(3, size)).unwrap();
        let result = client
            .peer(front.addr())
            .unwrap()
            .call(FETCH, &data.handle())
            .wait()
            .map_err(Into::into);
        if follow {
            assert_same(&result.unwrap(), &data, size);
            let received = [&front, &back].map(|server| server.stats().counters.bytes_received);
            assert_eq!(received, [0, size as u64]);
        } else {
            refusal(result, ErrorKind::PermissionDenied, "follow_handles");
        }
    }
}
