//! Serves as one of three servers. Its argument is its rank: 0, 1 or 2.

use std::time::Duration;

use petasos::{Broadcast, Config, Engine, Group};
use tally::{SUMMARY, Summary};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rank = std::env::args().nth(1).ok_or("usage: shard RANK")?.parse()?;
    let config: Config = toml::from_str(&std::fs::read_to_string("tally.toml")?)?;
    let builder = Engine::builder().config(config).listen("shm://").listen("tcp://");
    let engine = builder.build_with(tally::serve)?;
    engine.shutdown_on_signals(Duration::from_secs(10))?;

    // New in this step.
    let group = Group::from_folder(&engine, "members", 3)?;
    group.relay(Broadcast::new(SUMMARY, Summary::merge))?;
    group.join(rank)?; // writes members/RANK.addr
    Ok(engine.closed().wait()?)
}
