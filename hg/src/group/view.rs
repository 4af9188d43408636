//! A group's members, as one engine sees them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use petasos_na::{Error, ErrorKind, Result};

use crate::engine::{EngineHandle, Peer, Source};
use crate::mutex::lock;

const MAX_SIZE: usize = 1 << 20;

pub(super) enum Members {
    Folder(PathBuf),
    List(Vec<Source>),
}

#[derive(Clone)]
pub(super) struct View {
    pub shared: Arc<Shared>,
    pub id: u16,
    pub retries: bool,
}

pub(super) struct Shared {
    engine: EngineHandle,
    pub members: Members,
    size: u32,
    /// Those that have been used. A member of a large group uses few.
    peers: Mutex<BTreeMap<u32, Peer>>,
    /// A random number that tells this root from others, and how many broadcasts it has begun.
    origin: u128,
    count: AtomicU64,
}

impl View {
    pub fn new(engine: &EngineHandle, members: Members, size: usize) -> Result<Self> {
        if !(1..=MAX_SIZE).contains(&size) {
            let text = format!("a group has from 1 to {MAX_SIZE} members, and not {size}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let origin = u128::from_le_bytes(engine.anchor().peek()?.state.links().random_bytes());
        let (engine, size, (peers, count)) = (engine.clone(), size as u32, Default::default());
        let shared = Arc::new(Shared { engine, members, size, peers, origin, count });
        Ok(Self { shared, id: 0, retries: false })
    }

    pub fn engine(&self) -> &EngineHandle {
        &self.shared.engine
    }

    pub fn size(&self) -> u32 {
        self.shared.size
    }

    pub fn check(&self, rank: usize) -> Result<u32> {
        u32::try_from(rank).ok().filter(|rank| *rank < self.size()).ok_or_else(|| {
            let text = format!("there is no rank {rank} in a group of {}", self.size());
            Error::new(ErrorKind::OutOfRange, text)
        })
    }

    /// `rank` has been checked.
    pub fn source(&self, rank: u32) -> Source {
        match &self.shared.members {
            Members::Folder(folder) => Source::File(folder.join(format!("{rank}.addr"))),
            Members::List(list) => list[rank as usize].clone(),
        }
    }

    /// Likewise. It does not retry.
    pub fn peer(&self, rank: u32) -> Result<Peer> {
        self.engine().anchor().check_process()?;
        if let Some(peer) = lock(&self.shared.peers).get(&rank) {
            return Ok(peer.clone());
        }
        let peer = Peer::locating(self.engine(), self.source(rank))?;
        Ok(lock(&self.shared.peers).entry(rank).or_insert_with(|| peer.clone()).clone())
    }

    /// The name of a new broadcast.
    pub fn next_broadcast(&self) -> (u128, u64) {
        (self.shared.origin, self.shared.count.fetch_add(1, Ordering::Relaxed))
    }
}

/// Says which members have failed, before the error of the first.
pub(super) fn name_all<T>(failures: &[(usize, T)]) -> String {
    const SHOWN: usize = 16;
    let ranks: Vec<_> = failures.iter().take(SHOWN).map(|(rank, _)| rank.to_string()).collect();
    match failures.len() {
        1 => format!("member {} of the group failed", ranks[0]),
        ..=SHOWN => format!("members {} of the group failed; the first", ranks.join(", ")),
        all => format!("{all} members of the group failed ({}, ...); the first", ranks.join(", ")),
    }
}
