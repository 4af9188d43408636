//! Names for libfabric's shm provider, chosen to stay clear of the ways in which it crashes.
//!
//! It follows a stale mapping when a name is used twice, when a name has no endpoint, and when a
//! peer in the same process has closed. So each endpoint gets a name that is never used again, the
//! name in an address is a symbolic link to that, and a process closes its endpoints together.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::{fs, io};

use petasos_na::{Error, ErrorKind, Result, provider};

use super::ofi::{Endpoint, Errno, Library, Version};
use super::{explain, random};

const FOLDER: &str = "/dev/shm";
const FILE_PREFIX: &str = "petasos-ofi-";
const LINK_PREFIX: &str = "petasos-ofi.";
/// With this prefix the provider takes a name as it is.
const NAME_PREFIX: &str = "fi_ns://";

/// The endpoints that are no longer used. Nothing drives them, so they touch no memory of ours.
type Parked = Mutex<Vec<Endpoint>>;

/// One endpoint's files.
pub(super) struct Names {
    file: String,
    links: Vec<PathBuf>,
    parked: Arc<Parked>,
    keeps_file: bool,
}

impl Names {
    pub fn new() -> Self {
        static PARKED: Mutex<Weak<Parked>> = Mutex::new(Weak::new());
        let mut shared = PARKED.lock().unwrap_or_else(PoisonError::into_inner);
        let parked = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&parked);
        let file = format!("{FILE_PREFIX}{:08x}-{:016x}", std::process::id(), random());
        Self { file, links: Vec::new(), parked, keeps_file: false }
    }

    /// The name to open the endpoint with.
    pub fn own(&self) -> Vec<u8> {
        name_of(&self.file)
    }

    /// Makes `location` lead to this endpoint.
    pub fn publish(&mut self, location: &str) -> Result<String> {
        let link = link_for(location)?;
        if look_up(location).is_ok() {
            let text = format!("ofi+shm://{location} is in use; pick another name");
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        if let Ok(stale) = fs::read_link(&link) {
            let file = stale.to_str().filter(|file| owner(file).is_some());
            file.into_iter().for_each(|file| drop(fs::remove_file(Path::new(FOLDER).join(file))));
            let _ = fs::remove_file(&link);
        }
        std::os::unix::fs::symlink(&self.file, &link)?;
        self.links.push(link);
        Ok(location.to_owned())
    }

    /// Keeps `endpoint` open until every other one in this process is done with.
    pub fn park(&self, endpoint: Endpoint) {
        self.parked.lock().unwrap_or_else(PoisonError::into_inner).push(endpoint);
    }

    /// Leaves `endpoint` open, and its file in place, for good: a server may have yet to read its
    /// request, and would crash on finding no file.
    pub fn abandon(&mut self, endpoint: Endpoint) {
        self.keeps_file = true;
        std::mem::forget(endpoint);
    }
}

impl Drop for Names {
    fn drop(&mut self) {
        let file = (!self.keeps_file).then(|| Path::new(FOLDER).join(&self.file));
        for path in self.links.iter().chain(&file) {
            let _ = fs::remove_file(path);
        }
    }
}

/// Whether a sender takes a lock in its peer's memory, which stays taken if it is killed there.
fn can_hang() -> bool {
    Library::get().is_ok_and(|library| library.version < Version(2, 0))
}

/// The `shm://` name at which both sides of `endpoint` meet first, if its provider can hang.
pub(crate) fn bypass(endpoint: &provider::Endpoint) -> Option<String> {
    if endpoint.scheme() != "ofi+shm" || !can_hang() {
        return None;
    }
    // Containers that share a network may each have a folder, and so names, of their own.
    let key = format!("{} {}", rustix::fs::stat(FOLDER).ok()?.st_dev, endpoint.location());
    Some(format!("ofi.{:.32}", blake3::hash(key.as_bytes()).to_hex()))
}

/// Says, once, that a peer which has no [`bypass`] can hang this engine.
pub(super) fn warn_of_hang() {
    static WARNED: Once = Once::new();
    if can_hang() {
        let cure = "use shm://, or upgrade to libfabric 2";
        WARNED.call_once(|| {
            petasos_na::log!(
                warn,
                "an ofi+shm:// peer that is killed or stopped can hang this engine; {cure}"
            )
        });
    }
}

fn name_of(file: &str) -> Vec<u8> {
    format!("{NAME_PREFIX}{file}\0").into_bytes()
}

fn link_for(location: &str) -> Result<PathBuf> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=128).contains(&location.len()) && location.bytes().all(is_allowed) {
        return Ok(Path::new(FOLDER).join(format!("{LINK_PREFIX}{location}")));
    }
    let text = "the name in ofi+shm://NAME must be 1 to 128 letters, digits, '.', '_' or '-'";
    Err(Error::new(ErrorKind::InvalidInput, text))
}

/// The process that made `file`, if that is one of our endpoints' names.
fn owner(file: &str) -> Option<rustix::process::Pid> {
    let (process, rest) = file.strip_prefix(FILE_PREFIX)?.split_once('-')?;
    u64::from_str_radix(rest, 16).ok()?;
    rustix::process::Pid::from_raw(i32::from_str_radix(process, 16).ok().filter(|&id| id > 0)?)
}

/// The file of the endpoint called `name`, if that is open in a process that we may signal.
pub(super) fn locate(name: &[u8]) -> Option<String> {
    let file = str::from_utf8(name).ok()?.strip_prefix(NAME_PREFIX)?.strip_suffix('\0')?;
    rustix::process::test_kill_process(owner(file)?).ok()?;
    Path::new(FOLDER).join(file).is_file().then(|| file.to_owned())
}

/// The name of the endpoint that listens at `location`.
pub(super) fn look_up(location: &str) -> Result<Vec<u8>> {
    let refused = || explain::unreachable(Errno(libc::ECONNREFUSED));
    let name = match fs::read_link(link_for(location)?) {
        Ok(file) => name_of(&file.to_string_lossy()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(refused()),
        Err(error) => return Err(error.into()),
    };
    locate(&name).map(|_| name).ok_or_else(refused)
}
