//! Measures what a second core gains a server whose async handler computes for 200 µs, and one that
//! pulls one long buffer at a time. It exits with status 1 if the first is less than 1.7 times on `shm://` or `tcp://`.
//!
//! It runs the `petasos` program that was built beside it.

use std::env::current_exe;
use std::path::Path;
use std::process::{Command, ExitCode};

use petasos_bench::Result;
use petasos_bench::process::{Server, output};
use petasos_bench::summary::{Misses, Samples, heading};
use tempfile::NamedTempFile;

const ROUNDS: usize = 3;
const LEAST_GAIN: f64 = 1.7;

fn main() -> Result<ExitCode> {
    let (program, mut misses) = (current_exe()?.with_file_name("petasos"), Misses::default());
    heading(&["transport", "calls/s, 1 core", "calls/s, 2 cores", "gain", "at least 1.7"]);
    for (scheme, judged) in [("shm://", true), ("tcp://", true), ("udp://", false)] {
        let calls = ["rate", "--links", "4", "--work", "200us"];
        let [one, two, gain] = compare(|cores| rate(&program, scheme, cores, &calls, ["", ""]))?;
        let holds = if judged { misses.judge(gain.median() >= LEAST_GAIN, scheme) } else { "" };
        println!("| `{scheme}` | {one} | {two} | {gain} | {holds} |");
    }
    println!();
    heading(&["pulls of 64 MiB from a pool, on `shm://`", "GB/s, 1 core", "GB/s, 2 cores", "gain"]);
    // With two CPUs, a client that spins takes the one that the second core needs.
    let tuned = ["cpus = [0, 1]", "spin_time = \"0s\""];
    for (name, settings) in [("by default", ["", ""]), ("server pinned, client asleep", tuned)] {
        let pull = ["pull", "--size", "64MiB", "--inflight", "1"];
        let [one, two, gain] = compare(|cores| {
            Ok(rate(&program, "shm://", cores, &pull, settings)? * f64::from(64 << 20) / 1e9)
        })?;
        println!("| {name} | {one} | {two} | {gain} |");
    }
    Ok(misses.conclude())
}

/// The rates with one core and with two, and the gain.
fn compare(rate: impl Fn(&str) -> Result<f64>) -> Result<[Samples; 3]> {
    let round = |_| rate("1").and_then(|one| rate("2").map(|two| [one, two, two / one]));
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    Ok([0, 1, 2].map(|it| rounds.iter().map(|all| all[it]).collect()))
}

/// `settings` are the server's and the client's.
fn rate(
    program: &Path,
    scheme: &str,
    cores: &str,
    test: &[&str],
    settings: [&str; 2],
) -> Result<f64> {
    let files = [NamedTempFile::new()?, NamedTempFile::new()?];
    files.iter().zip(settings).try_for_each(|(file, text)| std::fs::write(file, text))?;
    let [of_server, of_client] = files.each_ref().map(|file| ["--config".as_ref(), file.path()]);
    let serve = ["serve", scheme, "--until-stdin-ends", "--cores", cores];
    let server = Server::start(Command::new(program).args(serve).args(of_server))?;
    let perf = [&["perf"], test, &[&server.addr, "--json"]].concat();
    let report: serde_json::Value =
        serde_json::from_str(&output(Command::new(program).args(perf).args(of_client))?)?;
    Ok(report["ops_per_s"].as_f64().ok_or("the client printed no rate")?)
}
