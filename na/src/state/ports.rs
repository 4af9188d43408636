//! The engine's providers, and the sink through which they report.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::State;
use crate::error::{Error, Result};
use crate::link::LinkId;
use crate::provider::{Caps, ConnId, ConnInfo, OpId, PLACED_HEAD, Provider, Sink};
use crate::time::Time;

/// A provider counts as idle after this long without traffic.
const IDLE_AFTER: Duration = Duration::from_millis(1);
/// While another is busy, an idle provider is polled once in this many rounds.
const IDLE_POLL_ROUNDS: u64 = 64;

/// One provider of the engine.
pub(crate) struct Port {
    /// `None` while it is being polled.
    pub provider: Option<Box<dyn Provider>>,
    pub instance: String,
    pub caps: Caps,
    pub direct: Option<crate::provider::Direct>,
    /// Whether it leads to this engine itself.
    pub loopback: bool,
    /// A copy of the provider's descriptor, which a sleeper can hold without the lock.
    pub descriptor: Option<Arc<OwnedFd>>,
    pub last_active: Time,
    links: Vec<Option<LinkId>>,
}

impl Port {
    pub fn new(mut provider: Box<dyn Provider>, instance: String, loopback: bool) -> Result<Self> {
        let descriptor = provider.descriptor().map(|fd| fd.try_clone_to_owned()).transpose()?;
        Ok(Self {
            caps: provider.caps(),
            direct: provider.rma().map(|rma| rma.direct()),
            provider: Some(provider),
            instance,
            loopback,
            descriptor: descriptor.map(Arc::new),
            last_active: Time::ZERO,
            links: Vec::new(),
        })
    }

    pub fn bind(&mut self, conn: ConnId, link: Option<LinkId>) {
        if self.links.len() <= conn.0 {
            self.links.resize(conn.0 + 1, None);
        }
        self.links[conn.0] = link;
    }

    fn is_active(&self, now: Time) -> bool {
        now < self.last_active + IDLE_AFTER
    }
}

impl State {
    pub fn find_port(&self, instance: &str) -> Option<usize> {
        self.ports.iter().position(|port| port.instance == instance)
    }

    /// Gives each provider its share of this round. Returns whether anything moved.
    pub fn poll_ports(&mut self, thorough: bool) -> bool {
        let now = self.now;
        let skip_idle = self.ports.len() > 1
            && !thorough
            && !self.rounds.is_multiple_of(IDLE_POLL_ROUNDS)
            && self.ports.iter().any(|port| port.is_active(now));
        let mut moved = false;
        for index in 0..self.ports.len() {
            if skip_idle && !self.ports[index].is_active(now) {
                continue;
            }
            let Some(mut provider) = self.ports[index].provider.take() else { continue };
            let active = provider.poll(now, &mut Reports { state: self, port: index });
            self.ports[index].provider = Some(provider);
            if active {
                self.ports[index].last_active = now;
                (moved, self.unflushed) = (true, true);
            }
        }
        moved
    }

    pub fn providers(&mut self) -> impl Iterator<Item = &mut Box<dyn Provider>> {
        self.ports.iter_mut().filter_map(|port| port.provider.as_mut())
    }
}

struct Reports<'a> {
    state: &'a mut State,
    port: usize,
}

impl Reports<'_> {
    #[inline]
    fn link(&self, conn: ConnId) -> Option<LinkId> {
        *self.state.ports[self.port].links.get(conn.0)?
    }

    #[inline(always)]
    fn on_link(&mut self, conn: ConnId, act: impl FnOnce(&mut State, LinkId) -> Result<()>) {
        if let Some(link) = self.link(conn)
            && let Err(error) = act(self.state, link)
        {
            self.state.fail_link(link, error);
        }
    }
}

impl Sink for Reports<'_> {
    fn up(&mut self, conn: ConnId, info: ConnInfo) {
        let link = self.link(conn).unwrap_or_else(|| self.state.accept_link(self.port, conn));
        self.state.greet(link, info);
    }

    fn down(&mut self, conn: ConnId, error: Error) {
        self.on_link(conn, |_, _| Err(error));
    }

    fn writable(&mut self, conn: ConnId) {
        if let Some(link) = self.link(conn) {
            self.state.on_writable(link);
        }
    }

    fn frame(&mut self, conn: ConnId, frame: &[u8]) {
        self.on_link(conn, |state, link| state.on_frame(link, frame));
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        self.state.place_data(self.link(conn)?, head, len)
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) {
        self.on_link(conn, |state, link| state.on_placed(link, head, len));
    }

    fn completed(&mut self, op: OpId, result: Result<()>) {
        self.state.on_completed(op, result);
    }
}
