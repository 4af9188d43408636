//! An engine's statistics in Prometheus's text format. It needs the feature `metrics`.
//!
//! ```
//! let engine = petasos::Engine::new()?;
//! let exporter = petasos::metrics::Exporter::start(&engine, "127.0.0.1:0")?;
//! println!("see http://{}/metrics", exporter.addr());
//! assert!(petasos::metrics::render(&engine)?.contains("petasos_links 0"));
//! # Ok::<(), petasos::Error>(())
//! ```
//!
//! The only labels are the names and numbers of the engine's own handlers. No peer can add one.

mod exporter;

use petasos_na::{Error, Result};
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

pub use self::exporter::Exporter;
use crate::engine::{EngineHandle, RpcStats};
use crate::status::{PoolStatus, Queues};

/// The page that an [`Exporter`] serves, for a program that has an HTTP server of its own.
pub fn render(engine: &EngineHandle) -> Result<String> {
    let (status, rpcs) = (engine.status_of_itself(), engine.stats().rpcs);
    let pools = |count: fn(&PoolStatus) -> u64| status.pools.iter().map(count).sum();
    let Queues {
        places_used,
        places,
        waiting_for_place,
        workers_used,
        workers,
        waiting_for_worker,
    } = status.queues;
    let levels = [
        ("places", "The limit on calls that run at once.", places),
        ("places_used", "Calls that run.", places_used),
        ("waiting_for_place", "Calls that wait to run.", waiting_for_place),
        ("workers", "Threads for blocking handlers.", workers),
        ("workers_used", "Those of them in use.", workers_used),
        ("waiting_for_worker", "Calls that wait for a worker.", waiting_for_worker),
        ("pool_buffers", "Buffers of all pools.", pools(|pool| pool.count)),
        ("pool_buffers_available", "Those of them that are free.", pools(|pool| pool.available)),
        ("waiting_for_buffer", "Operations that wait for a buffer.", pools(|pool| pool.waiting)),
    ];
    let totals = status.counters.totals().map(|(name, help, value)| {
        family(&format!("{name}_total"), help, MetricType::COUNTER, [counter(value)])
    });
    let levels = (status.counters.levels().chain(levels))
        .map(|(name, help, value)| family(name, help, MetricType::GAUGE, [gauge(value)]));
    let by_rpc = |name, help, kind, metric: fn(&RpcStats) -> Metric| {
        family(name, help, kind, rpcs.iter().map(|rpc| labelled(metric(rpc), rpc)))
    };
    let handlers = [
        by_rpc("rpc_calls_total", "Calls answered.", MetricType::COUNTER, |it| counter(it.calls)),
        by_rpc("rpc_errors_total", "Calls answered with an error.", MetricType::COUNTER, |it| {
            counter(it.errors)
        }),
        by_rpc(
            "rpc_duration_seconds",
            "Time from dispatch to answer; quick calls are sampled.",
            MetricType::HISTOGRAM,
            histogram,
        ),
    ];
    let families = totals.chain(levels).chain(handlers).filter(|it| !it.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&families.collect::<Vec<_>>()).map_err(Error::other)
}

fn family(
    name: &str,
    help: &str,
    kind: MetricType,
    metrics: impl IntoIterator<Item = Metric>,
) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(format!("petasos_{name}"));
    family.set_help(help.trim().into());
    family.set_field_type(kind);
    family.set_metric(metrics.into_iter().collect());
    family
}

fn counter(value: u64) -> Metric {
    let (mut counter, mut metric) = (Counter::default(), Metric::default());
    counter.set_value(value as f64);
    metric.set_counter(counter);
    metric
}

fn gauge(value: u64) -> Metric {
    let mut gauge = Gauge::default();
    gauge.set_value(value as f64);
    Metric::from_gauge(gauge)
}

fn histogram(rpc: &RpcStats) -> Metric {
    let (mut histogram, mut metric) = (Histogram::default(), Metric::default());
    let buckets = rpc.times.steps().map(|(bound, within)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound.as_secs_f64());
        bucket.set_cumulative_count(within);
        bucket
    });
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(rpc.times.count);
    histogram.set_sample_sum(rpc.times.sum.as_secs_f64());
    metric.set_histogram(histogram);
    metric
}

fn labelled(mut metric: Metric, rpc: &RpcStats) -> Metric {
    let labels = [
        ("rpc", rpc.name.into()),
        ("service", rpc.service.to_string()),
        ("version", rpc.version.to_string()),
    ];
    let labels = labels.map(|(name, value)| {
        let mut label = LabelPair::default();
        label.set_name(name.into());
        label.set_value(value);
        label
    });
    metric.set_label(labels.into());
    metric
}
