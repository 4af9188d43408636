//! What the benchmarks share.

pub mod cpu;
pub mod process;
pub mod service;
pub mod summary;

/// A benchmark only ever prints its errors.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
