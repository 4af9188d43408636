//! Building an engine.

use std::fmt;
use std::future::Future;
use std::io::Read;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::{addr_of, endpoints, is_mercury};
use petasos_na::{Addr, Error, ErrorKind, Result, ToAddr};
use petasos_providers::{Table, return_endpoint};

use super::dispatch::Dispatcher;
use super::domain::{Detacher, Domain};
use super::lending::{Lender, Load};
use super::{Engine, EngineHandle, Sim, insight};
use crate::config::Config;
use crate::reactor::state::{MAX_CORES, Service};
use crate::reactor::{Anchors, Options, Pinning, Reactor};
use crate::rpc::Rpc;

/// A call's handler, for the executor given to [`Builder::spawner`].
pub type HandlerTask = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) type Spawner = Box<dyn Fn(HandlerTask) + Send + Sync>;

const SECRET_LEN: std::ops::RangeInclusive<usize> = 16..=4096;
const MAX_WORKERS: usize = 4096;

/// Builds an [`Engine`]. Mistakes are reported by [`build`](Self::build).
#[must_use = "a builder does nothing until .build()"]
pub struct Builder {
    config: Config,
    listen: Vec<Result<Addr>>,
    facing: Vec<Result<Addr>>,
    background: bool,
    spawner: Option<Spawner>,
    sim: Option<Sim>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            config: Config::default(),
            listen: Vec::new(),
            facing: Vec::new(),
            background: true,
            spawner: None,
            sim: None,
        }
    }

    pub(super) fn simulated(self, sim: Sim) -> Self {
        Self { sim: Some(sim), ..self }
    }

    /// Listens at `addr` too. Port 0, or no name, picks a free one, and a bare scheme such as
    /// `tcp://` listens on loopback.
    pub fn listen(mut self, addr: impl ToAddr) -> Self {
        let missing = || Error::new(ErrorKind::InvalidInput, "the address to listen on is empty");
        self.listen.push(
            addr.to_addr().and_then(|addr| (!addr.is_empty()).then_some(addr).ok_or_else(missing)),
        );
        self
    }

    /// Listens so that `server` and its neighbours can connect: on its transports, at this host's
    /// address that faces it. A client needs this only if its handles are passed to other servers.
    pub fn listen_facing(mut self, server: impl ToAddr) -> Self {
        self.facing.push(server.to_addr());
        self
    }

    /// Replaces all settings.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Changes some settings.
    ///
    /// ```
    /// let engine = petasos::Engine::builder().configure(|config| config.limits.max_calls = 64).build()?;
    /// # Ok::<(), petasos::Error>(())
    /// ```
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Sets how many cores the engine uses, behind one address: 1 by default.
    ///
    /// Each is a reactor with its own thread and its own links. Handlers, pools, exposed memory,
    /// limits and statistics are the whole engine's. The handlers of different peers' calls may then
    /// run at the same time; those of one link's calls still start in order, one after another.
    ///
    /// ```
    /// let server = petasos::Engine::builder().listen("tcp://").cores(4).build()?;
    /// # Ok::<(), petasos::Error>(())
    /// ```
    pub fn cores(self, cores: usize) -> Self {
        self.configure(|config| config.cores = cores)
    }

    /// Sets whether a background thread drives the engine while no thread waits on it, as it does
    /// by default. Without one, nothing happens outside `wait`, `block_on` and `progress`.
    ///
    /// Of several [`cores`](Self::cores) this is about the first. The others always have a thread.
    pub fn background(mut self, background: bool) -> Self {
        self.background = background;
        self
    }

    /// Has `spawn` run async handlers, in place of the progress loop: on tokio, say, so that they
    /// can use its timers and sockets.
    pub fn spawner(mut self, spawn: impl Fn(HandlerTask) + Send + Sync + 'static) -> Self {
        self.spawner = Some(Box::new(spawn));
        self
    }

    /// Builds the engine, which is listening when this returns.
    pub fn build(self) -> Result<Engine> {
        self.build_with(|_| Ok(()))
    }

    /// The same, but peers wait until `prepare` has returned, unless it waits for the engine itself.
    ///
    /// Register handlers here if clients may know the address already, as after a restart. With
    /// [`build`](Self::build), a call that comes before its handler fails with `UnknownRpc`.
    pub fn build_with(self, prepare: impl FnOnce(&EngineHandle) -> Result<()>) -> Result<Engine> {
        let mut config = self.config;
        let counts = [("workers", config.workers, MAX_WORKERS), ("cores", config.cores, MAX_CORES)];
        if let Some((name, _, most)) = counts.iter().find(|(_, it, most)| !(1..=*most).contains(it))
        {
            let text = format!("{name} must be from 1 to {most}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // The cores from this one on have threads.
        let threaded =
            if self.sim.is_some() { config.cores } else { usize::from(!self.background) };
        let pinning = Pinning::new(&config.cpus, threaded)?;
        if config.cores > 1 && config.cores > pinning.room() {
            // A core that spins would keep one that has work off its CPU.
            (config.spin, config.spin_time) = (false, Duration::ZERO);
        }
        let table = || {
            Table::new(config.transports.clone(), config.spin, config.limits.bulk_window)
                .with_secret(config.secret_file.is_some())
        };
        let facing = self.facing.into_iter().map(|server| facing(&table(), &server?));
        let options = Options {
            listen: self.listen.into_iter().chain(facing).collect::<Result<_>>()?,
            transports: (0..config.cores).map(|_| Box::new(table()) as _).collect(),
            secret: config.secret_file.as_deref().map(read_secret).transpose()?,
            world: None,
            pinning,
            config,
        };
        let reactors = match self.sim {
            Some(sim) => sim.admit(options)?,
            None => Reactor::for_engine(options)?,
        };
        let domain = Domain::new(Anchors::new(reactors, threaded == 0), self.spawner);
        let mut engine = Engine { handle: EngineHandle(domain.seat(0)), background: Vec::new() };
        attach_services(&domain, threaded)?;
        insight::serve(&engine)?;
        serve_margos_shutdown(&engine)?;
        // No peer reaches the other cores until the first runs.
        engine.start_threads(threaded.max(1)..domain.anchors.len())?;
        prepare(&engine)?;
        engine.start_threads(threaded..1)?;
        Ok(engine)
    }
}

/// Gives each core what it hands its peers' calls to.
fn attach_services(domain: &Arc<Domain>, threaded: usize) -> Result<()> {
    let detacher = Arc::new(Detacher(domain.clone()));
    let loads: Arc<[_]> = (0..domain.anchors.len()).map(|it| Load::new(it >= threaded)).collect();
    for (core, anchor) in domain.anchors.iter().enumerate() {
        let dispatcher = Dispatcher::new(EngineHandle(domain.seat(core)), core, detacher.clone());
        let service: Box<dyn Service> = match loads.len() {
            1 => Box::new(dispatcher),
            _ => Box::new(Lender::new(dispatcher, core, loads.clone())),
        };
        anchor.lock()?.state.service = Some(service);
    }
    Ok(())
}

/// Answers `margo_shutdown_remote_instance`, if the engine listens for Margo.
fn serve_margos_shutdown(engine: &EngineHandle) -> Result<()> {
    if !endpoints(engine.addr()).iter().any(is_mercury) {
        return Ok(());
    }
    engine.register(Rpc::<(), i32>::new("__shutdown__"), async |call, ()| {
        let config = &call.engine().0.anchor.settings.config;
        let is_allowed = config.transports.mercury.remote_shutdown;
        is_allowed.then(|| call.engine().shutdown(config.limits.timeout));
        Ok(if is_allowed { 0 } else { -1 })
    })
}

/// One endpoint for each of the server's transports that this host has.
fn facing(table: &Table, server: &Addr) -> Result<Addr> {
    let each = endpoints(server).iter().map(|endpoint| return_endpoint(table, endpoint));
    let (found, failed): (Vec<_>, Vec<_>) = each.partition(Result::is_ok);
    let chosen = if found.is_empty() { failed } else { found };
    let mut chosen = chosen.into_iter().collect::<Result<Vec<_>>>()?;
    chosen.dedup();
    addr_of(chosen)
}

fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let what = || format!("cannot use the secret_file {}", path.display());
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut bytes));
    read.map_err(|error| Error::from(error).context(what()))?;
    let secret = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    if !SECRET_LEN.contains(&secret.len()) {
        let text =
            "it must hold 16 to 4096 bytes; make one with \"head -c 32 /dev/urandom | base64\"";
        return Err(Error::new(ErrorKind::InvalidInput, text).context(what()));
    }
    Ok(secret.to_vec())
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("config", &self.config)
            .field("listen", &self.listen)
            .finish_non_exhaustive()
    }
}
