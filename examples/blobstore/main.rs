//! `blobstore`: a daemon that keeps named blobs as plain files, and its client.
//!
//! Read `protocol` first, then `server` and `client`. `folder` states what is on disk.
//!
//! The daemon has no accounts: whoever can reach it can read and change every blob, and can have it
//! connect to the address in a handle. Listen only where every host is trusted.

mod client;
mod folder;
mod protocol;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Keeps named blobs as plain files. A TARGET is a daemon's address, or @FILE for its address file.
#[derive(Parser)]
#[command(name = "blobstore", version)]
enum Command {
    /// Serves the blobs in DIR until SIGINT or SIGTERM, and first prints its address.
    Serve(server::Options),
    /// Stores FILE as the blob NAME, in place of any earlier one.
    Put { target: String, name: String, file: PathBuf },
    /// Writes the blob NAME to FILE, which stays as it was if that fails.
    Get { target: String, name: String, file: PathBuf },
    /// Prints a line for each blob: its name, a tab, and its size in bytes.
    List { target: String },
    /// Deletes the blob NAME.
    Delete { target: String, name: String },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(options) => server::serve(options),
        Command::Put { target, name, file } => client::put(&target, name, &file),
        Command::Get { target, name, file } => client::get(&target, name, &file),
        Command::List { target } => client::list(&target),
        Command::Delete { target, name } => client::delete(&target, name),
    };
    result
        .inspect_err(|error| eprintln!("blobstore: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
