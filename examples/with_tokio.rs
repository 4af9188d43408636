//! Under tokio: calls are ordinary futures, and handlers can run as tokio's tasks.

use std::time::Duration;

use petasos::{Engine, Error, Result, Rpc};
use tokio::task::JoinSet;

const SQUARE: Rpc<u64, u64> = Rpc::new("example.square");

async fn run() -> Result<u64> {
    // With a spawner, handlers may use tokio's timers and sockets.
    let runtime = tokio::runtime::Handle::current();
    let builder = Engine::builder().spawner(move |handler| drop(runtime.spawn(handler)));
    let server = builder.listen("tcp://").build()?;
    server.register(SQUARE, async |_call, number| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        number.checked_mul(number).ok_or_else(|| Error::other("the square is too large"))
    })?;

    // A client needs no setup: its background thread wakes the tasks.
    let client = Engine::new()?;
    let peer = client.peer(server.addr())?;
    let calls: JoinSet<_> = (1..=100).map(|number| peer.call(SQUARE, &number).start()).collect();
    let sum = calls.join_all().await.into_iter().sum::<Result<u64, _>>()?;

    // Dropping an engine blocks until it has closed. This waits for that without blocking.
    for engine in [client, server] {
        engine.shutdown(Duration::from_secs(5));
        engine.closed().await?;
    }
    Ok(sum)
}

#[tokio::main]
async fn main() -> Result<()> {
    println!("the first 100 squares add up to {}", run().await?);
    Ok(())
}

#[tokio::test]
async fn every_concurrent_call_is_answered() {
    assert_eq!(run().await.unwrap(), 338_350);
}
