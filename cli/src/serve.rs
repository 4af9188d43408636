//! `petasos serve`: the built-in service, until a signal ends it.

use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use petasos::metrics::Exporter;
use petasos::status::Audience;
use petasos::{Addr, Builder, Engine, addr_file};

use crate::options::EngineOptions;
use crate::output::{self, Outcome};
use crate::service;

/// How long calls in progress may take after a signal.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen, such as tcp://HOST:PORT or shm://NAME; port 0 or no name picks a free one
    #[arg(required = true)]
    addr: Vec<Addr>,
    /// Write the address to this file too, for clients to use as @FILE
    #[arg(long, value_name = "FILE")]
    addr_file: Option<PathBuf>,
    /// Serve from N cores, behind the one address [default: 1, or the config file's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    cores: Option<u16>,
    /// Serve Prometheus metrics at http://HOST:PORT/metrics, and say where on standard error
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// Shut down when standard input ends, so as never to outlive the parent that holds it
    #[arg(long)]
    until_stdin_ends: bool,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run(args: Args) -> Outcome {
    let mut config = args.engine.config()?;
    config.cores = args.cores.map_or(config.cores, usize::from);
    config.status_audience.get_or_insert(Audience::Loopback);
    // This thread does nothing but drive the engine, so one core that is not pinned needs no other.
    let background = config.cores > 1 || !config.cpus.is_empty();
    let builder = Engine::builder().config(config).background(background);
    let engine = args.addr.iter().fold(builder, Builder::listen).build_with(service::register)?;
    engine.shutdown_on_signals(GRACE)?;
    let exporter = args.metrics.map(|at| Exporter::start(&engine, &at)).transpose()?;
    if let Some(exporter) = &exporter {
        output::complain(format_args!("metrics are at http://{}/metrics", exporter.addr()));
    }
    if args.until_stdin_ends {
        let engine = engine.handle();
        thread::Builder::new().spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            engine.shutdown(Duration::ZERO);
        })?;
    }
    if let Some(path) = args.addr_file {
        addr_file::write(path, engine.addr())?;
    }
    output::line(engine.addr())?;
    Ok(engine.closed().wait()?)
}
