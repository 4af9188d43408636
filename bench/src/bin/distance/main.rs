//! Has a server pull 256 MiB over `tcp://` across a link with a delay, beside a bare TCP stream on the
//! same link, and prints Markdown. It exits with status 1 if a target is missed. It needs root.
//!
//! The delay is added each way by [`mod@line`], between two network namespaces. Each side of both contenders
//! has a buffer of the whole size. The time is from a request until the last byte is acknowledged, on a
//! connection that has done the same once before.

mod line;

use std::env::{args, current_exe};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::Instant;

use petasos_bench::Result;
use petasos_bench::process::{Server, numbers};
use petasos_bench::service::{self, PULL, connect};
use petasos_bench::summary::{Misses, Samples, heading};
use petasos_namespaces::Host;

const LEN: usize = 256 << 20;
const DELAYS_MS: [u64; 2] = [1, 10];
const ROUNDS: usize = 5;
const TARGET: f64 = 0.9;

fn main() -> Result<ExitCode> {
    match args().skip(1).collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => return table(),
        ["line", delay] => line::run(delay.parse()?)?,
        ["serve", "petasos"] => service::serve(&format!("tcp://{}", line::FAR), 1, LEN)?,
        ["serve", "bare"] => receive()?,
        ["send", "petasos", addr] => {
            let (engine, server) = connect(addr)?;
            let data = engine.expose_read(vec![1; LEN])?;
            time(|| Ok(server.call(PULL, &data.handle()).wait()?))?
        }
        ["send", "bare", addr] => {
            let (mut stream, data) = (TcpStream::connect(addr)?, vec![1; LEN]);
            stream.set_nodelay(true)?;
            time(|| Ok(stream.write_all(&data).and_then(|()| stream.read_exact(&mut [0]))?))?
        }
        _ => return Err("it takes no arguments".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn receive() -> Result<()> {
    let (listener, mut data) = (TcpListener::bind((line::FAR, 0))?, vec![0; LEN]);
    println!("{}", listener.local_addr()?);
    let (mut stream, _) = listener.accept()?;
    while stream.read_exact(&mut data).is_ok() {
        stream.write_all(&[0])?;
    }
    Ok(())
}

/// Prints the MiB a second of the second of two transfers.
fn time(mut transfer: impl FnMut() -> Result<()>) -> Result<()> {
    transfer()?;
    let start = Instant::now();
    transfer()?;
    Ok(println!("{}", (LEN >> 20) as f64 / start.elapsed().as_secs_f64()))
}

fn table() -> Result<ExitCode> {
    let (program, mut misses) = (current_exe()?, Misses::default());
    heading(&["delay each way", "Petasos, MiB/s", "bare stream, MiB/s", "ratio", "at least 0.9"]);
    for delay in DELAYS_MS {
        let (near, far) = (Host::isolated()?, Host::isolated()?);
        let _line = Server::start(near.command(&program).args(["line", &delay.to_string()]))?;
        line::bring_up(&near, &far)?;
        let measure = |who| -> Result<f64> {
            let server = Server::start(far.command(&program).args(["serve", who]))?;
            let speed = numbers(near.command(&program).args(["send", who, &server.addr]))?;
            Ok(*speed.first().ok_or("the client printed no figure")?)
        };
        let round = |_| Ok([measure("petasos")?, measure("bare")?]);
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let column = |of: fn(&[f64; 2]) -> f64| rounds.iter().map(of).collect::<Samples>();
        let (ours, bare, ratio) =
            (column(|it| it[0]), column(|it| it[1]), column(|it| it[0] / it[1]));
        let holds = misses.judge(ratio.median() >= TARGET, format_args!("{delay} ms"));
        println!("| {delay} ms | {ours} | {bare} | {ratio} | {holds} |");
    }
    Ok(misses.conclude())
}
