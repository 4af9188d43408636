//! libfabric's error numbers, as errors that name their likely cause and its cure.

use std::fmt::{Display, Write as _};
use std::io;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind};
use rustix::process::{Resource, getrlimit};

use super::ofi::{Errno, Failure};

/// The error of a call that tried to do `what`.
pub(super) fn call(what: impl Display, errno: Errno) -> Error {
    let error = match errno.0 {
        1..256 => Error::from(io::Error::from_raw_os_error(errno.0)),
        _ => Error::new(ErrorKind::Io, errno),
    };
    error.context(format_args!("cannot {what}"))
}

/// The same for a call that may have had to lock memory.
pub(super) fn locking_call(what: impl Display, errno: Errno) -> Error {
    match (errno.0, getrlimit(Resource::Memlock).current) {
        (libc::ENOMEM | libc::EPERM, Some(limit)) => {
            let text = format!(
                "cannot {what}: {errno}. This process may lock only {} KiB of memory; raise that \
                 with \"ulimit -l\", or with LimitMEMLOCK under systemd",
                limit >> 10
            );
            Error::new(ErrorKind::Exhausted, text)
        }
        _ => call(what, errno),
    }
}

/// The error of a connection that could not be made.
pub(super) fn unreachable(errno: Errno) -> Error {
    let cure = match errno.0 {
        libc::ECONNREFUSED => "is the server running, and listening under the same scheme?",
        _ => "check the address, and run \"petasos doctor\" on both hosts",
    };
    Error::new(ErrorKind::Unreachable, format!("{errno}; {cure}"))
}

/// The error of a connection whose request arrived and got no answer.
pub(super) fn no_way_back(scheme: impl Display) -> Error {
    let text = format!(
        "the server was reached but did not connect back, as {scheme}:// needs. NAT, a container's \
         network or a firewall may be between; use tcp:// or {scheme}+msg:// there"
    );
    Error::new(ErrorKind::Unreachable, text)
}

pub(super) fn disconnected(reason: impl Display) -> Error {
    Error::new(ErrorKind::Disconnected, reason)
}

pub(super) fn peer_gone() -> Error {
    disconnected("the peer closed the connection, or its process ended")
}

pub(super) fn protocol(reason: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the peer broke the fabric protocol: {reason}"))
}

/// The error of an operation on `len` bytes. `is_verbs` says that vendor codes are `ibv_wc_status`.
pub(super) fn completion(operation: &str, len: usize, failure: &Failure, is_verbs: bool) -> Error {
    use libc::{ECANCELED, ECONNABORTED, ECONNRESET, ENOTCONN, EPIPE, ESHUTDOWN};
    let Failure { errno, vendor, syndrome } = failure;
    let mut text = format!("{operation} of {len} bytes");
    if let ECANCELED | ECONNABORTED | ECONNRESET | ENOTCONN | EPIPE | ESHUTDOWN = errno.0 {
        return disconnected(format_args!(
            "the connection ended during a {text}; the peer may have died"
        ));
    }
    let Some((code, words)) = vendor else {
        return Error::new(ErrorKind::Fabric, format!("{text} failed: {errno}. {ANY_CAUSE}"));
    };
    let _ = write!(text, " failed: {words} (vendor code {code:#x}");
    if *syndrome != 0 {
        let _ = write!(text, ", syndrome {syndrome:#x}");
    }
    let causes = if is_verbs { verbs_causes(*code) } else { ANY_CAUSE };
    Error::new(ErrorKind::Fabric, format!("{text}). {causes}")).with_vendor_code(*code)
}

const ANY_CAUSE: &str = "Run \"petasos doctor\" on both hosts";

fn verbs_causes(status: i32) -> &'static str {
    match status {
        1 | 9 => "The two ports' MTUs may differ; compare \"petasos doctor\" on both hosts",
        4 | 11 => {
            "A device could not reach registered memory, which an IOMMU in translating mode can \
             cause: run \"petasos doctor\" on both hosts, and on AMD boot with iommu=pt"
        }
        10 => {
            "The owner may have reclaimed the memory; if not, run \"petasos doctor\" on both hosts"
        }
        12 => "The peer is down, or the network drops its packets: check the switches' MTU too",
        13 => "The peer takes no messages; it may be stopped",
        _ => ANY_CAUSE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protection_error_names_operation_length_codes_and_the_iommu() {
        let vendor = Some((4, "local protection error".to_owned()));
        let failure = Failure { errno: Errno(libc::EIO), vendor, syndrome: 0x52 };
        let error = completion("read", 4096, &failure, true);
        assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Fabric, Some(4)));
        for part in ["read of 4096 bytes", "local protection", "0x4, syndrome 0x52", "iommu=pt"] {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
}
