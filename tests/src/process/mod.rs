//! Engines in child processes, which a test can order about, stop, starve and kill.

pub mod blocks;
pub mod load;
pub mod member;
pub mod orders;
pub mod service;
mod usage;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdout, Command, ExitStatus, Stdio};

use petasos::{Addr, Result};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::orders::{Order, Setup, Status};
pub use self::usage::Usage;

/// A process with one engine. It ends when this is dropped, or with the thread that started it.
#[derive(Debug)]
pub struct Child {
    process: std::process::Child,
    answers: BufReader<ChildStdout>,
    /// Where its engine listens.
    pub addr: Addr,
}

impl Child {
    /// Runs `command`, which leads to [`orders::obey`], and waits until its engine is built.
    pub fn start(mut command: Command, setup: &Setup) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut child = Self { process, answers, addr: Addr::default() };
        child.write(setup);
        child.addr = child.answer::<Result<String>>().unwrap().parse().unwrap();
        child
    }

    /// Gives an order, and returns its answer.
    pub fn ask<T: DeserializeOwned>(&mut self, order: Order) -> T {
        self.tell(order);
        self.answer()
    }

    /// Gives an order, whose [`answer`](Self::answer) is taken later.
    pub fn tell(&mut self, order: Order) {
        self.write(&order);
    }

    /// The answer to the oldest order that has had none.
    pub fn answer<T: DeserializeOwned>(&mut self) -> T {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the child ended: {}", self.process.wait().unwrap());
        serde_json::from_str(&line).unwrap()
    }

    fn write(&mut self, value: &impl Serialize) {
        let line = serde_json::to_string(value).unwrap() + "\n";
        // If the child has ended, reading the answer says how.
        let _ = self.process.stdin.as_mut().unwrap().write_all(line.as_bytes());
    }

    /// What its engine holds and has done.
    pub fn status(&mut self) -> Status {
        self.ask(Order::Status)
    }

    /// What it takes from the host.
    pub fn usage(&self) -> Usage {
        Usage::of(self.id())
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Sets one of its soft limits. `None` lifts that to the hard limit.
    pub fn limit(&self, resource: Resource, soft: Option<u64>) {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let limit = Rlimit { current: soft.or(maximum), maximum };
        rustix::process::prlimit(Some(self.pid()), resource, limit).unwrap();
    }

    /// Sends SIGSTOP, and waits until every thread has stopped.
    pub fn stop(&self) {
        rustix::process::kill_process(self.pid(), Signal::STOP).unwrap();
        assert!(self.is_in(WaitIdOptions::STOPPED | WaitIdOptions::EXITED));
    }

    /// Whether every thread has stopped.
    pub fn is_stopped(&self) -> bool {
        self.is_in(WaitIdOptions::STOPPED | WaitIdOptions::NOHANG)
    }

    fn is_in(&self, states: WaitIdOptions) -> bool {
        let state =
            rustix::process::waitid(WaitId::Pid(self.pid()), states | WaitIdOptions::NOWAIT);
        state.unwrap().is_some_and(|state| state.stopped())
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        rustix::process::kill_process(self.pid(), Signal::CONT).unwrap();
    }

    /// Sends SIGKILL, and checks that nothing else had ended it.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        let status = self.process.wait().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "the child had ended: {status}");
    }

    /// Has it drop its engine and exit.
    pub fn finish(mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    /// Its files in `/dev/shm`, and the links to them. Only libfabric's shm provider makes any.
    pub fn files(&self) -> Vec<std::path::PathBuf> {
        let mark = format!("petasos-ofi-{:08x}-", self.id());
        let paths =
            std::fs::read_dir("/dev/shm").into_iter().flatten().flatten().map(|it| it.path());
        let target = |path: &std::path::Path| path.read_link().unwrap_or_else(|_| path.into());
        paths.filter(|path| target(path).to_string_lossy().contains(&mark)).collect()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        self.files().into_iter().for_each(|path| _ = std::fs::remove_file(path));
    }
}
