//! Endpoints, listeners and address vectors: connecting, and posting operations.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use petasos_na::provider::{Direction, Span};

use super::abi::*;
use super::object::Object;
use super::signals::keeping_signals;
use super::{CompletionQueue, Context, Domain, Errno, EventQueue, Info, Region};

/// The longest name of an endpoint.
const MAX_NAME: usize = 255;
const TAG: u64 = 0;

/// A peer's place in an address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(pub(super) u64);

impl Address {
    /// What a connected endpoint takes.
    pub const NONE: Self = Self(FI_ADDR_UNSPEC);
}

pub(crate) struct AddressVector(Arc<Object>);

impl AddressVector {
    pub fn open(domain: &Domain, info: &Info) -> Result<Self, Errno> {
        // SAFETY: zeros are valid attributes, and ask for the defaults.
        let object = unsafe {
            let mut attributes = fi_av_attr { r#type: info.domain().av_type, ..mem::zeroed() };
            domain.child(|table| table.av_open, &mut attributes)
        };
        Ok(Self(Arc::new(object?)))
    }

    /// Adds the endpoint named `name`, which may come from a peer.
    pub fn insert(&mut self, name: &[u8]) -> Result<Address, Errno> {
        // The provider decides how much to read, so it gets an aligned copy with zeros after it.
        let mut padded = [0u64; (MAX_NAME + 1) / 8];
        let bytes = zerocopy::IntoBytes::as_mut_bytes(&mut padded);
        bytes[..MAX_NAME].get_mut(..name.len()).ok_or(Errno(libc::EINVAL))?.copy_from_slice(name);
        let (raw, mut address) = (self.0.as_ptr::<fid_av>(), Address::NONE);
        // SAFETY: the vector is open, and there is one name and room for one address.
        let inserted = Errno::check(unsafe {
            ((*(*raw).ops).insert)(raw, bytes.as_ptr(), 1, &mut address.0, 0, ptr::null_mut())
        })?;
        if inserted == 1 { Ok(address) } else { Err(Errno(libc::EADDRNOTAVAIL)) }
    }

    /// # Safety
    ///
    /// `address` is in this vector, has no operation in flight, and is not used again.
    pub unsafe fn remove(&mut self, mut address: Address) {
        let raw = self.0.as_ptr::<fid_av>();
        // SAFETY: the caller's promise. A failure leaves an entry that nothing uses.
        unsafe { ((*(*raw).ops).remove)(raw, &mut address.0, 1, 0) };
    }
}

/// Our side of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Local<'a> {
    pub span: Span,
    /// What it is registered as, where the provider needs that.
    pub region: Option<&'a Region>,
}

impl Local<'_> {
    #[inline]
    fn parts(self) -> (libc::iovec, *mut c_void) {
        let vector = libc::iovec { iov_base: self.span.as_ptr().cast(), iov_len: self.span.len() };
        (vector, self.region.map_or(ptr::null_mut(), Region::descriptor))
    }
}

/// The peer's side of a one-sided operation.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub peer: Address,
    pub address: u64,
    pub key: u64,
}

/// What a message carries beside its bytes.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    Plain,
    /// A number for its completion.
    Data(u64),
    Tag(u64),
}

/// An endpoint, or a receive queue that several share.
pub(crate) struct Endpoint {
    pub(super) object: Arc<Object>,
    /// Whether its messages are tagged, all with [`TAG`].
    is_tagged: bool,
}

impl Endpoint {
    /// One that reaches every peer in `addresses`.
    pub fn unconnected(
        domain: &Domain,
        info: &Info,
        completions: &CompletionQueue,
        addresses: &AddressVector,
        events: Option<&EventQueue>,
    ) -> Result<Self, Errno> {
        let bound = [&addresses.0].into_iter().chain(events.map(|events| &events.queue.object));
        let open = || keeping_signals(|| Self::open(domain, info, completions, bound));
        // Only rxm reads one of our settings as late as this. It ignores a peer whose eager limit
        // differs from its own, so Mercury's must be left as it is.
        match info.provider_name().contains("ofi_rxm") {
            true if info.for_mercury => info.library.settings.without(open),
            true => info.library.settings.during(open),
            false => open(),
        }
    }

    /// One for a single peer. If `info` is a request, a failure leaves it to be rejected.
    pub fn connected(
        domain: &Domain,
        info: &Info,
        completions: &CompletionQueue,
        events: &EventQueue,
        receives: Option<&Self>,
    ) -> Result<Self, Errno> {
        let bound = [&events.queue.object].into_iter().chain(receives.map(|shared| &shared.object));
        Self::open(domain, info, completions, bound)
    }

    fn open<'a>(
        domain: &Domain,
        info: &Info,
        completions: &CompletionQueue,
        bound: impl IntoIterator<Item = &'a Arc<Object>>,
    ) -> Result<Self, Errno> {
        // SAFETY: `info` describes an endpoint of this domain.
        let mut object = unsafe { domain.child(|table| table.endpoint, info.as_ptr()) }?;
        for other in bound {
            object.bind(other, 0)?;
        }
        object.bind(&completions.queue.object, FI_SEND | FI_RECV)?;
        object.enable()?;
        let is_tagged = info.endpoint().r#type == FI_EP_RDM && info.general().caps & FI_TAGGED != 0;
        Ok(Self { object: Arc::new(object), is_tagged })
    }

    /// A shared receive queue for `size` buffers, or `None` where the domain has none so long.
    pub fn shared_receives(domain: &Domain, info: &Info, size: usize) -> Option<Self> {
        let info = info.duplicate().ok().filter(|info| info.domain().max_ep_srx_ctx > 0)?;
        let attributes = info.general().rx_attr;
        // SAFETY: the attributes are our copy of those that this domain offered.
        let object = unsafe {
            (*attributes).size = size;
            domain.child(|table| table.srx_ctx, attributes)
        };
        object.ok().map(|object| Self { object: Arc::new(object), is_tagged: false })
    }

    /// What events call this endpoint.
    pub fn id(&self) -> usize {
        self.raw().addr()
    }

    pub fn name(&self) -> Result<Vec<u8>, Errno> {
        // SAFETY: the table belongs to this open object.
        unsafe { name(&self.object, (*self.raw()).cm) }
    }

    /// Starts to connect to the destination in `info`, which this endpoint was opened with.
    pub fn connect(&self, info: &Info, data: &[u8]) -> Result<(), Errno> {
        let (raw, to) = (self.raw(), info.general().dest_addr.cast());
        // SAFETY: the address is whole, and the data is copied.
        Errno::check(unsafe { ((*(*raw).cm).connect)(raw, to, data.as_ptr(), data.len()) })
            .map(drop)
    }

    pub fn accept(&self, data: &[u8]) -> Result<(), Errno> {
        let raw = self.raw();
        // SAFETY: the endpoint is open, and the data is copied.
        Errno::check(unsafe { ((*(*raw).cm).accept)(raw, data.as_ptr(), data.len()) }).map(drop)
    }

    /// Tells the peer, and cancels what is in flight.
    pub fn shut_down(&self) {
        let raw = self.raw();
        // SAFETY: the endpoint is open. The call fails only if it is not connected.
        unsafe { ((*(*raw).cm).shutdown)(raw, 0) };
    }

    /// That of Petasos's own messages.
    #[inline]
    pub fn usual_mark(&self) -> Mark {
        if self.is_tagged { Mark::Tag(TAG) } else { Mark::Plain }
    }

    /// Sends a copy of `message`, with no completion.
    ///
    /// # Safety
    ///
    /// `to` and `mark` are valid for this endpoint, and `message` is within the inject size.
    #[inline]
    pub unsafe fn inject(&self, message: &[u8], to: Address, mark: Mark) -> Result<(), Errno> {
        let (raw, start, len) = (self.raw(), message.as_ptr(), message.len());
        // SAFETY: the caller's promise.
        Errno::check(unsafe {
            match mark {
                Mark::Tag(tag) => ((*(*raw).tagged).inject)(raw, start, len, to.0, tag),
                Mark::Data(data) => ((*(*raw).msg).injectdata)(raw, start, len, data, to.0),
                Mark::Plain => ((*(*raw).msg).inject)(raw, start, len, to.0),
            }
        })
        .map(drop)
    }

    /// With `inject`, the memory is free again as soon as the call returns.
    ///
    /// # Safety
    ///
    /// `to` and `mark` are valid for this endpoint. The memory and the context are the fabric's until
    /// the operation completes or the endpoint closes.
    #[inline]
    pub unsafe fn send(
        &self,
        local: Local<'_>,
        (to, mark): (Address, Mark),
        inject: bool,
        context: Context,
    ) -> Result<(), Errno> {
        let (raw, (vector, mut descriptor)) = (self.raw(), local.parts());
        let (msg_iov, desc) = (&raw const vector, &raw mut descriptor);
        let (iov_count, addr, context) = (1, to.0, context.0);
        let flags = if inject { FI_COMPLETION | FI_INJECT } else { FI_COMPLETION };
        let (data, flags) = match mark {
            Mark::Data(data) => (data, flags | FI_REMOTE_CQ_DATA),
            _ => (0, flags),
        };
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV` the vectors are copied.
        Errno::check(unsafe {
            if let Mark::Tag(tag) = mark {
                let message =
                    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore: 0, context, data };
                ((*(*raw).tagged).sendmsg)(raw, &message, flags)
            } else {
                let message = fi_msg { msg_iov, desc, iov_count, addr, context, data };
                ((*(*raw).msg).sendmsg)(raw, &message, flags)
            }
        })
        .map(drop)
    }

    /// Posts a receive for one of Petasos's own messages.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send), and the memory is writable.
    #[inline]
    pub unsafe fn receive(&self, local: Local<'_>, context: Context) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_among(local, self.is_tagged.then_some(0), context) }
    }

    /// The same for an untagged message, or else for one whose tag differs from [`TAG`] only in the
    /// bits of `ignore`.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive), and the endpoint has such messages.
    #[inline]
    pub unsafe fn receive_among(
        &self,
        local: Local<'_>,
        ignore: Option<u64>,
        context: Context,
    ) -> Result<(), Errno> {
        let (raw, (_, desc), span) = (self.raw(), local.parts(), local.span);
        let (start, len, anyone) = (span.as_ptr(), span.len(), FI_ADDR_UNSPEC);
        // SAFETY: the caller's promise.
        Errno::check(unsafe {
            match ignore {
                Some(it) => {
                    ((*(*raw).tagged).recv)(raw, start, len, desc, anyone, TAG, it, context.0)
                }
                None => ((*(*raw).msg).recv)(raw, start, len, desc, anyone, context.0),
            }
        })
        .map(drop)
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send), and the memory of a pull is writable.
    pub unsafe fn transfer(
        &self,
        direction: Direction,
        local: Local<'_>,
        remote: Remote,
        context: Context,
    ) -> Result<(), Errno> {
        let (raw, (vector, mut descriptor)) = (self.raw(), local.parts());
        let message = fi_msg_rma {
            msg_iov: &vector,
            desc: &mut descriptor,
            iov_count: 1,
            addr: remote.peer.0,
            rma_iov: &fi_rma_iov { addr: remote.address, len: vector.iov_len, key: remote.key },
            rma_iov_count: 1,
            context: context.0,
            data: 0,
        };
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV` the vectors are copied.
        Errno::check(unsafe {
            let table = &*(*raw).rma;
            match direction {
                Direction::Pull => (table.readmsg)(raw, &message, FI_COMPLETION),
                Direction::Push => {
                    (table.writemsg)(raw, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                }
            }
        })
        .map(drop)
    }

    #[inline]
    fn raw(&self) -> *mut fid_ep {
        self.object.as_ptr()
    }
}

/// A passive endpoint.
pub(crate) struct Listener {
    object: Object,
    /// The sockets provider goes on reading it, so it is freed last.
    _info: Info,
}

impl Listener {
    /// Listens at the source address of `info`.
    pub fn open(domain: &Domain, info: Info, events: &EventQueue) -> Result<Self, Errno> {
        let fabric = domain.fabric.as_ptr::<fid_fabric>();
        // SAFETY: the fabric is open, `info` is one of its own, and the object is a listener.
        unsafe {
            let mut object = Object::open(&[&domain.fabric], |out| {
                ((*(*fabric).ops).passive_ep)(fabric, info.as_ptr(), out, ptr::null_mut())
            })?;
            object.bind(&events.queue.object, 0)?;
            let raw = object.as_ptr::<fid_pep>();
            Errno::check(((*(*raw).cm).listen)(raw))?;
            Ok(Self { object, _info: info })
        }
    }

    /// What events call this listener.
    pub fn id(&self) -> usize {
        self.object.as_ptr::<fid>().addr()
    }

    pub fn name(&self) -> Result<Vec<u8>, Errno> {
        // SAFETY: the table belongs to this open object.
        unsafe { name(&self.object, (*self.object.as_ptr::<fid_pep>()).cm) }
    }

    /// Turns down a request that came to this listener and was not accepted.
    pub fn reject(&self, request: Info) {
        let raw = self.object.as_ptr::<fid_pep>();
        // SAFETY: the handle is valid until it is accepted or rejected. A failure leaves the peer
        // to its own deadline.
        unsafe { ((*(*raw).cm).reject)(raw, request.general().handle, [].as_ptr(), 0) };
    }
}

/// # Safety
///
/// `table` is that of `object`.
unsafe fn name(object: &Object, table: *const fi_ops_cm) -> Result<Vec<u8>, Errno> {
    let (mut name, mut len) = (vec![0; MAX_NAME], MAX_NAME);
    // SAFETY: the caller's promise, and the call is told how much room there is.
    Errno::check(unsafe { ((*table).getname)(object.as_ptr(), name.as_mut_ptr(), &mut len) })?;
    name.truncate(len);
    Ok(name)
}
