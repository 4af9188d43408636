//! Finding a peer's address when it is needed, and again when its server is gone.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Addr, Error, ErrorKind, Result};

use super::offload::offload_own;
use super::{EngineHandle, Peer};
use crate::addr_file;
use crate::mutex::lock;
use crate::steps::{bounded, sleep};
use crate::task::{Scope, Turn, Turns};

/// How often the file is read while its address neither answers nor refuses.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub(crate) enum Source {
    File(PathBuf),
    Addr(Addr),
}

impl Source {
    /// The file at `path`, wherever the process goes later.
    pub fn file(path: &std::path::Path) -> Result<Self> {
        if path.as_os_str().is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "the address file's name is empty"));
        }
        let path = std::path::absolute(path).map_err(|it| addr_file::about(path, it.into()))?;
        Ok(Self::File(path))
    }

    fn read(&self) -> Result<Addr> {
        match self {
            Self::Addr(addr) => Ok(addr.clone()),
            Self::File(path) => addr_file::look(path)?.map_err(|missing| {
                let text = format!("{missing}; has the server started?");
                addr_file::about(path, Error::new(ErrorKind::Unreachable, text))
            }),
        }
    }
}

pub(super) struct Locator {
    source: Source,
    /// Calls pass through here while no link is up, so that they share a look and keep their order.
    turns: Turns,
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    /// How many looks have begun, and the number and the time of the last that ended.
    begun: u64,
    ended: (u64, Time),
    peer: Option<(Addr, Peer)>,
    failure: Option<Error>,
}

impl Locator {
    pub fn new(source: Source) -> Self {
        Self { source, turns: Turns::default(), found: Mutex::default() }
    }

    /// The peer at the address that was last found.
    pub fn last(&self) -> Option<Peer> {
        lock(&self.found).peer.as_ref().map(|(_, peer)| peer.clone())
    }

    /// The same, if there is no reason to look again.
    fn current(&self) -> Option<Peer> {
        self.last().filter(|peer| matches!(self.source, Source::Addr(_)) || peer.info().is_some())
    }

    /// The peer that a call can go to at once.
    pub fn at_hand(&self) -> Option<Peer> {
        self.current().filter(|_| self.turns.is_idle())
    }

    /// The peer to call, with the turn in which to start that call.
    pub async fn find(&self, engine: &EngineHandle, scope: &Scope) -> Result<(Peer, Turn<'_>)> {
        let begun = lock(&self.found).begun;
        let turn = bounded(scope, self.turns.take()).await?;
        if self.current().is_none() && lock(&self.found).ended.0 <= begun {
            self.look(engine, scope).await?;
        }
        // A file that has gone says nothing against the last address.
        let failure = || lock(&self.found).failure.clone().unwrap_or_else(|| Error::other("lost"));
        Ok((self.last().ok_or_else(failure)?, turn))
    }

    /// Goes on reading the file while `peer` connects, since a dead host refuses nothing.
    pub async fn follow(&self, peer: &Peer, engine: &EngineHandle, scope: &Scope) -> Result<()> {
        while matches!(self.source, Source::File(_)) && peer.info().is_none() {
            sleep(scope, LOOK_AGAIN).await?;
            let _turn = self.turns.take().await;
            let is_due = scope.anchor.now() - lock(&self.found).ended.1 >= LOOK_AGAIN / 2;
            if is_due && peer.info().is_none() {
                self.look(engine, scope).await?;
            }
        }
        Ok(())
    }

    /// It fails only if `scope` ends.
    async fn look(&self, engine: &EngineHandle, scope: &Scope) -> Result<()> {
        let (number, known) = {
            let found = &mut *lock(&self.found);
            found.begun += 1;
            (found.begun, found.peer.as_ref().map(|(addr, _)| addr.clone()))
        };
        let (source, dialer) = (self.source.clone(), engine.clone());
        let look = move || match source.read()? {
            addr if Some(&addr) == known.as_ref() => Ok(None),
            addr => Ok(Some((addr.clone(), dialer.peer(addr)?.on_every_core()))),
        };
        let result: Result<_> = offload_own(scope, look).await?;
        let mut found = lock(&self.found);
        (found.ended, found.failure) =
            ((number, scope.anchor.now()), result.as_ref().err().cloned());
        let old = result.ok().flatten().and_then(|new| found.peer.replace(new));
        drop(found);
        old.into_iter().for_each(|(_, peer)| peer.stop_connecting());
        Ok(())
    }
}

impl std::fmt::Debug for Locator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.source.fmt(f)
    }
}
