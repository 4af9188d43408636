//! A reactor: one core's providers, sessions, operations and handlers, behind one lock.
//!
//! `state` is what the lock guards. The other files here say which thread runs its rounds, and how
//! threads wait between them.

mod anchor;
mod background;
pub(crate) mod context;
mod descriptor;
mod doorbell;
mod driver;
mod lock;
mod relay;
mod rounds;
mod spin;
pub(crate) mod state;
pub(crate) mod wait;
mod waiter;
mod workers;
mod world;

use std::future::Future;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use petasos_bulk::BulkConfig;
use petasos_na::fork::Birthplace;
use petasos_na::provider::{self, Role, Route, Time, Transports, addr_of_listeners, endpoints};
use petasos_na::{Addr, Error, ErrorKind, Payload, Result};

pub(crate) use self::anchor::Anchor;
pub(crate) use self::background::Background;
use self::doorbell::Doorbell;
use self::driver::{Driver, Pulse};
use self::lock::{Lock, Locked, Peek};
use self::relay::Relay;
use self::state::{Clock, Endpoint, Parent, Runnable, Served, State, Verdict, closed};
use self::workers::Workers;
pub(crate) use self::world::World;
use crate::config::Config;

/// What a reactor is built from.
pub(crate) struct Options {
    pub config: Config,
    pub transports: Box<dyn Transports>,
    pub listen: Vec<Addr>,
    /// What its peers must prove that they know.
    pub secret: Option<Vec<u8>>,
    /// The virtual clock that it runs on, if any.
    pub world: Option<Arc<World>>,
}

/// What does not change once an engine listens.
pub(crate) struct Settings {
    /// The random number that tells this engine from any other, and from its own restart.
    pub incarnation: u64,
    pub addr: Addr,
    /// The same as handles carry it, unless it is empty.
    pub addr_text: Option<Arc<str>>,
    pub config: Config,
    transports: Box<dyn Transports>,
}

pub(crate) struct Reactor {
    lock: Lock,
    /// Tells it from the others of this process.
    pub number: NonZeroU32,
    birthplace: Birthplace,
    pub settings: Settings,
    clock: Clock,
    pub world: Option<Arc<World>>,
    pub workers: Workers,
    pub relay: Relay,
    pulse: Arc<Pulse>,
    /// For a sleeping caller, and for the sleeping background thread. A world's reactors never sleep.
    doorbells: Option<[Arc<Doorbell>; 2]>,
}

impl Reactor {
    /// Builds a reactor and has it listen. Nothing drives it yet.
    pub fn new(
        Options { config, transports, listen, secret, world }: Options,
    ) -> Result<Arc<Self>> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        config.limits.validate()?;
        let number = NonZeroU32::MIN.saturating_add(COUNT.fetch_add(1, Ordering::Relaxed));
        let (seed, clock, doorbells) = match &world {
            Some(world) => (world.seed(), world.clock(), None),
            None => (random_seed()?, Clock::Real, Some([Doorbell::new()?, Doorbell::new()?])),
        };
        let limits = (config.limits.clone(), config.workers);
        let mut state = State::new(number, limits, secret.as_deref(), seed, clock.clone());
        let bound = listen.iter().flat_map(endpoints).map(|endpoint| {
            listen_on(endpoint, &*transports, &mut state)
                .map_err(|error| error.context(format_args!("cannot listen on {endpoint}")))
        });
        let addr = bound.collect::<Result<_>>().and_then(addr_of_listeners);
        petasos_na::log::emit_deferred();
        let identity = &mut state.links().identity;
        identity.addr = addr?;
        let (incarnation, addr) = (identity.incarnation, identity.addr.clone());
        let addr_text = (!addr.is_empty()).then(|| addr.to_string().into());
        let driver = Driver::new(if config.spin { Duration::MAX } else { config.spin_time });
        let reactor = Arc::new_cyclic(|reactor| Self {
            number,
            birthplace: Birthplace::here(),
            workers: Workers::new(config.workers, reactor.clone()),
            settings: Settings { incarnation, addr, addr_text, config, transports },
            clock,
            world,
            relay: Relay::default(),
            pulse: driver.pulse.clone(),
            doorbells,
            lock: Lock::new(state, driver),
        });
        reactor.world.iter().for_each(|world| world.join(&reactor));
        Ok(reactor)
    }

    pub fn bulk_config(&self) -> &BulkConfig {
        &self.settings.config.bulk
    }

    /// The number of the endpoint for a route. Opening one can take seconds, so that is done outside
    /// the lock.
    fn endpoint_for(&self, route: &Route) -> Result<usize> {
        if let Some(endpoint) = self.lock()?.state.endpoints.find(&route.instance) {
            return Ok(endpoint);
        }
        let mut opened = Some(open(route, &*self.settings.transports)?);
        let state = &mut self.lock()?.state;
        if state.life.is_closed() { Err(closed()) } else { Ok(state.endpoints.add(&mut opened)) }
    }

    /// Takes the lock. It fails in a forked child.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        Ok(Locked::new(self))
    }

    /// Runs `act` under the lock.
    #[inline]
    pub fn with_state<R>(&self, act: impl FnOnce(&mut State) -> R) -> Result<R> {
        let mut guard = self.peek()?;
        let result = act(&mut guard.state);
        lock::release(self, guard);
        Ok(result)
    }

    /// Takes the lock at less cost, for a look that leaves nothing to do.
    #[inline]
    pub fn peek(&self) -> Result<Peek<'_>> {
        self.check_process()?;
        Ok(self.lock.acquire())
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        #[cold]
        fn forked() -> Error {
            let text = "an engine cannot be used in a forked child; build a new one there";
            Error::new(ErrorKind::WrongContext, text)
        }
        if self.birthplace.is_here() { Ok(()) } else { Err(forked()) }
    }

    /// The time on its clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Answers a call after its dispatch.
    pub fn answer(&self, served: &Served, verdict: Verdict, payload: Payload) {
        if let Ok(mut locked) = self.lock() {
            locked.state.answer(served, verdict, payload);
        }
    }

    /// Why a call's work should stop, if it should.
    pub fn check(&self, call: &Parent) -> Result<()> {
        let state = &mut self.peek()?.state;
        state.read_clock();
        state.check(call.deadline, call.serial)
    }

    /// Sends what has been posted.
    pub fn flush(&self) {
        let _ = self.with_state(State::flush_now);
    }

    /// Begins to shut down.
    pub fn shut_down(&self, grace: Duration) {
        if let Ok(mut locked) = self.lock() {
            locked.state.shut_down(grace);
            locked.driver.summon();
        }
    }

    /// Runs `future` in the progress loop, until it ends or the engine closes.
    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Unpin + Send + 'static) {
        let Ok(mut locked) = self.lock() else { return };
        if locked.state.life.is_closed() {
            return locked.state.garbage().push(Box::new(future));
        }
        let reactor = Arc::downgrade(self);
        locked.state.tasks.spawn(future, move |task| schedule(&reactor, task));
    }

    /// A copy of the descriptor that is readable whenever a round is needed.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        let locked = &mut *self.lock()?;
        locked.driver.descriptor(self.world.is_some(), &mut locked.state)
    }
}

/// Once the engine has closed the task is dropped instead, after the lock is released.
fn schedule(reactor: &Weak<Reactor>, task: Runnable) {
    if let Some(reactor) = reactor.upgrade()
        && let Ok(mut locked) = reactor.lock()
        && !locked.state.life.is_closed()
    {
        locked.state.tasks.wake(task);
    }
}

fn open(route: &Route, transports: &dyn Transports) -> Result<Endpoint> {
    Endpoint::new(transports.open(route)?, route.instance.clone(), *route == transports.loopback())
}

/// Listens on each route of `asked`, and returns what to tell peers.
fn listen_on(
    asked: &provider::Endpoint,
    transports: &dyn Transports,
    state: &mut State,
) -> Result<Vec<provider::Endpoint>> {
    let mut advertised = Vec::new();
    for route in transports.resolve(asked, Role::Listen)? {
        let endpoint = match state.endpoints.find(&route.instance) {
            Some(endpoint) => endpoint,
            None => state.endpoints.add(&mut Some(open(&route, transports)?)),
        };
        let bound =
            state.endpoints.provider(endpoint).ok_or_else(closed)?.listen(&route.endpoint)?;
        advertised.extend(transports.advertise(asked, bound)?);
    }
    Ok(advertised)
}

fn random_seed() -> Result<[u8; 32]> {
    let mut seed = [0; 32];
    // A request this short is never cut, once the kernel's generator is ready.
    let read = || rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(read).map_err(std::io::Error::from)?;
    Ok(seed)
}
