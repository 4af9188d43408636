//! Where a provider reports: each frame goes to its session, and what comes of it to the reactor.

use petasos_na::frame::Head;
use petasos_na::provider::{ConnId, ConnInfo, Newcomer, OpId, PLACED_HEAD, Sink};
use petasos_na::{Error, Result};

use super::admission::Admission;
use super::clock::Clock;
use super::cores::Core;
use super::endpoints::{Connection, Facts};
use super::link::Link;
use super::links::Links;
use super::operations::Operations;
use crate::session::{Context, Received};

/// What a poll of any provider can change.
pub(super) struct Recipients {
    pub links: Links,
    pub operations: Operations,
    pub admission: Admission,
    pub cx: Context,
    pub clock: Clock,
    pub core: Core,
    /// Whether a peer has connected that is for another core, or whose transport does not notice
    /// when one dies.
    pub crowd_grew: bool,
}

pub(super) struct Receiver<'a> {
    pub to: &'a mut Recipients,
    pub endpoint: usize,
    pub facts: &'a mut Facts,
}

impl Receiver<'_> {
    /// Acts on a connection's link, unless that has failed. An error ends it.
    fn on_link(&mut self, conn: ConnId, act: impl FnOnce(&mut Link, &mut Context) -> Result<()>) {
        let Recipients { links: Links { table, agenda, .. }, cx, .. } = self.to;
        let link = self.facts.link(conn).and_then(|id| table.get_mut(id));
        if let Some(link) = link.filter(|link| link.failure.is_none()) {
            match act(link, cx) {
                Ok(()) => link.mark_dirty(agenda),
                Err(cause) => link.fail(cause, agenda),
            }
        }
    }
}

impl Sink for Receiver<'_> {
    fn pass_on(&mut self, newcomer: Newcomer) -> Option<Newcomer> {
        let (to, instance) = (self.to.core.place(), self.facts.instance.clone());
        if to == self.to.core.index {
            return Some(newcomer);
        }
        self.to.crowd_grew = true;
        self.to.core.send(to, move |state| {
            let now = state.read_clock();
            state.endpoints.adopt(&instance, newcomer, now);
        });
        None
    }

    fn up(&mut self, conn: ConnId, info: ConnInfo) {
        self.to.crowd_grew |= !self.facts.reports_death && self.facts.link(conn).is_none();
        self.to.links.greet(
            Connection { endpoint: self.endpoint, conn },
            self.facts,
            info,
            &self.to.cx,
        );
    }

    fn down(&mut self, conn: ConnId, error: Error) {
        self.on_link(conn, |_, _| Err(error));
    }

    fn writable(&mut self, conn: ConnId) {
        self.on_link(conn, |link, _| Ok(link.session.on_writable()));
    }

    fn frame(&mut self, conn: ConnId, frame: &[u8]) {
        let Recipients { links, operations, admission, cx, clock, .. } = self.to;
        let link = self.facts.link(conn).and_then(|id| links.table.get_mut(id));
        let Some(link) = link.filter(|link| link.failure.is_none()) else { return };
        match link.session.handle_frame(frame, cx) {
            Ok(Received::Request(call)) => {
                if !admission.has_requests() {
                    // This thread may have been stopped since it last read the clock.
                    cx.now = cx.now.max(clock.coarse());
                }
                link.watch(&mut links.agenda, cx.now);
                let peer = link.peer.as_ref().expect("a session is established with its peer");
                admission.take_in(call, peer, self.facts.loopback, cx);
            }
            Ok(Received::Reply(id, bytes)) => {
                operations.on_reply(id, bytes, cx);
                if link.session.has_unsent_calls() {
                    link.mark_dirty(&mut links.agenda);
                }
            }
            Ok(Received::Other) => link.mark_dirty(&mut links.agenda),
            Ok(Received::Greeted(greeting)) => {
                let id = link.id;
                links.establish(id, greeting, self.facts);
            }
            Err(cause) => link.fail(cause, &mut links.agenda),
        }
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        let Recipients { links: Links { table, agenda, .. }, cx, .. } = self.to;
        let link = table.get_mut(self.facts.link(conn)?).filter(|link| link.failure.is_none())?;
        link.watch(agenda, cx.now);
        link.session.on_frame_begun(len).map_err(|cause| link.fail(cause, agenda)).ok()?;
        link.session.place(zerocopy::transmute!(*head), len, &mut cx.bulk)
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) {
        let head: Head = zerocopy::transmute!(*head);
        self.on_link(conn, |link, cx| link.session.placed(head, len, &mut cx.bulk));
    }

    fn completed(&mut self, op: OpId, result: Result<()>) {
        let Recipients { links, cx, .. } = self.to;
        if let Some(id) = cx.bulk.completed(op) {
            links.transfers(id.link, &mut cx.bulk, |transfers, bulk| {
                transfers.completed(id, result, bulk)
            });
        }
    }
}
