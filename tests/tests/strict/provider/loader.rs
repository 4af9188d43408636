//! Taking libfabric's place: this program's own `dlopen` and `dlvsym` come before the C library's.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{info, objects, profile, require};

static HANDLE: u8 = 0;

fn handle() -> *mut c_void {
    (&raw const HANDLE).cast_mut().cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(file: *const c_char, _flags: c_int) -> *mut c_void {
    // SAFETY: a name that is not null is a C string.
    let is_ours = !file.is_null() && unsafe { CStr::from_ptr(file) } == c"libfabric.so.1";
    require(is_ours, "these tests load no other library");
    handle()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlvsym(
    library: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *const c_void {
    require(library == handle(), "these tests load no other library");
    // SAFETY: both are C strings.
    match unsafe { [name, version].map(|text| CStr::from_ptr(text).to_bytes()) } {
        [b"fi_version", b"FABRIC_1.0"] => fi_version as _,
        [b"fi_strerror", b"FABRIC_1.0"] => fi_strerror as _,
        [b"fi_fabric", b"FABRIC_1.1"] => objects::open_fabric as _,
        [b"fi_getinfo", b"FABRIC_1.3"] => info::get as _,
        [b"fi_dupinfo", b"FABRIC_1.3"] => info::duplicate as _,
        [b"fi_freeinfo", b"FABRIC_1.3"] => info::free as _,
        _ => std::ptr::null(),
    }
}

extern "C" fn fi_version() -> u32 {
    profile::VERSION
}

extern "C" fn fi_strerror(errno: c_int) -> *const c_char {
    // SAFETY: it takes any number.
    unsafe { libc::strerror(errno) }
}
