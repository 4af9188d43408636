//! Memory that the engine has registered.

use petasos_na::Result;
use petasos_na::provider::{Access, Grant, Span};

use super::device::Device;
use super::explain;
use super::ofi::abi::*;
use super::ofi::{Info, Region};

pub(super) struct Registered {
    pub span: Span,
    pub access: Access,
    /// Memory for local use has none, unless the provider needs it.
    pub region: Option<Region>,
}

/// What to register memory for, unless it needs no region.
pub(super) fn flags(access: Access, pins_local: bool) -> Option<u64> {
    match access {
        Access::LocalRead => pins_local.then_some(FI_WRITE),
        Access::LocalWrite => pins_local.then_some(FI_READ | FI_WRITE),
        Access::RemoteRead => Some(FI_REMOTE_READ),
        Access::RemoteWrite => Some(FI_REMOTE_WRITE),
        Access::RemoteReadWrite => Some(FI_REMOTE_READ | FI_REMOTE_WRITE),
    }
}

impl Registered {
    /// # Safety
    ///
    /// `span` stays valid for `access` until this is dropped or revoked.
    pub unsafe fn new(device: &Device, span: Span, access: Access) -> Result<Self> {
        let flags = flags(access, device.info.needs(FI_MR_LOCAL));
        // SAFETY: the caller's promise.
        let region = flags.map(|flags| unsafe { device.register(span, flags) }).transpose()?;
        Ok(Self { span, access, region })
    }

    /// What a peer needs to reach `span`, if that is a part of this and open to peers.
    pub fn grant(&self, span: Span, info: &Info) -> Option<Grant> {
        let offset = self.span.offset_of(span)?;
        let address = if info.needs(FI_MR_VIRT_ADDR) { span.as_ptr().addr() } else { offset };
        let key = self.region.as_ref().filter(|_| self.access.is_remote())?.key()?;
        Some(Grant { address: address as u64, key, extra: 0 })
    }

    /// Ends it. After an error, peers may still reach the memory.
    pub fn revoke(self) -> Result<()> {
        let region = self.region.filter(|_| self.access.is_remote());
        region.map_or(Ok(()), Region::close).map_err(|it| explain::call("deregister memory", it))
    }
}
