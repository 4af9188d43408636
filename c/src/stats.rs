//! An engine's statistics. They go by name, so that a later release can add some.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use petasos::Error;

use crate::boundary::{copy_text, enter, invalid, need, room, text, yield_to};
use crate::engine::Engine;
use crate::status::Status;

/// One of the engine's counters, such as "calls_started" or "quarantined_bytes". The error for an
/// unknown name lists them all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_counter(
    engine: Option<&Engine>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    yield_to(value, 0, || {
        // SAFETY: the header's rule for text.
        let (engine, name) = (need(engine, "engine")?, unsafe { text(name, "name") }?);
        let all = serde_json::to_value(engine.handle.stats().counters).map_err(Error::other)?;
        all[name].as_u64().ok_or_else(|| {
            let names: Vec<_> = all.as_object().into_iter().flat_map(|it| it.keys()).collect();
            invalid(format_args!("there is no counter {name:?}; there are {names:?}"))
        })
    })
}

/// Copies the counters, and each handler's calls, errors and times, to `buffer` as JSON.
///
/// If `size` bytes are too few, it fails with PETASOS_TOO_LARGE. Either way `needed`, which may be
/// NULL, gets the size of the text with its zero; that grows as the numbers do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_engine_stats(
    engine: Option<&Engine>,
    buffer: *mut c_char,
    size: usize,
    needed: Option<&mut MaybeUninit<usize>>,
) -> Status {
    enter(|| {
        let status = need(engine, "engine")?.handle.status();
        let stats = serde_json::json!({ "counters": status.counters, "rpcs": status.rpcs });
        // SAFETY: the program says how large its buffer is.
        Ok(copy_text(&stats.to_string(), unsafe { room(buffer.cast(), size) }?, needed)?)
    })
}
