//! Numbers that a peer cannot guess.

use std::hash::{BuildHasher, RandomState};

/// The standard library's keys come from the kernel. A forked child inherits them, so the process
/// id goes in too.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
