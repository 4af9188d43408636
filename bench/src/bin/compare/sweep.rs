//! Every size against Mercury, both spinning: one call at a time, and up to 16 transfers.

use std::path::PathBuf;
use std::time::Duration;

use petasos_bench::Result;
use petasos_bench::summary::{Misses, heading, size};

use crate::Options;
use crate::contender::{Contender, Petasos, Waiting};
use crate::mercury::Mercury;
use crate::plot::{self, Line, Panel};
use crate::rounds::{COSTS, race};
use crate::work::{Kind, MIB, Work};

const ROUNDS: u32 = 3;
const PERIOD: Duration = Duration::from_millis(100);
const LARGEST_CALL: u64 = 4 * MIB;
/// Large transfers are fewer at a time, so that they take no more memory than this, or than one.
const WORKING_SET: u64 = 16 * MIB;

#[derive(clap::Args)]
pub struct Args {
    /// Draw latency.svg and bandwidth.svg in this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// The sizes, which Mercury wants to be powers of two; calls stop at 4MiB
    #[arg(long, value_delimiter = ',', value_parser = power_of_two)]
    #[arg(default_value = "8,64,512,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,32MiB,256MiB")]
    sizes: Vec<u64>,
}

fn power_of_two(text: &str) -> Result<u64> {
    let size = Some(petasos::parse_size(text)?).filter(|size| size.is_power_of_two());
    Ok(size.ok_or("it is not a power of two")?)
}

pub fn run(options: &Options, args: &Args, misses: &mut Misses) -> Result<()> {
    println!("Petasos's calls carry the bytes both ways, and Mercury's one way.");
    let [p99, cpu] = COSTS;
    heading(&["work", "size", "Petasos", p99, cpu, "Mercury", "ratio", "holds"]);
    let (mut latency, mut bandwidth) = (Vec::new(), Vec::new());
    for (scheme, mercury) in [("shm", Mercury::SM), ("tcp", Mercury::TCP)] {
        let petasos = Contender::Petasos(Petasos::new(scheme, Waiting::Spinning));
        let mut contenders = vec![petasos, Contender::Mercury(mercury)];
        contenders.retain(|contender| contender.is_available(options));
        let mut sweep = Sweep { options, sizes: &args.sizes, scheme, contenders, misses };
        latency.push(sweep.panel(&[(Kind::Call, "call")]));
        bandwidth.push(sweep.panel(&[(Kind::Pull, "pull"), (Kind::Push, "push")]));
    }
    if let Some(folder) = &args.plots {
        std::fs::create_dir_all(folder)?;
        let latency = plot::draw("Round trip in µs (lower is better)", &latency)?;
        std::fs::write(folder.join("latency.svg"), latency)?;
        let bandwidth = plot::draw("Bandwidth in MiB/s (higher is better)", &bandwidth)?;
        std::fs::write(folder.join("bandwidth.svg"), bandwidth)?;
    }
    Ok(())
}

/// The sweep of one transport.
struct Sweep<'a> {
    options: &'a Options,
    sizes: &'a [u64],
    scheme: &'static str,
    contenders: Vec<Contender>,
    misses: &'a mut Misses,
}

impl Sweep<'_> {
    fn panel(&mut self, kinds: &[(Kind, &str)]) -> Panel {
        let mut lines = Vec::new();
        for &(kind, verb) in kinds {
            let mut pair =
                [("Petasos", plot::BLUE), ("Mercury", plot::ORANGE)].map(|(who, colour)| {
                    let dashed = kind == Kind::Push;
                    Line { label: format!("{who} {verb}"), colour, dashed, points: Vec::new() }
                });
            let name = format!("{}, {verb}", self.scheme);
            let wanted = name.contains(&self.options.only);
            for work in self.sizes.iter().filter(|_| wanted).filter_map(|size| work(kind, *size)) {
                if let Err(error) = self.measure(&name, work, &mut pair) {
                    self.misses.judge(false, format_args!("{name}, {}: {error}", size(work.size)));
                }
            }
            lines.extend(pair.into_iter().filter(|line| !line.points.is_empty()));
        }
        Panel { title: self.scheme, lines }
    }

    /// Prints a row, and adds a point to each contender's line.
    fn measure(&mut self, name: &str, work: Work, lines: &mut [Line]) -> Result<()> {
        let rounds = self.options.rounds.unwrap_or(ROUNDS);
        let all = race(self.options, work, self.contenders.clone(), rounds, PERIOD)?;
        let size = size(work.size);
        let against = all.get(1).map_or("| |".into(), |mercury| {
            let ratio = all[0].ratio(mercury);
            let what = format_args!("{name}, {size}: {:.2}x Mercury", ratio.median());
            let holds = self.misses.judge(ratio.median() >= 1.0, what);
            format!("{} | {ratio} | {holds}", mercury.cell())
        });
        println!("| {name} | {} x {size} | {} | {against} |", work.inflight, all[0].cells());
        for (line, series) in lines.iter_mut().zip(all) {
            line.points.push((work.size, series.figure().median()));
        }
        Ok(())
    }
}

fn work(kind: Kind, size: u64) -> Option<Work> {
    let inflight = match kind {
        Kind::Call if size > LARGEST_CALL => return None,
        Kind::Call => 1,
        Kind::Pull | Kind::Push => (WORKING_SET / size).clamp(1, Work::PULL.inflight),
    };
    Some(Work { kind, size, inflight })
}
