//! A stream of frames, as on tcp and the fabrics, cut at any points.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos_providers::fuzz_stream(input));
