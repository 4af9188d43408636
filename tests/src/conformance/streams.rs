//! Streaming through pools.

use std::time::Duration;

use petasos::{ErrorKind, RemoteRead, RemoteWrite, Rpc};

use super::refusal;
use crate::data::{assert_same, pattern};
use crate::rig::Rig;

const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("test.copy");

pub fn many_streams_pass_through_a_small_pool(rig: &Rig) {
    let pair = rig.pair();
    let pool = pair.server.pool(2, 50_000).unwrap();
    let buffers = pool.clone();
    pair.server
        .register(COPY, async move |call, (from, into)| {
            let (mut all, mut chunks) = (Vec::new(), call.pull_chunks(&from, &buffers));
            while let Some(chunk) = chunks.next().await? {
                assert_eq!(chunk.offset(), all.len() as u64);
                all.extend_from_slice(&chunk);
            }
            let mut chunks = call.push_chunks(&into, &buffers).window(2);
            while let Some(chunk) = chunks.next().await? {
                let (start, len) = (chunk.offset() as usize, chunk.len());
                chunk.copy_from_slice(&all[start..][..len]);
            }
            Ok(())
        })
        .unwrap();
    let copies = [0, 1, 50_000, 50_001, 777_777, 777_778].map(|size| {
        let (from, into) = (
            pair.client.expose_read(pattern(size as u64, size)).unwrap(),
            pair.client.expose_write(vec![0; size]).unwrap(),
        );
        (pair.peer.call(COPY, &(from.handle(), into.handle())).start(), from, into)
    });
    for (call, from, into) in copies {
        call.wait().unwrap();
        assert_same(&into.reclaim().wait().unwrap(), &from, from.len());
    }
    pair.until(|| pool.available() == 2);
}

pub fn empty_pool_means_waiting_in_turn(rig: &Rig) {
    let client = rig.client();
    let pool = client.pool(1, 10).unwrap();
    let only = pool.try_get().unwrap();
    refusal(
        pool.get().timeout(Duration::from_millis(1)).wait(),
        ErrorKind::TimedOut,
        "make the pool larger",
    );
    let [first, given_up, second] = [(); 3].map(|()| pool.get().start());
    drop((given_up, only));
    let buffer = first.wait().unwrap();
    assert!(!second.is_finished() && pool.try_get().is_none());
    drop(buffer);
    assert_eq!(second.wait().unwrap().len(), 10);
    assert_eq!(pool.available(), 1);
}

pub fn stream_that_failed_never_seems_to_end_well(rig: &Rig) {
    let pair = rig.pair();
    let (pool, from) =
        (pair.client.pool(1, 4).unwrap(), pair.server.expose_read(*b"12345678").unwrap());
    let mut chunks = pair.peer.pull_chunks(&from.handle(), &pool);
    assert_eq!(&chunks.next().wait().unwrap().unwrap()[..], b"1234");
    drop(from);
    for _ in 0..2 {
        refusal(chunks.next().wait(), ErrorKind::Revoked, "reclaimed");
    }
}
