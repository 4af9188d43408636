//! Mercury's requests and replies, with their headers, handles and arguments.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos::fuzz_mercury(input));
