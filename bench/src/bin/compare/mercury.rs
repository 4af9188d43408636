//! Mercury's own performance tests: `hg_rate`, `hg_bw_write` (pulls) and `hg_bw_read` (pushes).
//!
//! Like `petasos perf`, each posts a batch, waits for all of it, and reports the mean; a transfer is
//! one call, for which the server moves one buffer; buffers are touched and registered beforehand,
//! one for each operation in flight. As of Mercury 2.4.1, these things differ:
//!
//! - `hg_rate` has no option to send its payload back, so its reply is empty. Petasos echoes the
//!   payload, and so moves twice the bytes.
//! - Mercury's server is given the bulk handles once, and a request holds an index. Each of
//!   Petasos's requests carries a handle, and a deadline.
//! - Mercury's server has a whole buffer for each transfer. Petasos's takes one from a pool, and
//!   streams anything over 16 MiB through buffers of 1 MiB, which is kinder to the cache.
//! - Mercury warms up for 100 batches, or 10 above 8 KiB; Petasos for a tenth of the run.
//! - Without `-b` these tests still poll for a second after each event, so "blocking" never sleeps
//!   during a run: it pays for notifications, and not for waking up.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use petasos_bench::Result;
use petasos_bench::process::{Cores, Server, output};

use crate::work::{Figures, Kind, Work};

const SERVER: &str = "hg_perf_server";
const HOSTFILE: &str = "hostfile";

#[derive(Clone, Copy)]
pub struct Mercury {
    class: &'static str,
    protocol: &'static str,
    busy: bool,
    /// Whether the example `mercury_perf` takes the place of its server.
    stand_in: bool,
}

impl Mercury {
    pub const SM: Self = Self { class: "na", protocol: "sm", busy: true, stand_in: false };
    pub const SM_BLOCKING: Self = Self { busy: false, ..Self::SM };
    pub const TCP: Self = Self { class: "ofi", protocol: "tcp", ..Self::SM };
    pub const TCP_WITH_PETASOS: Self = Self { stand_in: true, ..Self::TCP };

    pub fn measure(
        self,
        programs: &Path,
        cores: &Cores,
        work: Work,
        count: u64,
    ) -> Result<Figures> {
        // The server leaves its address in a file there.
        let folder = tempfile::tempdir()?;
        let configure = |mut command: Command| {
            command.current_dir(&folder).args(["-c", self.class, "-p", self.protocol]);
            if self.protocol == "tcp" {
                command.args(["-H", "127.0.0.1"]);
            }
            command.args(["-f", HOSTFILE]).args(self.busy.then_some("-b"));
            command
        };
        let mut server = configure(cores.server(programs.join(SERVER)));
        if self.stand_in {
            let program = std::env::current_exe()?.with_file_name("examples/mercury_perf");
            if !program.exists() {
                return Err(format!("{} is missing; build that example", program.display()).into());
            }
            server = cores.server(program);
            server.current_dir(&folder).args(["ofi+tcp://127.0.0.1", HOSTFILE, "--busy"]);
        }
        // Mercury's reports at length that there are no huge pages.
        let server = Server::start(server.stderr(Stdio::null()))?;

        let test = match work.kind {
            Kind::Call => "hg_rate",
            Kind::Pull => "hg_bw_write",
            Kind::Push => "hg_bw_read",
        };
        let mut client = configure(cores.client(programs.join(test)));
        let Work { size, inflight, .. } = work;
        let loops = count / inflight;
        client.args(format!("-y {size} -z {size} -x {inflight} -w 1 -l {loops}").split(' '));
        let printed = output(&mut client)?;
        // The client has told it to end, and it removes its shared files as it does.
        server.wait()?;
        let rate = rate(&printed, work).ok_or_else(|| format!("{test} printed: {printed}"))?;
        Ok(Figures::rate(rate))
    }
}

/// The last line has the size, calls or MiB a second, and the microseconds for one operation. The
/// last two have few decimals, so the larger is the more exact.
fn rate(printed: &str, work: Work) -> Option<f64> {
    let mut numbers = printed.lines().last()?.split_whitespace().skip(1);
    let mut next = || numbers.next()?.parse::<f64>().ok();
    let (speed, micros) = (next()?, next()?);
    Some(match work.kind {
        _ if micros > speed => 1e6 / micros,
        Kind::Call => speed,
        Kind::Pull | Kind::Push => speed / work.figure(1.0),
    })
}

/// The folder of a build that holds its programs.
pub fn programs(build: &str) -> Result<PathBuf> {
    let build = std::fs::canonicalize(build)?;
    let found = [build.join("bin"), build].into_iter().find(|it| it.join(SERVER).exists());
    Ok(found.ok_or("it has no hg_perf_server; build Mercury with BUILD_TESTING_PERF")?)
}

impl fmt::Display for Mercury {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waiting = if self.busy { "busy" } else { "blocking" };
        let server = if self.stand_in { ", with Petasos's server" } else { "" };
        write!(f, "Mercury `{}+{}`, {waiting}{server}", self.class, self.protocol)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_comes_from_the_more_exact_column() {
        assert_eq!(rate("# Size\n8  2345678  0.43\n", Work::RATE), Some(2_345_678.0));
        assert_eq!(rate("8  12  80000.00", Work::ROUND_TRIP), Some(12.5));
        assert_eq!(
            rate("2097152  8000.00  250.00", Work { size: 2 << 20, ..Work::PULL }),
            Some(4e3)
        );
        assert_eq!(rate("# Size  Rate  Time", Work::RATE), None);
    }
}
