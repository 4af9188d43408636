//! The domain: what a program has attached to its engine, and the reactor that serves it.
//!
//! A small call takes no lock on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use petasos_na::{Result, catch};

use super::builder::Spawner;
use super::registry::Registry;
use super::signals::Watcher;
use super::{PeerEvent, lock};
use crate::reactor::state::closed;
use crate::reactor::{Anchor, Reactor};

pub(super) struct Domain {
    pub anchor: Arc<Anchor>,
    pub spawner: Option<Spawner>,
    /// `None` once the engine has closed: handlers may hold handles to it, and must be let go.
    attached: Mutex<Option<Attached>>,
    /// The threads that watch for signals. They end when that is let go.
    threads: Mutex<Vec<JoinHandle<()>>>,
    shutting_down: AtomicBool,
}

#[derive(Default)]
pub(super) struct Attached {
    pub registry: Registry,
    pub observers: Vec<Arc<dyn Fn(PeerEvent) + Send + Sync>>,
    pub signals: Vec<Watcher>,
}

impl Domain {
    pub fn new(reactor: Arc<Reactor>, spawner: Option<Spawner>) -> Arc<Self> {
        let (anchor, attached) = (Anchor::new(reactor), Mutex::new(Some(Attached::default())));
        Arc::new(Self {
            anchor,
            spawner,
            attached,
            threads: Mutex::default(),
            shutting_down: false.into(),
        })
    }

    /// Runs `change` under a lock. It must neither run nor drop the program's code.
    pub fn attached<R>(&self, change: impl FnOnce(&mut Attached) -> Result<R>) -> Result<R> {
        self.anchor.check_process()?;
        lock(&self.attached).as_mut().map_or_else(|| Err(closed()), change)
    }

    /// Lets go of all that is attached, one by one, as a second panic during the first would abort.
    pub fn detach(&self) {
        let attached = lock(&self.attached).take();
        for observer in attached.into_iter().flat_map(|attached| attached.observers) {
            let _ = catch(|| drop(observer));
        }
    }

    pub fn shut_down(&self, grace: Duration) {
        self.shutting_down.store(true, Ordering::Relaxed);
        self.anchor.shut_down(grace);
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
        self.anchor.workers.join(self.anchor.settings.config.limits.linger);
    }
}
