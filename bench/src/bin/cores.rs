//! Measures what a second core gains a server whose async handler computes for 200 µs.
//! It exits with status 1 if that is less than 1.7 times on `shm://` or `tcp://`.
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
        let round = |_| Ok([rate(&program, scheme, "1")?, rate(&program, scheme, "2")?]);
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let [one, two]: [Samples; 2] = [0, 1].map(|it| rounds.iter().map(|all| all[it]).collect());
        let gain: Samples = rounds.iter().map(|[one, two]| two / one).collect();
        let holds = if judged { misses.judge(gain.median() >= LEAST_GAIN, scheme) } else { "" };
        println!("| `{scheme}` | {one} | {two} | {gain} | {holds} |");
    }
    Ok(misses.conclude())
}

fn rate(program: &Path, scheme: &str, cores: &str) -> Result<f64> {
    let serve = ["serve", scheme, "--until-stdin-ends", "--cores", cores];
    let server = Server::start(Command::new(program).args(serve))?;
    let perf = ["perf", "rate", &server.addr, "--links", "4", "--work", "200us", "--json"];
    let report: serde_json::Value =
        serde_json::from_str(&output(Command::new(program).args(perf))?)?;
    Ok(report["ops_per_s"].as_f64().ok_or("the client printed no rate")?)
}
