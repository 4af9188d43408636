//! The entry point for a fuzzer.

use petasos_na::provider::{ConnId, Provider};

use super::frames::take;
use super::testbed::{Flight, LATENCY, Testbed};

/// Feeds `input` as packets to two hosts that are connected and busy. Panics if either breaks its
/// contract with the engine, or never comes to rest.
///
/// The input is a series of steps: a command byte, a length byte, and that many bytes. Most
/// commands lay the bytes over a real packet, since a fuzzer could not guess an incarnation.
pub fn fuzz_datagrams(mut input: &[u8]) {
    let mut testbed = Testbed::new(&[200, 300], u32::MAX - 8);
    testbed.connect(0, 1);
    testbed.settle();
    while let [command, len] = *take(&mut input, 2) {
        let bytes = take(&mut input, len.into());
        let (host, argument) = (usize::from(command & 1), usize::from(command >> 4));
        match command >> 1 & 7 {
            0 => {
                let flight = Flight { from: 1 - host, to: host, bytes: bytes.to_vec() };
                testbed.network().launch(flight, LATENCY);
            }
            1 => {
                let body = bytes.repeat(argument);
                let _ = testbed.hosts[host].provider.send(ConnId(0), &[len], &body);
            }
            2 => drop(testbed.network().flights.pop_first()),
            3 if argument == 0 => drop(testbed.hosts[host].close(ConnId(0))),
            3 if argument == 1 => drop(testbed.connect(host, 1 - host)),
            _ => {
                let mut network = testbed.network();
                let mut flight =
                    network.log[network.log.len().saturating_sub(argument + 1)].clone();
                // Half of the commands spare the 20 bytes that find the connection.
                let spared = 20 * host;
                flight.bytes.resize(flight.bytes.len().max(spared + bytes.len()), 0);
                flight.bytes[spared..].iter_mut().zip(bytes).for_each(|(byte, mask)| *byte ^= mask);
                network.launch(flight, LATENCY / 2);
            }
        }
        testbed.step();
    }
    testbed.settle();
}
