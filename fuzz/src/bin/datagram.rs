//! Packets of the reliable-datagram protocol, between two hosts that are connected and busy.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| petasos_providers::fuzz_datagrams(input));
