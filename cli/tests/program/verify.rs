//! `--verify` and `doctor` against a server that gets one thing wrong.

use std::sync::Arc;
use std::time::Duration;

use petasos::{Bytes, Engine, Error, RemoteAtomics, RemoteRead, RemoteWrite, Rpc};

use crate::support::{Run, Server, petasos};

type Pattern = Option<(u64, bool)>;

const ECHO: Rpc<Bytes, Bytes> = Rpc::new("petasos.echo");
const PULL: Rpc<(RemoteRead, Pattern), ()> = Rpc::new("petasos.pull");
const PUSH: Rpc<(RemoteWrite, Pattern), ()> = Rpc::new("petasos.push");
const COUNTER: Rpc<(), RemoteAtomics<u64>> = Rpc::new("petasos.counter");
const CPU_TIME: Rpc<(), Duration> = Rpc::new("petasos.cpu-time");

/// Passes transfers on to a real server, and flips a bit of byte 5000 in those of one RPC. Its
/// counter begins at 1.
struct Relay {
    engine: Engine,
    _behind: Server,
}

impl Relay {
    fn spoiling(spoilt: &'static str) -> Self {
        let spoil = move |rpc: &str, bytes: &mut [u8]| {
            if let Some(byte) = bytes.get_mut(5000).filter(|_| rpc == spoilt) {
                *byte ^= 0x10;
            }
        };
        let behind = Server::start("tcp://");
        let engine = Engine::builder().listen("tcp://").build().unwrap();
        let real = engine.peer(&*behind.addr).unwrap();
        let server = real.clone();
        let pull = move |call: petasos::Call, (from, pattern): (RemoteRead, _)| {
            let mut bytes = call.pull(&from, vec![0; from.len() as usize]).wait()?;
            spoil("pull", &mut bytes);
            let exposed = call.engine().expose_read(bytes)?;
            Ok(server.call(PULL, &(exposed.handle(), pattern)).wait()?)
        };
        let push = move |call: petasos::Call, (into, pattern): (RemoteWrite, _)| {
            let sink = call.engine().expose_write(vec![0; into.len() as usize])?;
            real.call(PUSH, &(sink.handle(), pattern)).wait()?;
            let mut bytes = sink.reclaim().wait()?;
            spoil("push", &mut bytes);
            call.push(bytes, &into).wait().map(drop)
        };
        let echo = move |_, mut bytes: Bytes| {
            spoil("echo", &mut bytes);
            Ok(bytes)
        };
        let counter = Arc::new(engine.expose_atomics([1]).unwrap());
        engine.register_blocking(PULL, pull).unwrap();
        engine.register_blocking(PUSH, push).unwrap();
        engine.register_blocking(ECHO, echo).unwrap();
        engine.register(COUNTER, async move |_, ()| Ok(counter.handle())).unwrap();
        engine.register(CPU_TIME, async |_, ()| Ok(Duration::ZERO)).unwrap();
        Self { engine, _behind: behind }
    }

    fn client(&self, args: &str) -> std::process::Command {
        petasos(&format!("{args} {}", self.engine.addr()))
    }
}

#[test]
fn one_wrong_bit_fails_the_run_and_is_named() {
    for (rpc, test) in
        [("echo", "latency"), ("pull", "pull"), ("push", "push"), ("push", "push --memory file")]
    {
        let args = format!("perf {test} --size 2500..20000 --count 2 --verify --json");
        let ended = Relay::spoiling(rpc).client(&args).ends_with(1);
        ended.complains("verification failed: byte 5000 is");
        let errors: Vec<_> = ended.json().iter().map(|report| report["errors"].clone()).collect();
        assert_eq!(errors, [0, 0, 1], "{ended:?}");
    }
}

#[test]
fn push_that_writes_nothing_fails() {
    let relay = Relay::spoiling("nothing");
    relay.engine.unregister(PUSH).unwrap();
    relay.engine.register(PUSH, async |_, _| Ok(())).unwrap();
    relay.client("perf push --size 1 --count 1 --verify").ends_with(1).complains("byte 0 is");
}

#[test]
fn wrong_fetched_value_fails() {
    let relay = Relay::spoiling("nothing");
    relay.client("perf atomic --count 5 --verify").ends_with(1).complains("fetched 1");
}

#[test]
fn doctor_names_the_step_that_broke_and_goes_no_further() {
    let ended = Relay::spoiling("pull").client("doctor --json").ends_with(1);
    ended.complains("pull of 64 KiB");
    let report = &ended.json()[0];
    let [.., before, last] = &report["findings"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    assert!(before["check"] == "messages" && before["status"] == "ok", "{before}");
    assert!(last["check"] == "pull of 64 KiB" && last["status"] == "failed", "{last}");
    assert!(last["found"].as_str().unwrap().starts_with("4097 B worked"), "{last}");
    assert!(last["cure"].as_str().unwrap().contains("IOMMU"), "{last}");
}

#[test]
fn text_of_a_peer_cannot_drive_the_terminal() {
    let engine = Engine::builder().listen("tcp://").build().unwrap();
    engine.register(ECHO, async |_, _| Err(Error::other("red\x1b[31m\x07alert"))).unwrap();
    for command in ["perf latency", "doctor", "perf latency --json"] {
        let ended = petasos(&format!("{command} {}", engine.addr())).ends_with(1);
        let all = ended.out + &ended.err;
        assert!(all.contains("alert") && !all.contains(['\x1b', '\x07']), "{all}");
    }
}
