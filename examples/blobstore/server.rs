//! The daemon: blocking handlers that stream blobs between the folder and their callers.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use petasos::metrics::Exporter;
use petasos::status::Audience;
use petasos::{
    Builder, Call, Chunk, Engine, EngineHandle, Error, Peer, Pool, RemoteRead, RemoteWrite, Result,
    addr_file,
};

use crate::folder::Folder;
use crate::protocol::{DELETE, GET, LIST, Name, PROGRESS, PUT, REPLICA, locate};

/// How many calls run at once. More wait their turn.
const WORKERS: usize = 64;
/// The daemon never holds more of the blobs than these buffers do.
const BUFFERS: usize = 32;
const BUFFER_SIZE: usize = 1 << 20;
const PROGRESS_STEP: u64 = 16 << 20;
/// How long running calls have to finish after a signal.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// The folder of blobs, which is created if need be.
    dir: PathBuf,
    /// Where to listen, such as tcp://0.0.0.0:4100 or shm://blobs.
    #[arg(required = true)]
    addr: Vec<String>,
    /// Also writes the address to this file.
    #[arg(long, value_name = "F")]
    addr_file: Option<PathBuf>,
    /// Another daemon, which must make each change too before it is acknowledged.
    #[arg(long, value_name = "TARGET")]
    replica: Option<String>,
    /// How many cores serve the clients' links.
    #[arg(long, value_name = "N", default_value = "1")]
    cores: usize,
    /// Serves Prometheus metrics at /metrics there, and says where on standard error.
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
}

pub fn serve(Options { dir, addr, addr_file, replica, cores, metrics }: Options) -> Result<()> {
    let builder = Engine::builder().cores(cores).configure(|config| {
        config.workers = WORKERS;
        config.status_audience = Some(Audience::Loopback);
        // Any daemon may be a replica, which connects to the client that a handle names.
        config.bulk.follow_handles = true;
    });
    let folder = Folder::open(&dir)
        .map_err(|error| Error::from(error).context(format_args!("cannot open {dir:?}")))?;
    // After a restart clients are calling already, and must not find a handler missing.
    let builder = addr.into_iter().fold(builder, Builder::listen);
    let engine = builder.build_with(|engine| register(engine, folder, replica))?;
    engine.shutdown_on_signals(GRACE)?;
    let exporter = metrics.map(|at| Exporter::start(&engine, &at)).transpose()?;
    if let Some(exporter) = &exporter {
        writeln!(io::stderr(), "blobstore: metrics are at http://{}/metrics", exporter.addr())?;
    }

    addr_file.map(|path| addr_file::write(path, engine.addr())).transpose()?;
    writeln!(io::stdout(), "{}", engine.addr())?;
    engine.closed().wait()
}

fn register(engine: &EngineHandle, folder: Folder, replica: Option<String>) -> Result<()> {
    let pool = engine.pool(BUFFERS, BUFFER_SIZE)?;
    let replica = replica.map(|target| Replica::new(engine, target)).transpose()?;
    let store = Arc::new(Store { folder, pool });

    for (service, replica) in [(0, replica.map(Arc::new)), (REPLICA, None)] {
        let (this, next) = (store.clone(), replica.clone());
        engine.register_blocking(PUT.service(service), move |call, args| {
            this.put(&call, args, next.as_deref())
        })?;
        let this = store.clone();
        engine.register_blocking(DELETE.service(service), move |call, name| {
            this.delete(&call, name, replica.as_deref())
        })?;
    }
    let this = store.clone();
    engine.register_blocking(GET, move |call, args| this.get(&call, args))?;
    engine.register_blocking(LIST, move |_call, ()| Ok(store.folder.list()?))
}

struct Store {
    folder: Folder,
    pool: Pool,
}

impl Store {
    fn put(&self, call: &Call, args: (Name, RemoteRead), replica: Option<&Replica>) -> Result<()> {
        let (name, data) = &args;
        let turn = replica.map(|replica| replica.turn(call, name)).transpose()?;
        // The replica gets the client's handle, and pulls while this daemon does. Its call has the
        // deadline of this one, and is cancelled by an early return.
        let copy = turn.as_ref().map(|turn| turn.peer.call(PUT.service(REPLICA), &args).start());

        let (mut chunks, mut draft) = (call.pull_chunks(data, &self.pool), self.folder.draft()?);
        while let Some(chunk) = chunks.next().wait()? {
            draft.write_all(&chunk)?;
            report(call, &chunk, data.len());
        }
        copy.map(|copy| copy.wait()).transpose().map_err(at_replica)?;
        call.check()?;
        Ok(self.folder.commit(draft, name)?)
    }

    fn get(&self, call: &Call, (name, into): (Name, RemoteWrite)) -> Result<u64> {
        let mut blob = self.folder.read(&name)?.ok_or_else(|| name.not_found())?;
        let size = blob.metadata()?.len();
        let mut chunks = call.push_chunks(&into.slice(..size)?, &self.pool);
        while let Some(chunk) = chunks.next().wait()? {
            blob.read_exact(chunk)?;
            report(call, chunk, size);
        }
        Ok(size)
    }

    fn delete(&self, call: &Call, name: Name, replica: Option<&Replica>) -> Result<bool> {
        let turn = replica.map(|replica| replica.turn(call, &name)).transpose()?;
        if let Some(turn) = &turn {
            turn.peer.call(DELETE.service(REPLICA), &name).wait().map_err(at_replica)?;
        }
        Ok(self.folder.delete(&name)?)
    }
}

/// Now and then, tells the caller how far its transfer is, over the link that it made.
fn report(call: &Call, chunk: &Chunk, total: u64) {
    if chunk.offset() > 0 && chunk.offset().is_multiple_of(PROGRESS_STEP) {
        drop(call.peer().notify(PROGRESS, &(chunk.offset(), total)).start());
    }
}

fn at_replica(error: impl Into<Error>) -> Error {
    error.into().context("the replica failed")
}

/// The daemon that repeats each change. One that fails may have been made at the replica alone;
/// making it again brings the two back in step.
struct Replica {
    target: String,
    /// The names that are being changed. Changes to one name take turns, so that both daemons
    /// make them in the same order.
    busy: Mutex<BTreeSet<Name>>,
    freed: Condvar,
}

/// The right to change one name, and the way to the replica.
struct Turn<'a> {
    replica: &'a Replica,
    name: &'a Name,
    peer: Peer,
}

impl Replica {
    fn new(engine: &EngineHandle, target: String) -> Result<Self> {
        // A mistyped target is reported now, and not by the first put.
        locate(&target).and_then(|addr| engine.peer(addr)).map_err(at_replica)?;
        Ok(Self { target, busy: Mutex::default(), freed: Condvar::new() })
    }

    fn turn<'a>(&'a self, call: &Call, name: &'a Name) -> Result<Turn<'a>> {
        // An address file is read each time: the replica may have restarted on another port.
        let peer = locate(&self.target).and_then(|addr| call.engine().peer(addr));
        let peer = peer.map_err(at_replica)?;
        let busy = self.busy.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.freed.wait_while(busy, |busy| !busy.insert(name.clone())));
        Ok(Turn { replica: self, name, peer })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.replica.busy.lock().unwrap_or_else(PoisonError::into_inner).remove(self.name);
        self.replica.freed.notify_all();
    }
}
