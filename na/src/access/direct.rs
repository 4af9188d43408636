//! Pieces that move one-sidedly: lending our memory, and using the peer's grant.

use zerocopy::IntoBytes;

use super::piece::Step;
use super::region::revoked;
use super::{Piece, RegionId};
use crate::error::{Error, ErrorKind, Result};
use crate::frame::{Head, Kind, Side, grant_to_wire, violation};
use crate::link::LinkId;
use crate::memory::Span;
use crate::provider::{
    Access, ConnId, Direct, Direction, Fence, Grant, Landing, OpId, Registration,
};
use crate::state::State;

impl State {
    /// The one-sided access that `region` may have over `link`, or why it has none.
    pub(super) fn direct_access(
        &self,
        link: LinkId,
        region: Option<RegionId>,
    ) -> Result<Direct, &'static str> {
        let direct = self.links.get(link).and_then(|link| self.ports.get(link.port)?.direct);
        let direct = direct.ok_or("this transport has no one-sided access")?;
        let region = region.and_then(|region| self.regions.table.get(region));
        if self.counters.quarantined_bytes > self.limits.max_quarantine {
            Err(
                "one-sided access is suspended while more than limits.max_quarantine is quarantined",
            )
        } else if direct.fence == Fence::None && region.is_some_and(|it| it.memory.is_borrowed()) {
            Err("this transport could not be made to let go of borrowed memory")
        } else {
            Ok(direct)
        }
    }

    /// Everything that a provider needs to know of a piece's memory, if it can move one-sidedly.
    fn prepare(&mut self, id: OpId, lending: bool) -> Option<(usize, ConnId, Registration, Span)> {
        let &Piece { link, region, offset, len, direction, .. } = self.pieces.get(id)?;
        let direct = self.direct_access(link, region).ok()?;
        let memory = &self.regions.table.get(region?)?.memory;
        let (segment, span) = memory.locate(offset, len)?;
        let (access, is_put) = match (lending, direction) {
            (true, Direction::Push) => (Access::RemoteRead, false),
            (true, Direction::Pull) => (Access::RemoteWrite, true),
            (false, Direction::Push) => (Access::LocalRead, true),
            (false, Direction::Pull) => (Access::LocalWrite, false),
        };
        // A peer writes one-sidedly only where revoking is a real fence.
        let allowed = !is_put || direct.put && direct.fence == Fence::Revoke;
        let fits = span.len() == len && (1..=direct.max_len).contains(&len);
        if !allowed || !fits || direction == Direction::Pull && !memory.is_writable() {
            return None;
        }
        let (port, conn) = self.links.get(link).and_then(|link| Some((link.port, link.conn?)))?;
        Some((port, conn, self.registration(region?, port, segment, access)?, span))
    }

    /// Lends a piece's memory to the peer, if that can be done.
    pub(super) fn lend(&mut self, id: OpId) -> Option<Grant> {
        let (port, conn, registration, span) = self.prepare(id, true)?;
        let rma = self.ports[port].provider.as_mut()?.rma()?;
        // SAFETY: a piece that is lent pins its region.
        let grant = unsafe { rma.lend(conn, registration, span, self.regions.arena_of(span)) }?;
        self.set_step(id, Step::Lent(grant));
        Some(grant)
    }

    pub fn answer_ask(&mut self, id: OpId) {
        if self.step(id) == Some(Step::Deciding) {
            match self.lend(id) {
                Some(grant) => self.tell_peer(id, Kind::Grant, 0, grant_to_wire(grant).as_bytes()),
                None => self.decline(id),
            }
        }
    }

    pub fn recall(&mut self, link: LinkId, grant: Grant) {
        if let Some(link) = self.links.get(link)
            && let Some(conn) = link.conn
            && let Some(rma) = self.ports[link.port].provider.as_mut().and_then(|it| it.rma())
        {
            rma.recall(conn, grant);
        }
    }

    pub fn start_direct(&mut self, id: OpId) {
        let Some(&Piece { step: Step::Starting(grant), direction, ticket, .. }) =
            self.pieces.get(id)
        else {
            return;
        };
        let Some((port, conn, registration, span)) = self.prepare(id, false) else {
            return self.decline(id);
        };
        let landing = if ticket.is_some() { Landing::Private } else { Landing::Exposed };
        self.set_step(id, Step::Direct);
        (self.ports[port].last_active, self.unflushed) = (self.now, true);
        if let Some(rma) = self.ports[port].provider.as_mut().and_then(|it| it.rma()) {
            // SAFETY: a piece at this step pins its region until the completion, or until the
            // provider is dropped; and `prepare` found the memory writable if this is a pull.
            unsafe { rma.start(conn, direction, registration, span, landing, grant, id) };
        }
    }

    pub fn on_completed(&mut self, id: OpId, result: Result<()>) {
        let Some(&Piece { step: Step::Direct, len, ticket, .. }) = self.pieces.get(id) else {
            self.counters.stale_completions += 1;
            return log!(debug, ?id, "dropped a stale, repeated or unknown completion");
        };
        let unsupported = result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Unsupported);
        if !self.resume_piece(id, if unsupported { Ok(()) } else { result }) {
            return;
        }
        if unsupported {
            return self.decline(id);
        }
        self.counters.bytes_direct += len as u64;
        if ticket.is_some() { self.release_grant(id) } else { self.conclude(id, Ok(())) }
    }

    /// Moves a piece in messages after all, and tells the peer to.
    fn decline(&mut self, id: OpId) {
        let Some(side) = self.pieces.get(id).map(Piece::side) else { return };
        self.tell_peer(id, Kind::Decline, side as u8, &[]);
        self.fall_back(id);
    }

    fn fall_back(&mut self, id: OpId) {
        log!(debug, ?id, "a piece cannot move one-sidedly, and goes in messages");
        self.counters.fallbacks += 1;
        self.begin_messages(id);
    }

    pub fn on_decline(&mut self, link: LinkId, head: Head) -> Result<()> {
        let out_of_turn = || -> Error { violation("a piece was declined out of turn") };
        let id = self.piece_named(link, head)?.ok_or_else(out_of_turn)?;
        match self.pieces.get(id).map(|piece| (piece.side(), piece.step)) {
            Some((_, Step::Lent(_)) | (Side::Requester, Step::Deciding)) => {
                self.end_loan(id);
                if self.resume_piece(id, Ok(())) {
                    self.fall_back(id);
                }
            }
            Some((_, Step::Recalled)) => self.conclude(id, Err(revoked())),
            Some((_, Step::Aborting)) => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }
}
