//! Petasos, with default settings. The server's handler runs where the engine is driven.

use std::rc::Rc;
use std::time::Duration;

use petasos::{Builder, Engine, EngineHandle, Peer, Rpc};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Echo, LISTEN, Result};

const ECHO: Rpc<u64, u64> = Rpc::new("rivals.echo");

/// What drives the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// Its background thread, as by default.
    Thread,
    /// A task that waits on its descriptor.
    AsyncFd,
}

impl Driver {
    fn build(self, builder: Builder) -> Result<Engine> {
        let engine = builder.background(self == Self::Thread).build()?;
        if self == Self::AsyncFd {
            let engine = engine.handle();
            tokio::spawn(async move {
                let Err(error) = drive(engine).await;
                eprintln!("the engine stopped: {error}");
            });
        }
        Ok(engine)
    }
}

async fn drive(engine: EngineHandle) -> Result<std::convert::Infallible> {
    let descriptor = engine.descriptor()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
    loop {
        descriptor.readable().await?.clear_ready();
        // Like a waiting thread, it spins briefly before it sleeps.
        while engine.progress(Duration::from_micros(50))? {
            tokio::task::yield_now().await;
        }
    }
}

pub async fn serve(driver: Driver) -> Result<()> {
    let engine = driver.build(Engine::builder().listen(format!("tcp://{LISTEN}")))?;
    engine.register(ECHO, async |_, value| Ok(value))?;
    println!("{}", engine.addr());
    Ok(engine.closed().await?)
}

#[derive(Clone)]
pub struct Client {
    server: Peer,
    _engine: Rc<Engine>,
}

pub fn connect(driver: Driver, addr: &str) -> Result<Client> {
    let engine = driver.build(Engine::builder())?;
    Ok(Client { server: engine.peer(addr)?, _engine: Rc::new(engine) })
}

impl Echo for Client {
    async fn echo(&mut self, value: u64) -> Result<u64> {
        Ok(self.server.call(ECHO, &value).await?)
    }
}
