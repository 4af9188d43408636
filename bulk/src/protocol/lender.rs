//! The owner's side of advance grants, which go out with a request before anyone has asked.
//!
//! The peer holds one for as long as it serves the call, whether or not it uses it. So they are given
//! only where the owner can end them by itself, and `reclaim` never waits for one.

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Access, Fence, Grant, Rma, Time};
use petasos_na::{Payload, Result};
use slab::Slab;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::events::FragmentId;
use super::fragment::Context;
use super::frames::{self, Advance, MAX_ADVANCES, Side, grant_to_wire};
use super::regions::Pin;
use crate::key::Permission;
use crate::offers::{MAX_OFFERS, Offer, Offers};

#[derive(Debug, Default)]
pub(super) struct Lender {
    /// By number. One is free again only once the peer has returned it.
    lent: Slab<Lent>,
}

#[derive(Debug)]
struct Lent {
    permission: Permission,
    /// `None` once it has been recalled.
    grant: Option<(Grant, Pin)>,
}

impl Lender {
    pub fn is_busy(&self) -> bool {
        !self.lent.is_empty()
    }

    /// Grants what it can of `offers`, and returns the start of the frame that says so.
    pub fn lend(
        &mut self,
        offers: &Offers,
        rma: &mut dyn Rma,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Option<Payload> {
        let mut advances = Vec::new();
        for &(mut offer) in offers.iter() {
            let whole = offer.len;
            while advances.len() < MAX_OFFERS
                && self.lent.len() < MAX_ADVANCES
                && let Some(advance) = self.lend_segment(offer, whole, rma, now, cx)
            {
                offer.offset += advance.len.get();
                offer.len -= advance.len.get();
                advances.push(advance);
            }
        }
        let head = Head::new(frames::LEND, 0, 0, advances.len() as u32);
        (!advances.is_empty()).then(|| head.with(&[advances.as_bytes()]))
    }

    /// Grants the first segment of what is left of a handle of `whole` bytes.
    fn lend_segment(
        &mut self,
        Offer { key, offset, len, permission }: Offer,
        whole: u64,
        rma: &mut dyn Rma,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Option<Advance> {
        let writes = permission == Permission::Write;
        cx.path.direct.filter(|it| {
            it.fence == Fence::Revoke
                && (it.put || !writes)
                && whole >= it.threshold as u64
                && len > 0
        })?;
        let range = offset..offset + len;
        let (region, _) = cx.resources.regions.authorize(key, range, permission).ok()?;
        let memory = cx.resources.regions.get(region)?;
        cx.resources.direct_access(cx.path.direct, memory).ok()?;
        let (segment, span) = memory.locate(offset, len.try_into().ok()?)?;
        if writes && !memory.is_writable() {
            return None;
        }
        let (regions, number) = (&mut cx.resources.regions, self.lent.vacant_key() as u16);
        let holder = FragmentId { link: cx.path.link, side: Side::Lender, slot: number };
        let pin = regions.pin(region, Some(holder));
        let access = if writes { Access::RemoteWrite } else { Access::RemoteRead };
        // SAFETY: the segment is of the pinned region, which is writable if the peer is to write.
        // The pin lasts until the grant is recalled or its connection closed, and the fence is real.
        let grant = unsafe {
            regions
                .registration(&pin, (cx.path.endpoint, rma), (segment, access), now)
                .and_then(|it| rma.lend(cx.path.conn, it, span, regions.arena_of(span)))
        };
        let Some(grant) = grant else {
            regions.unpin(pin);
            return None;
        };
        self.lent.insert(Lent { permission, grant: Some((grant, pin)) });
        Some(Advance {
            number: number.into(),
            writes: writes.into(),
            key,
            offset: offset.into(),
            len: (span.len() as u64).into(),
            grant: grant_to_wire(grant),
        })
    }

    pub fn on_return(&mut self, number: u16, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
        let moved = take::<U64>(&mut rest)?.get();
        let lent = self.lent.try_remove(number.into());
        let Lent { permission, grant } = lent.ok_or_else(|| violation("a return of no grant"))?;
        let (regions, traffic) = (&mut cx.resources.regions, &mut cx.resources.traffic);
        match grant {
            Some((grant, pin)) => {
                regions.recall(cx.path.endpoint, cx.path.conn, grant);
                regions.unpin(pin);
            }
            None => regions.forget_dead_key(cx.path.endpoint),
        }
        traffic.count(permission == Permission::Write, moved);
        traffic.bytes_direct = traffic.bytes_direct.saturating_add(moved);
        Ok(())
    }

    /// Ends a grant whose region has been retired, and tells the peer not to use it.
    pub fn interrupt(&mut self, number: u16, cx: &mut Context<'_>) {
        let regions = &mut cx.resources.regions;
        if let Some(lent) = self.lent.get_mut(number.into())
            && let Some((grant, pin)) = lent.grant.take_if(|(_, pin)| regions.is_retired(pin))
        {
            regions.kill_key(&pin, cx.path.endpoint);
            regions.recall(cx.path.endpoint, cx.path.conn, grant);
            regions.unpin(pin);
            cx.queues.control.push_back(Head::bare(frames::RECALL, number).with(&[]));
        }
    }

    /// Ends them all, after the connection has closed.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        let regions = &mut cx.resources.regions;
        for Lent { grant, .. } in self.lent.drain() {
            if let Some((_, pin)) = grant {
                regions.kill_key(&pin, cx.path.endpoint);
                regions.unpin(pin);
            }
            regions.forget_dead_key(cx.path.endpoint);
        }
    }
}
