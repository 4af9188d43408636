//! The measuring loop: post a batch, wait for all of it, and repeat.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use petasos::Result;

use super::Plan;
use crate::options::Client;
use crate::service::{CPU_TIME, cpu_time};

/// A warm-up is a tenth of the run but no longer than this, and at least one batch.
const WARM_UP: Duration = Duration::from_millis(100);
/// Where operations are so quick that reading the clock would show, one batch in this many is timed.
const SPARSEST_SAMPLING: u64 = 31;
const FEWEST_SAMPLED_BATCHES: u64 = 1000;

/// One kind of operation. Each of a batch has its own `slot`, counted from 0.
pub trait Workload {
    type Pending;

    fn start(&mut self, slot: usize) -> Result<Self::Pending>;

    fn finish(&mut self, slot: usize, pending: Self::Pending) -> Result<()>;

    /// Checks what can only be checked once the last operation has finished.
    fn conclude(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub enum Length {
    Operations(u64),
    Time(Duration),
}

pub struct Measurement {
    pub operations: u64,
    began: Option<Instant>,
    pub elapsed: Duration,
    /// From the start of an operation's batch until its result is taken, in nanoseconds.
    pub latencies: Histogram<u64>,
    pub client_cpu: Duration,
    pub server_cpu: Duration,
}

impl Measurement {
    pub fn new() -> Self {
        const HOUR: u64 = 3_600_000_000_000;
        Self {
            operations: 0,
            began: None,
            elapsed: Duration::ZERO,
            latencies: Histogram::new_with_max(HOUR, 3).expect("the bounds are valid"),
            client_cpu: Duration::ZERO,
            server_cpu: Duration::ZERO,
        }
    }

    /// Takes in what another thread measured meanwhile. The time runs from the first one's start to
    /// the last one's end, and each has measured the CPU time of the whole process.
    pub fn merge(&mut self, other: &Self) {
        let spans = [&*self, other].map(|it| it.began.map(|began| (began, began + it.elapsed)));
        let whole = spans.into_iter().flatten().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        if let Some((began, ended)) = whole {
            (self.began, self.elapsed) = (Some(began), ended - began);
        }
        self.operations += other.operations;
        self.latencies += &other.latencies;
        self.client_cpu = self.client_cpu.max(other.client_cpu);
        self.server_cpu = self.server_cpu.max(other.server_cpu);
    }
}

pub fn measure(
    mut workload: impl Workload,
    client: &Client,
    plan: &Plan,
    into: &mut Measurement,
) -> Result<()> {
    let (count, time) = match plan.length {
        Length::Operations(count) => (count, Duration::MAX),
        Length::Time(time) => (u64::MAX, time),
    };
    let inflight = plan.inflight as u64;
    let mut warm_up = Measurement::new();
    let bounds = Bounds { count: (count / 10).max(inflight), time: WARM_UP.min(time / 10) };
    repeat(&mut workload, inflight, bounds, 1, &mut warm_up)?;

    let batches_in_time = time.div_duration_f64(warm_up.elapsed) * warm_up.operations as f64;
    let batches = count.min(batches_in_time as u64) / inflight;
    let sampling = (batches / FEWEST_SAMPLED_BATCHES).clamp(1, SPARSEST_SAMPLING);
    let server_cpu_time = || client.server.call(CPU_TIME, &()).wait();
    let (server_before, client_before) = (server_cpu_time()?, cpu_time());
    let result = repeat(&mut workload, inflight, Bounds { count, time }, sampling, into);
    into.client_cpu = cpu_time().saturating_sub(client_before);
    result?;
    into.server_cpu = server_cpu_time()?.saturating_sub(server_before);
    workload.conclude()
}

/// Whichever is reached first ends the loop.
struct Bounds {
    count: u64,
    time: Duration,
}

fn repeat<W: Workload>(
    workload: &mut W,
    inflight: u64,
    bounds: Bounds,
    sampling: u64,
    into: &mut Measurement,
) -> Result<()> {
    let mut flying = Vec::with_capacity(inflight as usize);
    let start = Instant::now();
    let (mut now, mut untimed) = (start, 0);
    let mut batches = || {
        while into.operations < bounds.count {
            let timed = untimed == 0;
            untimed = if timed { sampling - 1 } else { untimed - 1 };
            // Where every batch is timed, one begins when the last one ended.
            let began = if timed && sampling > 1 { Instant::now() } else { now };
            for slot in 0..inflight.min(bounds.count - into.operations) as usize {
                flying.push(workload.start(slot)?);
            }
            for (slot, pending) in flying.drain(..).enumerate() {
                workload.finish(slot, pending)?;
                into.operations += 1;
                if timed {
                    now = Instant::now();
                    into.latencies.saturating_record((now - began).as_nanos() as u64);
                }
            }
            if timed && now - start >= bounds.time {
                break;
            }
        }
        Ok(())
    };
    let result = batches();
    (into.began, into.elapsed) = (Some(start), start.elapsed());
    result
}
