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

const ROUNDS: usize = 3;
const LEAST_GAIN: f64 = 1.7;

fn main() -> Result<ExitCode> {
    let (program, mut misses) = (current_exe()?.with_file_name("petasos"), Misses::default());
    heading(&["transport", "calls/s, 1 core", "calls/s, 2 cores", "gain", "at least 1.7"]);
    for (scheme, judged) in [("shm://", true), ("tcp://", true), ("udp://", false)] {
        let calls = ["rate", "--links", "4", "--work", "200us"];
        let [one, two, gain] = compare(|cores| rate(&program, scheme, cores, &calls))?;
        let holds = if judged { misses.judge(gain.median() >= LEAST_GAIN, scheme) } else { "" };
        println!("| `{scheme}` | {one} | {two} | {gain} | {holds} |");
    }
    println!();
    heading(&["one pull of 64 MiB from", "GB/s, 1 core", "GB/s, 2 cores", "gain"]);
    for memory in ["pool", "heap"] {
        let pull = ["pull", "--size", "64MiB", "--inflight", "1", "--memory", memory];
        let rate =
            |cores: &str| Ok(rate(&program, "shm://", cores, &pull)? * f64::from(64 << 20) / 1e9);
        let [one, two, gain] = compare(rate)?;
        println!("| a {memory}, over `shm://` | {one} | {two} | {gain} |");
    }
    Ok(misses.conclude())
}

/// The rates with one core and with two, and the gain.
fn compare(rate: impl Fn(&str) -> Result<f64>) -> Result<[Samples; 3]> {
    let round = |_| rate("1").and_then(|one| rate("2").map(|two| [one, two, two / one]));
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    Ok([0, 1, 2].map(|it| rounds.iter().map(|all| all[it]).collect()))
}

fn rate(program: &Path, scheme: &str, cores: &str, test: &[&str]) -> Result<f64> {
    let serve = ["serve", scheme, "--until-stdin-ends", "--cores", cores];
    let server = Server::start(Command::new(program).args(serve))?;
    let perf = [&["perf"], test, &[&server.addr, "--json"]].concat();
    let report: serde_json::Value =
        serde_json::from_str(&output(Command::new(program).args(perf))?)?;
    Ok(report["ops_per_s"].as_f64().ok_or("the client printed no rate")?)
}
