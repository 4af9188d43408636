//! Echoes 8 bytes over loopback TCP from tokio tasks, for `compare --rivals`.
//!
//! Every library gets the same: a current-thread runtime on each side, one connection with
//! `TCP_NODELAY`, and a task for each call in flight, which calls again as soon as it has its reply.

#[path = "../../src/cpu.rs"]
mod cpu;
mod with_petasos;
mod with_tarpc;
mod with_tonic;

use std::time::{Duration, Instant};

use tokio::task::{JoinSet, LocalSet};

use crate::cpu::cpu_time;
use crate::with_petasos::Driver;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LISTEN: &str = "127.0.0.1:0";
const USAGE: &str = "usage: petasos-rivals petasos|petasos-async-fd|tarpc|tonic \
                     serve|(call ADDR SERVER_PID TASKS COUNT)";

/// A connection, of which each task has a clone.
trait Echo: Clone + 'static {
    async fn echo(&mut self, value: u64) -> Result<u64>;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    LocalSet::new().run_until(run(&args)).await
}

async fn run(args: &[&str]) -> Result<()> {
    match *args {
        ["petasos", "serve"] => with_petasos::serve(Driver::Thread).await,
        ["petasos-async-fd", "serve"] => with_petasos::serve(Driver::AsyncFd).await,
        ["tarpc", "serve"] => with_tarpc::serve().await,
        ["tonic", "serve"] => with_tonic::serve().await,
        [library, "call", addr, pid, tasks, count] => {
            let plan = Plan { server: pid.parse()?, tasks: tasks.parse()?, count: count.parse()? };
            match library {
                "petasos" => plan.measure(with_petasos::connect(Driver::Thread, addr)?).await,
                "petasos-async-fd" => {
                    plan.measure(with_petasos::connect(Driver::AsyncFd, addr)?).await
                }
                "tarpc" => plan.measure(with_tarpc::connect(addr).await?).await,
                "tonic" => plan.measure(with_tonic::connect(addr).await?).await,
                _ => Err(USAGE.into()),
            }
        }
        _ => Err(USAGE.into()),
    }
}

struct Plan {
    /// The server's process id.
    server: u32,
    tasks: std::num::NonZeroU64,
    count: u64,
}

impl Plan {
    /// Prints the figures under the names that `petasos perf --json` gives them.
    async fn measure(self, client: impl Echo) -> Result<()> {
        self.call(&client, self.count / 10).await?;
        let (ours, theirs) = (cpu_time(std::process::id())?, cpu_time(self.server)?);
        let start = Instant::now();
        let mut times = self.call(&client, self.count).await?;
        let rate = times.len() as f64 / start.elapsed().as_secs_f64();
        let each = |time: Duration| time.as_secs_f64() * 1e6 / times.len() as f64;
        let ours = each(cpu_time(std::process::id())?.saturating_sub(ours));
        let theirs = each(cpu_time(self.server)?.saturating_sub(theirs));
        times.sort_unstable();
        let p99 = times[times.len() * 99 / 100].as_secs_f64() * 1e6;
        println!(
            r#"{{"ops_per_s":{rate},"p99_us":{p99},"cpu_us_per_op":{ours},"server_cpu_us_per_op":{theirs}}}"#
        );
        // Nobody needs to see the connection close in order.
        std::process::exit(0)
    }

    /// Returns how long each call took.
    async fn call(&self, client: &impl Echo, count: u64) -> Result<Vec<Duration>> {
        let mut tasks = JoinSet::new();
        for _ in 0..self.tasks.get() {
            tasks.spawn_local(call_in_turn(client.clone(), (count / self.tasks).max(1)));
        }
        Ok(tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}

async fn call_in_turn(mut client: impl Echo, count: u64) -> Result<Vec<Duration>> {
    let (mut times, mut last) = (Vec::with_capacity(count as usize), Instant::now());
    for index in 0..count {
        // Its high bits keep a variable-length encoding from shrinking it.
        let value = !index;
        if client.echo(value).await? != value {
            return Err("the echo differs from what was sent".into());
        }
        let now = Instant::now();
        times.push(now - std::mem::replace(&mut last, now));
    }
    Ok(times)
}
