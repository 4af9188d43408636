//! The domain: what a program has attached to its engine, and the reactors that serve it.
//!
//! A small call takes no lock that another core takes, and counts references only to its own [`Seat`].

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use petasos_bulk::WeakStock;
use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Result, catch, log};

use super::PeerEvent;
use super::builder::Spawner;
use super::registry::{Entry, Registry};
use super::signals::Watcher;
use super::underway::Underway;
use crate::counters::Counters;
use crate::mutex::lock;
use crate::reactor::state::{State, closed};
use crate::reactor::{Anchor, Anchors};
use crate::rpc::Header;
use crate::task::Watch;

/// A handler that runs for this many nanoseconds without waiting has blocked its core.
const BLOCKED: u64 = 100_000_000;

/// The domain, as seen from one core.
#[repr(align(128))]
pub(super) struct Seat {
    pub anchor: Arc<Anchor>,
    pub domain: Arc<Domain>,
    pub underway: Arc<Underway>,
}

impl Deref for Seat {
    type Target = Domain;

    #[inline]
    fn deref(&self) -> &Domain {
        &self.domain
    }
}

#[repr(align(128))]
pub(super) struct Domain {
    pub anchors: Anchors,
    pub spawner: Option<Spawner>,
    pub built: Time,
    pub underway: Box<[Arc<Underway>]>,
    pub streams: OnceLock<Arc<dyn Any + Send + Sync>>,
    /// How many one-way calls are finding their server, and how many have found none.
    pub unsent: Watch<usize>,
    pub never_sent: AtomicU64,
    /// Each core has its own copy of each handler. They change together, under `attached`.
    registries: Box<[OwnLine<Mutex<Registry>>]>,
    /// `None` once the engine has closed: handlers may hold handles to it, and must be let go.
    attached: Mutex<Option<Attached>>,
    /// The threads that watch for signals. They end when that is let go.
    threads: Mutex<Vec<JoinHandle<()>>>,
    shutting_down: AtomicBool,
    /// How often a handler has blocked its core, and the RPCs that have been logged for it.
    blocked: (AtomicU64, Mutex<BTreeSet<&'static str>>),
}

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

#[derive(Default)]
pub(super) struct Attached {
    pub observers: Vec<Arc<dyn Fn(PeerEvent) + Send + Sync>>,
    pub signals: Vec<Watcher>,
    pub pools: Vec<WeakStock>,
}

impl Attached {
    /// Those that are gone are forgotten whenever the list would grow.
    pub fn add_pool(&mut self, pool: WeakStock) {
        if self.pools.len() == self.pools.capacity() {
            self.pools.retain(WeakStock::is_alive);
            self.pools.reserve(self.pools.len());
        }
        self.pools.push(pool);
    }
}

/// Lets go of what is attached when the last of the reactors, which share it, has closed.
pub(super) struct Detacher(pub Arc<Domain>);

impl Drop for Detacher {
    fn drop(&mut self) {
        self.0.detach();
    }
}

impl Domain {
    pub fn new(anchors: Anchors, spawner: Option<Spawner>) -> Arc<Self> {
        Arc::new(Self {
            registries: anchors.iter().map(|_| OwnLine::default()).collect(),
            underway: anchors.iter().map(|_| Underway::new()).collect(),
            streams: OnceLock::new(),
            unsent: Watch::new(0),
            never_sent: 0.into(),
            built: anchors[0].now(),
            anchors,
            spawner,
            attached: Mutex::new(Some(Attached::default())),
            threads: Mutex::default(),
            shutting_down: false.into(),
            blocked: Default::default(),
        })
    }

    pub fn seat(self: &Arc<Self>, core: usize) -> Arc<Seat> {
        let (anchor, underway) = (self.anchors[core].clone(), self.underway[core].clone());
        Arc::new(Seat { anchor, domain: self.clone(), underway })
    }

    /// Runs `change` under a lock. It must neither run nor drop the program's code.
    pub fn attached<R>(&self, change: impl FnOnce(&mut Attached) -> Result<R>) -> Result<R> {
        self.anchors[0].check_process()?;
        lock(&self.attached).as_mut().map_or_else(|| Err(closed()), change)
    }

    pub fn registry(&self, core: usize) -> MutexGuard<'_, Registry> {
        lock(&self.registries[core].0)
    }

    /// Does the same to each core's registry, on the terms of [`attached`](Self::attached).
    pub fn registries<R>(
        &self,
        mut change: impl FnMut(usize, &mut Registry) -> Result<R>,
    ) -> Result<Vec<R>> {
        let cores = 0..self.registries.len();
        self.attached(|_| cores.map(|core| change(core, &mut self.registry(core))).collect())
    }

    /// Gives each core its entry for a handler, and its part of the handler's limit on calls at once.
    pub fn add_handler(&self, entries: &[Arc<Entry>], limit: Option<usize>) -> Result<()> {
        if limit == Some(0) {
            let text = format!("the max_calls of \"{}\" must be at least 1", entries[0].name);
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let parts = limit.map(|limit| self.anchors[0].commons.share(limit as u64));
        let mut parts = parts.unwrap_or_default().into_iter();
        // No call finds the handler until its registry is released, which is after the limit is set.
        let add = |core: usize, registry: &mut Registry| {
            let Entry { header, aliases, .. } = &*entries[core];
            registry.insert(&entries[core])?;
            self.tell_reactor(core, |state| {
                state.limit_rpc(*header, parts.next());
                state.names().add(*header, aliases);
            })
        };
        self.registries(add).map(drop)
    }

    pub fn remove_handler(&self, name: &str, header: Header) -> Result<Vec<Arc<Entry>>> {
        self.registries(|core, registry| {
            let entry = registry.remove(name, header)?;
            self.tell_reactor(core, |state| {
                state.limit_rpc(header, None);
                state.names().remove(header, &entry.aliases);
            })?;
            Ok(entry)
        })
    }

    /// It only peeks, since nothing else may run under the locks that its callers hold.
    fn tell_reactor(&self, core: usize, change: impl FnOnce(&mut State)) -> Result<()> {
        Ok(change(&mut self.anchors[core].peek()?.state))
    }

    /// Lets go of all that is attached, one by one, as a second panic during the first would abort.
    fn detach(&self) {
        let attached = lock(&self.attached).take();
        for core in 0..self.registries.len() {
            let _dropped_after_the_lock = std::mem::take(&mut *self.registry(core));
        }
        for observer in attached.into_iter().flat_map(|attached| attached.observers) {
            let _ = catch(|| drop(observer));
        }
    }

    pub fn counters(&self) -> Counters {
        let handlers_blocked = self.blocked.0.load(Ordering::Relaxed);
        let one_way_calls_lost = self.never_sent.load(Ordering::Relaxed);
        let each = self.anchors.iter().filter_map(|it| Some(it.peek().ok()?.state.counters()));
        each.fold(
            Counters { handlers_blocked, one_way_calls_lost, ..Counters::default() },
            Counters::plus,
        )
    }

    /// Counts a handler that ran from one time to another without waiting, if that is too long.
    #[inline]
    pub fn check_blocked(&self, rpc: &'static str, began: Time, ended: Time) {
        if ended.nanos_since(began) >= BLOCKED {
            self.count_blocked(rpc, ended - began);
        }
    }

    #[cold]
    fn count_blocked(&self, rpc: &'static str, time: Duration) {
        self.blocked.0.fetch_add(1, Ordering::Relaxed);
        if lock(&self.blocked.1).insert(rpc) {
            log!(
                warn,
                rpc,
                ?time,
                "a handler blocked its core, where no other call or transfer could move; use \
                 register_blocking for work that blocks or computes for long"
            );
        }
    }

    pub fn shut_down(&self, grace: Duration) {
        self.shutting_down.store(true, Ordering::Relaxed);
        self.anchors.iter().for_each(|anchor| anchor.shut_down(grace));
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shutting_down.load(Ordering::Relaxed)
    }

    pub fn add_thread(&self, thread: JoinHandle<()>) {
        lock(&self.threads).push(thread);
    }

    /// Waits for the threads of a closed engine to end.
    pub fn join_threads(&self) {
        self.detach();
        let (threads, current) =
            (std::mem::take(&mut *lock(&self.threads)), std::thread::current().id());
        threads.into_iter().filter(|it| it.thread().id() != current).for_each(|it| _ = it.join());
        self.anchors[0].workers.join(self.anchors[0].settings.config.limits.linger);
    }
}
