//! Records the samples on its command line, and prints the mean of all samples so far.

use petasos::Engine;
use tally::{RECORD, SUMMARY};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::new()?;
    let server = engine.peer_from_file("tally.addr")?.retrying();

    for sample in std::env::args().skip(1) {
        server.call(RECORD, &("heat".into(), sample.parse()?)).wait()?;
    }
    let heat = server.call(SUMMARY, &("heat".into(), 1)).wait()?;
    println!("{} samples, mean {}", heat.count, heat.sum / heat.count as f64);
    Ok(())
}
