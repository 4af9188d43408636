//! An open domain, with what every kind of endpoint needs there: a completion queue and memory.

use std::time::Duration;

use petasos_na::provider::{Span, Time};
use petasos_na::{Error, ErrorKind, Result};

use super::addresses::Addresses;
use super::buffers::{Buffer, Pool};
use super::explain;
use super::ofi::abi::*;
use super::ofi::{
    AddressVector, CompletionQueue, Domain, Endpoint, Errno, EventQueue, Info, Queue, Region,
};

/// The most operations in flight, and so the size of the completion queue. Drivers round one more
/// than this up to a power of two.
pub(super) const MAX_OPERATIONS: usize = 8191;

/// The shortest and the longest sleep of a provider that has no descriptor.
const POLL_PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(10));

/// The fields close in this order.
pub(super) struct Device {
    pub pool: Pool,
    /// Where all peers' messages arrive: the one unconnected endpoint, or a shared receive queue.
    pub shared: Option<Endpoint>,
    pub addresses: Option<Addresses>,
    pub completions: CompletionQueue,
    pub domain: Domain,
    pub info: Info,
    buffer_size: usize,
    /// When something last moved.
    pub last_active: Time,
    /// How many grants peers hold.
    pub grants: usize,
}

impl Device {
    pub fn open_domain(info: &Info) -> Result<Domain> {
        let name = info.domain_name();
        Domain::open(info)
            .map_err(|errno| explain::call(format_args!("open the domain {name}"), errno))
    }

    /// `plenty` is how many send buffers may be out before they count as scarce.
    pub fn open(domain: Domain, info: Info, buffer_size: usize, plenty: usize) -> Result<Self> {
        let name = info.domain_name();
        let completions =
            CompletionQueue::open(&domain, MAX_OPERATIONS, &info).map_err(|errno| {
                explain::locking_call(format_args!("open a completion queue on {name}"), errno)
            })?;
        Ok(Self {
            pool: Pool::new(plenty),
            shared: None,
            addresses: None,
            completions,
            domain,
            info,
            buffer_size,
            last_active: Time::ZERO,
            grants: 0,
        })
    }

    /// Opens the one endpoint that reaches all peers, and returns its name. The addresses of
    /// `idle_addresses` peers that have left are kept.
    pub fn open_unconnected(
        &mut self,
        events: Option<&EventQueue>,
        idle_addresses: usize,
    ) -> Result<Vec<u8>> {
        let failed = |errno| {
            let domain = self.info.domain_name();
            explain::locking_call(format_args!("open an endpoint on {domain}"), errno)
        };
        let vector = AddressVector::open(&self.domain, &self.info).map_err(failed)?;
        let endpoint =
            Endpoint::unconnected(&self.domain, &self.info, &self.completions, &vector, events);
        let endpoint = endpoint.map_err(failed)?;
        let name = endpoint.name().map_err(failed)?;
        self.shared = Some(endpoint);
        self.addresses = Some(Addresses::new(vector, idle_addresses));
        Ok(name)
    }

    pub fn open_events(&self) -> Result<EventQueue> {
        EventQueue::open(self.info.library, &self.domain)
            .map_err(|errno| explain::call("open an event queue", errno))
    }

    /// Registers `span` for the `FI_*` uses in `access`.
    ///
    /// # Safety
    ///
    /// `span` stays valid for them until the region is dropped.
    pub unsafe fn register(&self, span: Span, access: u64) -> Result<Region> {
        let endpoint = self.shared.as_ref().filter(|_| self.info.needs(FI_MR_ENDPOINT));
        let key_bits = 8 * self.info.domain().mr_key_size.clamp(1, 8);
        // Any peer of the domain may try a key, so ours are random. Short ones can collide.
        let mut attempts = (0..8).map(|_| {
            let key = super::random() >> (65 - key_bits);
            // SAFETY: the caller's promise.
            unsafe { self.domain.register(span, access, key, endpoint) }
        });
        let taken = Errno(FI_ENOKEY);
        let outcome = attempts.find(|outcome| outcome.as_ref().err() != Some(&taken));
        outcome.unwrap_or(Err(taken)).map_err(|errno| {
            let (len, domain) = (span.len(), self.info.domain_name());
            explain::locking_call(format_args!("register {len} bytes with {domain}"), errno)
        })
    }

    /// Whether registrations come from a cache, as they do if other code in this process started
    /// libfabric before we could turn it off.
    pub fn caches_registrations(&self) -> Result<bool> {
        let buffer = self.buffer()?;
        // SAFETY: the buffer outlives both regions.
        let register = || unsafe { self.register(buffer.whole().span, FI_REMOTE_READ) };
        let (first, second) = (register()?, register()?);
        Ok(first.key() == second.key())
    }

    /// A new buffer, registered if the provider needs that.
    pub fn buffer(&self) -> Result<Buffer> {
        let mut buffer = Buffer::new(self.buffer_size)
            .ok_or_else(|| Error::new(ErrorKind::Exhausted, "no memory for a message buffer"))?;
        if self.info.needs(FI_MR_LOCAL) {
            // SAFETY: a buffer drops its region before its memory.
            buffer.region = Some(unsafe { self.register(buffer.whole().span, FI_SEND | FI_RECV) }?);
        }
        Ok(buffer)
    }

    /// Sees to it that the pool has `count` spare buffers.
    #[inline]
    pub fn stock(&mut self, count: usize) -> Result<()> {
        while self.pool.spare.len() < count {
            self.pool.spare.push(self.buffer()?);
        }
        Ok(())
    }

    /// Prepares to sleep on `queue`, and returns when to poll it anyway.
    pub fn arm(&self, queue: &Queue, now: Time) -> Time {
        match queue.arm() {
            Ok(()) => Time::NEVER,
            Err(Errno::AGAIN) => Time::ZERO,
            Err(_) => self.next_poll(now),
        }
    }

    /// When to poll a queue that wakes nobody.
    pub fn next_poll(&self, now: Time) -> Time {
        // Such a provider serves a peer's read only while it is polled, and never tells of one.
        let quiet = if self.grants > 0 { Duration::ZERO } else { now - self.last_active };
        now + (quiet / 8).clamp(POLL_PAUSES.0, POLL_PAUSES.1)
    }
}
