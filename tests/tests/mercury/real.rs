//! Against the programs in `peers/`, built with the Mercury, Margo and Thallium that are installed under
//! `PETASOS_MERCURY`. `PETASOS_MERCURY_PROTOCOL` names another fabric than `ofi+tcp`.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use petasos::{Counters, Engine, Error, ErrorKind, Peer, addr_file, mercury};

use crate::service::{self, ADD, SHUTDOWN, SUM, builder, protocol, server};

const PATIENCE: Duration = Duration::from_secs(120);

struct Program(Child);

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn prefix() -> PathBuf {
    std::env::var_os("PETASOS_MERCURY").expect("set PETASOS_MERCURY").into()
}

/// Builds a peer, unless the same source has been built for this folder.
fn build(file: &str, compiler: &str, package: &str) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_turn, folder) = (ONE_AT_A_TIME.lock(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let [source, common] = [file, "common.h"].map(|it| folder.join("tests/mercury/peers").join(it));
    let inputs = [&source, &common].map(|it| std::fs::read(it).unwrap());
    let hash = blake3::hash(format!("{:?}{inputs:?}", prefix()).as_bytes());
    let program =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("peer-{}", &hash.to_hex()[..16]));
    let script = format!(
        "test -e \"$2\" || {compiler} -Wall -Wextra -Werror \"$1\" -o \"$2\" \
         $(pkg-config --cflags --libs {package} | sed 's/-I/-isystem /g; s,-isystem /usr/include ,,')"
    );
    let mut command = Command::new("sh");
    command.args(["-c", &script, "sh"]).args([&source, &program]);
    assert!(
        command.env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig")).status().unwrap().success()
    );
    program
}

fn margo() -> PathBuf {
    build("margo.c", "cc", "margo mercury")
}

fn plain() -> PathBuf {
    build("plain.c", "cc", "mercury")
}

fn thallium() -> PathBuf {
    build("thallium.cpp", "c++ -std=c++17", "thallium margo mercury")
}

fn start(program: &Path, role: &str, place: &str, level: &str) -> Program {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let libraries = std::env::split_paths(&inherited).chain([prefix().join("lib")]);
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    Program(command.args([role, &protocol(), place]).env("CHECKSUM_LEVEL", level).spawn().unwrap())
}

fn real_server(program: &Path, level: &str) -> (Program, Engine, Peer) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("addr");
    let (process, engine) =
        (start(program, "server", path.to_str().unwrap(), level), Engine::new().unwrap());
    let text = addr_file::read(path, PATIENCE).unwrap().to_string();
    let peer = engine.peer(mercury::from_text(&text).unwrap()).unwrap();
    (process, engine, peer)
}

fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn real_client_passes(program: &Path, level: &str, server: &Engine) {
    let mut client = start(program, "client", &mercury::to_text(server.addr()).unwrap(), level);
    await_that("the client ended", || client.0.try_wait().unwrap().is_some());
    assert!(client.0.wait().unwrap().success());
}

/// Each `checksum_level` that the build has.
fn levels() -> &'static [&'static str] {
    let config = std::fs::read_to_string(prefix().join("include/mercury_config.h")).unwrap();
    let has_checksums = config.contains("#define HG_HAS_CHECKSUMS");
    if has_checksums { &["none", "rpc_headers", "rpc_payload"] } else { &["none"] }
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn margo_client_passes_and_shuts_the_server_down() {
    for level in levels() {
        let server = server(builder().configure(|it| it.transports.mercury.remote_shutdown = true));
        real_client_passes(&margo(), level, &server);
        server.closed().timeout(PATIENCE).wait().unwrap();
    }
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn margo_server_answers_and_shuts_down() {
    for level in levels() {
        let (mut process, engine, server) = real_server(&margo(), level);
        service::check_margo(&engine, &server);
        assert_eq!(server.call(SHUTDOWN, &()).wait().unwrap(), 0);
        assert!(process.0.wait().unwrap().success());
    }
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn plain_mercury_calls_and_answers() {
    let has_checksums = levels().len() > 1;
    let ours = server(builder().configure(|it| it.transports.mercury.checksums = has_checksums));
    real_client_passes(&plain(), "none", &ours);
    let (_process, engine, theirs) = real_server(&plain(), "none");
    service::check_plain(&engine, &theirs);
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn thallium_calls_and_answers() {
    real_client_passes(&thallium(), "none", &server(builder()));
    let (_process, engine, theirs) = real_server(&thallium(), "none");
    service::check_thallium(&engine, &theirs);
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn clients_killed_in_mid_transfer_cost_the_server_nothing() {
    let server = server(builder().configure(|config| {
        config.transports.mercury.remote_shutdown = true;
        config.limits.peer_timeout = Duration::from_secs(8);
    }));
    let (text, counters) = (mercury::to_text(server.addr()).unwrap(), || server.stats().counters);
    let moved = |it: Counters| it.bytes_received + it.bytes_sent;
    // Each of the client's three calls moves about 2 MiB, so these kills fall into all of them.
    for kill in 1..=12 {
        let (before, _client) = (moved(counters()), start(&margo(), "churn", &text, "none"));
        await_that("bytes moved", || moved(counters()) >= before + kill * (700 << 10));
    }
    await_that("all was let go", || {
        let Counters { serving, pieces, buffered_bytes, .. } = counters();
        (serving, pieces, buffered_bytes) == (0, 0, 0)
            && server.status().pools.iter().all(|pool| pool.available == pool.count)
    });
    if protocol().contains("tcp") {
        assert_eq!(counters().quarantined_bytes, 0);
    }
    real_client_passes(&margo(), "none", &server);
}

#[test]
#[cfg_attr(not(real_mercury), ignore = "needs PETASOS_MERCURY")]
fn killed_server_fails_its_calls() {
    let (process, engine, server) = real_server(&margo(), "none");
    let exposed = engine.expose_read(vec![1; 100_000]).unwrap();
    assert_eq!(server.call(SUM, &(0, 100_000, exposed.handle())).wait().unwrap(), 100_000);
    drop(process);
    let error =
        Error::from(server.call(ADD, &(1, 2)).timeout(Duration::from_secs(10)).wait().unwrap_err());
    let is_known = matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Unreachable);
    assert!(is_known || !protocol().contains("tcp"), "{error}");
}
