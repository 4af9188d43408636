//! Starting the program, and reading what it did.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The program with these arguments, which are separated by spaces.
pub fn petasos(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_petasos"));
    command.args(args.split_whitespace()).env_remove("PETASOS_LOG");
    command
}

#[derive(Debug)]
pub struct Ended {
    pub out: String,
    pub err: String,
}

pub trait Run {
    /// Runs it to its end, which must be with this exit status.
    fn ends_with(&mut self, status: i32) -> Ended;
}

impl Run for Command {
    #[track_caller]
    fn ends_with(&mut self, status: i32) -> Ended {
        let output = self.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(output.status.code(), Some(status), "{self:?}\n{out}{err}");
        Ended { out, err }
    }
}

impl Ended {
    pub fn json(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn complains(&self, text: &str) {
        assert!(self.err.contains(text), "no \"{text}\" in {self:?}");
    }
}

/// A `petasos serve` that is listening. It ends with the test, however that ends.
pub struct Server {
    pub process: Child,
    pub addr: String,
}

impl Server {
    pub fn start(args: &str) -> Self {
        Self::spawn(&mut petasos(&format!("serve {args}")))
    }

    pub fn spawn(serve: &mut Command) -> Self {
        let serve = serve.arg("--until-stdin-ends").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = serve.spawn().unwrap();
        let first = BufReader::new(process.stdout.take().unwrap()).lines().next();
        Self { process, addr: first.expect("the server printed nothing").unwrap() }
    }

    /// A client command, with this server as its target.
    pub fn client(&self, args: &str) -> Command {
        petasos(&format!("{args} {}", self.addr))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Waits for its exit status, and keeps its standard input open meanwhile.
    pub fn status(&mut self) -> Option<i32> {
        let _open = self.process.stdin.take();
        self.process.wait().unwrap().code()
    }

    /// The most memory that it has had resident, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
