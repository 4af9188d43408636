//! Four simulations checkpoint to three server processes while they compute. One server is killed
//! and restarted, and every value is restored and compared.

use std::env;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use petasos::{
    Array, Broadcast, Engine, FileRange, Group, RemoteRead, RemoteWrite, Result, Rpc, Shape,
    Streaming,
};

const SERVERS: usize = 3;
const CLIENTS: usize = 4;
const STEPS: usize = 5;
/// A field is a cube with this side, which includes a ghost cell at each end.
const SIDE: usize = 34;

/// A client and a step.
type Slab = (usize, usize);

const SAVE: Rpc<(Slab, RemoteRead), ()> = Rpc::new("checkpoint.save").idempotent();
const LOAD: Rpc<(Slab, RemoteWrite), ()> = Rpc::new("checkpoint.load").idempotent();
const SAVED: Rpc<(), Streaming<Slab>> = Rpc::new("checkpoint.saved");
/// The sum of all the values that are stored.
const TOTAL: Broadcast<(), f64> =
    Broadcast::new(Rpc::new("checkpoint.total").idempotent(), |one, other| one + other);

fn name((client, step): Slab) -> String {
    format!("{client}-{step}")
}

/// Keeps slabs in files, until its input closes.
fn serve(folder: &Path, rank: usize) -> Result<()> {
    let engine = Engine::builder().listen("shm://").listen("tcp://").build()?;
    let store = folder.join(format!("store-{rank}"));
    fs::create_dir_all(&store)?;

    let subscribers = Arc::new(Mutex::new(Vec::new()));
    let (list, saves, loads) = (subscribers.clone(), store.clone(), store.clone());
    engine.register_stream(SAVED, async move |it, ()| Ok(list.lock().unwrap().push(it)))?;
    engine.register_blocking(SAVE, move |call, (slab, from)| {
        let file = FileRange::new(File::create(saves.join(name(slab)))?, 0..from.len());
        call.pull(&from, file).wait()?.file().sync_data()?;
        subscribers.lock().unwrap().retain(|it| it.try_send(&slab).is_ok());
        Ok(())
    })?;
    engine.register_blocking(LOAD, move |call, (slab, into)| {
        call.push(FileRange::whole(File::open(loads.join(name(slab)))?)?, &into).wait().map(drop)
    })?;
    engine.register_blocking(TOTAL.rpc(), move |_call, ()| {
        let sum =
            |bytes: Vec<u8>| bytes.as_chunks().0.iter().map(|it| f64::from_ne_bytes(*it)).sum();
        fs::read_dir(&store)?.map(|file| Ok::<f64, _>(sum(fs::read(file?.path())?))).sum()
    })?;

    let group = Group::from_folder(&engine, folder, SERVERS)?;
    group.relay(TOTAL)?;
    group.join(rank)?;
    Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
}

/// Runs this program again as a server, which ends when this process does.
fn start_server(folder: &Path, rank: usize) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).stdin(Stdio::piped()).stdout(Stdio::null());
    Ok(command.env("CHECKPOINT_FOLDER", folder).env("CHECKPOINT_RANK", rank.to_string()).spawn()?)
}

/// A field without its ghost cells.
fn interior() -> Result<Shape> {
    Shape::block([SIDE; 3], [1..SIDE - 1, 1..SIDE - 1, 1..SIDE - 1])
}

/// The values stay whole numbers, so their sums are exact in any order. Ghost cells are zero.
fn field(value: impl Fn(usize) -> f64) -> Vec<f64> {
    let inside = |at: usize| {
        [1, SIDE, SIDE * SIDE].iter().all(|it| (1..SIDE - 1).contains(&(at / it % SIDE)))
    };
    (0..SIDE.pow(3)).map(|at| if inside(at) { value(at) } else { 0.0 }).collect()
}

/// Saves each step while it computes the next, and returns them all.
fn simulate(engine: &Engine, group: &Group, client: usize) -> Result<Vec<Vec<f64>>> {
    let (mut now, mut history) = (field(|at| (at * CLIENTS + client) as f64), Vec::new());
    for slab in (0..STEPS).map(|step| (client, step)) {
        let next = engine.scope(|scope| {
            let from = scope.expose_read(Array::shaped(&now, interior()?))?;
            let saving = group.member_for(name(slab))?.call(SAVE, &(slab, from)).start();
            let next = field(|at| now[at - 1] + now[at + SIDE] - now[at + SIDE * SIDE]);
            saving.wait()?;
            Ok(next)
        })?;
        history.push(std::mem::replace(&mut now, next));
    }
    Ok(history)
}

fn restore(engine: &Engine, group: &Group, slab: Slab) -> Result<Vec<f64>> {
    let into = engine.expose_write(Array::shaped(field(|_| f64::NAN), interior()?))?;
    group.member_for(name(slab))?.call(LOAD, &(slab, into.handle())).wait()?;
    Ok(into.reclaim().wait()?.into_inner())
}

/// Runs each client on a thread, with an engine of its own.
fn clients<T: Send>(
    folder: &Path,
    work: impl Fn(&Engine, &Group, usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let run = &|client| {
        let engine = Engine::new()?;
        work(&engine, &Group::from_folder(&engine, folder, SERVERS)?.retrying(), client)
    };
    std::thread::scope(|threads| {
        let all: Vec<_> = (0..CLIENTS).map(|client| threads.spawn(move || run(client))).collect();
        all.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn main() -> Result<()> {
    if let (Some(folder), Ok(rank)) =
        (env::var_os("CHECKPOINT_FOLDER"), env::var("CHECKPOINT_RANK"))
    {
        return serve(folder.as_ref(), rank.parse().expect("a rank is a number"));
    }
    let (temporary, engine) = (tempfile::tempdir()?, Engine::new()?);
    let folder = temporary.path();
    let mut servers =
        (0..SERVERS).map(|it| start_server(folder, it)).collect::<Result<Vec<_>>>()?;
    let group = Group::from_folder(&engine, folder, SERVERS)?;
    group.ready().wait()?;
    let subscribe = |rank| group.member(rank)?.subscribe(SAVED, &()).wait();
    let mut events = (0..SERVERS).map(subscribe).collect::<Result<Vec<_>>>()?;

    let saved = clients(folder, simulate)?;
    for slab in (0..CLIENTS).flat_map(|client| (0..STEPS).map(move |step| (client, step))) {
        let rank = group.rank_for(name(slab));
        let event = events[rank].next().wait()?.expect("an event for each slab");
        println!("server {rank} saved slab {}", name(event));
    }
    let total: f64 = saved.iter().flatten().flatten().sum();
    assert_eq!(group.broadcast(TOTAL, &()).wait()?.complete()?, total);

    let victim = group.rank_for(name((0, 0)));
    servers[victim].kill()?;
    servers[victim].wait()?;
    let failures = group.broadcast(TOTAL, &()).wait()?.failures;
    assert!(failures.iter().map(|(rank, _)| *rank).eq([victim]), "{failures:?}");
    println!("killed server {victim}: {}", failures[0].1);

    // The clients do not wait for it to be up: their calls find it at its new address.
    servers[victim] = start_server(folder, victim)?;
    let restored = clients(folder, |engine, group, client| {
        (0..STEPS).map(|step| restore(engine, group, (client, step))).collect::<Result<Vec<_>>>()
    })?;
    assert!(restored == saved, "a restored value differs");
    assert_eq!(group.retrying().broadcast(TOTAL, &()).wait()?.complete()?, total);
    println!("all {} values are restored", CLIENTS * STEPS * interior()?.len());
    // Waiting closes a server's input.
    servers.iter_mut().try_for_each(|server| Ok(assert!(server.wait()?.success())))
}

#[test]
fn every_value_outlasts_the_death_of_a_server() {
    main().unwrap();
}
