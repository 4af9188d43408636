//! Where a provider reports: each frame goes to its session, and what comes of it to the reactor.

use petasos_bulk::LinkId;
use petasos_na::frame::Head;
use petasos_na::provider::{ConnId, ConnInfo, Newcomer, OpId, PLACED_HEAD, Sink};
use petasos_na::table::Id;
use petasos_na::{Error, Result};

use super::endpoints::{Connection, Endpoint, Endpoints, Facts};
use super::link::Link;
use super::links::Links;
use super::parts::Parts;
use crate::session::{Arrival, Context};

/// Gives each provider its share. Unless this is `thorough`, it passes over the idle ones while another
/// is busy. Returns whether anything moved.
#[inline]
pub(super) fn poll(endpoints: &mut Endpoints, to: &mut Parts, thorough: bool) -> bool {
    let (now, list) = (to.cx.now, &mut endpoints.list);
    let skip_idle = list.len() > 1 && !thorough && list.iter().any(|it| it.facts.is_active(now));
    let mut moved = false;
    for (endpoint, Endpoint { provider, facts }) in list.iter_mut().enumerate() {
        if (!skip_idle || facts.is_active(now))
            && provider.poll(now, &mut Receiver { to, endpoint, facts })
        {
            (facts.last_active, moved) = (now, true);
        }
    }
    moved
}

struct Receiver<'a> {
    to: &'a mut Parts,
    endpoint: usize,
    facts: &'a mut Facts,
}

impl Receiver<'_> {
    /// Acts on a connection's link, unless that has failed. An error ends it.
    fn on_link(&mut self, conn: ConnId, act: impl FnOnce(&mut Link, &mut Context) -> Result<()>) {
        let Parts { links: Links { table, agenda, .. }, cx, .. } = self.to;
        let link = self.facts.link(conn).and_then(|id| table.get_mut(id));
        if let Some(link) = link.filter(|link| link.failure.is_none()) {
            match act(link, cx) {
                Ok(()) => link.mark_dirty(agenda),
                Err(cause) => link.fail(cause, agenda),
            }
        }
    }

    #[inline(never)]
    fn on_any_frame(&mut self, id: LinkId, frame: &[u8]) {
        let Parts { links, admission, cx, clock, .. } = self.to;
        let Some(link) = links.table.get_mut(id) else { return };
        link.mark_dirty(&mut links.agenda);
        match link.session.handle_frame(frame, cx) {
            Ok(None) => {}
            Ok(Some(Arrival::Request(call, bytes))) => {
                cx.now = cx.now.max(clock.coarse());
                link.watch(&mut links.agenda, cx.now);
                admission.take_in(call, link, cx.now, |payload| Ok(*payload = bytes));
            }
            Ok(Some(Arrival::Greeting(greeting))) => {
                links.establish(id, Some(greeting), self.facts)
            }
            Err(cause) => link.fail(cause, &mut links.agenda),
        }
    }
}

impl Sink for Receiver<'_> {
    fn pick_core(&mut self) -> usize {
        self.to.core.place(self.to.cx.now)
    }

    fn pass_to(&mut self, to: usize, newcomer: Newcomer) -> Option<Newcomer> {
        if to == self.to.core.index {
            return Some(newcomer);
        }
        let instance = self.facts.instance.clone();
        self.to.core.send(to, move |state| {
            let now = state.read_clock();
            state.endpoints.adopt(&instance, newcomer, now);
        });
        self.to.send_errands();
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
        let Parts { links, operations, admission, cx, clock, .. } = self.to;
        let link = self.facts.link(conn).and_then(|id| links.table.occupant_mut(id.slot()));
        let Some((_, link @ Link { failure: None, .. })) = link else {
            return std::hint::cold_path();
        };
        let id = link.id;
        let Some(session) = link.session.petasos() else { return self.on_any_frame(id, frame) };
        if let Some((id, bytes)) = session.short_reply(frame) {
            if session.has_unsent_calls() {
                link.mark_dirty(&mut links.agenda);
            }
            operations.on_reply(id, cx, |payload| payload.fill(bytes));
        } else if let Some((call, bytes)) = session.short_request(frame, cx) {
            if !admission.has_requests() {
                // This thread may have been stopped since it last read the clock.
                cx.now = cx.now.max(clock.coarse());
            }
            link.watch(&mut links.agenda, cx.now);
            admission.take_in(call, link, cx.now, |payload| payload.fill(bytes));
        } else {
            self.on_any_frame(id, frame);
        }
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        let Parts { links: Links { table, agenda, .. }, cx, .. } = self.to;
        let link = table.get_mut(self.facts.link(conn)?).filter(|link| link.failure.is_none())?;
        link.watch(agenda, cx.now);
        link.session
            .petasos()?
            .on_frame_begun(len)
            .map_err(|cause| link.fail(cause, agenda))
            .ok()?;
        link.session.petasos()?.place(zerocopy::transmute!(*head), len, &mut cx.bulk)
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) {
        let head: Head = zerocopy::transmute!(*head);
        self.on_link(conn, |link, cx| {
            link.session.petasos().map_or(Ok(()), |it| it.placed(head, len, &mut cx.bulk))
        });
    }

    fn completed(&mut self, op: OpId, result: Result<()>) {
        let Parts { links, cx, .. } = self.to;
        if let Some(id) = cx.bulk.completed(op) {
            links.transfers(id.link, &mut cx.bulk, |transfers, bulk| {
                transfers.completed(id, result, bulk)
            });
        }
    }
}
