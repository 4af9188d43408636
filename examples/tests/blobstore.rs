//! `blobstore` as its users run it: real processes, on tcp and shm.
//!
//! `BLOBSTORE_LISTEN` names other addresses to listen on instead, with spaces between them. Each
//! must pick a free port or name, as `ofi+tcp://127.0.0.1:0` does.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use petasos::{Engine, ErrorKind, RemoteRead, Rpc};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// A sparse file of this size takes longer to move than any test runs.
const ENDLESS: u64 = 1 << 40;

/// Runs `test` for each transport, in a folder of its own.
fn on_each_transport(test: impl Fn(&Site)) {
    let listen = std::env::var("BLOBSTORE_LISTEN").unwrap_or_else(|_| "tcp:// shm://".into());
    for listen in listen.split_whitespace() {
        println!("on {listen}");
        test(&Site { root: TempDir::new().unwrap(), listen: listen.into() });
    }
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| index ^ seed).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

/// Dropping it is `kill -9`.
struct Process(Child);

impl Process {
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    /// Its standard output if it succeeds, and its standard error if it fails with status 1.
    fn finish(mut self) -> Result<String, String> {
        wait_until("the process ends", || self.has_ended());
        let (mut out, mut errors) = (String::new(), String::new());
        self.0.stdout.take().map(|mut pipe| pipe.read_to_string(&mut out).unwrap());
        self.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        match self.0.wait().unwrap().code() {
            Some(0) => Ok(out),
            Some(1) => Err(errors),
            status => panic!("it ended with {status:?}: {errors}"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Site {
    root: TempDir,
    listen: String,
}

impl Site {
    fn start(&self, args: &[&str]) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blobstore"));
        command.args(args).current_dir(&self.root).stdout(Stdio::piped()).stderr(Stdio::piped());
        Process(command.spawn().unwrap())
    }

    fn run(&self, args: &[&str]) -> Result<String, String> {
        self.start(args).finish()
    }

    /// Starts a daemon, and returns it with the address that it printed.
    fn serve_at(&self, dir: &str, listen: &str, options: &[&str]) -> (Process, String) {
        let mut daemon = self.start(&[&["serve", dir, listen], options].concat());
        match BufReader::new(daemon.0.stdout.take().unwrap()).lines().next() {
            Some(addr) => (daemon, addr.unwrap()),
            None => panic!("the daemon did not start: {:?}", daemon.finish()),
        }
    }

    fn serve(&self, dir: &str, options: &[&str]) -> (Process, String) {
        self.serve_at(dir, &self.listen, options)
    }

    fn path(&self, path: &str) -> std::path::PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, bytes: &[u8]) {
        fs::write(self.path(path), bytes).unwrap();
    }

    fn holds(&self, path: &str, bytes: &[u8]) -> bool {
        fs::read(self.path(path)).unwrap() == bytes
    }

    fn make_endless(&self, path: &str) {
        File::create(self.path(path)).unwrap().set_len(ENDLESS).unwrap();
    }

    fn put(&self, target: &str, name: &str, bytes: &[u8]) -> Result<String, String> {
        self.write("in", bytes);
        self.run(&["put", target, name, "in"])
    }

    /// The sizes of the half-written files in `folder`.
    fn drafts(&self, folder: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.path(folder)).unwrap().flatten();
        let drafts =
            entries.filter(|it| it.file_name().to_string_lossy().starts_with(".blobstore"));
        drafts.filter_map(|draft| Some(draft.metadata().ok()?.len())).collect()
    }

    fn is_writing(&self, folder: &str) -> bool {
        self.drafts(folder).iter().any(|size| *size > 0)
    }
}

#[test]
fn blobs_are_stored_listed_returned_and_deleted() {
    on_each_transport(|site| {
        let (daemon, addr) = site.serve("new/store", &["--addr-file", "addr"]);
        // The largest is past the first report of progress.
        for (name, len) in [("empty", 0), ("größe 1", 1), ("large", (17 << 20) + 3)] {
            let bytes = pattern(len, 1);
            site.put("@addr", name, &bytes).unwrap();
            assert!(site.holds(&format!("new/store/{name}"), &bytes));
            site.run(&["get", &addr, name, "out"]).unwrap();
            assert!(site.holds("out", &bytes));
        }
        site.put(&addr, "large", b"shorter").unwrap();
        site.run(&["get", &addr, "large", "out"]).unwrap();
        assert!(site.holds("out", b"shorter"));

        site.run(&["delete", &addr, "empty"]).unwrap();
        assert!(site.run(&["delete", &addr, "empty"]).unwrap_err().contains("no blob named"));
        assert_eq!(site.run(&["list", &addr]).unwrap(), "größe 1\t1\nlarge\t7\n");
        daemon.signal(Signal::TERM);
        daemon.finish().unwrap();
    });
}

#[test]
fn replica_makes_every_change_or_the_change_fails() {
    on_each_transport(|site| {
        let (replica, _) = site.serve("copy", &["--addr-file", "replica"]);
        let (_primary, addr) = site.serve("store", &["--replica", "@replica"]);
        for bytes in [pattern(10, 1), pattern(5 << 20, 2)] {
            site.put(&addr, "kept", &bytes).unwrap();
            assert!(site.holds("store/kept", &bytes) && site.holds("copy/kept", &bytes));
        }
        site.put(&addr, "gone", b"").unwrap();
        site.run(&["delete", &addr, "gone"]).unwrap();
        assert_eq!(site.run(&["list", "@replica"]).unwrap(), "kept\t5242880\n");

        replica.signal(Signal::TERM);
        replica.finish().unwrap();
        assert!(site.put(&addr, "late", b"late").unwrap_err().contains("the replica failed"));
        assert_eq!(site.run(&["list", &addr]).unwrap(), "kept\t5242880\n");

        let _replica = site.serve("copy", &["--addr-file", "replica"]);
        site.put(&addr, "late", b"late").unwrap();
        assert!(site.holds("copy/late", b"late"));
    });
}

#[test]
fn replica_pulls_from_the_client_while_the_primary_is_stopped() {
    on_each_transport(|site| {
        let (_replica, replica) = site.serve("copy", &[]);
        let (primary, addr) = site.serve("store", &["--replica", &replica]);
        site.make_endless("endless");
        let _client = site.start(&["put", &addr, "blob", "endless"]);
        wait_until("the replica writes", || site.is_writing("copy/.incoming"));
        primary.signal(Signal::STOP);
        // Further than anything that the primary could have had on its way.
        let goal = site.drafts("copy/.incoming")[0] + (40 << 20);
        wait_until("the replica goes on", || site.drafts("copy/.incoming")[0] > goal);
    });
}

#[test]
fn racing_puts_leave_both_daemons_with_the_same_blob() {
    on_each_transport(|site| {
        let (_replica, replica) = site.serve("copy", &[]);
        let (_primary, addr) = site.serve("store", &["--replica", &replica]);
        let versions = [("a", pattern(2 << 20, 1)), ("b", pattern(2 << 20, 2)), ("c", vec![3])];
        versions.iter().for_each(|(file, bytes)| site.write(file, bytes));
        let puts = versions.each_ref().map(|(file, _)| site.start(&["put", &addr, "blob", file]));
        puts.into_iter().for_each(|put| drop(put.finish().unwrap()));
        let both_hold = |bytes| site.holds("store/blob", bytes) && site.holds("copy/blob", bytes);
        assert!(versions.iter().any(|(_, bytes)| both_hold(bytes)));
    });
}

#[test]
fn names_cannot_leave_the_folder() {
    // What a client that checks nothing would send.
    const PUT: Rpc<(String, RemoteRead), ()> = Rpc::new("blobstore.put");
    on_each_transport(|site| {
        let (_daemon, addr) = site.serve("store", &[]);
        site.write("secret", b"secret");
        let (engine, absolute) = (Engine::new().unwrap(), site.path("secret"));
        let data = engine.expose_read(b"overwritten".to_vec()).unwrap();
        let long = "x".repeat(256);
        for name in ["../secret", absolute.to_str().unwrap(), "", "..", ".lock", "a\nb", &long] {
            assert!(site.put(&addr, name, b"x").unwrap_err().contains("a name has"), "{name:?}");
            let call = engine.peer(&addr).unwrap().call(PUT, &(name.into(), data.handle()));
            assert_eq!(call.wait().unwrap_err().kind(), Some(ErrorKind::Encoding), "{name:?}");
        }
        symlink("../secret", site.path("store/link")).unwrap();
        assert!(site.run(&["get", &addr, "link", "out"]).unwrap_err().contains("no blob named"));
        assert_eq!(site.run(&["list", &addr]).unwrap(), "");
        site.put(&addr, "link", b"blob").unwrap();
        assert!(site.holds("secret", b"secret"));
    });
}

#[test]
fn daemon_killed_in_a_put_restarts_with_the_old_blob_and_no_leftovers() {
    on_each_transport(|site| {
        let (daemon, addr) = site.serve("store", &[]);
        site.put(&addr, "blob", b"old").unwrap();
        site.make_endless("endless");
        let client = site.start(&["put", &addr, "blob", "endless"]);
        wait_until("the daemon writes", || site.is_writing("store/.incoming"));
        assert_eq!(site.run(&["list", &addr]).unwrap(), "blob\t3\n");
        let second = site.run(&["serve", "store", &site.listen]);
        assert!(second.unwrap_err().contains("another daemon is serving it"));

        drop(daemon);
        assert!(client.finish().unwrap_err().contains("blobstore.put"));
        assert!(site.is_writing("store/.incoming"));
        let _daemon = site.serve_at("store", &addr, &[]);
        assert_eq!(site.drafts("store/.incoming"), []);
        site.run(&["get", &addr, "blob", "out"]).unwrap();
        assert!(site.holds("out", b"old"));
    });
}

#[test]
fn client_killed_in_a_put_leaves_nothing() {
    on_each_transport(|site| {
        let (_daemon, addr) = site.serve("store", &[]);
        site.make_endless("endless");
        let client = site.start(&["put", &addr, "blob", "endless"]);
        wait_until("the daemon writes", || site.is_writing("store/.incoming"));
        drop(client);
        wait_until("the draft goes", || site.drafts("store/.incoming").is_empty());
        assert_eq!(site.run(&["list", &addr]).unwrap(), "");
    });
}

#[test]
fn failed_get_leaves_the_file_as_it_was() {
    on_each_transport(|site| {
        let (daemon, addr) = site.serve("store", &[]);
        site.make_endless("store/endless");
        site.write("out", b"precious");
        let get = |name| site.start(&["get", &addr, name, "out"]);
        assert!(get("missing").finish().unwrap_err().contains("no blob named \"missing\""));

        let interrupted = get("endless");
        wait_until("the client writes", || site.is_writing("."));
        interrupted.signal(Signal::INT);
        interrupted.finish().unwrap_err();

        let orphaned = get("endless");
        wait_until("the client writes", || site.is_writing("."));
        drop(daemon);
        orphaned.finish().unwrap_err();
        assert!(site.holds("out", b"precious"));
        assert_eq!(site.drafts("."), []);
    });
}

#[test]
fn get_keeps_a_link_and_a_mode_and_refuses_what_is_no_file() {
    on_each_transport(|site| {
        let (_daemon, addr) = site.serve("store", &[]);
        site.put(&addr, "blob", b"new").unwrap();
        site.write("private", b"old");
        fs::set_permissions(site.path("private"), fs::Permissions::from_mode(0o600)).unwrap();
        symlink("private", site.path("link")).unwrap();
        site.run(&["get", &addr, "blob", "link"]).unwrap();
        assert!(site.holds("private", b"new"));
        assert_eq!(site.path("link").read_link().unwrap(), Path::new("private"));
        assert_eq!(site.path("private").metadata().unwrap().permissions().mode() & 0o777, 0o600);

        rustix::fs::mkfifoat(rustix::fs::CWD, site.path("pipe"), 0o600.into()).unwrap();
        for command in ["get", "put"] {
            let error = site.run(&[command, &addr, "blob", "pipe"]).unwrap_err();
            assert!(error.contains("not a regular file"), "{error}");
        }
    });
}

#[test]
fn get_returns_one_version_of_a_blob_that_is_replaced_meanwhile() {
    on_each_transport(|site| {
        let (_daemon, addr) = site.serve("store", &[]);
        let old = pattern(48 << 20, 1);
        site.write("store/blob", &old);
        let mut client = site.start(&["get", &addr, "blob", "out"]);
        wait_until("the client writes", || site.is_writing(".") || site.path("out").exists());
        client.signal(Signal::STOP);
        site.put(&addr, "blob", b"new").unwrap();
        if !client.has_ended() {
            client.signal(Signal::CONT);
        }
        client.finish().unwrap();
        assert!(site.holds("out", &old));
    });
}

#[test]
fn daemon_can_be_inspected_from_its_own_host() {
    on_each_transport(|site| {
        let (mut daemon, addr) = site.serve("blobs", &["--metrics", "127.0.0.1:0"]);
        let said = BufReader::new(daemon.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        site.put(&addr, "a", b"abc").unwrap();

        let client = Engine::new().unwrap();
        let list = Rpc::<(), Vec<(String, u64)>>::new("blobstore.list").named();
        assert_eq!(client.peer(&addr).unwrap().call(list, &()).wait(), Ok(vec![("a".into(), 3)]));

        let at = said.split_once("http://").unwrap().1.trim_end_matches("/metrics");
        let (mut stream, mut page) = (std::net::TcpStream::connect(at).unwrap(), String::new());
        std::io::Write::write_all(&mut stream, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        assert!(page.contains(r#"rpc_calls_total{rpc="blobstore.put",service="0",version="1"} 1"#));
    });
}
