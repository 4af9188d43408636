//! The figures of one measurement, as a table's row or as JSON.

use std::fmt::Display;
use std::time::Duration;

use petasos::Error;
use serde::Serialize;

use super::measure::Measurement;
use super::{Memory, Plan, Test};
use crate::options::Client;
use crate::output::{self, Outcome, Size};

#[derive(Serialize)]
pub struct Report {
    test: Test,
    transport: Option<String>,
    size: u64,
    inflight: usize,
    links: usize,
    threads: usize,
    work_us: f64,
    memory: Option<Memory>,
    offset: u64,
    verified: bool,
    ops: u64,
    errors: u64,
    seconds: f64,
    pub ops_per_s: f64,
    pub mib_per_s: f64,
    mean_us: f64,
    pub p50_us: f64,
    p99_us: f64,
    max_us: f64,
    cpu_us_per_op: f64,
    server_cpu_us_per_op: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Report {
    pub fn new(plan: &Plan, client: &Client, found: &Measurement, error: Option<&Error>) -> Self {
        let (ops, latencies) = (found.operations, &found.latencies);
        let ops_per_s = if ops == 0 { 0.0 } else { ops as f64 / found.elapsed.as_secs_f64() };
        let quantile = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e3;
        let each = |time: Duration| (time.as_nanos() / u128::from(ops.max(1))) as f64 / 1e3;
        Self {
            test: plan.test,
            transport: client.server.info().map(|info| info.transport().into()),
            size: plan.size,
            inflight: plan.inflight,
            links: plan.links,
            threads: plan.threads,
            work_us: plan.work.unwrap_or_default().as_secs_f64() * 1e6,
            memory: matches!(plan.test, Test::Pull | Test::Push).then_some(plan.memory),
            offset: plan.offset,
            verified: plan.verify && error.is_none(),
            ops,
            errors: error.is_some().into(),
            seconds: found.elapsed.as_secs_f64(),
            ops_per_s,
            mib_per_s: ops_per_s * plan.size as f64 / f64::from(1 << 20),
            mean_us: latencies.mean().round() / 1e3,
            p50_us: quantile(0.5),
            p99_us: quantile(0.99),
            max_us: quantile(1.0),
            cpu_us_per_op: each(found.client_cpu),
            server_cpu_us_per_op: each(found.server_cpu),
            error: error.map(Error::to_string),
        }
    }

    pub fn print(&self, with_heading: bool) -> Outcome {
        if with_heading {
            let transport = self.transport.as_deref().unwrap_or("a link that has ended");
            let verified = if self.verified { ", verified" } else { "" };
            let Self { inflight, threads, links, .. } = self;
            let each = match threads {
                1 => String::new(),
                _ => format!(" on each of {threads} threads, links: {links}"),
            };
            output::line(format!("over {transport}, {inflight} in flight{each}{verified}"))?;
            let titles =
                ["ops", "ops/s", "MiB/s", "mean us", "p50 us", "p99 us", "cpu us", "srv cpu us"];
            row("size", titles)?;
        }
        row(
            Size(self.size),
            [
                self.ops.to_string(),
                format!("{:.0}", self.ops_per_s),
                format!("{:.1}", self.mib_per_s),
                format!("{:.2}", self.mean_us),
                format!("{:.2}", self.p50_us),
                format!("{:.2}", self.p99_us),
                format!("{:.2}", self.cpu_us_per_op),
                format!("{:.2}", self.server_cpu_us_per_op),
            ],
        )
    }
}

fn row(size: impl Display, cells: [impl Display; 8]) -> Outcome {
    output::line(format!("{size:>12}{}", output::cells(cells)))
}
