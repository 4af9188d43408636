//! Keeping the handlers of fatal signals as the program set them.
//!
//! The PSM libraries that libfabric links take them over as they load, and its shm provider does
//! with its first endpoint. Theirs would end the process where the program would not.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};

/// Runs `work`, and then removes the handlers that other libraries installed meanwhile.
pub(super) fn keeping_signals<T>(work: impl FnOnce() -> T) -> T {
    let saved = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|it| (it, action(it)));
    let result = work();
    let program = library_of(action as *const c_void);
    for (signal, before) in saved {
        let handler = action(signal).sa_sigaction;
        // Another of the program's threads may have set one up just now.
        let library = library_of(ptr::without_provenance(handler));
        if handler != before.sa_sigaction && library.is_some() && library != program {
            // SAFETY: this action was installed a moment ago.
            unsafe { libc::sigaction(signal, &before, ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// Where the executable or library that holds `code` begins.
fn library_of(code: *const c_void) -> Option<usize> {
    // SAFETY: zeros are a valid `Dl_info`, and the call takes any address.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(code, &mut found) != 0).then(|| found.dli_fbase.addr())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::tests::alone;

    extern "C" fn ignore(_: c_int) {}

    #[test]
    fn handler_that_the_program_installs_meanwhile_stays_and_a_librarys_goes() {
        if alone(&[]) {
            let (ours, theirs) = (ignore as *const () as usize, libc::_exit as *const () as usize);
            // SAFETY: both functions may be called in a signal handler.
            keeping_signals(|| unsafe {
                [libc::signal(SIGINT, ours), libc::signal(SIGTERM, theirs)]
            });
            assert_eq!([SIGINT, SIGTERM].map(|it| action(it).sa_sigaction), [ours, libc::SIG_DFL]);
        }
    }
}
