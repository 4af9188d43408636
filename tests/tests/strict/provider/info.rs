//! `fi_getinfo`, and the copying and freeing of its answers.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

use super::abi::*;
use super::connections::socket_address;
use super::profile::{self, Fabric, PROFILES, Profile};
use super::require;

/// Whether verbs caches registrations. As in libfabric, the first query settles it.
pub static HAS_CACHE: LazyLock<bool> =
    LazyLock::new(|| std::env::var("FI_MR_CACHE_MAX_COUNT").as_deref() != Ok("0"));

/// A copy from `malloc` of `len` bytes, or null for null.
///
/// # Safety
///
/// That many are readable.
pub unsafe fn copy<T>(from: *const T, len: usize) -> *mut T {
    if from.is_null() {
        return ptr::null_mut();
    }
    // SAFETY: the caller's promise, and the allocation is as long.
    unsafe { libc::memcpy(libc::malloc(len), from.cast(), len).cast() }
}

/// # Safety
///
/// `from` is null or valid, and zeros are a valid `T`.
unsafe fn copy_or_zeros<T>(from: *const T) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe {
        if from.is_null() {
            libc::calloc(1, size_of::<T>()).cast()
        } else {
            copy(from, size_of::<T>())
        }
    }
}

pub unsafe extern "C" fn duplicate(from: *const fi_info) -> *mut fi_info {
    // SAFETY: `from` is null or an entry, whose pointers are each null or as long as it says.
    unsafe {
        let info = &mut *copy_or_zeros(from);
        info.next = ptr::null_mut();
        info.src_addr = copy(info.src_addr, info.src_addrlen);
        info.dest_addr = copy(info.dest_addr, info.dest_addrlen);
        info.tx_attr = copy_or_zeros(info.tx_attr);
        info.rx_attr = copy_or_zeros(info.rx_attr);
        info.ep_attr = copy_or_zeros(info.ep_attr);
        info.domain_attr = copy_or_zeros(info.domain_attr);
        info.fabric_attr = copy_or_zeros(info.fabric_attr);
        let domain = &mut *info.domain_attr;
        domain.auth_key = copy(domain.auth_key, domain.auth_key_size);
        for name in [&mut domain.name, &mut (*info.fabric_attr).prov_name] {
            *name = if name.is_null() { *name } else { libc::strdup(*name) };
        }
        info
    }
}

pub unsafe extern "C" fn free(raw: *mut fi_info) {
    // SAFETY: it came from `duplicate`, and all that it points to from `malloc`.
    unsafe {
        let info = raw.read();
        require(info.next.is_null(), "Petasos frees entries one by one");
        let (domain, fabric) = (info.domain_attr.read(), info.fabric_attr.read());
        let parts: [*mut c_void; _] = [
            domain.auth_key,
            domain.name.cast(),
            fabric.prov_name.cast(),
            info.src_addr,
            info.dest_addr,
            info.tx_attr.cast(),
            info.rx_attr.cast(),
            info.ep_attr.cast(),
            info.domain_attr.cast(),
            info.fabric_attr.cast(),
            raw.cast(),
        ];
        parts.into_iter().for_each(|part| libc::free(part));
    }
}

/// The service and the network in an entry's key, if it has a key.
///
/// # Safety
///
/// The key is as long as `domain` says.
pub unsafe fn auth_key(domain: &fi_domain_attr) -> Option<(u32, u16)> {
    if domain.auth_key.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    match *unsafe { slice::from_raw_parts(domain.auth_key.cast(), domain.auth_key_size) } {
        [a, b, c, d, e, f, _, _] => {
            Some((u32::from_ne_bytes([a, b, c, d]), u16::from_ne_bytes([e, f])))
        }
        _ => Some((0, 0)),
    }
}

/// # Safety
///
/// `hints` is a whole entry.
unsafe fn fits(hints: &fi_info, profile: &Profile, card: &CStr) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let domain = &*hints.domain_attr;
        let allows = |wish: *mut c_char, name| wish.is_null() || CStr::from_ptr(wish) == name;
        allows((*hints.fabric_attr).prov_name, profile.name)
            && allows(domain.name, card)
            && (*hints.ep_attr).r#type == profile.endpoint
            && hints.caps & !profile.capabilities == 0
            && profile.mode & !hints.mode == 0
            && profile.mr_mode & !domain.mr_mode == 0
            && (profile.fabric == Fabric::Verbs || domain.data_progress == FI_PROGRESS_MANUAL)
            && auth_key(domain).is_none_or(|(service, _)| {
                profile.fabric == Fabric::Cxi && service == profile::service_of(card)
            })
    }
}

/// # Safety
///
/// `hints` is a whole entry.
unsafe fn offer(hints: &fi_info, profile: &Profile, card: &CStr, version: u32) -> *mut fi_info {
    // SAFETY: the caller's promise, and the copy is ours.
    unsafe {
        let info = &mut *duplicate(hints);
        let (domain, fabric) = (&mut *info.domain_attr, &mut *info.fabric_attr);
        (info.mode, info.addr_format) = (profile.mode, profile.address_format);
        ((*info.tx_attr).size, (*info.tx_attr).inject_size) = (profile.sends, profile.inject);
        (*info.rx_attr).size = profile.receives;
        (*info.ep_attr).protocol = profile.protocol;
        (*info.ep_attr).max_msg_size = profile.max_message;
        domain.mr_mode &= profile.mr_mode | profile.optional_mr_mode;
        domain.mr_key_size = profile.key_size;
        domain.max_ep_srx_ctx = usize::from(profile.fabric == Fabric::Verbs);
        for (field, name) in [(&mut domain.name, card), (&mut fabric.prov_name, profile.name)] {
            libc::free(std::mem::replace(field, libc::strdup(name.as_ptr())).cast());
        }
        (fabric.api_version, fabric.prov_version) = (version, 206 << 16);
        info
    }
}

pub unsafe extern "C" fn get(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    found: *mut *mut fi_info,
) -> c_int {
    LazyLock::force(&HAS_CACHE);
    require(version <= profile::VERSION, "the interface must be no newer than the library");
    // SAFETY: the arguments are as `fi_getinfo` takes them, and the offers are ours.
    unsafe {
        if !node.is_null() && CStr::from_ptr(node) != c"127.0.0.1" {
            return -libc::ENODATA;
        }
        let port = if service.is_null() { 0 } else { libc::atoi(service) as u16 };
        let (source, destination) = match flags & FI_SOURCE {
            0 => (0, (!node.is_null()).then_some(port)),
            _ => (port, None),
        };
        let cards = PROFILES.iter().flat_map(|it| it.domains.iter().map(move |card| (it, *card)));
        *found = ptr::null_mut();
        for (profile, card) in cards.rev().filter(|(profile, card)| fits(&*hints, profile, card)) {
            let info = &mut *offer(&*hints, profile, card, version);
            if profile.fabric == Fabric::Verbs {
                (info.src_addr, info.src_addrlen) = socket_address(source);
                if let Some(port) = destination {
                    (info.dest_addr, info.dest_addrlen) = socket_address(port);
                }
            }
            info.next = *found;
            *found = info;
        }
        if (*found).is_null() { -libc::ENODATA } else { 0 }
    }
}

/// The entry that tells a listener of a request from `client`.
pub fn request(profile: &Profile, version: u32, client: *mut fid) -> *mut fi_info {
    // SAFETY: both entries are ours.
    unsafe {
        let blank = duplicate(ptr::null());
        let info = &mut *offer(&*blank, profile, profile.domains[0], version);
        free(blank);
        (info.handle, (*info.ep_attr).r#type) = (client, profile.endpoint);
        (info.dest_addr, info.dest_addrlen) = socket_address(1);
        info
    }
}
