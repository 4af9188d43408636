//! The link protocol: what two engines say to each other over a provider's connection.
//!
//! It does no I/O of its own. Frames come in through `on_frame`; what must go out is queued, and
//! `outbox` hands it to the provider.

mod calls;
mod dial;
mod handshake;
mod lifecycle;
mod message;
mod outbox;
mod peer;
mod serving;
mod watch;

use std::sync::Arc;

use self::calls::Calls;
pub(crate) use self::calls::OutgoingCall;
pub(crate) use self::dial::{Candidate, DialId, Dials};
pub(crate) use self::handshake::Identity;
use self::handshake::{Greeting, Handshake, foreign_handshake};
use self::outbox::Outbox;
pub(crate) use self::outbox::{Wire, wire};
pub use self::peer::{PeerId, PeerInfo};
pub(crate) use self::serving::Admission;
pub use self::serving::ServedId;
use self::serving::Serving;
use self::watch::Vitals;
pub(crate) use self::watch::Watch;
use crate::access::Lanes;
use crate::error::{Error, Result};
use crate::frame::{Head, Kind, violation};
use crate::provider::{ConnId, ConnInfo, MIN_FRAME};
use crate::state::State;
use crate::table::id;

id! {
    /// Names a link.
    pub LinkId
}

pub(crate) struct Link {
    pub port: usize,
    pub conn: Option<ConnId>,
    phase: Phase,
    /// Set once, when the link fails. It then only waits to be hung up.
    failure: Option<Error>,
    /// For a link that we made: its dial, and how the search for a working endpoint stands.
    dialed: Option<Box<dial::Attempt>>,
    pub outbox: Outbox,
    calls: Calls,
    serving: Serving,
    pub lanes: Lanes,
    vitals: Vitals,
}

enum Phase {
    Connecting,
    Greeting(Box<(Handshake, ConnInfo)>),
    Ready(Arc<PeerInfo>),
}

impl Link {
    fn new(port: usize, conn: Option<ConnId>) -> Self {
        Self {
            port,
            conn,
            phase: Phase::Connecting,
            failure: None,
            dialed: None,
            outbox: Outbox::default(),
            calls: Calls::default(),
            serving: Serving::default(),
            lanes: Lanes::default(),
            vitals: Vitals::default(),
        }
    }

    /// The peer, once the handshake is over.
    #[inline]
    pub fn peer(&self) -> Option<&Arc<PeerInfo>> {
        match &self.phase {
            Phase::Ready(peer) => Some(peer),
            _ => None,
        }
    }
}

impl State {
    /// What to call the other end of a link in an error.
    pub fn link_name(&self, id: LinkId) -> String {
        let Some(link) = self.links.get(id) else { return "a peer that has left".into() };
        match (&link.phase, &link.dialed) {
            (Phase::Ready(peer), _) => peer.to_string(),
            (_, Some(attempt)) => self.dials.name(attempt.dial),
            (Phase::Greeting(greeting), None) => greeting.1.remote.to_string(),
            (Phase::Connecting, None) => "a new peer".into(),
        }
    }

    /// Whether a link leads to this engine itself.
    pub fn is_loopback(&self, id: LinkId) -> bool {
        self.links.get(id).and_then(|link| self.ports.get(link.port)).is_some_and(|it| it.loopback)
    }

    /// Notes that something arrived, and returns the link unless it has failed.
    #[inline]
    pub fn hear(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.links.get_mut(id).filter(|link| link.failure.is_none())?;
        (link.vitals.heard, link.vitals.in_frame) = (true, false);
        Some(link)
    }

    /// Notes that a frame of `len` bytes has begun to arrive, and returns whether its link lives.
    #[inline]
    pub fn on_frame_begun(&mut self, id: LinkId, len: usize) -> bool {
        let Some(link) = self.hear(id) else { return false };
        // Only a peer that has been admitted may have the provider collect a long one.
        if link.peer().is_none() && len > MIN_FRAME {
            self.fail_link(id, foreign_handshake());
            return false;
        }
        if !link.vitals.watched {
            self.watch_link(id);
        }
        self.links.get_mut(id).map(|link| link.vitals.in_frame = true).is_some()
    }

    /// Acts on a frame. An error ends the link.
    #[inline(always)]
    pub fn on_frame(&mut self, id: LinkId, frame: &[u8]) -> Result<()> {
        let Some(link) = self.hear(id) else { return Ok(()) };
        let (head, rest) = Head::parse(frame)?;
        match head.kind {
            Kind::Request if link.peer().is_some() => self.on_request(id, head, rest),
            Kind::Reply if link.peer().is_some() => self.on_reply(id, head, rest),
            Kind::Bye => Err(head.read_error(rest).context("the peer closed the link")),
            _ if link.peer().is_none() => self.on_handshake_frame(id, frame),
            _ => self.on_other_frame(id, head, rest),
        }
    }

    /// These are apart so that a small call does not pay for their registers and stack.
    #[inline(never)]
    fn on_other_frame(&mut self, id: LinkId, head: Head, rest: &[u8]) -> Result<()> {
        match head.kind {
            Kind::RequestMore => self.on_request_more(id, rest),
            Kind::ReplyMore => self.on_reply_more(id, rest),
            Kind::Failure => self.on_failure(id, head, rest),
            Kind::Cancel => {
                self.on_cancel(id, head.slot.get());
                Ok(())
            }
            Kind::Ping => {
                self.send_control(id, Head::bare(Kind::Pong, 0).with(&[]));
                Ok(())
            }
            Kind::Pong => Ok(()),
            Kind::Open => self.on_open(id, head, rest),
            Kind::Atomic => self.on_atomic(id, head, rest),
            Kind::Grant => self.on_grant(id, head, rest),
            Kind::Decline => self.on_decline(id, head),
            Kind::Data => self.on_data(id, head, rest),
            Kind::Release => self.on_release(id, head),
            Kind::Abort => {
                self.on_abort(id, head.slot.get());
                Ok(())
            }
            Kind::Done => self.on_done(id, head, rest),
            Kind::Hello | Kind::Proof => Err(violation("a second handshake")),
            // `on_frame` has taken these.
            Kind::Request | Kind::Reply | Kind::Bye => Ok(()),
        }
    }
}
