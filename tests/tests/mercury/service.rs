//! The RPCs of the programs in `peers/`, with handlers and a client for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use petasos::mercury::{self, Bound, Dialect};
use petasos::{
    Builder, Engine, EngineHandle, Error, ErrorKind, Peer, RemoteRead, RemoteWrite, Result, Rpc,
    Segments,
};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    kind: u8,
    owner: (u64, String),
    level: i16,
}

/// An offset, a length and a handle.
type Part<H> = (u64, u64, H);
type Parts = BTreeMap<String, Vec<f64>>;

pub const ADD: Rpc<(i32, i32), i32> = Rpc::new("add").service(7);
pub const ECHO: Rpc<Option<String>, Option<String>> = Rpc::new("echo");
const RECORD: Rpc<Record, Record> = Rpc::new("record");
pub const SUM: Rpc<Part<RemoteRead>, u64> = Rpc::new("sum");
pub const FILL: Rpc<Part<RemoteWrite>, ()> = Rpc::new("fill");
const NOTE: Rpc<String, ()> = Rpc::new("note");
const NOTES: Rpc<u8, u64> = Rpc::new("notes");
const LEND: Rpc<u8, RemoteRead> = Rpc::new("lend");
const CALL_BACK: Rpc<(i32, i32), i32> = Rpc::new("call_back");
pub const FAIL: Rpc<(), ()> = Rpc::new("fail");
pub const SHUTDOWN: Rpc<(), i32> = Rpc::new("__shutdown__");

const LENGTH: Rpc<String, u64> = Rpc::new("length").dialect(Dialect::Mercury);
pub const SUM_BOUND: Rpc<Bound<RemoteRead>, u64> = Rpc::new("77").dialect(Dialect::MercuryId(77));

const SPLIT: Rpc<(Vec<String>, Vec<f64>), Parts> = thallium("split");
const COUNT: Rpc<RemoteRead, u64> = thallium("count");

const fn thallium<A, R>(name: &'static str) -> Rpc<A, R> {
    Rpc::new(name).dialect(Dialect::Thallium)
}

/// Mercury's spelling of where to listen.
pub fn protocol() -> String {
    std::env::var("PETASOS_MERCURY_PROTOCOL").unwrap_or_else(|_| "ofi+tcp://127.0.0.1".into())
}

pub fn builder() -> Builder {
    Engine::builder().listen(mercury::from_text(&protocol()).unwrap())
}

pub fn server(builder: Builder) -> Engine {
    builder.build_with(register).unwrap()
}

pub fn letters(len: usize) -> String {
    (0..len).map(|index| char::from(b'a' + (index % 23) as u8)).collect()
}

fn register(engine: &EngineHandle) -> Result<()> {
    let pool = engine.pool(4, 64 << 10)?;
    let total = async move |call: petasos::Call, data: RemoteRead, weigh: fn(&u8) -> u64| {
        let (mut chunks, mut total) = (call.pull_chunks(&data, &pool), 0);
        while let Some(chunk) = chunks.next().await? {
            total += chunk.iter().map(weigh).sum::<u64>();
        }
        Ok(total)
    };
    let [sum, sum_bound, count] = [total.clone(), total.clone(), total];
    engine.register(SUM, async move |call, (offset, len, data)| {
        sum(call, data.slice(offset..offset + len)?, |byte| (*byte).into()).await
    })?;
    engine.register(SUM_BOUND, async move |call, it| {
        sum_bound(call, it.0, |byte| (*byte).into()).await
    })?;
    engine.register(COUNT, async move |call, it| {
        count(call, it, |byte| (*byte == b'a').into()).await
    })?;
    engine.register(FILL, async |call, (offset, len, data)| {
        call.push(vec![1; len as usize], &data.slice(offset..)?).await.map(drop)
    })?;
    engine.register(ADD, async |_, (x, y)| Ok(x + y))?;
    engine.register_blocking(ECHO, |_, text| Ok(text))?;
    engine.register(RECORD, async |_, it| Ok(Record { level: it.level - 1, ..it }))?;
    let (noted, lent) =
        (Arc::new(AtomicU64::new(0)), Arc::new(engine.expose_read(vec![5; 50_000])?));
    let notes = noted.clone();
    engine.register(NOTE, async move |_, it| {
        Ok(_ = noted.fetch_add(it.len() as u64, Ordering::SeqCst))
    })?;
    engine.register(NOTES, async move |_, _| Ok(notes.load(Ordering::SeqCst)))?;
    engine.register(LEND, async move |_, _| Ok(lent.handle()))?;
    engine.register(CALL_BACK, async |call, pair| Ok(call.peer().call(ADD, &pair).await?))?;
    engine.register(FAIL, async |_, ()| Err(Error::new(ErrorKind::PermissionDenied, "no")))?;
    engine.register(LENGTH, async |_, text| Ok(text.len() as u64))?;
    engine.register(SPLIT, async |_, (names, values)| {
        let mut parts = Parts::new();
        for (name, value) in names.iter().cycle().zip(values) {
            parts.entry(name.clone()).or_default().push(value);
        }
        Ok(parts)
    })
}

pub fn check_margo(engine: &Engine, server: &Peer) {
    assert_eq!(server.call(ADD, &(50, -8)).wait().unwrap(), 42);
    let lens = (4020..4090).chain([0, 200_000]);
    for text in lens.map(|len| Some(letters(len))).chain([None]) {
        assert_eq!(server.call(ECHO, &text).wait().unwrap(), text);
    }
    let record = |level| Record { kind: 9, owner: (1 << 40, "owner".into()), level };
    assert_eq!(server.call(RECORD, &record(-3)).wait().unwrap(), record(-4));

    for sizes in [&[100][..], &[1000, 1, 70_000]] {
        let threes = || Segments::new(sizes.iter().map(|len| vec![3; *len]));
        let len = sizes.iter().sum::<usize>() as u64;
        let exposed = engine.expose_read(threes()).unwrap();
        assert_eq!(
            server.call(SUM, &(1, len - 2, exposed.handle())).wait().unwrap(),
            3 * (len - 2)
        );
        let exposed = engine.expose_read_write(threes()).unwrap();
        let inner = exposed.handle().slice(5..).unwrap();
        server.call(FILL, &(2, len - 8, inner.writer())).wait().unwrap();
        assert_eq!(server.call(SUM, &(0, len - 5, inner.reader())).wait().unwrap(), len + 1);
        let bytes = exposed.reclaim().wait().unwrap().into_inner().concat();
        assert_eq!(bytes, [vec![3; 7], vec![1; len as usize - 8], vec![3]].concat());
    }

    [5, 9000].into_iter().for_each(|len| server.notify(NOTE, &letters(len)).wait().unwrap());
    let mut counts = (0..100_000).map(|_| server.call(NOTES, &0).wait().unwrap());
    assert_eq!(counts.find(|count| *count >= 9005), Some(9005));

    let lent = server.call(LEND, &0).wait().unwrap().slice(10..).unwrap();
    assert_eq!(server.pull(&lent, vec![0; 49_990]).wait().unwrap(), vec![5; 49_990]);

    engine.register(ADD, async |_, (x, y)| Ok(x + y)).unwrap();
    assert_eq!(server.call(CALL_BACK, &(50, -8)).wait().unwrap(), 42);

    server.ping().wait().unwrap();
    for unknown in [Rpc::new("nothing"), ADD.service(8)] {
        let error = Error::from(server.call(unknown, &(1, 2)).wait().unwrap_err());
        assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::UnknownRpc, false), "{error}");
    }
}

pub fn check_plain(engine: &Engine, server: &Peer) {
    for len in [3, 10_000] {
        assert_eq!(server.call(LENGTH, &letters(len)).wait().unwrap(), len as u64);
    }
    let exposed = engine.expose_read(vec![2; 30_000]).unwrap();
    assert_eq!(server.call(SUM_BOUND, &Bound(exposed.handle())).wait().unwrap(), 60_000);
}

pub fn check_thallium(engine: &Engine, server: &Peer) {
    let parts =
        server.call(SPLIT, &(vec!["".into(), "odd".into()], vec![0.5; 2001])).wait().unwrap();
    assert_eq!(parts, [("".into(), vec![0.5; 1001]), ("odd".into(), vec![0.5; 1000])].into());
    let exposed = engine.expose_read(letters(23_000).into_bytes()).unwrap();
    assert_eq!(server.call(COUNT, &exposed.handle()).wait().unwrap(), 1000);
}
