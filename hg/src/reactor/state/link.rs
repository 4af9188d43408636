//! A link: a session, the connection that it runs over, and what the reactor owes it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::LinkId;
use petasos_na::Error;
use petasos_na::provider::{ConnInfo, Time};
use petasos_na::table::Id;

use super::dials::DialId;
use super::endpoints::Connection;
use crate::session::{AnySession, PeerInfo};

/// The links that need something, so that no round has to look at the others. Some of them may have
/// ended meanwhile.
#[derive(Default)]
pub(super) struct Agenda {
    /// A turn of sending.
    pub dirty: VecDeque<LinkId>,
    /// To be hung up. A provider is busy while it reports, so that cannot be done at once.
    pub failed: VecDeque<LinkId>,
    /// A tick, at this time. All ticks are equally long, so these are in order.
    pub ticks: VecDeque<(Time, LinkId)>,
    pub tick: Duration,
    /// The time of the first of them.
    pub next_tick: Time,
    /// A look by the patrol, since handlers of their calls have waited for them.
    pub awaited: BTreeSet<LinkId>,
}

pub(super) struct Link {
    pub id: LinkId,
    pub session: AnySession,
    pub connection: Option<Connection>,
    /// For a link that we made.
    pub dial: Option<DialId>,
    /// From when the connection is up until the handshake is over.
    pub info: Option<Box<ConnInfo>>,
    /// From then on.
    pub peer: Option<Arc<PeerInfo>>,
    /// Set once, when the link fails. It then only waits to be hung up.
    pub failure: Option<Error>,
    /// Whether its address is out of date, so that no other way there is tried.
    pub outdated: bool,
    /// Whether it is in each of the agenda's lists.
    pub dirty: bool,
    pub ticking: bool,
    /// The patrols in a row that found it holding handlers up.
    pub strikes: u8,
    /// The round after which a post on it last left at once.
    flushed_after: u64,
}

impl Link {
    pub fn new(
        id: LinkId,
        connection: Option<Connection>,
        dial: Option<DialId>,
        is_mercury: bool,
    ) -> Self {
        let (session, (info, peer, failure)) =
            (AnySession::new(id.slot(), is_mercury), Default::default());
        Self {
            id,
            session,
            connection,
            dial,
            info,
            peer,
            failure,
            outdated: false,
            dirty: false,
            ticking: false,
            strikes: 0,
            flushed_after: 0,
        }
    }

    /// Gives it a turn of sending at the next flush.
    #[inline]
    pub fn mark_dirty(&mut self, agenda: &mut Agenda) {
        if !self.dirty {
            self.join_the_dirty(agenda);
        }
    }

    #[inline(never)]
    fn join_the_dirty(&mut self, agenda: &mut Agenda) {
        self.dirty = true;
        agenda.dirty.push_back(self.id);
    }

    /// Has its session get ticks, as it must while it has work. An idle link has no timer.
    #[inline]
    pub fn watch(&mut self, agenda: &mut Agenda, now: Time) {
        if !self.ticking {
            self.start_ticking(agenda, now);
        }
    }

    #[cold]
    fn start_ticking(&mut self, agenda: &mut Agenda, now: Time) {
        self.ticking = true;
        agenda.ticks.push_back((now + agenda.tick, self.id));
        agenda.next_tick = agenda.ticks[0].0;
    }

    /// Whether nothing has been posted on it since this round, until now.
    #[inline]
    pub fn is_first_post(&mut self, round: u64) -> bool {
        std::mem::replace(&mut self.flushed_after, round) != round
    }

    /// Ends it. Only the first cause counts.
    #[cold]
    pub fn fail(&mut self, cause: Error, agenda: &mut Agenda) {
        if self.failure.is_none() {
            self.failure = Some(cause);
            agenda.failed.push_back(self.id);
        }
    }
}
