//! What a handle allows, and for how long.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{Bytes, ErrorKind, Method, RemoteRead, RemoteWrite, Rpc};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::refusal;
use crate::data::{assert_same, pattern};
use crate::rig::{Rig, is_idle};

/// The handle that a peer gets by editing the encoding of `handle`.
fn forge<T: DeserializeOwned>(handle: impl Serialize, edit: impl FnOnce(&mut [u8])) -> T {
    let mut bytes: Vec<u8> = serde_json::from_value(serde_json::json!(handle)).unwrap();
    edit(&mut bytes);
    serde_json::from_value(serde_json::json!(bytes)).unwrap()
}

pub fn owner_checks_key_bounds_and_permission(rig: &Rig) {
    const LEN: usize = 100_000;
    let pair = rig.pair();
    let (from, into) = (
        pair.server.expose_read(pattern(1, LEN)).unwrap(),
        pair.server.expose_write(pattern(2, LEN)).unwrap(),
    );
    let pull = |handle: RemoteRead| pair.peer.pull(&handle, vec![0; 2 * LEN]).wait();
    let set = |at: usize, value: u64| {
        move |bytes: &mut [u8]| bytes[at..at + 8].copy_from_slice(&value.to_le_bytes())
    };
    let [key_len, secret, offset, len] = [24, 32, 48, 56];
    let half = from.handle().slice(..LEN as u64 / 2).unwrap();

    refusal(pull(forge(from.handle(), set(secret, 1))), ErrorKind::Revoked, "never exposed");
    refusal(pull(forge(from.handle(), set(len, LEN as u64 + 1))), ErrorKind::OutOfRange, "outside");
    refusal(
        pull(forge(from.handle(), set(offset, u64::MAX - LEN as u64))),
        ErrorKind::OutOfRange,
        "outside",
    );
    refusal(pull(forge(&half, set(offset, 1))), ErrorKind::OutOfRange, "outside");
    refusal(pull(forge(&half, set(key_len, LEN as u64))), ErrorKind::Revoked, "never exposed");
    refusal(
        pull(forge(into.handle(), |bytes| bytes[1] = 1)),
        ErrorKind::PermissionDenied,
        "exposed for write",
    );
    let as_writable: RemoteWrite = forge(from.handle(), |bytes| bytes[1] = 2);
    refusal(
        pair.peer.push(vec![0; LEN], &as_writable).wait(),
        ErrorKind::PermissionDenied,
        "exposed for read",
    );
    assert_same(&pull(from.handle()).unwrap()[..LEN], &pattern(1, LEN), "unchanged");
}

pub fn handle_is_an_error_after_reclaim_even_if_its_slot_is_reused(rig: &Rig) {
    let pair = rig.pair();
    for size in [0, 10, 200_000] {
        let (from, into) = (
            pair.server.expose_read(pattern(1, size)).unwrap(),
            pair.server.expose_write(vec![0; size]).unwrap(),
        );
        let (old_from, old_into) = (from.handle(), into.handle());
        pair.peer
            .push(pair.peer.pull(&old_from, vec![0; size]).wait().unwrap(), &old_into)
            .wait()
            .unwrap();
        let (buffer, _) = (into.reclaim().wait().unwrap(), drop(from));
        let (_from, into) = (
            pair.server.expose_read(pattern(2, size)).unwrap(),
            pair.server.expose_write(buffer).unwrap(),
        );
        refusal(pair.peer.pull(&old_from, vec![0; size]).wait(), ErrorKind::Revoked, "reclaimed");
        refusal(pair.peer.push(vec![9; size], &old_into).wait(), ErrorKind::Revoked, "reclaimed");
        assert_same(&into.reclaim().wait().unwrap(), &pattern(1, size), size);
    }
    pair.assert_idle();
}

pub fn inline_data_serves_only_the_call_that_carried_it(rig: &Rig) {
    const SWAP: Rpc<RemoteRead, Bytes> = Rpc::new("test.swap");
    let (pair, kept) = (rig.pair(), Arc::new(Mutex::new(None)));
    pair.server
        .register(SWAP, async move |call, new| {
            let old = kept.lock().unwrap().replace(new.clone());
            let pull = call.pull(old.as_ref().unwrap_or(&new), vec![0; 3]);
            let pull = if old.is_none() { pull.method(Method::Inline) } else { pull };
            Ok(pull.await?.into())
        })
        .unwrap();
    let small = pair.client.expose_read(*b"small").unwrap();
    let part = small.handle().slice(1..4).unwrap();
    assert_eq!(&pair.peer.call(SWAP, &part).wait().unwrap()[..], b"mal");
    assert_eq!(pair.client.stats().counters.bytes_sent, 0);
    small.reclaim().wait().unwrap();
    refusal(
        pair.peer.call(SWAP, &part).wait().map_err(Into::into),
        ErrorKind::Revoked,
        "reclaimed",
    );
}

pub fn reclaim_in_the_midst_of_transfers_is_final(rig: &Rig) {
    const LEN: usize = 3 << 20;
    let (pair, data) = (rig.pair(), Arc::<[u8]>::from(pattern(1, LEN)));
    for delay in [0, 0, 50, 200, 1000, 3000].map(Duration::from_micros) {
        let (from, into) = (
            pair.server.expose_read(data.to_vec()).unwrap(),
            pair.server.expose_write(vec![0; LEN]).unwrap(),
        );
        let (pull, push) = (
            pair.peer.pull(&from.handle(), vec![0; LEN]).start(),
            pair.peer.push(data.clone(), &into.handle()).start(),
        );
        pair.client.sleep(delay).wait().unwrap();
        // Where the owner fetches a push by a GET that software serves, that needs the pusher.
        let sink = into.reclaim().start();
        pair.until(|| sink.is_finished());
        let mut sink = sink.wait().unwrap();
        sink.fill(0xee);
        // Where a read cannot be stopped, the reclaim waits for the reader.
        let source = from.reclaim().start();
        pair.until(|| source.is_finished());
        let mut source = source.wait().unwrap();
        source.fill(0xdd);
        pull.wait().into_iter().for_each(|got| assert_same(&got, &data, delay));
        let _ = push.wait();
        pair.assert_idle();
        assert_same(&sink, &vec![0xee; LEN], delay);
    }
}

pub fn dropped_transfers_give_their_buffers_back(rig: &Rig) {
    const LEN: usize = 600_000;
    let pair = rig.pair();
    let pool = pair.client.pool(4, LEN).unwrap();
    let (from, into) = (
        pair.server.expose_read(pattern(1, LEN)).unwrap(),
        pair.server.expose_write(vec![0; LEN]).unwrap(),
    );
    let buffer = || pool.get().wait().unwrap();
    for micros in (0..20).map(|step| step * step * 10) {
        let _pull = pair.peer.pull(&from.handle(), buffer()).start();
        let _ =
            pair.peer.push(buffer(), &into.handle()).timeout(Duration::from_micros(micros)).wait();
    }
    pair.until(|| pool.available() == 4 && is_idle(&pair.client));
    assert_same(&pair.peer.pull(&from.handle(), buffer()).wait().unwrap(), &from, "afterwards");
}

pub fn scope_over_borrowed_memory_outlasts_a_panic(rig: &Rig) {
    const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("test.copy");
    const LEN: usize = 200_000;
    let pair = rig.pair();
    pair.server
        .register(COPY, async |call, (from, into)| {
            call.push(call.pull(&from, vec![0; LEN]).await?, &into).await.map(drop)
        })
        .unwrap();
    let (source, mut sink, client) = (pattern(1, LEN), vec![0; LEN], &pair.client);
    let copy = |sink: &mut [u8], then: &dyn Fn(petasos::Pending<(), petasos::CallError>)| {
        client.with_exposed(&source, |from| {
            client.with_exposed_mut(sink, |into| then(pair.peer.call(COPY, &(from, into)).start()))
        })
    };
    copy(&mut sink, &|call| call.wait().unwrap()).flatten().unwrap();
    assert_same(&sink, &source, "in scope");

    let escaped = Mutex::new(None);
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        copy(&mut sink, &|call| {
            *escaped.lock().unwrap() = Some(call);
            resume_unwind(Box::new("on purpose"))
        })
    }));
    assert!(unwound.is_err() && client.stats().counters.regions == 0);
    sink.fill(7);
    let _ = escaped.into_inner().unwrap().unwrap().wait();
    assert_same(&sink, &vec![7; LEN], "after the scope");
}
