//! A reactor's providers, each with the links that run over it.

use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::LinkId;
use petasos_na::Result;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::{ConnId, Direct, Full, Newcomer, Provider, Rma, Time};

use crate::session::Wire;

/// A provider counts as idle after this long without traffic.
const IDLE_AFTER: Duration = Duration::from_millis(1);

/// One open provider.
pub(crate) struct Endpoint {
    pub(super) provider: Box<dyn Provider>,
    pub(super) facts: Facts,
}

/// What the reactor knows of a provider. It is at hand while the provider is busy reporting.
pub(super) struct Facts {
    pub instance: String,
    pub direct: Option<Direct>,
    pub reports_death: bool,
    /// Whether it leads to this engine itself.
    pub loopback: bool,
    /// A copy of the provider's descriptor, which a sleeper can hold without the lock.
    descriptor: Option<Arc<ParentOnly>>,
    pub last_active: Time,
    /// By connection.
    links: Vec<Option<LinkId>>,
}

impl Endpoint {
    pub fn new(mut provider: Box<dyn Provider>, instance: String, loopback: bool) -> Result<Self> {
        let descriptor =
            provider.descriptor().map(|fd| ParentOnly::open(|| fd.try_clone_to_owned()));
        let facts = Facts {
            instance,
            descriptor: descriptor.transpose()?.map(Arc::new),
            direct: provider.rma().map(|rma| rma.direct()),
            reports_death: provider.caps().reports_death,
            loopback,
            last_active: Time::ZERO,
            links: Vec::new(),
        };
        Ok(Self { provider, facts })
    }
}

impl Facts {
    #[inline]
    pub fn link(&self, conn: ConnId) -> Option<LinkId> {
        *self.links.get(conn.0)?
    }

    pub fn bind(&mut self, conn: ConnId, link: Option<LinkId>) {
        self.links.resize(self.links.len().max(conn.0 + 1), None);
        self.links[conn.0] = link;
    }

    pub fn is_active(&self, now: Time) -> bool {
        now < self.last_active + IDLE_AFTER
    }
}

/// A connection: its endpoint's number, and that provider's name for it.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub endpoint: usize,
    pub conn: ConnId,
}

/// A link's connection as its session sends on it. One that has none is always full.
pub(super) struct Outlet<'a>(Option<(&'a mut dyn Provider, ConnId)>);

impl Wire for Outlet<'_> {
    #[inline]
    fn send(&mut self, head: &[u8], body: &[u8]) -> Result<(), Full> {
        self.0.as_mut().map_or(Err(Full), |(provider, conn)| provider.send(*conn, head, body))
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.0.as_mut().and_then(|(provider, conn)| provider.reserve(*conn, len))
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.0.as_mut()?.0.rma()
    }
}

#[derive(Default)]
pub(crate) struct Endpoints {
    pub(super) list: Vec<Endpoint>,
    /// Whether a provider has been given work since the last flush.
    pub(super) unflushed: bool,
    /// Whether any of them needs the exact time to flush.
    pub(super) time_their_sends: bool,
}

impl Endpoints {
    pub fn find(&self, instance: &str) -> Option<usize> {
        self.list.iter().position(|endpoint| endpoint.facts.instance == instance)
    }

    /// The number of the endpoint for the instance of `new`, which is added if that has none.
    pub fn add(&mut self, new: &mut Option<Endpoint>) -> usize {
        let known = new.as_ref().and_then(|new| self.find(&new.facts.instance));
        known.unwrap_or_else(|| {
            self.list.extend(new.take());
            self.time_their_sends = self.list.iter().any(|it| it.provider.times_its_sends());
            // A sleeper must wake, to sleep on the new descriptor too.
            self.unflushed = true;
            self.list.len() - 1
        })
    }

    pub fn provider(&mut self, endpoint: usize) -> Option<&mut (dyn Provider + 'static)> {
        self.list.get_mut(endpoint).map(|endpoint| &mut *endpoint.provider)
    }

    /// Takes on a connection that another core's provider of this instance has accepted.
    pub(super) fn adopt(&mut self, instance: &str, newcomer: Newcomer, now: Time) {
        if let Some(endpoint) = self.find(instance).map(|it| &mut self.list[it]) {
            endpoint.provider.adopt(newcomer);
            endpoint.facts.last_active = now;
        }
    }

    /// For each endpoint in order, the descriptor that it has to sleep on.
    pub fn descriptors(&self) -> impl Iterator<Item = Option<&Arc<ParentOnly>>> {
        self.list.iter().map(|endpoint| endpoint.facts.descriptor.as_ref())
    }

    #[inline]
    pub(super) fn outlet(&mut self, connection: Option<Connection>, now: Time) -> Outlet<'_> {
        self.unflushed = true;
        Outlet(connection.and_then(|Connection { endpoint, conn }| {
            let Endpoint { provider, facts } = self.list.get_mut(endpoint)?;
            facts.last_active = now;
            Some((&mut **provider as &mut dyn Provider, conn))
        }))
    }

    pub(super) fn rest(&mut self, connection: Option<Connection>) {
        connection.and_then(|it| self.provider(it.endpoint).map(|provider| provider.rest(it.conn)));
    }

    #[inline]
    pub(super) fn flush(&mut self, now: Time) {
        if std::mem::take(&mut self.unflushed) {
            self.list.iter_mut().for_each(|endpoint| endpoint.provider.flush(now));
        }
    }

    /// Prepares the providers for sleep, and returns when the first of them needs a poll.
    pub(super) fn arm(&mut self, now: Time) -> Time {
        self.list.iter_mut().map(|endpoint| endpoint.provider.arm(now)).fold(Time::NEVER, Time::min)
    }
}

impl petasos_bulk::protocol::Endpoints for Endpoints {
    fn count(&self) -> usize {
        self.list.len()
    }

    fn rma(&mut self, endpoint: usize) -> Option<&mut dyn Rma> {
        self.provider(endpoint)?.rma()
    }
}
