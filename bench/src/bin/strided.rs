//! Has a server pull and push every other block of an array, and compares the time with that of
//! packing by hand. It exits with status 1 if the library is slower at any size of block.

use std::env::{args, current_exe};
use std::process::ExitCode;
use std::time::Instant;

use petasos::{Array, Engine, Peer, RemoteRead, RemoteWrite, Rpc, Shape};
use petasos_bench::Result;
use petasos_bench::process::{Server, pinned};
use petasos_bench::service::announce_and_serve;
use petasos_bench::summary::{Misses, Samples, heading, size};

const SAVE: Rpc<RemoteRead, ()> = Rpc::new("bench.save");
const LOAD: Rpc<RemoteWrite, ()> = Rpc::new("bench.load");
/// How many `f64` move.
const COUNT: usize = 1 << 20;
const ROUNDS: usize = 21;
/// A ratio up to this is within the noise.
const MOST: f64 = 1.05;

fn main() -> Result<ExitCode> {
    match &args().skip(1).collect::<Vec<_>>()[..] {
        [] => {
            let mut all = ExitCode::SUCCESS;
            for scheme in ["shm://", "tcp://"] {
                let program = current_exe()?;
                let server = Server::start(pinned("0", &program).args(["serve", scheme]))?;
                if !pinned("1", &program).args(["table", &server.addr]).status()?.success() {
                    all = ExitCode::FAILURE;
                }
            }
            Ok(all)
        }
        [role, addr] if role == "serve" => serve(addr).map(|()| ExitCode::SUCCESS),
        [role, addr] if role == "table" => table(addr),
        _ => Err("it takes no arguments".into()),
    }
}

fn serve(addr: &str) -> Result<()> {
    let server = Engine::builder().listen(addr).background(false).build()?;
    let pool = server.pool(1, 8 * COUNT)?;
    let same = pool.clone();
    server
        .register(SAVE, async move |call, it| call.pull(&it, pool.get().await?).await.map(drop))?;
    server
        .register(LOAD, async move |call, it| call.push(same.get().await?, &it).await.map(drop))?;
    announce_and_serve(&server)
}

fn table(addr: &str) -> Result<ExitCode> {
    let engine = Engine::builder().background(false).build()?;
    let (server, mut misses) = (engine.peer(addr)?, Misses::default());
    let scheme = addr.split(':').next().unwrap_or_default();
    heading(&[scheme, "block", "by hand, ms", "as a shape, ms", "ratio", "no slower"]);
    // The hand knows the length of a block when it is compiled.
    let sizes = [times::<1>, times::<8>, times::<64>, times::<512>, times::<2048>, times::<8192>];
    for (name, saves) in [("pull", true), ("push", false)] {
        for times in sizes {
            let (block, rounds) = times(&engine, &server, saves)?;
            let column = |of: fn(&[f64; 2]) -> f64| rounds.iter().map(of).collect::<Samples>();
            let [hand, shape] = [column(|it| it[0]), column(|it| it[1])];
            let (ratio, block) = (column(|it| it[1] / it[0]), size(block));
            let holds = misses.judge(ratio.median() <= MOST, format_args!("{name} of {block}"));
            println!("| {name} | {block} | {hand} | {shape} | {ratio} | {holds} |");
        }
    }
    Ok(misses.conclude())
}

/// The bytes of a block of `N` values, and for each round the milliseconds by hand and as a shape.
fn times<const N: usize>(
    engine: &Engine,
    server: &Peer,
    saves: bool,
) -> Result<(u64, Vec<[f64; 2]>)> {
    let mut field: Vec<f64> = (0..2 * COUNT).map(|it| it as f64).collect();
    let (mut packed, expected) = (vec![0.0; COUNT], field.clone());
    let whole = Shape::strided(0, [(COUNT, 1)]);
    let blocks = Shape::block([COUNT / N, 2 * N], [0..COUNT / N, 0..N])?;
    let mut time = |by_hand: bool, saves: bool| -> Result<f64> {
        let start = Instant::now();
        if by_hand && saves {
            let pairs = packed.chunks_exact_mut(N).zip(field.chunks_exact(2 * N));
            pairs.for_each(|(block, row)| block.copy_from_slice(&row[..N]));
        }
        let (values, shape) = if by_hand { (&mut packed, &whole) } else { (&mut field, &blocks) };
        engine.scope(|scope| {
            let call = if saves {
                server.call(SAVE, &scope.expose_read(Array::shaped(&*values, shape.clone()))?)
            } else {
                server.call(LOAD, &scope.expose_write(Array::shaped(values, shape.clone()))?)
            };
            Ok(call.wait()?)
        })?;
        if by_hand && !saves {
            let pairs = packed.chunks_exact(N).zip(field.chunks_exact_mut(2 * N));
            pairs.for_each(|(block, row)| row[..N].copy_from_slice(block));
        }
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    time(true, true)?;
    let rounds = (0..ROUNDS).map(|_| Ok([time(true, saves)?, time(false, saves)?]));
    let rounds = rounds.collect::<Result<_>>()?;
    time(true, false)?;
    if field != expected {
        return Err("the values that came back are not those that were sent".into());
    }
    Ok((8 * N as u64, rounds))
}
