//! The transports over libfabric: the conformance suite on each, and peers that die.
//!
//! Those on verbs run in the Soft-RoCE guest, which `scripts/test-fabrics` starts.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use petasos::{Addr, Engine, ErrorKind, RemoteRead, RemoteWrite, Rpc};
use petasos_tests::conformance;
use petasos_tests::data::{assert_same, pattern};
use petasos_tests::rig::{Mode, Rig, until, with_watchdog};

conformance!(ofi_tcp, |mode| software("ofi+tcp://", mode));
conformance!(ofi_tcp_msg, |mode| software("ofi+tcp+msg://", mode));
conformance!(ofi_shm, |mode| software("ofi+shm://", mode));
conformance!(verbs_rc, |mode| verbs("verbs+rc", mode));
conformance!(verbs_ud, |mode| verbs("verbs+ud", mode));

/// Says once for the whole run that `what` is left out. The harness would hide `eprintln`.
fn leave_out(what: &str) {
    static SAID: std::sync::Mutex<Vec<String>> = std::sync::Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap();
    if !said.iter().any(|earlier| earlier == what) {
        said.push(what.to_owned());
        writeln!(std::io::stderr(), "left out: {what}").unwrap();
    }
}

fn software(listen: &str, mode: Mode) -> Option<Rig> {
    static REPORT: std::sync::OnceLock<petasos::Result<()>> = std::sync::OnceLock::new();
    let Err(error) = REPORT.get_or_init(|| petasos::fabric_report().map(drop)) else {
        return Some(Rig::new(listen, mode));
    };
    assert!(std::env::var_os("CI").is_none(), "CI must not leave out {listen}: {error}");
    leave_out(&format!("the tests on {listen} ({error})"));
    None
}

/// Servers listen at `PETASOS_VERBS_HOST`, or else at the first device.
fn verbs(scheme: &str, mode: Mode) -> Option<Rig> {
    if std::env::var_os("PETASOS_RDMA_GUEST").is_none() {
        leave_out(&format!("the tests on {scheme}:// (scripts/test-fabrics runs them)"));
        return None;
    }
    let host = std::env::var("PETASOS_VERBS_HOST").unwrap_or_default();
    Some(Rig::new(format!("{scheme}://{host}"), mode))
}

/// Pulls the first handle, and pushes what it got into the second.
const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("test.copy");
/// Never answers.
const HOLD: Rpc<(), ()> = Rpc::new("test.hold");
/// Makes a test's process a server at this address.
const SERVE: &str = "PETASOS_TEST_SERVE";

fn serve(engine: &Engine) {
    engine.register(HOLD, async |call, ()| call.cancelled().await).unwrap();
    let copy = async |call: petasos::Call, (from, into): (RemoteRead, RemoteWrite)| {
        let bytes = call.pull(&from, vec![0; from.len() as usize]).await?;
        call.push(bytes, &into).await.map(drop)
    };
    engine.register(COPY, copy).unwrap();
}

fn copy_through(client: &Engine, server: &Addr) {
    let from = client.expose_read(pattern(1, 300_000)).unwrap();
    let into = client.expose_write(vec![0; from.len()]).unwrap();
    client.peer(server).unwrap().call(COPY, &(from.handle(), into.handle())).wait().unwrap();
    assert_same(&into.reclaim().wait().unwrap(), &from, server);
}

/// The calling test, run again as a server. It is killed when dropped.
struct Process(Child);

impl Process {
    fn start(listen: &Addr) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env(SERVE, listen.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("serving")));
        Self(child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn killed_server_fails_each_call_once_and_its_successor_is_reached(rig: Option<Rig>) {
    let Some(rig) = rig else { return };
    if let Ok(listen) = std::env::var(SERVE) {
        let engine = rig.builder().listen(listen).build().unwrap();
        serve(&engine);
        println!("serving");
        // The pipe closes when the test's own process ends, however that does.
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let (bystander, addr) = (rig.server(|_| {}), rig.server(|_| {}).addr().clone());
    serve(&bystander);
    // Where no connection tells of a death, the next heartbeat finds it.
    let soon = |config: &mut petasos::Config| config.limits.peer_timeout = Duration::from_secs(12);
    let client = rig.builder().configure(soon).build().unwrap();
    let peer = client.peer(&addr).unwrap();

    let victim = Process::start(&addr);
    let held: Vec<_> = (0..20).map(|_| peer.call(HOLD, &()).start()).collect();
    copy_through(&client, &addr);
    drop(victim);
    for call in held {
        let error = call.wait().unwrap_err();
        assert_eq!(error.kind(), Some(ErrorKind::Disconnected), "{error}");
    }
    copy_through(&client, bystander.addr());

    let successor = Process::start(&addr);
    copy_through(&client, &addr);
    until(&client, || client.stats().counters.pending == 0);
    // It takes over the name, so that no file of a killed process is left.
    drop(successor);
    drop(rig.builder().listen(&addr).build());
}

macro_rules! killed_server {
    ($($name:ident: $rig:expr,)*) => {
        mod killed_server_fails_each_call_once_and_its_successor_is_reached {
            use super::*;

            $(#[test] fn $name() {
                with_watchdog(|| killed_server_fails_each_call_once_and_its_successor_is_reached($rig));
            })*
        }
    };
}

killed_server! {
    ofi_tcp: software("ofi+tcp://", Mode::Background),
    ofi_tcp_msg: software("ofi+tcp+msg://", Mode::Background),
    ofi_shm: software("ofi+shm://", Mode::Background),
    verbs_rc: verbs("verbs+rc", Mode::Background),
    verbs_ud: verbs("verbs+ud", Mode::Background),
}
