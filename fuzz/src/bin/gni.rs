//! The tagged frames of `gni+tcp`, sent to a side that has lent memory and has GETs in flight.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos_providers::fuzz_gni(input));
