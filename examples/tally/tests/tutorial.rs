//! Runs the tutorial's programs as it says, and checks that it shows them as they are.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");

/// A server, which a test that fails does not leave behind.
struct Daemon(Child);

impl Daemon {
    fn start(folder: &TempDir, program: &str, args: &[&str]) -> Self {
        let mut command = Command::new(program);
        Self(command.args(args).current_dir(folder).stdout(Stdio::null()).spawn().unwrap())
    }

    fn stop(mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn folder_with_settings() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tally.toml"), include_str!("../tally.toml")).unwrap();
    folder
}

fn printed_by(folder: &TempDir, program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn tutorial_shows_each_file_whole() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let programs = root.join("src/bin").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in programs.chain([root.join("src/lib.rs"), root.join("tally.toml")]) {
        assert!(TUTORIAL.contains(&fs::read_to_string(&path).unwrap()), "{}", path.display());
    }
}

#[test]
fn client_finds_the_server_before_and_after_a_restart() {
    let folder = folder_with_settings();
    let (server, client) = (env!("CARGO_BIN_EXE_server"), env!("CARGO_BIN_EXE_client"));
    for _ in 0..2 {
        let server = Daemon::start(&folder, server, &[]);
        assert_eq!(printed_by(&folder, client, &["20", "22"]), "2 samples, mean 21\n");
        assert_eq!(printed_by(&folder, client, &["27"]), "3 samples, mean 23\n");
        server.stop();
    }
}

#[test]
fn survey_counts_the_samples_of_all_members() {
    let folder = folder_with_settings();
    let start = |rank| Daemon::start(&folder, env!("CARGO_BIN_EXE_shard"), &[rank]);
    let members = ["0", "1", "2"].map(start);
    let printed = printed_by(&folder, env!("CARGO_BIN_EXE_survey"), &[]);
    assert_eq!(printed, "1200000 samples, mean 6.5\n");
    members.into_iter().for_each(Daemon::stop);
}
