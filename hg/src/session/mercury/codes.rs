//! Mercury's `hg_return_t`, which is all that its wire says of a failure.

use petasos_na::{Error, ErrorKind};

/// These are numbered alike in every version. Later ones are not.
const NAMES: [&str; 22] = [
    "SUCCESS",
    "PERMISSION",
    "NOENTRY",
    "INTERRUPT",
    "AGAIN",
    "NOMEM",
    "ACCESS",
    "FAULT",
    "BUSY",
    "EXIST",
    "NODEV",
    "INVALID_ARG",
    "PROTOCOL_ERROR",
    "OVERFLOW",
    "MSGSIZE",
    "PROTONOSUPPORT",
    "OPNOTSUPPORTED",
    "ADDRINUSE",
    "ADDRNOTAVAIL",
    "HOSTUNREACH",
    "TIMEOUT",
    "CANCELED",
];

const FAULT: u8 = 7;

/// Each code with its kind, and whether it says that no handler ran.
const KINDS: [(u8, ErrorKind, bool); 9] = [
    (1, ErrorKind::PermissionDenied, false),
    (2, ErrorKind::UnknownRpc, true),
    (8, ErrorKind::Exhausted, true),
    (10, ErrorKind::ShutDown, true),
    (11, ErrorKind::Encoding, false),
    (12, ErrorKind::Corrupted, false),
    (14, ErrorKind::TooLarge, false),
    (20, ErrorKind::TimedOut, false),
    (21, ErrorKind::Cancelled, false),
];

/// The code for `error`.
pub(super) fn of(error: &Error) -> u8 {
    let fits = |(_, kind, unrun): &&(_, _, bool)| {
        *kind == error.kind() && !(*unrun && error.may_have_run())
    };
    KINDS.iter().find(fits).map_or(FAULT, |(code, ..)| *code)
}

/// The error for a peer's `code`, and whether its handler may have run.
pub(super) fn explain(code: u32) -> (Error, bool) {
    let name = NAMES.get(code as usize).map_or(format!("code {code}"), |name| format!("HG_{name}"));
    let known = KINDS.iter().find(|(known, ..)| u32::from(*known) == code);
    let (kind, unrun) = known.map_or((ErrorKind::HandlerFailed, false), |it| (it.1, it.2));
    let cure = match kind {
        ErrorKind::UnknownRpc => "; check the RPC's name, its service and its dialect",
        _ => "",
    };
    (Error::new(kind, format!("the peer answered {name}{cure}")), !unrun)
}
