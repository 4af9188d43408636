//! Serves until it is told to stop, with the settings in `tally.toml`.

use std::time::Duration;

use petasos::{Config, Engine, addr_file};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config: Config = toml::from_str(&std::fs::read_to_string("tally.toml")?)?;
    let builder = Engine::builder().config(config).listen("shm://").listen("tcp://");
    let engine = builder.build_with(tally::serve)?;

    engine.shutdown_on_signals(Duration::from_secs(10))?;
    addr_file::write("tally.addr", engine.addr())?;
    println!("serving at {}", engine.addr());
    Ok(engine.closed().wait()?)
}
