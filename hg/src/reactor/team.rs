//! What a core does for the others of its engine between its own rounds: it helps with long copies.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use petasos_na::copy::{self, Crew};

use super::doorbell::Doorbell;

/// How many cores are woken at a time. One copy has too few parts for more.
const CALLED: usize = 3;

/// The cores that share their long copies.
#[derive(Default)]
pub(super) struct Team {
    crew: Crew,
    /// Of their background threads. Without these, each core copies alone.
    doorbells: OnceLock<Vec<Arc<Doorbell>>>,
    /// The last that was woken. A busy one does not come, so they are tried in turn.
    turn: AtomicUsize,
}

impl Team {
    pub fn enlist(&self, doorbells: impl Iterator<Item = Arc<Doorbell>>) {
        self.doorbells.get_or_init(|| doorbells.collect());
    }

    /// Runs `act` for the core with this index, and shares its long copies.
    pub fn sharing<R>(&self, core: usize, act: impl FnOnce() -> R) -> R {
        match self.doorbells.get() {
            Some(all) => copy::with_crew(&self.crew, &|| self.call(core, all), act),
            None => act(),
        }
    }

    /// This may run under a reactor's lock, and takes none.
    fn call(&self, core: usize, all: &[Arc<Doorbell>]) {
        for _ in 1..all.len().min(CALLED + 1) {
            let step = 1 + self.turn.fetch_add(1, Relaxed) % (all.len() - 1);
            all[(core + step) % all.len()].ring();
        }
    }

    /// Whether there has been a copy since `seen`, which is brought up to date.
    #[inline]
    pub fn has_news(&self, seen: &mut usize) -> bool {
        let posted = self.crew.posted();
        std::mem::replace(seen, posted) != posted
    }

    pub fn help(&self) {
        self.crew.help();
    }
}
