//! What holds on every transport, in every progress mode.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_core::Stream;
use petasos::{Bytes, CallError, Error, ErrorKind, Group, Rpc, Streaming, addr_file};
use petasos_tests::process::member::{self, IDLE, RANK, RANKS, SUM};
use petasos_tests::rig::{Rig, is_idle, until};

use crate::SECOND;

pub fn peer_follows_its_file_to_a_new_address(rig: &Rig) {
    const LIFE: Rpc<(), u32> = Rpc::new("test.life").idempotent();
    let (folder, client) = (tempfile::tempdir().unwrap(), rig.client());
    let path = folder.path().join("addr");
    let start = |life| {
        let server = rig.server(|_| {});
        server.register(LIFE, async move |_, ()| Ok(life)).unwrap();
        addr_file::write(&path, server.addr()).unwrap();
        server
    };
    let peer = client.peer_from_file(&path).unwrap();
    let error = Error::from(peer.call(LIFE, &()).wait().unwrap_err());
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Unreachable, false));
    assert!(error.to_string().contains("addr: it does not exist"), "{error}");

    let (addr, early) =
        (client.read_addr_file(&path).start(), peer.retrying().call(LIFE, &()).start());
    let first = start(1);
    assert_eq!((&addr.wait().unwrap(), early.wait()), (first.addr(), Ok(1)));
    assert_eq!(peer.info().unwrap().addr(), first.addr());

    let second = start(2);
    assert_ne!(first.addr(), second.addr());
    drop(first);
    until(&client, || peer.info().is_none());
    assert_eq!(peer.call(LIFE, &()).wait(), Ok(2));

    drop(second);
    until(&client, || peer.info().is_none());
    let waiting = peer.retrying().call(LIFE, &()).start();
    client.sleep(SECOND / 50).wait().unwrap();
    let _third = start(3);
    assert_eq!(waiting.wait(), Ok(3));
    until(&client, || is_idle(&client));
}

pub fn group_shards_calls_all_and_reduces(rig: &Rig) {
    let (folder, client) = (tempfile::tempdir().unwrap(), rig.server(|_| {}));
    let folder = folder.path().join("made/by/join");
    let start = |rank| {
        let server = rig.server(|config| config.bulk.follow_handles = true);
        member::serve(&server, &Group::from_folder(&server, &folder, 5).unwrap(), rank).unwrap();
        server
    };
    let group = Group::from_folder(&client, &folder, 5).unwrap();
    let ready = group.ready().start();
    let mut members: Vec<_> = (0..5).map(start).collect();
    ready.wait().unwrap();

    let owner = group.member_for("key").unwrap();
    assert_eq!(owner.call(RANK, &()).wait(), Ok(vec![group.rank_for("key")]));
    assert_eq!(group.call_all(RANK, &()).wait().unwrap(), [0, 1, 2, 3, 4].map(|it| Ok(vec![it])));
    assert_eq!(group.broadcast(RANKS, &()).wait().unwrap().complete(), Ok(vec![0, 1, 2, 3, 4]));
    for len in [100, 100_000] {
        let data = client.expose_read(vec![3; len]).unwrap();
        let sum = group.broadcast(SUM, &data.handle()).wait().unwrap();
        assert_eq!(sum.complete(), Ok(5 * 3 * len as u64));
    }

    // Rank 2 is the head of rank 3.
    let successor = start(2);
    drop(std::mem::replace(&mut members[2], successor));
    until(&client, || group.member(2).unwrap().info().is_none());
    assert_eq!(group.broadcast(RANKS, &()).wait().unwrap().complete(), Ok(vec![0, 1, 2, 3, 4]));
}

pub fn stream_is_ordered_and_ends_from_either_side(rig: &Rig) {
    const COUNT: Rpc<Option<u32>, Streaming<(u32, Bytes)>, String> = Rpc::new("test.count");
    let (pair, left) = (rig.pair(), Arc::new(AtomicBool::new(false)));
    let flag = left.clone();
    let count = async move |sender: petasos::StreamSender<_, _>, end: Option<u32>| {
        for number in 0..end.unwrap_or(u32::MAX) {
            if let Err(error) = sender.send(&(number, vec![7; 1000].into())).await {
                flag.store(error.kind() == ErrorKind::Cancelled, SeqCst);
                break;
            }
        }
        if end == Some(1) { Err("only one".into()) } else { Ok(()) }
    };
    pair.server.register_stream(COUNT, count).unwrap();

    let mut numbers = pair.peer.subscribe(COUNT, &Some(500)).wait().unwrap();
    for expected in 0..500 {
        assert_eq!(numbers.next().wait().unwrap().unwrap().0, expected);
    }
    assert_eq!(numbers.next().wait(), Ok(None));

    let seen = pair.client.block_on(async {
        let (mut stream, mut seen) = (pair.peer.subscribe(COUNT, &Some(1)).await.unwrap(), vec![]);
        while let Some(item) = poll_fn(|context| Pin::new(&mut stream).poll_next(context)).await {
            seen.push(item.map(|(number, _)| number));
        }
        seen
    });
    assert_eq!(seen.unwrap(), [Ok(0), Err(CallError::App("only one".into()))]);

    drop(pair.peer.subscribe(COUNT, &None).wait().unwrap());
    pair.until(|| left.load(SeqCst));
    pair.assert_idle();

    pair.server.register_stream(IDLE, async |sender, ()| sender.closed().await).unwrap();
    let mut idle = pair.peer.subscribe(IDLE, &()).wait().unwrap();
    drop(pair.server);
    let kind = idle.next().wait().unwrap_err().kind();
    assert!(matches!(kind, Some(ErrorKind::Disconnected | ErrorKind::ShutDown)), "{kind:?}");
}
