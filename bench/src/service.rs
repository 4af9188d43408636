//! A small service, for the measurements that `petasos perf` does not make.

use std::io::Read;
use std::time::{Duration, Instant};

use petasos::{Bytes, Engine, Peer, RemoteRead, Rpc};

use crate::Result;
use crate::summary::Samples;

/// The server reads the memory, in one transfer.
pub const PULL: Rpc<RemoteRead, ()> = Rpc::new("bench.pull");
/// The server reads the memory a buffer at a time, and says how many bytes came.
pub const STREAM: Rpc<RemoteRead, u64> = Rpc::new("bench.stream");
/// The smallest call.
pub const NOTHING: Rpc<(), ()> = Rpc::new("bench.nothing");
/// Returns its bytes.
pub const ECHO: Rpc<Bytes, Bytes> = Rpc::new("bench.echo");
/// How many links the server has.
pub const LINKS: Rpc<(), u64> = Rpc::new("bench.links");

const LATENCY_PERIOD: Duration = Duration::from_millis(200);

/// Prints its address, and serves until its input closes. It pulls into `buffers` of `size` bytes.
pub fn serve(addr: &str, buffers: usize, size: usize) -> Result<()> {
    let server = Engine::builder().listen(addr).background(false).build()?;
    let pool = server.pool(buffers, size)?;
    let buffers = pool.clone();
    server.register(STREAM, async move |call, data| {
        let (mut chunks, mut arrived) = (call.pull_chunks(&data, &buffers), 0);
        while let Some(chunk) = chunks.next().await? {
            arrived += chunk.len() as u64;
        }
        Ok(arrived)
    })?;
    server.register(PULL, async move |call, data| {
        call.pull(&data, pool.get().await?).await?;
        Ok(())
    })?;
    server.register(NOTHING, async |_, ()| Ok(()))?;
    server.register(ECHO, async |_, bytes| Ok(bytes))?;
    server.register(LINKS, async |call, ()| Ok(call.engine().stats().counters.links))?;
    announce_and_serve(&server)
}

/// Prints the server's address, and serves [until the input closes](until_input_closes).
pub fn announce_and_serve(server: &Engine) -> Result<()> {
    println!("{}", server.addr());
    let engine = server.handle();
    std::thread::spawn(move || {
        until_input_closes();
        engine.shutdown(Duration::ZERO);
    });
    Ok(server.closed().wait()?)
}

/// Blocks for as long as the process that started this one lives.
pub fn until_input_closes() {
    let _ = std::io::stdin().read(&mut [0]);
}

/// A new engine without a thread, which has made one call to the server at `addr`.
pub fn connect(addr: &str) -> Result<(Engine, Peer)> {
    let engine = Engine::builder().background(false).build()?;
    let server = engine.peer(addr)?;
    server.call(NOTHING, &()).wait()?;
    Ok((engine, server))
}

/// The median microseconds of a call.
pub fn latency(server: &Peer) -> Result<f64> {
    let end = Instant::now() + LATENCY_PERIOD;
    Ok(time_calls(server, || Instant::now() >= end)?.median())
}

/// The microseconds of each call, one after another until `done`.
pub fn time_calls(server: &Peer, done: impl Fn() -> bool) -> Result<Samples> {
    let mut times = Vec::new();
    while times.is_empty() || !done() {
        let start = Instant::now();
        server.call(NOTHING, &()).wait()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(times.into_iter().collect())
}
