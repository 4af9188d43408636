//! The Rust side of the tests between languages: `interop server ADDR_FILE | client ADDRESS`.
//! `interop.c` has the same command line and RPCs.
//!
//! `interop types ADDRESS` calls the RPCs that only these two serve, with values of every type.

use std::collections::BTreeMap;
use std::time::Duration;

use petasos::{
    Bytes, CallError, Engine, Error, ErrorKind, Peer, RemoteRead, RemoteWrite, Result, Rpc,
    addr_file,
};
use serde::{Deserialize, Serialize};

const ADD: Rpc<(i32, i32), i64> = Rpc::new("interop.add");
const GREET: Rpc<String, String> = Rpc::new("interop.greet");
const SUM: Rpc<RemoteRead, u64> = Rpc::new("interop.sum");
const FILL: Rpc<(u8, RemoteWrite), ()> = Rpc::new("interop.fill");
const FAIL: Rpc<(), ()> = Rpc::new("interop.fail");
/// Each side has its own copy of the sample. A handler that gets an equal one replies with its own.
const SAMPLE: Rpc<Sample, Sample> = Rpc::new("interop.sample").version(2).service(3);
/// Fails with that variant.
const REFUSE: Rpc<u32, (), Refusal> = Rpc::new("interop.refuse");

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Sample {
    flag: bool,
    unsigned: (u8, u16, u32, u64),
    signed: (i8, i16, i32, i64),
    floats: (f32, f64),
    text: String,
    bytes: Bytes,
    digest: [u8; 11],
    numbers: Vec<u16>,
    options: [Option<u8>; 2],
    note: Option<String>,
    choice: Refusal,
    map: BTreeMap<String, i8>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Refusal {
    NotFound(String),
    Failed(Error),
}

fn sample() -> Sample {
    Sample {
        flag: true,
        unsigned: (0xf1, 0xf102, 0xf102_0304, 0xf102_0304_0506_0708),
        signed: (-2, -300, -70_000, -5_000_000_000),
        floats: (1.5, -2.25e100),
        text: "πέτασος".into(),
        bytes: b"a\0b".into(),
        digest: *b"eleven byte",
        numbers: (0..100).collect(),
        options: [None, Some(9)],
        note: Some("some".into()),
        choice: refusal(1),
        map: [("key".into(), -1)].into(),
    }
}

fn refusal(variant: u32) -> Refusal {
    match variant {
        0 => Refusal::NotFound("it".into()),
        _ => Refusal::Failed(Error::new(ErrorKind::Io, "no disk")),
    }
}

fn server(path: &str) -> Result<()> {
    let engine = Engine::builder().listen("tcp://127.0.0.1:0").build()?;
    let pool = engine.pool(4, 1 << 16)?;
    let same = pool.clone();
    engine.register(ADD, async |_, (a, b)| Ok(i64::from(a) + i64::from(b)))?;
    engine.register(GREET, async |_, name| Ok(format!("hello, {name}")))?;
    engine.register(SUM, async move |call, from| {
        let (mut chunks, mut sum) = (call.pull_chunks(&from, &pool), 0);
        while let Some(chunk) = chunks.next().await? {
            sum += chunk.iter().map(|byte| u64::from(*byte)).sum::<u64>();
        }
        Ok(sum)
    })?;
    engine.register(FILL, async move |call, (byte, into)| {
        let mut chunks = call.push_chunks(&into, &same);
        while let Some(chunk) = chunks.next().await? {
            chunk.fill(byte);
        }
        Ok(())
    })?;
    engine.register(FAIL, async |_, ()| Err(Error::other("no luck")))?;
    engine.register(SAMPLE, async |_, theirs| {
        (theirs == sample()).then(sample).ok_or_else(|| Error::other(format_args!("{theirs:?}")))
    })?;
    engine.register(REFUSE, async |_, variant| Err(refusal(variant)))?;
    engine.shutdown_on_signals(Duration::from_secs(1))?;
    addr_file::write(path, engine.addr())?;
    engine.closed().wait()
}

fn client(engine: &Engine, peer: &Peer) -> Result<()> {
    assert_eq!(peer.call(ADD, &(i32::MAX, i32::MAX)).wait()?, 4_294_967_294);
    assert_eq!(peer.call(ADD, &(-44, 2)).wait()?, -42);
    assert_eq!(peer.call(GREET, &"Ἑρμῆς".into()).wait()?, "hello, Ἑρμῆς");
    for len in [0, 100, 1_000_003] {
        let from = engine.expose_read((0..len).map(|it| (it % 251) as u8).collect::<Vec<_>>())?;
        let sum: u64 = from.iter().map(|byte| u64::from(*byte)).sum();
        assert_eq!(peer.call(SUM, &from.handle()).wait()?, sum);
        let into = engine.expose_write(vec![0; len])?;
        peer.call(FILL, &(0xa5, into.handle())).wait()?;
        assert!(into.reclaim().wait()? == vec![0xa5; len]);
    }
    assert_eq!(peer.call(FAIL, &()).wait(), Err(CallError::App(Error::other("no luck"))));
    Ok(())
}

/// The server is the one in C.
fn types(_: &Engine, peer: &Peer) -> Result<()> {
    assert_eq!(peer.call(SAMPLE, &sample()).wait()?, sample());
    let other = Sample { options: [None, Some(8)], ..sample() };
    assert!(peer.call(SAMPLE, &other).wait().is_err());
    for variant in [0, 1] {
        assert_eq!(peer.call(REFUSE, &variant).wait(), Err(CallError::App(refusal(variant))));
    }
    let named = Error::from(peer.call(ADD.named(), &(1, 2)).wait().unwrap_err());
    assert!(named.to_string().contains("call it with positional arguments"), "{named}");
    let named = peer.call(REFUSE.named(), &0).wait().unwrap_err();
    assert!(format!("{named:?}").contains("call it with positional arguments"), "{named:?}");
    Ok(())
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let (check, addr): (fn(&Engine, &Peer) -> Result<()>, _) = match &args[..] {
        [role, path] if role == "server" => return server(path),
        [role, addr] if role == "client" => (client, addr),
        [role, addr] if role == "types" => (types, addr),
        _ => {
            return Err(Error::other(
                "usage: interop server ADDR_FILE | client ADDRESS | types ADDRESS",
            ));
        }
    };
    let engine = Engine::new()?;
    check(&engine, &engine.peer(addr)?)?;
    Ok(println!("ok"))
}
