//! The array of `with_petasos.py`, from heap to heap, with Rust at both ends. `compare.py` runs it.

use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use petasos::{Array, Engine, Error, RemoteRead, Result, Rpc};

/// Pulls the array, and replies with its last element.
const STORE: Rpc<RemoteRead, f64> = Rpc::new("bench.store");
const COUNT: usize = 8 << 20;
const PERIOD: Duration = Duration::from_millis(500);

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", listen] => serve(listen),
        ["array", addr] => send(addr),
        _ => Err(Error::other("usage: from-heap serve LISTEN | array ADDRESS")),
    }
}

fn serve(listen: &str) -> Result<()> {
    let engine = Engine::builder().listen(listen).build()?;
    let kept = Arc::new(Mutex::new(vec![1.0; COUNT]));
    engine.register(STORE, async move |call, from| {
        let values = std::mem::take(&mut *kept.lock().unwrap());
        let values = call.pull(&from, Array::new(values)).await?.into_inner();
        let last = values[COUNT - 1];
        *kept.lock().unwrap() = values;
        Ok(last)
    })?;
    println!("{}", engine.addr());
    Ok(std::io::stdin().read(&mut [0]).map(drop)?)
}

/// Prints the mean seconds of a call.
fn send(addr: &str) -> Result<()> {
    let engine = Engine::new()?;
    let peer = engine.peer(addr)?;
    let mut values: Vec<f64> = (0..COUNT).map(|it| it as f64).collect();
    let mut store = || {
        values[COUNT - 1] += 1.0;
        let exposed = engine.expose_read(Array::new(std::mem::take(&mut values)))?;
        let last = peer.call(STORE, &exposed.handle()).wait()?;
        values = exposed.reclaim().wait()?.into_inner();
        if last == values[COUNT - 1] { Ok(()) } else { Err(Error::other("the reply is wrong")) }
    };
    let mut mean = |period| -> Result<f64> {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < period {
            store()?;
            count += 1.0;
        }
        Ok(start.elapsed().as_secs_f64() / count)
    };
    mean(PERIOD / 5)?;
    Ok(println!("{}", mean(PERIOD)?))
}
