//! Loading the system's libfabric, once, without letting it change the process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::{self, Display};
use std::sync::OnceLock;
use std::{io, mem};

use petasos_na::{Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, eventfd};

use super::abi::{FI_EOTHER, fi_fabric_attr, fi_info, fid_fabric};
use super::environment::Settings;
use super::signals::keeping_signals;
use super::{Kind, Query};

/// The newest interface that we ask for. Before it, efa emulates RDMA on its older devices. Later
/// ones add only what we do not use.
const INTERFACE: Version = Version(1, 18);

const SPARE_DESCRIPTORS: usize = 8;

static LOADED: OnceLock<Result<Library>> = OnceLock::new();

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub u16, pub u16);

impl Version {
    pub(super) fn unpack(packed: u32) -> Self {
        Self((packed >> 16) as u16, packed as u16)
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A positive error number from libfabric: the system's, or one of its own from 256 up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub c_int);

impl Errno {
    /// The call may work after some progress.
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const OTHER: Self = Self(FI_EOTHER);

    /// Splits a return value into a count or an error.
    #[inline]
    pub(super) fn check(returned: impl TryInto<i64>) -> Result<usize, Self> {
        let returned = returned.try_into().map_err(|_| Self::OTHER)?;
        usize::try_from(returned).map_err(|_| Self((returned as c_int).saturating_neg()))
    }
}

impl Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match LOADED.get() {
            // SAFETY: it takes any number, and returns a static string.
            Some(Ok(library)) => f.write_str(&unsafe { text((library.strerror)(self.0)) }),
            _ => write!(f, "error {}", self.0),
        }
    }
}

/// A copy of a C string, or nothing for a null pointer.
///
/// # Safety
///
/// `string` is null or ends with a zero byte.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// The few functions that libfabric exports. All others hang from its objects.
pub(crate) struct Library {
    pub version: Version,
    pub(super) settings: Settings,
    pub(super) getinfo: GetInfo,
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// The library, which stays loaded once it is.
    pub fn get() -> Result<&'static Self> {
        static STARTED: OnceLock<()> = OnceLock::new();
        if STARTED.get().is_none() {
            // It looks for its providers only once, and would pass over those that it cannot open.
            check_descriptors().map_err(|error| error.context("cannot load libfabric"))?;
        }
        let loaded = LOADED.get_or_init(|| keeping_signals(|| Self::load(c"libfabric.so.1")));
        let library = loaded.as_ref().map_err(Error::clone)?;
        // The core reads its settings at the first query, and verbs at the first one about it.
        let start = || drop(Query::new("verbs", Kind::Datagram).run(library));
        STARTED.get_or_init(|| keeping_signals(|| library.settings.during(start)));
        Ok(library)
    }

    fn load(file: &CStr) -> Result<Self> {
        let unusable = || {
            // SAFETY: the text belongs to this thread, and lasts until its next call to the loader.
            let reason = unsafe { text(libc::dlerror()) };
            let cure = "Install libfabric 1.11 or later (\"apt install libfabric1\" or \"dnf \
                install libfabric\"), or put its folder in LD_LIBRARY_PATH";
            Error::new(ErrorKind::Unsupported, format!("cannot load libfabric: {reason}. {cure}"))
        };
        // SAFETY: the name ends with a zero byte. The library is never unloaded.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return Err(unusable());
        }
        // SAFETY: a symbol's version fixes its signature and the layout of what it takes.
        unsafe {
            let version: unsafe extern "C" fn() -> u32 =
                symbol(handle, c"fi_version", c"FABRIC_1.0").ok_or_else(unusable)?;
            Ok(Self {
                version: Version::unpack(version()),
                settings: Settings::for_this_host(),
                getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3").ok_or_else(unusable)?,
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3").ok_or_else(unusable)?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3").ok_or_else(unusable)?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1").ok_or_else(unusable)?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0").ok_or_else(unusable)?,
            })
        }
    }

    /// The interface version to ask for, packed.
    pub(super) fn interface(&self) -> u32 {
        let Version(major, minor) = self.version.min(INTERFACE);
        u32::from(major) << 16 | u32::from(minor)
    }
}

/// An error if too few descriptors are left for libfabric to find out what this host has. It would
/// report that only as finding nothing.
pub(crate) fn check_descriptors() -> Result<()> {
    let open = |_| eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from);
    Ok((0..SPARE_DESCRIPTORS).map(open).collect::<io::Result<Vec<_>>>().map(drop)?)
}

/// # Safety
///
/// `handle` is an open library, and `F` is the type of that function.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Option<F> {
    // SAFETY: the caller's promise; a function pointer is as wide as any other.
    unsafe {
        let address = cfg_select! {
            target_env = "gnu" => libc::dlvsym(handle, name.as_ptr(), version.as_ptr()),
            // Other C libraries have no symbol versions. Later structures only add fields.
            _ => (version, libc::dlsym(handle, name.as_ptr())).1,
        };
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::tests::alone;
    use crate::testing::Side;

    #[test]
    fn missing_library_is_an_error_that_says_what_to_install() {
        let error = Library::load(c"libfabric-absent.so.1").err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("apt install libfabric1"), "{error}");
    }

    #[test]
    #[ignore = "needs libfabric"]
    fn loading_and_opening_leave_signal_handlers_and_the_environment_alone() {
        let caught = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            // The C library takes real-time signals for itself when a thread starts.
            u64::from_str_radix(mask.trim(), 16).unwrap() & 0x7fff_ffff
        };
        let before = (caught(), std::env::vars_os().collect::<Vec<_>>());
        if alone(&[]) {
            let _servers = ["ofi+shm://", "ofi+tcp://"].map(Side::server);
            assert_eq!((caught(), std::env::vars_os().collect()), before);
        }
    }
}
