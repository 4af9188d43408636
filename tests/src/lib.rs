//! The conformance suite, and what the tests with real processes share.

pub mod conformance;
pub mod data;
pub mod device;
mod manual;
#[cfg(doctest)]
mod misuse;
pub mod process;
pub mod rig;
