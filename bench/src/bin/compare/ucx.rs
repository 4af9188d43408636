//! UCX's `ucx_perftest`, with active messages.
//!
//! It is a layer below RPC, and does less. Its round trip is a message each way, but its rate and
//! bandwidth are of a one-way stream without replies, from one buffer into one buffer, which stay in
//! the cache. Its server listens on every interface, so both sides run on a host with only loopback.

use std::process::Command;
use std::sync::OnceLock;
use std::{env, fmt};

use petasos_bench::Result;
use petasos_bench::process::{Cores, Server, output};
use petasos_namespaces::Host;

use crate::work::{Figures, Work};

const PROGRAM: &str = "ucx_perftest";

/// A value of `UCX_TLS`.
#[derive(Clone, Copy)]
pub struct Ucx(pub &'static str);

pub fn is_available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    *AVAILABLE.get_or_init(|| {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).any(|folder| folder.join(PROGRAM).exists())
            && Host::isolated().inspect_err(|error| eprintln!("UCX is left out: {error}")).is_ok()
    })
}

impl Ucx {
    pub fn measure(self, cores: &Cores, work: Work, count: u64) -> Result<Figures> {
        let host = Host::isolated()?;
        let on_host = |pinned: Command| {
            let mut command = host.command(pinned.get_program());
            command.args(pinned.get_args()).envs([("UCX_TLS", self.0), ("UCX_NET_DEVICES", "lo")]);
            command
        };
        let server = Server::start(on_host(cores.server("stdbuf")).args(["-oL", PROGRAM]))?;
        // It counts each half of a round trip.
        let (test, messages) =
            if work.is_round_trip() { ("ucp_am_lat", 2.0) } else { ("ucp_am_bw", 1.0) };
        let (Work { size, inflight, .. }, warm_up) = (work, count.div_ceil(10));
        let args = format!("-t {test} -s {size} -O {inflight} -n {count} -w {warm_up} -f -v");
        let printed = output(on_host(cores.client(PROGRAM)).arg(host.ip).args(args.split(' ')))?;
        server.wait()?;
        let rate = printed.rsplit(',').next().and_then(|rate| rate.trim().parse::<f64>().ok());
        Ok(Figures::rate(rate.ok_or_else(|| format!("{PROGRAM} printed: {printed}"))? / messages))
    }
}

impl fmt::Display for Ucx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UCX `{}`", self.0)
    }
}
