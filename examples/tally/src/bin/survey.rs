//! Spreads the samples of twelve sensors over three servers, and prints the mean of them all.

use petasos::{Array, Broadcast, Engine, Group};
use tally::{RECORD_MANY, SUMMARY, Summary};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::new()?;
    let group = Group::from_folder(&engine, "members", 3)?.retrying();
    group.ready().wait()?;

    for sensor in 1..=12 {
        let samples = engine.expose_read(Array::new(vec![f64::from(sensor); 100_000]))?;
        let server = group.member_for(format!("sensor {sensor}"))?;
        server.call(RECORD_MANY, &("heat".into(), samples.handle())).wait()?;
    }

    let everywhere = Broadcast::new(SUMMARY, Summary::merge);
    let heat = group.broadcast(everywhere, &("heat".into(), 0)).wait()?.complete()?;
    println!("{} samples, mean {}", heat.count, heat.sum / heat.count as f64);
    Ok(())
}
