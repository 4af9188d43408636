//! A small request carries a handle, and the server pulls the data when it has room for it.

use petasos::{Engine, RemoteRead, Result, Rpc};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Count {
    byte: u8,
    data: RemoteRead,
}

const COUNT: Rpc<Count, usize> = Rpc::new("example.count");

fn run() -> Result<usize> {
    // A client on the same host picks shared memory by itself.
    let server = Engine::builder().listen("shm://").listen("tcp://").build()?;
    // However much the clients send, the server holds at most these 4 MiB of it.
    let pool = server.pool(4, 1 << 20)?;
    server.register(COUNT, async move |call, Count { byte, data }| {
        let (mut chunks, mut count) = (call.pull_chunks(&data, &pool), 0);
        while let Some(chunk) = chunks.next().await? {
            count += chunk.iter().filter(|other| **other == byte).count();
        }
        Ok(count)
    })?;

    let client = Engine::new()?;
    let text = client.expose_read(b"one line\n".repeat(1_000_000))?;
    let request = Count { byte: b'\n', data: text.handle() };
    let lines = client.peer(server.addr())?.call(COUNT, &request).wait()?;

    // The buffer comes back once no peer can touch it.
    let mut text = text.reclaim().wait()?;
    text.clear();
    Ok(lines)
}

fn main() -> Result<()> {
    println!("the server counted {} lines", run()?);
    Ok(())
}

#[test]
fn server_sees_every_line() {
    assert_eq!(run().unwrap(), 1_000_000);
}
