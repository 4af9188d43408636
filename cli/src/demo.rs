//! `petasos demo`: a server process on each transport, a file there and back, and the figures.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use petasos::{Error, FileRange, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::info::{TRANSPORTS, available};
use crate::options::{Client, ClientOptions};
use crate::output::{self, Outcome, Size, usage};
use crate::pattern::{Pattern, compare};
use crate::perf::{Buffer, Length, Plan, Test};
use crate::service::COPY;

const GENERATED: u64 = 32 << 20;
/// How much of the file one call moves, and so how much of it is in memory.
const WINDOW: usize = 8 << 20;
const EACH_FIGURE: Length = Length::Time(Duration::from_millis(150));

#[derive(clap::Args)]
pub struct Args {
    /// The file to move, of any size; it is only read [default: 32 MiB of generated data]
    file: Option<PathBuf>,
}

pub fn run(args: Args) -> Outcome {
    let (name, data) = match &args.file {
        Some(path) => (path.display().to_string(), open(path)?),
        None => ("generated data".into(), generate()?),
    };
    output::line(format!(
        "On each transport, a server process pulls {name} ({}) and pushes it back.",
        Size(data.len())
    ))?;
    if cfg!(debug_assertions) {
        output::line("This is a debug build, and slow: build with --release for true figures.")?;
    }
    let titles = ["latency us", "calls/s", "pull MiB/s", "push MiB/s", "file MiB/s", "bytes"];
    output::line(format!("\n{:<9}{}", "transport", output::cells(titles)))?;
    let mut failed = Vec::new();
    for (scheme, _) in TRANSPORTS {
        let row = match available(scheme).map(|()| demonstrate(scheme, &data)) {
            Ok(Ok(figures)) => output::cells(figures),
            Ok(Err(error)) => {
                failed.push(scheme);
                format!(" FAILED: {error}")
            }
            Err(_) => " not available here; \"petasos info\" says why".into(),
        };
        output::line(format!("{scheme:<9}{row}"))?;
    }
    if !failed.is_empty() {
        return Err(Error::other(format!("the demo failed on {}", failed.join(", "))).into());
    }
    Ok(())
}

fn open(path: &Path) -> Result<FileRange> {
    let unusable = |cause: &dyn std::fmt::Display| usage(format!("{}: {cause}", path.display()));
    // Opening a named pipe would wait for its writer.
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(unusable(&"it is not a regular file"));
    }
    File::open(path).and_then(FileRange::whole).map_err(|error| unusable(&error))
}

fn generate() -> Result<FileRange> {
    let file = memfd_create("petasos-demo", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
    let mut data = FileRange::new(File::from(file), 0..GENERATED);
    data.fill(0..GENERATED, Pattern::of(0))?;
    Ok(data)
}

fn demonstrate(scheme: &str, data: &FileRange) -> Result<[String; 6]> {
    let mut server = Server::start(scheme)?;
    // A server that has stopped answering might never end by itself.
    server.addr().and_then(|addr| figures(&addr, data)).inspect_err(|_| drop(server.0.kill()))
}

fn figures(addr: &str, data: &FileRange) -> Result<[String; 6]> {
    let client = ClientOptions::default().client(addr)?;
    let measure = |test| {
        let (report, result) = Plan { length: EACH_FIGURE, ..Plan::new(test) }.run(&client);
        result.map(|()| report)
    };
    Ok([
        format!("{:.2}", measure(Test::Latency)?.p50_us),
        format!("{:.0}", measure(Test::Rate)?.ops_per_s),
        format!("{:.0}", measure(Test::Pull)?.mib_per_s),
        format!("{:.0}", measure(Test::Push)?.mib_per_s),
        format!("{:.0}", there_and_back(&client, data)?),
        "identical".into(),
    ])
}

/// Fails unless every byte comes back. Returns how many MiB of the file did so in a second.
fn there_and_back(client: &Client, data: &FileRange) -> Result<f64> {
    let source = client.engine.expose_read(data.clone())?;
    let pool = client.engine.pool(1, WINDOW)?;
    let (mut expected, mut time) = (vec![0; WINDOW], Duration::ZERO);
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}");
    let bar = ProgressBar::new(data.len()).with_style(style.map_err(Error::other)?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    for start in (0..data.len().max(1)).step_by(WINDOW) {
        let len = (data.len() - start).min(WINDOW as u64);
        let mut buffer = pool.get().wait()?;
        buffer.set_len(len as usize);
        // What the last window left must not pass for this one's bytes.
        Pattern::of(0).inverse().fill(start, &mut buffer);
        let (sink, began) = (client.engine.expose_write(buffer)?, Instant::now());
        let handles = (source.handle().slice(start..start + len)?, sink.handle());
        client.server.call(COPY, &handles).wait()?;
        let returned = sink.reclaim().wait()?;
        time += began.elapsed();
        let expected = &mut expected[..len as usize];
        data.file().read_exact_at(expected, start)?;
        compare(start, &returned, expected)?;
        bar.inc(len);
    }
    Ok(data.len() as f64 / f64::from(1 << 20) / time.as_secs_f64())
}

/// A `petasos serve` of our own, which ends when this is dropped or this process dies.
struct Server(Child);

impl Server {
    fn start(scheme: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--until-stdin-ends", &format!("{scheme}://")]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        child.map(Self).map_err(|error| Error::from(error).context("cannot start the server"))
    }

    fn addr(&mut self) -> Result<String> {
        let first = self.0.stdout.take().and_then(|out| BufReader::new(out).lines().next());
        Ok(first.ok_or_else(|| Error::other("the server ended before it listened"))??)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.0.wait();
    }
}
