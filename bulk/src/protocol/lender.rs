//! The owner's side of advance grants, which go out with a request before anyone has asked.
//!
//! The peer holds one for as long as it serves the call, whether or not it uses it. So they are given
//! only where the owner can end them by itself, and `reclaim` never waits for one.

use std::task::Poll;
use std::time::Duration;

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Direction, Fence, Grant, Rma, Span, Time};
use petasos_na::{Payload, Result};
use slab::Slab;
use smallvec::SmallVec;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::events::FragmentId;
use super::fragment::Context;
use super::frames::{self, Advance, MAX_ADVANCES, Side, grant_to_wire};
use super::regions::{Pin, RegionId};
use super::registry::DeadKey;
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
    dead_key: Option<DeadKey>,
    /// How long the peer has kept it since.
    overdue: Duration,
}

impl Lender {
    pub fn is_busy(&self) -> bool {
        !self.lent.is_empty()
    }

    /// Grants what it can of `offers`, and returns the start of the frame that says so. While any of
    /// that memory is being registered, it grants nothing.
    pub fn lend(
        &mut self,
        offers: &Offers,
        rma: &mut dyn Rma,
        now: Time,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Payload>> {
        let room = MAX_OFFERS.min(MAX_ADVANCES - self.lent.len());
        let (mut segments, mut ready) = (SmallVec::<[_; 1]>::new(), true);
        for &(mut offer) in offers.iter() {
            let Some(region) = authorize(offer, cx) else { continue };
            let role = if offer.permission == Permission::Write {
                Direction::Pull
            } else {
                Direction::Push
            };
            while segments.len() < room
                && offer.len > 0
                && let Some(memory) = cx.resources.regions.get(region)
                && let Some((_, span)) = memory.locate(offer.offset, offer.len as usize)
            {
                match cx.registration((region, offer.offset), (true, role), rma, now) {
                    Poll::Ready(None) => break,
                    Poll::Ready(it) => segments.push((offer, region, span, it)),
                    Poll::Pending => {
                        segments.push((offer, region, span, None));
                        ready = false;
                    }
                }
                offer.offset += span.len() as u64;
                offer.len -= span.len() as u64;
            }
        }
        if !ready {
            return Poll::Pending;
        }
        let regions = &mut cx.resources.regions;
        let lend = |(Offer { key, offset, permission, .. }, region, span, registration): (
            _,
            _,
            Span,
            Option<_>,
        )| {
            // SAFETY: the registration is for this span. Its region is pinned until the grant is
            // recalled or its connection closed, and the fence is real.
            let grant = unsafe {
                rma.lend(cx.path.conn, registration?, span, regions.registry.arena_of(span))
            }?;
            let number = self.lent.vacant_key() as u16;
            let holder = FragmentId { link: cx.path.link, side: Side::Lender, slot: number };
            self.lent.insert(Lent {
                permission,
                overdue: Duration::ZERO,
                dead_key: None,
                grant: Some((grant, regions.pin(region, Some(holder)))),
            });
            Some(Advance {
                number: number.into(),
                writes: (permission == Permission::Write).into(),
                key,
                offset: offset.into(),
                len: (span.len() as u64).into(),
                grant: grant_to_wire(grant),
            })
        };
        let advances: SmallVec<[_; 1]> = segments.into_iter().filter_map(lend).collect();
        let head = Head::new(frames::LEND, 0, 0, advances.len() as u32);
        Poll::Ready((!advances.is_empty()).then(|| head.with(&[advances.as_bytes()])))
    }

    pub fn on_return(&mut self, number: u16, mut rest: &[u8], cx: &mut Context<'_>) -> Result<()> {
        let moved = take::<U64>(&mut rest)?.get();
        let lent = self.lent.try_remove(number.into());
        let Lent { permission, grant, dead_key, .. } =
            lent.ok_or_else(|| violation("a return of no grant"))?;
        let (regions, traffic) = (&mut cx.resources.regions, &mut cx.resources.traffic);
        match grant {
            Some((grant, pin)) => {
                regions.recall(cx.path.endpoint, cx.path.conn, grant);
                regions.unpin(pin);
            }
            None => dead_key.into_iter().for_each(|key| regions.registry.forget_dead_key(key)),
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
            lent.dead_key = Some(regions.kill_key(&pin, cx.path.endpoint));
            regions.recall(cx.path.endpoint, cx.path.conn, grant);
            regions.unpin(pin);
            cx.queues.control.push_back(Head::bare(frames::RECALL, number).with(&[]));
        }
    }

    /// Counts a tick against each grant that was recalled and not returned, and returns the longest wait.
    pub fn age_overdue(&mut self, tick: Duration) -> Duration {
        let recalled = self.lent.iter_mut().filter(|(_, lent)| lent.grant.is_none());
        recalled.fold(Duration::ZERO, |longest, (_, lent)| {
            lent.overdue += tick;
            longest.max(lent.overdue)
        })
    }

    /// Ends them all, after the connection has closed.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        let regions = &mut cx.resources.regions;
        for Lent { grant, mut dead_key, .. } in self.lent.drain() {
            if let Some((_, pin)) = grant {
                dead_key = Some(regions.kill_key(&pin, cx.path.endpoint));
                regions.unpin(pin);
            }
            dead_key.into_iter().for_each(|key| regions.registry.forget_dead_key(key));
        }
    }
}

/// The region of a handle that is ours, and that is worth a grant on this link.
fn authorize(
    Offer { key, offset, len, permission }: Offer,
    cx: &mut Context<'_>,
) -> Option<RegionId> {
    cx.path.direct.filter(|it| it.fence == Fence::Revoke && len >= it.threshold as u64)?;
    Some(cx.resources.regions.authorize(key, offset..offset + len, permission).ok()?.0)
}
