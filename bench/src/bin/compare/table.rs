//! The table of targets.

use petasos_bench::summary::Misses;

use crate::Options;
use crate::bare::Mechanism::{CacheLine, Memcpy, ProcessVmReadv, TcpPingPong, TcpStream};
use crate::contender::Contender::{self, Bare, Tokio};
use crate::contender::{Petasos, Waiting};
use crate::mercury::Mercury;
use crate::rounds::{Row, print_table};
use crate::ucx::Ucx;
use crate::work::Work;

const MERCURY_TCP: Contender = Contender::Mercury(Mercury::TCP);

pub fn run(options: &Options, misses: &mut Misses) {
    let rows = [shm(), tcp(), libfabric(), stand_in(), tokio()].into_iter().flatten().collect();
    print_table(options, rows, misses);
}

fn shm() -> Vec<Row> {
    let spinning = Petasos::new("shm", Waiting::Spinning);
    let [spinning, heap, default] =
        [spinning, Petasos { memory: "heap", ..spinning }, Petasos::new("shm", Waiting::Default)]
            .map(Contender::Petasos);
    let [busy, blocking] = [Mercury::SM, Mercury::SM_BLOCKING].map(Contender::Mercury);
    let ucx = Contender::Ucx(Ucx("sm"));
    let pooled =
        |name, work| Row::new(name, work, spinning).at_least(1.8, busy).at_least(0.8, Bare(Memcpy));
    vec![
        Row::new("shm, round trip, spinning", Work::ROUND_TRIP, spinning)
            .at_least(1.7, busy)
            .beside(Bare(CacheLine))
            .beside(ucx),
        Row::new("shm, 64 in flight, spinning", Work::RATE, spinning)
            .at_least(3.0, busy)
            .beside(ucx),
        Row::new("shm, round trip, default", Work::ROUND_TRIP, default).at_least(5.0, blocking),
        Row::new("shm, 64 in flight, default", Work::RATE, default).at_least(15.0, blocking),
        pooled("shm, pull 16 x 1 MiB, pool", Work::PULL).beside(ucx),
        pooled("shm, push 16 x 1 MiB, pool", Work::PUSH),
        Row::new("shm, pull 16 x 1 MiB, heap", Work::PULL, heap)
            .at_least(1.0, busy)
            .beside(Bare(ProcessVmReadv)),
    ]
}

fn tcp() -> Vec<Row> {
    let petasos = Contender::Petasos(Petasos::new("tcp", Waiting::Spinning));
    let row = |name, work, ratio| Row::new(name, work, petasos).at_least(ratio, MERCURY_TCP);
    let ucx = Contender::Ucx(Ucx("tcp"));
    vec![
        // No more than 15% longer than the bare socket takes.
        row("tcp, round trip, spinning", Work::ROUND_TRIP, 1.15)
            .at_least(1.0 / 1.15, Bare(TcpPingPong))
            .beside(ucx),
        row("tcp, 64 in flight, spinning", Work::RATE, 10.0).beside(ucx),
        row("tcp, pull 16 x 1 MiB", Work::PULL, 1.0).beside(Bare(TcpStream)).beside(ucx),
        row("tcp, push 16 x 1 MiB", Work::PUSH, 1.0),
    ]
}

fn libfabric() -> Vec<Row> {
    let petasos = Contender::Petasos(Petasos::new("ofi+tcp", Waiting::Spinning));
    let row = |name, work, ratio| Row::new(name, work, petasos).at_least(ratio, MERCURY_TCP);
    let connected = Contender::Petasos(Petasos::new("ofi+tcp+msg", Waiting::Spinning));
    vec![
        row("ofi+tcp, round trip", Work::ROUND_TRIP, 1.0),
        Row::new("ofi+tcp+msg, round trip", Work::ROUND_TRIP, connected).beside(MERCURY_TCP),
        row("ofi+tcp, 64 in flight", Work::RATE, 5.0),
        row("ofi+tcp, pull 16 x 1 MiB", Work::PULL, 1.0),
        row("ofi+tcp, push 16 x 1 MiB", Work::PUSH, 1.0),
    ]
}

/// Mercury's own clients, against `mercury_perf` and against its own server.
fn stand_in() -> Vec<Row> {
    let works = [
        ("round trip", Work::ROUND_TRIP),
        ("64 in flight", Work::RATE),
        ("pull 16 x 1 MiB", Work::PULL),
        ("push 16 x 1 MiB", Work::PUSH),
    ];
    let petasos = Contender::Mercury(Mercury::TCP_WITH_PETASOS);
    let row = |(name, work)| Row::new(format!("mercury+ofi+tcp, {name}"), work, petasos);
    works.into_iter().map(|it| row(it).at_least(1.0, MERCURY_TCP)).collect()
}

fn tokio() -> Vec<Row> {
    let mut rows = Vec::new();
    for (engine, library) in [("default engine", "petasos"), ("AsyncFd", "petasos-async-fd")] {
        for (name, work) in [("round trip", Work::ROUND_TRIP), ("64 in flight", Work::RATE)] {
            let row = Row::new(format!("tokio, {name}, {engine}"), work, Tokio(library));
            rows.push(row.at_least(1.5, Tokio("tarpc")).at_least(1.5, Tokio("tonic")));
        }
    }
    rows
}
