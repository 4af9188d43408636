//! Events for the program's `tracing` subscriber.

/// `log!(warn, ...)` is `tracing::warn!(...)`, except that a subscriber's panic ends there. Most
/// events come in the middle of a round, and the usual subscriber panics when its output is closed.
#[cfg_attr(feature = "unstable-provider", macro_export)]
macro_rules! log {
    ($level:ident, $($event:tt)*) => {
        drop($crate::engine::catch(|| ::tracing::$level!($($event)*)))
    };
}
