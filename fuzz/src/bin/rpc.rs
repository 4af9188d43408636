//! RPC headers, arguments and replies, between an engine and a peer that sends any bytes.
#![no_main]

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use petasos::{
    Addr, Bytes, Engine, Error, Limits, Peer, RemoteAtomics, RemoteRead, RemoteWrite, Rpc,
};
use petasos_fuzz::{Inbox, Input, assert_printable, overlay, raw_engine};
use petasos_na::engine::{Finish, Node, Outcome, Reply, Target, Work};
use petasos_na::provider::Role;
use petasos_providers::Table;
use serde::{Deserialize, Serialize};

/// Every shape that serde has, and every type of the library's that can be sent.
#[derive(Serialize, Deserialize)]
enum Value {
    Unit,
    Numbers(bool, i8, u16, i32, u64, u128, f32, f64, char),
    Text(String),
    Bytes(Bytes),
    Optional(Option<Box<Value>>),
    List(Vec<Value>),
    Map { entries: BTreeMap<String, Value>, set: HashSet<u8> },
    Time(Duration),
    Addr(Addr),
    Error(Error),
    Read(RemoteRead),
    Write(RemoteWrite),
    Atomics(RemoteAtomics<u64>),
}

const ECHO: Rpc<Value, Value> = Rpc::new("echo");

struct Pair {
    engine: Engine,
    to_raw: Peer,
    raw: Arc<Node>,
    inbox: Arc<Inbox>,
    to_engine: Target,
}

/// Both are on the simulated network of this process. Their links must outlive every input.
static PAIR: LazyLock<Pair> = LazyLock::new(|| {
    let engine = Engine::builder().listen("sim://engine").background(false).build().unwrap();
    for rpc in [ECHO, ECHO.version(3), ECHO.service(2)] {
        engine.register(rpc, async |_, value| Ok(value)).unwrap();
    }
    let table = Box::new(Table::new(Default::default()));
    let (raw, inbox) = raw_engine(table, "sim://raw", Limits::default(), None, None);
    let to_engine = raw.dial(engine.addr(), Role::Connect).unwrap();
    Pair { to_raw: engine.peer(raw.addr()).unwrap(), engine, raw, inbox, to_engine }
});

impl Pair {
    fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.engine.progress(Duration::ZERO).unwrap();
            self.raw.progress(Duration::ZERO).unwrap();
        }
    }

    /// Sends the engine a request, and returns its reply.
    fn request(&self, bytes: Vec<u8>) -> petasos::Result<Vec<u8>> {
        let (target, payload) = (self.to_engine.clone(), bytes.into());
        let work = Work::Call { target, name: "raw", one_way: false, payload };
        let take = |outcome| match outcome {
            Outcome::Reply(reply, _) => Ok(reply.to_vec()),
            other => panic!("{other:?}"),
        };
        let call = self.raw.clone().operation(work, Finish::Plain(take)).start();
        self.until(|| call.is_finished());
        call.wait()
    }

    /// Answers a call of the engine's, and returns whether it made sense of that.
    fn reply(&self, bytes: Vec<u8>) -> bool {
        let call = self.to_raw.call(ECHO, &Value::Unit).start();
        self.until(|| !self.inbox.requests.lock().unwrap().is_empty());
        let request = self.inbox.requests.lock().unwrap().pop().unwrap();
        self.raw.answer(Reply::new(request.call, Ok(bytes.into())));
        self.until(|| call.is_finished());
        call.wait().map_err(assert_printable).is_ok()
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut input, pair) = (Input(input), &*PAIR);
    match input.byte() % 3 {
        0 => _ = pair.reply(input.0.to_vec()),
        1 => _ = pair.request(input.0.to_vec()).map_err(assert_printable),
        _ => {
            let mut request = [&ECHO.id().to_le_bytes()[..], &[0, 0, 1, 0]].concat();
            overlay(&mut request, 8, &[input.byte(), 0, input.byte()]);
            request.extend_from_slice(input.0);
            match pair.request(request) {
                Ok(echo) => assert!(pair.reply(echo), "the engine cannot read what it wrote"),
                Err(error) => assert_printable(error),
            }
        }
    }
    assert!(pair.inbox.changes.lock().unwrap().iter().all(|change| change.error.is_none()));
});
