//! The contents of a shared-memory segment, changed at any moment.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos_providers::fuzz_ring(input));
