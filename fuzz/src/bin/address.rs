//! Addresses as a peer supplies them, in a handshake or a handle.
#![no_main]

use petasos::{Addr, Config};
use petasos_fuzz::assert_printable;
use petasos_na::provider::{Role, Transports, endpoints};
use petasos_providers::Table;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let addr = match text.parse::<Addr>() {
        Ok(addr) => addr,
        Err(error) => return assert_printable(error),
    };
    assert_printable(&addr);
    assert_eq!(addr.to_string().parse().as_ref(), Ok(&addr));
    let Config { transports, spin, limits, .. } = Config::default();
    let table = Table::new(transports, spin, limits.bulk_window);
    for endpoint in endpoints(&addr) {
        // In this role nothing is looked up or sent. But libfabric might ask the network.
        if endpoint.scheme().starts_with("ofi") || endpoint.scheme().starts_with("verbs") {
            continue;
        }
        match table.resolve(endpoint, Role::Follow) {
            Ok(routes) => {
                let again = table.resolve(&routes[0].endpoint, Role::Follow);
                assert_eq!(again, Ok(routes));
            }
            Err(error) => assert_printable(error),
        }
    }
});
