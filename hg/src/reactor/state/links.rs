//! A reactor's links: how they come up, send, are watched, and go down.

use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::LinkId;
use petasos_bulk::protocol::{Path, Resources, Transfers};
use petasos_na::provider::{ConnInfo, Direct, Time, addr_of, is_mercury};
use petasos_na::table::Table;
use petasos_na::{Error, ErrorKind, Payload, Result, log};

use super::cores::{Census, Core};
use super::dials::{DialId, Dials};
use super::endpoints::{Connection, Endpoints, Facts};
use super::link::{Agenda, Link};
use crate::limits::Limits;
use crate::session::{AnySession, Context, Greeting, Handshake, Identity, PeerInfo, tick_length};

/// The fewest links at which idle ones are probed.
const MIN_CROWD: usize = 64;
/// The most sessions that get their tick in one round.
const TICKS_PER_ROUND: usize = 256;

/// Whom an operation is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    /// A link, for as long as it lasts.
    Link(LinkId),
    /// An address that is connected to whenever it has to be. Something must keep the dial.
    Dial(DialId),
}

/// A link that came up, or that ended with `error`.
pub(crate) struct PeerChange {
    pub peer: Arc<PeerInfo>,
    pub error: Option<Error>,
}

pub(crate) struct Links {
    pub(super) table: Table<LinkId, Link>,
    pub(super) agenda: Agenda,
    pub(super) changes: Vec<PeerChange>,
    pub dials: Dials,
    pub identity: Identity,
    /// A keyed stream of unguessable bytes, which a simulation can replay.
    random: blake3::OutputReader,
    /// The number of links at which idle ones are next probed.
    crowd: usize,
    census: Census,
}

impl Links {
    pub(super) fn new(core: &Core, limits: &Limits, secret: Option<&[u8]>, seed: [u8; 32]) -> Self {
        let (mut random, mut incarnation) =
            (blake3::Hasher::new_keyed(&seed).finalize_xof(), [0; 8]);
        random.fill(&mut incarnation);
        Self {
            table: Table::above(core.floor()),
            agenda: Agenda {
                tick: tick_length(limits),
                next_tick: Time::NEVER,
                ..Agenda::default()
            },
            changes: Vec::new(),
            dials: Dials::default(),
            identity: Identity::new(u64::from_le_bytes(incarnation), secret),
            random,
            crowd: MIN_CROWD,
            census: core.census(),
        }
    }

    pub fn random_bytes(&mut self) -> [u8; 16] {
        let mut bytes = [0; 16];
        self.random.fill(&mut bytes);
        bytes
    }

    /// The link that `target` has now, if it has ever had one.
    #[inline]
    pub(super) fn current(&self, target: Target) -> Option<LinkId> {
        match target {
            Target::Link(link) => Some(link),
            Target::Dial(dial) => self.dials.link(dial),
        }
    }

    /// Who is at the other end of `target`, if a link is up.
    pub fn peer(&self, target: Target) -> Option<&Arc<PeerInfo>> {
        self.table.get(self.current(target)?)?.peer.as_ref()
    }

    /// The scheme of `target`, if it is one of Mercury's.
    pub fn mercury_scheme(&self, target: Target) -> Option<String> {
        let scheme = match target {
            Target::Dial(dial) => self.dials.mercury_scheme(dial),
            Target::Link(_) => {
                self.peer(target).filter(|it| it.is_mercury()).map(|it| it.transport())
            }
        };
        scheme.map(String::from)
    }

    /// The one-sided access of `target`'s link, if it has a link and that has any.
    pub(super) fn direct_access(&self, target: Target, endpoints: &Endpoints) -> Option<Direct> {
        let connection = self.table.get(self.current(target)?)?.connection?;
        endpoints.list.get(connection.endpoint)?.facts.direct
    }

    /// The link to use for `target`. If it is a dial with none, one is started, and a failure ends
    /// that a little later.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        target: Target,
        endpoints: &mut Endpoints,
        now: Time,
    ) -> LinkId {
        match target {
            Target::Link(link) => link,
            Target::Dial(dial) => {
                self.dials.link(dial).unwrap_or_else(|| self.start(dial, endpoints, now))
            }
        }
    }

    #[cold]
    fn start(&mut self, dial: DialId, endpoints: &mut Endpoints, now: Time) -> LinkId {
        let is_mercury = self.dials.mercury_scheme(dial).is_some();
        let (id, _) = self.table.insert_with(|id| Link::new(id, None, Some(dial), is_mercury));
        self.census.enter();
        self.dials.set_link(dial, Some(id));
        if let Err(cause) = self.connect(id, None, endpoints, now) {
            self.fail(id, cause);
        }
        id
    }

    /// Has a link that we made try the next way to its peer, after a `failure`.
    fn connect(
        &mut self,
        id: LinkId,
        failure: Option<Error>,
        endpoints: &mut Endpoints,
        now: Time,
    ) -> Result<()> {
        let Some(link @ &mut Link { dial: Some(dial), .. }) = self.table.get_mut(id) else {
            unreachable!("only a link that we made connects")
        };
        let connection = self.dials.connect(dial, failure, endpoints, now)?;
        (link.connection, link.failure, link.info) = (Some(connection), None, None);
        link.session.reconnect();
        link.watch(&mut self.agenda, now);
        endpoints.list[connection.endpoint].facts.bind(connection.conn, Some(id));
        // It makes the provider count as active, and be flushed.
        endpoints.outlet(link.connection, now);
        Ok(())
    }

    /// How long a call to `target` waits before it tries again: from half of `pause` to all of it. The
    /// calls to one address try together, so that many of them connect no more often than one.
    pub fn back_off(&mut self, target: Target, pause: Duration, now: Time) -> Duration {
        let [high, low, ..] = self.random_bytes();
        let wish = now + (pause - pause * u32::from(u16::from_be_bytes([high, low])) / (1 << 17));
        match target {
            Target::Dial(dial) => self.dials.next_attempt(dial, wish, now) - now,
            Target::Link(_) => wish - now,
        }
    }

    /// Gives up the link to `target`, unless it has come up.
    pub fn stop_connecting(&mut self, target: Target) {
        let link = self.current(target).and_then(|id| self.table.get_mut(id));
        if let Some(link) = link.filter(|link| link.peer.is_none()) {
            link.outdated = true;
            let text = "it did not answer, and its address file now names another address";
            link.fail(Error::new(ErrorKind::Unreachable, text), &mut self.agenda);
        }
    }

    /// Counts one user of a dial less. Its link outlives the last until it has been idle for a while.
    pub fn release_dial(&mut self, dial: DialId, now: Time) {
        if let Some(link) = self.dials.release(dial).and_then(|link| self.table.get_mut(link)) {
            link.watch(&mut self.agenda, now);
        }
    }

    /// Begins the handshake on a connection that came up, which may be one that a peer opened.
    pub(super) fn greet(
        &mut self,
        connection: Connection,
        facts: &mut Facts,
        info: ConnInfo,
        cx: &Context,
    ) {
        let (known, nonce) = (facts.link(connection.conn), self.random_bytes());
        let mut crowded = false;
        let link = match known.and_then(|id| self.table.get_mut(id)) {
            Some(link) => link,
            None => {
                crowded = self.census.enter() >= cx.limits.max_peers;
                let is_mercury = is_mercury(&info.remote);
                self.table.insert_with(|id| Link::new(id, Some(connection), None, is_mercury)).1
            }
        };
        facts.bind(connection.conn, Some(link.id));
        let handshake = Handshake::new(&self.identity, &cx.limits, link.dial.is_some(), nonce);
        let max_frame = info.max_frame;
        link.info.get_or_insert_with(|| Box::new(info));
        link.watch(&mut self.agenda, cx.now);
        link.mark_dirty(&mut self.agenda);
        let refused = crowded && known.is_none() && !facts.loopback;
        if refused {
            let text = "it has too many peers; raise its limits.max_peers";
            link.fail(Error::new(ErrorKind::Exhausted, text), &mut self.agenda);
        }
        match (link.id, link.session.petasos()) {
            (_, Some(session)) => session.greet((!refused).then_some(handshake), max_frame),
            (id, None) if !refused => self.establish(id, None, facts),
            _ => log!(warn, "dropped a call from Mercury's side; raise limits.max_peers"),
        }
    }

    /// Ends the handshake of a link, if its peer is the one meant. Mercury's peers send no `greeting`.
    #[cold]
    pub(super) fn establish(&mut self, id: LinkId, greeting: Option<Greeting>, facts: &Facts) {
        let Some(link) = self.table.get_mut(id) else { return };
        let (Some(info), Some(Connection { endpoint, conn })) = (link.info.take(), link.connection)
        else {
            unreachable!("a session greets once it has a connection")
        };
        let (incarnation, addr) = match &greeting {
            Some(greeting) => (greeting.incarnation, greeting.addr.clone()),
            None => (0, addr_of([info.remote.clone()]).unwrap_or_default()),
        };
        let remote = match link.dial.map_or(Ok(info.remote), |it| self.dials.confirm(it, &addr)) {
            Ok(remote) => remote,
            Err(cause) => return link.fail(cause, &mut self.agenda),
        };
        let (direct, mercury, credentials) = (facts.direct, greeting.is_none(), info.credentials);
        let path = Path { link: id, endpoint, conn, direct, incarnation, lists: false, mercury };
        match (&mut link.session, &greeting) {
            (AnySession::Petasos(it), Some(greeting)) => {
                it.establish(greeting, facts.loopback, path)
            }
            (AnySession::Mercury(it), None) => {
                let mut random = [0; 4];
                self.random.fill(&mut random);
                it.establish(path, info.max_frame, u32::from_le_bytes(random))
            }
            _ => unreachable!("only Petasos's own sessions are greeted"),
        }
        let sees_every_transfer = facts.direct.is_some_and(|direct| direct.sees_every_transfer());
        let peer = Arc::new(PeerInfo {
            link: id,
            incarnation,
            addr,
            remote,
            credentials,
            sees_every_transfer,
        });
        log!(debug, %peer, "link up");
        link.peer = Some(peer.clone());
        link.mark_dirty(&mut self.agenda);
        self.changes.extend((!facts.loopback).then_some(PeerChange { peer, error: None }));
    }

    /// What to call the other end of a link in an error.
    pub fn name(&self, id: LinkId) -> String {
        match self.table.get(id) {
            None => "a peer that has left".into(),
            Some(Link { peer: Some(peer), .. }) => peer.to_string(),
            Some(Link { dial: Some(dial), .. }) => self.dials.name(*dial),
            Some(Link { info: Some(info), .. }) => info.remote.to_string(),
            Some(_) => "a new peer".into(),
        }
    }

    pub(super) fn fail(&mut self, id: LinkId, cause: Error) {
        self.table
            .get_mut(id)
            .into_iter()
            .for_each(|link| link.fail(cause.clone(), &mut self.agenda));
    }

    /// Acts on the transfers of a link, unless it has ended.
    pub(super) fn transfers<R>(
        &mut self,
        id: LinkId,
        bulk: &mut Resources,
        act: impl FnOnce(&mut Transfers, &mut Resources) -> R,
    ) -> Option<R> {
        let link = self.table.get_mut(id)?;
        link.mark_dirty(&mut self.agenda);
        Some(link.session.transfers(|transfers| act(transfers, bulk)))
    }

    /// Gives the next dirty link its turn of sending. Returns whether a message got further.
    pub(super) fn send_next(&mut self, endpoints: &mut Endpoints, cx: &mut Context) -> bool {
        let link = self.agenda.dirty.pop_front().and_then(|id| self.table.get_mut(id));
        let Some(link) = link else { return false };
        link.dirty = false;
        let turn = link.session.send(&mut endpoints.outlet(link.connection, cx.now), cx);
        let turn = turn.map_err(|cause| link.fail(cause, &mut self.agenda)).unwrap_or_default();
        if link.session.is_busy() {
            link.watch(&mut self.agenda, cx.now);
        }
        if turn.unfinished && !link.session.is_full() {
            link.mark_dirty(&mut self.agenda);
        }
        turn.sent_messages
    }

    /// When the next session needs its tick.
    #[inline]
    pub(super) fn next_tick(&self) -> Time {
        self.agenda.next_tick
    }

    pub(super) fn tick(&mut self, cx: &mut Context) {
        for _ in 0..TICKS_PER_ROUND {
            let Some((_, id)) = self.agenda.ticks.pop_front_if(|(time, _)| *time <= cx.now) else {
                break;
            };
            let Some(link) = self.table.get_mut(id) else { continue };
            link.ticking = false;
            link.mark_dirty(&mut self.agenda);
            match link.session.tick(link.dial.is_some_and(|dial| self.dials.is_unused(dial)), cx) {
                Ok(true) => link.watch(&mut self.agenda, cx.now),
                Ok(false) => {}
                Err(cause) => link.fail(cause, &mut self.agenda),
            }
        }
        self.agenda.next_tick = self.agenda.ticks.front().map_or(Time::NEVER, |(time, _)| *time);
        if self.agenda.ticks.is_empty() {
            self.agenda.ticks.shrink_to(MIN_CROWD);
            Payload::release_kept();
        }
    }

    /// Where a transport does not notice dead peers, finds them each time the links have doubled.
    #[cold]
    pub(super) fn probe_if_crowded(&mut self, endpoints: &Endpoints, cx: &Context) {
        let count = self.table.len();
        let full =
            self.census.total() >= cx.limits.max_peers && self.agenda.ticks.len() < count / 2;
        self.crowd = self.crowd.min(MIN_CROWD.max(2 * count));
        if count <= self.crowd && !full {
            return;
        }
        self.crowd = 2 * count;
        for id in self.table.ids() {
            if let Some(link @ &mut Link { connection: Some(connection), .. }) =
                self.table.get_mut(id)
                && !endpoints.list[connection.endpoint].facts.reports_death
            {
                link.session.probe();
                link.watch(&mut self.agenda, cx.now);
            }
        }
    }

    /// Closes a failed link's connection, and then tries the next way to its peer or ends its session.
    /// Returns why it ended, for [`remove`](Self::remove), which follows once its events are taken.
    pub(super) fn hang_up(
        &mut self,
        id: LinkId,
        retry: bool,
        endpoints: &mut Endpoints,
        cx: &mut Context,
    ) -> Option<Error> {
        let link = self.table.get_mut(id)?;
        let mut cause = link.failure.clone()?;
        if let Some(connection @ Connection { endpoint, conn }) = link.connection.take() {
            link.session.say_goodbye(&cause, &mut endpoints.outlet(Some(connection), cx.now));
            let endpoint = &mut endpoints.list[endpoint];
            endpoint.provider.flush(cx.now);
            endpoint.provider.close(conn);
            endpoint.facts.bind(conn, None);
        }
        if retry && !link.outdated && link.peer.is_none() && link.dial.is_some() {
            cause = self.connect(id, Some(cause), endpoints, cx.now).err()?;
        }
        log!(debug, peer = self.name(id), %cause, "link down");
        self.table.get_mut(id)?.session.close(&cause, cx);
        Some(cause)
    }

    pub(super) fn remove(&mut self, id: LinkId, cause: Error) {
        let Some(Link { session, dial, peer, .. }) = self.table.remove(id) else { return };
        self.census.leave();
        self.agenda.awaited.remove(&id);
        dial.into_iter().for_each(|dial| self.dials.set_link(dial, None));
        let reported = peer.filter(|_| !session.is_own());
        self.changes.extend(reported.map(|peer| PeerChange { peer, error: Some(cause) }));
    }

    /// Answers every peer's calls with `error`, whether or not their handlers stop.
    pub(super) fn fail_calls(&mut self, error: &Error) {
        for id in self.table.ids() {
            if let Some(link) = self.table.get_mut(id).filter(|link| link.session.serving() > 0) {
                link.session.fail_all(error);
                link.mark_dirty(&mut self.agenda);
            }
        }
    }

    /// Whether every reply and one-way call would arrive even if the process ended now.
    pub(super) fn are_drained(&self, endpoints: &mut Endpoints) -> bool {
        self.table.iter().all(|(_, Link { session, connection, .. })| {
            let connection = connection.filter(|_| session.is_ready());
            !session.has_unsent()
                && connection
                    .is_none_or(|it| endpoints.list[it.endpoint].provider.is_drained(it.conn))
        })
    }
}
