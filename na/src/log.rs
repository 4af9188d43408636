//! Events for the program's `tracing` subscriber, which must not run under an engine's lock.
//!
//! `log!` only queues an event on its thread. The engine emits the queue after each unlock.

use std::cell::{Cell, RefCell};

use crate::unwind::catch;

/// The most events that wait on one thread. Later ones are only counted.
const MAX_DEFERRED: usize = 1024;

thread_local! {
    /// How many events this thread has logged since it last emitted them.
    static LOGGED: Cell<usize> = const { Cell::new(0) };
    static QUEUE: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// `log!(warn, ...)` is `tracing::warn!(...)`, put off until [`emit_deferred`](crate::log::emit_deferred).
///
/// Fields are `x`, `%x`, `?x`, `k = v`, `k = %v` or `k = ?v`, and a message may follow them. They
/// are evaluated and copied at once, unless no subscriber wants that level.
#[macro_export]
#[cfg_attr(not(feature = "unstable-provider"), doc(hidden))]
macro_rules! log {
    (@level error) => { ::tracing::Level::ERROR };
    (@level warn) => { ::tracing::Level::WARN };
    (@level info) => { ::tracing::Level::INFO };
    (@level debug) => { ::tracing::Level::DEBUG };
    (@level trace) => { ::tracing::Level::TRACE };
    // Each step copies one field into a variable of its own, and adds that to the list.
    (@$level:ident [$($done:tt)*] $key:ident = %$value:expr $(, $($rest:tt)*)?) => {{
        let text = format!("{}", $value);
        $crate::log!(@$level [$($done)* $key = %text,] $($($rest)*)?)
    }};
    (@$level:ident $done:tt $key:ident = ?$value:expr $(, $($rest:tt)*)?) => {
        $crate::log!(@$level $done $key = %format_args!("{:?}", $value) $(, $($rest)*)?)
    };
    (@$level:ident [$($done:tt)*] $key:ident = $value:expr $(, $($rest:tt)*)?) => {{
        let value = $value.to_owned();
        $crate::log!(@$level [$($done)* $key = value,] $($($rest)*)?)
    }};
    (@$level:ident $done:tt $key:ident $(, $($rest:tt)*)?) => {
        $crate::log!(@$level $done $key = $key $(, $($rest)*)?)
    };
    (@$level:ident [$($done:tt)*] $text:literal $($arguments:tt)*) => {{
        let message = ::std::fmt::format(format_args!($text $($arguments)*));
        $crate::log!(@$level [$($done)* "{message}"])
    }};
    (@$level:ident $done:tt $sigil:tt $key:ident $(, $($rest:tt)*)?) => {
        $crate::log!(@$level $done $key = $sigil $key $(, $($rest)*)?)
    };
    (@$level:ident [$($done:tt)*]) => {
        $crate::log::defer(Box::new(move || ::tracing::$level!($($done)*)))
    };
    ($level:ident, $($event:tt)*) => {
        if $crate::log::is_wanted($crate::log!(@level $level)) {
            $crate::log!(@$level [] $($event)*)
        }
    };
}

/// Whether any subscriber may want events of `level`. It asks none of them.
#[doc(hidden)]
#[inline]
pub fn is_wanted(level: tracing::Level) -> bool {
    use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
    level <= STATIC_MAX_LEVEL && level <= LevelFilter::current()
}

#[doc(hidden)]
#[cold]
pub fn defer(event: Box<dyn FnOnce()>) {
    if LOGGED.replace(LOGGED.get().saturating_add(1)) < MAX_DEFERRED {
        // A thread that is ending has no queue.
        let _ = QUEUE.try_with(|queue| queue.borrow_mut().push(event));
    }
}

/// Whether this thread has events to emit.
#[inline]
pub fn has_deferred() -> bool {
    LOGGED.get() > 0
}

/// Hands this thread's events to the subscriber, in order. Call it with no lock held.
///
/// A subscriber's panic ends here: the usual one panics when its output is closed.
#[cold]
pub fn emit_deferred() {
    let lost = LOGGED.take().saturating_sub(MAX_DEFERRED);
    for event in QUEUE.try_with(RefCell::take).unwrap_or_default() {
        let _ = catch(event);
    }
    if lost > 0 {
        let _ = catch(|| tracing::warn!(lost, "too many events came at once"));
    }
}
