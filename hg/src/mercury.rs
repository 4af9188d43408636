//! Calling and serving programs that use Mercury, Margo or Thallium, unchanged.
//!
//! An address that begins with `mercury+` speaks their protocol. The engine's handlers, handles and
//! pools are the same as at any other.
//!
//! ```no_run
//! use petasos::{Engine, Rpc, mercury};
//!
//! // MARGO_REGISTER_PROVIDER(mid, "sum", sum_in_t, int32_t, handler, 7, pool)
//! const SUM: Rpc<(i32, i32), i32> = Rpc::new("sum").service(7);
//!
//! let server = Engine::builder().listen("tcp://").listen("mercury+ofi+tcp://").build()?;
//! server.register(SUM, async |_, (x, y)| Ok(x.wrapping_add(y)))?;
//! let text = mercury::to_text(server.addr())?; // for margo_addr_lookup
//!
//! let client = Engine::new()?;
//! assert_eq!(client.peer(mercury::from_text(&text)?)?.call(SUM, &(40, 2)).wait()?, 42);
//! # Ok::<(), petasos::Error>(())
//! ```

use petasos_na::provider::{MERCURY, endpoints, is_mercury};
use petasos_na::{Addr, Error, ErrorKind, Result};
pub use petasos_providers::MercuryConfig;

pub use crate::codec::{Bound, RawBytes};
pub use crate::dialect::Dialect;

/// The address for Mercury's own spelling of an address or a protocol, such as `ofi+tcp`, `verbs` or
/// `ofi+tcp;ofi_rxm://10.0.0.7:4100`.
pub fn from_text(text: &str) -> Result<Addr> {
    // Margo's address files and logs often keep the string's last byte.
    let given: Addr = text.trim().trim_end_matches('\0').parse()?;
    let [endpoint] = endpoints(&given) else {
        let text =
            format!("\"{given}\" is not one address of Mercury's, such as ofi+tcp://HOST:PORT");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    };
    match endpoint.scheme() {
        _ if is_mercury(endpoint) => Ok(given),
        scheme if scheme.contains('+') => format!("{MERCURY}{endpoint}").parse(),
        _ => format!("{MERCURY}ofi+{endpoint}").parse(),
    }
}

/// What Mercury looks up to reach `addr`, which must have a `mercury+` address among its own.
pub fn to_text(addr: &Addr) -> Result<String> {
    let found = endpoints(addr).iter().find(|endpoint| is_mercury(endpoint)).ok_or_else(|| {
        let text = format!("\"{addr}\" has no address for Mercury; listen on {MERCURY}ofi+tcp://");
        Error::new(ErrorKind::InvalidInput, text)
    })?;
    Ok(found.to_string().split_off(MERCURY.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_mercurys_spellings_gives_an_address() {
        for (text, expected) in [
            ("ofi+tcp", "mercury+ofi+tcp://"),
            ("verbs", "mercury+ofi+verbs://"),
            ("tcp://eth0:7", "mercury+ofi+tcp://eth0:7"),
            (
                "\u{feff}ofi+tcp;ofi_rxm://10.0.0.7:4100\0\r\n",
                "mercury+ofi+tcp;ofi_rxm://10.0.0.7:4100",
            ),
            ("mercury+ofi+tcp://a:1", "mercury+ofi+tcp://a:1"),
        ] {
            assert_eq!(from_text(text).unwrap().to_string(), expected);
        }
        assert!(["", "tcp://a:1,tcp://b:1"].iter().all(|text| from_text(text).is_err()));
    }

    #[test]
    fn text_is_that_of_the_one_address_that_mercury_can_use() {
        let addr = "shm://a,mercury+ofi+tcp;ofi_rxm://10.0.0.7:1".parse().unwrap();
        assert_eq!(to_text(&addr).unwrap(), "ofi+tcp;ofi_rxm://10.0.0.7:1");
        assert!(to_text(&"ofi+tcp://10.0.0.7:1".parse().unwrap()).is_err());
    }
}
