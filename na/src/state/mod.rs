//! Everything that the engine's one lock guards. No user code runs while it is held.
//!
//! The modules under `state`, `link` and `access` each add the methods for their part.

mod counters;
mod ports;
mod round;
mod shutdown;
mod tickets;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::counters::Counters;
pub(crate) use self::ports::Port;
pub(crate) use self::round::Batch;
pub(crate) use self::shutdown::Life;
pub use self::shutdown::closed;
pub use self::tickets::Outcome;
pub(crate) use self::tickets::{Awaited, Job, TicketId, Tickets};
use crate::access::{Piece, RegionId, Regions, Staging};
use crate::engine::Service;
use crate::limits::Limits;
use crate::link::{Admission, Dials, Identity, Link, LinkId, Watch};
use crate::progress::{Duty, Tasks, World};
use crate::provider::{Grant, OpId};
use crate::table::Table;
use crate::time::Time;

pub(crate) struct State {
    /// Tells the engine from the others of this process. It is never 0.
    pub number: u64,
    pub limits: Limits,
    pub identity: Identity,
    /// A keyed stream of unguessable bytes, which a simulation can replay.
    random: blake3::OutputReader,
    /// The clock, as last read by a round or a post.
    pub now: Time,
    world: Option<Arc<World>>,
    pub rounds: u64,
    pub life: Life,
    pub duty: Duty,
    /// `None` while a round is calling it.
    pub service: Option<Box<dyn Service>>,

    pub ports: Vec<Port>,
    pub links: Table<LinkId, Link>,
    pub dials: Dials,
    pub watch: Watch,
    pub admission: Admission,
    pub tickets: Tickets,
    pub pieces: Table<OpId, Piece>,
    pub regions: Regions,
    pub staging: Staging,
    pub tasks: Tasks,
    pub counters: Counters,

    /// Links with something to hand to their provider.
    pub dirty: VecDeque<LinkId>,
    /// Whether a provider holds frames that wait for a flush.
    pub unflushed: bool,
    pub chores: VecDeque<Chore>,
    /// What this round will do once it has released the lock.
    pub batch: Box<Batch>,
    /// What is dropped as soon as the lock is released, because its drop may run user code.
    pub garbage: Vec<Box<dyn Send>>,
}

/// A step that needs a provider. A provider is busy while it reports, so these wait their turn;
/// all are done, in order, before the lock is released.
pub(crate) enum Chore {
    HangUp(LinkId),
    Lend(OpId),
    Start(OpId),
    Recall(LinkId, Grant),
    Release(RegionId),
}

impl State {
    pub fn new(
        limits: Limits,
        secret: Option<&[u8]>,
        seed: [u8; 32],
        duty: Duty,
        world: Option<Arc<World>>,
    ) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let mut random = blake3::Hasher::new_keyed(&seed).finalize_xof();
        let mut incarnation = [0; 8];
        random.fill(&mut incarnation);
        Self {
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            limits,
            identity: Identity::new(u64::from_le_bytes(incarnation), secret),
            random,
            now: Time::ZERO,
            world,
            rounds: 1,
            life: Life::Running,
            duty,
            service: None,
            ports: Vec::new(),
            links: Table::default(),
            dials: Dials::default(),
            watch: Watch::default(),
            admission: Admission::default(),
            tickets: Tickets::default(),
            pieces: Table::default(),
            regions: Regions::default(),
            staging: Staging::default(),
            tasks: Tasks::default(),
            counters: Counters::default(),
            dirty: VecDeque::new(),
            unflushed: false,
            chores: VecDeque::new(),
            batch: Box::default(),
            garbage: Vec::new(),
        }
    }

    #[inline]
    pub fn read_clock(&mut self) -> Time {
        self.now = self.world.as_ref().map_or_else(Time::now, |world| world.now());
        self.now
    }

    /// The same at a fraction of the cost, where a few milliseconds do not matter.
    #[inline]
    pub fn glance_at_clock(&mut self) -> Time {
        self.now = self.now.max(self.world.as_ref().map_or_else(Time::coarse, |world| world.now()));
        self.now
    }

    pub fn random_bytes(&mut self) -> [u8; 16] {
        let mut bytes = [0; 16];
        self.random.fill(&mut bytes);
        bytes
    }

    #[inline]
    pub fn do_chores(&mut self) {
        while let Some(chore) = self.chores.pop_front() {
            self.do_chore(chore);
        }
    }

    #[inline(never)]
    fn do_chore(&mut self, chore: Chore) {
        match chore {
            Chore::HangUp(link) => self.hang_up(link),
            Chore::Lend(piece) => self.answer_ask(piece),
            Chore::Start(piece) => self.start_direct(piece),
            Chore::Recall(link, grant) => self.recall(link, grant),
            Chore::Release(region) => self.release_region(region),
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Providers must let go of memory before the regions free it.
        self.close();
    }
}
