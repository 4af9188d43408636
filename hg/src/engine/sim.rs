//! Engines on a simulated network with a virtual clock, for tests.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos_na::provider::{Time, Transports};
use petasos_na::{Error, ErrorKind, Result};
use petasos_providers::sim::{Audit, Network, NodeId, SimFabric, SimFaults};

use super::{Builder, Engine, EngineHandle};
use crate::config::Config;
use crate::mutex::lock;
use crate::operation::{Operation, Work, nothing};
use crate::reactor::{Anchors, Options, Pinning, Reactor, World};

/// A network inside this process, with faults and a virtual clock, for testing a daemon.
///
/// Its engines have no threads. Waiting on any of them runs all of them, and when none has work the
/// clock jumps to the next timer. As long as one thread does the waiting and the handlers are
/// async, one seed gives one run. Its clones are the same simulation.
///
/// ```
/// use std::time::Duration;
/// use petasos::{ErrorKind, Rpc, Sim};
///
/// const DOUBLE: Rpc<u32, u32> = Rpc::new("example.double");
///
/// let sim = Sim::new(7);
/// let (server, client) = (sim.engine().listen("sim://server").build()?, sim.engine().build()?);
/// server.register(DOUBLE, async |_, number| Ok(2 * number))?;
/// let peer = client.peer("sim://server")?;
/// assert_eq!(peer.call(DOUBLE, &21).wait()?, 42);
///
/// sim.partition(&client, &server)?;
/// let error = peer.call(DOUBLE, &21).timeout(Duration::from_secs(5)).wait().unwrap_err();
/// assert_eq!(error.kind(), Some(ErrorKind::TimedOut));
/// assert!(sim.elapsed() >= Duration::from_secs(5));
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sim {
    world: Arc<World>,
    began: Time,
    network: Network,
    fabric: SimFabric,
    /// Where the cores of each engine are on the network, by its incarnation.
    nodes: Arc<Mutex<BTreeMap<u64, Vec<NodeId>>>>,
    wrap: Wrap,
}

/// What a new engine's transports pass through.
type Wrap = fn(Box<dyn Transports>) -> Box<dyn Transports>;

impl Sim {
    /// A simulation whose every choice follows from `seed`, with the default fabric and faults.
    pub fn new(seed: u64) -> Self {
        Self::with_fabric(seed, SimFabric::default())
    }

    /// The same, with another kind of one-sided access, or none.
    pub fn with_fabric(seed: u64, fabric: SimFabric) -> Self {
        let (world, network) = (World::new(seed), Network::new(seed));
        Self { began: world.now(), world, network, fabric, nodes: Arc::default(), wrap: |it| it }
    }

    /// Has the transports of later engines wrapped, so that a fuzz target can edit their frames.
    #[cfg(feature = "fuzzing")]
    #[doc(hidden)]
    pub fn wrapping(self, wrap: Wrap) -> Self {
        Self { wrap, ..self }
    }

    /// Begins to build an engine in this simulation. It can use only `sim://` addresses, whose
    /// names are this simulation's own.
    pub fn engine(&self) -> Builder {
        Builder::new().simulated(self.clone())
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, faults: SimFaults) {
        self.network.set_faults(faults);
    }

    /// Silently holds back everything between two engines, until [`heal`](Self::heal).
    pub fn partition(&self, one: &EngineHandle, other: &EngineHandle) -> Result<()> {
        let (ones, others) = (self.nodes_of(one)?, self.nodes_of(other)?);
        for one in ones {
            others.iter().for_each(|other| self.network.partition(one, *other));
        }
        Ok(())
    }

    /// Ends every partition. What was held back arrives, unless its link has timed out.
    pub fn heal(&self) {
        self.network.heal();
    }

    /// Ends an engine as `kill -9` would: it sends nothing more, its peers see their links break,
    /// and its names are free for a restart.
    pub fn kill(&self, engine: Engine) -> Result<()> {
        self.nodes_of(&engine)?.into_iter().for_each(|node| self.network.kill(node));
        engine.shutdown(Duration::ZERO);
        Ok(())
    }

    /// Runs every engine while `duration` passes on the virtual clock.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        // Only an engine can wait, so this takes one of its own, with no place on the network.
        let sleeper = Reactor::for_engine(Options {
            config: Config::default(),
            transports: vec![self.network.transports(self.network.new_node(), self.fabric)],
            listen: Vec::new(),
            secret: None,
            world: Some(self.world.clone()),
            pinning: Pinning::default(),
        })?;
        let sleeper = Anchors::new(sleeper, false);
        Operation::new(&sleeper[0], Work::Sleep(duration), nothing).detach().wait()
    }

    /// How much virtual time has passed.
    pub fn elapsed(&self) -> Duration {
        self.world.now() - self.began
    }

    /// What the network has seen and still holds, for the library's own tests.
    #[doc(hidden)]
    pub fn audit(&self) -> Audit {
        self.network.audit()
    }

    /// Makes an engine from `options`, with this simulation's clock and transport.
    pub(super) fn admit(&self, options: Options) -> Result<Arc<[Arc<Reactor>]>> {
        let (nodes, world) = (self.network.new_nodes(options.config.cores), self.world.clone());
        let transports =
            nodes.iter().map(|it| (self.wrap)(self.network.transports(*it, self.fabric))).collect();
        let reactors = Reactor::for_engine(Options { transports, world: Some(world), ..options })?;
        lock(&self.nodes).insert(reactors[0].settings.incarnation, nodes);
        Ok(reactors)
    }

    fn nodes_of(&self, engine: &EngineHandle) -> Result<Vec<NodeId>> {
        let reactor = &engine.0.anchor;
        let ours = reactor.world.as_ref().is_some_and(|world| Arc::ptr_eq(world, &self.world));
        lock(&self.nodes).get(&reactor.settings.incarnation).cloned().filter(|_| ours).ok_or_else(
            || {
                let text = "the engine is not in this simulation; build it with Sim::engine";
                Error::new(ErrorKind::InvalidInput, text)
            },
        )
    }
}
