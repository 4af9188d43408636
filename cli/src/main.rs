//! The `petasos` program. It uses only the library's public API.
#![forbid(unsafe_code)]

mod call;
mod demo;
mod doctor;
mod info;
mod log;
mod options;
mod output;
mod pattern;
mod perf;
mod ping;
mod serve;
mod service;
mod settings;
mod status;

use std::process::ExitCode;

use clap::Parser;

/// RPC and bulk transfer for HPC data services.
#[derive(Parser)]
#[command(name = "petasos", version, after_help = AFTER_HELP)]
enum Command {
    /// Start a server, move a file to it and back, and measure each transport that works here
    Demo(demo::Args),
    /// Serve the built-in echo, pull, push and atomic RPCs
    Serve(serve::Args),
    /// Make round trips to any server
    Ping(ping::Args),
    /// Show what any server is doing: its RPCs, queues, pools, peers and oldest calls
    Status(status::Args),
    /// Call any handler with JSON, and print its reply as JSON
    Call(call::Args),
    /// Measure calls, transfers or atomics against a server
    Perf(perf::Args),
    /// List the transports, and which of them work on this host
    Info,
    /// Check this host, and the way to a server, and say how to cure what is wrong
    Doctor(doctor::Args),
}

const AFTER_HELP: &str = "Exit status: 0 success, 1 failure, 2 usage.
PETASOS_LOG sets what is logged to standard error: off, error, warn (default), info, debug, trace.";

fn main() -> ExitCode {
    let command = Command::parse();
    output::conclude(log::install().map_err(Into::into).and_then(|()| match command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Ping(args) => ping::run(args),
        Command::Status(args) => status::run(args),
        Command::Call(args) => call::run(args),
        Command::Perf(args) => perf::run(args),
        Command::Info => info::run(),
        Command::Doctor(args) => doctor::run(args),
    }))
}
