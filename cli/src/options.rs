//! The options that several commands share, and the engines that they build.

use std::path::PathBuf;
use std::time::Duration;

use petasos::{Config, Engine, Peer, Result, addr_file};

use crate::settings;

#[derive(clap::Args, Default)]
pub struct EngineOptions {
    /// Read the engine's settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Never sleep while waiting: the lowest latency, for a whole core
    #[arg(long)]
    spin: bool,
}

impl EngineOptions {
    pub fn config(&self) -> Result<Config> {
        let mut config =
            self.config.as_deref().map(settings::read).transpose()?.unwrap_or_default();
        config.spin |= self.spin;
        Ok(config)
    }
}

#[derive(clap::Args, Default)]
pub struct ClientOptions {
    /// The limit for each call, and for an address file to appear, such as 2s or 500ms [default: 30s]
    #[arg(long, value_name = "T", value_parser = timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    engine: EngineOptions,
}

/// An engine, and the server that it calls.
pub struct Client {
    pub server: Peer,
    pub engine: Engine,
}

impl ClientOptions {
    /// `target` is an address, or `@FILE`. The link is made by the first call.
    pub fn client(&self, target: &str) -> Result<Client> {
        self.client_with(target, 1)
    }

    /// The same with a core for each of so many `links`, which the program's threads get in turn.
    pub fn client_with(&self, target: &str, links: usize) -> Result<Client> {
        let mut config = self.engine.config()?;
        config.cores = links;
        config.limits.timeout = self.timeout.unwrap_or(config.limits.timeout);
        let addr = addr_file::resolve(target, config.limits.timeout)?;
        // A second thread would only compete for the spinning one's core.
        let background = !config.spin || links > 1 || !config.cpus.is_empty();
        let engine = Engine::builder().background(background).config(config).build()?;
        Ok(Client { server: engine.peer(addr)?, engine })
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(time) if time >= Duration::from_millis(1) => Ok(time),
        Ok(_) => Err("it must be at least 1ms".into()),
        Err(error) => Err(error.to_string()),
    }
}
