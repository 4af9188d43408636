//! A stand-in for libfabric that behaves as four of its hardware providers are documented to, and
//! ends the process at any call that the real one would refuse or that its manual leaves undefined.
//!
//! All endpoints are in this process, and one lock covers them. An object is known by its address,
//! which is never used again, so a closed one is always recognised.

#[allow(dead_code)]
#[path = "../../../../providers/src/fabric/ofi/abi.rs"]
mod abi;
mod connections;
pub mod controls;
mod endpoints;
mod info;
mod loader;
mod memory;
mod messages;
mod objects;
mod profile;
mod queues;
mod transfers;

use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::{Index, IndexMut};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use self::endpoints::{Endpoint, Operation};
use self::memory::{Domain, Region};
use self::objects::Object;
use self::queues::Queue;

/// An object's address.
type Id = usize;

#[derive(Default)]
struct World {
    objects: Open<Object>,
    domains: Open<Domain>,
    regions: Open<Region>,
    /// Each place holds the number of an endpoint, until it is removed.
    vectors: Open<Vec<Option<u32>>>,
    queues: Open<Queue>,
    endpoints: Open<Endpoint>,
    /// Each listener's port.
    listeners: Open<u16>,
    /// The endpoints, by the number in their name.
    names: HashMap<u32, Id>,
    /// The operations whose completion has not been read, by their context.
    operations: HashMap<usize, Operation>,
    /// The last number given to a name, a port or a key.
    serial: u32,
    registrations: usize,
    /// Regions that begin at these addresses fail to close.
    stuck: Vec<usize>,
    damage: Option<Damage>,
    /// What runs before so many bytes are registered.
    hook: Option<(usize, Arc<dyn Fn() + Send + Sync>)>,
}

/// What happens to each message on its way.
pub type Damage = Box<dyn FnMut(&mut Vec<u8>) + Send>;

impl World {
    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }
}

fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    WORLD.lock().unwrap()
}

/// Fails the test. A panic could not cross the C interface, and the harness would swallow its text.
#[track_caller]
fn refuse(rule: &str) -> ! {
    let (thread, place) = (std::thread::current(), std::panic::Location::caller());
    let text = format!("{}: the provider refuses: {rule} ({place})\n", thread.name().unwrap_or(""));
    let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
    std::process::abort()
}

#[track_caller]
fn require(holds: bool, rule: &str) {
    if !holds {
        refuse(rule);
    }
}

/// The open objects of one kind.
struct Open<T>(HashMap<Id, T>);

const NOT_OPEN: &str = "an object must be open, bound where it is needed, and of the right kind";

impl<T> Default for Open<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Open<T> {
    fn has(&self, id: Id) -> bool {
        self.0.contains_key(&id)
    }
}

impl<T> Index<Id> for Open<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, id: Id) -> &T {
        let Some(object) = self.0.get(&id) else { refuse(NOT_OPEN) };
        object
    }
}

impl<T> IndexMut<Id> for Open<T> {
    #[track_caller]
    fn index_mut(&mut self, id: Id) -> &mut T {
        let Some(object) = self.0.get_mut(&id) else { refuse(NOT_OPEN) };
        object
    }
}

/// What a call that returns a count makes of an error number.
fn failure(errno: c_int) -> isize {
    -errno as isize
}
