//! Asking libfabric what it offers, and reading its answers.

use std::ffi::{CString, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};

use super::abi::*;
use super::library::text;
use super::{Errno, Library, Version};
use crate::fabric::names;

/// A type of endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Reliable, with one peer.
    Connected,
    /// Reliable, with any number of peers: libfabric's reliable datagrams.
    Unconnected,
    /// The same, as Mercury uses it: with tags, completion data and the senders' addresses.
    Mercury,
    /// Unreliable.
    Datagram,
}

/// What to ask for.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    /// Empty for any.
    pub provider: &'a str,
    pub kind: Kind,
    /// 0 for any.
    pub protocol: u32,
    pub domain: Option<&'a str>,
    pub auth_key: &'a [u8],
    /// An address of this host to bind to.
    pub source: Option<SocketAddr>,
    /// An address to find the way to, if there is no `source`.
    pub destination: Option<SocketAddr>,
}

impl<'a> Query<'a> {
    pub fn new(provider: &'a str, kind: Kind) -> Self {
        let (domain, source, destination) = Default::default();
        Self { provider, kind, protocol: 0, domain, auth_key: &[], source, destination }
    }

    /// What fits, best first: with one-sided access if anything has it.
    pub fn run(&self, library: &'static Library) -> Result<Vec<Info>, Errno> {
        let wishes: &[u64] = match self.kind {
            Kind::Connected => &[FI_RMA, 0],
            // Tagged messages are what providers tune, for MPI. Over tcp, rxm adds them no header.
            Kind::Unconnected => &[FI_TAGGED | FI_RMA, FI_RMA, 0],
            Kind::Mercury => &[FI_TAGGED | FI_RMA | FI_SOURCE],
            Kind::Datagram => &[0],
        };
        let mut answers = wishes.iter().map(|wish| self.ask(library, FI_MSG | wish));
        answers.find(Result::is_ok).unwrap_or(Err(Errno(libc::ENODATA)))
    }

    fn ask(&self, library: &'static Library, capabilities: u64) -> Result<Vec<Info>, Errno> {
        let hints = self.hints(library, capabilities)?;
        let place = self.source.or(self.destination);
        let node = place.and_then(|place| CString::new(names::node(place)).ok());
        let service = place.and_then(|place| CString::new(place.port().to_string()).ok());
        let [node, service] =
            [&node, &service].map(|part| part.as_ref().map_or(ptr::null(), |part| part.as_ptr()));
        let flags = if self.source.is_some() { FI_SOURCE } else { 0 };
        let (version, mut next) = (library.interface(), ptr::null_mut());
        // SAFETY: the strings and the hints outlive the call.
        Errno::check(unsafe {
            (library.getinfo)(version, node, service, flags, hints.as_ptr(), &mut next)
        })?;
        let mut found = Vec::new();
        // SAFETY: the list is ours, and each entry can be freed alone once it is cut from it.
        while let Some(mut info) = unsafe { Info::own(library, next) } {
            info.for_mercury = self.kind == Kind::Mercury;
            // SAFETY: as above.
            next = unsafe { ptr::replace(&raw mut (*info.as_ptr()).next, ptr::null_mut()) };
            found.push(info);
        }
        // XRC endpoints come in one-way pairs, which only rxm knows how to use.
        found.retain(|info| info.endpoint().protocol != FI_PROTO_RDMA_CM_IB_XRC);
        // Providers disagree on how to pass a name that is text, and we know only shm's way.
        found.retain(|info| {
            info.general().addr_format != FI_ADDR_STR || info.endpoint().protocol == FI_PROTO_SHM
        });
        // A provider that has no keys may overlook ours, and would then admit anyone.
        found.retain(|info| self.auth_key.is_empty() || !info.domain().auth_key.is_null());
        Ok(found)
    }

    fn hints(&self, library: &'static Library, capabilities: u64) -> Result<Info, Errno> {
        // SAFETY: with a null pointer it allocates zeroed hints, with all their attributes.
        let hints = unsafe { Info::own(library, (library.dupinfo)(ptr::null())) };
        let hints = hints.ok_or(Errno(libc::ENOMEM))?;
        let name = |name: &str| allocate(&[name.as_bytes(), &[0]].concat()).map(|copy| copy.cast());
        // SAFETY: the hints are ours alone, and free what they point to.
        unsafe {
            let info = &mut *hints.as_ptr();
            let (endpoint, domain) = (&mut *info.ep_attr, &mut *info.domain_attr);
            info.caps = capabilities;
            info.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
            domain.threading = FI_THREAD_DOMAIN;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            endpoint.r#type = match self.kind {
                Kind::Connected => FI_EP_MSG,
                Kind::Unconnected | Kind::Mercury => FI_EP_RDM,
                Kind::Datagram => FI_EP_DGRAM,
            };
            endpoint.protocol = self.protocol;
            if self.kind == Kind::Datagram {
                info.mode |= FI_MSG_PREFIX;
            } else {
                domain.resource_mgmt = FI_RM_ENABLED;
                (*info.tx_attr).msg_order = FI_ORDER_SAS;
                (*info.rx_attr).msg_order = FI_ORDER_SAS;
            }
            if self.kind == Kind::Unconnected {
                domain.mr_mode |= FI_MR_ENDPOINT;
            }
            if !self.provider.is_empty() {
                (*info.fabric_attr).prov_name = name(self.provider)?;
            }
            if let Some(wanted) = self.domain {
                domain.name = name(wanted)?;
            }
            if !self.auth_key.is_empty() {
                domain.auth_key = allocate(self.auth_key)?;
                domain.auth_key_size = self.auth_key.len();
            }
        }
        Ok(hints)
    }
}

/// A copy of `bytes` that libfabric may free.
fn allocate(bytes: &[u8]) -> Result<*mut c_void, Errno> {
    // SAFETY: the copy goes into a fresh allocation of the same length.
    unsafe {
        let copy = NonNull::new(libc::malloc(bytes.len())).ok_or(Errno(libc::ENOMEM))?;
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.as_ptr().cast(), bytes.len());
        Ok(copy.as_ptr())
    }
}

/// One offer: a provider, a domain, and the attributes of an endpoint there.
pub(crate) struct Info {
    pub library: &'static Library,
    /// Whether its completions are only ever polled for, and never slept on.
    pub polled: bool,
    /// Whether it was asked for as [`Kind::Mercury`].
    pub for_mercury: bool,
    raw: NonNull<fi_info>,
}

// SAFETY: it is plain data, owned by this value.
unsafe impl Send for Info {}

macro_rules! attributes {
    ($($method:ident: $field:ident -> $type:ty,)*) => {$(
        pub fn $method(&self) -> &$type {
            // SAFETY: libfabric fills in every attribute, and they live as long as their owner.
            unsafe { &*self.general().$field }
        }
    )*};
}

impl Info {
    /// # Safety
    ///
    /// `raw` is null, or comes from `library` and is ours to free.
    pub(super) unsafe fn own(library: &'static Library, raw: *mut fi_info) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self { library, polled: false, for_mercury: false, raw })
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    pub fn duplicate(&self) -> Result<Self, Errno> {
        // SAFETY: it copies a valid entry, and the copy is ours.
        unsafe { Self::own(self.library, (self.library.dupinfo)(self.as_ptr())) }
            .ok_or(Errno(libc::ENOMEM))
    }

    pub fn general(&self) -> &fi_info {
        // SAFETY: it is valid until we free it.
        unsafe { self.raw.as_ref() }
    }

    attributes! {
        transmit: tx_attr -> fi_tx_attr,
        receive: rx_attr -> fi_rx_attr,
        endpoint: ep_attr -> fi_ep_attr,
        domain: domain_attr -> fi_domain_attr,
        fabric: fabric_attr -> fi_fabric_attr,
    }

    pub fn provider_name(&self) -> String {
        // SAFETY: it is a C string or null.
        unsafe { text(self.fabric().prov_name) }
    }

    pub fn provider_version(&self) -> Version {
        // Built-in providers put libfabric's major and minor version into their major one.
        let Version(joined, _) = Version::unpack(self.fabric().prov_version);
        Version(joined / 100, joined % 100)
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: it is a C string or null.
        unsafe { text(self.domain().name) }
    }

    /// Whether the provider asks for this `FI_MR_*` behaviour.
    pub fn needs(&self, mode: c_int) -> bool {
        self.domain().mr_mode & mode != 0
    }

    /// The port's MTU, if the link is Ethernet.
    pub fn ethernet_mtu(&self) -> Option<usize> {
        // SAFETY: each pointer is null or valid for as long as `self`.
        unsafe {
            let link = self.general().nic.as_ref()?.link_attr.as_ref()?;
            (text(link.network_type) == "Ethernet").then_some(link.mtu)
        }
    }

    /// Whether endpoints are named by IP address and port.
    pub fn is_ip(&self) -> bool {
        matches!(self.general().addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
    }

    pub fn source_ip(&self) -> Option<IpAddr> {
        Some(self.socket_address(self.general().src_addr, self.general().src_addrlen)?.ip())
    }

    pub fn destination(&self) -> Option<SocketAddr> {
        self.socket_address(self.general().dest_addr, self.general().dest_addrlen)
    }

    fn socket_address(&self, name: *const c_void, len: usize) -> Option<SocketAddr> {
        if name.is_null() || !self.is_ip() {
            return None;
        }
        // SAFETY: the callers pass one of this entry's addresses, with its length.
        names::to_socket(unsafe { std::slice::from_raw_parts(name.cast(), len) })
    }

    pub fn set_source(&mut self, name: &[u8]) -> Result<(), Errno> {
        // SAFETY: the entry is ours, and its address came from `malloc`.
        unsafe {
            let info = self.raw.as_mut();
            libc::free(std::mem::replace(&mut info.src_addr, allocate(name)?));
            info.src_addrlen = name.len();
        }
        Ok(())
    }

    pub fn set_destination(&mut self, name: &[u8]) -> Result<(), Errno> {
        // SAFETY: the entry is ours, and its address came from `malloc`.
        unsafe {
            let info = self.raw.as_mut();
            libc::free(std::mem::replace(&mut info.dest_addr, allocate(name)?));
            info.dest_addrlen = name.len();
        }
        Ok(())
    }

    /// Shortens an endpoint's queues, which a device keeps in locked memory. With no `receives`
    /// it will use a shared receive queue.
    pub fn set_queues(&mut self, sends: usize, receives: Option<usize>) {
        // SAFETY: the entry is ours, with all its attributes.
        unsafe {
            let info = self.raw.as_mut();
            (*info.tx_attr).size = sends.min((*info.tx_attr).size);
            match receives {
                Some(receives) => (*info.rx_attr).size = receives.min((*info.rx_attr).size),
                None => (*info.ep_attr).rx_ctx_cnt = FI_SHARED_CONTEXT,
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it is ours, and was cut from its list.
        unsafe { (self.library.freeinfo)(self.as_ptr()) }
    }
}
