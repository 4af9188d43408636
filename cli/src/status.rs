//! `petasos status`: what a running server is doing.

use std::io::{self, IsTerminal};
use std::time::Duration;

use petasos::status::{Queues, RpcStatus, Status};
use serde_json::json;

use crate::options::ClientOptions;
use crate::output::{self, Outcome, Size, cells, harmless};

/// Rates come from two snapshots. The first two lie this far apart, and later ones that far.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_secs(1);
/// The most peers and calls that are shown as text.
const ROWS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The server's address, or @FILE for the address in a file
    target: String,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print it again each second until interrupted, also after the server has restarted
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    client: ClientOptions,
}

pub fn run(args: Args) -> Outcome {
    let client = args.client.client(&args.target)?;
    let server = match args.target.trim().strip_prefix('@') {
        Some(file) => client.engine.peer_from_file(file)?,
        None => client.server,
    };
    let (mut last, mut interval) = (server.status().wait()?, FIRST_INTERVAL);
    let mut is_away = false;
    loop {
        client.engine.sleep(interval).wait()?;
        let status = match server.status().wait() {
            Err(error) if args.watch => {
                if !std::mem::replace(&mut is_away, true) {
                    output::complain(format_args!("{error}; waiting for the server"));
                }
                last = Status::default();
                continue;
            }
            status => status?,
        };
        let rates = status.rpcs.iter().map(|rpc| rate(rpc, &status, &last));
        if args.json {
            let mut object = json!(status);
            for (index, rate) in rates.enumerate() {
                object["rpcs"][index]["calls_per_second"] = json!(rate);
            }
            output::json(&object)?;
        } else {
            let clear = if args.watch && io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
            output::line(format!("{clear}{}\n", report(&status, rates).join("\n")))?;
        }
        if !args.watch {
            return Ok(());
        }
        (last, interval, is_away) = (status, INTERVAL, false);
    }
}

/// A server that has restarted counts from its start.
fn rate(rpc: &RpcStatus, status: &Status, last: &Status) -> f64 {
    let start = Status::default();
    let last = if last.uptime_seconds < status.uptime_seconds { last } else { &start };
    let is_same = |it: &&RpcStatus| {
        (&it.name, it.service, it.version) == (&rpc.name, rpc.service, rpc.version)
    };
    let before = last.rpcs.iter().find(is_same).map_or(0, |it| it.calls);
    rpc.calls.saturating_sub(before) as f64 / (status.uptime_seconds - last.uptime_seconds)
}

fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

fn row(name: &str, values: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    format!("{:<36}{}", harmless(name), cells(values))
}

fn report(status: &Status, rates: impl Iterator<Item = f64>) -> Vec<String> {
    let Status { version, uptime_seconds, cores, counters, .. } = status;
    let up = humantime::format_duration(Duration::from_secs(*uptime_seconds as u64));
    let mut lines = vec![
        format!("Petasos {}, up {up}, cores {cores}, links {}", harmless(version), counters.links),
        format!(
            "calls refused {}, handlers that blocked {}, bytes received {}, sent {}, quarantined {}",
            counters.calls_refused,
            counters.handlers_blocked,
            counters.bytes_received,
            counters.bytes_sent,
            counters.quarantined_bytes,
        ),
        String::new(),
        row("rpc", ["calls", "errors", "calls/s", "mean", "p50", "p99"]),
    ];
    lines.extend(status.rpcs.iter().zip(rates).map(|(rpc, rate)| {
        let name = match (rpc.service, rpc.version) {
            (0, 1) => rpc.name.clone(),
            (service, 1) => format!("{} (service {service})", rpc.name),
            (service, version) => format!("{} (service {service}, version {version})", rpc.name),
        };
        let counts = [rpc.calls.to_string(), rpc.errors.to_string(), format!("{rate:.1}")];
        row(
            &name,
            counts
                .into_iter()
                .chain([rpc.mean_seconds, rpc.p50_seconds, rpc.p99_seconds].map(time)),
        )
    }));

    let Queues {
        places,
        places_used,
        waiting_for_place,
        workers,
        workers_used,
        waiting_for_worker,
        ..
    } = status.queues;
    lines.extend([String::new(), row("queue", ["in use", "of", "waiting"])]);
    lines.push(row("places for calls", [places_used, places, waiting_for_place]));
    lines.push(row("workers", [workers_used, workers, waiting_for_worker]));
    lines.extend(status.pools.iter().map(|pool| {
        let name = format!("pool of {} buffers", Size(pool.buffer_size));
        row(&name, [pool.count.saturating_sub(pool.available), pool.count, pool.waiting])
    }));

    lines.push(String::new());
    let (Some(peers), Some(calls)) = (&status.peers, &status.calls) else {
        lines.push("peers and calls are hidden: ask as the server's user over shm, or see its status_audience".into());
        return lines;
    };
    lines.push(row("busiest peers", ["id", "uid", "calls"]));
    lines.extend(peers.iter().take(ROWS).map(|peer| {
        let uid = peer.uid.map_or("-".into(), |uid| uid.to_string());
        row(&peer.remote, [peer.id.to_string(), uid, peer.serving.to_string()])
    }));
    lines.extend([String::new(), row("oldest calls", ["age", "time left"]) + "  caller"]);
    lines.extend(calls.iter().take(ROWS).map(|call| {
        let times = [call.age_seconds, call.remaining_seconds].map(time);
        format!("{}  {}", row(&call.rpc, times), harmless(&call.remote))
    }));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(uptime: f64, calls: u64) -> Status {
        let rpcs = json!([{"name": "a\x1b[2J", "calls": calls}]);
        let calls = json!([{"rpc": "\x1b", "remote": "\n"}]);
        let status = json!({"version": "\x1b", "uptime_seconds": uptime, "rpcs": rpcs, "calls": calls, "peers": calls});
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn rate_is_that_since_the_last_snapshot_or_since_a_restart() {
        let now = status(4.0, 100);
        assert_eq!(
            [status(2.0, 40), status(9.0, 7)].map(|last| rate(&now.rpcs[0], &now, &last)),
            [30.0, 25.0]
        );
    }

    #[test]
    fn server_cannot_drive_a_terminal() {
        let lines = report(&status(1e300, 1), [1.0].into_iter());
        assert!(
            lines.concat().contains("a\\u{1b}[2J") && !lines.concat().contains(char::is_control)
        );
    }
}
