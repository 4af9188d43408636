//! What the benchmarks share with each other and with tests.

pub mod namespaces;
