//! A server and a client for a small Margo service. Either can be replaced by one that is written in C.
//!
//! ```text
//! mercury_sum server ofi+tcp ADDR_FILE    serves until it is signalled, or shut down remotely
//! mercury_sum client ADDRESS              checks each result, and prints "ok" last
//! ```

use std::process::ExitCode;
use std::time::Duration;

use petasos::{
    Engine, Error, ErrorKind, Peer, RemoteReadWrite, Result, Rpc, Segments, addr_file, mercury,
};
use serde::{Deserialize, Serialize};

const PROVIDER: u16 = 7;

/// `MERCURY_GEN_PROC(sum_in_t, ((int32_t)(x))((int32_t)(y)))`
#[derive(Serialize, Deserialize)]
struct Sum {
    x: i32,
    y: i32,
}

/// `MERCURY_GEN_PROC(flip_in_t, ((uint64_t)(size))((hg_bulk_t)(bulk)))`
#[derive(Serialize, Deserialize)]
struct Flip {
    size: u64,
    bulk: RemoteReadWrite,
}

const SUM: Rpc<Sum, i32> = Rpc::new("sum").service(PROVIDER);
const GREET: Rpc<String, String> = Rpc::new("greet").service(PROVIDER);
/// Inverts the caller's bytes, and returns the sum that they had.
const FLIP: Rpc<Flip, u64> = Rpc::new("flip").service(PROVIDER);

fn start(protocol: &str) -> Result<Engine> {
    let builder = Engine::builder()
        .listen(mercury::from_text(protocol)?)
        .configure(|config| config.transports.mercury.remote_shutdown = true);
    builder.build_with(|engine| {
        engine.register(SUM, async |_, Sum { x, y }| Ok(x.wrapping_add(y)))?;
        engine.register(GREET, async |_, name| Ok(format!("hello, {name}")))?;
        let pool = engine.pool(8, 512 << 10)?;
        engine.register(FLIP, async move |call, Flip { size, bulk }| {
            let (bulk, mut total) = (bulk.slice(..size)?, 0);
            let mut chunks = call.pull_chunks(&bulk.reader(), &pool);
            while let Some(mut chunk) = chunks.next().await? {
                total += chunk.iter().map(|byte| u64::from(*byte)).sum::<u64>();
                chunk.iter_mut().for_each(|byte| *byte = !*byte);
                let place = bulk.writer().slice(chunk.offset()..)?;
                call.push(chunk, &place).await?;
            }
            Ok(total)
        })
    })
}

fn serve(protocol: &str, path: &str) -> Result<()> {
    let engine = start(protocol)?;
    engine.shutdown_on_signals(Duration::from_secs(1))?;
    addr_file::write(path, &mercury::to_text(engine.addr())?.parse()?)?;
    engine.closed().wait()
}

fn check(holds: bool, what: &str) -> Result<()> {
    println!("{what}");
    holds.then_some(()).ok_or_else(|| Error::other(format!("the result is wrong: {what}")))
}

fn pattern(index: usize) -> u8 {
    (index * 7 + index / 251) as u8
}

fn flip(engine: &Engine, server: &Peer, sizes: &[usize]) -> Result<()> {
    let mut bytes = (0..).map(pattern);
    let parts: Vec<Vec<u8>> = sizes.iter().map(|len| bytes.by_ref().take(*len).collect()).collect();
    let before = parts.concat();
    let exposed = engine.expose_read_write(Segments::new(parts))?;
    let total =
        server.call(FLIP, &Flip { size: before.len() as u64, bulk: exposed.handle() }).wait()?;
    let after = exposed.reclaim().wait()?.into_inner().concat();
    let holds = total == before.iter().map(|byte| u64::from(*byte)).sum::<u64>()
        && after.iter().map(|byte| !byte).eq(before.iter().copied());
    check(holds, &format!("flip: {} bytes in {} segments", before.len(), sizes.len()))
}

fn ask(address: &str) -> Result<()> {
    let engine = Engine::new()?;
    let server = engine.peer(mercury::from_text(address)?)?;
    let sum = server.call(SUM, &Sum { x: 1_000_042, y: -2_000_000 }).wait()?;
    check(sum == -999_958, &format!("sum: {sum}"))?;
    for len in [5, 100_000] {
        let name: String = (0..len).map(|index| char::from(b'a' + pattern(index) % 26)).collect();
        let greeting = server.call(GREET, &name).wait()?;
        check(greeting.strip_prefix("hello, ") == Some(&name), &format!("greet: {len} bytes"))?;
    }
    for sizes in [&[100][..], &[1000, 1, 70_000], &[(4 << 20) + 1]] {
        flip(&engine, &server, sizes)?;
    }
    let unknown = server.call(Rpc::<(), ()>::new("unregistered").service(PROVIDER), &()).wait();
    let kind = unknown.err().map(|error| Error::from(error).kind());
    check(kind == Some(ErrorKind::UnknownRpc), &format!("unregistered: {kind:?}"))?;
    println!("ok");
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["server", protocol, path] => serve(protocol, path),
        ["client", address] => ask(address),
        _ => {
            eprintln!("usage: mercury_sum server PROTOCOL ADDR_FILE | mercury_sum client ADDRESS");
            return ExitCode::from(2);
        }
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
#[ignore = "needs libfabric"]
fn client_passes_against_the_server() {
    let server = start("ofi+tcp").unwrap();
    ask(&mercury::to_text(server.addr()).unwrap()).unwrap();
}
