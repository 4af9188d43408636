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
mod listeners;
mod lock;
#[cfg(test)]
mod models;
mod pinning;
mod relay;
mod rounds;
mod spin;
pub(crate) mod state;
mod team;
pub(crate) mod wait;
mod waiter;
mod workers;
mod world;

use std::future::Future;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{sync, thread};

use petasos_bulk::{BulkConfig, Method};
use petasos_na::fork::Birthplace;
use petasos_na::provider::{Route, Time, Transports};
use petasos_na::{Addr, Error, ErrorKind, Payload, Result};

pub(crate) use self::anchor::{Anchor, Anchors};
pub(crate) use self::background::Background;
use self::doorbell::Doorbell;
use self::driver::{Driver, Pulse};
use self::listeners::{listen_on_all, open, split_all};
use self::lock::{Lock, Locked, Peek};
pub(crate) use self::pinning::Pinning;
use self::relay::Relay;
use self::state::{
    Clock, Commons, Parent, Runnable, Served, Shutdown, State, Terms, Verdict, closed,
};
use self::team::Team;
use self::workers::Workers;
pub(crate) use self::world::World;
use crate::config::Config;

/// What an engine's reactors are built from.
pub(crate) struct Options {
    pub config: Config,
    /// One for each of them.
    pub transports: Vec<Box<dyn Transports>>,
    pub listen: Vec<Addr>,
    /// What its peers must prove that they know.
    pub secret: Option<Vec<u8>>,
    /// The virtual clock that it runs on, if any.
    pub world: Option<Arc<World>>,
    pub pinning: Pinning,
}

/// What does not change once an engine listens.
pub(crate) struct Settings {
    /// The random number that tells this engine from any other, and from its own restart.
    pub incarnation: u64,
    pub addr: Addr,
    /// The same as handles carry it.
    pub addr_text: String,
    pub config: Config,
    transports: Box<dyn Transports>,
}

/// It has its cache lines to itself.
#[repr(align(128))]
pub(crate) struct Reactor {
    lock: Lock,
    /// Tells it from the others of this process.
    pub number: NonZeroU32,
    /// What it shares with the engine's other reactors.
    pub commons: Arc<Commons>,
    /// With its index there, unless it is the only core or a world's.
    team: Option<(Arc<Team>, usize)>,
    /// The CPU for its background thread. Once that is there, other threads leave the rounds to it.
    cpu: Option<usize>,
    is_pinned: AtomicBool,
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
    /// Builds an engine's reactors, and has the first listen. Nothing drives them yet.
    pub fn for_engine(options: Options) -> Result<Arc<[Arc<Self>]>> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let Options { config, transports, listen, secret, world, pinning } = options;
        config.limits.validate()?;
        let count = transports.len();
        let first =
            NonZeroU32::MIN.saturating_add(COUNT.fetch_add(count as u32, Ordering::Relaxed));
        let workers = Workers::new(config.workers, pinning.clone());
        let (mut reactors, mut shared) = (Vec::<Arc<Self>>::new(), Vec::new());
        let cores = Commons::cores(count, first, &config.limits, config.workers);
        let team = (count > 1 && world.is_none()).then(Arc::<Team>::default);
        for (core, transports) in cores.into_iter().zip(transports) {
            let (seed, clock, doorbells) = match &world {
                Some(world) => (world.seed(), world.clock(), None),
                None => (random_seed()?, Clock::Real, Some([Doorbell::new()?, Doorbell::new()?])),
            };
            let (number, commons, cpu) =
                (core.number(), core.commons.clone(), pinning.cpu(core.index));
            let mut state =
                State::new(core, config.limits.clone(), secret.as_deref(), seed, clock.clone());
            if config.bulk.pull_method == Some(Method::Messages) {
                state.keep_to_messages();
            }
            if config.transports.mercury.checksums {
                state.expect_mercury_checksums();
            }
            let identity = match reactors.first().map(|first| &first.settings) {
                None => listen_on_all(&listen, &*transports, &mut state, &mut shared)
                    .and_then(|addr| split_all(&mut shared, count, &mut state).map(|()| addr))
                    .map(|addr| (state.links().identity.incarnation, addr)),
                Some(first) => shared
                    .iter_mut()
                    .try_for_each(|shared| shared.join(&*transports, &mut state))
                    .map(|()| (first.incarnation, first.addr.clone())),
            };
            petasos_na::log::emit_deferred();
            let ((incarnation, addr), identity) = (identity?, &mut state.links().identity);
            (identity.incarnation, identity.addr) = (incarnation, addr.clone());
            let addr_text = addr.to_string();
            let driver = Driver::new(if config.spin { Duration::MAX } else { config.spin_time });
            let config = config.clone();
            let team = team.clone().zip(Some(reactors.len()));
            reactors.push(Arc::new_cyclic(|reactor| Self {
                number,
                commons,
                team,
                cpu,
                is_pinned: false.into(),
                birthplace: Birthplace::here(),
                workers: workers.serving(reactor.clone()),
                settings: Settings { incarnation, addr, addr_text, config, transports },
                clock,
                world: world.clone(),
                relay: Relay::default(),
                pulse: driver.pulse.clone(),
                doorbells,
                lock: Lock::new(state, driver),
            }));
        }
        // With more cores than CPUs, a helper would only keep the copy waiting for its turn.
        if let Some(team) = team.filter(|_| count <= pinning.room()) {
            team.enlist(reactors.iter().filter_map(|it| Some(it.doorbells.as_ref()?[1].clone())));
        }
        let all: Vec<_> = reactors.iter().map(Arc::downgrade).collect();
        reactors[0].commons.connect(move |core, errand| {
            if let Some(reactor) = all[core].upgrade()
                && let Ok(mut locked) = reactor.lock()
            {
                errand(&mut locked.state);
                locked.driver.summon();
            }
        });
        world.iter().for_each(|world| reactors.iter().for_each(|reactor| world.join(reactor)));
        Ok(reactors.into())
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

    /// The same at less cost, and up to a few milliseconds behind.
    #[inline]
    pub fn coarse_time(&self) -> Time {
        self.clock.coarse()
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

    /// Whether work on these terms is part of the first step of a call's handler. The round that admitted
    /// that call has made sure that it may start, so that needs no lock.
    #[inline]
    pub fn has_just_begun(&self, terms: &Terms) -> bool {
        let is_fresh = |call: Parent| call.reactor == self.number && context::is_dispatching(&call);
        terms.timeout.is_none() && terms.parent.is_some_and(is_fresh)
    }

    /// False if it is cheap to prove that `time` is still to come.
    #[inline]
    pub fn may_have_reached(&self, time: Time) -> bool {
        self.clock.may_have_reached(time)
    }

    /// Sends what has been posted.
    pub fn flush(&self) {
        if let Some(mut guard) = self.peek().ok().filter(|it| it.state.has_unflushed()) {
            guard.state.flush_now();
            lock::release(self, guard);
        }
    }

    /// Begins to shut down.
    pub fn shut_down(&self, grace: Duration) {
        if let Ok(mut locked) = self.lock() {
            Shutdown(&mut locked.state).begin(grace);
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

fn random_seed() -> Result<[u8; 32]> {
    let mut seed = [0; 32];
    // A request this short is never cut, once the kernel's generator is ready.
    let read = || rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(read).map_err(std::io::Error::from)?;
    Ok(seed)
}
