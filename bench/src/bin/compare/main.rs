//! Measures Petasos beside Mercury, UCX, tarpc, tonic and the bare mechanisms, and prints Markdown.
//! It exits with status 1 if a target is missed.
//!
//! ```text
//! cargo build --release -p petasos-cli -p petasos-bench
//! cargo build --release --example mercury_perf
//! cargo build --release --manifest-path bench/rivals/Cargo.toml
//! target/release/compare --mercury DIR --rivals bench/rivals/target/release/petasos-rivals
//! target/release/compare sweep --mercury DIR --plots docs
//! target/release/compare cliffs
//! ```
//!
//! [`rounds`] has the method, and each contender's module says how its work differs from Petasos's.

mod bare;
mod cliffs;
mod contender;
mod mapping;
mod mercury;
mod plot;
mod rounds;
mod sweep;
mod table;
mod ucx;
mod work;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand, value_parser};
use petasos_bench::Result;
use petasos_bench::process::Cores;
use petasos_bench::summary::Misses;

/// Measures Petasos beside its peers. Without a command, prints the table of targets.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// The folder of a Mercury build, with its performance tests
    #[arg(long, value_name = "DIR", global = true, value_parser = mercury::programs)]
    mercury: Option<PathBuf>,
    /// The program built from bench/rivals, for the rows on tokio
    #[arg(long, value_name = "PATH", global = true, value_parser = existing)]
    rivals: Option<PathBuf>,
    /// How often everything is measured [default: 5; 3 for a sweep]
    #[arg(long, value_name = "N", global = true, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Measure only the rows whose name contains this
    #[arg(long, value_name = "SUBSTRING", global = true, default_value = "")]
    only: String,
    #[command(flatten)]
    cores: Cores,
}

#[derive(Subcommand)]
enum Command {
    /// Calls, pulls and pushes of every size, against Mercury
    Sweep(sweep::Args),
    /// Where speed could collapse: beside a transfer, on busy cores, with threads, unaligned
    Cliffs,
    #[command(subcommand, hide = true)]
    Bare(bare::Role),
    #[command(subcommand, hide = true)]
    Cliff(cliffs::Role),
}

fn main() -> ExitCode {
    run(Args::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(Args { command, options }: Args) -> Result<ExitCode> {
    let mut misses = Misses::default();
    match command {
        None => table::run(&options, &mut misses),
        Some(Command::Sweep(args)) => sweep::run(&options, &args, &mut misses)?,
        Some(Command::Cliffs) => cliffs::run(&options, &mut misses)?,
        Some(Command::Bare(role)) => return role.play().map(|()| ExitCode::SUCCESS),
        Some(Command::Cliff(role)) => return role.play().map(|()| ExitCode::SUCCESS),
    }
    Ok(misses.conclude())
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(path)
}
