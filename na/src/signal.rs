//! Getting an error from the system calls that would otherwise end the process with a signal.

use std::{mem, ptr};

use libc::{SIGPIPE, SIGXFSZ};

/// Runs `work`, and discards the SIGPIPE or SIGXFSZ that it raises by writing to a closed pipe or
/// past `ulimit -f`. The write then fails instead. Only this thread's mask changes, and only so long.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let _blocked = Blocked::new();
    work()
}

struct Blocked {
    mask: libc::sigset_t,
    /// Those of the two that were not pending before.
    ours: libc::sigset_t,
}

impl Blocked {
    fn new() -> Self {
        // SAFETY: zeros are an empty set, and each call touches only the sets that it is given.
        unsafe {
            let [mut mask, mut ours, mut pending] = [mem::zeroed(); 3];
            [SIGPIPE, SIGXFSZ]
                .into_iter()
                .for_each(|signal| _ = libc::sigaddset(&mut ours, signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, &ours, &mut mask);
            for signal in [SIGPIPE, SIGXFSZ] {
                if libc::sigismember(&mask, signal) == 1
                    && libc::sigpending(&mut pending) == 0
                    && libc::sigismember(&pending, signal) == 1
                {
                    libc::sigdelset(&mut ours, signal);
                }
            }
            Self { mask, ours }
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the calls only read the sets and the time, of which zeros are none.
        unsafe {
            while libc::sigtimedwait(&self.ours, ptr::null_mut(), &mem::zeroed()) > 0 {}
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut());
        }
    }
}
