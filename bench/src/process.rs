//! The processes that a benchmark starts: where they run, and what they print.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::Result;

/// Where the two sides run.
#[derive(Clone, Debug, clap::Args)]
pub struct Cores {
    /// The server's core, or a list of cores
    #[arg(long = "server-core", value_name = "N", default_value = "0", global = true)]
    pub server: String,
    /// The client's core, or a list of cores
    #[arg(long = "client-core", value_name = "N", default_value = "1", global = true)]
    pub client: String,
}

impl Cores {
    /// A command that runs `program` on the server's core.
    pub fn server(&self, program: impl AsRef<OsStr>) -> Command {
        pinned(&self.server, program)
    }

    /// A command that runs `program` on the client's core, for at most a minute.
    pub fn client(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = pinned(&self.client, "timeout");
        command.arg("60").arg(program);
        command
    }
}

/// A command that runs `program` on these cores. However this process ends, that one does too.
pub fn pinned(cores: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "taskset", "--cpu-list", cores]).arg(program);
    command
}

/// Runs a command to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        let cause = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{command:?} failed ({}): {}", output.status, cause.trim()).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs a command to its end, and returns the numbers that it printed.
pub fn numbers(command: &mut Command) -> Result<Vec<f64>> {
    output(command)?.split_whitespace().map(|word| Ok(word.parse()?)).collect()
}

/// A process that prints a line when it is ready, and is killed when this is dropped.
#[derive(Debug)]
pub struct Server {
    process: Child,
    /// Stays open, so that printing more does not end the process.
    output: BufReader<ChildStdout>,
    /// That first line.
    pub addr: String,
}

impl Server {
    /// Starts it, and waits until it is ready.
    pub fn start(command: &mut Command) -> Result<Self> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.map_err(|error| format!("cannot run {command:?}: {error}"))?;
        let output = BufReader::new(process.stdout.take().ok_or("it has no output")?);
        let mut server = Self { process, output, addr: String::new() };
        let line = (&mut server.output).lines().next();
        server.addr = line.ok_or_else(|| format!("{command:?} ended before it was ready"))??;
        Ok(server)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Waits for one that ends by itself.
    pub fn wait(mut self) -> Result<()> {
        Ok(self.process.wait().map(drop)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// One of the sizes in a process's status file, such as `VmRSS`.
pub fn status_bytes(pid: u32, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mut words = status.split_whitespace();
    let kib = words.find(|word| word.strip_suffix(':') == Some(field)).and(words.next());
    Ok(kib.ok_or_else(|| format!("a process's status has no {field}"))?.parse::<f64>()? * 1024.0)
}
