//! RPC headers, envelopes, arguments and replies in both encodings, between an engine and a peer that
//! sends any bytes.
#![no_main]

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use petasos::{
    Addr, Bytes, Engine, Error, Peer, PeerEvent, RemoteAtomics, RemoteRead, RemoteWrite, Rpc, Sim,
};
use petasos_fuzz::wiretap::{REPLY, Tap, tapped};
use petasos_fuzz::{Input, assert_printable, overlay};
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

/// With its header, a message of this length fits the tap's log.
const MAX_LEN: usize = 4000;

struct Pair {
    peer: Peer,
    client: (Engine, Arc<Mutex<Tap>>),
    server: (Engine, Arc<Mutex<Tap>>),
}

/// Their link must outlive every input.
static PAIR: LazyLock<Pair> = LazyLock::new(|| {
    let sim = Sim::new(1);
    let (client, server) = (tapped(&sim, |it| it), tapped(&sim, |it| it.listen("sim://server")));
    for rpc in [ECHO, ECHO.version(3), ECHO.service(2)] {
        server.0.register(rpc, async |_, value| Ok(value)).unwrap();
    }
    // A panic here would be caught.
    let observer = |event| {
        if let PeerEvent::Disconnected { cause, .. } = event {
            eprintln!("the link has ended: {cause}");
            std::process::abort();
        }
    };
    server.0.on_peer_event(observer).unwrap();
    Pair { peer: client.0.peer("sim://server").unwrap(), client, server }
});

impl Pair {
    /// Makes a call, whose request or reply `tap` replaces. Returns the reply that the server sent,
    /// if it sent one, and whether the client made sense of it.
    fn call(&self, named: bool, tap: &Mutex<Tap>, message: Vec<u8>) -> (Option<Vec<u8>>, bool) {
        tap.lock().unwrap().message = Some(message);
        let rpc = if named { ECHO.named() } else { ECHO };
        let understood = self.peer.call(rpc, &Value::Unit).wait().map_err(assert_printable).is_ok();
        let [_, log] =
            [&self.client, &self.server].map(|it| std::mem::take(&mut it.1.lock().unwrap().log));
        (log.iter().find(|frame| frame[0] == REPLY).map(|frame| frame[8..].to_vec()), understood)
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut input, pair) = (Input(&input[..input.len().min(MAX_LEN)]), &*PAIR);
    let (choice, envelope) = (input.byte() % 4, input.byte());
    let named = envelope & 1 != 0;
    match choice {
        0 => _ = pair.call(named, &pair.server.1, input.0.to_vec()),
        1 => _ = pair.call(named, &pair.client.1, input.0.to_vec()),
        _ => {
            // A flipped id announces an envelope, whose first byte says what else it has.
            let enveloped = choice == 3;
            let id = if enveloped { !ECHO.id() } else { ECHO.id() };
            let mut request = [&id.to_le_bytes()[..], &[0, 0, 1, 0]].concat();
            overlay(&mut request, 8, &[input.byte(), 0, input.byte()]);
            request.extend(enveloped.then_some(envelope));
            request.extend_from_slice(input.0);
            let (echo, understood) = pair.call(named && enveloped, &pair.client.1, request);
            assert!(echo.is_none() || understood, "the engine cannot read what it wrote");
        }
    }
});
