//! `sim://`: a seeded network inside one process, with faults.
//!
//! Everything that happens is an event in the queue of the node that it happens to, due at a time
//! drawn from the seed. The network reads no clock: it knows only the times that engines pass in.

mod faults;
mod links;
mod port;
mod rma;
mod state;

use std::fmt;
use std::hash::Hasher;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use petasos_na::provider::{Endpoint, Provider, Reach, Role, Route, Transports};
use petasos_na::{Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, eventfd};

pub use self::faults::{SimFabric, SimFaults};
use self::port::Port;
pub use self::state::NodeId;
use self::state::State;
use crate::loopback::{self, Loopback};

pub(crate) const SCHEME: &str = "sim";

pub(crate) fn resolve(endpoint: &Endpoint, role: Role) -> Result<Vec<Route>> {
    if role != Role::Listen && endpoint.location().is_empty() {
        let text = format!("\"{endpoint}\" is not an address: to connect, it needs a name");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(vec![Route { endpoint: endpoint.clone(), instance: SCHEME.into(), reach: Reach::Process }])
}

/// Joins the process-wide network, which has no delay and no faults, on the real clock.
pub(crate) fn open() -> Result<Box<dyn Provider>> {
    static SHARED: LazyLock<Network> = LazyLock::new(|| {
        let network = Network::new(0);
        network.set_faults(SimFaults { delay: Duration::ZERO, ..SimFaults::default() });
        network
    });
    let doorbell = ParentOnly::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
    Ok(Box::new(Port::new(SHARED.clone(), SHARED.new_node(), SimFabric::default(), Some(doorbell))))
}

/// A simulated network. Its clones are the same network.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

/// What a simulated network has seen, and what its engines still hold on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Audit {
    /// A hash of every event so far, with its time.
    pub history: u64,
    /// The first breach of the provider interface by an engine.
    pub violation: Option<&'static str>,
    /// Ends of links that have not been closed.
    pub connections: usize,
    /// Memory that is registered.
    pub registrations: usize,
    /// Ranges that are lent.
    pub loans: usize,
    /// One-sided operations in flight.
    pub operations: usize,
    /// Frames sent so far by the side of each link that dialed.
    pub dialers_frames: u64,
}

impl Network {
    /// A network with the default [`SimFaults`], whose every choice follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State::new(seed, SimFaults::default()))))
    }

    /// A place for one more engine.
    pub fn new_node(&self) -> NodeId {
        NodeId(self.lock().serial())
    }

    /// Places for the cores of one more engine. They take turns at the links to the first's names.
    pub fn new_nodes(&self, cores: usize) -> Vec<NodeId> {
        let nodes: Vec<_> = (0..cores).map(|_| self.new_node()).collect();
        if let [first, _, ..] = nodes[..] {
            self.lock().cores.insert(first, nodes.clone().into());
        }
        nodes
    }

    /// The provider of the engine at `node`. It has no descriptor, so it needs a virtual clock.
    pub(crate) fn open(&self, node: NodeId, fabric: SimFabric) -> Box<dyn Provider> {
        Box::new(Port::new(self.clone(), node, fabric, None))
    }

    /// The transports of the engine at `node`: this network, and nothing outside it.
    pub fn transports(&self, node: NodeId, fabric: SimFabric) -> Box<dyn Transports> {
        Box::new(Confined { network: self.clone(), node, fabric })
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, faults: SimFaults) {
        self.lock().faults = faults;
    }

    /// Holds back everything between two nodes, silently.
    pub fn partition(&self, a: NodeId, b: NodeId) {
        self.lock().partitions.insert((a.min(b), a.max(b)));
    }

    /// Ends every partition. What they held back arrives, where its link is still there.
    pub fn heal(&self) {
        let mut state = self.lock();
        for (a, b) in std::mem::take(&mut state.partitions) {
            state.release(a);
            state.release(b);
        }
    }

    /// Breaks the links of `node`, frees its names, and keeps it off the network for good.
    pub fn kill(&self, node: NodeId) {
        self.lock().kill(node);
    }

    /// Takes stock.
    pub fn audit(&self) -> Audit {
        let state = self.lock();
        Audit {
            history: state.history.finish(),
            violation: state.violation,
            connections: state.ends.len(),
            registrations: state.nodes.values().map(|node| node.registrations.len()).sum(),
            dialers_frames: state.dialers_frames,
            loans: state.grants.len(),
            operations: state.nodes.values().map(|node| node.operations.len()).sum(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Confined {
    network: Network,
    node: NodeId,
    fabric: SimFabric,
}

impl Transports for Confined {
    fn resolve(&self, endpoint: &Endpoint, role: Role) -> Result<Vec<Route>> {
        if endpoint.scheme() != SCHEME {
            let text = "an engine in a simulation can use only sim:// addresses";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        resolve(endpoint, role)
    }

    fn open(&self, route: &Route) -> Result<Box<dyn Provider>> {
        match route.endpoint.scheme() {
            SCHEME => Ok(self.network.open(self.node, self.fabric)),
            _ => Ok(Box::new(Loopback::default())),
        }
    }

    fn loopback(&self) -> Route {
        loopback::route()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}
