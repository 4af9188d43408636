//! The method: contenders take turns, and are compared only within a round.
//!
//! A virtual machine's cores change from second to second, and a figure with them. So each round
//! measures Petasos between its two main rivals, every other round runs backwards, and a ratio is the
//! median of the rounds' ratios. Every measurement starts its processes afresh.

use std::time::Duration;

use petasos_bench::Result;
use petasos_bench::summary::{Misses, Samples, heading, rounded};

use crate::Options;
use crate::contender::Contender;
use crate::work::{Figures, Work};

/// How long one measurement of a table takes.
const PERIOD: Duration = Duration::from_millis(300);
pub const ROUNDS: u32 = 5;

/// One contender's figures, round by round.
pub struct Series {
    contender: Contender,
    work: Work,
    /// What it is expected to reach, which sets the length of its next run.
    ops_per_s: f64,
    rounds: Vec<Figures>,
}

impl Series {
    fn new(contender: Contender, work: Work) -> Self {
        // A low guess, since a run that is too short costs little.
        let ops_per_s = 1.0 / (200e-6 / work.inflight as f64 + work.size as f64 / 2e9);
        Self { contender, work, ops_per_s, rounds: Vec::new() }
    }

    /// Not every contender can be given a time, so a run that proves too short is done again.
    fn measure(&mut self, options: &Options, period: Duration) -> Result<()> {
        let (period, inflight) = (period.as_secs_f64(), self.work.inflight);
        loop {
            let count = ((self.ops_per_s * period) as u64 / inflight).max(2) * inflight;
            let figures = self.contender.measure(options, self.work, count)?;
            if !figures.ops_per_s.is_normal() {
                return Err(format!("{} reported no rate", self.contender).into());
            }
            self.ops_per_s = figures.ops_per_s;
            if count as f64 / figures.ops_per_s >= period / 3.0 {
                self.rounds.push(figures);
                return Ok(());
            }
        }
    }

    /// In the unit of the work.
    pub fn figure(&self) -> Samples {
        self.rounds.iter().map(|figures| self.work.figure(figures.ops_per_s)).collect()
    }

    /// How many times as fast as `other` it was.
    pub fn ratio(&self, other: &Self) -> Samples {
        let pairs = self.rounds.iter().zip(&other.rounds);
        pairs.map(|(ours, theirs)| ours.ops_per_s / theirs.ops_per_s).collect()
    }

    /// The cells for its figure and for [`COSTS`].
    pub fn cells(&self) -> String {
        let median = |field: fn(&Figures) -> Option<f64>| {
            let samples: Option<Samples> = self.rounds.iter().map(field).collect();
            samples.map_or("–".into(), |samples| rounded(samples.median()))
        };
        let (client, server) =
            (median(|it| it.cpu_us_per_op), median(|it| it.server_cpu_us_per_op));
        format!("{} | {} | {client} + {server}", self.cell(), median(|it| it.p99_us))
    }

    pub fn cell(&self) -> String {
        format!("{} {}", self.figure(), self.work.unit())
    }
}

pub const COSTS: [&str; 2] = ["p99, µs", "CPU each, client + server, µs"];

/// Measures each contender in each round, and returns their series in the same order.
pub fn race(
    options: &Options,
    work: Work,
    contenders: impl IntoIterator<Item = Contender>,
    rounds: u32,
    period: Duration,
) -> Result<Vec<Series>> {
    let mut all: Vec<_> = contenders.into_iter().map(|it| Series::new(it, work)).collect();
    let mut order: Vec<_> = all.iter_mut().collect();
    if let [first, second, ..] = &mut order[..] {
        std::mem::swap(first, second);
    }
    for _ in 0..rounds {
        order.iter_mut().try_for_each(|series| series.measure(options, period))?;
        order.reverse();
    }
    Ok(all)
}

/// One piece of work, for a subject and for those that it is compared with.
pub struct Row {
    name: String,
    work: Work,
    subject: Contender,
    /// Each with the ratio that the subject must reach, if there is one.
    others: Vec<(Contender, Option<f64>)>,
}

impl Row {
    pub fn new(name: impl Into<String>, work: Work, subject: Contender) -> Self {
        Self { name: name.into(), work, subject, others: Vec::new() }
    }

    pub fn at_least(mut self, ratio: f64, other: Contender) -> Self {
        self.others.push((other, Some(ratio)));
        self
    }

    pub fn beside(mut self, other: Contender) -> Self {
        self.others.push((other, None));
        self
    }

    fn print(mut self, options: &Options, misses: &mut Misses) -> Result<()> {
        self.others.retain(|(other, _)| other.is_available(options));
        let contenders = [self.subject].into_iter().chain(self.others.iter().map(|it| it.0));
        let all = race(options, self.work, contenders, options.rounds.unwrap_or(ROUNDS), PERIOD)?;
        let mut start = format!("{} | {}", self.name, all[0].cells());
        if self.others.is_empty() {
            println!("| {start} | | | | | |");
        }
        for ((other, target), theirs) in self.others.iter().zip(&all[1..]) {
            let ratio = all[0].ratio(theirs);
            let verdict = target.map_or("|".into(), |target| {
                let (ratio, name) = (ratio.median(), &self.name);
                let what = format_args!("{name}: {ratio:.2}x {other}, short of {target:.2}x");
                format!("{target:.2} | {}", misses.judge(ratio >= target, what))
            });
            println!("| {start} | {other} | {} | {ratio} | {verdict} |", theirs.cell());
            start = "| | |".into();
        }
        Ok(())
    }
}

/// Measures and prints the rows that were asked for. One that fails does not stop the rest.
pub fn print_table(options: &Options, mut rows: Vec<Row>, misses: &mut Misses) {
    rows.retain(|row| row.name.contains(&options.only) && row.subject.is_available(options));
    if rows.is_empty() {
        return;
    }
    println!("Medians, with the range in brackets. A ratio above 1 means that Petasos is faster.");
    let [p99, cpu] = COSTS;
    heading(&["work", "Petasos", p99, cpu, "against", "its figure", "ratio", "at least", "holds"]);
    for row in rows {
        let name = row.name.clone();
        if let Err(error) = row.print(options, misses) {
            misses.judge(false, format_args!("{name}: {error}"));
        }
    }
}
