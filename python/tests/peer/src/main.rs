//! The Rust side of `test_rust.py`. `serve` prints its address, and serves until its input closes.
//! `call ADDRESS` checks a Python server, and prints "ok".

use std::collections::BTreeMap;
use std::io::Read;

use petasos::{Bytes, CallError, Engine, Error, ErrorKind, RemoteRead, RemoteWrite, Result, Rpc};
use serde::{Deserialize, Serialize};

const ADD: Rpc<(i32, i32), i64> = Rpc::new("interop.add");
const GREET: Rpc<String, String> = Rpc::new("interop.greet");
const SUM: Rpc<RemoteRead, u64> = Rpc::new("interop.sum");
const FILL: Rpc<(u8, RemoteWrite), ()> = Rpc::new("interop.fill");
const FAIL: Rpc<(), ()> = Rpc::new("interop.fail");

/// Replies with the record that it got, a step older. Python declares its types.
const AGE: Rpc<Record, Record> = Rpc::new("test.age");
/// The same, of which Python declares nothing.
const AGE_UNTYPED: Rpc<Record, Record> = Rpc::new("test.age_untyped");
/// Fails with `Missing` for any key but "crash", for which the handler does not answer in order.
const FIND: Rpc<String, u64, FindError> = Rpc::new("test.find");
/// Replies with the sum of the bytes, of which Python declares nothing.
const STORE: Rpc<Store, u64> = Rpc::new("test.store");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    name: String,
    age: u16,
    weight: f32,
    small: (i8, i16, u32, bool),
    blob: Bytes,
    tags: Vec<String>,
    scores: BTreeMap<u8, f64>,
    colour: Colour,
    #[serde(default)]
    parent: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Colour {
    Red,
    Green,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum FindError {
    Missing(String),
}

#[derive(Serialize, Deserialize)]
struct Store {
    key: String,
    data: RemoteRead,
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => serve(),
        ["call", addr] => call(addr),
        _ => Err(Error::new(ErrorKind::InvalidInput, "usage: rust-peer serve | call ADDRESS")),
    }
}

async fn sum(call: petasos::Call, data: RemoteRead) -> Result<u64> {
    let bytes = call.pull(&data, vec![0u8; data.len().min(1 << 30) as usize]).await?;
    Ok(bytes.into_iter().map(u64::from).sum())
}

fn serve() -> Result<()> {
    let engine = Engine::builder().listen("shm://").listen("tcp://").build()?;
    engine.register(ADD, async |_, (a, b)| Ok(i64::from(a) + i64::from(b)))?;
    engine.register(GREET, async |_, name| Ok(format!("hello, {name}")))?;
    engine.register(SUM, sum)?;
    engine.register(FILL, async |call, (byte, into)| {
        call.push(vec![byte; into.len().min(1 << 30) as usize], &into).await.map(drop)
    })?;
    engine.register(FAIL, async |_, ()| Err(Error::other("no luck")))?;
    engine.register(AGE, async |_, record| Ok(Record { age: record.age + 1, ..record }))?;
    engine.register(FIND, async |_, key| Err(FindError::Missing(key)))?;
    engine.register(STORE, async |call, store| sum(call, store.data).await)?;
    println!("{}", engine.addr());
    Ok(std::io::stdin().read(&mut [0]).map(drop)?)
}

fn call(addr: &str) -> Result<()> {
    let engine = Engine::new()?;
    let peer = engine.peer(addr)?;
    let record = Record {
        name: "Zoë".into(),
        age: 299,
        weight: 1.5,
        small: (-128, -300, 4_000_000_000, true),
        blob: b"\0\xff"[..].into(),
        tags: vec!["a".into(), String::new()],
        scores: [(1, 0.25), (200, -1e300)].into(),
        colour: Colour::Green,
        parent: Some(u64::MAX),
    };
    let older = Record { age: 300, ..record.clone() };

    fn either<A, R>(rpc: Rpc<A, R>, named: bool) -> Rpc<A, R> {
        if named { rpc.named() } else { rpc }
    }
    for named in [false, true] {
        assert_eq!(peer.call(either(ADD, named), &(i32::MIN, -1)).wait()?, -(1 << 31) - 1);
        assert_eq!(peer.call(either(GREET, named), &"Zoë".into()).wait()?, "hello, Zoë");
        assert_eq!(peer.call(either(AGE, named), &record).wait()?, older);
        let failure = peer.call(either(FAIL, named), &()).wait();
        assert_eq!(failure, Err(CallError::App(Error::other("no luck"))));
        for size in [1000, 3_000_001] {
            let source = engine.expose_read(vec![3u8; size])?;
            assert_eq!(peer.call(either(SUM, named), &source.handle()).wait()?, 3 * size as u64);
            let sink = engine.expose_write(vec![0u8; size])?;
            peer.call(either(FILL, named), &(7, sink.handle())).wait()?;
            assert!(sink.reclaim().wait()? == vec![7; size]);
        }
    }

    assert_eq!(peer.call(AGE_UNTYPED.named(), &record).wait()?, older);
    let refused = Error::from(peer.call(AGE_UNTYPED, &record).wait().unwrap_err());
    assert_eq!(refused.kind(), ErrorKind::Encoding);
    assert!(refused.to_string().contains("call it with named fields"), "{refused}");

    let source = engine.expose_read(vec![2u8; 100_000])?;
    let store = Store { key: "twos".into(), data: source.handle() };
    assert_eq!(peer.call(STORE.named(), &store).wait()?, 200_000);

    let missing = peer.call(FIND.named(), &"a".into()).wait();
    assert_eq!(missing, Err(CallError::App(FindError::Missing("a".into()))));
    let crashed = peer.call(FIND.named(), &"crash".into()).wait().unwrap_err();
    assert_eq!(crashed.kind(), Some(ErrorKind::HandlerFailed));
    assert!(format!("{crashed:?}").contains("KeyError: 'crash'"), "{crashed:?}");

    Ok(println!("ok"))
}
