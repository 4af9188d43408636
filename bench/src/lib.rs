//! What the benchmarks share with each other and with tests.

pub mod cpu;
pub mod namespaces;
pub mod process;
pub mod service;
pub mod summary;

/// A benchmark only ever prints its errors.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
