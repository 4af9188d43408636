//! An engine: building it, listening, answering calls, and shutting it down.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::mutex::Mutex;
use super::{Locked, Parent, Reply, Service, World};
use crate::addr::{Addr, Endpoint, addr_of_listeners, endpoints};
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Birthplace;
use crate::limits::Limits;
use crate::memory::Arena;
use crate::progress::{Bell, Duty, Pulse, Relay};
use crate::provider::{Role, Route, Transports};
use crate::state::{Counters, Life, Port, State, closed};
use crate::time::Time;

/// What an engine is built from.
#[expect(missing_debug_implementations, reason = "it holds a secret")]
pub struct Options {
    /// Its timeouts and bounds.
    pub limits: Limits,
    /// Its transports.
    pub transports: Box<dyn Transports>,
    /// Where it listens.
    pub listen: Vec<Addr>,
    /// What its peers must prove that they know.
    pub secret: Option<Vec<u8>>,
    /// How long a wait spins before it sleeps. `Duration::MAX` never sleeps.
    pub spin: Duration,
    /// The virtual clock that it runs on, if any.
    pub world: Option<Arc<World>>,
}

/// One unit of progress: providers, links and operations behind one lock.
pub struct Node {
    lock: Mutex<State>,
    pub(crate) pulse: Arc<Pulse>,
    pub(crate) relay: Relay,
    number: u64,
    birthplace: Birthplace,
    incarnation: u64,
    addr: Addr,
    pub(super) transports: Box<dyn Transports>,
    world: Option<Arc<World>>,
    /// For a sleeping caller, and for the sleeping background thread. A world's engines never sleep.
    bells: Option<[Arc<Bell>; 2]>,
}

impl Node {
    /// Builds an engine and has it listen. Nothing drives it yet.
    pub fn new(options: Options) -> Result<Arc<Self>> {
        let Options { limits, transports, listen, secret, spin, world } = options;
        limits.validate()?;
        let (seed, bells) = match &world {
            Some(world) => (world.seed(), None),
            None => (random_seed()?, Some([Arc::new(Bell::new()?), Arc::new(Bell::new()?)])),
        };
        let state = State::new(limits, secret.as_deref(), seed, Duty::new(spin), world.clone());
        let mut node = Self {
            incarnation: state.identity.incarnation,
            pulse: state.duty.pulse.clone(),
            relay: Relay::default(),
            number: state.number,
            lock: Mutex::new(state),
            birthplace: Birthplace::here(),
            addr: Addr::default(),
            transports,
            world,
            bells,
        };
        let bound = listen.iter().flat_map(endpoints).map(|endpoint| {
            node.listen(endpoint)
                .map_err(|error| error.context(format_args!("cannot listen on {endpoint}")))
        });
        node.addr = addr_of_listeners(bound.collect::<Result<_>>()?)?;
        node.lock()?.identity.addr = node.addr.clone();
        let node = Arc::new(node);
        node.world.iter().for_each(|world| world.join(&node));
        Ok(node)
    }

    fn listen(&self, endpoint: &Endpoint) -> Result<Vec<Endpoint>> {
        let mut advertised = Vec::new();
        for route in self.transports.resolve(endpoint, Role::Listen)? {
            let port = self.port_for(&route)?;
            let bound = self.lock()?.ports[port]
                .provider
                .as_mut()
                .ok_or_else(closed)?
                .listen(&route.endpoint)?;
            advertised.extend(self.transports.advertise(endpoint, bound)?);
        }
        Ok(advertised)
    }

    /// The port for a route. Opening one can take seconds, so that is done outside the lock.
    pub(super) fn port_for(&self, route: &Route) -> Result<usize> {
        if let Some(port) = self.lock()?.find_port(&route.instance) {
            return Ok(port);
        }
        let loopback = *route == self.transports.loopback();
        let port = Port::new(self.transports.open(route)?, route.instance.clone(), loopback)?;
        let mut state = self.lock()?;
        if state.life == Life::Closed {
            return Err(closed());
        }
        Ok(state.find_port(&route.instance).unwrap_or_else(|| {
            state.ports.push(port);
            // A sleeper must wake, to sleep on the new descriptor too.
            state.unflushed = true;
            state.ports.len() - 1
        }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        Ok(Locked::new(&self.lock))
    }

    /// An error in a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.is_forked() {
            let text = "an engine cannot be used in a forked child; build a new one there";
            return Err(Error::new(ErrorKind::WrongContext, text));
        }
        Ok(())
    }

    /// Whether this process is a forked copy of the engine's. The engine must then be leaked.
    #[inline]
    pub fn is_forked(&self) -> bool {
        !self.birthplace.is_here()
    }

    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn bell(&self, background: bool) -> Option<&Arc<Bell>> {
        self.bells.as_ref().map(|bells| &bells[usize::from(background)])
    }

    /// The virtual clock that the engine runs on, if any.
    #[inline]
    pub fn world(&self) -> Option<&Arc<World>> {
        self.world.as_ref()
    }

    /// The time on the engine's clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.world.as_ref().map_or_else(Time::now, |world| world.now())
    }

    /// Whether that clock has reached `time`. This is cheaper than reading it.
    #[inline]
    pub fn has_passed(&self, time: Time) -> bool {
        (self.world.is_some() || Time::may_have_reached(time)) && self.now() >= time
    }

    /// Where it listens.
    pub fn addr(&self) -> &Addr {
        &self.addr
    }

    /// The random number that tells this engine from any other, and from its own restart.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// Sets what serves its calls. It is dropped when the engine closes.
    pub fn set_service(&self, service: Box<dyn Service>) -> Result<()> {
        let _replaced = self.lock()?.service.replace(service);
        Ok(())
    }

    /// Answers a call after its dispatch.
    pub fn answer(&self, reply: Reply) {
        if let Ok(mut state) = self.lock() {
            if !state.duty.in_round {
                state.read_clock();
            }
            state.answer_call(reply.id, reply.result);
        }
    }

    /// Why a call's work should stop, if it should.
    pub fn check(&self, call: Parent) -> Result<()> {
        let mut state = self.lock()?;
        state.read_clock();
        state.expiry(call.deadline, Some(call.served)).map_or(Ok(()), Err)
    }

    /// Sends what has been posted.
    pub fn flush(&self) {
        if let Ok(mut state) = self.lock() {
            state.read_clock();
            state.flush();
        }
    }

    /// Begins to shut down; see `Work::UntilClosed` for the end.
    pub fn shut_down(&self, grace: Duration) {
        if let Ok(mut state) = self.lock() {
            state.read_clock();
            state.begin_shutdown(grace);
            state.duty.summon();
        }
    }

    /// The counters as they stand.
    pub fn counters(&self) -> Counters {
        self.lock().map(|state| state.snapshot()).unwrap_or_default()
    }

    /// Makes a pool's memory known, so that it is registered once and can be shared.
    pub fn add_arena(&self, arena: Arc<Arena>) -> Result<()> {
        self.lock()?.regions.add_arena(arena);
        Ok(())
    }

    /// Forgets a pool, none of whose memory is in use.
    pub fn remove_arena(&self, arena: &Arena) {
        if let Ok(mut state) = self.lock() {
            state.remove_arena(arena);
        }
    }
}

fn random_seed() -> Result<[u8; 32]> {
    let mut seed = [0; 32];
    // A request this short is never cut, once the kernel's generator is ready.
    let read = || rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(read).map_err(std::io::Error::from)?;
    Ok(seed)
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("addr", &self.addr).finish_non_exhaustive()
    }
}
