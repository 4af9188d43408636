//! The settings that libfabric takes from the environment and from nowhere else.
//!
//! `setenv` may free the array that another thread's `getenv` is walking. So the array is never
//! changed: while libfabric reads its settings, `environ` points to a longer copy that is never
//! freed. A concurrent reader sees one whole array or the other. Afterwards none of our settings is
//! left, and what libfabric's libraries set meanwhile stays.

use std::ffi::{CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::fabric::{profile, rdma};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Our `NAME=value` entries. `getenv` takes the first match, so `forced` ones go before the user's
/// and `defaults` after.
pub(super) struct Settings {
    forced: Vec<usize>,
    defaults: Vec<usize>,
    /// The copy made last, which serves again unless the environment has changed.
    copy: Mutex<&'static [usize]>,
}

impl Settings {
    pub fn for_this_host() -> Self {
        // While verbs has a cache, peers can write every region, even one that bypasses it.
        let forced = rdma::must_stop_cache().then(|| "FI_MR_CACHE_MAX_COUNT=0".to_owned());
        let mut defaults = vec![
            // Its thread would listen on a fixed port of every interface, and we do not ask it.
            "FI_VERBS_DGRAM_USE_NAME_SERVER=0".to_owned(),
            // Past this limit a stopped sender could hold many of our receive buffers, not one.
            format!("FI_OFI_RXM_EAGER_LIMIT={}", profile::STREAM_MESSAGE),
        ];
        defaults.extend(rdma::routable_gid().map(|index| format!("FI_VERBS_GID_IDX={index}")));
        Self::new(forced, defaults)
    }

    fn new(
        forced: impl IntoIterator<Item = String>,
        defaults: impl IntoIterator<Item = String>,
    ) -> Self {
        let leak = |entry| CString::new(entry).ok().map(|text| text.into_raw().expose_provenance());
        Self {
            forced: forced.into_iter().filter_map(leak).collect(),
            defaults: defaults.into_iter().filter_map(leak).collect(),
            copy: Mutex::new(&[]),
        }
    }

    /// Runs `work` while no other thread has the settings in the environment.
    pub fn without<T>(&self, work: impl FnOnce() -> T) -> T {
        let _copy = self.copy.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        work()
    }

    /// Runs `work` with the settings in the environment.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut copy = self.copy.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        // SAFETY: `environ` is an aligned pointer that lives for ever. Whoever changes the
        // environment must already know that no other thread is reading it.
        let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
        let original = current.load(Ordering::Acquire);
        // SAFETY: it is the environment.
        let theirs = unsafe { entries(original) };
        let all = [&self.forced[..], &theirs, &self.defaults, &[0]].concat();
        if **copy != *all {
            *copy = all.leak();
        }
        let ours = copy.as_ptr().cast_mut().cast();
        current.store(ours, Ordering::Release);
        let result = work();
        // A library may have called `setenv`, which changes the array or makes a longer one.
        let latest = current.load(Ordering::Acquire);
        // SAFETY: it is the environment.
        let mut kept = unsafe { entries(latest) };
        kept.retain(|entry| !self.forced.contains(entry) && !self.defaults.contains(entry));
        let restored = if latest == ours && kept == theirs {
            original
        } else {
            kept.push(0);
            kept.leak().as_mut_ptr().cast()
        };
        current.store(restored, Ordering::Release);
        result
    }
}

/// The addresses of the entries of `array`.
///
/// # Safety
///
/// It is null, or ends with a null pointer.
unsafe fn entries(array: *mut *mut c_char) -> Vec<usize> {
    if array.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise, and the walk stops at that pointer.
    let all = (0..).map(|index| unsafe { *array.add(index) }.expose_provenance());
    all.take_while(|&entry| entry != 0).collect()
}

#[cfg(test)]
mod tests {
    use std::env::var;

    use super::*;
    use crate::fabric::tests::alone;

    #[test]
    fn settings_last_only_for_the_work_and_defaults_yield_to_the_user() {
        if !alone(&[("TAKEN", "user"), ("OVERRULED", "user")]) {
            return;
        }
        let entries =
            |list: &[&str]| list.iter().map(|entry| entry.to_string()).collect::<Vec<_>>();
        let settings = Settings::new(entries(&["OVERRULED=us"]), entries(&["TAKEN=us", "FREE=us"]));
        let read = || ["OVERRULED", "TAKEN", "FREE"].map(|name| var(name).unwrap_or_default());
        assert_eq!(settings.during(read), ["us", "user", "us"]);
        assert_eq!(read(), ["user", "user", ""]);
    }

    #[test]
    fn work_that_must_not_see_the_settings_waits_for_another_threads() {
        if !alone(&[]) {
            return;
        }
        let settings = Settings::new([], ["DEFAULT=us".to_owned()]);
        let (begun, pause) = (std::sync::Barrier::new(2), std::time::Duration::from_millis(50));
        std::thread::scope(|scope| {
            scope.spawn(|| settings.during(|| (begun.wait(), std::thread::sleep(pause))));
            begun.wait();
            assert!(settings.without(|| var("DEFAULT")).is_err());
        });
    }

    #[test]
    fn what_a_library_sets_meanwhile_stays_and_our_settings_do_not() {
        if !alone(&[("OLD", "user")]) {
            return;
        }
        let settings = Settings::new(["FORCED=us".to_owned()], ["DEFAULT=us".to_owned()]);
        for name in ["OLD", "NEW"] {
            // SAFETY: no other thread of this process reads the environment.
            settings.during(|| unsafe { std::env::set_var(name, "library") });
            let values = [name, "FORCED", "DEFAULT"].map(|name| var(name).unwrap_or_default());
            assert_eq!(values, ["library", "", ""]);
        }
    }
}
