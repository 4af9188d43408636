//! The `petasos` program. It uses only the library's public API.
#![forbid(unsafe_code)]

mod log;
mod options;
mod output;
mod pattern;
mod perf;
mod serve;
mod service;
mod settings;

use std::process::ExitCode;

use clap::Parser;

/// RPC and bulk transfer for HPC data services.
#[derive(Parser)]
#[command(name = "petasos", version, after_help = AFTER_HELP)]
enum Command {
    /// Serve the built-in echo, pull, push and atomic RPCs
    Serve(serve::Args),
    /// Measure calls, transfers or atomics against a server
    Perf(perf::Args),
}

const AFTER_HELP: &str = "Exit status: 0 success, 1 failure, 2 usage.
PETASOS_LOG sets what is logged to standard error: off, error, warn (default), info, debug, trace.";

fn main() -> ExitCode {
    let command = Command::parse();
    output::conclude(log::install().map_err(Into::into).and_then(|()| match command {
        Command::Serve(args) => serve::run(args),
        Command::Perf(args) => perf::run(args),
    }))
}
