//! The headers, names and greetings of fabric messages, in any order.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos_providers::fuzz_fabric(input));
