//! What all of libfabric's objects share, and the domain with its registered memory.

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use petasos_na::provider::Span;

use super::abi::*;
use super::{Endpoint, Errno, Info};

const FI_THREAD_SAFE: c_int = 1;

/// What an operation is posted with, and what its completion hands back: not to be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context(pub *mut c_void);

/// An open object. Its type is known to whoever holds it.
pub(super) struct Object {
    raw: NonNull<fid>,
    /// What must close after it.
    parents: Vec<Arc<Object>>,
}

// SAFETY: objects are tied to no thread, and all that share a domain have one owner. The one
// exception is a region that is being opened through `Domain::share`, where the provider locks.
unsafe impl Send for Object {}
// SAFETY: as above. The `Arc`s only order the closing.
unsafe impl Sync for Object {}

impl Object {
    /// Takes the object that `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// If `open` succeeds it has stored an open object, which needs none but `parents`.
    pub unsafe fn open<T>(
        parents: &[&Arc<Object>],
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, Errno> {
        let mut raw = ptr::null_mut();
        Errno::check(open(&mut raw))?;
        let raw = NonNull::new(raw).ok_or(Errno::OTHER)?.cast();
        Ok(Self { raw, parents: parents.iter().copied().cloned().collect() })
    }

    #[inline]
    pub fn as_ptr<T>(&self) -> *mut T {
        self.raw.as_ptr().cast()
    }

    pub fn bind(&mut self, other: &Arc<Object>, flags: u64) -> Result<(), Errno> {
        self.parents.push(other.clone());
        // SAFETY: both are open, and `other` now stays so for as long as `self`.
        Errno::check(unsafe { (self.operations().bind)(self.as_ptr(), other.as_ptr(), flags) })
            .map(drop)
    }

    pub fn enable(&self) -> Result<(), Errno> {
        // SAFETY: the command takes no argument.
        unsafe { self.control(FI_ENABLE, ptr::null_mut()) }
    }

    /// # Safety
    ///
    /// `argument` is what `command` takes.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        Errno::check(unsafe { (self.operations().control)(self.as_ptr(), command, argument) })
            .map(drop)
    }

    /// # Safety
    ///
    /// Its children have closed, and it is not used again.
    unsafe fn close(&self) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        Errno::check(unsafe { (self.operations().close)(self.as_ptr()) }).map(drop)
    }

    fn operations(&self) -> &fi_ops {
        // SAFETY: every open object begins with a `fid`, whose table is complete.
        unsafe { &*(*self.raw.as_ptr()).ops }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it is open, and its children, which hold it, have closed.
        if let Err(errno) = unsafe { self.close() } {
            petasos_na::log!(warn, %errno, "libfabric could not close an object");
        }
    }
}

/// A device, or whatever a provider has in its place.
pub(crate) struct Domain {
    pub(super) fabric: Arc<Object>,
    pub(super) object: Arc<Object>,
    is_thread_safe: bool,
}

impl Domain {
    pub fn open(info: &Info) -> Result<Self, Errno> {
        // These pin pages as they register, which takes long, and all of them can lock for themselves.
        let is_thread_safe = matches!(&*info.provider_name(), "verbs" | "cxi" | "efa")
            && info.general().caps & FI_RMA != 0;
        if is_thread_safe {
            // SAFETY: the attributes are this entry's own, and nothing borrows them now.
            unsafe { (*(*info.as_ptr()).domain_attr).threading = FI_THREAD_SAFE };
        }
        let (attributes, none) = (info.general().fabric_attr, ptr::null_mut());
        // SAFETY: both calls get what `fi_getinfo` returned, and an open parent.
        unsafe {
            let fabric = Object::open(&[], |out| (info.library.fabric)(attributes, out, none))?;
            let fabric = Arc::new(fabric);
            let raw = fabric.as_ptr::<fid_fabric>();
            let open = |out| ((*(*raw).ops).domain)(raw, info.as_ptr(), out, none);
            Ok(Self { object: Arc::new(Object::open(&[&fabric], open)?), fabric, is_thread_safe })
        }
    }

    /// The same domain, for another thread to register with, if the provider allows that.
    pub fn share(&self) -> Option<Self> {
        self.is_thread_safe.then(|| Self {
            fabric: self.fabric.clone(),
            object: self.object.clone(),
            ..*self
        })
    }

    /// Turns one of the provider's own options on or off.
    ///
    /// # Safety
    ///
    /// To this provider, `command` takes a `bool`.
    pub unsafe fn switch(&self, command: c_int, mut on: bool) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { self.object.control(command, (&raw mut on).cast()) }
    }

    /// Opens a child with the call that `pick` takes from the domain's table.
    ///
    /// # Safety
    ///
    /// `attributes` are valid for that call.
    pub(super) unsafe fn child<A, T>(
        &self,
        pick: impl FnOnce(&fi_ops_domain) -> Open<fid_domain, A, T>,
        attributes: *mut A,
    ) -> Result<Object, Errno> {
        let raw = self.object.as_ptr::<fid_domain>();
        // SAFETY: the domain is open, and the caller vouches for the rest.
        unsafe {
            let open = pick(&*(*raw).ops);
            Object::open(&[&self.object], |out| open(raw, attributes, out, ptr::null_mut()))
        }
    }

    /// Registers `span`. `key` counts where the provider picks none, and `endpoint` is given where
    /// it needs `FI_MR_ENDPOINT`.
    ///
    /// # Safety
    ///
    /// `span` stays valid for `access` until the region is dropped.
    pub unsafe fn register(
        &self,
        span: Span,
        access: u64,
        key: u64,
        endpoint: Option<&Endpoint>,
    ) -> Result<Region, Errno> {
        let raw = self.object.as_ptr::<fid_domain>();
        let (start, len) = (span.as_ptr().cast(), span.len());
        // SAFETY: the domain is open, and the caller vouches for the memory.
        let object = unsafe {
            let register = (*(*raw).mr).reg;
            Object::open(&[&self.object], |out| {
                register(raw.cast(), start, len, access, 0, key, 0, out, ptr::null_mut())
            })?
        };
        Region(object).bound_to(endpoint)
    }
}

/// Registered memory.
pub(crate) struct Region(Object);

impl Region {
    /// Binds it to `endpoint`, which is given where the provider needs `FI_MR_ENDPOINT`.
    pub fn bound_to(mut self, endpoint: Option<&Endpoint>) -> Result<Self, Errno> {
        if let Some(endpoint) = endpoint {
            self.0.bind(&endpoint.object, 0)?;
            self.0.enable()?;
        }
        Ok(self)
    }

    /// Closes it, as dropping does. After an error its key may still work.
    pub fn close(self) -> Result<(), Errno> {
        let mut object = ManuallyDrop::new(self.0);
        let _parents = mem::take(&mut object.parents);
        // SAFETY: a region has no children, and this one is not dropped.
        unsafe { object.close() }
    }

    pub fn key(&self) -> Option<u64> {
        // SAFETY: the object is an open region.
        Some(unsafe { (*self.0.as_ptr::<fid_mr>()).key }).filter(|&key| key != FI_KEY_NOTAVAIL)
    }

    #[inline]
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the object is an open region.
        unsafe { (*self.0.as_ptr::<fid_mr>()).mem_desc }
    }
}
