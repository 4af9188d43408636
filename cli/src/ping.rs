//! `petasos ping`: round trips, one a line.

use std::time::{Duration, Instant};

use clap::value_parser;

use crate::options::ClientOptions;
use crate::output::{self, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// The server's address, or @FILE for the address in a file
    target: String,
    /// How many round trips to make
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u64).range(1..))]
    count: u64,
    #[command(flatten)]
    client: ClientOptions,
}

pub fn run(args: Args) -> Outcome {
    let client = args.client.client(&args.target)?;
    let round_trip = || {
        let start = Instant::now();
        client.server.ping().wait().map(|()| start.elapsed())
    };
    let connecting = round_trip()?;
    let peer = client.server.info().map_or("the server".into(), |info| info.to_string());
    output::line(format!("connected to {peer} in {}", micros(connecting)))?;
    let (mut least, mut most, mut total) = (Duration::MAX, Duration::ZERO, Duration::ZERO);
    for number in 1..=args.count {
        let time = round_trip()?;
        (least, most, total) = (least.min(time), most.max(time), total + time);
        output::line(format!("reply {number}: {}", micros(time)))?;
    }
    let [least, mean, most] = [least, total.div_f64(args.count as f64), most].map(micros);
    output::line(format!("{} of {0} answered: min {least}, mean {mean}, max {most}", args.count))
}

fn micros(time: Duration) -> String {
    format!("{:.1} us", time.as_secs_f64() * 1e6)
}
